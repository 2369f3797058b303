"""Writes a program and its weights as a model folder. docs/model-folders.md defines the format."""

import hashlib
import json
import math
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from kernelserve import _dtypes, _wire
from kernelserve._arrays import Source
from kernelserve._definition import Definition
from kernelserve._errors import InvalidArgument
from kernelserve._steps import Step, StepOutput
from kernelserve._tensor import ReplicatedTensor, ResidentTensor

_FORMAT = "kernelserve-model"
_PROGRAM = "program.json"
_WEIGHTS = re.compile(r"weights-[0-9a-f]{16}\.safetensors")

_Weight = Source | ResidentTensor


def save(
    definition: Definition,
    path: str | os.PathLike[str],
    schemas: Mapping[str, Any],
) -> None:
    """`schemas` is what `Client.ops` gives."""
    contents = _Contents(definition, schemas)
    inputs: dict[str, Any] = {n: {"dtype": _dtypes.NAMES[d]} for n, d in definition.dtypes.items()}
    for name, shape in definition.shapes.items():
        inputs[name]["shape"] = shape
    outputs = [
        {"name": output.name, **_step_output(output.from_step)}
        for output in definition.message.outputs
    ]

    def write(weights_file: BinaryIO, program_file: BinaryIO) -> str:
        weights = _write_safetensors(weights_file, contents.weights)
        # Other weights get another name, so a program is never seen beside the wrong ones.
        digest = hashlib.sha256(json.dumps(weights).encode()).hexdigest()
        name = f"weights-{digest[:16]}.safetensors"
        document = _header(definition.message) | {"inputs": inputs, "outputs": outputs}
        document |= {"weights_file": name, "weights": weights, "steps": contents.steps}
        program_file.write(_to_json(document).encode())
        return name

    _replace_model(Path(path), write)


def save_steps(
    steps: Sequence[Step],
    outputs: Mapping[str, Step | StepOutput],
    path: str | os.PathLike[str],
    batch_axis: int | None = None,
) -> None:
    """For steps that change nothing in place, so that no server need be asked for their schemas."""
    operands: dict[str, dict[str, object]] = {}
    for step in steps:
        operands.setdefault(step.op, {}).update(step.inputs)
    schemas = {
        op: {"inputs": [{"name": name, "in_place": False} for name in used]}
        for op, used in operands.items()
    }
    save(Definition(None, steps, outputs, batch_axis), path, schemas)


def _header(program: _wire.Message) -> dict[str, Any]:
    """With the oldest version that can hold the program, so that the most servers open it."""
    if not program.HasField("batch_axis"):
        return {"format": _FORMAT, "version": 1}
    header = {"format": _FORMAT, "version": 2, "batch_axis": program.batch_axis}
    return header | {"unbatched_inputs": list(program.unbatched_inputs)}


class _Contents:
    """The steps as they are stored, and each tensor that they use, named after its first use."""

    def __init__(self, definition: Definition, schemas: Mapping[str, Any]) -> None:
        self.weights: dict[str, _Weight] = {}
        self._names: dict[object, str] = {}
        self._payloads, self._schemas = definition.payloads, schemas
        self._residents = {id(use[2]): tensor for tensor, use in definition.residents}
        self.steps = [self._step(*each) for each in enumerate(definition.message.steps)]

    def _step(self, position: int, step: _wire.Message) -> dict[str, Any]:
        inputs = {}
        for schema in self._schemas[step.op]["inputs"]:
            if (name := schema["name"]) not in step.inputs:
                continue
            inputs[name] = self._source(step.inputs[name], f"{step.label or position}.{name}")
            if schema["in_place"] and "weight" in inputs[name]:
                raise InvalidArgument(
                    f"step {position}: {step.op} changes {name!r} in place, but all callers of a"
                    " model share its tensors; make it an Input, so that each binds its own"
                )
        attrs = {name: _attribute(step.attrs[name]) for name in sorted(step.attrs)}
        fields = {"label": step.label, "inputs": inputs, "attrs": attrs, "space": step.space}
        return {"op": step.op} | {key: value for key, value in fields.items() if value}

    def _source(self, source: _wire.Message, name: str) -> dict[str, Any]:
        if source.HasField("from_step"):
            return _step_output(source.from_step)
        if source.HasField("program_input"):
            return {"input": source.program_input}
        weight: _Weight
        if source.HasField("tensor"):
            spec, key = source.tensor.spec, source.tensor.payload
            dtype = _dtypes.BY_NUMBER[spec.dtype]
            weight = Source(self._payloads[key].view(dtype).reshape(spec.shape), dtype)
        else:
            weight = self._residents[id(source)]
            key = weight if isinstance(weight, ReplicatedTensor) else weight.handle
        if key not in self._names:
            # Labels may repeat.
            while name in self.weights:
                name = f"{name}.{len(self.weights)}"
            self._names[key], self.weights[name] = name, weight
        return {"weight": self._names[key]}


