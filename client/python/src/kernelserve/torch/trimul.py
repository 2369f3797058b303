"""The triangle multiplicative update as a function, under cuEquivariance's name too."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kernelserve._client import Client
from kernelserve._errors import InvalidArgument
from kernelserve.torch import library, operands
from kernelserve.torch.compiler import is_traced
from kernelserve.torch.operands import Operand, expand_mask, flatten_batch

# cuEquivariance's precisions, and ours. None leaves the choice to `_precision_for`.
_PRECISIONS: dict[str, str | None] = {"none": None, "default": "default", "tf32": "default"}
_PRECISIONS |= {"bfloat16": "default", "tf32x3": "exact", "ieee": "exact", "exact": "exact"}

_unit_scales: dict[int, Tensor] = {}  # By the identity of a matrix.


def _precision_for(dtype: torch.dtype) -> str:
    """f16 intermediates have the 11 bits of TF32, so f32 input gets them where TF32 is allowed."""
    if dtype == torch.float32:
        return library.AS_TF32
    return "exact" if dtype == torch.float64 else "default"


def trimul(
    x: Operand,
    mask: Operand | None,
    weights: Mapping[str, Operand],
    client: Client | None,
    gate: str = "after_projection",
    **options: Any,
) -> Tensor:
    """`weights` have the operator's names, and `options` are keywords of `Client.run`."""
    autocast = operands.autocast_of(x)
    # Whoever names a kernel has chosen its precision.
    if options.get("kernel") is None and options.get("precision") is None:
        options["precision"] = _precision_for(operands.cast_dtype(x, autocast))
    # Autocast leaves the sum `x + update` in f32, since a 16-bit residual stream drifts.
    x = operands.activation(x, "x", None if options.get("residual") else autocast)
    if x.ndim < 3:
        raise InvalidArgument(f"x has shape {list(x.shape)}; expected [...,N,N,D]")
    batch = tuple(x.shape[:-3])
    inputs = {"x": flatten_batch(x, batch, 3), **weights}
    if mask is not None:
        inputs["mask"] = flatten_batch(expand_mask(mask, x.shape[:-1]), batch, 2)
    out = library.call("trimul", client, inputs, gate=gate, **options)
    return operands.widened(operands.reshape(out, x.shape), x)


def _unit_scale(matrix: Operand) -> Tensor:
    """For a missing norm before the matrix: on its device, and kept for as long as it lives."""
    device = matrix.device if isinstance(matrix, Tensor) else torch.device("cpu")
    if is_traced():
        return torch.ones(matrix.shape[-1:], device=device)
    scale = _unit_scales.get(id(matrix))
    if scale is None:
        weakref.finalize(matrix, _unit_scales.pop, id(matrix), None)
    if scale is None or (scale.device, scale.shape) != (device, matrix.shape[-1:]):
        with torch.inference_mode(False):  # A later call may save it for a backward pass.
            scale = _unit_scales[id(matrix)] = torch.ones(matrix.shape[-1:], device=device)
    return scale


def triangle_multiplicative_update(
    x: Operand,
    direction: str = "outgoing",
    mask: Operand | None = None,
    norm_in_weight: Operand | None = None,
    norm_in_bias: Operand | None = None,
    p_in_weight: Operand | None = None,
    p_in_bias: Operand | None = None,
    g_in_weight: Operand | None = None,
    g_in_bias: Operand | None = None,
    norm_out_weight: Operand | None = None,
    norm_out_bias: Operand | None = None,
    p_out_weight: Operand | None = None,
    p_out_bias: Operand | None = None,
    g_out_weight: Operand | None = None,
    g_out_bias: Operand | None = None,
    eps: float = 1e-5,
    precision: object = None,
    *,
    client: Client | None = None,
) -> Tensor:
    """cuEquivariance's function of this name. The weights stay resident while they live."""
    if p_in_weight is None or g_in_weight is None or p_out_weight is None or g_out_weight is None:
        raise InvalidArgument("p_in_weight, g_in_weight, p_out_weight and g_out_weight are needed")
    name = str(getattr(precision, "name", precision)).lower()
    if name not in _PRECISIONS:
        raise InvalidArgument(f"precision is {name!r}; expected one of {', '.join(_PRECISIONS)}")
    if norm_in_weight is None:
        norm_in_weight = _unit_scale(p_in_weight)
    if norm_out_weight is None:
        norm_out_weight = _unit_scale(p_out_weight)
    modules = {
        ("norm",): (norm_in_weight, norm_in_bias),
        ("left_proj", "right_proj"): (p_in_weight, p_in_bias),
        ("left_gate", "right_gate"): (g_in_weight, g_in_bias),
        ("to_out_norm",): (norm_out_weight, norm_out_bias),
        ("to_out",): (p_out_weight, p_out_bias),
        ("out_gate",): (g_out_weight, g_out_bias),
    }
    weights = {}
    for names, pair in modules.items():
        for kind, parameter in zip(("weight", "bias"), pair, strict=True):
            if parameter is not None:
                operands.checked(parameter, f"{names[0]}.{kind}")
                parts = operands.halves(parameter) if len(names) > 1 else [parameter]
                weights.update({f"{n}.{kind}": part for n, part in zip(names, parts, strict=True)})
    return trimul(
        x, mask, weights, client, direction=direction, eps=eps, precision=_PRECISIONS[name]
    )
