"""gemm.tiny against cuBLAS, from the smallest products to the largest that it takes."""

from collections.abc import Iterator
from dataclasses import replace

from measure import Case
from suites.gemm import product_case
from suites.gemm_default import LEAST_RATIO

SHAPES = [(7, 9, 11), (8, 64, 64), (64, 64, 64), (16, 128, 128), (1, 1024, 256), (256, 128, 8)]


def cases() -> Iterator[Case]:
    for shape in SHAPES:
        for layout in ("nt", "nn", "tn"):
            case = product_case(*shape, layout)
            yield replace(case, kernel="tiny", least_ratio=LEAST_RATIO, samples=100)
