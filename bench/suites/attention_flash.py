"""attention.sm80 against PyTorch's FlashAttention-2 back end, which uses the same instructions."""

from collections.abc import Iterator
from dataclasses import replace

from torch.nn.attention import SDPBackend

from measure import Case
from suites import attention


def cases() -> Iterator[Case]:
    for case in attention.cases():
        peer = attention.sdpa(
            dict(case.inputs), bool(case.attrs["causal"]), SDPBackend.FLASH_ATTENTION
        )
        yield replace(case, kernel="sm80", peers={"FlashAttention-2": peer})
