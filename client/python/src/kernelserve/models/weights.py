"""Which tensors of a checkpoint each step of a decoder takes, and their way to the server."""

from functools import partial

import numpy as np
from tqdm.auto import tqdm

from kernelserve._client import Client
from kernelserve._dtypes import Array, DType
from kernelserve._tensor import ResidentTensor
from kernelserve.models import experts, stacks
from kernelserve.models.config import Config, Latent
from kernelserve.models.stacks import Layout, Stack, State, floating, matrix

Weights = dict[str, dict[str, ResidentTensor]]  # By a step's label and its input's name.

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def _linear(
    config: Config, state: State, module: str, columns: int, **rows: int
) -> dict[str, Stack]:
    shapes = {f"{module}.{name}.weight": (count, columns) for name, count in rows.items()}
    inputs = matrix(state, "weight", shapes)
    if config.biased.issuperset(rows):
        inputs["bias"] = floating({f"{module}.{name}.bias": (n,) for name, n in rows.items()})
    return inputs


def _norm(module: str, size: int, input_name: str = "norm_weight") -> dict[str, Stack]:
    return {input_name: floating({f"{module}.weight": (size,)})}


def _attention_layout(config: Config, state: State, layer: str) -> Layout:
    module, hidden, size = f"{layer}.self_attn", config.hidden, config.head_size
    q, kv = config.q_heads * size, config.kv_heads * size
    head_norms = _norm(f"{module}.q_norm", size, "q_norm_weight")
    head_norms |= _norm(f"{module}.k_norm", size, "k_norm_weight")
    sinks = {"sinks": floating({f"{module}.sinks": (config.q_heads,)}, dtype=stacks.F32)}
    return {
        "qkv": _norm(f"{layer}.input_layernorm", hidden)
        | _linear(config, state, module, hidden, q_proj=q, k_proj=kv, v_proj=kv),
        "rope": head_norms if config.has_head_norms else {},
        "attention": sinks if config.family == "gpt_oss" else {},
        "o": _linear(config, state, module, q, o_proj=hidden),
    }


def _key_absorber(latent: Latent, kv_b: Array) -> Array:
    """For each head, the map from a query to the cache's space. It keeps the part that rotates."""
    keys = kv_b.reshape(-1, latent.plain + latent.value, latent.kv_rank)[:, : latent.plain]
    absorber = np.pad(keys, [(0, 0), (0, latent.rotary), (0, latent.rotary)])
    absorber[:, latent.plain :, latent.kv_rank :] = np.eye(latent.rotary)
    return absorber


def _value_expander(latent: Latent, kv_b: Array) -> Array:
    values = kv_b.reshape(-1, latent.plain + latent.value, latent.kv_rank)[:, latent.plain :]
    return values.swapaxes(1, 2)


def _latent_layout(config: Config, latent: Latent, state: State, layer: str) -> Layout:
    module, hidden, heads = f"{layer}.self_attn", config.hidden, config.q_heads
    linear, q = partial(_linear, config, state, module), heads * (latent.plain + latent.rotary)
    kv_b_shape = (heads * (latent.plain + latent.value), latent.kv_rank)
    kv_b = partial(stacks.dequantized, state, f"{module}.kv_b_proj.weight", kv_b_shape)
    layout = {"norm": _norm(f"{layer}.input_layernorm", hidden, "weight")}
    if latent.q_rank:
        layout["q_a"] = linear(hidden, q_a_proj=latent.q_rank)
        layout["q"] = _norm(f"{module}.q_a_layernorm", latent.q_rank)
        layout["q"] |= linear(latent.q_rank, q_b_proj=q)
    else:
        layout["q"] = linear(hidden, q_proj=q)
    return layout | {
        "absorb": {"b": kv_b(partial(_key_absorber, latent))},
        "kv": linear(hidden, kv_a_proj_with_mqa=config.head_size),
        "kv_norm": _norm(f"{module}.kv_a_layernorm", latent.kv_rank, "weight"),
        "rope": {},
        "attention": {},
        "expand": {"b": kv_b(partial(_value_expander, latent))},
        "o": linear(heads * latent.value, o_proj=hidden),
    }


def _mlp_layout(config: Config, state: State, layer: str, index: int) -> Layout:
    module, hidden, inner = f"{layer}.mlp", config.hidden, config.intermediate
    norm = partial(_norm, f"{layer}.post_attention_layernorm", hidden)
    if (mixture := config.experts) and index in mixture.layers:
        routed = experts.layout(config, mixture, state, layer, range(mixture.count))
        return {"mlp_norm": norm("weight")} | routed
    return {
        "gate_up": norm() | _linear(config, state, module, hidden, gate_proj=inner, up_proj=inner),
        "down": _linear(config, state, module, inner, down_proj=hidden),
    }


def _layout(config: Config, state: State) -> Layout:
    embedding, head = _EMBEDDING, _HEAD
    if config.is_tied and _HEAD not in state:
        head = embedding
    elif config.is_tied and _EMBEDDING not in state:
        embedding = head
    shape = (config.vocabulary, config.hidden)
    layout = {"embedding": {"weight": floating({embedding: shape})}}
    for index in range(len(config.windows)):
        layer = f"model.layers.{index}"
        if config.latent:
            steps = _latent_layout(config, config.latent, state, layer)
        else:
            steps = _attention_layout(config, state, layer)
        for step, inputs in (steps | _mlp_layout(config, state, layer, index)).items():
            layout[f"layers.{index}.{step}"] = inputs
    layout["head"] = _norm("model.norm", config.hidden) | matrix(state, "weight", {head: shape})
    return layout


def _join(client: Client, arrays: list[Array], dtype: DType | None) -> ResidentTensor:
    """The device joins them far faster than the host would."""
    pieces = {f"x{index}": client.put(array, dtype) for index, array in enumerate(arrays)}
    return client.run("concat", pieces, keep=True)["out"] if arrays[1:] else pieces["x0"]


def upload(
    client: Client, config: Config, state: State, dtype: DType | None, progress: bool
) -> Weights:
    """Without `dtype`, every weight that is not quantised takes the embedding's."""
    layout = _layout(config, state)
    wanted = dict.fromkeys(stack for inputs in layout.values() for stack in inputs.values())
    stacks.require(state, wanted)
    total = sum(stack.size for stack in wanted)
    loaded: dict[Stack, ResidentTensor] = {}
    try:
        with tqdm(
            desc="Loading", total=total, unit=" weights", unit_scale=True, disable=not progress
        ) as bar:
            for stack in wanted:
                own = dtype if stack.dtype is None else stack.dtype
                loaded[stack] = _join(client, stack.pieces(state), own)
                dtype = loaded[stack].dtype if dtype is None else dtype
                bar.update(stack.size)
    except BaseException:
        loaded.clear()  # Or the traceback would hold them on the device.
        raise
    return {
        label: {name: loaded[stack] for name, stack in inputs.items()}
        for label, inputs in layout.items()
    }
