"""The Unix socket's file and users, and the socket that takes descriptors."""

import fcntl
import os
import socket
import stat
from pathlib import Path

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from support import Server, command, wait_until
from tritonclient.utils import InferenceServerException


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


class Anonymous:
    """A caller without a token or a session, connected to the socket as `user`."""

    def __init__(self, address, user=None):
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.default_authority", "localhost")]
        own = os.geteuid()
        os.seteuid(own if user is None else user)
        try:
            self.client = triton.InferenceServerClient(address, channel_args=options)
            assert self.client.is_server_ready()
        finally:
            os.seteuid(own)

    def keep(self):
        x = triton.InferInput("x", [1], "FP32").set_data_from_numpy(np.ones(1, np.float32))
        reply = self.client.infer("copy", [x], parameters={"keep.out": True}).get_response()
        return reply.parameters["resident.out"].string_param

    def can_read(self, handle):
        try:
            self.client.infer("copy", [], parameters={"resident.x": handle})
        except InferenceServerException as error:
            assert "NOT_FOUND" in error.status()
            return False
        return True

    def regions(self):
        return list(self.client.get_system_shared_memory_status().regions)


def test_the_socket_and_the_network_have_separate_default_sessions(tmp_path):
    with Server(tmp_path, "--share-over-network", socket=True) as server:
        local, remote = Anonymous(server.local), Anonymous(server.address)
        register(server.local, b"a", ticket=hand_over(server, memfd()).split()[1])
        assert (local.regions(), remote.regions()) == (["a"], [])
        handle = local.keep()
        assert Anonymous(server.local).can_read(handle)
        assert not remote.can_read(handle) and not local.can_read(remote.keep())


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can connect as other users")
def test_each_user_of_a_shared_socket_has_a_default_session_of_its_own(tmp_path):
    with Server(tmp_path, "--socket-mode=0666", socket=True) as server:
        Path(path_of(server)).parent.chmod(0o755)
        users = [None, 60001, 60002]
        handles = [Anonymous(server.local, user).keep() for user in users]
        register(server.local, b"a", ticket=hand_over(server, memfd()).split()[1])
        for user in users:
            caller = Anonymous(server.local, user)
            assert [caller.can_read(handle) for handle in handles] == [u == user for u in users]
            assert caller.regions() == (["a"] if user is None else [])


def test_a_live_socket_is_not_taken_and_a_dead_one_is(server, tmp_path):
    def refusal(path):
        done = command("serve", "--listen=off", "--metrics-listen=off", "--socket", path)
        assert done.returncode != 0
        return done.stderr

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
    assert server.stop() == 0
    wait_until(lambda: os.listdir(precious.parent) == ["file"])
