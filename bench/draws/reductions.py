"""Reductions, norms, and the choice of tokens and of experts."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from draws.problem import (
    Draw,
    Drawer,
    Problem,
    backward,
    by_name,
    in_order,
    listed,
    normal,
    positive,
)
from suites.sampling import draw_token

ALONG_AN_AXIS = {"max": torch.amax} | {
    op: getattr(torch, op) for op in ("sum", "mean", "softmax", "argmax")
}
EPS = 1e-5


def _along_an_axis(d: Draw, op: str) -> Problem:
    x = normal(d.floating(), *d.shape())
    axis = d.of(-1, d.between(0, len(x.shape) - 1))
    if op in ("sum", "mean", "max") and d.chance(0.2):
        return Problem(op, {"x": x}, in_order(ALONG_AN_AXIS[op]))
    return Problem(op, {"x": x}, in_order(partial(ALONG_AN_AXIS[op], dim=axis)), {"axis": axis})


def _norm(d: Draw, op: str, may_add: bool = True) -> Problem:
    def norm(x: Tensor, residual: Tensor | None = None, **affine: Tensor) -> Tensor:
        x = x if residual is None else x + residual
        return getattr(functional, op)(x, x.shape[-1:], **affine, eps=EPS)

    x = normal(d.floating(), *d.shape())
    inputs = {"x": x, "weight": normal(x.dtype, x.shape[-1])}
    if may_add:
        inputs |= d.some({"residual": x}, 0.3)
        inputs |= d.some({"bias": inputs["weight"]}) if op == "layer_norm" else {}
    return Problem(op, inputs, by_name(norm), {"eps": EPS})


def _norm_backward(d: Draw, op: str) -> Problem:
    forward = _norm(d, op.removesuffix("_backward"), may_add=False)
    problem = backward(forward, forward.inputs["x"], ("x", "weight"), "dx")
    return replace(problem, outputs=["dx", "d_weight"])


def _batch_norm(d: Draw, op: str) -> Problem:
    def norm(x: Tensor, **given: Tensor) -> Tensor:
        unset = dict.fromkeys(("running_mean", "running_var"))
        return functional.batch_norm(x, **unset | given, training="running_var" not in given)

    channels, side = d.width(2048), d.size(224)
    x = normal(d.floating(), d.size(512, 4), channels, *d.of((), (side, side), (side, side)))
    names = ("weight", "bias", *d.of((), ("running_mean", "running_var")))
    return Problem(
        op, {"x": x} | dict.fromkeys(names, positive(torch.float32, channels)), by_name(norm)
    )


def _topk(d: Draw, op: str) -> Problem:
    x = normal(d.floating(), d.size(1 << 14), d.width(1 << 18))
    k = min(d.of(1, 8, 50, d.size(4096)), x.shape[-1])
    return Problem(op, {"x": x}, in_order(lambda x: x.topk(k).values), {"k": k}, compared="values")


def _router(d: Draw, op: str) -> Problem:
    def route(logits: Tensor) -> Tensor:
        if op == "topk_softmax":
            return logits.topk(k).values.softmax(-1)
        scores = logits.sigmoid().topk(k).values
        return scores / scores.sum(-1, keepdim=True)

    logits, k = normal(d.floating(), d.size(1 << 16), d.width(512)), d.of(1, 2, 4, 8)
    return Problem(op, {"logits": logits}, in_order(route), {"k": k}, compared="weights")


def _sample(d: Draw, op: str) -> Problem:
    attrs = {"temperature": 0.8} | d.some({"top_k": d.of(5, 50), "top_p": 0.9})
    logits = normal(d.floating(), d.size(512), 64 + d.width(1 << 18))
    peer = in_order(partial(draw_token, **attrs))
    return Problem(op, {"logits": logits, "seed": listed([1])}, peer, attrs, compared="")


DRAWERS: dict[str, Drawer] = {
    **dict.fromkeys(ALONG_AN_AXIS, _along_an_axis),
    **dict.fromkeys(("layer_norm", "rms_norm"), _norm),
    **dict.fromkeys(("layer_norm_backward", "rms_norm_backward"), _norm_backward),
    **dict.fromkeys(("topk_softmax", "topk_sigmoid"), _router),
    "batch_norm": _batch_norm,
    "topk": _topk,
    "sample": _sample,
}
