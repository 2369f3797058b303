"""The HSTU operators and gdpa in bf16, beside our attention on the same shape."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.nn import functional

from measure import Case, OwnPeer, accuracy_rule
from suites.attention import BATCH, HEADS, random_tensor

SHAPES = ((1024, 64), (4096, 128))


def _case(op: str, tokens: int, dim: int, weigh: Callable[[torch.Tensor], torch.Tensor]) -> Case:
    inputs = {name: random_tensor(BATCH, tokens, HEADS, dim) for name in "qkv"}
    causal = op == "hstu_attn"

    def last_head(dtype: torch.dtype) -> torch.Tensor:
        q, k, v = (inputs[name][-1, :, -1].to(dtype) for name in "qkv")
        weights = weigh(q @ k.T * dim**-0.5)
        return (weights.tril() if causal else weights) @ v

    return Case(
        name=f"{op} S={tokens} D={dim}",
        op=op,
        inputs=inputs,
        attrs={"scale" if op == "gdpa" else "alpha": dim**-0.5},
        peers={"attention": OwnPeer("attention", inputs, {"causal": causal}, "")},
        check=accuracy_rule(
            last_head(torch.float64), last_head(torch.bfloat16), lambda out: out[-1, :, -1]
        ),
    )


def cases() -> Iterator[Case]:
    for tokens, dim in SHAPES:
        yield _case("hstu_attn", tokens, dim, functional.silu)
        yield _case("hstu_cross_attn", tokens, dim, functional.silu)
        yield _case("gdpa", tokens, dim, partial(functional.gelu, approximate="tanh"))
