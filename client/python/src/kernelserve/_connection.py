"""The ways to one server: our own links where they work, and grpcio's channels otherwise."""

import threading
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import grpc

from kernelserve import _errors, _socket, _wire
from kernelserve._address import Address
from kernelserve._credentials import Credentials
from kernelserve._link import CallEnded, Link
from kernelserve._link_pool import LinkPool
from kernelserve._scope import Cancellation, Scope

# As in proto/wire_channel.cc, with a smaller window, since grpcio keeps several copies.
_OPTIONS: list[tuple[str, Any]] = [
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
_PROBES = {"ServerInfo", "Check"}  # Harmless to repeat, so they find out whether links work.
_CODES = {str(code.value[0]): code.name for code in grpc.StatusCode}
_RETRY_AFTER_KEY = "kernelserve-retry-after-ms"
_SERVING = b"\x08\x01"  # A HealthCheckResponse.
_CLOCK_SLACK_SECONDS = 0.02  # The server may reset a call just before we see its deadline.


def _path(method: str) -> str:
    service = "grpc.health.v1.Health" if method == "Check" else "kernelserve.v1.KernelServe"
    return f"/{service}/{method}"


class Connection:
    """Of the channels, 0 carries requests and the others chunks. Each opens when first used."""

    def __init__(self, address: Address, credentials: Credentials) -> None:
        self.address = address
        self.closed = False
        self.is_serving: bool | None = None  # As last seen.
        self.is_plain = (
            _socket.IS_SUPPORTED and not address.tls and bool(address.path or address.host)
        )
        # Whether a link reaches the server and can read its statuses. A proxy may prevent either.
        self.links_work: bool | None = None if self.is_plain else False
        self.links = LinkPool(address)
        self._credentials = credentials
        self._tls = credentials.for_tls() if address.tls else None
        self._lock = threading.Lock()
        self._channels: dict[int, grpc.Channel] = {}
        self._methods: dict[tuple[str, int], Any] = {}

    def call(self, name: str, scope: Scope, /, **fields: Any) -> _wire.Message:
        request = _wire.encode(_wire.message(f"{name}Request", **fields))
        return _wire.decode(f"{name}Response", self.exchange(name, request, scope))[0]

    def check_health(self, scope: Scope) -> None:
        try:
            self.is_serving = self.exchange("Check", b"", scope) == _SERVING
        except _errors.Error:
            self.is_serving = False

    def exchange(self, name: str, request: bytes, scope: Scope) -> bytes:
        if self.links_work is None and name in _PROBES:
            return self._probe(name, request, scope)
        if self.links_work and not self.links.is_full:
            try:
                link = self.open_link(name, scope, scope.cancellation)
            except (ConnectionRefusedError, FileNotFoundError) as error:
                message = f"the server at {self.address.target} is unavailable: {error.strerror}"
                raise _errors.NotListening(message) from None
            except _socket.Silent as error:
                raise self.failure("UNAVAILABLE", str(error), "", scope) from None
            except OSError:
                pass  # Nothing was sent, and grpcio will say what is wrong.
            else:
                return self._exchange_on(link, request, scope)
        return self._exchange_on_channel(name, request, scope)

    def open_link(self, method: str, scope: Scope, cancellation: Cancellation | None) -> Link:
        """Starts a call. The link must be given back to `links`, with the same cancellation."""
        metadata = self._metadata(scope)
        link = self.links.borrow(scope, cancellation)
        link.start(_path(method), metadata)
        return link

    def method(self, name: str, channel: int = 0) -> Any:
        """A gRPC callable that takes and gives serialised messages."""
        with self._lock:
            if self.closed:
                raise _errors.Cancelled("the client is closed")
            if channel not in self._channels:
                self._channels[channel] = self._open_channel()
            if (name, channel) not in self._methods:
                make = getattr(self._channels[channel], _KINDS.get(name, "unary_unary"))
                self._methods[name, channel] = make(_path(name))
            return self._methods[name, channel]

    def arguments(self, scope: Scope) -> dict[str, Any]:
        """For a callable from `method`."""
        return {"timeout": scope.remaining(), "metadata": self._metadata(scope)}

    def translating(self, scope: Scope) -> "_Translating":
        return _Translating(self, scope)

    def failure(self, code: str, message: str, retry_ms: str, scope: Scope) -> _errors.Error:
        if self.closed and code in ("CANCELLED", "UNAVAILABLE"):
            return _errors.Cancelled("the client is closed")
        if scope.is_cancelled:
            return _errors.Cancelled("the call was cancelled")
        if code in ("CANCELLED", "UNAVAILABLE"):
            if (left := scope.remaining()) is not None and left < _CLOCK_SLACK_SECONDS:
                return _errors.DeadlineExceeded("the call timed out")
            # We did not cancel: gRPC says so of a call that comes as the server stops listening.
            code = "UNAVAILABLE"
            message = f"the server at {self.address.target} is unavailable: {message}"
            with self._lock:
                # A failed channel refuses calls while it backs off, where a new one tries at once.
                # The old ones close when their last call ends.
                self._channels, self._methods = {}, {}
                self.links_work = self.links_work or (None if self.is_plain else False)
        return _errors.from_status(code, message, retry_ms)

    def close(self) -> None:
        with self._lock:
            self.closed = True
            channels, self._channels, self._methods = self._channels, {}, {}
        self.links.close()
        for channel in channels.values():
            channel.close()

    def _metadata(self, scope: Scope) -> tuple[tuple[str, str], ...]:
        metadata = [("kernelserve-session", scope.session)] if scope.session else []
        if token := self._credentials.token():
            metadata.append(("authorization", f"Bearer {token}"))
        if scope.traceparent:
            metadata.append(("traceparent", scope.traceparent))
        return tuple(metadata)

    def _open_channel(self) -> grpc.Channel:
        name = self.address.name  # The certificate is for the name, and not for its record.
        options = [*_OPTIONS, ("grpc.default_authority", name)] if name else _OPTIONS
        if self._tls is None:
            return grpc.insecure_channel(self.address.target, options)
        return grpc.secure_channel(self.address.target, self._tls, options)

    def _probe(self, name: str, request: bytes, scope: Scope) -> bytes:
        link = None
        with suppress(OSError):
            link = self.open_link(name, scope, scope.cancellation)
        if link is not None:
            try:
                return self._exchange_on(link, request, scope)
            except _errors.Error:
                if link.trailers and link.trailers.get("grpc-status") in _CODES:
                    raise
        reply = self._exchange_on_channel(name, request, scope)
        self.links_work = self.links_work or False
        return reply

    def _exchange_on(self, link: Link, request: bytes, scope: Scope) -> bytes:
        reply = None
        try:
            with suppress(CallEnded):
                reply = link.exchange(request, scope.spin_seconds)
            trailers = link.trailers or {}
        except OSError as error:
            raise self.failure("UNAVAILABLE", error.strerror or str(error), "", scope) from None
        finally:
            self.links.give_back(link, scope.cancellation)
        code = _CODES.get(trailers.get("grpc-status", ""))
        if code == "OK" and reply is not None:
            self.links_work = True
            return reply
        if code in (None, "OK"):
            raise self.failure("UNKNOWN", "the server's answer is not gRPC's", "", scope)
        message = unquote(trailers.get("grpc-message", ""))
        raise self.failure(str(code), message, trailers.get(_RETRY_AFTER_KEY, ""), scope)

    def _exchange_on_channel(self, name: str, request: bytes, scope: Scope) -> bytes:
        method = self.method(name)
        with self.translating(scope):
            # A future can be cancelled, but costs a thread.
            if scope.cancellation is None:
                reply = method(request, **self.arguments(scope))
            else:
                call = method.future(request, **self.arguments(scope))
                reply = scope.cancellation.watch(call).result()
        return bytes(reply)


class _Translating:
    """Turns grpcio's exceptions into ours.

    With `contextmanager` they would be part of a cycle, which keeps the caller's tensors alive.
    """

    def __init__(self, connection: Connection, scope: Scope) -> None:
        self._connection, self._scope = connection, scope

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, failure: Any, _trace: object) -> None:
        if isinstance(failure, grpc.FutureCancelledError):
            raise _errors.Cancelled("the call was cancelled") from None
        if type(failure) is ValueError and self._connection.closed:  # Just now, by another thread.
            raise _errors.Cancelled("the client is closed") from None
        if isinstance(failure, grpc.RpcError):
            pairs: Any = failure.trailing_metadata() or ()
            status = failure.code().name, failure.details() or ""
            hint = dict(pairs).get(_RETRY_AFTER_KEY, "")
            raise self._connection.failure(*status, hint, self._scope) from None
