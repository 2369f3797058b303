"""A decoder layer's operators in Llama-3.2-1B and Llama-3-8B, beside compiled and eager PyTorch."""

from collections.abc import Callable, Iterator
from functools import cache, partial

import torch
from torch.nn import functional

from call import Attrs
from measure import Case, OwnPeer, accuracy_rule
from suites.small import normal

# The hidden size, the MLP's size and the head size. Both have 32 query heads and 8 of keys.
MODELS = {"1B": (2048, 8192, 64), "8B": (4096, 14336, 128)}
Q_HEADS, KV_HEADS, VOCABULARY, PAGE, EPS = 32, 8, 128256, 64, 1e-6
ROWS = (1, 8, 32, 64, 256, 2048)

Tensors = dict[str, torch.Tensor]
bf16 = partial(normal, torch.bfloat16)


def _case(
    name: str, op: str, inputs: Tensors, attrs: Attrs, peer: Callable[..., torch.Tensor]
) -> Case:
    """`peer` takes the inputs by name. Nothing is computed or compiled until the case runs."""

    def check(out: torch.Tensor) -> float:
        wide = {key: x.double() if x.is_floating_point() else x for key, x in inputs.items()}
        return accuracy_rule(peer(**wide), peer(**inputs))(out)

    @cache
    def compiled() -> Callable[..., torch.Tensor]:
        torch.compiler.reset()
        optimised: Callable[..., torch.Tensor] = torch.compile(peer, dynamic=False)
        return optimised

    peers = {"compiled": lambda: compiled()(**inputs), "eager": lambda: peer(**inputs)}
    return Case(name=name, op=op, inputs=inputs, attrs=attrs, peers=peers, check=check, unit="GB/s")


def _rms_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(x, weight.shape, weight, EPS)


def _swiglu(x: torch.Tensor) -> torch.Tensor:
    gate, up = x.chunk(2, -1)
    return functional.silu(gate) * up


def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    norm_weight: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    *,
    gated: bool,
) -> torch.Tensor:
    x = functional.linear(x if norm_weight is None else _rms_norm(x, norm_weight), weight)
    x = _swiglu(x) if gated else x
    return x if residual is None else residual + x


def _projections(model: str) -> Iterator[Case]:
    hidden, inner, dim = MODELS[model]
    for name, n, k in (
        ("qkv", (Q_HEADS + 2 * KV_HEADS) * dim, hidden),
        ("output", hidden, hidden),
        ("gate_up", 2 * inner, hidden),
        ("down", hidden, inner),
        ("head", VOCABULARY, hidden),
    ):
        weight = bf16(n, k) / k**0.5
        gated = name == "gate_up"
        attrs = {"gate": "silu" if gated else "none"}
        for rows in ROWS:
            other = {"residual": bf16(rows, n)} if n == hidden else {"norm_weight": bf16(k)}
            inputs = {"x": bf16(rows, k), "weight": weight, **other}
            peer = partial(linear, gated=gated)
            case = _case(f"{model} {name} {rows}", "fused_linear", inputs, attrs, peer)
            case.peers = {**case.peers, "portable": OwnPeer(case.op, inputs, attrs, "portable")}
            case.unit = "TFLOP/s" if rows >= 256 else "GB/s"
            yield case


def rope(
    qkv: torch.Tensor,
    positions: torch.Tensor,
    cos_sin: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    block_table: torch.Tensor,
) -> torch.Tensor:
    _, page, kv_heads, dim = k_cache.shape
    heads = qkv.unflatten(-1, (-1, dim))
    cos, sin = cos_sin[positions].unsqueeze(-2).chunk(2, -1)
    a, b = heads[..., :-kv_heads, :].chunk(2, -1)
    rotated = torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(qkv.dtype)
    slots = block_table.gather(1, positions // page), positions % page
    k_cache[slots] = rotated[..., -kv_heads:, :]
    v_cache[slots] = heads[..., -kv_heads:, :]
    return rotated[..., :-kv_heads, :].contiguous()


def _rope_case(model: str, batch: int, length: int) -> Case:
    dim = MODELS[model][2]
    columns = 2048 // PAGE
    angles = normal(torch.float32, columns * PAGE, dim // 2)
    inputs = {
        "qkv": bf16(batch, length, (Q_HEADS + 2 * KV_HEADS) * dim),
        "positions": torch.arange(batch * length, device="cuda").view(batch, length),
        "cos_sin": torch.cat([angles.cos(), angles.sin()], -1),
        **{name: bf16(batch * columns, PAGE, KV_HEADS, dim) for name in ("k_cache", "v_cache")},
        "block_table": torch.randperm(batch * columns, device="cuda").view(batch, columns),
    }
    attrs = {"q_heads": Q_HEADS, "kv_heads": KV_HEADS}
    case = _case(f"{model} rope {batch}×{length}", "rope", inputs, attrs, rope)
    case.output = "q"
    return case


def cases() -> Iterator[Case]:
    for model in MODELS:
        yield from _projections(model)
    for model, (hidden, inner, _) in MODELS.items():
        for batch, length in ((1, 1), (32, 1), (1, 2048)):
            rows = batch * length
            yield _rope_case(model, batch, length)
            products = {"x": bf16(rows, 2 * inner)}
            yield _case(f"{model} gated_product {rows}", "gated_product", products, {}, _swiglu)
            yield _case(
                f"{model} rms_norm with a residual {rows}",
                "rms_norm",
                {"x": bf16(rows, hidden), "weight": bf16(hidden), "residual": bf16(rows, hidden)},
                {"eps": EPS},
                lambda x, weight, residual: _rms_norm(x + residual, weight),
            )
