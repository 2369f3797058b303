"""The Hopper kernels for a paged cache whose head size is not a multiple of 8."""

from collections.abc import Iterator
from dataclasses import replace

from measure import Case
from suites.decode import Shape, step_case


def cases() -> Iterator[Case]:
    decode = "sm90_decode_unaligned"
    for dim in (60, 100, 127, 250):
        shape = Shape(f"B=32, 8192 keys, D={dim}", [8192] * 32, 16, dim=dim)
        yield replace(step_case(shape), kernel=decode)
    yield replace(step_case(Shape("B=1, 131072 keys, D=100", [131072], 16, dim=100)), kernel=decode)
    chunk = Shape("B=4, 1024 queries, 4096 keys, D=100", [4096] * 4, 16, dim=100, queries=1024)
    for kernel in ("sm90_unaligned", decode):
        yield replace(step_case(chunk), kernel=kernel, unit="TFLOP/s", work=None)
