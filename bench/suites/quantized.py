"""Block-scaled FP8 and MXFP4 weights on Hopper.

Our kernels take bf16 activations, so with precision=fp8 our time includes quantising them.
torch._scaled_mm is given them quantised.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from call import Attrs
from draws.weights import dequantized
from measure import Case, OwnPeer, accuracy_rule, random_tensor
from suites.grouped_gemm import LAYERS, skewed_sizes

BLOCK = 128
IN_FP8: Attrs = {"precision": "fp8"}
SHAPES = [(4096, 7168, 2048), (4096, 4096, 7168), (8192, 8192, 8192), (128, 7168, 7168)]
OTHER_SHAPES = [
    (16, 7168, 2048),
    (64, 2112, 7168),
    (128, 24576, 1536),
    (512, 4096, 7168),
    (1024, 7168, 2048),
    (3000, 5120, 5120),
    (4096, 2112, 7168),
    (4096, 24576, 1536),
    (4096, 32768, 512),
    (4096, 7168, 16384),
]
# Experts, choices, H and I. DeepSeek-V3's are one shard of eight.
MOE_LAYERS = {"Qwen3-30B": (128, 8, 2048, 768), "DeepSeek-V3": (32, 8, 7168, 2048)}
CHECKED_ROWS = 97  # Every so many.


class Weights(NamedTuple):
    """A stack of random matrices, as they are stored."""

    codes: Tensor
    scales: Tensor

    @classmethod
    def random(cls, kind: str, *shape: int) -> "Weights":
        *stack, n, k = shape
        integers = partial(torch.randint, dtype=torch.uint8, device="cuda")
        if kind == "mxfp4":
            return cls(
                integers(256, (*stack, n, k // 32, 16)), integers(118, 122, (*stack, n, k // 32))
            )
        codes = (random_tensor(*shape) * 64).clamp(-448, 448).to(torch.float8_e4m3fn)
        scales = torch.rand(*stack, -(-n // BLOCK), k // BLOCK, device="cuda") + 0.5
        return cls(codes.view(torch.uint8), scales / (64 * k**0.5))

    def inputs(self, name: str) -> dict[str, Tensor]:
        return {name: self.codes, f"{name}_scale": self.scales}

    def values(self, dtype: torch.dtype) -> Tensor:
        return dequantized(self.inputs("w"), dtype)["w"]

    def expert(self, index: int) -> "Weights":
        return Weights(self.codes[index], self.scales[index])

    def all_in_bf16(self) -> Tensor:
        return torch.stack([self.expert(g).values(torch.bfloat16) for g in range(len(self.codes))])


def _quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    blocks = x.float().unflatten(-1, (-1, BLOCK))
    largest = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    scales = largest / torch.full_like(largest, 448)  # A plain number would be inverted first.
    return (blocks / scales).to(torch.float8_e4m3fn), scales


def _product(x: Tensor, w: Weights, attrs: Attrs, dtype: torch.dtype) -> Tensor:
    if attrs.get("precision") == "fp8":
        codes, scales = _quantize(x)
        x = (codes.double() * scales).flatten(-2)
    return x.to(dtype) @ w.values(dtype).T


def _dense_case(kind: str, attrs: Attrs, m: int, n: int, k: int) -> Case:
    a, b = random_tensor(m, k), Weights.random(kind, n, k)
    linear: Attrs = {"trans_b": True}
    inputs = {"a": a} | b.inputs("b")
    rows = slice(None, None, CHECKED_ROWS)
    exact, plain = (_product(a[rows], b, attrs, each) for each in (torch.float64, torch.bfloat16))
    case = Case(
        name=f"{kind} {m}×{n}×{k}",
        op="gemm",
        inputs=inputs,
        attrs={**linear, **attrs},
        peers={"bf16": OwnPeer("gemm", {"a": a, "b": b.values(a.dtype)}, linear, "")},
        check=accuracy_rule(exact, plain, lambda out: out[rows]),
    )
    if attrs:
        codes, scales = _quantize(a)
        operands = (codes.flatten(-2), b.codes.view(codes.dtype).T)
        by_column = scales.squeeze(-1).T.contiguous().T
        peer = partial(torch._scaled_mm, *operands, by_column, b.scales.T, out_dtype=a.dtype)
        case.peers = {"_scaled_mm": peer}
    return case


def _grouped_case(kind: str, attrs: Attrs, name: str, *shape: int) -> Case:
    groups, rows, n, k = shape
    x, w = random_tensor(rows, k), Weights.random(kind, groups, n, k)
    sizes = skewed_sizes(groups, rows)
    split = {"x": x, "split_sizes": torch.tensor(sizes, dtype=torch.int32, device="cuda")}
    checked = [g for g in (0, 1, groups // 2, groups - 1) if sizes[g] > 0]

    def product(dtype: torch.dtype) -> Tensor:
        return torch.cat([_product(x.split(sizes)[g], w.expert(g), attrs, dtype) for g in checked])

    return Case(
        name=f"{kind} {name} {groups}×{rows}×{n}×{k}",
        op="grouped_gemm",
        inputs=split | w.inputs("w"),
        attrs=attrs,
        peers={"bf16": OwnPeer("grouped_gemm", split | {"w": w.all_in_bf16()}, {}, "sm90")},
        check=accuracy_rule(
            product(torch.float64),
            product(torch.bfloat16),
            lambda out: torch.cat([out.split(sizes)[g] for g in checked]),
        ),
        samples=10,
    )


def _moe_cases(kind: str, attrs: Attrs, name: str, *shape: int) -> Iterator[Case]:
    experts, choices, hidden, inner = shape
    gate_up = Weights.random(kind, experts, 2 * inner, hidden)
    down = Weights.random(kind, experts, hidden, inner)
    plain = {"w_gate_up": gate_up.all_in_bf16(), "w_down": down.all_in_bf16()}

    def first_token(routed: dict[str, Tensor], dtype: torch.dtype) -> Tensor:
        results = []
        for expert in routed["ids"][0].tolist():
            gate, up = _product(routed["x"][0], gate_up.expert(expert), attrs, dtype).chunk(2)
            results.append(_product(silu(gate) * up, down.expert(expert), attrs, dtype))
        return routed["weights"][0].to(dtype) @ torch.stack(results)

    for tokens in (128, 512, 4096):
        logits, ids = torch.randn(tokens, experts, device="cuda").topk(choices)
        routed = {"x": random_tensor(tokens, hidden), "ids": ids, "weights": logits.softmax(-1)}
        yield Case(
            name=f"{kind} {name}, {tokens} tokens",
            op="moe",
            inputs=routed | gate_up.inputs("w_gate_up") | down.inputs("w_down"),
            attrs=attrs,
            peers={"bf16": OwnPeer("moe", routed | plain, {}, "sm90")},
            check=accuracy_rule(
                first_token(routed, torch.float64),
                first_token(routed, torch.bfloat16),
                lambda out: out[0],
            ),
            samples=10,
        )


def fp8_cases() -> Iterator[Case]:
    """precision=fp8 against torch._scaled_mm."""
    for shape in SHAPES:
        yield _dense_case("fp8", IN_FP8, *shape)


def fp8_other_cases() -> Iterator[Case]:
    """The same for DeepSeek-V3's other projections, and for other numbers of rows."""
    for shape in OTHER_SHAPES:
        yield _dense_case("fp8", IN_FP8, *shape)


def fp8_grouped_cases() -> Iterator[Case]:
    """precision=fp8 against our own bf16 kernel."""
    for name, layer in LAYERS.items():
        yield _grouped_case("fp8", IN_FP8, name, *layer)


def fp8_moe_cases() -> Iterator[Case]:
    for name, layer in MOE_LAYERS.items():
        yield from _moe_cases("fp8", IN_FP8, name, *layer)


def cases() -> Iterator[Case]:
    """bf16 activations against our own kernels for bf16 weights."""
    for kind in ("fp8", "mxfp4"):
        for m in (1, 4, 16, 128, 4096):
            yield _dense_case(kind, {}, m, 7168, 7168)
    for name in ("Qwen3-30B decode", "Qwen3-30B prefill", "DeepSeek-V3 down"):
        yield _grouped_case("fp8", {}, name, *LAYERS[name])
    for rows in (32, 512, 16384):
        yield _grouped_case("mxfp4", {}, "gpt-oss-20b", 32, rows, 5760, 2880)
    yield from _moe_cases("mxfp4", {}, "gpt-oss-20b", 32, 4, 2880, 2880)
