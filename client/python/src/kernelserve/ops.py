"""Common operators as plain functions.

Inputs are arrays or resident tensors, and a result is a PyTorch tensor if an input is one. `out`
is an array to fill. Every function also takes `client`, the keywords of `Client.run` and the
operator's other attributes. The client defaults to that of a resident input, and then to
`kernelserve.default_client()`. PyTorch tensors get their gradients under autograd.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from numbers import Real
from typing import Any, ParamSpec

import numpy as np

from kernelserve import _grad
from kernelserve._client import Client
from kernelserve._default import default_client
from kernelserve._errors import InvalidArgument
from kernelserve._steps import Step, take_request_options
from kernelserve._tensor import ResidentTensor

__all__ = [
    "addmm",
    "addmm_glu",
    "bmm",
    "bmm_shared_a",
    "cross_attention",
    "flash_attn",
    "flash_attn_varlen",
    "grouped_gemm_mxfp8",
    "ikbo_fa",
    "ikbo_lce",
    "mm",
    "mm_mxfp8",
]

P = ParamSpec("P")


def _client_for(inputs: Iterable[object], client: Client | None) -> Client:
    if client is not None:
        return client
    for value in inputs:
        if isinstance(value, ResidentTensor):
            owner: Client = value.client
            return owner
    return default_client()


def _is_differentiated(steps: Sequence[Step]) -> bool:
    """With `out` the call is a plain request, and a backward pass through it fails."""
    return steps[-1].out is None and not steps[-1].keep and bool(_grad.tracked_operands(steps))


def _run(client: Client, step: Step, of_request: dict[str, Any]) -> Any:
    if not _is_differentiated([step]):
        return client.run_steps([step], **of_request)["out"]
    from kernelserve.torch import autograd

    return autograd.run(client, step, of_request)


def _call(
    op: str, inputs: dict[str, Any], out: Any, /, client: Client | None = None, **options: Any
) -> Any:
    if "outputs" in options:
        raise InvalidArgument("this function returns only `out`; pass `outputs` to Client.run")
    client = _client_for(inputs.values(), client)
    if "attrs" not in options and not _grad.tracked((*inputs.values(), *options.values())):
        return client.run(op, inputs, out=out, **options)["out"]  # A local client's shortest way.
    of_request = take_request_options(options)
    return _run(client, Step(op, inputs, out=out, **options), of_request)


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


def addmm_glu(input: Any, a: Any, b: Any, y: Any, *, out: Any = None, **options: Any) -> Any:
    """`x + x * y`, where `x = input + a @ b`. `input` and `y` broadcast."""
    return _call("gemm", {"a": a, "b": b, "c": input, "y": y}, out, **options)


def bmm_shared_a(a: Any, b: Any, *, out: Any = None, **options: Any) -> Any:
    """One `a [M,K]` times each matrix of `b [B,K,N]`."""
    return _call("gemm", {"a": a, "b": b}, out, **options)


def ikbo_lce(
    w_cand: Any,
    w_user: Any,
    e_cand: Any,
    e_user: Any,
    cand_to_user_index: Any,
    *,
    out: Any = None,
    client: Client | None = None,
    **options: Any,
) -> Any:
    """`out[i] = w_cand @ e_cand[i] + w_user @ e_user[cand_to_user_index[i]]`, in one request.

    Each user's product is computed once, and stays on the device in f32.
    """
    of_request = take_request_options(options)
    of_both: dict[str, Any] = {name: options.get(name) for name in ("precision", "space")}
    users = Step("gemm", {"a": w_user, "b": e_user}, out_dtype="f32", **of_both)
    inputs = {"a": w_cand, "b": e_cand, "c": users, "c_index": cand_to_user_index}
    steps = [users, Step("gemm", inputs, out=out, **options)]
    client = _client_for([*inputs.values(), w_user, e_user], client)
    if not _is_differentiated(steps):
        return client.run_steps(steps, **of_request)["out"]
    # Autograd needs the users' product as a tensor of its own.
    steps[1].inputs["c"] = _run(client, users, of_request)
    return _run(client, steps[1], of_request)


def mm_mxfp8(
    a: Any,
    a_scale: Any,
    b: Any,
    b_scale: Any,
    out: Any = None,
    sf_layout: str = "natural",
    space: str = "heuristic",
    **options: Any,
) -> Any:
    """Block-scaled `a [M,K]` times the transpose of `b [N,K]`, as bf16."""
    inputs = {"a": a, "a_scale": a_scale, "b": b, "b_scale": b_scale}
    return _call("mm_mxfp8", inputs, out, sf_layout=sf_layout, space=space, **options)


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
    mask: Any = None,
    bias: Any = None,
    out: Any = None,
    **options: Any,
) -> Any:
    """Attention over `[B,H,S,D]` tensors, or `[B,S,H,D]` with `layout="bshd"`.

    `mask` broadcasts to `[B,H,Sq,Sk]`. `bias` broadcasts to `[G,H,Sq,Sk]`, and each of its G
    entries serves B/G neighbouring sequences.
    """
    if isinstance(causal, float):
        raise InvalidArgument(
            "after v, flash_attn takes causal and sm_scale, and not FlashAttention's dropout_p and"
            ' softmax_scale; it has no dropout, and needs layout="bshd" for that library\'s tensors'
        )
    inputs = {"q": q, "k": k, "v": v}
    inputs |= {name: x for name, x in (("mask", mask), ("bias", bias)) if x is not None}
    return _call("attention", inputs, out, causal=causal, scale=sm_scale, layout=layout, **options)


def _may_be_dropout(value: Any, q: Any) -> bool:
    """A number that could be a probability is known as a scale only if it is the usual one."""
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        return False
    head_size = np.shape(q)[-1:]
    return not any(math.isclose(float(value) ** 2 * size, 1, rel_tol=1e-5) for size in head_size)


def _refuses_flash_attention_order(function: Callable[P, Any]) -> Callable[P, Any]:
    """FlashAttention has `dropout_p, softmax_scale` where TLX has `sm_scale, causal`."""

    @wraps(function)
    def checked(*args: P.args, **options: P.kwargs) -> Any:
        has_scale_for_causal = any(flag is None or isinstance(flag, float) for flag in args[8:9])
        if 0 in args[7:8] or has_scale_for_causal or args[9:] or "softmax_scale" in options:
            raise InvalidArgument(
                "after max_seqlen_k, flash_attn_varlen takes sm_scale and causal, and not"
                " FlashAttention's dropout_p and softmax_scale; it has no dropout"
            )
        has_causal = any(isinstance(flag, bool | np.bool_) for flag in args[8:9])
        if args[7:] and not has_causal and _may_be_dropout(args[7], args[0]):
            raise InvalidArgument(
                f"flash_attn_varlen cannot tell whether {args[7]} is sm_scale or FlashAttention's"
                " dropout_p; pass it as sm_scale= if it is the scale, as there is no dropout"
            )
        return function(*args, **options)

    return checked


@_refuses_flash_attention_order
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


def ikbo_fa(
    q: Any,
    k: Any,
    v: Any,
    cand_to_user_index: Any,
    sm_scale: float | None = None,
    *,
    out: Any = None,
    **options: Any,
) -> Any:
    """Each candidate's `q [B,Sq,H,D]` attends to its user's `k` and `v [U,Sk,H,D]`, uncopied."""
    inputs = {"q": q, "k": k, "v": v, "kv_index": cand_to_user_index}
    return _call("attention", inputs, out, scale=sm_scale, **options)


def cross_attention(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seq_len: int,
    alpha: float | None = None,
    *,
    out: Any = None,
    **options: Any,
) -> Any:
    """`silu(alpha * q @ k.T) @ v / max_seq_len`, over packed `[T,H,D]` sequences."""
    if not max_seq_len > 0:
        raise InvalidArgument(f"max_seq_len is {max_seq_len}; expected a positive number")
    inputs = {"q": q, "k": k, "v": v, "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    return _call("hstu_cross_attn", inputs, out, alpha=alpha, attn_scale=1 / max_seq_len, **options)
