"""The GPU MODE task's correctness shapes, with every element checked. Best run with --no-peers."""

from collections.abc import Iterator
from itertools import product

from measure import Case
from suites._trimul import make_case, make_inputs

SHAPES = [  # N, B, D
    (32, 1, 128),
    (64, 2, 256),
    (128, 1, 768),
    (256, 1, 128),
    (768, 2, 128),
    (1024, 1, 384),
    (1024, 1, 768),
]


def cases() -> Iterator[Case]:
    for (n, batch, d), cauchy, masked in product(SHAPES, (False, True), (False, True)):
        inputs = make_inputs(n, batch, d, masked, gate_after=False)
        if cauchy:
            inputs["x"].cauchy_(0, 2)
        kind = f"{'Cauchy' if cauchy else 'normal'}{' mask' if masked else ''}"
        yield make_case(f"N={n} B={batch} D={d} {kind}", inputs)
