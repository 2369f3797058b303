"""Whichever kernel gemm picks by itself, which may be at most 3% behind cuBLAS.

The shapes are those of the gemm suite, their neighbours, and both sides of each rule of the choice.
"""

from collections.abc import Iterator
from dataclasses import replace

from measure import Case
from suites.gemm import SHAPES, product_case
from suites.gemm_options import linear_case
from suites.gemm_tf32 import tf32_case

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


def cases() -> Iterator[Case]:
    return (replace(case, kernel="", least_ratio=LEAST_RATIO) for case in _products())
