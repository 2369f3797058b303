"""DLPack through NumPy, which refuses bf16 and 8-bit floats: those pass relabelled as integers."""

import ctypes
from typing import Any

import numpy as np

from kernelserve import _dtypes
from kernelserve._dtypes import Array

CPU = (1, 0)  # DLDevice
_UNSIGNED = 1  # DLDataTypeCode
_CODES = {"bfloat16": 4, "float8_e4m3fn": 10, "float8_e8m0fnu": 14}

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _type_code(capsule: object) -> ctypes.c_uint8:
    # A DLTensor starts with a pointer, two 32-bit words for the device, the rank, and this.
    offset = ctypes.sizeof(ctypes.c_void_p) + 12
    return ctypes.c_uint8.from_address(_capsule_pointer(capsule, b"dltensor") + offset)


class _Producer:
    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: Any) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return CPU


def to_array(source: Any) -> Array:
    """Shares the memory of a source on the host, and asks any other for a copy."""
    on_host = source.__dlpack_device__()[0] == CPU[0]
    capsule = source.__dlpack__() if on_host else source.__dlpack__(dl_device=CPU, copy=True)
    code = _type_code(capsule)
    name = next((name for name, value in _CODES.items() if value == code.value), None)
    if name:
        code.value = _UNSIGNED
    array: Array = np.from_dlpack(_Producer(capsule))
    return array.view(_dtypes.parse(name)) if name else array


def to_capsule(array: Array) -> object:
    if array.dtype.name not in _CODES:
        return array.__dlpack__()
    capsule = array.view(_dtypes.CARRIERS[array.dtype.name]).__dlpack__()
    _type_code(capsule).value = _CODES[array.dtype.name]
    return capsule
