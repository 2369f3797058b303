"""Makes RPCs to one server, and turns whatever goes wrong into the package's exceptions."""

import os
import queue
from collections.abc import Callable, Generator, Hashable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import grpc

from kernelserve import _errors, _wire
from kernelserve.transport import sockets
from kernelserve.transport.address import Address
from kernelserve.transport.call import Call
from kernelserve.transport.channels import Channels, path
from kernelserve.transport.credentials import Credentials, Tls
from kernelserve.transport.http2 import CallFailed, Connection, ConnectionLimit, StreamRefused
from kernelserve.transport.pool import ConnectionPool
from kernelserve.transport.threads import Task
from kernelserve.transport.tls import TlsFailed

T = TypeVar("T")

_REASON_KEY = "kernelserve-reason"
_RETRY_AFTER_KEY = "kernelserve-retry-after-ms"
_NOT_RUN = {_REASON_KEY: _errors.NOT_RUN}
_SERVING = b"\x08\x01"  # A HealthCheckResponse.
_CLOCK_SLACK_SECONDS = 0.02  # The server may reset a call just before we see its deadline.
_MOST_REFUSED_STREAMS = 3


def _names_a_proxy() -> bool:
    return any(map(os.environ.get, ("grpc_proxy", "https_proxy", "http_proxy")))


def _until_closed(
    next_message: Callable[[], bytes | None], stop: Callable[[], None], end: Callable[[], None]
) -> Generator[bytes, None, None]:
    def next_round() -> bytes | None:
        while (message := next_message()) == b"":  # The status follows the request's end.
            end()
        return message

    try:
        while (message := next_round()) is not None:
            yield message
    except GeneratorExit:
        stop()
        while next_round() is not None:
            pass


def _give_up(replies: Generator[bytes, None, None]) -> None:
    with suppress(_errors.Cancelled):
        replies.throw(_errors.Cancelled("the loop was given up"))


