"""Arithmetic, comparisons, and functions of each element."""

from functools import partial

import torch
from torch.nn import functional

from draws.problem import (
    DTYPE_NAMES,
    Draw,
    Drawer,
    Problem,
    Spec,
    flags,
    in_order,
    integers,
    normal,
    positive,
)

BINARY = {"floor_div": torch.floor_divide, "equal": torch.eq} | {
    op: getattr(torch, op)
    for op in ("add", "sub", "mul", "div", "pow", "minimum", "maximum", "remainder", "less")
}
ACTIVATIONS = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}
FUNCTIONS = {op: getattr(torch, op) for op in ("exp", "log", "sqrt", "sigmoid", "tanh")}


def _broadcast(d: Draw, shape: tuple[int, ...]) -> tuple[int, ...]:
    return d.of(shape, shape, shape[-1:], (*shape[:-1], 1), ())


def _operand(dtype: torch.dtype, shape: tuple[int, ...]) -> Spec:
    """Its values are in every function's domain."""
    return positive(dtype, *shape) if dtype.is_floating_point else integers(dtype, 1, 99, *shape)


def _binary(d: Draw, op: str) -> Problem:
    is_integer = op in ("floor_div", "remainder") or (op not in ("div", "pow") and d.chance(0.2))
    dtype, shape = d.integer() if is_integer else d.floating(), d.shape()
    inputs = {"a": _operand(dtype, shape), "b": _operand(dtype, _broadcast(d, shape))}
    return Problem(op, inputs, in_order(BINARY[op]))


def _unary(d: Draw, op: str) -> Problem:
    attrs = d.some({"approximate": "tanh"}) if op == "gelu" else {}
    x = (positive if op in ("log", "sqrt") else normal)(d.floating(), *d.shape())
    return Problem(op, {"x": x}, in_order(partial((FUNCTIONS | ACTIVATIONS)[op], **attrs)), attrs)


def _clamp(d: Draw, op: str) -> Problem:
    bounds = {"min": 1} | d.some({"max": 2})
    x = _operand(d.integer() if d.chance(0.2) else d.floating(), d.shape())
    return Problem(op, {"x": x}, in_order(partial(torch.clamp, **bounds)), bounds)


def _cast(d: Draw, op: str) -> Problem:
    source, target = (d.floating() if d.chance(0.7) else d.of(*DTYPE_NAMES) for _ in range(2))
    peer = in_order(lambda x: x.to(target, copy=True))
    return Problem(op, {"x": _operand(source, d.shape())}, peer, {"out_dtype": DTYPE_NAMES[target]})


def _where(d: Draw, op: str) -> Problem:
    dtype, shape = d.floating(), d.shape()
    inputs = {"condition": flags(*_broadcast(d, shape)), "a": normal(dtype, *shape)}
    return Problem(op, inputs | {"b": normal(dtype, *_broadcast(d, shape))}, in_order(torch.where))


def _isin(d: Draw, op: str) -> Problem:
    dtype, count, choices = d.integer(), d.size(1 << 24), d.size(256)
    inputs = {"x": integers(dtype, 0, 999, count), "values": integers(dtype, 0, 999, choices)}
    return Problem(op, inputs, in_order(torch.isin), largest=count * choices)


def _gated_product(d: Draw, op: str) -> Problem:
    name, dtype, (*rows, width) = d.of("silu", "gelu", "gelu_tanh"), d.floating(), d.shape()

    def gate(x: torch.Tensor, up: torch.Tensor | None = None) -> torch.Tensor:
        x, up = x.chunk(2, -1) if up is None else (x, up)
        return ACTIVATIONS[name](x) * up

    apart = dict.fromkeys(("x", "up"), normal(dtype, *rows, width))
    inputs = d.of(apart, {"x": normal(dtype, *rows, 2 * width)})
    return Problem(op, inputs, in_order(gate), {"activation": name})


DRAWERS: dict[str, Drawer] = {
    **dict.fromkeys(BINARY, _binary),
    **dict.fromkeys((*FUNCTIONS, "relu", "gelu", "silu"), _unary),
    "clamp": _clamp,
    "cast": _cast,
    "where": _where,
    "isin": _isin,
    "gated_product": _gated_product,
}
