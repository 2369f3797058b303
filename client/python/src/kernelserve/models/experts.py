"""The tensors of a layer's router and experts, under the names of each family's checkpoints."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from kernelserve._dtypes import Array
from kernelserve.models import stacks
from kernelserve.models.config import Config, Experts
from kernelserve.models.stacks import Layout, Stack, State, floating, matrix


def _joined(experts: int, each: int, arrays: Iterator[Array]) -> Array:
    """Joins `each` matrices for every expert, and holds only one of them beside the result."""
    first = next(arrays)
    whole = np.empty((experts * each, *first.shape), first.dtype)
    whole[0] = first
    for index, array in enumerate(arrays, 1):
        whole[index] = array
    return whole.reshape(experts, -1, first.shape[-1])


def _taken(
    held: range, arrays: Iterator[Array], transposed: bool = False, interleaved: bool = False
) -> Array:
    """Takes from a tensor of all experts. `moe` wants the gate's rows before the others."""
    taken = next(arrays)[held.start : held.stop]
    if transposed:
        taken = taken.swapaxes(1, 2)
    if interleaved:
        taken = np.concatenate([taken[:, 0::2], taken[:, 1::2]], axis=1)
    return np.ascontiguousarray(taken)


def _gpt_oss(
    state: State, key: str, name: str, shape: tuple[int, int, int], held: range
) -> dict[str, Stack]:
    count, rows, columns = shape
    take = partial(_taken, held, interleaved=name == "gate_up")
    inputs = {f"{name}_bias": floating({f"{key}_bias": (count, rows)}, take)}
    if f"{key}_blocks" in state or f"{key}_scales" in state:
        return inputs | stacks.mxfp4(f"w_{name}", key, shape, take)
    transposed = floating({key: (count, columns, rows)}, partial(take, transposed=True))
    return inputs | {f"w_{name}": transposed}


def _matrices(
    config: Config, experts: Experts, state: State, block: str, held: range
) -> dict[str, Stack]:
    hidden, inner = config.hidden, experts.intermediate
    is_mixtral = config.family == "mixtral"
    gate, up, down = ("w1", "w3", "w2") if is_mixtral else ("gate_proj", "up_proj", "down_proj")
    inputs: dict[str, Stack] = {}
    for name, own, (rows, columns) in [
        ("gate_up", [gate, up], (inner, hidden)),
        ("down", [down], (hidden, inner)),
    ]:
        key, shape = f"{block}.experts.{name}_proj", (experts.count, len(own) * rows, columns)
        if config.family == "gpt_oss":
            inputs |= _gpt_oss(state, key, name, shape, held)
        elif key in state:  # As transformers 5 holds them in memory.
            inputs |= matrix(state, f"w_{name}", {key: shape}, partial(_taken, held))
        else:
            keys = [f"{block}.experts.{index}.{each}.weight" for index in held for each in own]
            join = partial(_joined, len(held), len(own))
            inputs |= matrix(state, f"w_{name}", dict.fromkeys(keys, (rows, columns)), join)
    return inputs


def _shared(config: Config, inner: int, state: State, module: str) -> dict[str, Stack]:
    gate_up = {f"{module}.{name}_proj.weight": (inner, config.hidden) for name in ("gate", "up")}
    down = {f"{module}.down_proj.weight": (config.hidden, inner)}
    return matrix(state, "shared_gate_up", gate_up) | matrix(state, "shared_down", down)


def layout(config: Config, experts: Experts, state: State, layer: str, held: range) -> Layout:
    """The steps `router`, `route` and `experts`. The shared expert goes with expert 0."""
    block = f"{layer}.block_sparse_moe"
    if f"{block}.gate.weight" not in state:
        block = f"{layer}.mlp"
    module = f"{block}.router" if config.family == "gpt_oss" else f"{block}.gate"
    router = {"weight": floating({f"{module}.weight": (experts.count, config.hidden)})}
    if config.family == "gpt_oss":
        router["bias"] = floating({f"{module}.bias": (experts.count,)})
    route = {}
    if experts.router == "topk_sigmoid":
        route["bias"] = floating(
            {f"{module}.e_score_correction_bias": (experts.count,)}, dtype=stacks.F32
        )
    inputs = _matrices(config, experts, state, block, held)
    if experts.shared and 0 in held:
        inputs |= _shared(config, experts.shared, state, f"{block}.shared_experts")
    return {"router": router, "route": route, "experts": inputs}
