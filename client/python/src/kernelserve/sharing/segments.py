"""Host memory that a server on this host can map."""

import bisect
import ctypes
import itertools
import math
import mmap
import operator
import os
import socket
import sys
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelserve import _dtypes, _errors
from kernelserve._dtypes import Array, DType

# Through the C library, since conda's Python is built without os.memfd_create.
_libc = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None
_memfd_create: Any = getattr(_libc, "memfd_create", None)
_MFD_CLOEXEC, _MFD_ALLOW_SEALING, _F_ADD_SEALS, _F_SEAL_SHRINK = 1, 2, 1033, 2

IS_SUPPORTED = _memfd_create is not None

_STAGING_STEP = 2 << 20
_HAND_OVER_SECONDS = 90.0


class Segment(mmap.mmap):
    """A mapped memfd that cannot shrink. Arrays that view it keep it alive."""

    descriptor: int
    address: int
    serial: int  # Unlike an address, never used again.

    def view(self, dtype: DType, shape: tuple[int, ...]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        return np.frombuffer(self, np.uint8, size).view(dtype).reshape(shape)


_serials = itertools.count()
_lock = threading.Lock()
# By address. Replaced and never changed, so that readers need no lock.
_segments: list[tuple[int, weakref.ref[Segment]]] = []


def _make_segment(size: int) -> Segment:
    import fcntl

    global _segments
    descriptor = _memfd_create(b"kernelserve", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        os.ftruncate(descriptor, size)
        fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK)
        segment = Segment(descriptor, size)
    except BaseException:
        os.close(descriptor)
        raise
    weakref.finalize(segment, os.close, descriptor).atexit = False
    segment.descriptor, segment.serial = descriptor, next(_serials)
    segment.address = np.frombuffer(segment, np.uint8).ctypes.data
    with _lock:
        live = [entry for entry in _segments if entry[1]() is not None]
        bisect.insort(live, (segment.address, weakref.ref(segment)), key=operator.itemgetter(0))
        _segments = live
    return segment


def shared_array(shape: int | Sequence[int], dtype: object = "f32") -> Array:
    """A NumPy array of zeros that a server on a Unix socket reads and fills where it lies.

    So are its dense views. To any other server it is an ordinary array.
    """
    sizes, element = tuple(np.atleast_1d(np.asarray(shape)).tolist()), _dtypes.parse(dtype)
    if not all(isinstance(size, int) and size >= 0 for size in sizes):
        raise _errors.InvalidArgument(f"the shape is {shape}; expected integers from 0")
    size = math.prod(sizes) * element.itemsize
    if not IS_SUPPORTED or size == 0:
        return np.zeros(sizes, element)
    try:
        # The kernel would promise any size, and kill a process once the pages ran out.
        if size > os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE:
            raise OSError("the host has less memory than that")
        return _make_segment(size).view(element, sizes)
    except OSError as error:
        raise _errors.ResourceExhausted(f"cannot share {size} bytes: {error}") from None


def find(array: Array) -> tuple[Segment, int] | None:
    """The segment that holds a dense array, and its offset there."""
    if not (segments := _segments):
        return None
    address = array.__array_interface__["data"][0]
    index = bisect.bisect_right(segments, address, key=operator.itemgetter(0))
    segment = segments[index - 1][1]() if index else None
    if segment is None or address + array.nbytes > segment.address + len(segment):
        return None
    return segment, address - segment.address


def hand_over(segment: Segment, socket_path: str) -> str:
    """Gives the server the descriptor, for a ticket. Any failure is an OSError."""
    with socket.socket(socket.AF_UNIX) as peer:
        peer.settimeout(_HAND_OVER_SECONDS)
        peer.connect(f"{socket_path}.fd")
        socket.send_fds(peer, [b"\0"], [segment.descriptor])
        with peer.makefile("r", encoding="ascii", errors="replace") as answer:
            word, _, rest = answer.readline(4096).strip().partition(" ")
    if word != "ok":
        raise ConnectionError(rest or "the descriptor socket gave no answer")
    return rest


class Staging:
    """Segments that ordinary arrays pass through. They are reused, since pinning is slow."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit = limit_bytes if IS_SUPPORTED else 0
        self._lock = threading.Lock()
        self._users: dict[Segment, object] = {}  # None for a segment that is free.

    def take(self, size: int, user: object) -> Segment | None:
        """None if there is no room."""
        size = -(-size // _STAGING_STEP) * _STAGING_STEP
        with self._lock:
            room = self._limit - sum(map(len, self._users))
            free = sorted((s for s, taker in self._users.items() if taker is None), key=len)
            segment = next((segment for segment in free if len(segment) >= size), None)
            # A much larger one is left for the array that needs it, while there is room.
            if segment is None or (len(segment) > 2 * size and size <= room):
                if size > room + sum(map(len, free)):
                    return None
                while size > room:
                    room += len(free[0])
                    del self._users[free.pop(0)]
                try:
                    segment = _make_segment(size)
                except OSError:
                    return None
            self._users[segment] = user
            return segment

    def give_back(self, user: object) -> None:
        with self._lock:
            self._users = {s: None if taker is user else taker for s, taker in self._users.items()}

    def discard(self, user: object = None) -> None:
        """Drops the segments that the user took, or else the free ones."""
        with self._lock:
            self._users = {s: taker for s, taker in self._users.items() if taker is not user}
