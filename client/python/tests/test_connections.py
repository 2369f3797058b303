"""The package's own HTTP/2."""

import logging
import signal
import socket
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import hpack
import pytest

import kernelserve
from kernelserve.transport import headers, http2, pool, sockets
from proxy import END_HEADERS, END_STREAM, HEADERS, PADDED, frame
from support import MIB, Server, assert_same, noise, normal, wait_until

X = normal(4)
PAIR = {"a": X, "b": X}


def endpoint(ks):
    return ks._balancer.home.endpoint


@pytest.fixture(params=["plain", "tls"])
def flags(request):
    return request.getfixturevalue("tls_flags") if request.param == "tls" else []


@pytest.fixture
def either_server(tmp_path, flags):
    with Server(tmp_path, *flags) as running:
        yield running


def test_a_cached_block_is_decoded_again_once_the_table_has_changed():
    encoder, decoder = hpack.Encoder(), headers.Decoder()
    blocks = set()
    for value in "aaabbbaab":
        blocks.add(block := encoder.encode({"key": value}))
        assert decoder.decode(block) == {"key": value}
    assert len(blocks) == 4  # So one block stood first for "a" and then for "b".


def test_a_token_stays_out_of_the_debug_log(caplog):
    caplog.set_level(logging.DEBUG)
    block = headers.encode((("authorization", "Bearer unlogged"),))
    assert caplog.text and "unlogged" not in caplog.text
    assert hpack.Decoder().decode(block) == [("authorization", "Bearer unlogged")]


def test_headers_may_be_padded_and_continued(proxy):
    def answer(stream):
        block = hpack.Encoder().encode([(":status", "200", True), ("grpc-status", "9", True)])
        first = frame(HEADERS, END_STREAM | PADDED, stream, b"\2" + block[:3] + bytes(2))
        return first + frame(9, END_HEADERS, stream, block[3:])

    proxy.spoil(answer)
    with kernelserve.Client(proxy.address) as ks, pytest.raises(kernelserve.Error) as caught:
        ks.run("add", PAIR)
    assert caught.value.code == "FAILED_PRECONDITION"


