"""gemm's default choice against cuBLAS, on f32 operands as TF32, in all four layouts.

`--kernel sm90_tf32` times our own kernel on every case instead.
"""

from collections.abc import Iterator

import torch

from measure import Case, accuracy_rule

# Batch, M, N and K.
SHAPES = [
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


def cases() -> Iterator[Case]:
    for shape in SHAPES:
        for layout in ("nn", "nt", "tn", "tt"):
            yield tf32_case(*shape, layout)
