"""A `Socket` over TLS, which accepts the servers that gRPC accepts."""

import ipaddress
import signal
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from kernelserve.transport.address import Address
from kernelserve.transport.sockets import Socket

# Python reports nothing of a write until all of it has left, so a larger one could seem stalled.
_MOST_WRITE_BYTES = 256 << 10
_MOST_READ_BYTES = 256 << 10
_CLOSED = (ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError)


class TlsFailed(ConnectionError):
    """One end did not accept the other, or the peer does not speak TLS."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"TLS failed: {cause}")


def _relies_on_wrong_common_name(certificate: Any, host: str) -> bool:
    """OpenSSL tries each common name unless there is a DNS name.

    gRPC tries only the first, and only if there is no alternative name of any kind.
    """
    with suppress(ValueError):
        ipaddress.ip_address(host)
        return False
    if kinds := {kind for kind, _ in certificate.get("subjectAltName", ())}:
        return "DNS" not in kinds
    names = [name for part in certificate["subject"] for key, name in part if key == "commonName"]
    return len(names) > 1 and names[0].lower() != host.lower()


def _without_sigpipe(work: Callable[..., Any], *arguments: object) -> Any:
    """OpenSSL writes without MSG_NOSIGNAL, even in a read, and a program may have SIGPIPE on."""
    pipe = signal.SIGPIPE
    if signal.getsignal(pipe) == signal.SIG_IGN or pipe in signal.pthread_sigmask(
        signal.SIG_BLOCK, ()
    ):
        return work(*arguments)
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, [pipe])
        return work(*arguments)
    finally:
        if pipe in signal.sigpending():
            signal.sigwait([pipe])
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [pipe])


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
        self._can_write = True
        self._name = address.server_name.partition("%")[0].removesuffix(".")  # Less an IPv6 zone.
        self._socket = context.wrap_socket(
            self._socket, server_hostname=self._name, do_handshake_on_connect=False
        )

    def handshake(self) -> None:
        def shake() -> bool:
            self._socket.do_handshake()
            return True

        self._wait(False, shake)
        if self._socket.selected_alpn_protocol() != "h2":
            raise TlsFailed("the peer does not offer HTTP/2")
        if _relies_on_wrong_common_name(self._socket.getpeercert(), self._name):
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
        read, now, done = self._socket.read, time.monotonic, 0
        size = min(len(target), _MOST_READ_BYTES)
        end = now() + self._armed  # Each record could take that long, and the deadline pass.
        try:
            while done < size and (count := read(size - done, target[done:])):
                done += count  # type: ignore[operator]
                if now() > end:
                    break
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
            waiting: bytes = _without_sigpipe(self._socket.recv, size)
        except ssl.SSLWantReadError:  # Part of a record, or one that holds no data.
            return None
        return waiting

    def _wait(self, may_ping: bool, move: Callable[..., Any], *arguments: object) -> Any:
        try:
            return _without_sigpipe(super()._wait, may_ping, move, *arguments)
        except _CLOSED:
            raise ConnectionResetError("the connection was closed") from None
        except ssl.SSLCertVerificationError as error:
            raise TlsFailed(error.verify_message) from None
        except ssl.SSLError as error:
            raise TlsFailed((error.reason or str(error)).lower().replace("_", " ")) from None
