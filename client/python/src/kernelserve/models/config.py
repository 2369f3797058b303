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
_YARN = {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096}
_FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "qwen3_moe": {"num_key_value_heads": 4, "sliding_window": 4096},
    "mixtral": {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
    "gpt_oss": {"num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128}
    | {"rms_norm_eps": 1e-5, "attention_bias": True, "swiglu_alpha": 1.702, "swiglu_limit": 7}
    | {"rope_theta": 150_000, "rope_parameters": _YARN | {"truncate": False}},
    "deepseek_v3": {"q_lora_rank": 1536, "rope_interleave": True, "first_k_dense_replace": 3}
    | {"n_shared_experts": 1, "n_group": 8, "topk_group": 4}
    | {"norm_topk_prob": True, "routed_scaling_factor": 2.5, "scoring_func": "sigmoid"},
}
# The name of the number of experts. Version 5 may save any of them as `num_local_experts`.
_EXPERTS = {"qwen3_moe": "num_experts", "deepseek_v3": "n_routed_experts"}
_EXPERTS |= dict.fromkeys(["mixtral", "gpt_oss"], "num_local_experts")
_GATES = {"silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh"}


@dataclass(frozen=True)
class Experts:
    layers: list[int]  # Any others have a dense MLP.
    count: int
    intermediate: int
    shared: int  # The shared expert's intermediate size, or 0.
    router: str  # The operator that chooses.
    routing: dict[str, Any]  # Its attributes.
    activation: dict[str, Any]  # Those of `moe`.


@dataclass(frozen=True)
class Latent:
    """The sizes of multi-head latent attention."""

    q_rank: int  # 0 where the queries have one projection.
    kv_rank: int
    plain: int  # The part of a head's query and key that does not rotate.
    rotary: int
    value: int
    scale: float
    interleaved: bool


@dataclass(frozen=True)
class Config:
    family: str
    vocabulary: int
    hidden: int
    intermediate: int
    q_heads: int
    kv_heads: int
    head_size: int  # This and `kv_heads` are the cache's, also where that is latent.
    windows: list[int | None]  # For each layer, the keys that a token sees, or None for all.
    eps: float
    gate: str
    biased: frozenset[str]  # The projections that have a bias.
    has_head_norms: bool
    is_tied: bool
    rope: dict[str, Any]  # As transformers 5 names its fields.
    eos: Any
    experts: Experts | None
    latent: Latent | None

    @staticmethod
    def of(saved: Mapping[str, Any]) -> "Config":
        family = choice(saved, "model_type", _FAMILIES)
        _check_quantization(saved.get("quantization_config"))
        fields = {**_DEFAULTS, **_FAMILIES[family], **saved}
        hidden, q_heads = _count(fields, "hidden_size"), _count(fields, "num_attention_heads")
        latent = _latent(fields) if family == "deepseek_v3" else None
        head_size = _count(fields, "head_dim", hidden // q_heads)
        return Config(
            family=family,
            vocabulary=_count(fields, "vocab_size"),
            hidden=hidden,
            intermediate=_count(fields, "intermediate_size"),
            q_heads=q_heads,
            kv_heads=1 if latent else _count(fields, "num_key_value_heads", q_heads),
            head_size=latent.kv_rank + latent.rotary if latent else head_size,
            windows=_windows(fields, family),
            eps=number(fields, "rms_norm_eps"),
            gate=_GATES[choice(fields, "hidden_act", _GATES)],
            biased=_biased(fields, family),
            has_head_norms=family in ("qwen3", "qwen3_moe"),
            is_tied=flag(fields, "tie_word_embeddings"),
            rope=_rope(fields),
            eos=fields.get("eos_token_id"),
            experts=_experts(fields, family) if family in _EXPERTS else None,
            latent=latent,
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


def flag(fields: Mapping[str, Any], name: str, default: bool = False) -> bool:
    """The text "false" would count as true."""
    if (value := fields.get(name, default)) not in (None, False, True):
        raise InvalidArgument(f"the configuration's {name} is {value!r}; expected true or false")
    return bool(value)


def _count_or_zero(fields: Mapping[str, Any], name: str) -> int:
    return _count(fields, name) if fields.get(name) else 0


def _at_most(fields: Mapping[str, Any], name: str, most: int, default: int | None = None) -> int:
    if (value := _count(fields, name, default)) > most:
        raise InvalidArgument(f"the configuration's {name} is {value}; expected at most {most}")
    return value


def _groups(fields: Mapping[str, Any], experts: int) -> dict[str, int]:
    """A server would refuse bad ones too, but only after a long upload or conversion."""
    groups = _at_most(fields, "n_group", max(experts // 2, 1), 1)
    if experts % groups:
        raise InvalidArgument(
            f"the configuration's n_group is {groups}, which does not divide its {experts} experts"
        )
    kept = _at_most(fields, "topk_group", groups, groups)
    _at_most(fields, "num_experts_per_tok", experts // groups * kept)
    return {"groups": groups, "topk_groups": kept}


def _check_quantization(given: Any) -> None:
    if not given:
        return
    fields = given if isinstance(given, Mapping) else {}
    method, blocks = fields.get("quant_method"), fields.get("weight_block_size")
    if method != "mxfp4" and (method != "fp8" or blocks not in ([128, 128], (128, 128))):
        raise InvalidArgument(
            f"the model is quantised with the method {method!r} and the blocks {blocks!r};"
            " Decoder takes mxfp4, and fp8 in blocks of [128, 128]"
        )


def _experts(fields: Mapping[str, Any], family: str) -> Experts:
    choice(fields, "hidden_act", {"silu": None, "swish": None})
    layers = list(range(_count(fields, "num_hidden_layers")))
    count = _count(fields, _EXPERTS[family], fields.get("num_local_experts"))
    routing: dict[str, Any] = {"k": _at_most(fields, "num_experts_per_tok", count)}
    if family in ("mixtral", "gpt_oss"):
        activation: dict[str, Any] = {}
        if family == "gpt_oss":
            activation = {name: number(fields, name) for name in ("swiglu_alpha", "swiglu_limit")}
            activation["activation"] = "clamped_swiglu"
        inner = _count(fields, "intermediate_size")
        return Experts(layers, count, inner, 0, "topk_softmax", routing, activation)
    inner = _count(fields, "moe_intermediate_size")
    routing["renormalize"] = flag(fields, "norm_topk_prob")
    if family == "qwen3_moe":
        step, dense = _count(fields, "decoder_sparse_step", 1), fields.get("mlp_only_layers") or []
        if not isinstance(dense, list):
            raise InvalidArgument(
                f"the configuration's mlp_only_layers is {dense!r}; expected a list"
            )
        layers = [layer for layer in layers[step - 1 :: step] if layer not in dense]
        return Experts(layers, count, inner, 0, "topk_softmax", routing, {})
    routing |= _groups(fields, count) | {"scale": number(fields, "routed_scaling_factor")}
    choice(fields, "scoring_func", {"sigmoid": None})
    layers = layers[_count_or_zero(fields, "first_k_dense_replace") :]
    shared = inner * _count_or_zero(fields, "n_shared_experts")
    return Experts(layers, count, inner, shared, "topk_sigmoid", routing, {})


def _latent(fields: Mapping[str, Any]) -> Latent:
    plain, rotary = _count(fields, "qk_nope_head_dim"), _count(fields, "qk_rope_head_dim")
    scale, rope = (plain + rotary) ** -0.5, _rope(fields)
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):
        scale *= yarn_gain(number(rope, "factor"), number(rope, "mscale_all_dim")) ** 2
    return Latent(
        q_rank=_count_or_zero(fields, "q_lora_rank"),
        kv_rank=_count(fields, "kv_lora_rank"),
        plain=plain,
        rotary=rotary,
        value=_count(fields, "v_head_dim"),
        scale=scale,
        interleaved=flag(fields, "rope_interleave"),
    )


def yarn_gain(factor: float, weight: float = 1) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _windows(fields: Mapping[str, Any], family: str) -> list[int | None]:
    layers = _count(fields, "num_hidden_layers")
    is_used = family in ("mistral", "mixtral", "gpt_oss") or (
        family.startswith("qwen") and flag(fields, "use_sliding_window")
    )
    if not is_used or fields.get("sliding_window") is None:
        return [None] * layers
    window = _count(fields, "sliding_window")
    if (kinds := fields.get("layer_types")) is None:
        first = fields["max_window_layers"] if family in ("qwen2", "qwen3") else 0
        step = 2 if family == "gpt_oss" else 1
        return [window if layer >= first and layer % step == 0 else None for layer in range(layers)]
    by_kind = {"full_attention": None, "sliding_attention": window}
    if not isinstance(kinds, list) or len(kinds) != layers:
        raise InvalidArgument(f"the configuration's layer_types must list all {layers} layers")
    return [by_kind[choice({"layer type": kind}, "layer type", by_kind)] for kind in kinds]


def _biased(fields: Mapping[str, Any], family: str) -> frozenset[str]:
    names = list(_QKV) if family == "qwen2" else []
    if family not in ("mistral", "mixtral", "qwen2") and flag(fields, "attention_bias"):
        names += ["q_a_proj", "kv_a_proj_with_mqa"] if family == "deepseek_v3" else _QKV
        names.append("o_proj")
    if family == "llama" and flag(fields, "mlp_bias"):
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
