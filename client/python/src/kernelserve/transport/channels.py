"""grpcio's channels to one server, for the calls that the package's own connections cannot make."""

import threading
from collections.abc import Hashable
from typing import Any

import grpc

from kernelserve import _errors
from kernelserve.transport.address import Address
from kernelserve.transport.threads import Task

# As in proto/wire_channel.cc, with a smaller window, since grpcio keeps several copies.
_OPTIONS: list[tuple[str, Any]] = [
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 4 << 20),
    ("grpc.http2.max_frame_size", 4 << 20),
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", -1),
    # Without a retry policy, grpcio repeats only what GOAWAY or REFUSED_STREAM refused, and only
    # if the request fits this buffer. A request holds up to 4 MiB each of inputs and of steps.
    ("grpc.service_config_disable_resolution", 1),
    ("grpc.per_rpc_retry_buffer_size", 9 << 20),
]
_KINDS = {
    "WriteTensor": "stream_unary",
    "ReadTensor": "unary_stream",
    "HoldSession": "unary_stream",
    "RunLoop": "stream_stream",
}

# Ctrl-C can leave a channel's lock held by the main thread, so no other thread waits for that one.
# The main thread goes on using it: grpcio never frees an interrupted call or closes its connection,
# so a new channel after each interrupt would leave one more connection open.
_MAIN_THREAD = "main"


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def path(method: str) -> str:
    service = "grpc.health.v1.Health" if method == "Check" else "kernelserve.v1.KernelServe"
    return f"/{service}/{method}"


class Channels:
    """Each channel has a key and a connection of its own, and opens when it is first used."""

    def __init__(self, address: Address, tls: grpc.ChannelCredentials | None) -> None:
        self._address, self._tls = address, tls
        self._closed = False
        self._lock = threading.Lock()
        self._open: dict[Hashable, tuple[grpc.Channel, dict[str, Any]]] = {}

    def stub(self, method: str, key: Hashable) -> Any:
        """A gRPC callable that takes and gives serialised messages."""
        if _is_main_thread():
            key = _MAIN_THREAD
        with self._lock:
            if self._closed:
                raise _errors.Cancelled("the client is closed")
            if key not in self._open:
                self._open[key] = self._connect(), {}
            channel, stubs = self._open[key]
            if method not in stubs:
                stubs[method] = getattr(channel, _KINDS.get(method, "unary_unary"))(path(method))
            return stubs[method]

    def forget_all(self) -> None:
        """A failed channel refuses calls while it backs off, where a new one tries at once.

        The old ones close when their last call ends.
        """
        with self._lock:
            self._open = {}

    def close(self) -> None:
        with self._lock:
            self._closed = True
            closing, self._open = self._open, {}
        for key, (channel, _) in closing.items():
            if key == _MAIN_THREAD and not _is_main_thread():
                Task(channel.close)
            else:
                channel.close()

    def _connect(self) -> grpc.Channel:
        name = self._address.name  # The certificate is for the name, and not for its record.
        options = [*_OPTIONS, ("grpc.default_authority", name)] if name else _OPTIONS
        if self._tls is None:
            return grpc.insecure_channel(self._address.target, options)
        return grpc.secure_channel(self._address.target, self._tls, options)