class Endpoint:
    """RPCs go on the package's own connections, or through grpcio where those cannot serve.

    grpcio is needed for gRPC's own address syntax, and for a server that can be reached only
    through the HTTP proxy that the environment names.
    """

    def __init__(self, address: Address, credentials: Credentials, tls: Tls | None = None) -> None:
        self.address = address
        self.closed = False
        self.is_serving: bool | None = None  # As last seen.
        self._credentials = credentials
        self._tls = tls or (credentials.for_tls() if address.tls else None)
        context, for_channels = self._tls or (None, None)
        self.pool = ConnectionPool(address, context)
        self._channels = Channels(address, for_channels)
        self._may_be_direct = sockets.IS_SUPPORTED and bool(address.path or address.host)
        self._may_be_direct &= context is not None or not address.tls
        # Whether our own connections reach the server. None until a call has found out.
        self._is_direct = (bool(address.path) or None) if self._may_be_direct else False

    def sibling(self) -> "Endpoint":
        """Another way to the same server, which shares no connection with this one."""
        other = Endpoint(self.address, self._credentials, self._tls)
        other._is_direct = self._is_direct
        return other

    def ask(self, method: str, call: Call, /, **fields: Any) -> _wire.Message:
        request = _wire.encode(_wire.message(f"{method}Request", **fields))
        return _wire.decode(f"{method}Response", self.exchange(method, request, call))[0]

    def check_health(self, call: Call) -> None:
        try:
            self.is_serving = self.exchange("Check", b"", call) == _SERVING
        except _errors.Error:
            self.is_serving = False

    def exchange(self, method: str, request: bytes, call: Call) -> bytes:
        """A unary RPC, of serialised messages."""

        def through_grpcio(stub: Any, options: dict[str, Any]) -> bytes:
            # A future can be cancelled, but costs a thread.
            if call.cancellation is None:
                return bytes(stub(request, **options))
            return bytes(call.cancellation.watch(stub.future(request, **options)).result())

        def directly(connection: Connection) -> bytes:
            return connection.exchange(request, call.spin)

        if self.pool.is_full:
            return self._on_channel(method, call, through_grpcio, None)
        return self.perform(method, call, directly, through_grpcio)

    def perform(
        self,
        method: str,
        call: Call,
        directly: Callable[[Connection], T],
        through_grpcio: Callable[[Any, dict[str, Any]], T],
        channel: Hashable = None,
    ) -> T:
        """Any RPC. The first function finishes it on a connection, or the second makes it."""
        refusals = 0
        try:
            while connection := self._borrow(call):
                try:
                    connection.start(path(method), self._metadata(call))
                    result = directly(connection)
                except OSError as error:
                    is_unsent = connection.is_sending
                    self.pool.give_back(connection, call)
                    refusals += 1
                    if isinstance(error, StreamRefused) and refusals < _MOST_REFUSED_STREAMS:
                        continue
                    raise self._socket_failure(error, is_unsent, call) from None
                self.pool.give_back(connection, call)
                return result
        except BaseException:
            self.pool.reclaim(call)  # Not every RPC is part of an attempt, which would do this.
            raise
        result = self._on_channel(method, call, through_grpcio, channel)
        self._is_direct = self._is_direct or False
        return result

    def loop(self, request: bytes, call: Call) -> Generator[bytes, None, None]:
        """The replies of RunLoop. Closing this stops the loop, and waits until it has ended.

        Finishing the call's attempt gives up a loop that has not ended, without a wait.
        """
        replies = self._loop(request, call)
        call.cleanups.append(partial(_give_up, replies))
        return replies

    def close(self) -> None:
        self.closed = True
        self.pool.close()
        self._channels.close()

    def _loop(self, request: bytes, call: Call) -> Generator[bytes, None, None]:
        connection = None if self.pool.is_full else self._borrow(call)
        if connection is None:
            yield from self._loop_through_grpcio(request, call)
            return
        is_unsent = True
        try:
            connection.start(path("RunLoop"), self._metadata(call))
            connection.send(b"", memoryview(request))
            is_unsent = False
            yield from _until_closed(
                connection.next_message, lambda: connection.send(b""), connection.end_sending
            )
        except OSError as error:
            raise self._socket_failure(error, is_unsent, call) from None
        finally:
            self.pool.give_back(connection, call)

    def _loop_through_grpcio(self, request: bytes, call: Call) -> Generator[bytes, None, None]:
        """Ctrl-C inside a grpcio stream can hang its channel, so another thread reads this one."""
        requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        answers: queue.SimpleQueue[bytes | BaseException | None] = queue.SimpleQueue()
        wishes: queue.SimpleQueue[bool] = queue.SimpleQueue()  # Whether to read another reply.

        def relay(stub: Any, options: dict[str, Any]) -> None:
            replies = stub(iter(requests.get, None), **options)
            if call.cancellation:
                call.cancellation.watch(replies)
            while wishes.get() and (reply := next(replies, None)) is not None:
                answers.put(reply)
            replies.cancel()

        def read() -> None:
            try:
                answers.put(self._on_channel("RunLoop", call, relay, None))
            except BaseException as failure:
                answers.put(failure)
            requests.put(None)

        def next_message() -> bytes | None:
            if self.closed:  # As at the process's exit, when no other thread runs any more.
                raise _errors.Cancelled("the client is closed")
            wishes.put(True)
            if isinstance(answer := answers.get(), BaseException):
                try:
                    raise answer
                finally:
                    del answer  # It forms a cycle that would hold the caller's tensors.
            return answer

        def stop() -> None:
            requests.put(b"")
            requests.put(None)

        call.cleanups += [stop, partial(wishes.put, False)]
        requests.put(request)
        Task(read)
        yield from _until_closed(next_message, stop, lambda: requests.put(None))

    def _borrow(self, call: Call) -> Connection | None:
        """None if grpcio is to make the RPC."""
        if self._is_direct is False:
            return None
        try:
            connection = self.pool.borrow(call)
        except OSError as error:
            # grpcio tries a proxy, and waits longer for a connection than we do.
            may_be_slow = isinstance(error, TimeoutError) and call.remaining() != 0
            # A peer that has refused TLS would refuse grpcio too, which would not say why.
            is_final = self.address.tls and isinstance(error, TlsFailed | ConnectionLimit)
            if may_be_slow or (self._is_direct is None and (not is_final or _names_a_proxy())):
                return None
            if isinstance(error, ConnectionRefusedError | FileNotFoundError):
                raise _errors.NotListening(self._unavailable(str(error.strerror))) from None
            raise self._socket_failure(error, True, call) from None
        self._is_direct = True
        return connection

    def _on_channel(
        self, method: str, call: Call, work: Callable[[Any, dict[str, Any]], T], key: Hashable
    ) -> T:
        try:
            options = {"timeout": call.remaining(), "metadata": self._metadata(call)}
            return work(self._channels.stub(method, key), options)
        except grpc.FutureCancelledError:
            raise _errors.Cancelled("the call was cancelled") from None
        except grpc.RpcError as error:
            error.__traceback__ = None  # It forms a cycle that would hold the caller's tensors.
            pairs: Any = error.trailing_metadata() or ()
            code, message = error.code().name, error.details() or ""
            raise self._failure(code, message, dict(pairs), call) from None
        except ValueError as error:
            if type(error) is ValueError and self.closed:  # Just now, by another thread.
                raise _errors.Cancelled("the client is closed") from None
            raise

    def _metadata(self, call: Call) -> tuple[tuple[str, str], ...]:
        metadata = [("kernelserve-session", call.session)] if call.session else []
        if token := self._credentials.token():
            metadata.append(("authorization", f"Bearer {token}"))
        if call.traceparent:
            metadata.append(("traceparent", call.traceparent))
        return tuple(metadata)

    def _unavailable(self, cause: str) -> str:
        return f"the server at {self.address.target} is unavailable: {cause}"

    def _socket_failure(self, error: OSError, is_unsent: bool, call: Call) -> _errors.Error:
        if isinstance(error, CallFailed):
            return self._failure(error.code, str(error), error.trailers, call)
        proof = _NOT_RUN if is_unsent or isinstance(error, StreamRefused) else {}
        return self._failure("UNAVAILABLE", error.strerror or str(error), proof, call)

    def _failure(
        self, code: str, message: str, trailers: Mapping[str, str], call: Call
    ) -> _errors.Error:
        if code in ("CANCELLED", "UNAVAILABLE"):
            if self.closed:
                return _errors.Cancelled("the client is closed")
            if call.is_cancelled:
                return _errors.Cancelled("the call was cancelled")
            if (left := call.remaining()) is not None and left < _CLOCK_SLACK_SECONDS:
                return _errors.DeadlineExceeded("the call timed out")
            # We did not cancel: gRPC says so of a call that comes as the server stops listening.
            code, message = "UNAVAILABLE", self._unavailable(message)
            self._channels.forget_all()
            if self._may_be_direct and not self._is_direct:
                self._is_direct = None
        hint = trailers.get(_RETRY_AFTER_KEY, "")
        return _errors.from_status(code, message, trailers.get(_REASON_KEY), hint)
