"""Converts the Pairformer of a Boltz, Protenix, OpenFold3 or AlphaFold 3 checkpoint to a model."""

import argparse
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from kernelserve import _arrays, _dtypes, _model_folder
from kernelserve._dtypes import Array
from kernelserve._errors import Error, InvalidArgument
from kernelserve._files import reading
from kernelserve._steps import Input
from kernelserve.models import checkpoint_files, pairformer
from kernelserve.models import pairformer_names as names
from kernelserve.models.checkpoint_files import Readers
from kernelserve.models.pairformer import Sublayer
from kernelserve.models.pairformer_names import Library, State

_HAIKU_LEAF = re.compile(r"\.(weights|scale|offset)$")
_HAIKU_OUT_FIRST = re.compile(r"pair_attention\d\.(q_projection|k_projection|gating_query)\.")


class _Stack(NamedTuple):
    library: Library
    prefixes: list[str]  # Each block's. Haiku's blocks are the first axis of each parameter.
    depth: int


def _as_pytorch_name(name: str) -> str:
    name = re.sub("[/:]+", ".", name)
    return _HAIKU_LEAF.sub(lambda leaf: ".bias" if leaf[1] == "offset" else ".weight", name)


def _read(readers: Readers, name: str) -> Array:
    with reading(f"the checkpoint's {name!r}"):
        array = _arrays.to_numpy(readers[name](), repr(name))
    if array.dtype not in (*_dtypes.FLOATING, "float64"):
        raise InvalidArgument(f"the checkpoint's {name!r} is {array.dtype}, which is not floating")
    return array


def _find_stacks(readers: Readers) -> dict[str, _Stack]:
    stacks: dict[str, _Stack] = {}
    for library in (names.BOLTZ2, names.PROTENIX, names.OPENFOLD3):
        pattern = re.compile(
            rf"(|.*\.)(layers|blocks)\.(\d{{1,4}})\.{re.escape(names.marker(library))}"
        )
        for found in sorted(filter(None, map(pattern.fullmatch, readers)), key=lambda m: int(m[3])):
            blocks = [f"{found[1]}{found[2]}.{index}." for index in range(int(found[3]) + 1)]
            stacks[found[1].rstrip(".")] = _Stack(library, blocks, len(blocks))
    marker = names.marker(names.ALPHAFOLD3)
    for name in readers:
        if name.endswith(marker) and (norm := _read(readers, name)).ndim == 2:
            prefix = name.removesuffix(marker)
            stacks[prefix.rstrip(".")] = _Stack(names.ALPHAFOLD3, [prefix], len(norm))
    return stacks


def _choose(stacks: dict[str, _Stack], wanted: str | None) -> str:
    if not stacks:
        raise InvalidArgument("it has no Pairformer of Boltz, Protenix, OpenFold3 or AlphaFold 3")
    if wanted is None:
        # Boltz-1's confidence module has a stack as deep as the trunk's.
        trunks = {name: s.depth for name, s in stacks.items() if "confidence" not in name}
        deepest = [name for name, depth in trunks.items() if depth == max(trunks.values())]
        if len(deepest) == 1:
            return deepest[0]
    elif (name := _as_pytorch_name(wanted)) in stacks:
        return name
    listed = "".join(f"\n  {name!r}, of {stack.depth} blocks" for name, stack in stacks.items())
    raise InvalidArgument(f"choose one of the checkpoint's stacks with --stack:{listed}")


def _from_haiku(name: str, array: Array) -> Array:
    """Heads have an axis of their own there, and most matrices are [in,out]."""
    if array.ndim == 1 or name.endswith(".bias"):
        return array.reshape(-1)
    if _HAIKU_OUT_FIRST.match(name):
        return array.reshape(-1, array.shape[-1])
    return array.reshape(len(array), -1).T


def _blocks(readers: Readers, stack: _Stack) -> Sequence[State]:
    blocks = [
        {n.removeprefix(prefix): _read(readers, n) for n in readers if n.startswith(prefix)}
        for prefix in stack.prefixes
    ]
    if stack.library is not names.ALPHAFOLD3:
        return blocks
    for name, array in blocks[0].items():
        if array.ndim < 2 or len(array) != stack.depth:
            raise InvalidArgument(f"{name!r} is {list(array.shape)}; expected {stack.depth} blocks")
    return [
        {name: _from_haiku(name, array[index]) for name, array in blocks[0].items()}
        for index in range(stack.depth)
    ]


def _require_current_openfold3(readers: Readers) -> None:
    """The parameters themselves do not say which bias they were trained with."""
    versions = [_read(readers, name) for name in readers if name.endswith("version_tensor")]
    if not versions or any(version.ravel()[:1].tolist() != [2] for version in versions):
        raise InvalidArgument(
            "its version_tensor does not show that it is for OpenFold3 0.5. Give --transpose-bias"
            " if its OpenFold3 calls tri_att_end with transpose_bias=True, as 0.5 does, and"
            " --no-transpose-bias if not"
        )


def _save(sublayers: list[Sublayer], folder: Path, precision: str, pair_dtype: str) -> None:
    width = {
        pairformer.ROLES[sublayer.role].track: sublayer.weights["norm.weight"].size
        for sublayer in sublayers
        if sublayer.role.endswith("transition")
    }
    inputs = {
        "s": Input("s", "f32", [-1, -1, width.get("s")]),
        "z": Input("z", pair_dtype, [-1, -1, -1, width["z"]]),
        "mask": Input("mask", "bool", [-1, -1]),
        "pair_mask": Input("pair_mask", "bool", [-1, -1, -1]),
    }
    precisions = dict.fromkeys("sz", precision)
    steps, outputs = pairformer.build(pairformer.fuse(sublayers, precisions), inputs, precisions)
    _model_folder.save_steps(steps, outputs, folder)


def _convert(options: argparse.Namespace) -> str:
    with checkpoint_files.opened(options.checkpoint) as found:
        readers = {_as_pytorch_name(name): read for name, read in found.items()}
        stacks = _find_stacks(readers)
        name = _choose(stacks, options.stack)
        blocks = _blocks(readers, stacks[name])
        library = names.version_of(stacks[name].library, blocks[0])
        if options.transpose_bias is not None:
            library = replace(library, transpose_bias=options.transpose_bias)
        elif library is names.OPENFOLD3:
            _require_current_openfold3(readers)
    sublayers = [s for i, state in enumerate(blocks) for s in names.read_block(library, state, i)]
    _save(sublayers, options.folder, options.precision, options.pair_dtype)
    return f"Saved {len(blocks)} blocks of {library.name}'s {name!r} as {options.folder}"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("kernelserve-convert-pairformer", description=__doc__)
    add = parser.add_argument
    add("checkpoint", type=Path)
    add("folder", type=Path, help="a new or empty folder, or a model's")
    add("--stack", help="the stack's name in the checkpoint; by default the trunk's")
    add("--precision", choices=["default", "exact"], default="default", help="exact is all f32")
    add("--pair-dtype", choices=["f32", "bf16"], default="f32", help="what the model says z is")
    add(
        "--transpose-bias",
        action=argparse.BooleanOptionalAction,
        help="the ending node's attribute; by default as the checkpoint's library has it",
    )
    options = parser.parse_args(arguments)
    try:
        print(_convert(options))
    except (Error, OSError) as error:
        sys.exit(f"cannot convert {options.checkpoint}: {error}")


if __name__ == "__main__":
    main()
