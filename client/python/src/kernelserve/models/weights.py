"""Which tensors of a checkpoint each step of a decoder takes, and their way to the server."""

import math
from collections.abc import Mapping

from tqdm.auto import tqdm

from kernelserve import _arrays, _dtypes
from kernelserve._client import Client
from kernelserve._dtypes import DType
from kernelserve._errors import InvalidArgument
from kernelserve._tensor import ResidentTensor
from kernelserve.models.config import Config

# By a step's label and its input's name. `_Parts` are stacked along their rows to make the input.
Weights = dict[str, dict[str, ResidentTensor]]
_Parts = dict[str, tuple[int, ...]]
_Layout = dict[str, dict[str, _Parts]]

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def _linear(config: Config, module: str, columns: int, **rows: int) -> dict[str, _Parts]:
    inputs: dict[str, _Parts] = {
        "weight": {f"{module}.{name}.weight": (count, columns) for name, count in rows.items()}
    }
    if config.biased.issuperset(rows):
        inputs["bias"] = {f"{module}.{name}.bias": (count,) for name, count in rows.items()}
    return inputs


def _norm(module: str, size: int, input_name: str = "norm_weight") -> dict[str, _Parts]:
    return {input_name: {f"{module}.weight": (size,)}}


def _attention_layout(config: Config, layer: str) -> _Layout:
    module, hidden, size = f"{layer}.self_attn", config.hidden, config.head_size
    q, kv = config.q_heads * size, config.kv_heads * size
    head_norms = _norm(f"{module}.q_norm", size, "q_norm_weight")
    head_norms |= _norm(f"{module}.k_norm", size, "k_norm_weight")
    return {
        "qkv": _norm(f"{layer}.input_layernorm", hidden)
        | _linear(config, module, hidden, q_proj=q, k_proj=kv, v_proj=kv),
        "rope": head_norms if config.has_head_norms else {},
        "o": _linear(config, module, q, o_proj=hidden),
    }


def _mlp_layout(config: Config, layer: str) -> _Layout:
    module, hidden, inner = f"{layer}.mlp", config.hidden, config.intermediate
    return {
        "gate_up": _norm(f"{layer}.post_attention_layernorm", hidden)
        | _linear(config, module, hidden, gate_proj=inner, up_proj=inner),
        "down": _linear(config, module, inner, down_proj=hidden),
    }


def _layout(config: Config, state: Mapping[str, object]) -> _Layout:
    embedding, head = _EMBEDDING, _HEAD
    if config.is_tied and _HEAD not in state:
        head = embedding
    elif config.is_tied and _EMBEDDING not in state:
        embedding = head
    shape = (config.vocabulary, config.hidden)
    layout: _Layout = {"embedding": {"weight": {embedding: shape}}}
    for index in range(len(config.windows)):
        layer = f"model.layers.{index}"
        for step, inputs in (_attention_layout(config, layer) | _mlp_layout(config, layer)).items():
            layout[f"layers.{index}.{step}"] = inputs
    layout["head"] = _norm("model.norm", config.hidden) | {"weight": {head: shape}}
    return layout


def _read(state: Mapping[str, object], name: str, shape: tuple[int, ...]) -> _dtypes.Array:
    array = _arrays.to_numpy(state[name], repr(name))
    if array.shape != shape:
        raise InvalidArgument(
            f"the checkpoint's {name!r} is {list(array.shape)}, and its configuration"
            f" asks for {list(shape)}"
        )
    if array.dtype not in _dtypes.FLOATING:
        raise InvalidArgument(
            f"the checkpoint's {name!r} is {array.dtype}; Decoder takes f32, f16 or bf16 weights"
        )
    return array


def _stack(client: Client, arrays: list[_dtypes.Array], dtype: DType | None) -> ResidentTensor:
    """The device joins them far faster than the host would."""
    pieces = {f"x{index}": client.put(array, dtype) for index, array in enumerate(arrays)}
    return client.run("concat", pieces, keep=True)["out"] if arrays[1:] else pieces["x0"]


def upload(
    client: Client, config: Config, state: Mapping[str, object], dtype: DType | None, progress: bool
) -> Weights:
    """Without `dtype`, every weight takes the embedding's."""
    layout = _layout(config, state)
    wanted = {tuple(parts): parts for inputs in layout.values() for parts in inputs.values()}
    if missing := [name for names in wanted for name in names if name not in state]:
        more = f", nor {len(missing) - 1} more of its tensors" if missing[1:] else ""
        raise InvalidArgument(f"the checkpoint has no {missing[0]!r}{more}")
    total = sum(math.prod(shape) for parts in wanted.values() for shape in parts.values())
    loaded: dict[tuple[str, ...], ResidentTensor] = {}
    try:
        with tqdm(
            desc="Loading", total=total, unit=" weights", unit_scale=True, disable=not progress
        ) as bar:
            for names, parts in wanted.items():
                loaded[names] = _stack(
                    client, [_read(state, *part) for part in parts.items()], dtype
                )
                dtype = loaded[names].dtype
                bar.update(math.prod(loaded[names].shape))
    except BaseException:
        loaded.clear()  # Or the traceback would hold them on the device.
        raise
    return {
        label: {name: loaded[tuple(parts)] for name, parts in inputs.items()}
        for label, inputs in layout.items()
    }
