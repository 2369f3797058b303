"""The seven shapes of the GPU MODE TriMul task: f32 in and out, H = 128."""

from collections.abc import Iterator

from measure import Case
from suites._trimul import make_case, make_inputs

SHAPES = [  # N, B, D, masked
    (256, 2, 128, False),
    (768, 1, 128, False),
    (256, 2, 384, True),
    (512, 1, 128, False),
    (1024, 1, 128, False),
    (768, 1, 384, True),
    (1024, 1, 384, False),
]


def cases() -> Iterator[Case]:
    for n, batch, d, masked in SHAPES:
        name = f"N={n} B={batch} D={d}{' mask' if masked else ''}"
        yield make_case(name, make_inputs(n, batch, d, masked, gate_after=False))
