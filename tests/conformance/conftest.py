import re
from contextlib import ExitStack

import pytest
from harness import KINDS, Driver, reverse_proxy
from support import Server


def pytest_collection_modifyitems(items):
    """The asyncio client puts the same bytes on the wire as the blocking one, so skips proxies."""
    is_repeat = re.compile(
        r"(?=.*asyncio)(\[.*(nginx|haproxy)|test_tls\.py:(?!:test_mutual))"
    ).search
    items[:] = [item for item in items if not is_repeat(item.nodeid)]


@pytest.fixture
def own_server(tmp_path):
    with Server(tmp_path, "--shutdown-seconds", "600", socket=True) as own:
        yield own


@pytest.fixture(scope="session")
def idle_drivers():
    """By kind. Starting a driver takes longer than most tests do."""
    idle = {}
    yield idle
    for driver in idle.values():
        driver.__exit__()


@pytest.fixture(params=KINDS)
def client(request, idle_drivers):
    failures = request.session.testsfailed
    with ExitStack() as stack:
        driver = idle_drivers.pop(request.param, None) or Driver(request.param)
        stack.push(driver)
        yield driver
        if request.session.testsfailed == failures:  # Or else it may be stuck in a command.
            driver("close")
            idle_drivers[driver.kind] = driver
            stack.pop_all()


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
