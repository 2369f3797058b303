"""Lists the tensors of a checkpoint, and reads each one when it is wanted."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from kernelserve import _dtypes
from kernelserve._errors import InvalidArgument

Checkpoint = Mapping[str, Any] | str | os.PathLike[str]
# Each tensor's name, and a way to read it. A model is too large to read all at once.
_Entries = Iterator[tuple[str, Callable[[], object]]]


def _read_bytes(path: Path, name: str) -> _dtypes.Array:
    """The library has checked the file, but cannot give NumPy an 8-bit float."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start, end = header[name]["data_offsets"]
        return np.fromfile(file, np.uint8, end - start, offset=start)


def _read_safetensor(path: Path, name: str) -> object:
    with reading(f"{name!r} from {str(path)!r}"), safe_open(path, "numpy") as file:
        part = file.get_slice(name)
        if not (stored := part.get_dtype()).startswith("F8_"):
            return file.get_tensor(name)
        if stored not in ("F8_E4M3", "F8_E8M0"):
            raise ValueError(f"it is {stored}; the 8-bit floats are F8_E4M3 and F8_E8M0")
        return _read_bytes(path, name).view(_dtypes.parse(stored)).reshape(part.get_shape())


def _read_npz(path: Path, name: str) -> object:
    with np.load(path) as file:
        return file[name]


def _file_entries(path: Path) -> _Entries:
    suffix = path.suffix.lower()
    if path.is_dir():
        # A folder may also hold files that its index leaves out, such as an optimiser's state.
        files = sorted(path.glob("*.safetensors.index.json")) or sorted(path.glob("*.safetensors"))
        if not files:
            raise ValueError("it holds no .safetensors file")
        for file in files:
            yield from _file_entries(file)
    elif suffix == ".json":
        for name, shard in json.loads(path.read_bytes())["weight_map"].items():
            yield name, partial(_read_safetensor, path.parent / shard, name)
    elif suffix == ".safetensors":
        with safe_open(path, "numpy") as file:
            yield from ((name, partial(_read_safetensor, path, name)) for name in file.keys())  # noqa: SIM118
    elif suffix == ".npz":
        with np.load(path) as file:
            yield from ((name, partial(_read_npz, path, name)) for name in file.files)
    else:
        raise ValueError(
            "expected a folder, an index.json, or a .safetensors or .npz file;"
            " load any other yourself, as with torch.load, and pass its state dict"
        )


def _mapping_entries(state: Mapping[str, Any], prefix: str = "") -> _Entries:
    for key in state:
        if isinstance(value := state[key], Mapping):
            yield from _mapping_entries(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", partial(state.__getitem__, key)


@contextmanager
def reading(what: str) -> Iterator[None]:
    """The readers have many kinds of error, and few of them say what was being read."""
    try:
        yield
    except InvalidArgument:
        raise
    except Exception as error:
        raise InvalidArgument(f"cannot read {what}: {error}") from error


def entries(state: Checkpoint) -> _Entries:
    if isinstance(state, Mapping):
        yield from _mapping_entries(state)
    else:
        with reading(f"the checkpoint {os.fspath(state)!r}"):
            yield from _file_entries(Path(state))
