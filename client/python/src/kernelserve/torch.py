"""PyTorch functions and modules that compute on the server.

All but TriMul work under autograd, with their gradients computed there too. Results are on the
input's device. `client` defaults to `kernelserve.default_client()`.
"""

import math
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernelserve import _arrays, _shared, _weights, checkpoints
from kernelserve._autograd import Attention, ForwardOnly, Gemm, GroupedGemm, output_like
from kernelserve._client import Client
from kernelserve._default import default_client
from kernelserve._errors import InvalidArgument, Unimplemented
from kernelserve._steps import Step, take_request_options

__all__ = [
    "TriMul",
    "gemm",
    "grouped_gemm",
    "linear",
    "scaled_dot_product_attention",
    "shared_tensor",
    "triangle_multiplicative_update",
]

# cuEquivariance's precisions, and ours.
_PRECISIONS = {"none": "default", "default": "default", "tf32": "default"}
_PRECISIONS |= {"tf32x3": "exact", "ieee": "exact", "exact": "exact"}

_unit_scales: dict[int, Tensor] = {}  # By the identity of a matrix.


def _autocast(tensor: Tensor) -> Tensor:
    kind = "cuda" if tensor.is_cuda else tensor.device.type  # Making a device object is slow.
    if torch.is_autocast_enabled(kind) and tensor.dtype != torch.float64:
        return tensor.to(torch.get_autocast_dtype(kind))
    return tensor


def _broadcast(shapes: Iterable[tuple[int, ...]], what: str) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes)  # PyTorch's is much slower.
    except ValueError as error:
        raise InvalidArgument(f"{what} do not broadcast: {error}") from None


def _one_batch_axis(tensor: Tensor, batch: tuple[int, ...], rank: int) -> Tensor:
    """Broadcasts all but the last `rank` axes to `batch`, and merges them."""
    if len(batch) == 1 and tensor.ndim == rank + 1 and tensor.shape[0] == batch[0]:
        return tensor
    inner = (1,) * (rank - tensor.ndim) + tuple(tensor.shape[-rank:])
    return tensor.expand(*batch, *inner).reshape(math.prod(batch), *inner)


def shared_tensor(shape: int | Sequence[int], dtype: object = torch.float32) -> Tensor:
    """`kernelserve.shared_array`, as a tensor on the CPU."""
    return _arrays.to_torch(_shared.shared_array(shape, dtype))


def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    trans_a: bool = False,
    trans_b: bool = False,
    alpha: float = 1,
    beta: float = 1,
    activation: str = "none",
    precision: str | None = None,
    client: Client | None = None,
) -> Tensor:
    """`activation(alpha * (a @ b) + beta * c)`, where `c` and the batch axes broadcast."""
    a, b = _autocast(a), _autocast(b)
    attrs = {"trans_a": trans_a, "trans_b": trans_b, "alpha": alpha, "beta": beta}
    options = attrs | {"activation": activation, "precision": precision}
    return Gemm.apply(a, b, c, client or default_client(), options).to(a.dtype)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    """`torch.nn.functional.linear`, with the keywords of `gemm`."""
    if input.ndim < 1 or weight.ndim != 2:
        shapes = f"{list(input.shape)} and {list(weight.shape)}"
        raise InvalidArgument(f"input and weight are {shapes}; expected [...,K] and [N,K]")
    # As one matrix, so that the weight's gradient is one product.
    rows = input.reshape(math.prod(input.shape[:-1]), input.shape[-1])
    return gemm(rows, weight, bias, trans_b=True, **options).reshape(*input.shape[:-1], len(weight))


