import gc
import os
import socket
import warnings
from collections import defaultdict

import pytest

import kernelserve
from kernelserve import _wire
from kernelserve.local import places
from kernelserve.transport.endpoint import Endpoint
from support import Server, needs

pytest_plugins = ["common_fixtures"]


def pytest_addoption(parser):
    parser.addoption("--interrupts", type=int, default=2000, help="real SIGINTs to send in all")


@pytest.fixture(scope="session", autouse=True)
def _default_server(server):
    os.environ["KERNELSERVE_SERVER"] = server.address


@pytest.fixture(params=["", "ipv4:"], ids=["direct", "grpcio"])
def scheme(request):
    """Before an address, it chooses between the package's own connections and grpcio's."""
    return request.param


@pytest.fixture
def own_server(tmp_path):
    with Server(tmp_path, "--device-bytes", "256MiB", socket=True) as own:
        yield own


@pytest.fixture
def tls_flags(keys, monkeypatch):
    """Those of a server with TLS, which each client that the test makes then trusts."""
    monkeypatch.setenv("KERNELSERVE_TLS_CA", str(keys / "ca.pem"))
    return ["--tls-cert", keys / "server.pem", "--tls-key", keys / "server.key"]


@pytest.fixture
def ks(server):
    with kernelserve.connect(server.address, timeout=60, connections=3) as client:
        yield client


@pytest.fixture(params=["server", "in-process"])
def either(request):
    """The default client is a server's, or else a local one."""
    if request.param == "server":
        yield request.getfixturevalue("ks")
        return
    request.getfixturevalue("extension")
    with kernelserve.connect("local") as client:
        yield client


@pytest.fixture
def ran(monkeypatch):
    """The operators that the drop-ins have run, on a server or not."""
    ops, run = [], kernelserve.torch.request.Request.run

    def spy(request):
        assert request.client is kernelserve.default_client()
        result = run(request)
        ops.extend(step.op for step in result().steps)
        return result

    def spy_on_direct_calls(op, *rest):
        given = as_they_are(op, *rest)
        if given and kernelserve.default_client().is_local:
            ops.append(op)
        return given

    as_they_are = kernelserve.torch.library._as_they_are
    monkeypatch.setattr(kernelserve.torch.library, "_as_they_are", spy_on_direct_calls)
    monkeypatch.setattr(kernelserve.torch.request.Request, "run", spy)
    return ops


@pytest.fixture
def local(server):
    """A client that may share memory, and fails where it would have to copy instead."""
    with kernelserve.connect(server.local, timeout=60) as client, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*could not share")
        yield client


@pytest.fixture
def sent(monkeypatch):
    """The unary calls that any client makes: by method, each request without its payloads."""
    requests, exchange = defaultdict(list), Endpoint.exchange

    def spy(endpoint, name, request, call):
        if name != "Check":
            requests[name].append(_wire.decode(f"{name}Request", request)[0])
        return exchange(endpoint, name, request, call)

    monkeypatch.setattr(Endpoint, "exchange", spy)
    return requests


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not needs("torch").cuda.is_available():
        pytest.skip("needs CUDA")
    return request.param


@pytest.fixture
def gpu(monkeypatch, sent):
    monkeypatch.setattr("kernelserve.sharing.regions._IDLE_SECONDS", 600)
    return needs("fake_gpu").FakeGpu(monkeypatch)


@pytest.fixture
def near(gpu, local):
    with kernelserve.connect(local.address, timeout=60) as client:
        yield client


@pytest.fixture
def card(local):
    has_cuda = needs("torch").cuda.is_available()
    if not has_cuda or not local.info()["device"]["id"].startswith("cuda"):
        pytest.skip("needs CUDA")
    return local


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


@pytest.fixture
def copied(monkeypatch):
    """The shapes of the inputs that launched calls copy, in local clients that are yet to call."""
    shapes = []

    def address(array):
        return array.ctypes.data if hasattr(array, "ctypes") else array.data_ptr()

    def spied(method):
        def spy(place, value, *what):
            result = method(place, value, *what)
            if address(result) != address(value):
                shapes.append(tuple(value.shape))
            return result

        return spy

    for kind in (places.Place, places.TorchPlace, places.GpuPlace):
        for name in vars(kind).keys() & {"readable", "dense"}:
            monkeypatch.setattr(kind, name, spied(vars(kind)[name]))
    return shapes
