"""What ends a decoder's step, and the same operators on large tensors, beside PyTorch."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from measure import Case, accuracy_rule
from suites.small import ROWS, WIDTH, Peer, normal

VOCABULARY = 128256


def _exact(op: str, inputs: dict[str, torch.Tensor], peer: Peer, **attrs: float) -> Case:
    """`peer` takes the inputs in order, and ours must equal its result."""
    largest = max(inputs.values(), key=lambda tensor: tensor.nbytes)
    sizes, dtype = "×".join(map(str, largest.shape)), str(largest.dtype).removeprefix("torch.")
    options = "".join(f" {name}={value}" for name, value in attrs.items())
    run = partial(peer, *inputs.values())
    return Case(
        name=f"{op}{options} {sizes} {dtype}",
        op=op,
        inputs=inputs,
        attrs=dict(attrs),
        peers={"PyTorch": run},
        check=lambda out: 0 if torch.equal(out, run()) else torch.inf,
        unit="GB/s",
    )


def _top_cases(x: torch.Tensor, k: int) -> Iterator[Case]:
    values = _exact("topk", {"x": x}, lambda x: x.topk(k).values, k=k)
    values.output = "values"
    yield values
    weights = _exact("topk_softmax", {"logits": x}, lambda x: x.topk(k).values.softmax(-1), k=k)
    top = x.topk(k).values
    weights.output = "weights"
    weights.check = accuracy_rule(top.double().softmax(-1), top.softmax(-1))
    yield weights


def _filtered(
    logits: torch.Tensor, temperature: float, top_k: int = 0, top_p: float = 1
) -> torch.Tensor:
    """The logits, with -inf for the tokens that the filters drop."""
    x = logits.float() / temperature
    if top_k:
        x = x.masked_fill(x < x.topk(top_k).values[:, -1:], -torch.inf)
    if top_p < 1:
        ordered, tokens = x.sort(descending=True, stable=True)
        shares = ordered.softmax(-1)
        dropped = shares.cumsum(-1) - shares >= top_p
        x = x.scatter(-1, tokens, ordered.masked_fill(dropped, -torch.inf))
    return x


def draw_token(logits: torch.Tensor, _seed: torch.Tensor, **attrs: Any) -> torch.Tensor:
    """What torch.multinomial does, without its check, which waits for the device."""
    shares = _filtered(logits, **attrs).softmax(-1)
    return (shares / torch.empty_like(shares).exponential_()).argmax(-1)


def _sample_case(logits: torch.Tensor, label: str = "", **attrs: Any) -> Case:
    seed = torch.ones(1, dtype=torch.int64, device="cuda")
    case = _exact("sample", {"logits": logits, "seed": seed}, partial(draw_token, **attrs), **attrs)
    case.name += label
    kept = _filtered(logits, **attrs).isfinite()
    case.check = lambda out: 0 if kept.gather(-1, out[:, None]).all() else torch.inf
    return case


def _bookkeeping(*shape: int) -> Iterator[Case]:
    x, a = normal(torch.bfloat16, *shape), (9 * normal(torch.float32, *shape)).int()
    for tensor in (x, x.float(), a):
        yield _exact("clamp", {"x": tensor}, partial(torch.clamp, min=0, max=1), min=0, max=1)
    yield _exact("add", {"a": a, "b": a.flip(0)}, torch.add)
    yield _exact("less", {"a": x, "b": x.flip(0)}, torch.less)
    yield _exact("where", {"condition": a > 0, "a": x, "b": -x}, torch.where)
    index = torch.randint_like(a, shape[-1], dtype=torch.int64)
    yield _exact("gather", {"x": x, "index": index}, lambda x, index: x.gather(-1, index))


def cases() -> Iterator[Case]:
    for dtype in (torch.float32, torch.bfloat16):
        for shape in ((1, VOCABULARY), (32, VOCABULARY), (ROWS, WIDTH)):
            yield _exact("argmax", {"x": normal(dtype, *shape)}, partial(torch.argmax, dim=-1))
    for k in (1, 50, 1024, 1025, 16384, VOCABULARY):
        yield from _top_cases(normal(torch.float32, 4, VOCABULARY), k)
    yield from _top_cases(normal(torch.bfloat16, 512, VOCABULARY), 50)
    for rows, experts, k in ((32, 128, 8), (32, 512, 10), (ROWS, 256, 8), (ROWS, 1024, 32)):
        yield from _top_cases(normal(torch.bfloat16, rows, experts), k)
    for rows in (1, 32):
        logits = 2 * normal(torch.float32, rows, VOCABULARY)
        for filters in ({}, {"top_k": 50}, {"top_p": 0.9}, {"top_k": 50, "top_p": 0.9}):
            yield _sample_case(logits, temperature=0.8, **filters)
    yield _sample_case(
        normal(torch.float32, 1, VOCABULARY) / 1000, " flat", temperature=1, top_k=50
    )
    yield from _bookkeeping(32, 1)
    yield from _bookkeeping(ROWS, WIDTH)
