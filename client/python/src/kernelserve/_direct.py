"""One gRPC call on a socket of its own, so that bulk bytes pass between it and an array uncopied.

grpcio copies every message while it holds the GIL, which caps all threads together near 2 GB/s.
This is only as much of HTTP/2 as a successful call needs. It reads no headers, and so no status:
any other outcome is an OSError, after which the caller asks again through grpcio.
"""

import socket
import struct
from contextlib import suppress
from urllib.parse import urlsplit

_DATA, _HEADERS, _RST_STREAM, _SETTINGS, _PING, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 8
_END_STREAM, _ACK, _END_HEADERS, _PADDED = 1, 1, 4, 8
_INITIAL_WINDOW_SIZE, _MAX_FRAME_SIZE = 4, 5
_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_STREAM = 1
_DEFAULT_WINDOW = 65_535
_RECEIVE_WINDOW = 1 << 30  # TCP's own window does the pacing.
_CONNECT_SECONDS = 2


def _frame_header(size: int, kind: int, flags: int, stream: int) -> bytes:
    return struct.pack(">IBI", size << 8 | kind, flags, stream)


def _frame(kind: int, flags: int, stream: int, body: bytes = b"") -> bytes:
    return _frame_header(len(body), kind, flags, stream) + body


def _window_update(stream: int, size: int) -> bytes:
    return _frame(_WINDOW_UPDATE, 0, stream, struct.pack(">I", size))


def _header_block(headers: dict[str, str]) -> bytes:
    """HPACK's literal form, with lengths of one byte."""
    if not all(text.isascii() and len(text) < 127 for text in headers.values()):
        raise ConnectionError("a header is too long")
    entries = (f"\0{chr(len(key))}{key}{chr(len(text))}{text}" for key, text in headers.items())
    return "".join(entries).encode()


def _host_and_port(address: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and not parts.path:
            return parts.hostname, parts.port
    raise ConnectionError("the address is not HOST:PORT")


class DirectCall:
    def __init__(self, address: str, method: str, session: str) -> None:
        headers = {
            ":method": "POST",
            ":scheme": "http",
            ":path": f"/kernelserve.v1.KernelServe/{method}",
            ":authority": address,
            "content-type": "application/grpc",
            "te": "trailers",
        }
        block = _header_block(headers | ({"kernelserve-session": session} if session else {}))
        settings = (_INITIAL_WINDOW_SIZE, _RECEIVE_WINDOW, _MAX_FRAME_SIZE, 4 << 20)
        self._unsent = (
            _PREFACE
            + _frame(_SETTINGS, 0, 0, struct.pack(">HIHI", *settings))
            + _window_update(0, _RECEIVE_WINDOW - _DEFAULT_WINDOW)
            + _frame(_HEADERS, _END_HEADERS, _STREAM, block)
        )
        self._windows = [
            _DEFAULT_WINDOW,
            _DEFAULT_WINDOW,
        ]  # To send: on the connection, the stream.
        self._initial_window = _DEFAULT_WINDOW
        self._largest_frame = 16_384
        self._unread = 0  # Of the present DATA frame.
        self._received = 0  # Since the last window update.
        self._ended = False
        self._socket = socket.create_connection(_host_and_port(address), _CONNECT_SECONDS)
        self._socket.settimeout(None)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Closing with a reset frees the port at once, which a long series of transfers needs.
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def close(self) -> None:
        self._socket.close()

    def cancel(self) -> None:
        """Wakes and fails the thread that uses the call."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def send(self, head: bytes, tail: memoryview | bytes = b"") -> None:
        """Sends the message that the two parts make up."""
        head = struct.pack(">BI", 0, len(head) + len(tail)) + head
        while head or tail:
            size = min(len(head) + len(tail), self._largest_frame, *self._windows)
            if size <= 0:
                self._read_frame()
                continue
            self._windows = [window - size for window in self._windows]
            of_tail = max(size - len(head), 0)
            self._write(_frame_header(size, _DATA, 0, _STREAM) + head[:size])
            self._socket.sendall(tail[:of_tail])
            head, tail = head[size:], tail[of_tail:]

    def end_sending(self) -> None:
        self._write(_frame(_DATA, _END_STREAM, _STREAM))

    def next_message_size(self) -> int:
        compressed, size = struct.unpack(">BI", self.read(5))
        if compressed:
            raise ConnectionError("the message is compressed")
        return int(size)

    def read(self, size: int) -> bytes:
        data = bytearray(size)
        self.read_into(memoryview(data))
        return bytes(data)

    def read_into(self, target: memoryview) -> None:
        while target:
            while not self._unread:
                self._read_frame()
            size = min(len(target), self._unread)
            self._fill(target[:size])
            self._unread -= size
            target = target[size:]

    def await_end(self) -> None:
        """Lets the server finish, so that it does not count the call as cancelled."""
        while not self._ended:
            self._read_frame()

    def _write(self, data: bytes) -> None:
        self._socket.sendall(self._unsent + data)
        self._unsent = b""

    def _fill(self, target: memoryview) -> None:
        while target:
            size = self._socket.recv_into(target, len(target), socket.MSG_WAITALL)
            if size == 0:
                raise ConnectionError("the connection was closed")
            target = target[size:]

    def _read_frame(self) -> None:
        """Acts on a control frame, and leaves a DATA frame's body in the socket."""
        if self._ended or self._unread:
            raise ConnectionError("the call ended early")
        header = bytearray(9)
        self._fill(memoryview(header))
        word, flags, stream = struct.unpack(">IBI", header)
        size, kind = word >> 8, word & 0xFF
        if kind == _RST_STREAM or stream > _STREAM or (kind == _DATA and flags & _PADDED):
            raise ConnectionError("the call was reset, or its frames are unusual")
        if kind == _DATA:
            self._unread = size
            self._received += size
            if self._received > _RECEIVE_WINDOW // 2:
                self._write(b"".join(_window_update(i, self._received) for i in (0, _STREAM)))
                self._received = 0
            return
        body = bytearray(size)
        self._fill(memoryview(body))
        if kind == _HEADERS:
            self._ended = bool(flags & _END_STREAM)
        elif kind == _WINDOW_UPDATE:
            self._windows[stream] += int.from_bytes(body, "big")
        elif kind == _PING and not flags & _ACK:
            self._write(_frame(_PING, _ACK, 0, bytes(body)))
        elif kind == _SETTINGS and not flags & _ACK:
            settings = dict(struct.iter_unpack(">HI", body))
            window = settings.get(_INITIAL_WINDOW_SIZE, self._initial_window)
            self._windows[_STREAM] += window - self._initial_window
            self._initial_window = window
            self._largest_frame = settings.get(_MAX_FRAME_SIZE, self._largest_frame)
            self._write(_frame(_SETTINGS, _ACK, 0))
