"""gemm.sm90 against PyTorch beyond plain a·bᵀ: other layouts, unaligned sizes and epilogues."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.nn import functional

from measure import Case, accuracy_rule
from suites.gemm import product_case

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "none": lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


def linear_case(m: int, n: int, k: int, activation: str) -> Case:
    a, b, c = (torch.randn(s, dtype=torch.bfloat16, device="cuda") for s in ((m, k), (n, k), (n,)))

    def layer(*operands: torch.Tensor) -> torch.Tensor:
        return ACTIVATIONS[activation](functional.linear(*operands))

    return Case(
        name=f"{m}×{n}×{k} bias" + ("" if activation == "none" else f", {activation}"),
        op="gemm",
        kernel="sm90",
        inputs={"a": a, "b": b, "c": c},
        attrs={"trans_b": True, "activation": activation},
        peers={"cuBLAS": lambda: layer(a, b, c)},
        check=accuracy_rule(layer(a.double(), b.double(), c.double()), layer(a, b, c)),
    )


def cases() -> Iterator[Case]:
    for layout in ("nn", "tn", "tt"):
        yield product_case(4096, 4096, 4096, layout)
    yield product_case(4095, 4097, 1023)
    yield product_case(512, 512, 512)
    yield product_case(512, 512, 8192)
    for activation in ACTIVATIONS:
        yield linear_case(4096, 4096, 4096, activation)
    for size in (1024, 2048):
        yield linear_case(size, size, size, "gelu")
