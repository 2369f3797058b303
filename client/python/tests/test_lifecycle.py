import time

import numpy as np
import pytest

import kernelserve
from support import assert_same, normal, python, wait_until


@pytest.mark.parametrize("listening", [False, True], ids=["refused", "silent"])
def test_connecting_to_no_server_fails(bound_socket, listening):
    if listening:
        bound_socket.listen()
    address = f"127.0.0.1:{bound_socket.getsockname()[1]}"
    with pytest.raises(kernelserve.Unavailable, match=address):
        kernelserve.connect(address, connect_timeout=0.3)


def test_a_client_outlives_a_restart_and_its_tensors_do_not(own_server):
    x = normal(4)
    with kernelserve.connect(own_server.address) as ks:
        stale = ks.put(x)
        own_server.restart()
        assert_same(ks.run("add", {"a": x, "b": x})["out"], x + x)
        with pytest.raises(kernelserve.NotFound, match="restarted"):
            stale.numpy()
        own_server.kill()
        with pytest.raises(kernelserve.Unavailable):
            ks.put(x)
        own_server.start()
        assert_same(ks.put(x).numpy(), x)


@pytest.mark.parametrize("scheme", ["", "ipv4:"], ids=["link", "grpcio"])
def test_a_timeout_covers_the_call(own_server, scheme):
    x = normal(4)
    with kernelserve.connect(scheme + own_server.address, timeout=float("inf")) as ks:
        with own_server.frozen(), pytest.raises(kernelserve.DeadlineExceeded):
            ks.run("add", {"a": x, "b": x}, timeout=0.1)
        assert_same(ks.run("add", {"a": x, "b": x})["out"], x + x)


def test_an_idle_client_keeps_its_session():
    with kernelserve.connect(session_idle=1) as ks:
        tensor = ks.zeros(2)
        time.sleep(2.5)
        assert_same(tensor.numpy(), np.zeros(2, np.float32))


def has_ended(session):
    try:
        kernelserve.Client(session=session).close()
    except kernelserve.NotFound:
        return True
    return False


def test_closing_ends_the_session(ks):
    tensor = ks.zeros(2)
    assert not has_ended(ks.session)
    ks.close()
    assert has_ended(ks.session)
    tensor.release()
    with pytest.raises(kernelserve.Cancelled, match="closed"):
        tensor.numpy()


def test_dropping_a_client_ends_the_session():
    session = kernelserve.Client().session
    wait_until(lambda: has_ended(session))


def test_exiting_ends_the_session():
    script = "import kernelserve as k; t = k.connect().zeros(1); print(t.client.session)"
    assert has_ended(python("-c", script).strip())


def test_the_default_client_is_the_newest_open_one(ks):
    with kernelserve.connect() as newer:
        assert kernelserve.default_client() is newer
    assert kernelserve.default_client() is ks
