import subprocess
import sys
import threading
import weakref

import pytest

import kernelserve
from support import MIB, PACKAGE, assert_same, normal, python, wait_until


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
        with pytest.raises(kernelserve.NotFound, match="restarted") as caught:
            stale.numpy()
        assert caught.value.reason == "SESSION_LOST"
        own_server.kill()
        with pytest.raises(kernelserve.Unavailable):
            ks.put(x)
        own_server.restart()
        assert_same(ks.put(x).numpy(), x)


def test_a_timeout_covers_the_call(own_server, scheme):
    x = normal(4)
    with kernelserve.connect(scheme + own_server.address, timeout=float("inf")) as ks:
        with own_server.frozen(), pytest.raises(kernelserve.DeadlineExceeded):
            ks.run("add", {"a": x, "b": x}, timeout=0.1)
        assert_same(ks.run("add", {"a": x, "b": x})["out"], x + x)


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


def background_threads():
    return {thread for thread in threading.enumerate() if thread.name == "kernelserve"}


@pytest.mark.parametrize("end", ["closed", "dropped"])
@pytest.mark.parametrize("way", ["{0.address}", "ipv4:{0.address}", "{0.local}"])
def test_a_client_that_is_gone_leaves_nothing(server, no_cycle_collector, way, end):
    before, x = background_threads(), kernelserve.shared_array(MIB)
    ks = kernelserve.Client(way.format(server))
    ks.run("add", {"a": x, "b": ks.put(x, replicate=True)})
    with pytest.raises(kernelserve.InvalidArgument):
        ks.run("nonesuch", {"x": x})
    name, session = ks.session, weakref.ref(ks._balancer.home.session)
    if end == "closed":
        ks.close()
    del ks
    wait_until(lambda: has_ended(name))
    wait_until(lambda: background_threads() <= before and session() is None)


def test_exiting_ends_the_session(server, scheme):
    script = "import kernelserve as k, sys; print(k.connect(sys.argv[1]).zeros(1).client.session)"
    assert has_ended(python("-c", script, scheme + server.address).strip())


def test_a_forked_child_does_not_hold_its_dead_parents_session(own_server):
    script = """
import kernelserve, os, sys
tensor = kernelserve.connect(sys.argv[1], session_idle=0.5).zeros(1)
if os.fork() == 0:
    sys.stdin.read()
os._exit(0)
"""
    command = [sys.executable, "-c", script, own_server.address]
    with (
        subprocess.Popen(command, cwd=PACKAGE / "src", stdin=subprocess.PIPE) as parent,
        kernelserve.Client(own_server.address, session="") as observer,
    ):
        assert parent.wait(60) == 0
        wait_until(lambda: observer.info()["usage"]["tensors"] == 0)


def test_the_default_client_is_the_newest_open_one(ks):
    with kernelserve.connect() as newer:
        assert kernelserve.default_client() is newer
    assert kernelserve.default_client() is ks
