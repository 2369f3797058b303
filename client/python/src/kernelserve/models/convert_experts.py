"""Saves the routers and the experts of a language model's checkpoint as models for a server."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from kernelserve import _dtypes, _model_folder
from kernelserve._dtypes import Array, DType
from kernelserve._errors import Error, InvalidArgument
from kernelserve._steps import Input, Step
from kernelserve.models import experts, pretrained, stacks
from kernelserve.models.config import Config, Experts
from kernelserve.models.stacks import Stack, State


def _shard(text: str, count: int) -> range:
    found = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
    index, shards = map(int, found.groups()) if found else (0, 0)
    if not index < shards <= count:
        raise InvalidArgument(
            f"--shard is {text!r}; expected I/N, with I from 0 to N-1, and N at most {count}"
        )
    return range(count * index // shards, count * (index + 1) // shards)


def _read(state: State, inputs: dict[str, Stack], dtype: DType) -> dict[str, Array]:
    def whole(stack: Stack) -> Array:
        first, *rest = stack.pieces(state)
        joined = np.concatenate([first, *rest]) if rest else first
        return joined.astype(dtype if stack.dtype is None else stack.dtype, copy=False)

    return {name: whole(stack) for name, stack in inputs.items()}


def _save_layer(
    folder: Path, layer: int, mixture: Experts, tensors: dict[str, dict[str, Array]]
) -> None:
    router = tensors["router"]["weight"]
    x, choices = Input("x", router.dtype, [-1, router.shape[1]]), [-1, mixture.routing["k"]]
    logits = Step("fused_linear", {"x": x, **tensors["router"]}, out_dtype="f32", label="router")
    route = Step(
        mixture.router, {"logits": logits, **tensors["route"]}, label="route", **mixture.routing
    )
    outputs = {name: route[name] for name in ("ids", "weights")}
    _model_folder.save_steps([logits, route], outputs, folder / f"router-{layer}", batch_axis=0)
    inputs = {
        "x": x,
        "ids": Input("ids", "i32", choices),
        "weights": Input("weights", "f32", choices),
    }
    mixed = Step("moe", {**inputs, **tensors["experts"]}, label="experts", **mixture.activation)
    _model_folder.save_steps([mixed], {"out": mixed}, folder / f"experts-{layer}", batch_axis=0)


def _convert(options: argparse.Namespace) -> None:
    saved, state = pretrained.find(options.checkpoint, options.revision)
    config = Config.of(saved)
    if not (mixture := config.experts) or not mixture.layers:
        raise InvalidArgument(f"this {config.family} model has no experts")
    held = _shard(options.shard, mixture.count)
    if others := set(options.layers or ()).difference(mixture.layers):
        raise InvalidArgument(
            f"layer {min(others)} has no experts; those that do are {mixture.layers}"
        )
    layouts = {
        layer: experts.layout(config, mixture, state, f"model.layers.{layer}", held)
        for layer in options.layers or mixture.layers
    }
    stacks.require(
        state, (s for each in layouts.values() for step in each.values() for s in step.values())
    )
    for layer, layout in layouts.items():
        dtype = _dtypes.parse(options.dtype)
        _save_layer(
            options.folder,
            layer,
            mixture,
            {label: _read(state, inputs, dtype) for label, inputs in layout.items()},
        )
        print(f"Saved router-{layer}, and experts {held[0]} to {held[-1]} as experts-{layer}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("kernelserve-convert-experts", description=__doc__)
    add = parser.add_argument
    add("checkpoint", help="a folder that transformers saved, or a name on the Hugging Face hub")
    add("folder", type=Path, help="for `kernelserve serve --models`")
    add("--shard", default="0/1", metavar="I/N", help="only part I of N equal runs of experts")
    add("--layers", type=int, nargs="+", metavar="LAYER", help="by default, all that have experts")
    add(
        "--dtype",
        choices=["bf16", "f16", "f32"],
        default="bf16",
        help="of x and unquantised weights",
    )
    add("--revision", help="a branch, tag or commit, for a hub name")
    options = parser.parse_args(arguments)
    try:
        _convert(options)
    except (Error, OSError) as error:
        sys.exit(f"cannot convert {options.checkpoint}: {error}")


if __name__ == "__main__":
    main()
