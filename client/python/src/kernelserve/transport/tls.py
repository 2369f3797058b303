"""A `Socket` over TLS, which accepts the servers that gRPC accepts."""

import select
import ssl
from collections.abc import Callable
from typing import Any

from kernelserve.transport.address import Address
from kernelserve.transport.sockets import Socket

# Python reports nothing of a write until all of it has left, so a larger one could seem stalled.
_MOST_WRITE_BYTES = 256 << 10
_MOST_READ_BYTES = 256 << 10  # Between two looks at the deadline.
_CLOSED = (ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError)
_NAME_KINDS = {"DNS", "IP Address", "URI", "email"}


class TlsFailed(ConnectionError):
    """One end did not accept the other, or the peer does not speak TLS."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"TLS failed: {cause}")


class TlsSocket(Socket):
    """Only the thread that uses the socket touches OpenSSL's state: `shut_down` goes below it."""

    _LATE = (TimeoutError,)
    _socket: ssl.SSLSocket

    def __init__(
        self,
        address: Address,
        remaining: Callable[[], float | None],
        ping: bytes,
        context: ssl.SSLContext,
    ) -> None:
        super().__init__(address, remaining, ping)
        self._name, self._can_write = address.server_name.removesuffix("."), True
        self._socket = context.wrap_socket(
            self._socket, server_hostname=self._name, do_handshake_on_connect=False
        )
        self._poller = select.poll()
        self._poller.register(self._socket, select.POLLIN)

    def handshake(self) -> None:
        def shake() -> bool:
            self._socket.do_handshake()
            return True

        self._wait(False, shake)
        if self._socket.selected_alpn_protocol() != "h2":
            raise TlsFailed("the peer does not offer HTTP/2")
        # OpenSSL tries the common name unless there is a DNS name, and gRPC unless there is any.
        certificate: Any = self._socket.getpeercert()
        kinds = {kind for kind, _ in certificate.get("subjectAltName", ())} & _NAME_KINDS
        is_number = ":" in self._name or self._name.replace(".", "").isdecimal()
        if kinds and "DNS" not in kinds and not is_number:
            raise TlsFailed(f"Hostname mismatch, certificate is not valid for {self._name!r}")

    def _arm(self, seconds: float) -> None:
        """Python polls only when OpenSSL has run out of input, and ignores the kernel's timers."""
        self._socket.settimeout(seconds)

    def _send(self, data: bytes | memoryview) -> int:
        # After a failed write OpenSSL takes no other, but the peer's last words can still be read.
        if not self._can_write:
            raise BrokenPipeError("the connection was closed")
        try:
            return self._socket.write(data[:_MOST_WRITE_BYTES])
        except (ConnectionError, *_CLOSED):
            self._can_write = False
            raise

    def _receive_into(self, target: memoryview) -> int:
        """Each read gives one record of 16 KiB. All threads' loops share the GIL, so it is bare."""
        read, done = self._socket.read, 0
        size = min(len(target), _MOST_READ_BYTES)
        try:
            while done < size and (count := read(size - done, target[done:])):
                done += count  # type: ignore[operator]
        except TimeoutError:
            if not done:
                raise
        return done

    def _receive_waiting(self, size: int) -> bytes | None:
        if not (self._socket.pending() or self._poller.poll(0)):
            return None
        self._armed = 0
        self._arm(0)
        try:
            return self._socket.recv(size)
        except ssl.SSLWantReadError:  # Part of a record, or one that holds no data.
            return None

    def _wait(self, may_ping: bool, move: Callable[..., Any], *arguments: object) -> Any:
        try:
            return super()._wait(may_ping, move, *arguments)
        except _CLOSED:
            raise ConnectionResetError("the connection was closed") from None
        except ssl.SSLCertVerificationError as error:
            raise TlsFailed(error.verify_message) from None
        except ssl.SSLError as error:
            raise TlsFailed((error.reason or str(error)).lower().replace("_", " ")) from None
