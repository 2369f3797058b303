"""Random quantised tensors, and their values, which PyTorch gets in the activations' dtype."""

import math

import torch
from torch import Tensor

from draws.problem import Spec, Tensors, integers, matrix

E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
E8M0_BIAS = 127
STEPS = {"": 0, "mxfp8": 32, "mxfp4": 32, "fp8": 128}  # What K must be a multiple of.


def stored(name: str, kind: str, dtype: torch.dtype, *shape: int) -> dict[str, Spec]:
    """The inputs for a matrix, or a stack of them. `kind` is a key of STEPS."""
    if not kind:
        return {name: matrix(dtype, *shape)}
    *stack, n, k = shape
    values = Spec(
        torch.uint8, shape, lambda s: torch.randn(s).to(torch.float8_e4m3fn).view(torch.uint8)
    )
    least = E8M0_BIAS - 2 - round(math.log2(k) / 2)
    scales = integers(torch.uint8, least, least + 3, *stack, n, k // 32)
    if kind == "mxfp4":
        values = integers(torch.uint8, 0, 256, *stack, n, k // 32, 16)
    if kind == "fp8":
        blocks = (*stack, math.ceil(n / 128), k // 128)
        scales = Spec(torch.float32, blocks, lambda s: (torch.rand(s) + 0.5) / k**0.5)
    return {name: values, f"{name}_scale": scales}


def _values(codes: Tensor, scales: Tensor) -> Tensor:
    if scales.is_floating_point():
        factors = scales.repeat_interleave(128, -2)[..., : codes.shape[-2], :]
    else:
        factors = (scales.float() - E8M0_BIAS).exp2()
    if codes.ndim > scales.ndim:
        table = torch.tensor([*E2M1, *(-value for value in E2M1)], device=codes.device)
        blocks = table[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).int()]
    else:
        blocks = codes.view(torch.float8_e4m3fn).float().unflatten(-1, (scales.shape[-1], -1))
    return (blocks * factors[..., None]).flatten(-2)


def dequantized(tensors: Tensors, dtype: torch.dtype) -> Tensors:
    return {
        name: _values(x, tensors[f"{name}_scale"]).to(dtype) if f"{name}_scale" in tensors else x
        for name, x in tensors.items()
        if not name.endswith("_scale")
    }
