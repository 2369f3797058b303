import kernelserve
import pytest


@pytest.fixture(scope="session")
def ks(server):
    with kernelserve.connect(server.address, timeout=120) as client:
        yield client


@pytest.fixture
def run(ks):
    """Runs an operator on detached inputs, and checks that one of its own kernels ran."""
    pytest.importorskip("torch").manual_seed(0)

    def call(op, inputs, **options):
        plain = {k: v.detach() if hasattr(v, "detach") else v for k, v in inputs.items()}
        result = ks.run(op, plain, **options)
        assert result.kernel.startswith(f"{op}.")
        return result

    return call
