"""Operators that only move data. PyTorch's side copies too, where it would make a view."""

import math
from itertools import permutations

import torch
from torch.nn import functional

from draws.problem import Draw, Drawer, Problem, distinct, in_order, integers, normal


def _dense(view: torch.Tensor) -> torch.Tensor:
    return view.clone(memory_format=torch.contiguous_format)


def _copy(d: Draw, op: str) -> Problem:
    attrs = {"shape": "-1"} if op == "reshape" else {}
    return Problem(op, {"x": normal(d.floating(), *d.shape())}, in_order(_dense), attrs)


def _transpose(d: Draw, op: str) -> Problem:
    shape = d.of(d.shape(), (d.size(32), d.size(4096), d.size(64), d.width(256)))
    order = d.of(*list(permutations(range(len(shape))))[1:])
    peer = in_order(lambda x: _dense(x.permute(order)))
    return Problem(
        op, {"x": normal(d.floating(), *shape)}, peer, {"perm": ",".join(map(str, order))}
    )


def _slice(d: Draw, op: str) -> Problem:
    shape = d.shape()
    axis, step = d.between(0, len(shape) - 1), d.of(1, 1, 1, 2)
    start = d.of(0, d.between(0, shape[axis] // 2))
    end = d.between(start + 1, shape[axis])
    index = (*[slice(None)] * axis, slice(start, end, step))
    attrs = {"axis": axis, "start": start, "end": end, "step": step}
    x = normal(d.floating(), *shape)
    return Problem(op, {"x": x}, in_order(lambda x: _dense(x[index])), attrs)


def _concat(d: Draw, op: str) -> Problem:
    x, count = normal(d.floating(), *d.shape()), d.of(2, 2, 3, 8)
    axis = d.between(0, len(x.shape) - 1)
    inputs = {f"x{number}": x for number in range(count)}
    peer = in_order(lambda *parts: torch.cat(parts, axis))
    return Problem(op, inputs, peer, {"axis": axis}, largest=count * math.prod(x.shape))


def _embedding(d: Draw, op: str) -> Problem:
    rows, width, count = d.size(1 << 18), d.width(8192), d.size(1 << 17)
    inputs = {
        "ids": integers(d.integer(), 0, rows, count),
        "weight": normal(d.floating(), rows, width),
    }
    if op == "embedding":
        return Problem(op, inputs, in_order(functional.embedding), largest=count * width)

    def gradient(ids: torch.Tensor, d_out: torch.Tensor) -> torch.Tensor:
        return torch.ops.aten.embedding_dense_backward(d_out, ids, rows, -1, False)

    inputs["d_out"] = normal(inputs.pop("weight").dtype, count, width)
    attrs = {"num_embeddings": rows}
    return Problem(op, inputs, in_order(gradient), attrs, largest=rows * width, compared="d_weight")


def _gather(d: Draw, op: str) -> Problem:
    x = normal(d.floating(), *d.shape())
    shape, axis = list(x.shape), d.of(0, -1, -1)
    shape[axis] = d.size(shape[axis])
    inputs = {"x": x, "index": integers(torch.int64, 0, x.shape[axis], *shape)}
    return Problem(op, inputs, in_order(lambda x, index: x.gather(axis, index)), {"axis": axis})


def _kv_append(d: Draw, op: str) -> Problem:
    dtype, tokens, page = d.floating(), d.size(1 << 15), d.of(1, 16, 64, 256)
    head, pages = (d.size(32), d.of(64, 128, 128, 256)), (tokens + d.size(1 << 16)) // page + 1

    def append(*tensors: torch.Tensor) -> None:
        k, v, k_cache, v_cache, slots = tensors
        k_cache.flatten(0, 1)[slots], v_cache.flatten(0, 1)[slots] = k, v

    inputs = dict.fromkeys("kv", normal(dtype, tokens, *head))
    inputs |= dict.fromkeys(("k_cache", "v_cache"), normal(dtype, pages, page, *head))
    inputs["slots"] = distinct(pages * page, tokens)
    return Problem(op, inputs, in_order(append), compared="")


DRAWERS: dict[str, Drawer] = {
    "copy": _copy,
    "reshape": _copy,
    "transpose": _transpose,
    "slice": _slice,
    "concat": _concat,
    **dict.fromkeys(("embedding", "embedding_backward"), _embedding),
    "gather": _gather,
    "kv_append": _kv_append,
}
