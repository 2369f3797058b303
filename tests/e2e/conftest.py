import pytest
from serving import FAKE, PROBE, Server


@pytest.fixture
def serve(tmp_path):
    servers = []

    def start(*flags, **options):
        servers.append(Server(tmp_path / f"server{len(servers)}", *flags, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.kill()


@pytest.fixture(scope="session")
def worker(tmp_path_factory):
    """Of a shared server that has the probe plug-in."""
    server = Server(tmp_path_factory.mktemp("shared") / "server", KERNELSERVE_PLUGIN=str(PROBE))
    try:
        yield server.worker()
    finally:
        server.kill()


@pytest.fixture
def fake(serve):
    return lambda *flags, **options: serve(*flags, program=FAKE, **options)
