"""gemm against cuBLAS."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch.nn import functional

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
    """gemm.sm90 against cuBLAS, on bf16 a·bᵀ."""
    for shape in SHAPES:
        yield product_case(*shape)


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


def options_cases() -> Iterator[Case]:
    """gemm.sm90 against PyTorch beyond plain a·bᵀ: other layouts, unaligned sizes and epilogues."""
    for layout in ("nn", "tn", "tt"):
        yield product_case(4096, 4096, 4096, layout)
    yield product_case(4095, 4097, 1023)
    yield product_case(512, 512, 512)
    yield product_case(512, 512, 8192)
    for activation in ACTIVATIONS:
        yield linear_case(4096, 4096, 4096, activation)
    for size in (1024, 2048):
        yield linear_case(size, size, size, "gelu")


# Batch, M, N and K.
TF32_SHAPES = [
    (3, 1024, 1024, 1024),
    (1, 4096, 4096, 4096),
    (1, 8192, 8192, 8192),
    (1, 1000, 3000, 5000),
    (1, 16, 14336, 4096),
]


def tf32_case(batch: int, m: int, n: int, k: int, layout: str) -> Case:
    """`layout` is BLAS's: "nt" stores b transposed."""
    trans_a, trans_b = (letter == "t" for letter in layout)
    a = torch.randn((batch, k, m) if trans_a else (batch, m, k), device="cuda")
    b = torch.randn((batch, n, k) if trans_b else (batch, k, n), device="cuda")
    left, right = a.mT if trans_a else a, b.mT if trans_b else b
    out = torch.empty(batch, m, n, device="cuda")

    def peer() -> torch.Tensor:
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high")
        torch.bmm(left, right, out=out)
        torch.set_float32_matmul_precision(before)
        return out

    # Not the peer's result, since cuBLAS is free to keep all the bits.
    plain = _rounded(left) @ _rounded(right)
    return Case(
        name=("" if batch == 1 else f"{batch} of ") + f"{m}×{n}×{k} {layout} TF32",
        op="gemm",
        inputs={"a": a, "b": b},
        attrs={"trans_a": trans_a, "trans_b": trans_b, "precision": "tf32"},
        peers={"cuBLAS": peer},
        out=out,
        check=accuracy_rule(left.double() @ right.double(), plain),
    )


def _rounded(x: torch.Tensor) -> torch.Tensor:
    """To the nearest TF32. Operands that were cut short would have over twice the error."""
    return ((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def tf32_cases() -> Iterator[Case]:
    """gemm's default choice against cuBLAS, on f32 operands as TF32, in all four layouts.

    `--kernel sm90_tf32` times our own kernel on every case instead.
    """
    for shape in TF32_SHAPES:
        for layout in ("nn", "nt", "tn", "tt"):
            yield tf32_case(*shape, layout)


LEAST_RATIO = 0.97

AT_THE_RULES = [
    *((m, 6144, 4096) for m in (1, 64, 128, 136)),
    *((16, 4096, k) for k in (4032, 4096)),
    *((3072, 4096, k) for k in (1984, 2048)),
    (2816, 4096, 4096),
    (3200, 4096, 4096),
    (1001, 1001, 1001),
    (511, 2047, 2047),
    (4095, 4097, 1023),
    (512, 512, 8192),
]


def _neighbours() -> Iterator[tuple[int, int, int]]:
    for m, n, k in SHAPES:
        for factor in (0.9, 1.1):
            yield round(m * factor), round(n * factor / 8) * 8, round(k * factor / 64) * 64


def _products() -> Iterator[Case]:
    for shape in (*SHAPES, *_neighbours(), *AT_THE_RULES):
        yield product_case(*shape)
    for layout in ("nn", "tn", "tt"):
        yield product_case(4096, 4096, 4096, layout)
        yield product_case(16, 14336, 4096, layout)
    for size in (1024, 2048, 4096):
        yield linear_case(size, size, size, "none")
    yield tf32_case(3, 1024, 1024, 1024, "nn")
    yield tf32_case(1, 4096, 4096, 4096, "nt")
    yield tf32_case(3, 1024, 1024, 1024, "tn")
    yield tf32_case(1, 1024, 1024, 1024, "tn")
    yield tf32_case(1, 1001, 1001, 1001, "nn")


def default_cases() -> Iterator[Case]:
    """Whichever kernel gemm picks by itself, which may be at most 3% behind cuBLAS.

    The shapes are the gemm suite's, their neighbours, and both sides of each rule of the choice.
    """
    return (replace(case, kernel="", least_ratio=LEAST_RATIO) for case in _products())


TINY_SHAPES = [(7, 9, 11), (8, 64, 64), (64, 64, 64), (16, 128, 128), (1, 1024, 256), (256, 128, 8)]


def tiny_cases() -> Iterator[Case]:
    """gemm.tiny against cuBLAS, from the smallest products to the largest that it takes."""
    for shape in TINY_SHAPES:
        for layout in ("nt", "nn", "tn"):
            case = product_case(*shape, layout)
            yield replace(case, kernel="tiny", least_ratio=LEAST_RATIO, samples=100)
