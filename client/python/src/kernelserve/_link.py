"""gRPC calls, one after another, on a plain socket and in the caller's own thread.

grpcio hands each call between several threads, which is most of a small call's time, and copies
every message while it holds the GIL, which caps all threads together near 2 GB/s. This is only as
much of HTTP/2 as gRPC's own servers use. Whatever goes wrong is an OSError.
"""

import struct
import time
from contextlib import suppress

from kernelserve import _hpack
from kernelserve._address import Address
from kernelserve._scope import Scope
from kernelserve._socket import Socket

_DATA, _HEADERS, _RST_STREAM, _SETTINGS, _PING, _GOAWAY, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
_END_STREAM, _ACK, _END_HEADERS, _PADDED, _PRIORITY = 1, 1, 4, 8, 32
_INITIAL_WINDOW_SIZE, _MAX_FRAME_SIZE = 4, 5
_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_FRAME_HEADER, _MESSAGE_HEADER = struct.Struct(">IBI"), struct.Struct(">BI")
_DEFAULT_WINDOW = 65_535
_RECEIVE_WINDOW = 1 << 30  # TCP's own window does the pacing.
_LAST_STREAM = 1 << 30
_SMALL_BYTES = 16 << 10  # Cheaper to copy than to give a system call.


class CallEnded(ConnectionError):
    """The server ended the call before its reply. The link's `trailers` say why."""


class TurnedAway(ConnectionError):
    """The peer closed a new connection without a word, as a server at its limit does."""


def _frame_header(size: int, kind: int, flags: int, stream: int) -> bytes:
    return _FRAME_HEADER.pack(size << 8 | kind, flags, stream)


def _frame(kind: int, flags: int, stream: int, body: bytes = b"") -> bytes:
    return _frame_header(len(body), kind, flags, stream) + body


def _window_update(stream: int, size: int) -> bytes:
    return _frame(_WINDOW_UPDATE, 0, stream, struct.pack(">I", size))


def _timeout_header(seconds: float) -> bytes:
    """gRPC allows eight digits."""
    text = f"{int(seconds * 1e3) + 1}m" if seconds < 9e4 else f"{int(seconds / 60) + 1}M"
    return b"\0\x0cgrpc-timeout%c%s" % (len(text), text.encode())


