"""Prefill attention with other head sizes and with options.

cuDNN gets the same masks, but runs the plain causal problem beside a window, a softcap or pages.
Packed sequences have no peer: compare their TFLOP/s with that of the dense rows.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate

import torch

from measure import Case
from suites.attention import BATCH, HEADS, check_rows, dense_case, random_tensor, sdpa

TOKENS = 8192
DIM = 128
WINDOW = 1024
MIXED_LENGTHS = (700, 8192, 33, 2500, 5000, 150, 1024, 7001, 3333, 420, 4096, 319)


def _indices(values: list[int]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def _packed(causal: bool) -> Case:
    inputs = {name: random_tensor(sum(MIXED_LENGTHS), HEADS, DIM) for name in "qkv"}
    offsets = _indices([0, *accumulate(MIXED_LENGTHS)])

    def visible(i: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
        own, other = (torch.bucketize(tokens, offsets, right=True) for tokens in (i, j))
        return (own == other) & ((j <= i) | (not causal))

    pairs = sum(n * (n + 1) // 2 if causal else n * n for n in MIXED_LENGTHS)
    return Case(
        name=f"packed {'causal' if causal else 'full'}",
        op="attention",
        inputs={**inputs, "cu_seqlens_q": offsets, "cu_seqlens_k": offsets},
        attrs={"causal": causal},
        peers={},
        check=check_rows(inputs, visible, lambda tensor: tensor.transpose(0, 1)[None]),
        work=4 * HEADS * DIM * pairs,
    )


def _paged(causal: Case, page: int) -> Case:
    pages = BATCH * TOKENS // page
    table = torch.randperm(pages, device="cuda")
    inputs = {
        "q": causal.inputs["q"],
        "block_table": table.view(BATCH, -1).int(),
        "kv_lens": _indices([TOKENS] * BATCH),
    }
    for name in "kv":
        in_order = causal.inputs[name].view(BATCH, HEADS, -1, page, DIM).transpose(1, 2)
        inputs[name] = in_order.reshape(pages, HEADS, page, DIM)[table.argsort()]
    return replace(causal, name=f"causal, pages of {page}", inputs=inputs)


def _masked(full: Case, dtype: torch.dtype) -> Case:
    shown = torch.rand(TOKENS, TOKENS, device="cuda") < 0.5
    mask = shown if dtype == torch.bool else torch.where(shown, 0, -torch.inf).to(dtype)
    inputs = {**full.inputs, "mask": mask}
    return replace(
        full,
        name=f"{str(dtype).removeprefix('torch.')} mask",
        inputs=inputs,
        peers={"cuDNN": sdpa(inputs, causal=False)},
        check=check_rows(inputs, lambda i, j: shown[i, j]),
    )


def _options() -> Iterator[Case]:
    full, causal = (dense_case(TOKENS, DIM, is_causal) for is_causal in (False, True))
    inputs = dict(causal.inputs)
    yield from (full, causal)
    yield replace(
        causal,
        name=f"causal, window of {WINDOW}",
        attrs={**causal.attrs, "window_left": WINDOW - 1},
        check=check_rows(inputs, lambda i, j: (j <= i) & (i - j < WINDOW)),
    )
    yield replace(
        causal,
        name="causal, softcap",
        attrs={**causal.attrs, "softcap": 30.0},
        check=check_rows(inputs, lambda i, j: j <= i, softcap=30),
    )
    yield from (_paged(causal, page) for page in (16, 256))
    yield from (_masked(full, dtype) for dtype in (torch.bool, torch.bfloat16))


def cases() -> Iterator[Case]:
    yield from _options()
    yield from (_packed(causal) for causal in (False, True))
    for tokens, dim, value_dim in ((TOKENS, 192, 128), (TOKENS, 96, 0), (2048, 512, 0)):
        for causal in (False, True):
            yield dense_case(tokens, dim, causal, value_dim)
