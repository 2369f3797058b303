"""gRPC calls, one after another, on a socket of our own and in the caller's own thread.

grpcio hands each call between several threads, which is most of a small call's time, and copies
every message while it holds the GIL, which caps all threads together near 2 GB/s. Python's HTTP/2
libraries copy each message too, so the framing is done here. Whatever goes wrong is an OSError.
"""

import ssl
import struct
import time
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import unquote

import grpc
from hpack import HPACKError

from kernelserve.transport import headers
from kernelserve.transport.address import Address
from kernelserve.transport.call import Call
from kernelserve.transport.sockets import Socket
from kernelserve.transport.tls import TlsSocket

_DATA, _HEADERS, _RST_STREAM, _SETTINGS, _PING, _GOAWAY, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
_CONTINUATION = 9
_END_STREAM, _ACK, _END_HEADERS, _PADDED, _PRIORITY = 1, 1, 4, 8, 32
_INITIAL_WINDOW_SIZE, _MAX_FRAME_SIZE = 4, 5
_REFUSED_STREAM, _ENHANCE_YOUR_CALM = 7, 11
_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_FRAME_HEADER, _MESSAGE_HEADER = struct.Struct(">IBI"), struct.Struct(">BI")
_DEFAULT_WINDOW = 65_535
_RECEIVE_WINDOW = 1 << 30  # TCP's own window does the pacing.
_LAST_STREAM = 1 << 30
_SMALL_BYTES = 16 << 10  # Cheaper to copy than to give a system call.
_MOST_HEADER_BYTES = 64 << 10
_CLOSED_IN_TLS = (
    "it closed the connection during the TLS handshake, as a server does that wants a client"
    " certificate which it trusts, has no TLS, or has no room"
)

_CODES = {str(code.value[0]): code.name for code in grpc.StatusCode}
# gRPC's standard mapping, for an answer that comes from a proxy and so has no gRPC status.
_CODES_OF_HTTP = {
    "400": "INTERNAL",
    "401": "UNAUTHENTICATED",
    "403": "PERMISSION_DENIED",
    "404": "UNIMPLEMENTED",
    **dict.fromkeys(("429", "502", "503", "504"), "UNAVAILABLE"),
}


