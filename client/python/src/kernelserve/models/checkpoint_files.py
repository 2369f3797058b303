"""Reads PyTorch's and AlphaFold 3's checkpoints, without those libraries or any code in a file."""

import io
import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from kernelserve import _dtypes, _files
from kernelserve._dtypes import Array

Readers = dict[str, Callable[[], object]]  # By the tensor's name.

_STORAGES = {"Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Double": "float64"}


class _Ignored:
    """Stands for every class and function that a pickle names, such as its trainer's settings."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    __call__ = __setstate__ = __setitem__ = append = extend = add = __init__


class _Tensor(NamedTuple):
    storage: tuple[Any, ...]  # The word "storage", a dtype, a file's name, a device and a size.
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    """It imports nothing. `torch.load(weights_only=True)` would refuse what this ignores."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *fields: _Tensor(*fields[:4])
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if module == "torch" and name.removesuffix("Storage") in _STORAGES:
            return _STORAGES[name.removesuffix("Storage")]
        # A class of its own, since a pickle can set a class's attributes.
        return type("Ignored", (_Ignored,), {})

    def persistent_load(self, pid: Any) -> Any:
        return pid


def _read_tensor(archive: zipfile.ZipFile, folder: str, tensor: _Tensor) -> Array:
    if not isinstance(tensor.storage[1], str):
        raise ValueError("it is not a floating tensor")
    dtype = np.dtype(tensor.storage[1])
    data = archive.read(f"{folder}data/{tensor.storage[2]}")
    if math.prod(tensor.shape) * dtype.itemsize > len(data):
        raise ValueError("it is larger than its storage")
    strides = [stride * dtype.itemsize for stride in tensor.strides]
    # NumPy checks the bounds. The copy lets go of a storage that many tensors share.
    return np.ndarray(tensor.shape, dtype, data, tensor.offset * dtype.itemsize, strides).copy()


def _tensors_in(value: object, name: str, seen: set[int]) -> Iterator[tuple[str, _Tensor]]:
    if isinstance(value, _Tensor):
        yield name, value
    elif isinstance(value, dict) and id(value) not in seen:
        seen.add(id(value))
        for key, item in dict.items(value):
            if isinstance(key, str):
                yield from _tensors_in(item, f"{name}.{key}" if name else key, seen)


def _pytorch(archive: zipfile.ZipFile) -> Readers:
    index = next((name for name in archive.namelist() if name.endswith("/data.pkl")), None)
    if index is None:
        raise ValueError("it is a zip file, but not one from torch.save")
    root = _Unpickler(io.BytesIO(archive.read(index))).load()
    read = partial(_read_tensor, archive, index.removesuffix("data.pkl"))
    return {name: partial(read, tensor) for name, tensor in _tensors_in(root, "", set())}


def _exactly(file: BinaryIO, size: int) -> bytes:
    if size < 0 or len(data := file.read(size)) != size:
        raise ValueError("it is cut short, or is not a file of AlphaFold 3's parameters")
    return data


def _haiku_array(data: bytes, dtype: str, shape: tuple[int, ...]) -> Array:
    return np.frombuffer(data, _dtypes.parse(dtype)).reshape(shape)


def _alphafold3(file: BinaryIO) -> Readers:
    """Each record is five lengths, and then a scope, a name, a dtype, a shape and the elements."""
    readers: Readers = {}
    while first := file.read(1):
        *lengths, rank, size = struct.unpack("<5i", first + _exactly(file, 19))
        scope, name, dtype = (_exactly(file, length).decode() for length in lengths)
        shape = struct.unpack(f"<{rank}i", _exactly(file, 4 * rank))
        readers[f"{scope}/{name}"] = partial(_haiku_array, _exactly(file, size), dtype, shape)
    return readers


def _decompressed(file: BinaryIO) -> BinaryIO:
    try:
        import zstandard
    except ImportError:
        raise ValueError("a .zst file needs `pip install zstandard`") from None
    stream: BinaryIO = zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True)
    return stream


@contextmanager
def opened(path: Path) -> Iterator[Readers]:
    """Takes those two kinds of file, and whatever `kernelserve.checkpoints` takes."""
    suffix = path.suffix.lower()
    if path.is_dir() or suffix in (".json", ".safetensors", ".npz"):
        yield dict(_files.entries(path))
        return
    what = f"the checkpoint {str(path)!r}"
    with _files.reading(what):
        file = path.open("rb")
    with file:
        with _files.reading(what):
            is_zip = file.read(4) == b"PK\3\4"
            file.seek(0)
            if is_zip:
                readers = _pytorch(zipfile.ZipFile(file))
            elif suffix in (".bin", ".zst"):
                readers = _alphafold3(_decompressed(file) if suffix == ".zst" else file)
            else:
                raise ValueError(
                    "expected a file from torch.save of PyTorch 1.6 or later, a .safetensors or"
                    " .npz file, or AlphaFold 3's .bin or .bin.zst"
                )
        yield readers
