"""A stand-in for PyTorch's attention, and the same for the models of `transformers`."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernelserve._client import Client
from kernelserve._errors import InvalidArgument, Unimplemented
from kernelserve.torch import library, operands
from kernelserve.torch.operands import Operand, broadcast, flatten_batch


def _causal_alignment(mask: Any, query: Operand, key: Operand) -> str | None:
    """What a mask from `causal_upper_left` or `causal_lower_right` means. It holds no values."""
    # Importing its module takes seconds, and whoever has such a mask has imported it.
    if type(mask).__module__ != "torch.nn.attention.bias":
        return None
    from torch.nn.attention.bias import CausalVariant

    sizes = [mask.seq_len_q, mask.seq_len_kv]
    # PyTorch takes these for `is_causal=True`, whatever the tensors' lengths are.
    if mask.variant == CausalVariant.UPPER_LEFT or sizes[0] == sizes[1]:
        return "top_left"
    if sizes != (lengths := [*query.shape[-2:-1], *key.shape[-2:-1]]):
        raise InvalidArgument(f"attn_mask is a causal bias of {sizes}; expected {lengths}")
    return "bottom_right"


def _match_heads(q: Any, k: Any, v: Any, enable_gqa: bool) -> list[Any]:
    """The operator needs as many heads in `k` as in `v`, and a multiple of them in `q`."""
    if not enable_gqa and not q.shape[-3] == k.shape[-3] == v.shape[-3]:
        heads = broadcast([t.shape[-3:-2] for t in (q, k, v)], "without enable_gqa, the heads")
        q = operands.expand(q, (*q.shape[:-3], *heads, *q.shape[-2:]))
    if k.shape[-3] != v.shape[-3]:
        common = math.lcm(k.shape[-3], v.shape[-3])
        k, v = [operands.require_tensor(t, "given more heads") for t in (k, v)]
        k, v = [t.repeat_interleave(common // t.shape[-3], dim=-3) for t in (k, v)]
    return [q, k, v]


def _folding(mask: Any, batch: Sequence[int]) -> tuple[list[int], list[int]] | None:
    """The batch axes to merge, and those to merge with the heads, so that the mask stays small.

    The operator has one batch axis, along which a mask is either shared or not. None if merging
    them all would do, or would expand only a mask of the keys.
    """
    own = [axis for axis in range(len(batch)) if mask.shape[axis] != 1]
    shared = [axis for axis in range(len(batch)) if axis not in own and batch[axis] != 1]
    if not own or not shared or mask.shape[-2] == 1:
        return None
    rest = [axis for axis in range(len(batch)) if axis not in own]
    return (own, rest) if mask.shape[-3] == 1 else (rest, own)


def _fold(value: Operand, outer: list[int], inner: list[int]) -> Tensor:
    tensor = operands.require_tensor(value, "permuted to suit attn_mask")
    count = math.prod([tensor.shape[axis] for axis in outer])
    heads = math.prod([tensor.shape[axis] for axis in (*inner, -3)])
    return tensor.permute(*outer, *inner, -3, -2, -1).reshape(count, heads, *tensor.shape[-2:])


def _has_transposed_heads(value: Any) -> bool:
    is_strided = isinstance(value, Tensor) and value.layout is torch.strided
    return is_strided and 0 < value.stride(1) < value.stride(2)


def _call(inputs: dict[str, Any], client: Client | None, attrs: dict[str, Any]) -> Tensor:
    """Models transpose their heads, which the other layout reads as they lie.

    The result and the gradients are then laid out as the model wants them, too.
    """
    if not (
        _has_transposed_heads(inputs["q"]) and all([_has_transposed_heads(inputs[n]) for n in "kv"])
    ):
        return library.call("attention", client, inputs, layout="bhsd", **attrs)
    inputs = inputs | {name: inputs[name].transpose(1, 2) for name in "qkv"}
    return library.call("attention", client, inputs, layout="bshd", **attrs).transpose(1, 2)


def _attend(q: Any, k: Any, v: Any, mask: Any, client: Client | None, **attrs: Any) -> Tensor:
    """`q`, `k` and `v` have one rank, of 4 or more."""
    call = partial(_call, client=client, attrs=attrs)
    if q.ndim == 4 and q.shape[0] == k.shape[0] == v.shape[0] and getattr(mask, "ndim", 0) <= 4:
        return call({"q": q, "k": k, "v": v, "mask": mask})
    batch = broadcast([t.shape[:-3] for t in (q, k, v)], "the batch axes")
    inputs = {"q": q, "k": k, "v": v}
    if mask is not None:
        mask = operands.with_rank(mask, q.ndim)
        if broadcast([mask.shape[:-3], batch], "the batch axes and attn_mask") != batch:
            raise InvalidArgument(f"attn_mask is {list(mask.shape)}, but the batch {list(batch)}")
        if isinstance(mask, Tensor) and not mask.requires_grad:
            mask = operands.unexpanded(mask)
        if folding := _folding(mask, batch):
            inputs = {n: operands.expand(t, (*batch, *t.shape[-3:])) for n, t in inputs.items()}
            out = call({n: _fold(t, *folding) for n, t in {**inputs, "mask": mask}.items()})
            order = [*folding[0], *folding[1]]
            out = out.view(*[batch[axis] for axis in order], q.shape[-3], *out.shape[-2:])
            return out.permute(*[order.index(axis) for axis in range(len(batch))], -3, -2, -1)
        is_shared = math.prod(mask.shape[:-3]) == 1
        mask = flatten_batch(mask, (1,) * len(batch) if is_shared else batch, 3)
    out = call({**{n: flatten_batch(t, batch, 3) for n, t in inputs.items()}, "mask": mask})
    return out.view(*batch, *out.shape[1:])


def _is_ready(factors: Sequence[Operand], mask: Any, enable_gqa: bool) -> bool:
    """Whether operands of rank 4 are the operator's inputs as they are."""
    try:
        q, k, v = factors[0].shape, factors[1].shape, factors[2].shape
    except RuntimeError:  # A nested tensor, which `checked` refuses.
        return False
    has_heads = k[1] == v[1] and (enable_gqa or q[1] == k[1])
    return bool(has_heads and q[0] == k[0] == v[0] and getattr(mask, "ndim", 0) <= 4)


