"""The Unix socket's file, and the socket that takes descriptors."""

import fcntl
import os
import socket
import stat
import subprocess
from pathlib import Path

import grpc
import pytest
from support import PROGRAM, Server, wait_until


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path, socket=True) as started:
        yield started


def path_of(server):
    return server.local.removeprefix("unix:")


def connect(server):
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(60)
    connection.connect(path_of(server) + ".fd")
    return connection


def hand_over(server, *descriptors):
    with connect(server) as connection:
        socket.send_fds(connection, [b"x"], descriptors)
        return connection.makefile().readline()


def memfd(seals=fcntl.F_SEAL_SHRINK):
    descriptor = os.memfd_create("test", os.MFD_ALLOW_SEALING)
    os.ftruncate(descriptor, 64)
    fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, seals)
    return descriptor


def register(address, name, *, ticket=None, key=None):
    """Registers 64 bytes."""
    tag, text = (b"\x1a", ticket) if ticket else (b"\x12", key)
    request = b"\x0a\x01" + name + tag + bytes([len(text)]) + text.encode() + b"\x30\x40"
    with grpc.insecure_channel(address, [("grpc.default_authority", "localhost")]) as channel:
        channel.unary_unary("/kernelserve.v1.KernelServe/RegisterRegion")(request, timeout=60)


def test_a_ticket_is_good_once_and_only_on_the_socket(server):
    with connect(server):  # A silent client holds up nobody.
        word, ticket = hand_over(server, memfd()).split()
    assert word == "ok"
    with pytest.raises(grpc.RpcError, match="only on the server's Unix socket"):
        register(server.address, b"a", ticket=ticket)
    register(server.local, b"a", ticket=ticket)
    with pytest.raises(grpc.RpcError, match="unknown, used"):
        register(server.local, b"b", ticket=ticket)


def test_only_a_sealed_memfd_is_taken_and_nothing_else_stays_open(server):
    reader, writer = os.pipe()
    assert "expected one byte with one descriptor" in hand_over(server)
    assert "F_SEAL_SHRINK" in hand_over(server, memfd(fcntl.F_SEAL_GROW))
    assert "F_SEAL_SHRINK" in hand_over(server, writer)
    assert hand_over(server, memfd(), writer, writer).startswith("ok ")
    os.close(writer)
    assert os.read(reader, 1) == b""


@pytest.mark.parametrize(
    ("flags", "mode", "refusal"),
    [
        ([], 0o600, "No such file"),
        (["--socket-mode=0666"], 0o666, "other users can reach"),
        (["--socket-mode=0660", "--share-over-network"], 0o660, "No such file"),
    ],
)
def test_the_mode_decides_who_may_name_keys(tmp_path, flags, mode, refusal):
    with Server(tmp_path, *flags, socket=True) as server:
        for suffix in ("", ".fd"):
            assert stat.S_IMODE(os.stat(path_of(server) + suffix).st_mode) == mode
        with pytest.raises(grpc.RpcError, match=refusal):
            register(server.local, b"a", key="/kernelserve-test-absent")


def test_a_live_socket_is_not_taken_and_a_dead_one_is(server, tmp_path):
    def refusal(path):
        command = [PROGRAM, "serve", "--device=cpu", "--listen=off", "--metrics-listen=off"]
        done = subprocess.run([*command, "--socket", path], capture_output=True, timeout=60)
        assert done.returncode != 0
        return done.stderr.decode()

    assert "another server is listening" in refusal(path_of(server))
    assert hand_over(server, memfd()).startswith("ok ")
    precious = Path(path_of(server)).with_name("file")
    precious.write_text("kept")
    assert "is not a socket" in refusal(precious)
    assert precious.read_text() == "kept"
    assert "at most" in refusal(tmp_path / ("x" * 120))
    assert "No such file" in refusal(precious.with_name("absent") / "socket")

    server.restart()
    register(server.local, b"a", ticket=hand_over(server, memfd()).split()[1])
    server.drain()
    wait_until(lambda: os.listdir(precious.parent) == ["file"])
