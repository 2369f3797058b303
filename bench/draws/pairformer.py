"""The Pairformer's sublayers and their backward passes, beside PyTorch under autocast."""

from collections.abc import Callable
from functools import partial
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
    flags,
    in_order,
    matrix,
    normal,
    positive,
)
from suites import pairformer, trimul

LONGEST = 1024


def _pair(d: Draw) -> Spec:
    n, channels = d.size(LONGEST, 4), d.of(32, 64, 128, 128, 128, 256, 384, d.width(384))
    return normal(d.floating(), n, n, channels)


def _weights(dtype: torch.dtype, **shapes: tuple[int, ...]) -> dict[str, Spec]:
    """A layer with one size is a norm."""
    weights = {}
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = (matrix if shape[1:] else positive)(dtype, *shape)
        weights |= {} if shape[1:] else {f"{name}.bias": normal(dtype, *shape)}
    return weights


def _heads(dtype: torch.dtype, channels: int, inner: int) -> dict[str, Spec]:
    into = dict.fromkeys(("q_proj", "k_proj", "v_proj", "gate"), (inner, channels))
    return _weights(dtype, norm=(channels,), **into, to_out=(channels, inner))


def _feed_forward(dtype: torch.dtype, channels: int, inner: int) -> dict[str, Spec]:
    widen = dict.fromkeys(("gate_proj", "up_proj"), (inner, channels))
    return _weights(dtype, norm=(channels,), **widen, down_proj=(channels, inner))


def _sublayer(
    d: Draw,
    op: str,
    inputs: dict[str, Spec],
    layer: Callable[[Tensors], Tensor],
    size: tuple[float, float],
    **attrs: Any,
) -> Problem:
    """`size` is its FLOPs and its largest intermediate."""

    def peer(tensors: Tensors) -> Callable[[], Tensor]:
        device = next(iter(tensors.values())).device.type
        run: Callable[[], Tensor] = partial(layer, tensors)
        return torch.autocast(device, torch.bfloat16)(run) if autocasts else run

    is_f32 = next(iter(inputs.values())).dtype == torch.float32
    attrs |= d.some({"precision": "exact"}) if is_f32 else {}
    autocasts = is_f32 and "precision" not in attrs
    return Problem(op, inputs, peer, attrs, *size)


def _trimul(d: Draw, op: str) -> Problem:
    pair, incoming, after = _pair(d), d.chance(), d.chance(0.8)
    x = normal(pair.dtype, d.of(1, 1, 2), *pair.shape)
    (batch, n, _, c), h = x.shape, d.of(x.shape[-1], x.shape[-1], 128)
    sides = dict.fromkeys(trimul.SIDES, (h, c)) | {"out_gate": (c if after else h, c)}
    inputs = {"x": x, **d.some({"mask": flags(batch, n, n)})}
    inputs |= _weights(x.dtype, norm=(c,), **sides, to_out_norm=(h,), to_out=(c, h))
    return _sublayer(
        d,
        op,
        inputs,
        partial(trimul.eager, incoming=incoming, gate_after=after),
        (2 * batch * n * n * h * (n + 6 * c), 2 * batch * n * n * max(c, h)),
        direction="incoming" if incoming else "outgoing",
        gate="after_projection" if after else "before_projection",
    )


def _transition(d: Draw, op: str) -> Problem:
    x = _pair(d)
    (n, _, c), inner = x.shape, x.shape[-1] * d.of(2, 4)
    inputs = {"x": x} | _feed_forward(x.dtype, c, inner)
    size = 6 * n * n * c * inner, n * n * inner
    return _sublayer(d, op, inputs, pairformer.transition, size, residual=True)


def _pair_bias(d: Draw, op: str) -> Problem:
    z, heads = _pair(d), d.of(4, 8, 16)
    inputs = {"z": z} | _weights(z.dtype, norm=z.shape[-1:], proj=(heads, z.shape[-1]))
    return _sublayer(d, op, inputs, pairformer.pair_bias, (0, 0))


