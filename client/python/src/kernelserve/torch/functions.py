"""Stand-ins for PyTorch's matrix products and attention."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernelserve import _arrays, _grad
from kernelserve._client import Client
from kernelserve._default import default_client
from kernelserve._errors import InvalidArgument, Unimplemented
from kernelserve._steps import Step
from kernelserve.sharing.segments import shared_array
from kernelserve.torch import autograd, operands
from kernelserve.torch.compiler import graph_break
from kernelserve.torch.operands import autocast, broadcast, flatten_batch


def shared_tensor(shape: int | Sequence[int], dtype: object = torch.float32) -> Tensor:
    """`kernelserve.shared_array`, as a tensor on the CPU."""
    return _arrays.to_torch(shared_array(shape, dtype))


@graph_break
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
    a, b = autocast(a, "a"), autocast(b, "b")
    attrs = {"trans_a": trans_a, "trans_b": trans_b, "alpha": alpha, "beta": beta}
    inputs = {"a": a, "b": b, "c": c}
    step = Step("gemm", inputs, attrs=attrs, activation=activation, precision=precision)
    return autograd.run(client or default_client(), step).to(a.dtype)


@graph_break
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    """`torch.nn.functional.linear`, with the keywords of `gemm`."""
    input, weight = autocast(input, "input"), autocast(weight, "weight")
    if input.ndim < 1 or weight.ndim not in (1, 2):
        shapes = f"{list(input.shape)} and {list(weight.shape)}"
        raise InvalidArgument(f"input and weight are {shapes}; expected [...,K], and [N,K] or [K]")
    # As one matrix, so that the weight's gradient is one product.
    batch = tuple(input.shape[:-1])
    rows = input.reshape(math.prod(batch), input.shape[-1])
    if isinstance(bias, Tensor) and bias.ndim > 1:
        bias = flatten_batch(autocast(bias, "bias"), batch, 1)
    out = gemm(rows, torch.atleast_2d(weight), bias, trans_b=True, **options)
    return out.reshape((*batch, *weight.shape[:-1]))


@graph_break
def grouped_gemm(
    x: Tensor,
    w: Tensor,
    split_sizes: Tensor | Sequence[int],
    *,
    num_sms: int | None = None,
    client: Client | None = None,
) -> Tensor:
    """Each expert's rows of `x [T,K]` times the transpose of its `w [G,N,K]`."""
    x, w = autocast(x, "x"), autocast(w, "w")
    step = Step("grouped_gemm", {"x": x, "w": w, "split_sizes": split_sizes}, num_sms=num_sms)
    return autograd.run(client or default_client(), step).to(x.dtype)


def _causal_alignment(mask: Any, queries: int, keys: int) -> str | None:
    """What a mask from `causal_upper_left` or `causal_lower_right` means. It holds no values."""
    # Importing this module takes seconds, and whoever has such a mask has imported it.
    module = sys.modules.get("torch.nn.attention.bias")
    if module is None or not isinstance(mask, module.CausalBias):
        return None
    sizes = [mask.seq_len_q, mask.seq_len_kv]
    # PyTorch takes these for `is_causal=True`, whatever the tensors' lengths are.
    if mask.variant == module.CausalVariant.UPPER_LEFT or sizes[0] == sizes[1]:
        return "top_left"
    if sizes != [queries, keys]:
        raise InvalidArgument(f"attn_mask is a causal bias of {sizes}; expected {[queries, keys]}")
    return "bottom_right"


@graph_break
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
    factors = [autocast(query, "query"), autocast(key, "key"), autocast(value, "value")]
    rank = max(tensor.ndim for tensor in factors)
    if min(tensor.ndim for tensor in factors) < 2:
        raise InvalidArgument("query, key and value need at least 2 axes each")
    batch = broadcast([tensor.shape[:-3] for tensor in factors], "the batch axes")
    q, k, v = (flatten_batch(tensor, batch, 3) for tensor in factors)
    if not enable_gqa:
        heads = broadcast([t.shape[1:2] for t in (q, k, v)], "without enable_gqa, the heads")
        q = q.expand(-1, *heads, -1, -1)
    if k.shape[1] != v.shape[1]:
        common = math.lcm(k.shape[1], v.shape[1])
        k, v = (t.repeat_interleave(common // t.shape[1], dim=1) for t in (k, v))
    mask = None
    if alignment := _causal_alignment(attn_mask, q.shape[2], k.shape[2]):
        if is_causal:
            raise InvalidArgument("attn_mask is a causal bias, which excludes is_causal=True")
    elif attn_mask is not None:
        mask = autocast(attn_mask, "attn_mask")
        if mask.ndim > 4 or (mask.ndim == 4 and len(batch) > 1):
            mask = flatten_batch(mask, batch, 3)
    step = Step(
        "attention",
        {"q": q, "k": k, "v": v, "mask": mask},
        layout="bhsd",
        scale=scale,
        causal=bool(is_causal or alignment),
        causal_align=alignment or "top_left",
    )
    client = client or default_client()
    if _grad.tracked_operands([step]):
        out = autograd.run(client, step)
    else:
        out = step.out = operands.output_like(q, (*q.shape[:-1], v.shape[-1]))
        client._perform([step])
    return out.reshape((*batch, *out.shape[1:])[-rank:]).to(q.dtype)
