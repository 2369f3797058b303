"""grouped_gemm_wgrad against torch._grouped_mm, in bf16, on the layers of public models."""

from collections.abc import Iterator
from functools import partial

import torch

from measure import Case, accuracy_rule
from suites.grouped_gemm import LAYERS, skewed_sizes

ALIGNMENT = 8  # PyTorch needs every expert's rows to be a multiple of this.


def _layer_case(name: str, groups: int, rows: int, n: int, k: int) -> Case:
    x, d_out = (torch.randn(rows, width, dtype=torch.bfloat16, device="cuda") for width in (k, n))
    sizes = [ALIGNMENT * size for size in skewed_sizes(groups, rows // ALIGNMENT)]
    split_sizes = torch.tensor(sizes, dtype=torch.int32, device="cuda")
    peer = partial(torch._grouped_mm, d_out.T, x, offs=split_sizes.cumsum(0, dtype=torch.int32))
    checked = [0, 1, groups - 1]
    exact = torch.stack(
        [d_out.split(sizes)[g].double().T @ x.split(sizes)[g].double() for g in checked]
    )
    return Case(
        name=f"{name} {groups}×{rows}×{n}×{k}",
        op="grouped_gemm_wgrad",
        inputs={"x": x, "d_out": d_out, "split_sizes": split_sizes},
        peers={"_grouped_mm": peer},
        check=accuracy_rule(exact, peer()[checked], lambda out: out[checked]),
    )


def cases() -> Iterator[Case]:
    for name, shape in LAYERS.items():
        if "decode" not in name:
            yield _layer_case(name, *shape)
