"""The norms' backward passes, beside a copy that moves as many bytes."""

from collections.abc import Iterator
from functools import partial

import torch
from torch.nn import functional

from measure import Case, accuracy_rule

# Rows, their width and their dtype.
SHAPES = (
    (768 * 768, 128, torch.bfloat16),
    (512 * 512, 128, torch.float32),
    (200_000, 384, torch.bfloat16),
    (65_536, 1024, torch.bfloat16),
    (30_011, 2880, torch.float16),
    (16_384, 4096, torch.bfloat16),
    (8192, 8192, torch.bfloat16),
    (8192, 4096, torch.float32),
)
CHECKED_ROWS = 256


def _case(norm: str, rows: int, width: int, dtype: torch.dtype) -> Case:
    x, d_out = torch.randn(2, rows, width, device="cuda", dtype=dtype)
    weight = torch.randn(width, device="cuda", dtype=dtype)
    source, target = torch.empty(2, x.nbytes * 3 // 2, device="cuda", dtype=torch.uint8)

    def dx(wide: torch.dtype) -> torch.Tensor:
        with torch.enable_grad():
            last = x[-CHECKED_ROWS:].to(wide, copy=True).requires_grad_()
            out = getattr(functional, norm)(last, [width], weight.to(wide), eps=1e-5)
            return torch.autograd.grad(out, last, d_out[-CHECKED_ROWS:].to(wide))[0]

    return Case(
        name=f"{norm} {rows}×{width} {str(dtype).removeprefix('torch.')}",
        op=f"{norm}_backward",
        inputs={"x": x, "weight": weight, "d_out": d_out},
        peers={"copy": partial(target.copy_, source)},
        check=accuracy_rule(dx(torch.float64), dx(dtype), lambda out: out[-CHECKED_ROWS:]),
        attrs={"eps": 1e-5},
        samples=10,
        unit="GB/s",
        output="dx",
        outputs=["dx", "d_weight", "d_bias"][: 3 if norm == "layer_norm" else 2],
    )


def cases() -> Iterator[Case]:
    for shape in SHAPES:
        for norm in ("layer_norm", "rms_norm"):
            yield _case(norm, *shape)
