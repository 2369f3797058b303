"""More small operators, with no least ratio: odd widths, two passes, and data movement."""

from collections.abc import Iterator
from functools import partial

import torch
from torch.nn import functional

from measure import Case
from suites.small import ROWS, WIDTH, beside_copy, layer_norm, layer_norm_inputs, normal


def _cases_of(dtype: torch.dtype) -> Iterator[Case]:
    x, odd = normal(dtype, ROWS, WIDTH), normal(dtype, ROWS, WIDTH - 1)
    yield beside_copy("sum", {"x": odd}, partial(torch.sum, dim=1), {"axis": 1})
    yield beside_copy("softmax", {"x": odd}, partial(torch.softmax, dim=1))
    yield beside_copy("layer_norm", layer_norm_inputs(dtype, ROWS, WIDTH - 1), layer_norm)
    yield beside_copy("softmax", {"x": x.view(512, -1)}, partial(torch.softmax, dim=1))
    yield beside_copy("softmax", {"x": x}, partial(torch.softmax, dim=0), {"axis": 0})
    yield beside_copy(
        "batch_norm",
        {"x": x.view(-1, WIDTH // 16, 32, 32)},
        lambda x: functional.batch_norm(x, None, None, training=True),
    )
    yield beside_copy("transpose", {"x": x}, lambda x: x.T.contiguous())
    ids = torch.randperm(ROWS, device="cuda")
    yield beside_copy("embedding", {"weight": x, "ids": ids}, lambda x, ids: x[ids])


def cases() -> Iterator[Case]:
    for dtype in (torch.float32, torch.bfloat16):
        for case in _cases_of(dtype):
            case.least_ratio = 0
            yield case