def _attention(
    factors: Sequence[Operand], mask: Any, enable_gqa: bool, client: Client | None, **attrs: Any
) -> Tensor:
    autocast, ranks = operands.autocast_of(*factors), [factor.ndim for factor in factors]
    if autocast is None and ranks == [4, 4, 4] and _is_ready(factors, mask, enable_gqa):
        inputs = {"q": factors[0], "k": factors[1], "v": factors[2], "mask": mask}
        return operands.widened(_call(inputs, client, attrs), factors[0])
    if min(ranks) < 2:
        raise InvalidArgument("query, key and value need at least 2 axes each")
    q, k, v = [
        operands.with_rank(operands.activation(factor, name, autocast), max(4, *ranks))
        for factor, name in zip(factors, ("query", "key", "value"), strict=True)
    ]
    if mask is not None:
        operands.checked(mask, "attn_mask")
    q, k, v = _match_heads(q, k, v, enable_gqa)
    out = _attend(q, k, v, mask, client, autocast=autocast, **attrs)
    return operands.widened(operands.reshape(out, out.shape[-max(ranks) :]), q)


def scaled_dot_product_attention(
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand | None = None,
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
    if alignment := _causal_alignment(attn_mask, query, key):
        if is_causal:
            raise InvalidArgument("attn_mask is a causal bias, which excludes is_causal=True")
        attn_mask = None
    causal = {"causal": bool(is_causal or alignment), "causal_align": alignment or "top_left"}
    return _attention((query, key, value), attn_mask, enable_gqa, client, scale=scale, **causal)


def _for_transformers(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    *,
    client: Client | None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Its masks are those for PyTorch's attention, so None may stand for a causal one."""
    if dropout != 0:
        raise Unimplemented(f"the model's attention dropout is {dropout}; attention has no dropout")
    for name in ("s_aux", "head_mask", "cache"):
        if others.get(name) is not None:
            raise Unimplemented(f"the model gives its attention {name!r}, which ours does not take")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    # A lone query comes after every key in the cache. Several come before its empty slots.
    causal = False
    if is_causal and attention_mask is None and query.shape[2] > 1:
        causal = True
    mask = attention_mask
    if mask is not None and mask.shape[-1] > key.shape[2]:
        mask = mask[..., : key.shape[2]]
    if position_bias is not None and mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, position_bias, -math.inf)
    elif position_bias is not None:
        mask = position_bias if mask is None else position_bias + mask
    attrs = {"scale": scaling, "softcap": softcap, "causal": causal, "causal_align": "top_left"}
    out = _attention((query, key, value), mask, True, client, **attrs)
    return out.transpose(1, 2).contiguous(), None


def register_attention(name: str = "kernelserve", *, client: Client | None = None) -> None:
    """Lets the models of `transformers` be given `attn_implementation=name`."""
    import transformers

    transformers.AttentionInterface.register(name, partial(_for_transformers, client=client))
    masks = transformers.AttentionMaskInterface
    masks.register(name, masks()["sdpa"])