@pytest.mark.parametrize("way", ["address", "local"])
def test_one_connection_carries_calls_and_errors_without_grpcio(server, way):
    with kernelserve.Client(getattr(server, way), staging_bytes=0) as ks:
        (connection,) = endpoint(ks).pool._idle
        for size in [*range(0, 9000, 300), MIB // 2] * 2:
            x = normal(size)
            assert_same(ks.run("add", {"a": x, "b": x}, timeout=60 + size)["out"], x + x)
            with pytest.raises(kernelserve.InvalidArgument, match=f"op%{size}"):
                ks.run(f"op%{size}", {"a": x})
        assert endpoint(ks).pool._idle[-1] is connection and not endpoint(ks)._channels._open


def test_calls_beyond_the_pool_share_a_channel(own_server, monkeypatch):
    monkeypatch.setattr(pool, "_MOST_CONNECTIONS", 2)
    with kernelserve.Client(own_server.address) as ks, ThreadPoolExecutor(3) as threads:
        with own_server.frozen():
            calls = [threads.submit(ks.run, "add", PAIR) for _ in range(2)]
            wait_until(lambda: len(endpoint(ks).pool._busy) == 2)
            calls.append(threads.submit(ks.run, "add", PAIR))
            wait_until(lambda: endpoint(ks)._channels._open)
        for call in calls:
            assert_same(call.result()["out"], X + X)


def test_threads_take_turns_on_the_connections_that_a_server_allows(tmp_path, flags):
    big = normal(8 * MIB)
    with (
        Server(tmp_path, "--max-connections", "2", *flags) as server,
        kernelserve.Client(server.address, connections=4, retries=0) as ks,
        ThreadPoolExecutor(8) as threads,
    ):
        for result in threads.map(lambda _: ks.run("add", PAIR), range(200)):
            assert_same(result["out"], X + X)
        assert_same(ks.put(big).numpy(), big)
        assert not endpoint(ks)._channels._open


def test_calls_keep_the_session_when_there_is_no_room_for_its_hold(tmp_path):
    with (
        Server(tmp_path, "--max-connections", "1") as server,
        kernelserve.Client(server.address, session_idle=2) as ks,
    ):
        tensor = ks.put(X)
        time.sleep(4)
        assert_same(tensor.numpy(), X)


def test_closing_the_client_ends_a_call(either_server):
    ks = kernelserve.Client(either_server.address, session="")
    with ThreadPoolExecutor(1) as threads, either_server.frozen():
        call = threads.submit(ks.run, "add", PAIR)
        wait_until(lambda: endpoint(ks).pool._busy)
        ks.close()
        assert isinstance(call.exception(60), kernelserve.Cancelled)


def test_a_silent_server_is_given_up(either_server, monkeypatch):
    with (
        kernelserve.Client(either_server.address) as ks,
        either_server.frozen(),
        monkeypatch.context() as patch,
    ):
        patch.setattr(sockets, "_TICK_SECONDS", 0.001)
        with pytest.raises(kernelserve.Unavailable, match="silent"):
            ks.run("add", PAIR)


def test_a_transfer_goes_on_all_connections_and_outlasts_a_pause(either_server, monkeypatch):
    """The pause makes waits run out in the middle of a write, and of a read."""

    def hold_up(name):
        def held(connection, *arguments, **options):
            if len(arguments[-1]) > MIB and connection not in seen:
                seen.add(connection)
                together.wait(60)
                together.wait(60)
            return original(connection, *arguments, **options)

        original = getattr(http2.Connection, name)
        monkeypatch.setattr(http2.Connection, name, held)

    def paused(work):
        seen.clear()
        result = threads.submit(work)
        together.wait(60)
        with either_server.frozen():
            together.wait(60)
            time.sleep(0.3)
        return result.result()

    data, seen, together = noise(64 * MIB), set(), threading.Barrier(3)
    hold_up("send")
    hold_up("read_into")
    monkeypatch.setattr(sockets, "_TICK_SECONDS", 0.05)
    monkeypatch.setattr(sockets, "_DEAD_TICKS", 2000)
    with (
        kernelserve.Client(either_server.address, connections=2) as ks,
        ThreadPoolExecutor(1) as threads,
    ):
        assert_same(paused(paused(lambda: ks.put(data)).numpy), data)
        assert len(seen) == 2 and not endpoint(ks)._channels._open
        with either_server.frozen(), pytest.raises(kernelserve.DeadlineExceeded):
            ks.run("add", PAIR, timeout=0.1)


def test_a_broken_connection_raises_no_sigpipe(either_server):
    caught = []
    with kernelserve.Client(either_server.address) as ks:
        connection = endpoint(ks).pool._idle[0]
        connection.cancel()
        before = signal.signal(signal.SIGPIPE, lambda number, _: caught.append(number))
        try:
            with pytest.raises(ConnectionError):
                connection._write(b"more")
            assert_same(ks.run("add", PAIR)["out"], X + X)
        finally:
            signal.signal(signal.SIGPIPE, before)
    assert not caught and signal.SIGPIPE not in signal.pthread_sigmask(signal.SIG_BLOCK, ())


def test_slow_tls_records_do_not_outlast_the_deadline(tmp_path, tls_flags, monkeypatch):
    def slowly(tls, size, into=None):
        if into is None:
            return read(tls, size)
        sizes.append(size)
        time.sleep(0.01)
        return read(tls, min(size, 1024), into)

    read, sizes, x = ssl.SSLSocket.read, [], normal(1 << 16)
    with Server(tmp_path, *tls_flags) as server, kernelserve.Client(server.address) as ks:
        monkeypatch.setattr(ssl.SSLSocket, "read", slowly)
        with pytest.raises(kernelserve.DeadlineExceeded):
            ks.run("copy", {"x": x}, timeout=0.3)
    assert len(sizes) <= 31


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
