"""TriMul in AlphaFold's form at lengths that proteins have, each beside the next multiple of 64."""

from collections.abc import Iterator

from measure import Case
from suites._trimul import alphafold_case


def cases() -> Iterator[Case]:
    for n in (250, 256, 509, 512, 563, 576, 1001, 1024):
        yield alphafold_case(n, incoming=False)
