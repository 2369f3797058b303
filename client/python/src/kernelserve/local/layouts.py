"""Some operators take their inputs in either of two orders, and the right one spares a copy."""

import sys
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

_OTHER_LAYOUT = {"bshd": "bhsd", "bhsd": "bshd"}

Named = dict[str, Any]


class Reordered(NamedTuple):
    """A call that reads the same memory. `restore` turns its outputs into the original's."""

    inputs: Named
    options: Named
    out: Any
    restore: Callable[[Named], None] | None = None


@cache
def _is_tensor_type(kind: type) -> bool:
    """A subclass could lose its own rules in a transposition."""
    torch = sys.modules.get("torch")
    return torch is not None and kind in (torch.Tensor, torch.nn.Parameter)


def _is_view(value: Any) -> bool:
    kind: type = type(value)
    if kind is np.ndarray:
        return not value.flags.c_contiguous
    return _is_tensor_type(kind) and not value.is_contiguous()


def _attribute(options: Named, name: str, default: object) -> Any:
    value = options[name] if name in options else (options.get("attrs") or {}).get(name)
    return default if value is None else value


def _gemm(inputs: Named, options: Named, out: Any) -> Reordered | None:
    reordered = None
    for name in "ab":
        if not _is_view(inputs.get(name)) or inputs[name].ndim < 2:
            continue
        flag = _attribute(options, f"trans_{name}", False)
        if isinstance(flag, bool) and not _is_view(swapped := inputs[name].swapaxes(-1, -2)):
            inputs, options = inputs | {name: swapped}, options | {f"trans_{name}": not flag}
            reordered = Reordered(inputs, options, out)
    return reordered


def _has_transposed_heads(value: Any) -> bool:
    """Whether its second axis steps within its third."""
    if not _is_view(value) or len(shape := value.shape) != 4:
        return False
    strides = value.strides if type(value) is np.ndarray else value.stride()
    return bool(0 < strides[1] < strides[2] and shape[1] > 1 and shape[2] > 1)


def _suits_other_layout(value: Any) -> bool:
    """With one head or one token, the two layouts are the same."""
    if _has_transposed_heads(value):
        return True
    kind: type = type(value)
    is_array = kind is np.ndarray or _is_tensor_type(kind)
    return is_array and value.ndim == 4 and 1 in value.shape[1:3]


def _attention(inputs: Named, options: Named, out: Any) -> Reordered | None:
    """The output is then laid out as the query is, as PyTorch's is."""
    q, k, v = inputs.get("q"), inputs.get("k"), inputs.get("v")
    if _has_transposed_heads(q):
        others = [k, v]
    elif _has_transposed_heads(k):
        others = [q, v]
    else:
        return None
    if (target := out.get("out") if isinstance(out, Mapping) else out) is not None:
        others.append(target)
    layout = _attribute(options, "layout", "bshd")
    if inputs.keys() - {*"qkv", "mask", "bias"} or not all(map(_suits_other_layout, others)):
        return None
    if not isinstance(layout, str) or layout not in _OTHER_LAYOUT:
        return None
    if target is not None:
        view = target.swapaxes(1, 2)
        out = {**out, "out": view} if isinstance(out, Mapping) else view

    def restore(outputs: Named) -> None:
        if "out" in outputs:
            outputs["out"] = outputs["out"].swapaxes(1, 2) if target is None else target

    swapped = {name: inputs[name].swapaxes(1, 2) for name in "qkv"}
    return Reordered(inputs | swapped, options | {"layout": _OTHER_LAYOUT[layout]}, out, restore)


_REORDERINGS = {"gemm": _gemm, "attention": _attention}


def reordered(op: str, inputs: Named, options: Named, out: Any) -> Reordered | None:
    """None unless the call has transposed inputs that its operator takes in the other order."""
    reorder = _REORDERINGS.get(op)
    # A named kernel may take only one order.
    if not reorder or options.get("kernel") or options.get("keep"):
        return None
    try:
        return reorder(inputs, options, out)
    except RuntimeError:
        return None  # A sparse or nested tensor, which the usual path names.
