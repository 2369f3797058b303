"""Recognises the Pairformer modules of Boltz, Protenix and OpenFold3, and reads their weights."""

import inspect
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from kernelserve._dtypes import Array
from kernelserve._errors import InvalidArgument
from kernelserve.models import pairformer_names as names
from kernelserve.models.pairformer import Sublayer
from kernelserve.models.pairformer_names import Library, State

_LIBRARIES = {"boltz": names.BOLTZ2, "protenix": names.PROTENIX, "openfold3": names.OPENFOLD3}
_KINDS = {
    **dict.fromkeys(["PairformerModule", "PairformerNoSeqModule"], "stack"),
    **dict.fromkeys(["PairformerStack", "PairFormerStack"], "stack"),
    **dict.fromkeys(["PairformerLayer", "PairformerNoSeqLayer"], "block"),
    **dict.fromkeys(["PairformerBlock", "PairFormerBlock", "PairBlock"], "block"),
    **dict.fromkeys(["TriangleAttention", "TriangleAttentionEndingNode"], "triangle_attention"),
    **dict.fromkeys(["Transition", "SwiGLUTransition"], "transition"),
    "TriangleMultiplicationOutgoing": "outgoing",
    "TriangleMultiplicationIncoming": "incoming",
    "FusedTriangleMultiplicationOutgoing": "outgoing",
    "FusedTriangleMultiplicationIncoming": "incoming",
}


def _package(module: Module) -> str:
    return type(module).__module__.partition(".")[0]


def kind_of(module: Module) -> str | None:
    """None for a class of anyone else's, even a subclass, since it may compute something else."""
    return _KINDS.get(type(module).__name__) if _package(module) in _LIBRARIES else None


def has_dropout(module: Module) -> bool:
    """No other module's mode matters, and a copy of one from einops is always in training mode."""
    return kind_of(module) == "block" or "Dropout" in type(module).__name__


def hooks_of(module: Module) -> list[dict[int, object]]:
    """PyTorch's tables of what it calls around a module, which our operators would skip."""
    kinds = ("forward", "forward_pre", "backward", "backward_pre")
    return [getattr(module, f"_{kind}_hooks") for kind in kinds]


def _require_unaltered(module: Module) -> None:
    for name, inner in list(module.named_modules())[1:]:
        if any(hooks_of(inner)):
            raise InvalidArgument(f"{name} has a hook")
        if "forward" in vars(inner) or _package(inner) not in (_package(module), "torch", "einops"):
            raise InvalidArgument(f"{name} has been wrapped or replaced")


class Rows(NamedTuple):
    """One of an operator's weights, which a library may have fused with another."""

    parameter: Tensor
    rows: slice | None

    def tensor(self) -> Tensor:
        return self.parameter if self.rows is None else self.parameter[self.rows]


class _Parameters:
    """The readers of checkpoints rename and split arrays, but a gradient needs the parameter.

    So they are given arrays whose elements tell which parameter and row they are.
    """

    def __init__(self) -> None:
        self._seen: list[Tensor] = []

    def state(self, module: Module) -> State:
        # Read as a part of a block, OpenFold3's pair block has the names that a checkpoint has.
        prefix = "pair_stack" if type(module).__name__ == "PairBlock" else ""
        state = {}
        for name, parameter in module.named_parameters(prefix, remove_duplicate=False):
            if not (parameter.ndim and parameter.numel()):
                raise InvalidArgument(f"{name} is neither a vector nor a matrix")
            rows = (len(self._seen) << 32) + np.arange(len(parameter))
            state[name] = np.broadcast_to(rows, parameter.shape[::-1]).T
            self._seen.append(parameter)
        return state

    def find(self, array: Array) -> Rows:
        index, start = divmod(int(array.flat[0]), 1 << 32)
        is_whole = len(array) == len(self._seen[index])
        return Rows(self._seen[index], None if is_whole else slice(start, start + len(array)))


def _read_blocks(
    library: Library, blocks: list[Module], parameters: _Parameters
) -> tuple[Library, list[Sublayer]]:
    if not blocks or any(kind_of(block) != "block" for block in blocks):
        raise InvalidArgument("it is not a stack of the library's blocks")
    states = list(map(parameters.state, blocks))
    library = names.version_of(library, states[0])
    if library is names.OPENFOLD3:
        ending = getattr(getattr(blocks[0], "pair_stack", blocks[0]), "tri_att_end", blocks[0])
        # A version without this argument takes the bias as Boltz does.
        is_current = "transpose_bias" in inspect.signature(ending.forward).parameters
        library = replace(library, transpose_bias=is_current)
    return library, [
        s for i, state in enumerate(states) for s in names.read_block(library, state, i)
    ]


def read(module: Module) -> tuple[Library, list[Sublayer]]:
    """Gives sublayers whose weights are `Rows`, or InvalidArgument if their result may differ."""
    _require_unaltered(module)
    parameters = _Parameters()
    library, kind = _LIBRARIES[_package(module)], kind_of(module) or ""
    if kind == "stack":
        blocks = module.layers if library is names.BOLTZ2 else module.blocks
        library, sublayers = _read_blocks(library, list(blocks), parameters)
    elif kind == "block":
        library, sublayers = _read_blocks(library, [module], parameters)
    else:
        if kind == "triangle_attention":
            kind = "starting" if module.starting else "ending"
        role = "pair_transition" if kind == "transition" else kind
        sublayers = names.read_sublayer(library, role, parameters.state(module))
    epsilons = {inner.eps for inner in module.modules() if hasattr(inner, "eps")}
    if len(epsilons) != 1:
        raise InvalidArgument("its norms do not share one eps")
    return library, [
        replace(
            sublayer,
            weights={name: parameters.find(array) for name, array in sublayer.weights.items()},
            attrs={**sublayer.attrs, "eps": min(epsilons)},
        )
        for sublayer in sublayers
    ]


def dropout(block: Module, role: str, z: Tensor) -> Tensor | None:
    """The factor for a sublayer's update of `z [B,N,N,C]`, if it has one.

    It takes from PyTorch's generator just what the library's own code would.
    """
    if role not in ("outgoing", "incoming", "starting", "ending"):
        return None
    batch, n, _, channels = z.shape
    if _package(block) == "boltz":
        if not block.training:
            return None
        shape = (batch, 1, n, 1) if role == "ending" else (batch, n, 1, 1)
        is_kept = torch.rand(shape, dtype=torch.float32, device=z.device) >= block.dropout
        return (is_kept / (1 - block.dropout)).to(z.dtype) if block.dropout else None
    if _package(block) == "protenix":
        rate = block.p_drop * block.training
    else:
        layer = getattr(block, "pair_stack", block).ps_dropout_row_layer
        rate = layer.dropout.p * (layer.training and layer.dropout.training)
    shape = (batch, n, 1, channels) if role == "ending" else (batch, 1, n, channels)
    return torch.nn.functional.dropout(z.new_ones(shape), rate) if rate else None
