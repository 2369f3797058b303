"""A stand-in for CUDA, under the real client and a real server on the CPU.

Its memory is shared host memory, its tensors are PyTorch's CPU tensors in that memory, and an IPC
handle becomes a memfd's ticket on its way to the server.
"""

import ctypes
import itertools
import uuid
from dataclasses import dataclass, field

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from kernelserve import _arrays
from kernelserve.sharing import cuda, segments
from kernelserve.transport.endpoint import Endpoint

UUID = uuid.UUID(int=0x0123456789ABCDEF << 64 | 7)
CONTEXT = 0x7F00_0000_1000


@dataclass
class Block:
    """One cudaMalloc."""

    id: int
    segment: segments.Segment
    device: int
    is_exportable: bool
    storages: list = field(default_factory=list)

    @property
    def is_free(self):
        """As PyTorch's allocator sees it, which may then reuse it or give it back to CUDA."""
        return all(storage.expired() for storage in self.storages)

    def tensor(self, values, offset=0):
        memory = torch.frombuffer(
            self.segment, dtype=torch.uint8, count=values.nbytes, offset=offset
        )
        self.storages.append(StorageWeakRef(memory.untyped_storage()))
        return memory.view(values.dtype).view(values.shape).copy_(values)


class FakeGpu:
    """Device 1 is the server's card."""

    def __init__(self, monkeypatch):
        self.events = []
        self.blocks = []
        self.export_error = 0
        self._ids = itertools.count(1)
        self._contexts = []
        driver, ask, exchange = cuda.Driver(self), Endpoint.ask, Endpoint.exchange

        def as_a_gpu_server(endpoint, name, call, /, **fields):
            if handle := fields.pop("ipc_handle", None):
                (block,) = (b for b in self.blocks if b.id.to_bytes(64, "little") == handle)
                fields["ticket"] = segments.hand_over(block.segment, endpoint.address.path)
            reply = ask(endpoint, name, call, **fields)
            if name == "ServerInfo":
                reply.device.uuid = f"GPU-{UUID}"
            return reply

        def recorded(endpoint, name, request, call):
            self.events.append(name)
            return exchange(endpoint, name, request, call)

        def is_on_gpu(value):
            return _arrays.is_torch(value) and self._block(value.data_ptr()) is not None

        monkeypatch.setattr(Endpoint, "ask", as_a_gpu_server)
        monkeypatch.setattr(Endpoint, "exchange", recorded)
        monkeypatch.setattr(segments, "find", lambda _: None)
        monkeypatch.setattr(cuda, "driver", lambda: driver)
        monkeypatch.setattr(cuda, "is_on_gpu", is_on_gpu)
        monkeypatch.setattr(cuda, "is_gpu", lambda device: device is not None)
        monkeypatch.setattr(cuda, "synchronize", lambda _: self.events.append("synchronize"))
        monkeypatch.setattr(cuda, "allocate", self.empty)

    def allocate(self, device=1, is_exportable=True, in_place_of=None):
        if in_place_of:
            self.blocks.remove(in_place_of)
        segment = in_place_of.segment if in_place_of else segments._make_segment(1 << 16)
        self.blocks.append(Block(next(self._ids), segment, device, is_exportable))
        return self.blocks[-1]

    def empty(self, shape, dtype, _device=None):
        """In an allocation of its own, which is a cached one if any is free."""
        block = next((b for b in self.blocks if b.storages and b.is_free), None) or self.allocate()
        return block.tensor(torch.zeros(shape, dtype=dtype))

    def _block(self, address):
        return next(
            (b for b in self.blocks if 0 <= address - b.segment.address < len(b.segment)), None
        )

    def cuPointerGetAttributes(self, count, names, pointers, address):
        block = self._block(address.value)
        answers = block and {
            "BUFFER_ID": ctypes.c_ulonglong(block.id),
            "RANGE_START_ADDR": ctypes.c_void_p(block.segment.address),
            "RANGE_SIZE": ctypes.c_size_t(len(block.segment)),
            "DEVICE_ORDINAL": ctypes.c_int(block.device),
            "CONTEXT": ctypes.c_void_p(CONTEXT),
            "IS_LEGACY_CUDA_IPC_CAPABLE": ctypes.c_int(block.is_exportable),
        }
        for name, answer in (answers or {}).items():
            target = pointers[names[:count].index(cuda.ATTRIBUTES[name])]
            ctypes.memmove(target, ctypes.byref(answer), ctypes.sizeof(answer))
        return 0

    def cuPointerGetAttribute(self, answer, name, address):
        assert name == cuda.ATTRIBUTES["BUFFER_ID"]
        if block := self._block(address.value):
            answer._obj.value = block.id
        return 0 if block else 1

    def cuCtxPushCurrent_v2(self, context):
        self._contexts.append(context.value)
        return 0

    def cuCtxPopCurrent_v2(self, _):
        self._contexts.pop()
        return 0

    def cuIpcGetMemHandle(self, handle, address):
        block = self._block(address.value)
        assert self._contexts == [CONTEXT] and address.value == block.segment.address
        handle.raw = block.id.to_bytes(64, "little")
        return self.export_error

    def cuDeviceGet(self, device, ordinal):
        device[0] = 100 + ordinal
        return 0

    def cuDeviceGetUuid_v2(self, data, device):
        data.raw = UUID.bytes if device.value == 101 else bytes(16)
        return 0