class CallFailed(OSError):
    """The peer ended the call with a status other than OK."""

    def __init__(self, code: str, message: str, trailers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.code, self.trailers = code, trailers or {}


class StreamRefused(ConnectionError):
    """The peer promises, by GOAWAY or REFUSED_STREAM, that it did not process the call."""


class ConnectionLimit(ConnectionError):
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
    return headers.encode((("grpc-timeout", text),))


def _failure(trailers: Mapping[str, str]) -> CallFailed:
    code = _CODES.get(trailers.get("grpc-status", ""), "OK")
    if code != "OK":
        return CallFailed(code, unquote(trailers.get("grpc-message", "")), trailers)
    status = trailers.get(":status", "200")
    if status != "200":
        message = f"a proxy or web server answered with HTTP status {status}"
        return CallFailed(_CODES_OF_HTTP.get(status, "UNKNOWN"), message)
    return CallFailed("UNKNOWN", "the server's answer is not gRPC's")


class Connection:
    """One HTTP/2 connection, which carries one call at a time."""

    def __init__(self, address: Address, tls: ssl.SSLContext | None, call: Call) -> None:
        self.started_at = 0.0
        self.is_established = False
        self.is_sending = False  # The present call's request is not yet complete.
        self._trailers: dict[str, str] | None = {}  # None during a call.
        settings = address, call.remaining, _frame(_PING, 0, 0, bytes(8))
        self._socket = TlsSocket(*settings, tls) if tls else Socket(*settings)
        authority = "localhost" if address.path else address.name or address.target
        scheme = "https" if tls else "http"
        pseudo = ((":method", "POST"), (":scheme", scheme), (":authority", authority))
        self._pseudo_headers = headers.encode(pseudo)
        self._decoder = headers.Decoder()
        limits = (_INITIAL_WINDOW_SIZE, _RECEIVE_WINDOW, _MAX_FRAME_SIZE, 4 << 20)
        self._unsent = (
            _PREFACE
            + _frame(_SETTINGS, 0, 0, struct.pack(">HIHI", *limits))
            + _window_update(0, _RECEIVE_WINDOW - _DEFAULT_WINDOW)
        )
        self._stream = -1
        # What may be sent: on the connection, on this stream, and on a new one.
        self._window = self._stream_window = self._initial_window = _DEFAULT_WINDOW
        self._largest_frame = 16_384
        self._unread = self._padding = 0  # Of the present DATA frame.
        self._received = 0  # Since the last window update.
        self._takes_calls = True

    @property
    def is_idle(self) -> bool:
        """Whether its last call ended cleanly, so that it can carry another."""
        return self._takes_calls and self._trailers is not None and not self.is_sending

    def handshake(self) -> None:
        """Waits for the server's first frame, its settings. No call is lost if it sends none."""
        try:
            self._socket.handshake()
            self._write(b"")
            self._read_frame()
        except (ConnectionResetError, BrokenPipeError) as error:
            is_tls = isinstance(self._socket, TlsSocket)
            raise ConnectionLimit(_CLOSED_IN_TLS if is_tls else str(error)) from None
        self.is_established = True

    def resume(self, call: Call) -> bool:
        """False if the server has closed the connection since its last call."""
        self._socket.remaining = call.remaining
        try:
            while self._socket.has_input():
                self._read_frame()
        except OSError:
            return False
        return self.is_idle

    def close(self) -> None:
        self._socket.close()

    def cancel(self) -> None:
        """Wakes and fails the thread that uses the connection."""
        self._takes_calls = False
        self._socket.shut_down()

    def start(self, path: str, metadata: tuple[tuple[str, str], ...]) -> None:
        self._trailers, self.is_sending, self.started_at = None, True, time.monotonic()
        self._stream += 2
        self._takes_calls &= self._stream < _LAST_STREAM
        self._stream_window = self._initial_window
        fields = ((":path", path), ("content-type", "application/grpc"), ("te", "trailers"))
        block = self._pseudo_headers + headers.encode(fields + metadata)
        if (seconds := self._socket.remaining()) is not None:
            block += _timeout_header(seconds)
        self._unsent += _frame(_HEADERS, _END_HEADERS, self._stream, block)

    def exchange(self, request: bytes, spin: tuple[float, float] = (0, 0)) -> bytes:
        """The rest of a unary call. See `Call.spin`."""
        self.send(b"", memoryview(request), last=True)
        if spin[1]:
            self._spin(*spin)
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
            try:
                self._write(_frame_header(size, _DATA, flags, self._stream) + head[:size])
                self._socket.write(tail[:of_tail])
            except (ConnectionResetError, BrokenPipeError):
                while True:  # The peer may have said why it closed. One of these reads raises.
                    self._read_call_frame()
            head, tail = head[size:], tail[of_tail:]
        self.is_sending = not last

    def finish(self) -> bytes:
        """Ends the sending, and gives the call's one reply."""
        self.end_sending()
        reply = self.read(self.next_message_size())
        self.await_end()
        return reply

    def next_message(self) -> bytes | None:
        """For a call with any number of replies. None once it has ended well."""
        while not self._unread and self._trailers is None:
            self._read_frame()
        if self._unread:
            return self.read(self.next_message_size())
        with suppress(ConnectionResetError, BrokenPipeError):
            self.end_sending()
        self.await_end()
        return None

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
        """Reads the call's status, which must be OK."""
        while self._trailers is None:
            self._read_frame()
        if self._trailers.get("grpc-status") != "0":
            raise _failure(self._trailers)

    def end_sending(self) -> None:
        if self.is_sending:
            self._write(_frame(_DATA, _END_STREAM, self._stream))
            self.is_sending = False

    def _spin(self, begin: float, end: float) -> None:
        """Reads frames until the reply starts or `end` seconds pass, and sleeps until `begin`."""
        start = time.monotonic()
        if (remaining := self._socket.remaining()) is not None:
            begin, end = min(begin, remaining), min(end, remaining)
        while not self._unread and self._trailers is None:
            if (passed := time.monotonic() - start) >= end:
                return
            if self._socket.has_input():
                self._read_frame()
            else:
                self._socket.sleep_until_input(begin - passed)

    def _write(self, data: bytes) -> None:
        self._socket.write(self._unsent + data)
        self._unsent = b""

    def _acknowledge(self, frame: bytes) -> None:
        """A peer that has closed needs no answer, and its last frames are still to be read."""
        with suppress(ConnectionResetError, BrokenPipeError):
            self._write(frame)

    def _read_call_frame(self) -> None:
        if self._trailers is not None:
            raise _failure(self._trailers)
        self._read_frame()

    def _read_frame(self) -> None:
        """Acts on a control frame, and leaves a DATA frame's body in the socket."""
        if self._unread:
            raise ConnectionError("it sent more data than the call expects")
        if self._padding:
            self._socket.read(self._padding)
            self._padding = 0
        word, flags, stream = _FRAME_HEADER.unpack(self._socket.read(_FRAME_HEADER.size))
        size, kind = word >> 8, word & 0xFF
        if kind == _DATA and stream == self._stream:
            return self._start_data(size, flags)
        if kind == _DATA or size > _MOST_HEADER_BYTES or stream > max(self._stream, 0):
            raise ConnectionError("it does not speak plain gRPC")
        try:
            self._act_on(kind, flags, stream, self._socket.read(size))
        except (HPACKError, IndexError, struct.error):
            raise ConnectionError("a frame is malformed") from None

    def _start_data(self, size: int, flags: int) -> None:
        if flags & _END_STREAM:  # gRPC ends every call with trailers.
            raise _failure({})
        self._unread = size
        if flags & _PADDED:
            self._padding = self._socket.read(1)[0]
            self._unread = max(size - 1 - self._padding, 0)
        self._received += size
        if self._received > _RECEIVE_WINDOW // 2:
            updates = (_window_update(stream, self._received) for stream in (0, self._stream))
            self._acknowledge(b"".join(updates))
            self._received = 0

    def _header_block(self, flags: int, body: bytes) -> bytes:
        """Of a HEADERS frame, with those of its CONTINUATION frames."""
        if flags & _PADDED:
            body = body[1 : len(body) - body[0]]
        if flags & _PRIORITY:
            body = body[5:]
        while not flags & _END_HEADERS:
            word, flags, _ = _FRAME_HEADER.unpack(self._socket.read(_FRAME_HEADER.size))
            if word & 0xFF != _CONTINUATION or len(body) + (word >> 8) > _MOST_HEADER_BYTES:
                raise ConnectionError("its headers are malformed")
            body += self._socket.read(word >> 8)
        return body

    def _act_on(self, kind: int, flags: int, stream: int, body: bytes) -> None:
        in_call = self._trailers is None
        if kind == _HEADERS:
            fields = self._decoder.decode(self._header_block(flags, body))
            if in_call and flags & _END_STREAM:
                self._trailers = fields
            elif in_call and fields.get(":status", "200") != "200":
                raise _failure(fields)  # What follows is an error page.
        elif kind == _WINDOW_UPDATE and stream == 0:
            self._window += int.from_bytes(body, "big")
        elif kind == _WINDOW_UPDATE and stream == self._stream:
            self._stream_window += int.from_bytes(body, "big")
        elif kind == _PING and not flags & _ACK:
            self._acknowledge(_frame(_PING, _ACK, 0, body))
        elif kind == _SETTINGS and not flags & _ACK:
            settings = dict(struct.iter_unpack(">HI", body))
            window = settings.get(_INITIAL_WINDOW_SIZE, self._initial_window)
            self._stream_window += window - self._initial_window
            self._initial_window = window
            self._largest_frame = settings.get(_MAX_FRAME_SIZE, self._largest_frame)
            self._acknowledge(_frame(_SETTINGS, _ACK, 0))
        elif kind == _GOAWAY:
            self._takes_calls = False
            if in_call and int.from_bytes(body[:4], "big") < self._stream:
                raise StreamRefused("it takes no more calls")
        elif kind == _RST_STREAM and in_call and stream == self._stream:
            cause = int.from_bytes(body, "big")
            if cause == _REFUSED_STREAM:
                raise StreamRefused("it refused the call")
            code = "RESOURCE_EXHAUSTED" if cause == _ENHANCE_YOUR_CALM else "UNAVAILABLE"
            raise CallFailed(code, "the peer reset the call, which may have run")
