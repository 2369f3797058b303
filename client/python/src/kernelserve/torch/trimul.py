"""The triangle multiplicative update as a function, under cuEquivariance's name too."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kernelserve import _arrays, _grad
from kernelserve._client import Client
from kernelserve._default import default_client
from kernelserve._errors import InvalidArgument
from kernelserve._steps import Step, take_request_options
from kernelserve.torch import operands
from kernelserve.torch.compiler import graph_break
from kernelserve.torch.operands import expand_mask, flatten_batch
from kernelserve.torch.weights import as_inputs

# cuEquivariance's precisions, and ours. None leaves the choice to `_precision_for`.
_PRECISIONS: dict[str, str | None] = {"none": None, "default": "default", "tf32": "default"}
_PRECISIONS |= {"bfloat16": "default", "tf32x3": "exact", "ieee": "exact", "exact": "exact"}

_unit_scales: dict[int, Tensor] = {}  # By the identity of a matrix.


def _precision_for(dtype: torch.dtype) -> str:
    """f16 intermediates have the 11 bits of TF32, so f32 input gets them where TF32 is allowed."""
    if dtype.itemsize == 2:
        return "default"
    # PyTorch 2.9 added `fp32_precision`. Once that has been set, reading `allow_tf32` raises.
    matmul = torch.backends.cuda.matmul
    setting = getattr(matmul, "fp32_precision", None)
    allows_tf32 = setting == "tf32" if setting else matmul.allow_tf32
    return "default" if allows_tf32 and dtype == torch.float32 else "exact"


@graph_break
def trimul(
    x: Tensor,
    mask: Tensor | None,
    weights: Mapping[str, Tensor],
    client: Client | None,
    gate: str = "after_projection",
    **options: Any,
) -> Tensor:
    """`weights` are what `as_inputs` takes, and `options` are keywords of `Client.run`."""
    _arrays.require_plain(x, "x")
    dtype = operands.autocast_dtype(x)
    # Autocast leaves the sum `x + update` in f32, since a 16-bit residual stream drifts.
    if not options.get("residual") and dtype != x.dtype:
        x = x.to(dtype)
    if x.ndim < 3:
        raise InvalidArgument(f"x has shape {list(x.shape)}; expected [...,N,N,D]")
    batch = tuple(x.shape[:-3])
    inputs = {"x": flatten_batch(x, batch, 3)}
    if mask is not None:
        inputs["mask"] = flatten_batch(expand_mask(mask, x.shape[:-1]), batch, 2)

    client, of_request = client or default_client(), take_request_options(options)
    out = operands.output_like(x, inputs["x"].shape)
    step = Step("trimul", {**inputs, **as_inputs(client, weights)}, out=out, gate=gate, **options)
    # Whoever names a kernel has chosen its precision.
    if step.kernel is None:
        step.attrs.setdefault("precision", _precision_for(dtype))
    client._perform([step], **of_request)
    if sources := _grad.tracked([x, mask, *weights.values()]):
        _grad.forbid_backward(out, sources, "kernelserve.torch computes no gradients for TriMul")
    return out if (out.shape, out.dtype) == (x.shape, x.dtype) else out.reshape(x.shape).to(x.dtype)


def _unit_scale(matrix: Tensor) -> Tensor:
    """For a missing norm before the matrix: on its device, and kept for as long as it lives."""
    scale = _unit_scales.get(id(matrix))
    if scale is None:
        weakref.finalize(matrix, _unit_scales.pop, id(matrix), None)
    if scale is None or (scale.device, scale.shape) != (matrix.device, matrix.shape[-1:]):
        scale = _unit_scales[id(matrix)] = torch.ones(matrix.shape[-1:], device=matrix.device)
    return scale


@graph_break
def triangle_multiplicative_update(
    x: Tensor,
    direction: str = "outgoing",
    mask: Tensor | None = None,
    norm_in_weight: Tensor | None = None,
    norm_in_bias: Tensor | None = None,
    p_in_weight: Tensor | None = None,
    p_in_bias: Tensor | None = None,
    g_in_weight: Tensor | None = None,
    g_in_bias: Tensor | None = None,
    norm_out_weight: Tensor | None = None,
    norm_out_bias: Tensor | None = None,
    p_out_weight: Tensor | None = None,
    p_out_bias: Tensor | None = None,
    g_out_weight: Tensor | None = None,
    g_out_bias: Tensor | None = None,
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
    weights = {
        "+".join(f"{module}.{kind}" for module in names): parameter
        for names, pair in modules.items()
        for kind, parameter in zip(("weight", "bias"), pair, strict=True)
        if parameter is not None
    }
    return trimul(
        x, mask, weights, client, direction=direction, eps=eps, precision=_PRECISIONS[name]
    )
