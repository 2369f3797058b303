"""Tensors that the engine in this process keeps on its device."""

from typing import Any

from kernelserve import _dtypes
from kernelserve._target import Target
from kernelserve._tensor import Resident, ResidentTensor


class LocalTensor(ResidentTensor):
    def __init__(self, client: Any, device: Any, native: Any) -> None:
        Resident.__init__(self, native.handle, _dtypes.BY_NUMBER[native.dtype], native.shape)
        self.client, self._device, self._native = client, device, native
        self._replica = None
        client._tensors[self.handle] = self

    @property
    def _version(self) -> int:  # type: ignore[override]
        version: int = self._native.version
        return version

    def release(self) -> None:
        self.client._tensors.pop(self.handle, None)
        self._native.release()

    def _download(self, out: Any, gpu: Any, timeout: float | None) -> Any:
        self.client._require_open()
        if out is None:
            return self._device.read(self._native, gpu)
        target = Target(out, "'out'", [])
        target.check(self.dtype, self.shape)
        values = self._device.read(self._native, None, out if target.buffer else None)
        return out if values is out else target.finish(values)
