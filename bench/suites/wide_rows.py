"""layer_norm on a few very wide rows, which PyTorch gives one block each."""

from collections.abc import Iterator

import torch

from measure import Case
from suites.small import beside_pytorch, layer_norm, layer_norm_inputs


def cases() -> Iterator[Case]:
    for dtype in (torch.float32, torch.bfloat16):
        for rows, width in ((4, 65536), (4, 60001), (16, 65536)):
            case = beside_pytorch("layer_norm", layer_norm_inputs(dtype, rows, width), layer_norm)
            case.least_ratio = 2 if rows == 4 else 0
            yield case
