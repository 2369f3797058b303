import gc
import os
import socket

import pytest

import kernelserve
from support import Server


@pytest.fixture(scope="session", autouse=True)
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server")) as shared:
        os.environ["KERNELSERVE_SERVER"] = shared.address
        yield shared


@pytest.fixture
def own_server(tmp_path):
    with Server(tmp_path, "--device-bytes", "256MiB") as own:
        yield own


@pytest.fixture
def ks(server):
    with kernelserve.connect(server.address, timeout=60, connections=3) as client:
        yield client


@pytest.fixture
def no_cycle_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def bound_socket():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound
