"""A layer for a few tokens, whose time is that of reading the chosen experts' weights.

GB/s count those weights, with their scales. The peer is our kernel for many tokens.
"""

from collections.abc import Callable, Iterator

import torch

from call import Attrs
from measure import Case, OwnPeer, accuracy_rule, random_tensor

Tensors = dict[str, torch.Tensor]
E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def _matrix(layer: Tensors, name: str, expert: int) -> torch.Tensor:
    stored = layer[name][expert]
    if stored.dtype != torch.uint8:
        return stored
    values = torch.tensor([*E2M1, *(-value for value in E2M1)], device="cuda")
    codes = torch.stack([stored & 15, stored >> 4], -1).flatten(-2)
    scales = torch.exp2(layer[f"{name}_scale"][expert].float() - 127)
    return (values[codes.int()] * scales[..., None]).flatten(-2)


def _last_token(inputs: Tensors, dtype: torch.dtype, clamped: bool) -> torch.Tensor:
    def project(name: str, expert: int, x: torch.Tensor) -> torch.Tensor:
        bias = inputs[f"{name}_bias"][expert].to(dtype) if clamped else 0
        return _matrix(inputs, f"w_{name}", expert).to(dtype) @ x + bias

    x = inputs["x"][-1].to(dtype)
    out = torch.zeros_like(x)
    for expert, weight in zip(inputs["ids"][-1].tolist(), inputs["weights"][-1], strict=True):
        gate, up = project("gate_up", expert, x).chunk(2)
        if clamped:
            gate, up = gate.clamp(max=7), up.clamp(-7, 7) + 1
        out += weight * project(
            "down", expert, gate * (gate * (1.702 if clamped else 1)).sigmoid() * up
        )
    return out


def _case(name: str, layer: Tensors, tokens: int, choices: int) -> Case:
    experts, hidden = layer["w_down"].shape[:2]
    logits, ids = torch.randn(tokens, experts, device="cuda").topk(choices)
    inputs = {"x": random_tensor(tokens, hidden), "ids": ids.int(), "weights": logits.softmax(-1)}
    inputs |= layer
    clamped = "down_bias" in layer
    attrs: Attrs = {"activation": "clamped_swiglu"} if clamped else {}
    peer = "portable" if clamped else "sm90"
    exact, plain = (_last_token(inputs, each, clamped) for each in (torch.float64, torch.bfloat16))
    return Case(
        name=f"{name}, {tokens} tokens",
        op="moe",
        inputs=inputs,
        attrs=attrs,
        peers={f"moe.{peer}": OwnPeer("moe", inputs, attrs, peer)},
        check=accuracy_rule(exact, plain, lambda out: out[-1]),
        unit="GB/s",
        work=sum(w.nbytes for w in layer.values()) * len(ids.unique()) / experts,
    )


def _layer(make: Callable[..., Tensors], experts: int, hidden: int, inner: int) -> Tensors:
    return make("gate_up", experts, 2 * inner, hidden) | make("down", experts, hidden, inner)


def _bf16(name: str, *shape: int) -> Tensors:
    return {f"w_{name}": random_tensor(*shape).mul_(shape[-1] ** -0.5)}


def _mxfp4(name: str, experts: int, rows: int, k: int) -> Tensors:
    blocks = (experts, rows, k // 32)
    return {
        f"w_{name}": torch.randint(256, (*blocks, 16), dtype=torch.uint8, device="cuda"),
        f"w_{name}_scale": torch.randint(118, 122, blocks, dtype=torch.uint8, device="cuda"),
        f"{name}_bias": random_tensor(experts, rows),
    }


def cases() -> Iterator[Case]:
    for name, (experts, hidden, inner), choices, counts in (
        ("Qwen3-30B-A3B", (128, 2048, 768), 8, (1, 4, 16, 64, 128, 256)),
        ("Mixtral", (8, 4096, 14336), 2, (1, 4, 16)),
        ("An untuned shape", (60, 2256, 1424), 5, (1, 7, 50)),
    ):
        layer = _layer(_bf16, experts, hidden, inner)
        yield from (_case(name, layer, tokens, choices) for tokens in counts)


def mxfp4_cases() -> Iterator[Case]:
    for name, experts in ("gpt-oss-20b", 32), ("gpt-oss-120b", 128):
        layer = _layer(_mxfp4, experts, 2880, 2880)
        yield from (_case(name, layer, tokens, 4) for tokens in (1, 2, 4, 16, 64, 512))
