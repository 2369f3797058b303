import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import kernelserve
from kernelserve import _balancer
from kernelserve.transport.address import parse_addresses
from support import Server, assert_same, kv_append_inputs, normal, wait_until

X = normal(64)
PAIR = {"a": X, "b": X}


@pytest.fixture
def servers(tmp_path_factory):
    """By address. They share a port, as the records of a name must."""
    with ExitStack() as stack:
        started, port = {}, 0
        for host in ("127.0.0.2", "127.0.0.3", "127.0.0.4"):
            server = Server(tmp_path_factory.mktemp("replica"), KERNELSERVE_LISTEN=f"{host}:{port}")
            started[stack.enter_context(server).address] = server
            port = server.address.partition(":")[2]
        yield started


def connect(address, serving, **options):
    ks = kernelserve.Client(address, timeout=120, connect_timeout=60, **options)
    wait_until(lambda: sum(ks.replicas.values()) == serving)
    return ks


def spread(ks, inputs=PAIR, **options):
    return Counter(ks.run("add", inputs, **options).server for _ in range(12))


def test_calls_spread_and_a_tensors_calls_stay_with_it(servers):
    with connect(" , ".join(servers), 3) as ks:
        assert spread(ks) == dict.fromkeys(servers, 4)
        kept = ks.run("add", PAIR, keep=True)
        inputs = {"a": ks.put(X), "b": kept["out"]}
        assert spread(ks, inputs) == {kept.server: 12}
        assert spread(ks, {"a": ks.attach(kept["out"].handle), "b": X}) == {kept.server: 12}

        servers[kept.server].kill()
        with pytest.raises(kernelserve.Unavailable, match=kept.server):
            ks.run("add", inputs)
        elsewhere = ks.put(X)
        assert_same(elsewhere.numpy(), X)
        with pytest.raises(kernelserve.InvalidArgument, match="on different servers"):
            ks.run("add", {"a": elsewhere, "b": kept["out"]})
        assert set(spread(ks)) == set(servers) - {kept.server}

        for server in servers.values():
            server.kill()
        with pytest.raises(kernelserve.Unavailable):
            ks.run("add", PAIR)


def test_no_call_fails_while_one_replica_is_killed_and_one_drained(servers):
    killed, drained, last = servers.values()
    stop, answered = threading.Event(), []

    def load():
        while not stop.is_set():
            x = X * len(answered)
            result = ks.run("add", {"a": x, "b": weights})
            assert_same(result["out"], x + X)
            answered.append(result.server)

    def await_answers(*expected):
        start, addresses = len(answered), {server.address for server in expected}
        wait_until(lambda: any(w.done() for w in workers) or set(answered[start:]) >= addresses)

    with connect(",".join(servers), 3) as ks, ThreadPoolExecutor(4) as pool:
        weights = ks.put(X, replicate=True)
        workers = [pool.submit(load) for _ in range(4)]
        try:
            await_answers(killed, drained, last)
            killed.kill()
            await_answers(drained, last)
            assert drained.stop() == 0
            await_answers(last)
            killed.restart()
            await_answers(killed, last)
        finally:
            stop.set()
        for worker in workers:
            worker.result()
        assert ks.replicas == {killed.address: True, drained.address: False, last.address: True}
        assert len(ks.tensors()) == 2
        weights.release()
        assert ks.tensors() == []


def test_a_changed_tensor_is_neither_moved_nor_uploaded_again(servers, sent):
    with connect(",".join(servers), 3) as ks:
        inputs = kv_append_inputs(ks)
        constant = ks.put(normal(1, 2, 1, 4), replicate=True)
        with pytest.raises(kernelserve.InvalidArgument, match="cannot be a replicated tensor"):
            ks.run("kv_append", inputs | {"k_cache": constant})
        holder = ks.run("kv_append", inputs).server
        servers[holder].restart()
        sent.clear()
        with pytest.raises(kernelserve.NotFound):
            ks.run("kv_append", inputs)
        with pytest.raises(kernelserve.NotFound, match="restarted"):
            inputs["k_cache"].numpy()
        assert len(sent["Run"]) <= 1 and not sent["CreateTensor"]


@pytest.mark.parametrize("session", [None, ""], ids=["own session", "default session"])
def test_a_replicated_tensor_outlives_a_restart_as_it_was_put(own_server, session):
    x = X.copy()
    with kernelserve.Client(own_server.address, session=session) as ks:
        weights = ks.put(x, replicate=True)
        x += 1
        own_server.restart()
        assert_same(ks.run("add", {"a": weights, "b": weights})["out"], X + X)
        own_server.restart()
        assert_same(weights.numpy(), X)
        weights.release()
        with pytest.raises(kernelserve.NotFound, match="released"):
            weights.numpy()


@pytest.mark.parametrize("prefix", ["dns:", "dns:///", ""])
def test_a_names_records_are_followed(servers, monkeypatch, prefix):
    first, second, third = servers
    records, resolve = [first, second], socket.getaddrinfo

    def name_server(host, *arguments, **options):
        if host != "replicas.test":
            return resolve(host, *arguments, **options)
        if not records:
            raise socket.gaierror("no such name")
        return [resolve(record.partition(":")[0], *arguments, **options)[0] for record in records]

    monkeypatch.setattr(socket, "getaddrinfo", name_server)
    monkeypatch.setattr(_balancer, "_RESOLVE_SECONDS", 0.05)
    name = f"replicas.test:{first.partition(':')[2]}"
    with connect(prefix + name, 2) as ks:
        assert set(spread(ks)) == {first, second}
        tensor = ks.put(X)
        records[:] = [third]
        wait_until(lambda: set(spread(ks)) == {third})
        assert_same(ks.run("add", {"a": tensor, "b": ks.put(X)})["out"], X + X)
        records.clear()
        ks._balancer._resolve()
        assert set(spread(ks)) == {third}
    with pytest.raises(kernelserve.Unavailable, match=r"cannot resolve 'replicas\.test'"):
        kernelserve.Client(f"dns:{name}")


def test_addresses_are_parsed():
    ipv6, local, secure = parse_addresses(
        "[::1]:7, unix:///run/a.sock,tls://127.0.0.1:8", tls=False
    )
    assert (ipv6.host, ipv6.port, ipv6.tls, local.path) == ("::1", 7, False, "/run/a.sock")
    assert (secure.target, secure.tls) == ("127.0.0.1:8", True)
    for text in ("127.0.0.1:1,", "unix:", "tls://unix:/a", "dns:name", "dns:name:port"):
        with pytest.raises(kernelserve.InvalidArgument, match="expected"):
            kernelserve.Client(text)
    with pytest.raises(kernelserve.InvalidArgument, match="on one server"):
        kernelserve.Client("127.0.0.1:1,127.0.0.1:2", session="s")
