"""The grouped GEMMs against torch._grouped_mm, in bf16, on the layers of public models."""

from collections.abc import Iterator
from functools import partial

import torch

from measure import Case, accuracy_rule

# Experts, rows, N and K.
LAYERS = {
    "Mixtral": (8, 8192, 14336, 4096),
    "DeepSeek-V3 up": (32, 32768, 4096, 7168),
    "DeepSeek-V3 down": (32, 32768, 7168, 2048),
    "Qwen3-30B prefill": (128, 32768, 1536, 2048),
    "Qwen3-30B decode": (128, 512, 1536, 2048),
}


def skewed_sizes(groups: int, rows: int) -> list[int]:
    """The g-th expert's share is 1/√g, and the first takes what rounding down leaves."""
    shares = [group**-0.5 for group in range(1, groups + 1)]
    sizes = [int(rows * share / sum(shares)) for share in shares]
    sizes[0] += rows - sum(sizes)
    return sizes


def layer_case(name: str, groups: int, rows: int, n: int, k: int) -> Case:
    x = torch.randn(rows, k, dtype=torch.bfloat16, device="cuda")
    w = torch.randn(groups, n, k, dtype=torch.bfloat16, device="cuda")
    sizes = skewed_sizes(groups, rows)
    split_sizes = torch.tensor(sizes, dtype=torch.int32, device="cuda")
    ends = split_sizes.cumsum(0, dtype=torch.int32)
    peer = partial(torch._grouped_mm, x, w.transpose(1, 2), offs=ends)
    exact = torch.cat([part.double() @ w[g].double().T for g, part in enumerate(x.split(sizes))])
    return Case(
        name=f"{name} {groups}×{rows}×{n}×{k}",
        op="grouped_gemm",
        kernel="sm90",
        inputs={"x": x, "w": w, "split_sizes": split_sizes},
        peers={"_grouped_mm": peer},
        check=accuracy_rule(exact, peer()),
    )


def cases() -> Iterator[Case]:
    for name, shape in LAYERS.items():
        yield layer_case(name, *shape)


def _f32_case(groups: int, each: int, n: int, k: int) -> Case:
    x, w = torch.randn(groups, each, k, device="cuda"), torch.randn(groups, n, k, device="cuda")
    split_sizes = torch.full((groups,), each, dtype=torch.int32, device="cuda")
    peer = partial(torch.bmm, x, w.mT)
    return Case(
        name=f"f32 {groups}×{groups * each}×{n}×{k}",
        op="grouped_gemm",
        inputs={"x": x.flatten(0, 1), "w": w, "split_sizes": split_sizes},
        peers={"bmm": peer},
        check=accuracy_rule((x.double() @ w.double().mT).flatten(0, 1), peer().flatten(0, 1)),
    )


def f32_cases() -> Iterator[Case]:
    """Split products against cuBLAS's f32, on experts of one size."""
    for shape in ((8, 1024, 2048, 2048), (64, 48, 1536, 2048), (4, 512, 1024, 16384)):
        yield _f32_case(*shape)


ALIGNMENT = 8  # PyTorch needs every expert's rows to be a multiple of this.


def _wgrad_case(name: str, groups: int, rows: int, n: int, k: int) -> Case:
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


def wgrad_cases() -> Iterator[Case]:
    for name, shape in LAYERS.items():
        if "decode" not in name:
            yield _wgrad_case(name, *shape)
