"""Moves a resident tensor's bytes in chunks, on several connections at once."""

import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from kernelserve import _errors, _wire
from kernelserve._arrays import Source
from kernelserve._dtypes import Array
from kernelserve.transport.call import Call, Cancellation
from kernelserve.transport.endpoint import Endpoint
from kernelserve.transport.http2 import Connection
from kernelserve.transport.progress import Progress
from kernelserve.transport.threads import Task

CHUNK_BYTES = 2 << 20
_BYTES_PER_CONNECTION = 8 << 20
_HEAD_BYTES = 1024  # Ample for a chunk's fields other than its data.
_REPORT_SECONDS = 0.1

_Blocks = list[tuple[int, Source]]


class _Stream:
    """Moves one contiguous part of a tensor, on a thread and a connection of its own."""

    def __init__(self, endpoint: Endpoint, call: Call, index: int) -> None:
        self.done = 0  # Bytes.
        self.cancellation = Cancellation()
        self._endpoint, self._index = endpoint, index
        self._call = Call(call.remaining(), call.session, self.cancellation, call.traceparent)
        self._moving = threading.Lock()

    def write(self, handle: str, blocks: _Blocks) -> None:
        def chunks() -> Iterator[tuple[bytes, memoryview]]:
            sent = 0
            for offset, block in blocks:
                head = _wire.message("WriteTensorRequest", handle=handle, offset=offset)
                yield _wire.encode(head) + _wire.bulk_header(block.nbytes), block.dense_bytes().data
                sent += block.nbytes
                self.done = max(self.done, sent)

        def directly(connection: Connection) -> None:
            for head, data in chunks():
                connection.send(head, data)
            connection.finish()

        def through_grpcio(stub: Any, options: dict[str, Any]) -> None:
            failures: list[Exception] = []

            def messages() -> Iterator[bytes]:
                try:
                    for head, data in chunks():
                        yield head + data
                except Exception as error:  # grpcio would log it, and report a cancelled call.
                    failures.append(error)

            self.cancellation.watch(stub.future(messages(), **options)).result()
            if failures:
                raise failures.pop()

        self._perform("WriteTensor", directly, through_grpcio)

    def read(self, request: bytes, target: Array) -> None:
        def directly(connection: Connection) -> None:
            connection.send(request, last=True)
            view, at = target.data, 0
            while at < len(view):
                size = connection.next_message_size()
                head = connection.read(min(size, _HEAD_BYTES))
                start = _wire.find_final_bulk(head, size)
                if start is None or at + size - start > len(view):
                    raise ConnectionError("a chunk is malformed")
                chunk = view[at : at + size - start]
                chunk[: len(head) - start] = head[start:]
                connection.read_into(chunk[len(head) - start :])
                at += len(chunk)
                self.done = max(self.done, at)
            if not view:  # The first message comes even without any bytes.
                connection.read(connection.next_message_size())
            connection.await_end()

        def through_grpcio(stub: Any, options: dict[str, Any]) -> None:
            at = 0
            for data in self.cancellation.watch(stub(request, **options)):
                for payload in _wire.decode("ReadTensorResponse", data)[1]:
                    target[at : at + len(payload)] = np.frombuffer(payload, np.uint8)
                    at += len(payload)
                    self.done = max(self.done, at)
            if at != target.size:
                raise _errors.Error(f"the server sent {at} of {target.size} bytes")

        self._perform("ReadTensor", directly, through_grpcio)

    def stop(self) -> None:
        """Once this returns, the stream touches the caller's array no more."""
        self.cancellation.cancel()
        with self._moving:
            pass

    def _perform(
        self, method: str, directly: Callable[..., None], through_grpcio: Callable[..., None]
    ) -> None:
        """Moving a part again is harmless, so it outlives one broken connection."""
        with self._moving:
            for is_last in (False, True):
                if self.cancellation.is_cancelled:
                    raise _errors.Cancelled("the call was cancelled")
                try:
                    return self._endpoint.perform(
                        method, self._call, directly, through_grpcio, self._index
                    )
                except _errors.Unavailable:
                    if is_last:
                        raise


@dataclass(frozen=True)
class Transfers:
    endpoint: Endpoint
    connections: int
    stall_timeout: float
    progress: Callable[[Progress], object] | None

    def upload(self, source: Source, handle: str, call: Call) -> None:
        blocks = list(source.blocks(CHUNK_BYTES))
        parts = _split(len(blocks), self._stream_count(source.nbytes))
        works = [partial(_Stream.write, handle=handle, blocks=blocks[part]) for part in parts]
        self._run("upload", source.nbytes, works, call)

    def download(self, handle: str, target: Array, call: Call) -> None:
        """Fills a dense array with one whole version of the tensor."""
        flat = target.reshape(-1).view(np.uint8)

        def read(count: int, **fields: object) -> None:
            fields |= {"handle": handle, "chunk_bytes": CHUNK_BYTES}
            works = []
            for part in _split(flat.size, count):
                extent = {"offset": part.start, "length": part.stop - part.start}
                request = _wire.encode(_wire.message("ReadTensorRequest", **extent, **fields))
                works.append(partial(_Stream.read, request=request, target=flat[part]))
            self._run("download", flat.size, works, call)

        if (count := self._stream_count(flat.size)) > 1:
            listing = self.endpoint.ask("ListTensors", call, handles=[handle])
            try:
                return read(count, version=listing.tensors[0].version)
            except _errors.Error as error:
                if error.code != "ABORTED":
                    raise
        # The server keeps changes waiting for one stream, but not between several.
        read(1)

    def _stream_count(self, total: int) -> int:
        return max(1, min(self.connections, total // _BYTES_PER_CONNECTION))

    def _run(
        self,
        direction: Literal["upload", "download"],
        total: int,
        works: list[partial[None]],
        call: Call,
    ) -> None:
        """Gives each work a stream. This thread reports, and stops them all however it leaves."""
        streams = [_Stream(self.endpoint, call, index) for index in range(len(works))]

        def stop() -> None:
            for stream in streams:
                stream.stop()

        call.cleanups.append(stop)
        if call.cancellation:
            for stream in streams:
                call.cancellation.watch(stream.cancellation)
        start = moved_at = time.monotonic()
        moved = 0
        try:
            running = [Task(partial(work, s)) for work, s in zip(works, streams, strict=True)]
            while running:
                report_at = time.monotonic() + _REPORT_SECONDS
                running = [t for t in running if not t.wait(max(report_at - time.monotonic(), 0))]
                now, done = time.monotonic(), sum(stream.done for stream in streams)
                if done > moved:
                    moved, moved_at = done, now
                if running:
                    self._check_time(direction, now - moved_at, call)
                if self.progress and (done < total or not running):
                    self.progress(Progress(direction, done, total, now - start))
        finally:
            stop()

    def _check_time(self, direction: str, stalled_seconds: float, call: Call) -> None:
        if call.remaining() == 0:
            raise _errors.DeadlineExceeded(f"the {direction} timed out")
        if stalled_seconds > self.stall_timeout:
            message = f"the {direction} made no progress for {self.stall_timeout:g} s"
            raise _errors.DeadlineExceeded(message)


def _split(size: int, count: int) -> list[slice]:
    return [slice(size * i // count, size * (i + 1) // count) for i in range(count)]
