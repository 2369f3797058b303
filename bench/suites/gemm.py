"""gemm.sm90 against cuBLAS, on bf16 a·bᵀ."""

from collections.abc import Iterator
from functools import partial

import torch

from measure import Case, accuracy_rule

SHAPES = [
    (1024, 1024, 1024),
    (2048, 2048, 2048),
    (4096, 4096, 4096),
    (8192, 8192, 8192),
    (4096, 14336, 4096),
    (4096, 4096, 14336),
    (4096, 7168, 2048),
    (128, 7168, 7168),
    (16, 14336, 4096),
    (1000, 3000, 5000),
]


def product_case(m: int, n: int, k: int, layout: str = "nt") -> Case:
    """`layout` is BLAS's: "nt" stores b transposed."""
    trans_a, trans_b = (letter == "t" for letter in layout)
    a = torch.randn((k, m) if trans_a else (m, k), dtype=torch.bfloat16, device="cuda")
    b = torch.randn((n, k) if trans_b else (k, n), dtype=torch.bfloat16, device="cuda")
    left, right = a.T if trans_a else a, b.T if trans_b else b
    plain = left @ right
    out = torch.empty_like(plain)
    return Case(
        name=f"{m}×{n}×{k}" + ("" if layout == "nt" else f" {layout}"),
        op="gemm",
        kernel="sm90",
        inputs={"a": a, "b": b},
        attrs={"trans_a": trans_a, "trans_b": trans_b},
        peers={"cuBLAS": partial(torch.mm, left, right, out=out)},
        out=out,
        check=accuracy_rule(left.double() @ right.double(), plain),
    )


def cases() -> Iterator[Case]:
    for shape in SHAPES:
        yield product_case(*shape)
