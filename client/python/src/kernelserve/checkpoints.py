"""Finds a TriMul block in another library's checkpoint, and gives it the operator's names."""

import difflib

import numpy as np

from kernelserve import _arrays
from kernelserve._dtypes import Array
from kernelserve._errors import InvalidArgument
from kernelserve._files import Checkpoint as Checkpoint
from kernelserve._files import entries, reading

__all__ = ["trimul_weights"]

_PROJECTIONS = ("left_proj", "right_proj")
_GATES = ("left_gate", "right_gate")
# Each library's modules, and ours. A pair of ours is fused in theirs.
_Layout = dict[str, tuple[str, ...]]
_BOLTZ: _Layout = {
    "norm_in": ("norm",),
    "p_in": _PROJECTIONS,
    "g_in": _GATES,
    "norm_out": ("to_out_norm",),
    "p_out": ("to_out",),
    "g_out": ("out_gate",),
}
_OPENFOLD_COMMON: _Layout = {
    "layer_norm_in": ("norm",),
    "layer_norm_out": ("to_out_norm",),
    "linear_z": ("to_out",),
    "linear_g": ("out_gate",),
}
_OPENFOLD: _Layout = _OPENFOLD_COMMON | {
    "linear_a_p": ("left_proj",),
    "linear_b_p": ("right_proj",),
    "linear_a_g": ("left_gate",),
    "linear_b_g": ("right_gate",),
}
_OPENFOLD_FUSED: _Layout = _OPENFOLD_COMMON | {"linear_ab_p": _PROJECTIONS, "linear_ab_g": _GATES}
_ALPHAFOLD3: _Layout = {
    "left_norm_input": ("norm",),
    "projection": _PROJECTIONS,
    "gate": _GATES,
    "center_norm": ("to_out_norm",),
    "output_projection": ("to_out",),
    "gating_linear": ("out_gate",),
}
_LAYOUTS = [_BOLTZ, _OPENFOLD, _OPENFOLD_FUSED, _ALPHAFOLD3]
_MODULES = {name for layout in _LAYOUTS for name in layout}
_FIRST_MODULES = {next(iter(layout)) for layout in _LAYOUTS}
# PyTorch's and Haiku's names for a module's parameters.
_KINDS = {"weight": "weight", "weights": "weight", "scale": "weight"}
_KINDS |= {"bias": "bias", "offset": "bias"}

_Block = dict[tuple[str, str], Array]


def _select(state: Checkpoint, prefix: str) -> tuple[_Block, bool]:
    """The block's parameters by module and kind, and whether they have Haiku's names."""
    wanted = prefix.replace("/", ".").rstrip(".")
    block: _Block = {}
    haiku, others = False, set()
    for name, read in entries(state):
        path, _, leaf = name.replace("/", ".").rpartition(".")
        owner, _, module = path.rpartition(".")
        if module in _FIRST_MODULES:
            others.add(owner)
        if owner == wanted and module in _MODULES and leaf in _KINDS:
            if (module, _KINDS[leaf]) in block:
                raise InvalidArgument(f"the checkpoint has {name!r} twice; name one of its files")
            with reading(f"the checkpoint's {name!r}"):
                value = read()
            block[module, _KINDS[leaf]] = _arrays.to_numpy(value, repr(name))
            haiku |= leaf == "weights"
    if wanted not in others:
        near = difflib.get_close_matches(wanted, sorted(others), n=5, cutoff=0)
        hint = f"the nearest are {', '.join(map(repr, near))}" if near else "it has none at all"
        raise InvalidArgument(f"the checkpoint has no TriMul block at {prefix!r}; {hint}")
    return block, haiku


def _recognise(block: _Block, prefix: str) -> _Layout:
    layout = max(_LAYOUTS, key=lambda layout: sum((name, "weight") in block for name in layout))
    if missing := [name for name in layout if (name, "weight") not in block]:
        raise InvalidArgument(f"the block at {prefix!r} has no weights for {', '.join(missing)}")
    if layout is _ALPHAFOLD3 and ("projection", "bias") in block:
        raise InvalidArgument(
            f"the block at {prefix!r} has a projection bias, so it is AlphaFold 2's, which orders"
            " its channels differently under the same names; use OpenFold's conversion of it"
        )
    return layout


def _pick_layer(block: _Block, norm: Array, layer: int | None, prefix: str) -> _Block:
    if norm.ndim == 1 and layer is None:
        return block
    if norm.ndim != 2:
        raise InvalidArgument(f"the block at {prefix!r} is not a stack of layers")
    if layer is None or not 0 <= layer < len(norm):
        raise InvalidArgument(
            f"the block at {prefix!r} is a stack; give a layer from 0 to {len(norm) - 1}"
        )
    return {key: array[layer] for key, array in block.items()}


def _from_alphafold3(block: _Block, haiku: bool, direction: str) -> _Block:
    """Stores the matrices as [out,in], with the left factor's rows before the right one's."""
    width, shape = block["left_norm_input", "weight"].size, block["projection", "weight"].shape
    # Ports to PyTorch store [out,in] already. Only a square matrix leaves that to its name.
    if haiku if shape[0] == shape[-1] else shape[0] == width:
        block = {key: array.T for key, array in block.items()}
    # Its incoming sum is a[k,j]·b[k,i], so there b is the left factor.
    left = 1 if direction == "incoming" else 0
    return {
        key: np.concatenate([array[left::2], array[1 - left :: 2]])
        if key[0] in ("projection", "gate")
        else array
        for key, array in block.items()
    }


def trimul_weights(
    state_dict: Checkpoint, prefix: str = "", *, direction: str, layer: int | None = None
) -> dict[str, Array]:
    """The inputs of `trimul` with `gate="after_projection"`, other than `x` and `mask`.

    Takes the block at `prefix` of a Boltz, cuEquivariance, OpenFold, Protenix or AlphaFold 3
    checkpoint. `layer` picks one from a stack, as AlphaFold 3 stores them. `state_dict` may also
    be the path of a .safetensors or .npz file, an index.json, or a model's folder.
    """
    if direction not in ("outgoing", "incoming"):
        raise InvalidArgument(f"direction is {direction!r}; expected 'outgoing' or 'incoming'")
    block, haiku = _select(state_dict, prefix)
    layout = _recognise(block, prefix)
    block = _pick_layer(block, block[next(iter(layout)), "weight"], layer, prefix)
    if layout is _ALPHAFOLD3:
        block = _from_alphafold3(block, haiku, direction)
    weights = {}
    for (module, kind), array in block.items():
        names = layout.get(module, ())
        if names and (array.ndim == 0 or len(array) % len(names)):
            raise InvalidArgument(f"the {kind} of {module} has the wrong shape, {array.shape}")
        for name, part in zip(names, np.split(array, len(names) or 1), strict=False):
            weights[f"{name}.{kind}"] = part.copy()
    return weights
