"""add against PyTorch's, on inputs far larger than the cache."""

from collections.abc import Iterator
from functools import partial

import torch

from measure import Case, accuracy_rule


def _case(dtype: torch.dtype, elements: int) -> Case:
    a, b = (torch.randn(elements, dtype=dtype, device="cuda") for _ in range(2))
    return Case(
        name=f"{elements >> 20}M {str(dtype).removeprefix('torch.')}",
        op="add",
        inputs={"a": a, "b": b},
        peers={"PyTorch": partial(torch.add, a, b, out=torch.empty_like(a))},
        check=accuracy_rule(a.double() + b.double(), a + b),
        unit="GB/s",
    )


def cases() -> Iterator[Case]:
    for dtype in (torch.float32, torch.bfloat16):
        for elements in (1 << 25, 1 << 28):
            yield _case(dtype, elements)
