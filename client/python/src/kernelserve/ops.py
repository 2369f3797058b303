"""Common operators as plain functions.

Inputs are arrays or resident tensors, and a result is a PyTorch tensor if an input is one. `out`
is an array to fill. Every function also takes `client`, `kernel`, `keep`, `timeout` and the
operator's other attributes. The client defaults to that of a resident input, and then to
`kernelserve.default_client()`.
"""

from typing import Any

import numpy as np

from kernelserve import _arrays
from kernelserve._client import Client, ResidentTensor
from kernelserve._default import default_client
from kernelserve._errors import InvalidArgument

__all__ = [
    "addmm",
    "bmm",
    "flash_attn",
    "flash_attn_varlen",
    "grouped_gemm_mxfp8",
    "mm",
    "mm_mxfp8",
]


def _fill(out: Any, result: Any, op: str) -> None:
    wanted, given = (
        f"{str(array.dtype).removeprefix('torch.')}{list(array.shape)}" for array in (result, out)
    )
    if given != wanted:
        raise InvalidArgument(f"{op}: 'out' is {given}; expected {wanted}")
    if _arrays.is_torch(out):
        out.copy_(result if _arrays.is_torch(result) else _arrays.to_torch(result))
    else:
        out[...] = _arrays.to_numpy(result, "the result")


def _call(
    op: str, inputs: dict[str, Any], out: Any, /, client: Client | None = None, **options: Any
) -> Any:
    if out is not None and not (isinstance(out, np.ndarray) or _arrays.is_torch(out)):
        raise InvalidArgument(f"{op}: 'out' must be a NumPy array or a PyTorch tensor")
    if out is not None and options.get("keep"):
        raise InvalidArgument(f"{op}: 'out' and 'keep' exclude each other")
    owners = (value.client for value in inputs.values() if isinstance(value, ResidentTensor))
    client = client or next(owners, None) or default_client()
    result = client.run(op, inputs, **options)["out"]
    if out is None:
        return result
    _fill(out, result, op)
    return out


def mm(a: Any, b: Any, *, out: Any = None, **options: Any) -> Any:
    """`a [M,K]` times `b [K,N]`."""
    return _call("gemm", {"a": a, "b": b}, out, **options)


def addmm(
    input: Any,
    a: Any,
    b: Any,
    *,
    beta: float = 1,
    alpha: float = 1,
    out: Any = None,
    **options: Any,
) -> Any:
    """`beta * input + alpha * (a @ b)`, where `input` broadcasts."""
    return _call("gemm", {"a": a, "b": b, "c": input}, out, beta=beta, alpha=alpha, **options)


def bmm(a: Any, b: Any, *, out: Any = None, **options: Any) -> Any:
    """`a [B,M,K]` times `b [B,K,N]`. Either may be one matrix for the whole batch."""
    return _call("gemm", {"a": a, "b": b}, out, **options)


def mm_mxfp8(
    a: Any,
    a_scale: Any,
    b: Any,
    b_scale: Any,
    out: Any = None,
    sf_layout: str = "natural",
    **options: Any,
) -> Any:
    """Block-scaled `a [M,K]` times the transpose of `b [N,K]`, as bf16."""
    inputs = {"a": a, "a_scale": a_scale, "b": b, "b_scale": b_scale}
    return _call("mm_mxfp8", inputs, out, sf_layout=sf_layout, **options)


def grouped_gemm_mxfp8(
    x: Any,
    x_scale: Any,
    w: Any,
    w_scale: Any,
    split_sizes: Any,
    *,
    out: Any = None,
    num_sms: int | None = None,
    sf_layout: str = "natural",
    **options: Any,
) -> Any:
    """Each expert's rows of block-scaled `x [T,K]` times the transpose of its `w [G,N,K]`."""
    inputs = {"x": x, "x_scale": x_scale, "w": w, "w_scale": w_scale, "split_sizes": split_sizes}
    return _call("grouped_gemm_mxfp8", inputs, out, num_sms=num_sms, sf_layout=sf_layout, **options)


def flash_attn(
    q: Any,
    k: Any,
    v: Any,
    causal: bool = False,
    sm_scale: float | None = None,
    *,
    layout: str = "bhsd",
    out: Any = None,
    **options: Any,
) -> Any:
    """Attention over `[B,H,S,D]` tensors, or `[B,S,H,D]` with `layout="bshd"`."""
    inputs = {"q": q, "k": k, "v": v}
    return _call("attention", inputs, out, causal=causal, scale=sm_scale, layout=layout, **options)


def flash_attn_varlen(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    sm_scale: float | None = None,
    causal: bool = False,
    *,
    out: Any = None,
    **options: Any,
) -> Any:
    """Attention over packed `[T,H,D]` sequences, whose offsets `cu_seqlens_*` give."""
    inputs = {"q": q, "k": k, "v": v, "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    options |= {"max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_k}
    return _call("attention", inputs, out, causal=causal, scale=sm_scale, **options)
