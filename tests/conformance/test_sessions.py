"""How long a client's tensors last, and that its work is delivered."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import kernelserve
import numpy as np
import pytest
from harness import KINDS, Driver
from proxy import Proxy, status
from support import wait_until


def tensors_on(server):
    with kernelserve.Client(server.address, session="") as observer:
        return observer.info()["usage"]["tensors"]


def test_a_paused_client_keeps_its_tensors_and_a_killed_one_loses_them(own_server, route):
    """Every kind of client sits out the same pause."""
    address = route(own_server.address)
    with ExitStack() as stack:
        clients = [stack.enter_context(Driver(kind)) for kind in KINDS]
        for client in clients:
            client(f"connect {address} session_idle=1")
            client("put w 1 1 3")
            client.process.send_signal(signal.SIGSTOP)
        time.sleep(2.5)
        for client in clients:
            client.process.send_signal(signal.SIGCONT)
            assert client.value("get w") == 3, client.kind
    wait_until(lambda: tensors_on(own_server) == 0)


def test_a_broken_hold_is_opened_again(client, proxy):
    client(f"connect {proxy.address}")
    client("put w 1 1 3")
    assert len(proxy.calls["HoldSession"]) == 1
    proxy.break_connections()
    wait_until(lambda: len(proxy.calls["HoldSession"]) == 2)
    assert client.value("get w") == 3


def test_a_lost_session_is_replaced_but_its_tensors_are_not(client, own_server, route):
    client(f"connect {route(own_server.address)}")
    client("put w 1 1 3")
    (session,) = client("session")
    own_server.restart()
    assert client.failure("get w")[0] == "NOT_FOUND"
    client("put v 1 1 4")
    assert client.value("get v") == 4 and client("session") != [session]
    client("close")
    assert tensors_on(own_server) == 0
    joining = f"connect {route(own_server.address)} session={session}"
    assert client.failure(joining) == ("NOT_FOUND", "SESSION_LOST")


def test_what_a_request_without_a_reply_has_kept_is_released(client, own_server):
    with Proxy(own_server.address) as proxy:
        client(f"connect {proxy.address} session=")
        client("array x 1 1 1")
        proxy.spoil(status("DEADLINE_EXCEEDED"), after_running=True)
        assert client.failure("run relu x=x keep=1")[0] == "DEADLINE_EXCEEDED"
        client("close")
    assert tensors_on(own_server) == 0


def deliver_while_stopping(client, server, proxy, address):
    client(f"connect {address}")
    client("put x 1024 1024 2")
    proxy.before_reply = server.begin_shutdown
    assert client.value("run add a=x b=x") == 4
    assert proxy.before_reply is None
    assert server.wait() == 0  # So the result was released too.


def test_a_large_result_is_delivered_while_the_server_stops(client, own_server, route):
    with Proxy(own_server.address) as proxy:
        deliver_while_stopping(client, own_server, proxy, route(proxy.address))


def test_it_is_delivered_through_shared_memory_too(client, own_server):
    with Proxy(own_server.local) as proxy:
        deliver_while_stopping(client, own_server, proxy, proxy.address)


@pytest.mark.parametrize("way", ["address", "local"])
def test_a_download_is_one_version_of_a_tensor_that_is_changing(client, own_server, way):
    def train():
        while not done:
            ks.run("sgd_step", {"param": w, "grad": g}, lr=1)

    done = []
    with kernelserve.Client(own_server.address) as ks, ThreadPoolExecutor(1) as thread:
        w, g = ks.zeros((2048, 2048)), ks.put(np.ones((2048, 2048), np.float32))
        client(f"connect {getattr(own_server, way)} session={ks.session}")
        client(f"attach w {w.handle}")
        training, seen = thread.submit(train), set()
        try:
            wait_until(lambda: seen.add(client.value("get w")) or len(seen) == 6)
        finally:
            done.append(True)
        training.result()
