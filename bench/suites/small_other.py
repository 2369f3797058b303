"""With no least ratio: odd widths, more functions, long reductions, and data movement."""

from collections.abc import Iterator
from functools import partial

import torch
from torch.nn import functional

from measure import Case
from suites.small import (
    ROWS,
    WIDTH,
    beside_copy,
    layer_norm,
    layer_norm_inputs,
    normal,
    rms_norm_case,
)


def _long_reductions(dtype: torch.dtype) -> Iterator[Case]:
    """Those whose rows, columns or channels do not fit in one block's registers."""
    for shape in ((2048, 32000), (1024, 50257), (512, 131072), (512, 151936)):
        yield beside_copy("softmax", {"x": normal(dtype, *shape)}, partial(torch.softmax, dim=1))
    yield beside_copy("layer_norm", layer_norm_inputs(dtype, 1024, 65536), layer_norm)
    yield rms_norm_case(normal(dtype, 1024, 65536))
    equal_sizes = [(rows, ROWS * WIDTH // rows) for rows in (256, 2048, 8192, ROWS, 65536)]
    for shape in (*equal_sizes, (12000, 5000)):
        x = normal(dtype, *shape)
        yield beside_copy("softmax", {"x": x}, partial(torch.softmax, dim=0), {"axis": 0})
    for images in ((256, 256, 32, 32), (128, 128, 56, 56), (128, 512, 28, 28)):
        yield beside_copy(
            "batch_norm",
            {"x": normal(dtype, *images)},
            lambda x: functional.batch_norm(x, None, None, training=True),
        )


def _other_functions(x: torch.Tensor) -> Iterator[Case]:
    tanh_form = {"approximate": "tanh"}
    yield beside_copy("gelu", {"x": x}, partial(functional.gelu, **tanh_form), {**tanh_form})
    for name in ("gelu", "silu"):
        slope = getattr(torch.ops.aten, f"{name}_backward")
        yield beside_copy(
            "activation_backward",
            {"x": x, "d_out": torch.randn_like(x)},
            partial(lambda slope, x, d_out: slope(d_out, x), slope),
            {"activation": name},
        )


def _cases_of(dtype: torch.dtype) -> Iterator[Case]:
    x, odd = normal(dtype, ROWS, WIDTH), normal(dtype, ROWS, WIDTH - 1)
    yield beside_copy("sum", {"x": odd}, partial(torch.sum, dim=1), {"axis": 1})
    yield beside_copy("softmax", {"x": odd}, partial(torch.softmax, dim=1))
    yield beside_copy("layer_norm", layer_norm_inputs(dtype, ROWS, WIDTH - 1), layer_norm)
    yield from _other_functions(x)
    yield from _long_reductions(dtype)
    yield beside_copy("transpose", {"x": x}, lambda x: x.T.contiguous())
    ids = torch.randperm(ROWS, device="cuda")
    yield beside_copy("embedding", {"weight": x, "ids": ids}, lambda x, ids: x[ids])


def cases() -> Iterator[Case]:
    for dtype in (torch.float32, torch.bfloat16):
        for case in _cases_of(dtype):
            case.least_ratio = 0
            yield case
