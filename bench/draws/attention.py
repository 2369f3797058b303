"""Attention, its relatives, and the rotation before it."""

import importlib
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from draws.problem import (
    Draw,
    Drawer,
    Problem,
    Spec,
    Tensors,
    backward,
    by_name,
    distinct,
    integers,
    listed,
    normal,
)
from suites import layer

TRAINED = ("plain", "causal", "causal", "window", "padding", "bias", "kv_lens", "kv_index")
# PyTorch has none of these, so it solves the problem without them.
WITHOUT_PEER: dict[str, dict[str, Any]] = {
    "softcap": {"softcap": 30},
    "sinks": {},
    "mxfp8": {"precision": "mxfp8"},
}
SCORES_TO_AN_ELEMENT = 8  # PyTorch stores the scores only where it has no fused kernel.


def _head_size(d: Draw) -> int:
    return d.of(32, 64, 64, 64, 80, 96, 128, 128, 128, 192, 256, d.between(8, 256))


def _sdpa(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool
) -> Callable[[], Tensor]:
    """On [B,H,S,D], with the heads arranged so that PyTorch can use a fused kernel."""
    shape, group = (*q.shape[:-1], v.shape[-1]), q.shape[1] // k.shape[1]
    if q.shape[2] == 1 and (mask is None or mask.shape[1] == 1):
        q, causal = q.reshape(len(q), -1, group, q.shape[-1]), False
    options: dict[str, Any] = {"attn_mask": mask}
    if causal and q.shape[2] == k.shape[2]:
        options = {"is_causal": True}
    elif causal:
        # Only now: it imports the compiler, which may start CUDA, and cliffs.py has yet to fork.
        bias = importlib.import_module("torch.nn.attention.bias")
        options = {"attn_mask": bias.causal_lower_right(q.shape[2], k.shape[2])}
    if options.get("attn_mask") is None:
        options["enable_gqa"] = q.dtype != torch.float32
    if not options.get("enable_gqa"):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return lambda: functional.scaled_dot_product_attention(q, k, v, **options).reshape(shape)


def _dense_peer(attrs: dict[str, Any], t: Tensors) -> Callable[[], Tensor]:
    """PyTorch gets its keys gathered and its mask made beforehand."""

    def swap(x: Tensor) -> Tensor:
        return x if "layout" in attrs else x.transpose(1, 2)

    k, v = t["k"], t["v"] if "v" in t else t["k"][..., : attrs["value_dim"]]
    if "block_table" in t:
        k, v = (x[t["block_table"]].flatten(1, 2) for x in (k, v))
    if "kv_index" in t:
        k, v = k[t["kv_index"]], v[t["kv_index"]]
    q, k, v, mask = swap(t["q"]), swap(k), swap(v), t.get("mask")
    keys = torch.arange(k.shape[2], device=k.device)
    if "kv_lens" in t:
        mask = keys < t["kv_lens"].view(-1, 1, 1, 1)
    if "window_left" in attrs:
        back = keys[-q.shape[2] :].view(1, 1, -1, 1) - keys
        mask = (back >= 0) & (back <= attrs["window_left"])
    attend = _sdpa(q, k, v, mask, mask is None and "causal" in attrs)
    return lambda: swap(attend())


