"""A stand-in for CUDA, under the real client and a real server on the CPU.

Its memory is shared host memory, its tensors are PyTorch's CPU tensors in that memory, and an IPC
handle becomes a memfd's ticket on its way to the server.
"""

import ctypes
import itertools
import uuid
from dataclasses import dataclass

import torch

from kernelserve import _arrays, _cuda, _shared
from kernelserve._connection import Connection

UUID = uuid.UUID(int=0x0123456789ABCDEF << 64 | 7)
CONTEXT = 0x7F00_0000_1000


@dataclass
class Block:
    """One cudaMalloc."""

    id: int
    segment: _shared.Segment
    device: int
    is_exportable: bool

    def tensor(self, values, offset=0):
        memory = torch.frombuffer(self.segment, dtype=torch.uint8)[offset : offset + values.nbytes]
        return memory.view(values.dtype).view(values.shape).copy_(values)


class FakeGpu:
    """Device 1 is the server's card."""

    def __init__(self, monkeypatch):
        self.events = []
        self.blocks = []
        self.export_error = 0
        self._ids = itertools.count(1)
        self._contexts = []
        driver, call, exchange = _cuda.Driver(self), Connection.call, Connection.exchange

        def as_a_gpu_server(connection, name, scope, /, **fields):
            if handle := fields.pop("ipc_handle", None):
                (block,) = (b for b in self.blocks if b.id.to_bytes(64, "little") == handle)
                fields["ticket"] = _shared.hand_over(block.segment, connection.address.path, 60)
            reply = call(connection, name, scope, **fields)
            if name == "ServerInfo":
                reply.device.uuid = f"GPU-{UUID}"
            return reply

        def recorded(connection, name, request, scope):
            self.events.append(name)
            return exchange(connection, name, request, scope)

        def empty(dtype, shape, _device):
            values = torch.zeros(shape, dtype=getattr(torch, dtype.name))
            return _cuda.OnGpu(self.allocate().tensor(values), dtype)

        def is_on_gpu(value):
            return _arrays.is_torch(value) and self._block(value.data_ptr()) is not None

        monkeypatch.setattr(Connection, "call", as_a_gpu_server)
        monkeypatch.setattr(Connection, "exchange", recorded)
        monkeypatch.setattr(_shared, "find", lambda _: None)
        monkeypatch.setattr(_cuda, "driver", lambda: driver)
        monkeypatch.setattr(_cuda, "is_on_gpu", is_on_gpu)
        monkeypatch.setattr(_cuda, "is_gpu", lambda device: device is not None)
        monkeypatch.setattr(_cuda, "synchronize", lambda _: self.events.append("synchronize"))
        monkeypatch.setattr(_cuda.OnGpu, "empty", staticmethod(empty))

    def allocate(self, device=1, is_exportable=True, in_place_of=None):
        if in_place_of:
            self.blocks.remove(in_place_of)
        segment = in_place_of.segment if in_place_of else _shared._make_segment(1 << 16)
        self.blocks.append(Block(next(self._ids), segment, device, is_exportable))
        return self.blocks[-1]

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
            target = pointers[names[:count].index(_cuda.ATTRIBUTES[name])]
            ctypes.memmove(target, ctypes.byref(answer), ctypes.sizeof(answer))
        return 0

    def cuPointerGetAttribute(self, answer, name, address):
        assert name == _cuda.ATTRIBUTES["BUFFER_ID"]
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
