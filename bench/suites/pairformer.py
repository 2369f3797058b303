"""The Pairformer's sublayers, but for TriMul, beside plain PyTorch under autocast."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch.nn import functional

from call import Attrs
from measure import Case, accuracy_rule

Tensors = Mapping[str, torch.Tensor]
# N, the pair channels and z's dtype.
SHAPES = (
    *((n, 128, torch.bfloat16) for n in (384, 512, 768, 1024)),
    (768, 128, torch.float32),
    (563, 128, torch.bfloat16),
    (768, 64, torch.bfloat16),
    (768, 256, torch.bfloat16),
)
SINGLE, SINGLE_HEADS = 384, 16


def _weights(**shapes: tuple[int, ...]) -> dict[str, torch.Tensor]:
    """A layer with one size is a norm."""
    weights: dict[str, torch.Tensor] = {}
    for name, shape in shapes.items():
        values = torch.randn(shape, device="cuda")
        if len(shape) == 1:
            weights |= {f"{name}.weight": 1 + values / 4, f"{name}.bias": values.flip(0) / 4}
        else:
            weights[f"{name}.weight"] = values / shape[1] ** 0.5
    return weights


def _norm(t: Tensors, name: str, x: torch.Tensor) -> torch.Tensor:
    return functional.layer_norm(x, x.shape[-1:], t[f"{name}.weight"], t[f"{name}.bias"])


def _linear(t: Tensors, name: str, x: torch.Tensor) -> torch.Tensor:
    return functional.linear(x, t[f"{name}.weight"])


def transition(t: Tensors) -> torch.Tensor:
    y = _norm(t, "norm", t["x"])
    inner = functional.silu(_linear(t, "gate_proj", y)) * _linear(t, "up_proj", y)
    return t["x"] + _linear(t, "down_proj", inner)


def pair_bias(t: Tensors) -> torch.Tensor:
    return _linear(t, "proj", _norm(t, "norm", t["z"])).movedim(-1, 0).contiguous()


def hide(bias: torch.Tensor, visible: torch.Tensor) -> torch.Tensor:
    return bias.masked_fill(~visible, max(-1e9, torch.finfo(bias.dtype).min))


def _attention(t: Tensors, x: torch.Tensor, mask: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """x is [rows,N,C]. Rows go some at a time, as bias and mask are summed."""
    results = []
    for rows, visible in zip(x.split(32), mask.split(32), strict=True):
        y = _norm(t, "norm", rows)
        q, k, v = (
            _linear(t, f"{name}_proj", y).unflatten(-1, (len(bias), -1)).transpose(1, 2)
            for name in "qkv"
        )
        biases = hide(bias, visible[:, None, None])
        o = functional.scaled_dot_product_attention(q, k, v, biases).transpose(1, 2).flatten(2)
        results.append(rows + _linear(t, "to_out", o * _linear(t, "gate", y).sigmoid()))
    return torch.cat(results)


def _bias(t: Tensors, norm: str, z: torch.Tensor) -> torch.Tensor:
    return _linear(t, "bias_proj", _norm(t, norm, z)).movedim(-1, 0)


def starting(t: Tensors) -> torch.Tensor:
    return _attention(t, t["x"], t["mask"], _bias(t, "norm", t["x"]))


def ending(t: Tensors) -> torch.Tensor:
    return starting({**t, "x": t["x"].transpose(0, 1), "mask": t["mask"].T}).transpose(0, 1)


def gated(t: Tensors) -> torch.Tensor:
    return _attention(t, t["x"][None], t["mask"][None], t["bias"])[0]


def single(t: Tensors) -> torch.Tensor:
    return gated({**t, "bias": _bias(t, "pair_norm", t["z"])})


def block(t: Tensors) -> torch.Tensor:
    x = t["x"]
    for prefix, layer in (
        ("starting.", starting),
        ("ending.", ending),
        ("transition.", transition),
    ):
        x = layer({name.removeprefix(prefix): value for name, value in t.items()} | {"x": x})
    return x


def _case(
    name: str, op: str, inputs: Tensors, attrs: Attrs, layer: Callable[[Tensors], torch.Tensor]
) -> Case:
    exact = attrs.get("precision") == "exact"
    autocast = torch.autocast("cuda", torch.bfloat16, enabled=not exact)(partial(layer, inputs))
    finer = torch.float64 if exact else torch.float32

    def check(out: torch.Tensor) -> float:
        wide = {key: x.to(finer) if x.is_floating_point() else x for key, x in inputs.items()}
        return accuracy_rule(layer(wide).double(), autocast().to(out.dtype))(out)

    unit = "GB/s" if op == "pair_bias" else "TFLOP/s"
    return Case(name, op, inputs, {"PyTorch": autocast}, check, attrs, samples=10, unit=unit)


def _heads(width: int) -> dict[str, torch.Tensor]:
    names = ("q_proj", "k_proj", "v_proj", "gate", "to_out")
    return _weights(norm=(width,), **dict.fromkeys(names, (width, width)))


def _feed_forward(c: int) -> dict[str, torch.Tensor]:
    return _weights(norm=(c,), gate_proj=(4 * c, c), up_proj=(4 * c, c), down_proj=(c, 4 * c))


def cases() -> Iterator[Case]:
    add = {"residual": True}
    for n, c, dtype in SHAPES:
        size = f"N={n} C={c} {'f32' if dtype == torch.float32 else 'bf16'}"
        z = torch.randn(n, n, c, device="cuda", dtype=dtype)
        s = torch.randn(n, SINGLE, device="cuda")
        tokens = torch.ones(n, dtype=torch.bool, device="cuda")

        inputs = {"x": z, **_feed_forward(c)}
        yield _case(f"pair transition {size}", "transition", inputs, add, transition)
        # Boltz-2 keeps z and the whole single track in f32.
        track: Attrs = {**add, "precision": "exact" if dtype == torch.float32 else "default"}
        inputs = {"x": s, **_feed_forward(SINGLE)}
        yield _case(f"single transition {size}", "transition", inputs, track, transition)
        inputs = {"z": z, **_weights(norm=(c,), proj=(SINGLE_HEADS, c))}
        yield _case(f"pair bias {size}", "pair_bias", inputs, {"out_dtype": "bf16"}, pair_bias)
        inputs = {"x": s, "z": z, "mask": tokens, **_heads(SINGLE)}
        inputs |= _weights(pair_norm=(c,), bias_proj=(SINGLE_HEADS, c))
        yield _case(f"single attention {size}", "attention_pair_bias", inputs, track, single)
        inputs = {"x": z, "mask": tokens & tokens[:, None], **_heads(c)}
        inputs |= _weights(bias_proj=(c // 32, c))
        for node, layer in (("starting", starting), ("ending", ending)):
            attrs: Attrs = {**add, "node": node}
            yield _case(f"{node} node {size}", "triangle_attention", inputs, attrs, layer)
        parts = {
            node: _heads(c) | _weights(bias_proj=(c // 32, c)) for node in ("starting", "ending")
        }
        parts["transition"] = _feed_forward(c)
        inputs = {"x": z, "mask": inputs["mask"]}
        inputs |= {f"{part}.{name}": w for part in parts for name, w in parts[part].items()}
        yield _case(f"attention block {size}", "triangle_attention_block", inputs, {}, block)
