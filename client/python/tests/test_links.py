"""The package's own HTTP/2."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import kernelserve
from kernelserve import _hpack, _link_pool, _socket
from support import MIB, Server, assert_same, normal, wait_until

X = normal(4)
PAIR = {"a": X, "b": X}


def connection(ks):
    return ks._replicas.home.connection


def test_headers_are_decoded_as_in_the_standard():
    """RFC 7541, C.3.1 to C.3.3 and C.4.3."""
    decoder = _hpack.Decoder()
    assert decoder.decode(bytes.fromhex("828684410f") + b"www.example.com")[""] == "www.example.com"
    assert decoder.decode(bytes.fromhex("828684be5808") + b"no-cache")[""] == "no-cache"
    third = decoder.decode(bytes.fromhex("828785bf") + b"\x40\x0acustom-key\x0ccustom-value")
    assert third == {"": "www.example.com", "custom-key": "custom-value"}
    huffman = bytes.fromhex("408825a849e95ba97d7f8925a849e95bb8e8b4bf")
    assert decoder.decode(b"\x3f\xe1\x1f" + huffman + b"\xbf") == third | {"": ""}


@pytest.mark.parametrize("size", [0, 126, 127, 128, 254, 255, 1031])
def test_headers_of_any_length_round_trip(size):
    assert _hpack.Decoder().decode(_hpack.encode((("k", "v" * size),))) == {"k": "v" * size}


@pytest.mark.parametrize("way", ["address", "local"])
def test_one_link_carries_calls_and_errors_without_grpcio(server, way):
    with kernelserve.Client(getattr(server, way), staging_bytes=0) as ks:
        (link,) = connection(ks).links._idle
        for size in [*range(0, 9000, 300), MIB // 2] * 2:
            x = normal(size)
            assert_same(ks.run("add", {"a": x, "b": x}, timeout=60 + size)["out"], x + x)
            with pytest.raises(kernelserve.InvalidArgument, match=f"op%{size}"):
                ks.run(f"op%{size}", {"a": x})
        assert connection(ks).links._idle[-1] is link and not connection(ks)._channels


def test_grpcio_takes_over_where_statuses_cannot_be_read(monkeypatch):
    """As behind a proxy that uses Huffman's code."""
    monkeypatch.setattr(_hpack.Decoder, "decode", lambda *_: {"": ""})
    with kernelserve.Client() as ks:
        assert_same(ks.run("add", PAIR)["out"], X + X)
        with pytest.raises(kernelserve.InvalidArgument, match="nonesuch"):
            ks.run("nonesuch", PAIR)
        assert connection(ks).links_work is False


def test_calls_beyond_the_links_share_a_channel(own_server, monkeypatch):
    monkeypatch.setattr(_link_pool, "_MOST_LINKS", 2)
    with kernelserve.Client(own_server.address) as ks, ThreadPoolExecutor(3) as pool:
        with own_server.frozen():
            calls = [pool.submit(ks.run, "add", PAIR) for _ in range(2)]
            wait_until(lambda: len(connection(ks).links._busy) == 2)
            calls.append(pool.submit(ks.run, "add", PAIR))
            wait_until(lambda: connection(ks)._channels)
        for call in calls:
            assert_same(call.result()["out"], X + X)


def test_threads_take_turns_on_the_connections_that_a_server_allows(tmp_path):
    big = normal(8 * MIB)
    with (
        Server(tmp_path, "--max-connections", "2") as server,
        kernelserve.Client(server.address, connections=4, retries=0) as ks,
        ThreadPoolExecutor(8) as pool,
    ):
        for result in pool.map(lambda _: ks.run("add", PAIR), range(200)):
            assert_same(result["out"], X + X)
        assert_same(ks.put(big).numpy(), big)
        assert not connection(ks)._channels


def test_closing_the_client_ends_a_call(own_server):
    ks = kernelserve.Client(own_server.address, session="")
    with ThreadPoolExecutor(1) as pool, own_server.frozen():
        call = pool.submit(ks.run, "add", PAIR)
        wait_until(lambda: connection(ks).links._busy)
        ks.close()
        assert isinstance(call.exception(60), kernelserve.Cancelled)


def test_a_silent_server_is_given_up(own_server, monkeypatch):
    with (
        kernelserve.Client(own_server.address) as ks,
        own_server.frozen(),
        monkeypatch.context() as patch,
    ):
        patch.setattr(_socket, "_TICK_SECONDS", 0.001)
        with pytest.raises(kernelserve.Unavailable, match="silent"):
            ks.run("add", PAIR)


def test_a_server_of_another_protocol_is_unavailable(bound_socket):
    def answer():
        while True:
            try:
                peer = bound_socket.accept()[0]
            except OSError:
                return
            with peer:
                peer.send(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    bound_socket.listen()
    threading.Thread(target=answer, daemon=True).start()
    with pytest.raises(kernelserve.Unavailable):
        kernelserve.Client(f"127.0.0.1:{bound_socket.getsockname()[1]}")
    bound_socket.shutdown(socket.SHUT_RDWR)
