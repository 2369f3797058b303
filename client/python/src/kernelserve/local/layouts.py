"""Kernels take dense tensors, but some take them in either of two orders. That spares a copy."""

from collections.abc import Callable, Mapping
from copy import copy
from typing import Any

import numpy as np

from kernelserve import _arrays
from kernelserve._errors import InvalidArgument
from kernelserve._steps import Step

_OTHER_LAYOUT = {"bshd": "bhsd", "bhsd": "bshd"}

# A step that reads the same memory, and what turns its outputs into those of the original.
Rewritten = tuple[Step, Callable[[dict[str, Any]], None] | None]


def _is_dense(value: Any) -> bool:
    return bool(value.flags.c_contiguous if type(value) is np.ndarray else value.is_contiguous())


def _is_array(value: Any, ranks: range) -> bool:
    if type(value) is not np.ndarray:
        if not _arrays.is_torch(value):
            return False
        _arrays.require_plain(value, "an input")
    return value.ndim in ranks


def _changed(step: Step, inputs: Mapping[str, Any], attrs: Mapping[str, object]) -> Step:
    step = copy(step)
    step.inputs, step.attrs = {**step.inputs, **inputs}, {**step.attrs, **attrs}
    return step


def _gemm(step: Step) -> Rewritten | None:
    inputs, attrs = {}, {}
    for name in "ab":
        value: Any = step.inputs.get(name)
        flag = step.attrs.get(f"trans_{name}", False)
        if not (isinstance(flag, bool) and _is_array(value, range(2, 9))) or _is_dense(value):
            continue
        if _is_dense(swapped := value.swapaxes(-1, -2)):
            inputs[name], attrs[f"trans_{name}"] = swapped, not flag
    return (_changed(step, inputs, attrs), None) if inputs else None


def _attention(step: Step) -> Rewritten | None:
    """The output is then laid out as the query is, as PyTorch's is."""
    given: dict[str, Any] = {name: step.inputs.get(name) for name in "qkv"}
    layout, out = step.attrs.get("layout", "bshd"), step.out
    target = out.get("out") if isinstance(out, Mapping) else out
    arrays = [*given.values()] if target is None else [*given.values(), target]
    if step.inputs.keys() - {*given, "mask"} or not all(_is_array(a, range(4, 5)) for a in arrays):
        return None
    swapped = {name: value.swapaxes(1, 2) for name, value in given.items()}
    if all(map(_is_dense, given.values())) or not all(map(_is_dense, swapped.values())):
        return None
    if not isinstance(layout, str) or layout not in _OTHER_LAYOUT:
        return None
    step = _changed(step, swapped, {"layout": _OTHER_LAYOUT[layout]})
    if target is not None:
        view = target.swapaxes(1, 2)
        step.out = {**out, "out": view} if isinstance(out, Mapping) else view

    def restore(outputs: dict[str, Any]) -> None:
        if "out" in outputs:
            outputs["out"] = outputs["out"].swapaxes(1, 2) if target is None else target

    return step, restore


def without_copies(step: Step) -> Rewritten | None:
    """None unless the step has transposed inputs that its operator can take as they are."""
    if step.kernel or step.keep:  # A named kernel may take only one order.
        return None
    try:
        return (
            _gemm(step)
            if step.op == "gemm"
            else _attention(step)
            if step.op == "attention"
            else None
        )
    except InvalidArgument:
        return None  # The usual path names the input.
