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


def _has_transposed_heads(inputs: Mapping[str, Any]) -> bool:
    """Whether attention can read these inputs without a copy only in its other layout."""
    factors = [inputs.get(name) for name in "qkv"]
    if inputs.keys() - {*"qkv", "mask"} or not all(_is_array(x, range(4, 5)) for x in factors):
        return False
    return not all(map(_is_dense, factors)) and all(_is_dense(_swapped(x)) for x in factors)


def _swapped(value: Any) -> Any:
    return value.swapaxes(1, 2)


def _attention(step: Step) -> Rewritten | None:
    """The output is then laid out as the query is, as PyTorch's is."""
    layout, out = step.attrs.get("layout", "bshd"), step.out
    target = out.get("out") if isinstance(out, Mapping) else out
    if not (
        _has_transposed_heads(step.inputs) and (target is None or _is_array(target, range(4, 5)))
    ):
        return None
    if not isinstance(layout, str) or layout not in _OTHER_LAYOUT:
        return None
    swapped = {name: _swapped(step.inputs[name]) for name in "qkv"}
    step = _changed(step, swapped, {"layout": _OTHER_LAYOUT[layout]})
    if target is not None:
        view = _swapped(target)
        step.out = {**out, "out": view} if isinstance(out, Mapping) else view

    def restore(outputs: dict[str, Any]) -> None:
        if "out" in outputs:
            outputs["out"] = _swapped(outputs["out"]) if target is None else target

    return step, restore


_REWRITES = {"gemm": _gemm, "attention": _attention}


def without_copies(step: Step) -> Rewritten | None:
    """None unless the step has transposed inputs that its operator can take as they are."""
    rewrite = _REWRITES.get(step.op)
    if not rewrite or step.kernel or step.keep:  # A named kernel may take only one order.
        return None
    try:
        return rewrite(step)
    except InvalidArgument:
        return None  # The usual path names the input.
