"""PyTorch functions and modules that compute on the server.

All but TriMul work under autograd, with their gradients computed there too. Results are on the
input's device. `client` defaults to `kernelserve.default_client()`.
"""

from kernelserve.torch.functions import (
    gemm,
    grouped_gemm,
    linear,
    scaled_dot_product_attention,
    shared_tensor,
)
from kernelserve.torch.modules import TriMul
from kernelserve.torch.trimul import triangle_multiplicative_update

__all__ = [
    "TriMul",
    "gemm",
    "grouped_gemm",
    "linear",
    "scaled_dot_product_attention",
    "shared_tensor",
    "triangle_multiplicative_update",
]
