"""PyTorch functions and modules that compute on a server, or in this process.

They work under autograd, with their gradients computed there too. Results are on the input's
device. `client` defaults to `kernelserve.default_client()`.
"""

from kernelserve.torch.acceleration import accelerate
from kernelserve.torch.attention import register_attention, scaled_dot_product_attention
from kernelserve.torch.functions import gemm, grouped_gemm, linear, shared_tensor
from kernelserve.torch.modules import TriMul
from kernelserve.torch.pair_attention import attention_pair_bias, triangle_attention
from kernelserve.torch.trimul import triangle_multiplicative_update

__all__ = [
    "TriMul",
    "accelerate",
    "attention_pair_bias",
    "gemm",
    "grouped_gemm",
    "linear",
    "register_attention",
    "scaled_dot_product_attention",
    "shared_tensor",
    "triangle_attention",
    "triangle_multiplicative_update",
]
