"""MXFP8 tensors for the suites."""

from typing import NamedTuple

import torch

BLOCK = 32
BIAS = 127
GREATEST_EXPONENT = 8  # Of an element.
GREATEST_ELEMENT = 448


class Quantized(NamedTuple):
    """Bytes, with natural scales, and the values that they stand for."""

    elements: torch.Tensor
    scales: torch.Tensor
    values: torch.Tensor


def random_quantized(*shape: int, deviation: float = 1) -> Quantized:
    blocks = torch.randn(shape, dtype=torch.bfloat16, device="cuda").unflatten(-1, (-1, BLOCK))
    blocks *= deviation
    exponents = blocks.abs().amax(-1, keepdim=True).float().log2().floor() - GREATEST_EXPONENT
    factors = exponents.exp2().bfloat16()
    elements = (blocks / factors).clamp(-GREATEST_ELEMENT, GREATEST_ELEMENT).to(torch.float8_e4m3fn)
    return Quantized(
        elements.view(torch.uint8).flatten(-2),
        (exponents + BIAS).to(torch.uint8).squeeze(-1),
        (elements.bfloat16() * factors).flatten(-2),
    )
