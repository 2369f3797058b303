"""The server's operators as PyTorch sees them: their arguments, and their results' shapes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kernelserve._errors import InvalidArgument
from kernelserve.torch.operands import broadcast

Values = Mapping[str, Any]


def _like_first(inputs: Values, _attrs: Values) -> Sequence[int]:
    shape: Sequence[int] = inputs["x" if "x" in inputs else "q"].shape
    return shape


@dataclass(frozen=True)
class Schema:
    """The result has the dtype of the first input. `attrs` is in the notation of PyTorch's schemas.

    Autocast applies to `factors`, and the operator broadcasts `broadcast` by itself.
    """

    inputs: Sequence[str]
    attrs: str
    shape: Callable[[Values, Values], Sequence[int]] = _like_first
    factors: Sequence[str] = ()
    broadcast: Sequence[str] = ()


def _gemm_shape(inputs: Values, attrs: Values) -> Sequence[int]:
    a, b = inputs["a"].shape, inputs["b"].shape
    if len(a) < 2 or len(b) < 2:
        raise InvalidArgument(f"gemm: a and b are {list(a)} and {list(b)}; each needs 2 axes")
    batch = broadcast([a[:-2], b[:-2]], "the batch axes") if len(a) + len(b) > 4 else ()
    return (*batch, a[-1 if attrs.get("trans_a") else -2], b[-2 if attrs.get("trans_b") else -1])


def _grouped_gemm_shape(inputs: Values, _attrs: Values) -> Sequence[int]:
    x, w, sizes = inputs["x"].shape, inputs["w"].shape, inputs["split_sizes"].shape
    if len(x) != 2 or len(w) not in (2, 3) or len(sizes) != 1:
        raise InvalidArgument(
            f"grouped_gemm: x, w and split_sizes are {list(x)}, {list(w)} and {list(sizes)};"
            " expected [T,K], [G,N,K] or [G*N,K], and [G]"
        )
    return x[0], w[1] if len(w) == 3 else w[0] // max(sizes[0], 1)


def _attention_shape(inputs: Values, _attrs: Values) -> Sequence[int]:
    return (*inputs["q"].shape[:-1], *inputs["v"].shape[-1:])


def lse_shape(q: Sequence[int], layout: object) -> Sequence[int]:
    return q[:-1] if len(q) == 4 and layout == "bhsd" else (*q[:-3], q[-2], q[-3])


def _affine(modules: str) -> list[str]:
    return [f"{module}.{kind}" for module in modules.split() for kind in ("weight", "bias")]


def _weights(modules: str) -> list[str]:
    return [f"{module}.weight" for module in modules.split()]


_SUBLAYER = "bool residual, float eps, str precision"
_HEADS = [*_affine("norm"), *_weights("q_proj k_proj v_proj gate to_out bias_proj")]
_TRIMUL = "norm left_proj right_proj left_gate right_gate out_gate to_out_norm to_out"

# A sublayer's weights are in the order in which its backward operator joins their gradients.
SCHEMAS = {
    "gemm": Schema(
        ["a", "b", "c"],
        "bool trans_a, bool trans_b, float alpha, float beta, str activation, str precision",
        _gemm_shape,
        factors=["a", "b"],
        broadcast=["c"],
    ),
    "grouped_gemm": Schema(
        ["x", "w", "split_sizes"], "int num_sms", _grouped_gemm_shape, factors=["x", "w"]
    ),
    "attention": Schema(
        ["q", "k", "v", "mask"],
        "str layout, float scale, bool causal, str causal_align, float softcap",
        _attention_shape,
        factors=["q", "k", "v", "mask"],
        broadcast=["mask"],
    ),
    "layer_norm": Schema(["x", "weight", "bias"], "float eps"),
    "rms_norm": Schema(["x", "weight"], "float eps"),
    "trimul": Schema(["x", "mask", *_affine(_TRIMUL)], f"{_SUBLAYER}, str direction, str gate"),
    "triangle_attention": Schema(
        ["x", "mask", *_HEADS], f"{_SUBLAYER}, str node, bool transpose_bias"
    ),
    "triangle_attention_core": Schema(
        ["q", "k", "v", "bias", "mask"], "float scale", factors=["q", "k", "v"]
    ),
    "transition": Schema(
        ["x", "mask", *_affine("norm"), *_weights("gate_proj up_proj down_proj")], _SUBLAYER
    ),
    "attention_pair_bias": Schema(
        ["x", "z", "mask", *_HEADS, "q_proj.bias", *_affine("pair_norm")],
        f"{_SUBLAYER}, str fully_masked",
    ),
}