def grouped_gemm(
    x: Tensor,
    w: Tensor,
    split_sizes: Tensor | Sequence[int],
    *,
    num_sms: int | None = None,
    client: Client | None = None,
) -> Tensor:
    """Each expert's rows of `x [T,K]` times the transpose of its `w [G,N,K]`."""
    x, w, sizes = _autocast(x), _autocast(w), torch.as_tensor(split_sizes)
    return GroupedGemm.apply(x, w, sizes, client or default_client(), num_sms).to(x.dtype)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    client: Client | None = None,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, without dropout."""
    if dropout_p != 0:
        raise Unimplemented(f"dropout_p is {dropout_p}; attention has no dropout")
    factors = [_autocast(tensor) for tensor in (query, key, value)]
    rank = max(tensor.ndim for tensor in factors)
    if min(tensor.ndim for tensor in factors) < 2:
        raise InvalidArgument("query, key and value need at least 2 axes each")
    batch = _broadcast([tensor.shape[:-3] for tensor in factors], "the batch axes")
    q, k, v = (_one_batch_axis(tensor, batch, 3) for tensor in factors)
    if not enable_gqa:
        heads = _broadcast([t.shape[1:2] for t in (q, k, v)], "without enable_gqa, the heads")
        q = q.expand(-1, *heads, -1, -1)
    if k.shape[1] != v.shape[1]:
        common = math.lcm(k.shape[1], v.shape[1])
        k, v = (t.repeat_interleave(common // t.shape[1], dim=1) for t in (k, v))
    mask = attn_mask
    if mask is not None and (mask.ndim > 4 or (mask.ndim == 4 and len(batch) > 1)):
        mask = _one_batch_axis(mask, batch, 3)
    attrs = {
        "layout": "bhsd",
        "scale": scale,
        "causal": bool(is_causal),
        "causal_align": "top_left",
    }
    is_training = torch.is_grad_enabled() and any(t.requires_grad for t in (q, k, v))
    out = Attention.apply(q, k, v, mask, client or default_client(), attrs, is_training)
    return out.reshape((*batch, *out.shape[1:])[-rank:]).to(q.dtype)


def _expand_mask(mask: Tensor, shape: tuple[int, ...]) -> Tensor:
    if mask.shape == shape:
        return mask
    if _broadcast([mask.shape, shape], "x and mask") != shape:
        raise InvalidArgument(f"mask is {list(mask.shape)}; expected {list(shape)}")
    return mask.expand(shape)


def _trimul(
    x: Tensor,
    mask: Tensor | None,
    weights: Mapping[str, Tensor],
    client: Client | None,
    gate: str = "after_projection",
    **attrs: Any,
) -> Tensor:
    if x.ndim < 3:
        raise InvalidArgument(f"x has shape {list(x.shape)}; expected [...,N,N,D]")
    batch = tuple(x.shape[:-3])
    inputs = {"x": _one_batch_axis(_autocast(x), batch, 3)}
    if mask is not None:
        inputs["mask"] = _one_batch_axis(_expand_mask(mask, x.shape[:-1]), batch, 2)

    of_request = take_request_options(attrs)

    def compute() -> Tensor:
        server = client or default_client()
        operands = {**inputs, **_weights.as_inputs(server, weights)}
        out = output_like(inputs["x"], inputs["x"].shape)
        server._perform([Step("trimul", operands, out=out, gate=gate, **attrs)], **of_request)
        if out.shape == x.shape and out.dtype == inputs["x"].dtype:
            return out
        return out.reshape(x.shape).to(inputs["x"].dtype).detach()

    if not torch.is_grad_enabled():
        return compute()
    return ForwardOnly.apply(compute, x, mask, *weights.values())


def _unit_scale(matrix: Tensor) -> Tensor:
    """For a missing norm before the matrix: on its device, and kept for as long as it lives."""
    scale = _unit_scales.get(id(matrix))
    if scale is None:
        weakref.finalize(matrix, _unit_scales.pop, id(matrix), None)
    if scale is None or (scale.device, scale.shape) != (matrix.device, matrix.shape[-1:]):
        scale = _unit_scales[id(matrix)] = torch.ones(matrix.shape[-1:], device=matrix.device)
    return scale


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
    return _trimul(
        x, mask, weights, client, direction=direction, eps=eps, precision=_PRECISIONS[name]
    )


class TriMul(torch.nn.Module):
    """A triangle multiplicative update. Its parameters are named as the operator's inputs.

    `options` are the operator's attributes, such as `residual` and `eps`, or keywords of
    `Client.run`, such as `kernel` and `timeout`. `gate` defaults to AlphaFold's, and the result
    always has the dtype of `x`.
    """

    def __init__(
        self,
        weights: Mapping[str, Any],
        *,
        direction: str,
        client: Client | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.direction, self.client, self.options = direction, client, options
        for name, value in weights.items():
            module, _, kind = name.partition(".")
            if not hasattr(self, module):
                self.add_module(module, torch.nn.Module())
            data = _arrays.to_torch(_arrays.to_numpy(value, name).copy())
            parameter = torch.nn.Parameter(data, requires_grad=False)
            self.get_submodule(module).register_parameter(kind, parameter)

    @classmethod
    def from_state_dict(
        cls,
        state_dict: Mapping[str, Any],
        prefix: str = "",
        *,
        direction: str,
        layer: int | None = None,
        **options: Any,
    ) -> "TriMul":
        """Copies the block that `kernelserve.checkpoints.trimul_weights` finds."""
        weights = checkpoints.trimul_weights(state_dict, prefix, direction=direction, layer=layer)
        return cls(weights, direction=direction, **options)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        # named_parameters() is slow, and would leave out a parameter that two modules share.
        weights = {
            f"{name}.{kind}": value
            for name, module in self._modules.items()
            if module is not None
            for kind, value in module._parameters.items()
            if value is not None
        }
        return _trimul(x, mask, weights, self.client, direction=self.direction, **self.options)
