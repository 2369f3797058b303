from contextlib import ExitStack

import pytest
from serving import FAKE, PROBE
from support import Server


@pytest.fixture
def serve(tmp_path):
    """Starts a server on the CPU, and does not wait for it."""

    def start(*flags, **options):
        return stack.push(Server(tmp_path, *flags, KERNELSERVE_DEVICE="cpu", **options))

    with ExitStack() as stack:
        yield start


@pytest.fixture(scope="session")
def worker(tmp_path_factory):
    """Of a shared server that has the probe plug-in."""
    with Server(tmp_path_factory.getbasetemp(), "--device=cpu", KERNELSERVE_PLUGIN=PROBE) as server:
        yield server.worker()


@pytest.fixture
def fake(serve):
    return lambda *flags, **options: serve(*flags, program=[FAKE], **options)
