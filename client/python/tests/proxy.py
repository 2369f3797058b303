"""An HTTP/2 relay in front of a real server, which records calls and spoils some on demand."""

import os
import socket
import struct
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import suppress

import grpc
import hpack

DATA, HEADERS, RST_STREAM, GOAWAY = 0, 1, 3, 7
END_STREAM, END_HEADERS, PADDED = 1, 4, 8
INTERNAL_ERROR, REFUSED_STREAM, ENHANCE_YOUR_CALM = 2, 7, 11
_PREFACE_BYTES = 24
_GRPC = {":status": "200", "content-type": "application/grpc"}


def frame(kind, flags, stream, body=b""):
    return struct.pack(">IBI", len(body) << 8 | kind, flags, stream) + body


def headers(stream, fields, flags=0):
    """In Huffman's code, and without the dynamic table, so that any block can be left out."""
    block = hpack.Encoder().encode([(*field, True) for field in fields.items()])
    return frame(HEADERS, flags | END_HEADERS, stream, block)


# An answer is a function from a stream's id to the frames that end it.


def status(code, reason=None, retry_ms=None):
    fields = {
        "grpc-status": str(grpc.StatusCode[code].value[0]),
        "grpc-message": "spoilt: 100%25 %C3%A9",
        "kernelserve-reason": reason,
        "kernelserve-retry-after-ms": retry_ms and str(retry_ms),
    }
    fields = {name: value for name, value in fields.items() if value}
    return lambda stream: headers(stream, _GRPC | fields, END_STREAM)


def http_error(code):
    fields = {":status": str(code), "content-type": "text/html"}
    return lambda stream: headers(stream, fields) + frame(DATA, END_STREAM, stream, b"<html>")


def reset(cause):
    return lambda stream: frame(RST_STREAM, 0, stream, struct.pack(">I", cause))


def goaway(stream):
    return frame(GOAWAY, 0, 0, struct.pack(">II", max(stream - 2, 0), 0))


def not_serving(stream):
    reply = frame(DATA, PADDED, stream, b"\3" + b"\0\0\0\0\2\x08\x02" + bytes(3))
    return headers(stream, _GRPC) + reply + headers(stream, {"grpc-status": "0"}, END_STREAM)


class Proxy:
    """In front of `HOST:PORT`, or of `unix:PATH`, through which memory can be shared too."""

    def __init__(self, target):
        self.calls = defaultdict(list)  # By method: each call's headers, "time" and last "data".
        self.health = None  # An answer to every health check, in place of the server's.
        self.before_reply = None  # Is called once, before the next reply to a Run is passed on.
        self._target, self._faults, self._sockets = target, defaultdict(list), []
        self._folder = tempfile.TemporaryDirectory()
        if target.startswith("unix:"):
            path = f"{self._folder.name}/socket"
            self._listener = socket.create_server(path, family=socket.AF_UNIX)
            os.symlink(target.removeprefix("unix:") + ".fd", f"{path}.fd")
            self.address = f"unix:{path}"
        else:
            self._listener = socket.create_server(("127.0.0.1", 0))
            self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def spoil(self, answer, count=1, method="Run", after_running=False):
        """Gives the next calls this answer, without passing them on or after they have run."""
        self._faults[method] += [(answer, after_running)] * count

    def break_connections(self):
        for each in list(self._sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.break_connections()
        self._folder.cleanup()

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client):
        with client, socket.socket(client.family) as server, suppress(OSError):
            if client.family == socket.AF_UNIX:
                server.connect(self._target.removeprefix("unix:"))
            else:
                host, _, port = self._target.rpartition(":")
                server.connect((host, int(port)))
                for each in (client, server):
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._sockets.append(client)
            _Relay(self, client, server).run()

    def _fault_for(self, method, fields):
        self.calls[method].append(fields | {"time": time.monotonic()})
        if method == "Check" and self.health:
            return self.health, False
        return self._faults[method].pop(0) if self._faults[method] else (None, False)


def _frames(source):
    """Each frame's kind, flags, stream and body, which for HEADERS is a dictionary."""
    decoder = hpack.Decoder()
    while len(head := source.read(9)) == 9:
        word, flags, stream = struct.unpack(">IBI", head)
        kind, body = word & 0xFF, source.read(word >> 8)
        yield kind, flags, stream, dict(decoder.decode(body)) if kind == HEADERS else body


def _encode(kind, flags, stream, body):
    return headers(stream, body, flags) if kind == HEADERS else frame(kind, flags, stream, body)


class _Relay:
    """One connection."""

    def __init__(self, proxy, client, server):
        self._proxy, self._client, self._server = proxy, client, server
        self._runs, self._withheld, self._replaced = {}, {}, {}
        self._sending = threading.Lock()
        self._has_settings = threading.Event()

    def run(self):
        replies = threading.Thread(target=self._pump, args=(self._replies, self._server))
        replies.start()
        self._pump(self._requests, self._client)
        replies.join()

    def _pump(self, relay, source):
        with suppress(OSError), source.makefile("rb") as file:
            relay(file)
        self._has_settings.set()
        for each in (self._client, self._server):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _answer(self, data):
        with self._sending:
            self._client.sendall(data)

    def _requests(self, source):
        self._server.sendall(source.read(_PREFACE_BYTES))
        for kind, flags, stream, body in _frames(source):
            if kind == HEADERS:
                method = body[":path"].rpartition("/")[2]
                answer, after_running = self._proxy._fault_for(method, body)
                if answer:
                    (self._replaced if after_running else self._withheld)[stream] = answer
                if method == "Run":
                    self._runs[stream] = self._proxy.calls[method][-1]
            elif kind == DATA and body and stream in self._runs:
                self._runs[stream]["data"] = body
            if stream not in self._withheld:
                self._server.sendall(_encode(kind, flags, stream, body))
            elif kind in (HEADERS, DATA) and flags & END_STREAM:
                self._has_settings.wait()
                self._answer(self._withheld[stream](stream))

    def _replies(self, source):
        for kind, flags, stream, body in _frames(source):
            if kind == HEADERS and stream in self._runs and (hook := self._proxy.before_reply):
                self._proxy.before_reply = None
                hook()
            if stream not in self._replaced:
                self._answer(_encode(kind, flags, stream, body))
            elif kind == HEADERS and flags & END_STREAM:
                self._answer(self._replaced[stream](stream))
            self._has_settings.set()
