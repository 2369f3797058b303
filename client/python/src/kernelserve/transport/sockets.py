"""A buffered socket whose waits end at a call's deadline, or when the peer falls silent."""

import select
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from kernelserve.transport.address import Address

IS_SUPPORTED = hasattr(socket, "MSG_DONTWAIT")

_CONNECT_SECONDS = 2.0
_TICK_SECONDS = 1.0  # How often a wait looks at the deadline.
_PING_TICKS, _DEAD_TICKS = 30, 90  # As gRPC's keepalive is set.
_BUFFER_BYTES = 16 << 10
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # A program may have turned the signal on again.


def _connect(address: Address, seconds: float) -> socket.socket:
    if not address.path:
        made = socket.create_connection((address.host, address.port), seconds)
        made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Closing with a reset frees the port at once, which a long series of transfers needs.
        made.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        return made
    made = socket.socket(socket.AF_UNIX)
    try:
        made.settimeout(seconds)
        made.connect(address.path)
    except OSError:
        made.close()
        raise
    return made


class Socket:
    """`remaining` gives the present call's seconds, and `ping` is sent to a silent peer."""

    def __init__(
        self, address: Address, remaining: Callable[[], float | None], ping: bytes
    ) -> None:
        self.remaining = remaining
        self._ping = ping
        self._buffer, self._at = b"", 0
        self._armed = 0.0
        self._socket = _connect(address, self._seconds(_CONNECT_SECONDS))
        self._socket.settimeout(None)
        self._poller = select.poll()
        self._poller.register(self._socket, select.POLLIN)

    def handshake(self) -> None:
        """Comes before any other use."""

    def close(self) -> None:
        self._socket.close()

    def shut_down(self) -> None:
        """Wakes and fails the thread that uses the socket."""
        with suppress(OSError):
            # A TLS socket's own method would drop its encryption, under that thread.
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def has_input(self) -> bool:
        if self._at == len(self._buffer):
            if (waiting := self._receive_waiting(_BUFFER_BYTES)) is None:
                return False
            self._buffer, self._at = waiting, 0
        return True

    def sleep_until_input(self, seconds: float) -> None:
        """For no longer than the whole milliseconds in `seconds`."""
        if (milliseconds := int(seconds * 1e3)) > 0:
            self._poller.poll(milliseconds)

    def write(self, data: bytes | memoryview) -> None:
        while data:
            sent = self._wait(False, self._send, data)
            data = memoryview(data)[sent:]

    def read(self, size: int) -> bytes:
        """For a few bytes."""
        while len(self._buffer) - self._at < size:
            more = self._wait(True, self._socket.recv, _BUFFER_BYTES)
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        self._at += size
        return self._buffer[self._at - size : self._at]

    def read_into(self, target: memoryview) -> None:
        size = min(len(target), len(self._buffer) - self._at)
        target[:size] = self.read(size)
        while target := target[size:]:
            size = self._wait(True, self._receive_into, target)

    # These four are all that TLS does differently. A wait that runs out raises one of `_LATE`.

    _LATE: tuple[type[OSError], ...] = (BlockingIOError,)

    def _arm(self, seconds: float) -> None:
        """The kernel times the waits. Python would, with a poll before each, and no MSG_WAITALL."""
        time = struct.pack("ll", *divmod(int(seconds * 1e6) + 1, 1_000_000))
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, time)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, time)

    def _send(self, data: bytes | memoryview) -> int:
        return self._socket.send(data, _NO_SIGPIPE)

    def _receive_into(self, target: memoryview) -> int:
        return self._socket.recv_into(target, 0, socket.MSG_WAITALL)

    def _receive_waiting(self, size: int) -> bytes | None:
        try:
            return self._socket.recv(size, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return None

    def _seconds(self, most: float) -> float:
        remaining = self.remaining()
        if remaining == 0:
            raise TimeoutError
        return most if remaining is None else min(remaining, most)

    def _wait(self, may_ping: bool, move: Callable[..., Any], *arguments: object) -> Any:
        for tick in range(1, _DEAD_TICKS + 1):
            seconds = self._seconds(_TICK_SECONDS)
            if seconds != self._armed:
                self._arm(seconds)
                self._armed = seconds
            try:
                if moved := move(*arguments):
                    return moved
                raise ConnectionResetError("the connection was closed")
            except self._LATE:
                if may_ping and tick == _PING_TICKS:
                    self.write(self._ping)
        raise ConnectionError(f"it has been silent for {_DEAD_TICKS * _TICK_SECONDS:g} s")
