"""Channels to one server, and the deadline and cancellation that a call's RPCs share."""

import threading
import time
from contextvars import ContextVar
from typing import Any

import grpc

from kernelserve import _errors, _wire

# As in proto/wire_channel.cc, with a smaller window, since grpcio keeps several copies.
_OPTIONS = [
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 4 << 20),
    ("grpc.http2.max_frame_size", 4 << 20),
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
    ("grpc.max_receive_message_length", -1),
]
_KINDS = {"WriteTensor": "stream_unary", "ReadTensor": "unary_stream"}
_LONGEST_SECONDS = 1e8  # gRPC takes a far larger timeout as one that has passed.


class Cancellation:
    """Cancels RPCs from another thread, including those that start later."""

    def __init__(self) -> None:
        self._calls: list[Any] = []
        self._cancelled = False

    def watch(self, call: Any) -> Any:
        self._calls.append(call)
        if self._cancelled:
            call.cancel()
        return call

    def cancel(self) -> None:
        self._cancelled = True
        for call in list(self._calls):
            call.cancel()


# Set where the asyncio client runs a blocking call.
CANCELLATION: ContextVar[Cancellation | None] = ContextVar("cancellation", default=None)


class Scope:
    """What all RPCs of one call share."""

    def __init__(self, timeout: float | None, session: str = "") -> None:
        self.session = session
        self.cancellation = CANCELLATION.get()
        self._end = None if timeout is None else time.monotonic() + min(timeout, _LONGEST_SECONDS)

    def remaining(self) -> float | None:
        return None if self._end is None else max(self._end - time.monotonic(), 0)

    def arguments(self) -> dict[str, Any]:
        metadata = (("kernelserve-session", self.session),) if self.session else None
        return {"timeout": self.remaining(), "metadata": metadata}


class Connection:
    """Channel 0 carries requests, and the others chunks. Each opens when it is first used."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.closed = False
        self._lock = threading.Lock()
        self._channels: dict[int, grpc.Channel] = {}
        self._methods: dict[tuple[str, int], Any] = {}

    def method(self, name: str, channel: int = 0) -> Any:
        """A gRPC callable that takes and gives serialised messages."""
        with self._lock:
            if self.closed:
                raise _errors.Cancelled("the client is closed")
            if channel not in self._channels:
                self._channels[channel] = grpc.insecure_channel(self.address, _OPTIONS)
            if (name, channel) not in self._methods:
                make = getattr(self._channels[channel], _KINDS.get(name, "unary_unary"))
                self._methods[name, channel] = make(f"/kernelserve.v1.KernelServe/{name}")
            return self._methods[name, channel]

    def translating(self) -> "_Translating":
        return _Translating(self)

    def forget_channels(self) -> None:
        """The old ones close when their last call ends."""
        with self._lock:
            self._channels, self._methods = {}, {}

    def exchange(self, name: str, request: bytes, scope: Scope) -> bytes:
        method = self.method(name)
        with self.translating():
            # A future can be cancelled, but costs a thread.
            if scope.cancellation is None:
                reply = method(request, **scope.arguments())
            else:
                call = method.future(request, **scope.arguments())
                reply = scope.cancellation.watch(call).result()
        return bytes(reply)

    def call(self, name: str, scope: Scope, /, **fields: Any) -> _wire.Message:
        request = _wire.encode(_wire.message(f"{name}Request", **fields))
        return _wire.decode(f"{name}Response", self.exchange(name, request, scope))[0]

    def close(self) -> None:
        with self._lock:
            self.closed = True
            channels, self._channels, self._methods = self._channels, {}, {}
        for channel in channels.values():
            channel.close()


class _Translating:
    """Turns gRPC's exceptions into ours.

    With `contextmanager` they would be part of a cycle, which keeps the caller's tensors alive.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, failure: BaseException | None, _trace: object) -> None:
        if isinstance(failure, grpc.FutureCancelledError):
            raise _errors.Cancelled("the call was cancelled") from None
        if type(failure) is ValueError and self._connection.closed:  # Just now, by another thread.
            raise _errors.Cancelled("the client is closed") from None
        if isinstance(failure, grpc.RpcError):
            if failure.code() == grpc.StatusCode.UNAVAILABLE:
                # A failed channel refuses calls while it backs off, where a new one tries at once.
                self._connection.forget_channels()
            raise _errors.from_rpc(failure, self._connection.address) from None