class Link:
    def __init__(self, address: Address, scope: Scope) -> None:
        self.trailers: dict[str, str] | None = {}  # None during a call.
        self.started_at = 0.0
        self.is_greeted = False
        self._socket = Socket(address, scope.remaining, ping=_frame(_PING, 0, 0, bytes(8)))
        authority = "localhost" if address.path else address.name or address.target
        pseudo = ((":method", "POST"), (":scheme", "http"), (":authority", authority))
        self._pseudo_headers = _hpack.encode(pseudo)
        self._decoder = _hpack.Decoder()
        settings = (_INITIAL_WINDOW_SIZE, _RECEIVE_WINDOW, _MAX_FRAME_SIZE, 4 << 20)
        self._unsent = (
            _PREFACE
            + _frame(_SETTINGS, 0, 0, struct.pack(">HIHI", *settings))
            + _window_update(0, _RECEIVE_WINDOW - _DEFAULT_WINDOW)
        )
        self._stream = -1
        # What may be sent: on the connection, on this stream, and on a new one.
        self._window = self._stream_window = self._initial_window = _DEFAULT_WINDOW
        self._largest_frame = 16_384
        self._unread = 0  # Of the present DATA frame.
        self._received = 0  # Since the last window update.
        self._is_sending = False
        self._is_spent = False

    @property
    def is_idle(self) -> bool:
        """Whether its last call ended cleanly, so that it can carry another."""
        return not (self.trailers is None or self._is_sending or self._is_spent)

    def greet(self) -> None:
        """Waits for the server's first frame, its settings. No call is lost if it sends none."""
        try:
            self._write(b"")
            self._read_frame()
        except (ConnectionResetError, BrokenPipeError) as error:
            raise TurnedAway(str(error)) from None
        self.is_greeted = True

    def resume(self, scope: Scope) -> bool:
        """False if the server has closed the link since its last call."""
        self._socket.remaining = scope.remaining
        with suppress(OSError):
            while self._socket.has_input():
                self._read_frame()
            return self.is_idle
        return False

    def close(self) -> None:
        self._socket.close()

    def cancel(self) -> None:
        """Wakes and fails the thread that uses the link."""
        self._is_spent = True
        self._socket.shut_down()

    def start(self, path: str, metadata: tuple[tuple[str, str], ...]) -> None:
        self._stream += 2
        self._is_spent |= self._stream > _LAST_STREAM
        self._stream_window = self._initial_window
        self.trailers, self._is_sending, self.started_at = None, True, time.monotonic()
        headers = ((":path", path), ("content-type", "application/grpc"), ("te", "trailers"))
        block = self._pseudo_headers + _hpack.encode(headers + metadata)
        if (seconds := self._socket.remaining()) is not None:
            block += _timeout_header(seconds)
        self._unsent += _frame(_HEADERS, _END_HEADERS, self._stream, block)

    def exchange(self, request: bytes, spin_seconds: float = 0) -> bytes:
        """The rest of a unary call."""
        self.send(b"", memoryview(request), last=True)
        end = time.monotonic() + spin_seconds
        while time.monotonic() < end and not self._socket.has_input():
            pass
        return self.finish()

    def send(self, head: bytes, tail: memoryview | bytes = b"", last: bool = False) -> None:
        """Sends the message that the two parts make up."""
        head = _MESSAGE_HEADER.pack(0, len(head) + len(tail)) + head
        if len(tail) <= _SMALL_BYTES:
            head, tail = head + tail, b""
        while left := len(head) + len(tail):
            size = min(left, self._largest_frame, self._window, self._stream_window)
            if size <= 0:
                self._read_call_frame()
                continue
            self._window -= size
            self._stream_window -= size
            flags = _END_STREAM if last and size == left else 0
            of_tail = max(size - len(head), 0)
            self._write(_frame_header(size, _DATA, flags, self._stream) + head[:size])
            self._socket.write(tail[:of_tail])
            head, tail = head[size:], tail[of_tail:]
        self._is_sending = not last

    def finish(self) -> bytes:
        """Ends the sending, and gives the call's one reply."""
        if self._is_sending:
            self._write(_frame(_DATA, _END_STREAM, self._stream))
            self._is_sending = False
        reply = self.read(self.next_message_size())
        self.await_end()
        return reply

    def next_message_size(self) -> int:
        compressed, size = _MESSAGE_HEADER.unpack(self.read(_MESSAGE_HEADER.size))
        if compressed:
            raise ConnectionError("the message is compressed")
        return int(size)

    def read(self, size: int) -> bytes:
        while size and not self._unread:
            self._read_call_frame()
        if size <= min(self._unread, _SMALL_BYTES):
            self._unread -= size
            return self._socket.read(size)
        data = bytearray(size)
        self.read_into(memoryview(data))
        return data  # type: ignore[return-value]

    def read_into(self, target: memoryview) -> None:
        while target:
            while not self._unread:
                self._read_call_frame()
            size = min(len(target), self._unread)
            self._socket.read_into(target[:size])
            self._unread -= size
            target = target[size:]

    def await_end(self) -> None:
        """Lets the server finish, so that it does not count the call as cancelled."""
        while self.trailers is None:
            self._read_frame()

    def _write(self, data: bytes) -> None:
        self._socket.write(self._unsent + data)
        self._unsent = b""

    def _read_call_frame(self) -> None:
        if self.trailers is not None:
            raise CallEnded
        self._read_frame()

    def _read_frame(self) -> None:
        """Acts on a control frame, and leaves a DATA frame's body in the socket."""
        word, flags, stream = _FRAME_HEADER.unpack(self._socket.read(_FRAME_HEADER.size))
        size, kind = word >> 8, word & 0xFF
        if self._unread or (kind == _DATA and (stream != self._stream or flags & _PADDED)):
            raise ConnectionError("its frames are unusual")
        if kind == _DATA:
            self._unread = size
            self._received += size
            if self._received > _RECEIVE_WINDOW // 2:
                self._write(b"".join(_window_update(i, self._received) for i in (0, stream)))
                self._received = 0
            return
        if size > _SMALL_BYTES or stream > max(self._stream, 0):
            raise ConnectionError("it does not speak plain gRPC")
        try:
            self._act_on(kind, flags, stream, self._socket.read(size))
        except (IndexError, struct.error):
            raise ConnectionError("a frame is malformed") from None

    def _act_on(self, kind: int, flags: int, stream: int, body: bytes) -> None:
        in_call = self.trailers is None
        if kind == _HEADERS:
            if flags & (_END_HEADERS | _PADDED | _PRIORITY) != _END_HEADERS:
                raise ConnectionError("its headers are unusual")
            headers = self._decoder.decode(body)
            if flags & _END_STREAM:
                self.trailers = headers
        elif kind == _WINDOW_UPDATE and stream == 0:
            self._window += int.from_bytes(body, "big")
        elif kind == _WINDOW_UPDATE and stream == self._stream:
            self._stream_window += int.from_bytes(body, "big")
        elif kind == _PING and not flags & _ACK:
            self._write(_frame(_PING, _ACK, 0, body))
        elif kind == _SETTINGS and not flags & _ACK:
            settings = dict(struct.iter_unpack(">HI", body))
            window = settings.get(_INITIAL_WINDOW_SIZE, self._initial_window)
            self._stream_window += window - self._initial_window
            self._initial_window = window
            self._largest_frame = settings.get(_MAX_FRAME_SIZE, self._largest_frame)
            self._write(_frame(_SETTINGS, _ACK, 0))
        elif kind == _GOAWAY:
            self._is_spent = True
            if in_call and int.from_bytes(body[:4], "big") < self._stream:
                raise ConnectionError("it takes no more calls")
        elif kind == _RST_STREAM and in_call and stream == self._stream:
            raise ConnectionError("it reset the call")