def _step_output(source: _wire.Message) -> dict[str, Any]:
    return {"step": source.step} | ({"output": source.output} if source.output else {})


def _attribute(message: _wire.Message) -> object:
    value = getattr(message, message.WhichOneof("value"))
    # JSON has no infinities, and the server reads numbers from text.
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _to_json(document: Mapping[str, Any]) -> str:
    """With a line for each step and each weight, so that people can read and compare it."""

    def field(value: Any) -> str:
        if not (value and isinstance(value, dict | list)):
            return json.dumps(value)
        if isinstance(value, list):
            return "[\n    " + ",\n    ".join(map(json.dumps, value)) + "\n  ]"
        lines = (f"{json.dumps(key)}: {json.dumps(item)}" for key, item in value.items())
        return "{\n    " + ",\n    ".join(lines) + "\n  }"

    return "{\n" + ",\n".join(f'  "{key}": {field(v)}' for key, v in document.items()) + "\n}\n"


def _write_safetensors(file: BinaryIO, weights: Mapping[str, _Weight]) -> dict[str, Any]:
    """Gives each weight's entry in the program. The library would want all of them in memory."""
    # The widest elements go first, which leaves every tensor aligned.
    ordered = sorted(weights.items(), key=lambda item: -item[1].dtype.itemsize)
    entries: dict[str, dict[str, Any]] = {}
    header, offset = {}, 0
    for name, weight in ordered:
        dtype, shape = _dtypes.NAMES[weight.dtype], list(weight.shape)
        entries[name] = {"dtype": dtype, "shape": shape}
        header[name] = {
            "dtype": f"F8_{dtype.upper()}" if dtype in ("e4m3", "e8m0") else dtype.upper(),
            "shape": shape,
            "data_offsets": [offset, offset := offset + weight.nbytes],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for name, weight in ordered:
        entries[name]["crc32"] = _write_tensor(file, weight)
    return {name: entries[name] for name in weights}


def _write_tensor(file: BinaryIO, weight: _Weight) -> int:
    """Gives the bytes' checksum. A download lives no longer than this call."""
    if isinstance(weight, ReplicatedTensor) and weight._source:
        weight = weight._source
    array = weight.array if isinstance(weight, Source) else weight.numpy()
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    file.write(data)
    return zlib.crc32(data)


def _require_model_or_empty(folder: Path) -> None:
    names = [name for name in os.listdir(folder) if name[0] != "." and name != "lost+found"]
    if not names or any(map(_WEIGHTS.fullmatch, names)):
        return
    if _PROGRAM not in names or f'"{_FORMAT}"'.encode() not in (folder / _PROGRAM).read_bytes():
        raise InvalidArgument(
            f"{os.fspath(folder)!r} holds {min(names)!r} and is not a model's folder;"
            " save to a new or empty one"
        )


@contextmanager
def _locked(folder: Path) -> Iterator[int]:
    """Saves to one folder take turns, where its file system has locks."""
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        os.close(descriptor)


def _remove(files: Iterable[Path]) -> None:
    for file in files:
        file.unlink(missing_ok=True)


def _replace_model(folder: Path, write: Callable[[BinaryIO, BinaryIO], str]) -> None:
    """Renaming the program is the one step that turns the old model, or none, into the new one."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    pending = weights, program = folder / ".weights.saving", folder / f".{_PROGRAM}.saving"
    with _locked(folder) as descriptor:
        _require_model_or_empty(folder)
        try:
            with weights.open("wb") as weights_file, program.open("wb") as program_file:
                name = write(weights_file, program_file)
                for file in (weights_file, program_file):
                    file.flush()
                    os.fsync(file.fileno())
        except BaseException:
            with suppress(OSError):
                _remove(pending)
                if is_new:
                    folder.rmdir()
            raise
        for source, target in ((weights, name), (program, _PROGRAM)):
            source.replace(folder / target)
            os.fsync(descriptor)
        _remove(f for f in folder.iterdir() if _WEIGHTS.fullmatch(f.name) and f.name != name)