def _dense(d: Draw, option: str, queries: int, keys: int) -> Problem:
    dtype, batch, dim = d.floating(), d.size(64), _head_size(d)
    kv_heads, group = d.size(16), d.of(1, 1, 4, 8)
    attrs: dict[str, Any] = dict(WITHOUT_PEER.get(option, {}))
    if option == "latent":
        kv_heads, group, dim, attrs["value_dim"] = 1, d.of(16, 128), 576, 512
    heads, page = kv_heads * group, d.of(16, 64, 256)
    lengths = [d.between((keys + 1) // 2, keys) for _ in range(batch)]
    kv_shape, more = (batch, keys, kv_heads, dim), {}
    if option in ("causal", "window"):
        attrs["causal"] = True
    if option == "window":
        attrs["window_left"] = d.size(4096, 16)
    if option == "padding":
        shown = listed(lengths).fill
        more["mask"] = Spec(
            torch.bool,
            (batch, 1, 1, keys),
            lambda _: torch.arange(keys) < shown(()).view(-1, 1, 1, 1),
        )
    if option == "bias":
        more["mask"] = normal(dtype, d.of(1, batch), heads, queries, keys)
    if option == "sinks":
        more["sinks"] = normal(dtype, heads)
    if option == "kv_index":
        kv_shape = (d.size(batch), *kv_shape[1:])
        more["kv_index"] = integers(torch.int32, 0, kv_shape[0], batch)
    if option in ("kv_lens", "paged", "latent"):
        more["kv_lens"] = listed(lengths)
    q_shape = (batch, queries, heads, dim)
    if option in ("paged", "latent"):
        columns = math.ceil(keys / page)
        kv_shape = (batch * columns, page, kv_heads, dim)
        more["block_table"] = distinct(batch * columns, batch, columns)
    elif d.chance():
        attrs["layout"] = "bhsd"
        q_shape, kv_shape = ((b, h, s, width) for b, s, h, width in (q_shape, kv_shape))
    cache = dict.fromkeys("k" if option == "latent" else "kv", normal(dtype, *kv_shape))
    scores, repeated = batch * heads * queries * keys, batch * heads * keys * dim
    return Problem(
        "attention",
        {"q": normal(dtype, *q_shape), **cache, **more},
        partial(_dense_peer, attrs),
        attrs,
        flops=4 * scores * dim,
        largest=max(scores / SCORES_TO_AN_ELEMENT, queries * keys, repeated * (queries > 1)),
        compared="" if option in WITHOUT_PEER else "out",
    )


def _packed(d: Draw, op: str, attend: Callable[..., Callable[[], Tensor]], **attrs: Any) -> Problem:
    """Sequences of several lengths. The peer calls `attend` for each, on [1,H,S,D]."""

    def peer(t: Tensors) -> Callable[[], Tensor]:
        parts = (t[name].transpose(0, 1)[None].split(lengths, 2) for name in "qkv")
        calls = [attend(*sequence) for sequence in zip(*parts, strict=True)]
        return lambda: torch.cat([call()[0].transpose(0, 1) for call in calls])

    longest, heads, dim = d.size(8192, 4), d.size(32), _head_size(d)
    lengths = [d.between(2, longest) for _ in range(d.size(16))]
    inputs = dict.fromkeys("qkv", normal(d.floating(), sum(lengths), heads, dim))
    for side in "q" if op == "hstu_attn" else "qk":
        inputs[f"cu_seqlens_{side}"] = listed([0, *accumulate(lengths)])
        attrs[f"max_seqlen_{side}"] = max(lengths)
    scores = heads * sum(length**2 for length in lengths)
    return Problem(op, inputs, peer, attrs, flops=4 * scores * dim, largest=scores)


def _forward(d: Draw, options: tuple[str, ...], may_decode: bool) -> Problem:
    if d.chance(0.1):
        return _packed(d, "attention", partial(_sdpa, mask=None, causal=True), causal=True)
    option, keys = d.of(*options), d.size(1 << 14, 4)
    queries = d.of(keys, keys, d.size(keys))
    if may_decode and (option == "latent" or d.chance(0.7 if option == "paged" else 0.2)):
        queries, keys = 1, d.size(1 << 16, 16)
    return _dense(d, option, queries, keys)


def _attention(d: Draw, _: str) -> Problem:
    return _forward(d, (*TRAINED, *WITHOUT_PEER, "paged", "paged", "latent"), may_decode=True)


def _attention_backward(d: Draw, _: str) -> Problem:
    forward = _forward(d, (*TRAINED, "softcap"), may_decode=False)
    q = forward.inputs["q"]
    tokens, heads = q.shape[-3:-1][:: -1 if "layout" in forward.attrs else 1]
    problem = backward(forward, q, "qkv", "dq")
    problem.inputs |= {"out": q, "lse": normal(torch.float32, *q.shape[:-3], heads, tokens)}
    return replace(problem, forward=replace(forward, outputs=["out", "lse"]))


def _relative(d: Draw, op: str) -> Problem:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = q @ k.mT / 8
        if op.startswith("gdpa"):
            return functional.gelu(scores, approximate="tanh") @ v
        weights = functional.silu(scores)
        return (weights.tril() if op.startswith("hstu_attn") else weights) @ v

    scale = {"scale" if op.startswith("gdpa") else "alpha": 1 / 8}
    forward = _packed(d, op.removesuffix("_backward"), partial(partial, attend), **scale)
    return forward if forward.op == op else backward(forward, forward.inputs["q"], "qkv", "dq")


def _kda(d: Draw, op: str) -> Problem:
    dtype, shape = d.floating(), (d.size(32), d.size(1 << 14), d.size(32), d.of(64, 128, 128, 256))
    unit = Spec(dtype, shape, lambda shape: functional.normalize(torch.randn(shape), dim=-1))
    decay = Spec(torch.float32, shape, lambda shape: -torch.rand(shape))
    inputs = dict.fromkeys("qkv", unit) | {"g": decay, "beta": Spec(dtype, shape[:3], torch.rand)}
    state = shape[0] * shape[2] * shape[3] ** 2
    flops = 8 * state * shape[1]
    if op == "kda":
        return Problem(op, inputs, None, flops=flops, largest=state)
    return Problem(op, inputs | {"d_out": unit}, None, flops=3 * flops, largest=state, compared="")


def _rope(d: Draw, op: str) -> Problem:
    dtype, batch, length = d.floating(), d.size(64), d.of(1, d.size(4096))
    kv_heads, dim, page = d.size(8), d.of(64, 80, 128, 128, 256), d.of(16, 64)
    q_heads, columns = kv_heads * d.of(1, 4, 8), math.ceil(length / page)
    cache = normal(dtype, batch * columns, page, kv_heads, dim)
    inputs = {
        "qkv": normal(dtype, batch, length, (q_heads + 2 * kv_heads) * dim),
        "positions": Spec(
            torch.int64, (batch, length), lambda s: torch.arange(length).repeat(s[0], 1)
        ),
        "cos_sin": normal(torch.float32, length, dim),
        **dict.fromkeys(("k_cache", "v_cache"), cache),
        "block_table": distinct(batch * columns, batch, columns),
    }
    attrs = {"q_heads": q_heads, "kv_heads": kv_heads}
    return Problem(op, inputs, by_name(layer.rope), attrs, compared="q")


DRAWERS: dict[str, Drawer] = {
    **dict.fromkeys(("hstu_attn", "hstu_cross_attn", "gdpa"), _relative),
    **dict.fromkeys(("hstu_attn_backward", "hstu_cross_attn_backward", "gdpa_backward"), _relative),
    "attention": _attention,
    "attention_backward": _attention_backward,
    **dict.fromkeys(("kda", "kda_backward"), _kda),
    "rope": _rope,
}
