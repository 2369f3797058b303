"""The HSTU operators and gdpa in bf16, beside our attention on the same shape."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.nn import functional

from measure import Case, OwnPeer, accuracy_rule, random_tensor
from suites.attention import BATCH, HEADS

SHAPES = ((1024, 64), (4096, 64), (4096, 128), (4096, 256))
WIDEST_BACKWARD = 128
GELU_TANH = partial(functional.gelu, approximate="tanh")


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


def _backward_case(op: str, tokens: int, dim: int) -> Case:
    inputs = {name: random_tensor(BATCH, tokens, HEADS, dim) for name in ("q", "k", "v", "d_out")}
    causal = op == "hstu_attn_backward"
    gdpa = op == "gdpa_backward"
    weigh = GELU_TANH if gdpa else functional.silu
    # The peer takes the same time whatever its forward pass gave.
    lse = torch.full((BATCH, HEADS, tokens), math.log(tokens), device="cuda")
    given = inputs | {"out": random_tensor(BATCH, tokens, HEADS, dim), "lse": lse}

    def last_head_dq(dtype: torch.dtype) -> torch.Tensor:
        q, k, v, d_out = (x[-1, :, -1].to(dtype).clone() for x in inputs.values())
        with torch.enable_grad():
            weights = weigh(q.requires_grad_() @ k.T * dim**-0.5)
            out = (weights.tril() if causal else weights) @ v
        return torch.autograd.grad(out, q, d_out)[0]

    return Case(
        name=f"{op} S={tokens} D={dim}",
        op=op,
        inputs=inputs,
        attrs={"scale" if gdpa else "alpha": dim**-0.5},
        peers={"attention": OwnPeer("attention_backward", given, {"causal": causal}, "")},
        output="dq",
        check=accuracy_rule(
            last_head_dq(torch.float64), last_head_dq(torch.bfloat16), lambda dq: dq[-1, :, -1]
        ),
    )


def cases() -> Iterator[Case]:
    for tokens, dim in SHAPES:
        yield _case("hstu_attn", tokens, dim, functional.silu)
        yield _case("hstu_cross_attn", tokens, dim, functional.silu)
        yield _case("gdpa", tokens, dim, GELU_TANH)
    for tokens, dim in SHAPES:
        if dim <= WIDEST_BACKWARD:
            yield _backward_case("hstu_attn_backward", tokens, dim)
            yield _backward_case("hstu_cross_attn_backward", tokens, dim)
        yield _backward_case("gdpa_backward", tokens, dim)
