"""Matrix products, and mixtures of experts."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from draws.elementwise import ACTIVATIONS
from draws.problem import Draw, Drawer, Problem, Spec, Tensors, by_name, listed, normal, positive
from draws.weights import STEPS, dequantized, stored
from suites import layer, moe

MOST_ROWS, WIDEST = 1 << 14, 1 << 14


def _format(d: Draw, *more: str) -> str:
    return d.of("fp8", "mxfp4", *more) if d.chance(0.25) else ""


def _has_grouped_mm(x: Tensor, *widths: int) -> bool:
    """Elsewhere the peer is a loop over the experts."""
    return x.is_cuda and x.dtype == torch.bfloat16 and all(width % 8 == 0 for width in widths)


def _quantized_gemm(d: Draw, op: str, kind: str = "mxfp8") -> Problem:
    dtype = torch.bfloat16 if d.chance(0.8) else d.floating()
    m, n, k = d.size(MOST_ROWS), d.width(WIDEST), d.width(WIDEST, STEPS[kind])
    both = kind == "mxfp8" and dtype == torch.bfloat16 and d.chance()
    inputs = stored("a", kind if both else "", dtype, m, k) | stored("b", kind, dtype, n, k)
    return Problem(
        op,
        inputs,
        lambda tensors: partial(functional.linear, *dequantized(tensors, dtype).values()),
        {"trans_b": True} if op == "gemm" else {},
        flops=2 * m * n * k,
        largest=max(m, k) * n,
    )


def _gemm(d: Draw, op: str) -> Problem:
    def product(a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
        torch.backends.cuda.matmul.allow_tf32 = "precision" in attrs
        a, b = a.mT if "trans_a" in attrs else a, b.mT if "trans_b" in attrs else b
        out = a @ b if c is None else a @ b + c if batch else torch.addmm(c, a, b)
        torch.backends.cuda.matmul.allow_tf32 = False
        return ACTIVATIONS[activation](out) if "activation" in attrs else out

    if kind := _format(d):
        return _quantized_gemm(d, op, kind)
    dtype, batch, activation = d.floating(), d.of((), (), (d.size(256, 2),)), d.of(*ACTIVATIONS)
    m, n, k = d.size(MOST_ROWS), d.width(WIDEST), d.width(WIDEST)
    attrs = d.some({"trans_b": True}) | d.some({"trans_a": True, "activation": activation}, 0.2)
    attrs |= d.some({"precision": "tf32"}, 0.3) if dtype == torch.float32 else {}
    inputs = {
        "a": normal(dtype, *batch, *((k, m) if "trans_a" in attrs else (m, k))),
        "b": normal(dtype, *d.of(batch, batch, ()), *((n, k) if "trans_b" in attrs else (k, n))),
        **d.some({"c": normal(dtype, *d.of((n,), (n,), (m, n)))}, 0.4),
    }
    outputs = math.prod(batch) * m * n
    return Problem(op, inputs, by_name(product), attrs, flops=2 * outputs * k, largest=outputs)


def _fused_linear(d: Draw, op: str) -> Problem:
    dtype, gated = d.floating(), d.chance(0.3)
    m, n, k = d.size(MOST_ROWS), d.width(WIDEST), d.width(WIDEST)
    inputs = {"x": normal(dtype, m, k), **stored("weight", "", dtype, n * (1 + gated), k)}
    inputs |= d.some({"norm_weight": positive(dtype, k), "residual": normal(dtype, m, n)})
    peer, attrs = by_name(layer.linear, gated=gated), {"gate": "silu"} if gated else {}
    return Problem(op, inputs, peer, attrs, flops=2 * m * n * k, largest=2 * m * n)


def _grouped_gemm(d: Draw, op: str) -> Problem:
    def peer(tensors: Tensors) -> Callable[[], Tensor]:
        x, w, split_sizes = dequantized(tensors, dtype).values()
        if _has_grouped_mm(x, n, k):
            return partial(torch._grouped_mm, x, w.mT, split_sizes.cumsum(0, dtype=torch.int32))
        return lambda: torch.cat([part @ w[g].T for g, part in enumerate(x.split(sizes))])

    kind = "mxfp8" if op == "grouped_gemm_mxfp8" else _format(d)
    dtype = torch.bfloat16 if kind and d.chance(0.8) else d.floating()
    rows, n, k = d.size(1 << 16), d.width(8192), d.width(8192, STEPS[kind])
    sizes = d.parts(rows, d.size(256, 2))
    inputs = {"x": normal(dtype, rows, k), **stored("w", kind, dtype, len(sizes), n, k)}
    inputs["split_sizes"] = listed(sizes)
    return Problem(op, inputs, peer, flops=2 * rows * n * k, largest=max(rows, len(sizes) * k) * n)


def _wgrad(d: Draw, op: str) -> Problem:
    def products(x: Tensor, d_out: Tensor, **_: Tensor) -> Tensor:
        out = x.new_empty(len(sizes), n, k)
        for rows, gradient, target in zip(x.split(sizes), d_out.split(sizes), out, strict=True):
            torch.mm(gradient.T, rows, out=target)
        return out

    dtype, rows, n, k = d.floating(), d.size(1 << 16), d.width(8192), d.width(8192)
    sizes = d.parts(rows, d.size(128, 2))
    inputs = {"x": normal(dtype, rows, k), "d_out": normal(dtype, rows, n)}
    inputs["split_sizes"] = listed(sizes)
    return Problem(
        op, inputs, by_name(products), flops=2 * rows * n * k, largest=len(sizes) * n * k
    )


def _moe(d: Draw, op: str) -> Problem:
    def peer(tensors: Tensors) -> Callable[[], Tensor]:
        tensors = dequantized(tensors, dtype)
        if _has_grouped_mm(tensors["x"], hidden, inner):
            return partial(moe.grouped_layer, tensors)
        return moe.looped_layer(tensors, dtype)

    kind = _format(d, "mxfp8")
    dtype = torch.bfloat16 if kind else d.floating()
    tokens, experts = d.size(MOST_ROWS), d.size(256, 2)
    hidden, inner = d.width(8192, STEPS[kind]), d.width(4096, STEPS[kind])
    k = min(d.of(1, 2, 4, 8), experts)
    inputs = {
        "x": normal(dtype, tokens, hidden),
        **stored("w_gate_up", kind, dtype, experts, 2 * inner, hidden),
        **stored("w_down", kind, dtype, experts, hidden, inner),
        "ids": Spec(torch.int32, (tokens, k), lambda _: torch.rand(tokens, experts).topk(k)[1]),
        "weights": positive(dtype, tokens, k),
    }
    largest = max(tokens * k * max(hidden, 2 * inner), 2 * experts * inner * hidden)
    return Problem(op, inputs, peer, flops=6 * tokens * k * hidden * inner, largest=largest)


def _conversion(d: Draw, op: str) -> Problem:
    dtype, shape = d.floating(), (d.size(1 << 16), d.width(WIDEST, 32))
    if op == "quantize_mxfp8":
        attrs = d.some({"rounding": "ceil", "sf_layout": "cublas_blocked"})
        return Problem(op, {"x": normal(dtype, *shape)}, None, attrs)
    x, scale = stored("x", "mxfp8", dtype, *shape).values()
    return Problem(op, {"x": x, "scale": scale}, None, d.some({"out_dtype": "f32"}, 0.3))


DRAWERS: dict[str, Drawer] = {
    **dict.fromkeys(("grouped_gemm", "grouped_gemm_mxfp8"), _grouped_gemm),
    **dict.fromkeys(("quantize_mxfp8", "dequantize_mxfp8"), _conversion),
    "gemm": _gemm,
    "mm_mxfp8": _quantized_gemm,
    "fused_linear": _fused_linear,
    "grouped_gemm_wgrad": _wgrad,
    "moe": _moe,
}
