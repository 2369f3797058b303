"""Opens model folders as steps. docs/model-folders.md defines them."""

import json
import os
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kernelserve import _dtypes
from kernelserve._definition import Definition
from kernelserve._errors import InvalidArgument
from kernelserve._files import reading
from kernelserve._steps import Input, Step

_PROGRAM = "program.json"
_NEWEST_VERSION = 2
_FIELDS = {"format", "version", "inputs", "outputs", "weights_file", "weights", "steps"}
_BATCH_FIELDS = {"batch_axis", "unbatched_inputs"}

Folder = str | os.PathLike[str]


def find(roots: Iterable[Folder]) -> dict[str, Path]:
    """Each is a folder of models, or one model's own."""
    found: dict[str, Path] = {}
    for root in (Path(os.path.abspath(each)) for each in roots):
        with reading(repr(str(root))):
            inner = sorted(path for path in root.iterdir() if path.name[0] != ".")
        for folder in [root] if root / _PROGRAM in inner else inner:
            if (
                os.path.lexists(folder / _PROGRAM)
                and found.setdefault(folder.name, folder) != folder
            ):
                paths = f"{str(found[folder.name])!r} and {str(folder)!r}"
                raise InvalidArgument(f"two models are named {folder.name!r}: {paths}")
    return dict(sorted(found.items()))


def _only(fields: Mapping[str, Any], *known: str) -> Mapping[str, Any]:
    """A misspelt field would otherwise change the model in silence."""
    if unknown := fields.keys() - known:
        raise ValueError(f"it has the field {min(unknown)!r}; expected {', '.join(sorted(known))}")
    return fields


def _weights(path: Path, entries: Mapping[str, Any], put: Callable[[Any], Any]) -> dict[str, Any]:
    """The safetensors library cannot give 8-bit floats to NumPy."""
    data = np.memmap(path, np.uint8, "r")
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    header, tensors = json.loads(data[8:start].tobytes()), {}
    for name, entry in entries.items():
        _only(entry, "dtype", "shape", "crc32")
        if name not in header:
            raise ValueError(f"tensor {name!r} is missing")
        dtype, shape = _dtypes.parse(header[name]["dtype"]), header[name]["shape"]
        if (dtype, shape) != (_dtypes.parse(entry["dtype"]), entry["shape"]):
            raise ValueError(f"tensor {name!r} is {dtype}{shape}, which {_PROGRAM} does not say")
        begin, end = header[name]["data_offsets"]
        contents = np.asarray(data[start + begin : start + end])
        if "crc32" in entry and entry["crc32"] != zlib.crc32(contents.data):
            raise ValueError(f"the bytes of tensor {name!r} are corrupt")
        tensors[name] = put(contents.view(dtype).reshape(shape))
    return tensors


def _document(folder: Path) -> Mapping[str, Any]:
    document: dict[str, Any] = json.loads((folder / _PROGRAM).read_bytes())
    if document.get("format") != "kernelserve-model":
        raise ValueError("its 'format' is not kernelserve-model")
    if document.get("version") not in range(1, _NEWEST_VERSION + 1):
        raise ValueError(
            f"it has format version {document.get('version')}, and this kernelserve reads up to"
            f" version {_NEWEST_VERSION}"
        )
    if "/" in document.get("weights_file", ""):
        raise ValueError("its weights_file is not the name of a file in the same folder")
    if "batch_axis" not in document:
        return _only(document, *_FIELDS)
    if document["version"] < 2:
        raise ValueError("the field 'batch_axis' needs format version 2")
    return _only(document, *_FIELDS, *_BATCH_FIELDS)


def read(folder: Path, client: Any) -> Definition:
    """Its weights become resident tensors of the client's."""
    what, weights = repr(str(folder / _PROGRAM)), {}
    with reading(what):
        document = _document(folder)
        path = folder / document["weights_file"] if document.get("weights") else None
    if path:
        with reading(repr(str(path))):
            weights = _weights(path, document["weights"], client.put)
    steps: list[Step] = []

    def source(fields: Mapping[str, Any], *others: str) -> Any:
        if "weight" in fields:
            return weights[_only(fields, "weight")["weight"]]
        if "input" in fields:
            declared = document.get("inputs", {}).get(_only(fields, "input")["input"], {})
            return Input(fields["input"], **_only(declared, "dtype", "shape"))
        if _only(fields, "step", "output", *others)["step"] not in range(len(steps)):
            raise ValueError(f"{fields['step']!r} is not the number of an earlier step")
        return steps[fields["step"]][fields.get("output", "")]

    with reading(what):
        for fields in document["steps"]:
            options = dict(_only(fields, "op", "inputs", "attrs", "label", "space"))
            inputs = {name: source(each) for name, each in options.pop("inputs", {}).items()}
            steps.append(Step(options.pop("op"), inputs, **options))
        outputs = {output["name"]: source(output, "name") for output in document["outputs"]}
        definition = Definition(client, steps, outputs, document.get("batch_axis"))
        definition.message.unbatched_inputs.extend(document.get("unbatched_inputs", ()))
        return definition
