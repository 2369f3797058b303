"""TriMul in AlphaFold's form, in both directions."""

from collections.abc import Iterator

from measure import Case
from suites._trimul import alphafold_case


def cases() -> Iterator[Case]:
    for n in (512, 768, 1024):
        for incoming in (False, True):
            yield alphafold_case(n, incoming)
