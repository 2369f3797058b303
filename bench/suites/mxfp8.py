"""MXFP8 products and attention against our own bf16 kernels."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from call import Attrs
from measure import Case, OwnPeer, accuracy_rule
from suites.attention import dense_inputs
from suites.grouped_gemm import LAYERS, skewed_sizes

SHAPES = [
    *((m, 14336, 4096) for m in (1, 16, 64)),
    (16, 4096, 14336),
    (128, 7168, 7168),
    (1024, 4096, 4096),
    (4096, 4096, 4096),
    (8192, 8192, 8192),
    (4096, 14336, 4096),
    (4096, 4096, 14336),
    (4096, 7168, 2048),
]


def _dense_case(m: int, n: int, k: int) -> Case:
    a, b = random_quantized(m, k), random_quantized(n, k)
    return Case(
        name=f"{m}×{n}×{k}",
        op="mm_mxfp8",
        kernel="sm90",
        inputs={"a": a.elements, "a_scale": a.scales, "b": b.elements, "b_scale": b.scales},
        peers={"bf16": OwnPeer("gemm", {"a": a.values, "b": b.values}, {"trans_b": True}, "sm90")},
        check=accuracy_rule(a.values.double() @ b.values.double().T, a.values @ b.values.T),
    )


def _grouped_case(name: str, groups: int, rows: int, n: int, k: int) -> Case:
    x, w = random_quantized(rows, k), random_quantized(groups, n, k)
    sizes = skewed_sizes(groups, rows)
    split = {"split_sizes": torch.tensor(sizes, dtype=torch.int32, device="cuda")}

    def product(dtype: torch.dtype) -> torch.Tensor:
        pairs = zip(x.values.split(sizes), w.values, strict=True)
        return torch.cat([part.to(dtype) @ expert.to(dtype).T for part, expert in pairs])

    return Case(
        name=f"{name} {groups}×{rows}×{n}×{k}",
        op="grouped_gemm_mxfp8",
        kernel="sm90",
        inputs={"x": x.elements, "x_scale": x.scales, "w": w.elements, "w_scale": w.scales} | split,
        peers={"bf16": OwnPeer("grouped_gemm", {"x": x.values, "w": w.values} | split, {}, "sm90")},
        check=accuracy_rule(product(torch.float64), product(torch.bfloat16)),
    )


def cases() -> Iterator[Case]:
    """The Hopper products. Their peers get the same values."""
    for shape in SHAPES:
        yield _dense_case(*shape)
    for name, layer in LAYERS.items():
        yield _grouped_case(name, *layer)


def _attention_case(tokens: int, dim: int, causal: bool) -> Case:
    inputs = dense_inputs(tokens, dim)
    attrs: Attrs = {"layout": "bhsd", "causal": causal}

    def last_head(dtype: torch.dtype) -> torch.Tensor:
        q, k, v = (inputs[name][-1, -1].to(dtype) for name in "qkv")
        scores = _rounded(q) @ _rounded(k).T * dim**-0.5
        if causal:
            scores += torch.full_like(scores, -torch.inf).triu(1)
        return _rounded(scores.softmax(-1)) @ _rounded(v.T).T

    return Case(
        name=f"S={tokens} D={dim} {'causal' if causal else 'full'}",
        op="attention",
        inputs=inputs,
        attrs={**attrs, "precision": "mxfp8"},
        peers={"bf16": OwnPeer("attention", inputs, attrs, "")},
        check=accuracy_rule(
            last_head(torch.float64), last_head(torch.bfloat16), lambda out: out[-1, -1]
        ),
    )


def attention_cases() -> Iterator[Case]:
    """precision=mxfp8 against the device's best kernel for plain attention."""
    for dim in (64, 128, 256):
        for causal in (False, True):
            yield _attention_case(2048, dim, causal)


BLOCK = 32
BIAS = 127
GREATEST_EXPONENT = 8  # Of an element.
GREATEST_ELEMENT = 448


class Quantized(NamedTuple):
    """Bytes, with natural scales, and the values that they stand for."""

    elements: torch.Tensor
    scales: torch.Tensor
    values: torch.Tensor


def _rounded(values: torch.Tensor) -> torch.Tensor:
    """To MXFP8 with `ceil` scales, along the last axis."""
    blocks = values.double().unflatten(-1, (-1, BLOCK))
    exponents = (blocks.abs().amax(-1, keepdim=True) / GREATEST_ELEMENT).log2().ceil()
    factors = exponents.clamp(min=-BIAS).exp2()
    elements = (blocks / factors).float().to(torch.float8_e4m3fn)
    return (elements.double() * factors).flatten(-2).to(values.dtype)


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
