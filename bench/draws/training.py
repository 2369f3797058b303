"""Losses, dropout and optimisers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch.nn import functional

from draws.elementwise import ACTIVATIONS
from draws.problem import (
    Draw,
    Drawer,
    Problem,
    Tensors,
    backward,
    in_order,
    integers,
    normal,
    positive,
)


def _loss(d: Draw, op: str) -> Problem:
    x = normal(d.floating(), *d.shape()[-2:])
    inputs = {"x": x, "target": x}
    if op == "cross_entropy":
        inputs = {"logits": x, "target": integers(torch.int64, 0, x.shape[1], x.shape[0])}
    attrs = {"reduction": d.of("mean", "mean", "none")}
    return Problem(op, inputs, in_order(partial(getattr(functional, op), **attrs)), attrs)


def _activation_backward(d: Draw, op: str) -> Problem:
    functions = ACTIVATIONS | {"sigmoid": torch.sigmoid, "tanh": torch.tanh}
    name, x = d.of(*functions), normal(d.floating(), *d.shape())
    forward = Problem(op, {"x": x}, in_order(functions[name]), {"activation": name})
    return replace(backward(forward, x, "x", "out"), op=op)


def _dropout(d: Draw, op: str) -> Problem:
    x, p = normal(d.floating(), *d.shape()), d.of(0.1, 0.5)
    peer = in_order(partial(functional.dropout, p=p))
    return Problem(op, {"x": x}, peer, {"p": p, "seed": 1}, compared="")


def _optimiser(d: Draw, op: str) -> Problem:
    def peer(tensors: Tensors) -> Callable[[], object]:
        param = tensors["param"]
        param.grad = tensors["grad"]
        kind = torch.optim.SGD if op == "sgd_step" else torch.optim.Adam
        step: Callable[[], object] = kind([param], **options, fused=True).step
        return step

    x = positive(d.floating(), *d.shape())
    options = {"lr": 1e-3} | d.some({"weight_decay": 0.01})
    if op == "adam_step":
        state, attrs = ["exp_avg", "exp_avg_sq"], options | {"step": 1}
    else:
        options |= d.some({"momentum": 0.9})
        state, attrs = ["momentum_buffer"] if "momentum" in options else [], options
    return Problem(op, dict.fromkeys(["param", "grad", *state], x), peer, attrs, compared="")


DRAWERS: dict[str, Drawer] = {
    **dict.fromkeys(("mse_loss", "cross_entropy"), _loss),
    **dict.fromkeys(("sgd_step", "adam_step"), _optimiser),
    "activation_backward": _activation_backward,
    "dropout": _dropout,
}
