"""A decoder's architecture, from the config.json that transformers 4 or 5 saves."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kernelserve._errors import InvalidArgument

_QKV = ("q_proj", "k_proj", "v_proj")
_QWEN = {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
# What transformers takes for a field that the file leaves out, for all and for each `model_type`.
_DEFAULTS = {"rms_norm_eps": 1e-6, "hidden_act": "silu", "rope_theta": 10_000}
_FAMILIES: dict[str, dict[str, int]] = {
    "llama": {},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
_GATES = {"silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh"}


@dataclass(frozen=True)
class Config:
    vocabulary: int
    hidden: int
    intermediate: int
    q_heads: int
    kv_heads: int
    head_size: int
    windows: list[int | None]  # For each layer, the keys that a token sees, or None for all.
    eps: float
    gate: str
    biased: frozenset[str]  # The projections that have a bias.
    has_head_norms: bool
    is_tied: bool
    rope: dict[str, Any]  # As transformers 5 names its fields.
    eos: Any

    @staticmethod
    def of(saved: Mapping[str, Any]) -> "Config":
        family = choice(saved, "model_type", _FAMILIES)
        if saved.get("quantization_config"):
            raise InvalidArgument("the model is quantised; Decoder takes f32, f16 or bf16 weights")
        fields = {**_DEFAULTS, **_FAMILIES[family], **saved}
        hidden, q_heads = _count(fields, "hidden_size"), _count(fields, "num_attention_heads")
        return Config(
            vocabulary=_count(fields, "vocab_size"),
            hidden=hidden,
            intermediate=_count(fields, "intermediate_size"),
            q_heads=q_heads,
            kv_heads=_count(fields, "num_key_value_heads", q_heads),
            head_size=_count(fields, "head_dim", hidden // q_heads),
            windows=_windows(fields, family),
            eps=number(fields, "rms_norm_eps"),
            gate=_GATES[choice(fields, "hidden_act", _GATES)],
            biased=_biased(fields, family),
            has_head_norms=family == "qwen3",
            is_tied=bool(fields.get("tie_word_embeddings")),
            rope=_rope(fields),
            eos=fields.get("eos_token_id"),
        )


def choice(fields: Mapping[str, Any], name: str, known: Mapping[str, object]) -> str:
    value = fields.get(name)
    if not isinstance(value, str) or value not in known:
        raise InvalidArgument(
            f"the configuration's {name} is {value!r}; Decoder takes {', '.join(known)}"
        )
    return value


def number(fields: Mapping[str, Any], name: str, default: float | None = None) -> float:
    value = default if fields.get(name) is None else fields[name]
    if not (isinstance(value, int | float) and 0 < value < math.inf):
        raise InvalidArgument(
            f"the configuration's {name} is {value!r}; expected a positive number"
        )
    return value


def _count(fields: Mapping[str, Any], name: str, default: int | None = None) -> int:
    if (value := number(fields, name, default)) % 1:
        raise InvalidArgument(f"the configuration's {name} is {value!r}; expected a whole number")
    return int(value)


def _windows(fields: Mapping[str, Any], family: str) -> list[int | None]:
    layers = _count(fields, "num_hidden_layers")
    is_used = family == "mistral" or (family != "llama" and fields.get("use_sliding_window"))
    if not is_used or fields["sliding_window"] is None:
        return [None] * layers
    window = _count(fields, "sliding_window")
    if (kinds := fields.get("layer_types")) is None:
        first = 0 if family == "mistral" else fields["max_window_layers"]
        return [window if layer >= first else None for layer in range(layers)]
    by_kind = {"full_attention": None, "sliding_attention": window}
    if not isinstance(kinds, list) or len(kinds) != layers:
        raise InvalidArgument(f"the configuration's layer_types must list all {layers} layers")
    return [by_kind[choice({"layer type": kind}, "layer type", by_kind)] for kind in kinds]


def _biased(fields: Mapping[str, Any], family: str) -> frozenset[str]:
    names = list(_QKV) if family == "qwen2" else []
    if family in ("llama", "qwen3") and fields.get("attention_bias"):
        names += [*_QKV, "o_proj"]
    if family == "llama" and fields.get("mlp_bias"):
        names += ["gate_proj", "up_proj", "down_proj"]
    return frozenset(names)


def _rope(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Version 4 keeps `rope_theta` beside `rope_scaling`, and 5 has both in `rope_parameters`."""
    given = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    if not isinstance(given, Mapping) or any(isinstance(v, Mapping) for v in given.values()):
        raise InvalidArgument(f"the configuration's rotary parameters are {given!r}")
    longest = fields.get("max_position_embeddings")
    rope = {
        "rope_type": given.get("type", "default"),
        "rope_theta": fields["rope_theta"],
        "max_position_embeddings": longest,
        "original_max_position_embeddings": longest,
        **given,
    }
    if original := fields.get("original_max_position_embeddings"):
        rope["original_max_position_embeddings"] = original
    if number({**fields, **given}, "partial_rotary_factor", 1) != 1:
        raise InvalidArgument("Decoder takes no partial_rotary_factor other than 1")
    return rope