def _triangle_attention(d: Draw, op: str) -> Problem:
    x, heads, dim, node = (
        _pair(d),
        d.of(2, 4, 4, 8),
        d.of(16, 32, 32, 64),
        d.of("starting", "ending"),
    )
    n, _, c = x.shape
    inputs = {"x": x, "mask": flags(n, n), **_heads(x.dtype, c, heads * dim)}
    inputs |= _weights(x.dtype, bias_proj=(heads, c))
    size = n * n * heads * dim * (4 * n + 10 * c), n * n * heads * max(dim, n / 4)
    return _sublayer(d, op, inputs, getattr(pairformer, node), size, residual=True, node=node)


def _attention_pair_bias(d: Draw, op: str) -> Problem:
    z, heads, dim = _pair(d), d.of(4, 8, 16, 16), d.of(24, 24, 32, 48)
    (n, _, pair_channels), c = z.shape, heads * dim
    inputs = {"x": normal(z.dtype, n, c), "z": z, "mask": flags(n), **_heads(z.dtype, c, c)}
    inputs |= _weights(z.dtype, pair_norm=(pair_channels,), bias_proj=(heads, pair_channels))
    return _sublayer(d, op, inputs, pairformer.single, (n * c * (4 * n + 10 * c), 0), residual=True)


def _gated_attention(d: Draw, op: str) -> Problem:
    dtype, n = d.floating(), d.size(LONGEST, 4)
    heads, dim = d.of(4, 8, 16, 16), d.of(24, 24, 32, 48)
    c = heads * dim
    inputs = {"x": normal(dtype, n, c), "bias": normal(dtype, heads, n, n), "mask": flags(n)}
    inputs |= _heads(dtype, c, c)
    return _sublayer(d, op, inputs, pairformer.gated, (n * c * (4 * n + 10 * c), 0), residual=True)


def _block(d: Draw, op: str) -> Problem:
    x, heads, dim = _pair(d), d.of(2, 4, 4, 8), d.of(16, 32, 32, 64)
    (n, _, c), inner = x.shape, x.shape[-1] * d.of(2, 4)
    node = _heads(x.dtype, c, heads * dim) | _weights(x.dtype, bias_proj=(heads, c))
    parts = {"starting": node, "ending": node, "transition": _feed_forward(x.dtype, c, inner)}
    inputs = {"x": x, "mask": flags(n, n)}
    inputs |= {f"{part}.{name}": spec for part in parts for name, spec in parts[part].items()}
    flops = 2 * n * n * (heads * dim * (4 * n + 10 * c) + 3 * c * inner)
    largest = n * n * max(heads * dim, heads * n / 4, inner)
    return _sublayer(d, op, inputs, pairformer.block, (flops, largest))


def _core(d: Draw, op: str) -> Problem:
    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor | None = None) -> Tensor:
        bias = bias if mask is None else pairformer.hide(bias, mask)
        return functional.scaled_dot_product_attention(q[0], k[0], v[0], bias[0])

    dtype, n, heads, dim = d.floating(), d.size(LONGEST, 4), d.of(2, 4, 4, 8), d.of(16, 32, 32, 64)
    inputs = dict.fromkeys("qkv", normal(dtype, 1, n, heads, n, dim))
    inputs |= {"bias": normal(dtype, 1, 1, heads, n, n), **d.some({"mask": flags(1, n, 1, 1, n)})}
    scores = heads * n**3
    return Problem(op, inputs, in_order(attend), flops=4 * scores * dim, largest=scores / 4)


FORWARD: dict[str, Drawer] = {
    "trimul": _trimul,
    "transition": _transition,
    "triangle_attention": _triangle_attention,
    "triangle_attention_core": _core,
    "attention_pair_bias": _attention_pair_bias,
}


def _backward(d: Draw, op: str) -> Problem:
    name = op.removesuffix("_backward")
    forward = FORWARD[name](d, name)
    wanted = [name for name in forward.inputs if name != "mask"]
    return backward(forward, forward.inputs[wanted[0]], wanted, f"d{wanted[0]}")


DRAWERS = FORWARD | {f"{op}_backward": _backward for op in FORWARD}
DRAWERS |= {
    "pair_bias": _pair_bias,
    "gated_attention": _gated_attention,
    "triangle_attention_block": _block,
}
