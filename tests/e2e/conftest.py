import pytest
from serving import FAKE, Server


@pytest.fixture
def serve(tmp_path):
    servers = []

    def start(*flags, **options):
        servers.append(Server(tmp_path / f"server{len(servers)}", *flags, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.kill()


@pytest.fixture
def fake(serve):
    return lambda *flags, **options: serve(*flags, program=FAKE, **options)
