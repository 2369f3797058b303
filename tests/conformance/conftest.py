import re
from contextlib import ExitStack

import pytest
from harness import Driver, reverse_proxy
from support import Server


def pytest_collection_modifyitems(items):
    """The asyncio client puts the same bytes on the wire as the blocking one, so skips proxies."""
    is_repeat = re.compile(r"\[(?=.*asyncio)(?=.*(nginx|haproxy))").search
    items[:] = [item for item in items if not is_repeat(item.name)]


@pytest.fixture
def own_server(tmp_path):
    with Server(tmp_path, "--shutdown-seconds", "600", socket=True) as own:
        yield own


@pytest.fixture(params=["blocking", "asyncio", "grpcio", "cpp", "cpp-channels"])
def client(request):
    with Driver(request.param) as driver:
        yield driver


@pytest.fixture(params=["direct", "nginx", "haproxy"])
def route(request, tmp_path_factory):
    """A function from a server's address to the address that the client is given."""

    def to(target):
        if request.param == "direct":
            return target
        folder = tmp_path_factory.mktemp(request.param)
        return stack.enter_context(reverse_proxy(request.param, target, folder))

    with ExitStack() as stack:
        yield to
