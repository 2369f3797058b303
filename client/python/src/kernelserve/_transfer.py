"""Moves a resident tensor's bytes in chunks, on several connections at once."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Literal

import numpy as np

from kernelserve import _errors, _wire
from kernelserve._arrays import Source
from kernelserve._connection import Connection
from kernelserve._dtypes import Array
from kernelserve._link import Link
from kernelserve._progress import Progress
from kernelserve._scope import Cancellation, Scope

CHUNK_BYTES = 2 << 20
_BYTES_PER_CONNECTION = 8 << 20
_DIRECT_BYTES = 3 << 20  # Less does not repay trying a link that may not work.
_HEAD_BYTES = 1024  # Ample for a chunk's fields other than its data.
_REPORT_SECONDS = 0.1

_Blocks = list[tuple[int, Source]]


@dataclass
class _Lane:
    """One part of a transfer. Repeating it is harmless, so grpcio does if a link fails."""

    connection: Connection
    scope: Scope
    calls: Cancellation
    channel: int
    direct: bool
    done: int = 0

    def write(self, handle: str, blocks: _Blocks) -> None:
        if self.direct:
            with suppress(OSError), self._link("WriteTensor") as call:
                return self._write_direct(call, handle, blocks)
        failures: list[Exception] = []

        def messages() -> Iterator[bytes]:
            try:
                for head, data in self._chunks(handle, blocks):
                    yield head + data
            except Exception as error:  # grpcio would log it, and report a cancelled call.
                failures.append(error)

        method = self.connection.method("WriteTensor", self.channel)
        self.calls.watch(
            method.future(messages(), **self.connection.arguments(self.scope))
        ).result()
        if failures:
            raise failures[0]

    def read(self, request: bytes, target: Array) -> None:
        if self.direct:
            with suppress(OSError), self._link("ReadTensor") as call:
                return self._read_direct(call, request, target.data)
        method = self.connection.method("ReadTensor", self.channel)
        at = 0
        for data in self.calls.watch(method(request, **self.connection.arguments(self.scope))):
            for payload in _wire.decode("ReadTensorResponse", data)[1]:
                target[at : at + len(payload)] = np.frombuffer(payload, np.uint8)
                at += len(payload)
                self.done = max(self.done, at)
        if at != target.size:
            raise _errors.Error(f"the server sent {at} of {target.size} bytes")

    @contextmanager
    def _link(self, method: str) -> Iterator[Link]:
        link = self.connection.open_link(method, self.scope, self.calls)
        try:
            yield link
        finally:
            self.connection.links.give_back(link, self.calls)

    def _chunks(self, handle: str, blocks: _Blocks) -> Iterator[tuple[bytes, memoryview]]:
        sent = 0
        for offset, block in blocks:
            head = _wire.message("WriteTensorRequest", handle=handle, offset=offset)
            yield _wire.encode(head) + _wire.bulk_header(block.nbytes), block.dense_bytes().data
            sent += block.nbytes
            self.done = max(self.done, sent)

    def _write_direct(self, call: Link, handle: str, blocks: _Blocks) -> None:
        for head, data in self._chunks(handle, blocks):
            call.send(head, data)
        call.finish()  # Only a success has a reply.

    def _read_direct(self, call: Link, request: bytes, target: memoryview) -> None:
        call.send(request, last=True)
        while self.done < len(target):
            size = call.next_message_size()
            head = call.read(min(size, _HEAD_BYTES))
            start = _wire.find_final_bulk(head, size)
            if start is None or self.done + size - start > len(target):
                raise ConnectionError("the chunk is laid out unusually")
            part = target[self.done : self.done + size - start]
            part[: len(head) - start] = head[start:]
            call.read_into(part[len(head) - start :])
            self.done += len(part)
        call.await_end()


@dataclass(frozen=True)
class Mover:
    connection: Connection
    connections: int
    stall_timeout: float
    progress: Callable[[Progress], object] | None

    def upload(self, source: Source, handle: str, scope: Scope) -> None:
        blocks = list(source.blocks(CHUNK_BYTES))

        def write(lane: _Lane, index: int, count: int) -> None:
            lane.write(handle, blocks[_share(len(blocks), index, count)])

        self._run("upload", source.nbytes, write, scope)

    def download(self, handle: str, target: Array, scope: Scope) -> None:
        """Fills a dense array."""
        flat = target.reshape(-1).view(np.uint8)
        fields = {"handle": handle, "chunk_bytes": CHUNK_BYTES}
        if self._lane_count(flat.size) > 1:  # The parts must not straddle a change in place.
            listing = self.connection.call("ListTensors", scope, handles=[handle])
            fields["version"] = listing.tensors[0].version

        def read(lane: _Lane, index: int, count: int) -> None:
            part = _share(flat.size, index, count)
            length = part.stop - part.start
            request = _wire.message("ReadTensorRequest", offset=part.start, length=length, **fields)
            lane.read(_wire.encode(request), flat[part])

        self._run("download", flat.size, read, scope)

    def _lane_count(self, total: int) -> int:
        return max(1, min(self.connections, total // _BYTES_PER_CONNECTION))

    def _run(
        self,
        direction: Literal["upload", "download"],
        total: int,
        work: Callable[[_Lane, int, int], None],
        scope: Scope,
    ) -> None:
        """Runs the lanes on threads. This one reports, and stops them all however it leaves."""
        count, calls = self._lane_count(total), Cancellation()
        connection = self.connection
        direct = total > 0 and bool(
            connection.links_work or (connection.is_plain and total >= _DIRECT_BYTES)
        )
        lanes = [_Lane(connection, scope, calls, 1 + i, direct) for i in range(count)]
        if scope.cancellation:
            scope.cancellation.watch(calls)
        start = moved_at = time.monotonic()
        moved = 0
        with ThreadPoolExecutor(count, "kernelserve") as pool, connection.translating(scope):
            try:
                running = {pool.submit(work, lane, i, count) for i, lane in enumerate(lanes)}
                while running:
                    ended, running = wait(running, _REPORT_SECONDS, FIRST_EXCEPTION)
                    for future in ended:
                        future.result()
                    now, done = time.monotonic(), sum(lane.done for lane in lanes)
                    if done > moved:
                        moved, moved_at = done, now
                    if running:
                        self._check_time(direction, now - moved_at, scope)
                    if self.progress and (done < total or not running):
                        self.progress(Progress(direction, done, total, now - start))
            finally:
                calls.cancel()

    def _check_time(self, direction: str, stalled_seconds: float, scope: Scope) -> None:
        if scope.remaining() == 0:
            raise _errors.DeadlineExceeded(f"the {direction} timed out")
        if stalled_seconds > self.stall_timeout:
            message = f"the {direction} made no progress for {self.stall_timeout:g} s"
            raise _errors.DeadlineExceeded(message)


def _share(size: int, index: int, count: int) -> slice:
    return slice(size * index // count, size * (index + 1) // count)
