"""Recognises the Pairformer modules of Boltz, Protenix and OpenFold3, and reads their weights."""

import inspect
from dataclasses import replace

from torch.nn import Module

from kernelserve import _arrays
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


def _require_unaltered(module: Module) -> None:
    for name, inner in list(module.named_modules())[1:]:
        if inner._forward_hooks or inner._forward_pre_hooks:
            raise InvalidArgument(f"{name} has a hook")
        if "forward" in vars(inner) or _package(inner) not in (_package(module), "torch", "einops"):
            raise InvalidArgument(f"{name} has been wrapped or replaced")


def _state(module: Module) -> State:
    # Read as a part of a block, OpenFold3's pair block has the names that a checkpoint has.
    prefix = "pair_stack" if type(module).__name__ == "PairBlock" else ""
    parameters = module.named_parameters(prefix, remove_duplicate=False)
    return {name: _arrays.to_numpy(value, name) for name, value in parameters}


def _read_blocks(library: Library, blocks: list[Module]) -> tuple[Library, list[Sublayer]]:
    if not blocks or any(kind_of(block) != "block" for block in blocks):
        raise InvalidArgument("it is not a stack of the library's blocks")
    states = [_state(block) for block in blocks]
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
    """Raises InvalidArgument if the module's result may differ from that of those sublayers."""
    _require_unaltered(module)
    library, kind = _LIBRARIES[_package(module)], kind_of(module) or ""
    if kind == "stack":
        blocks = module.layers if library is names.BOLTZ2 else module.blocks
        library, sublayers = _read_blocks(library, list(blocks))
    elif kind == "block":
        library, sublayers = _read_blocks(library, [module])
    else:
        if kind == "triangle_attention":
            kind = "starting" if module.starting else "ending"
        role = "pair_transition" if kind == "transition" else kind
        sublayers = names.read_sublayer(library, role, _state(module))
    epsilons = {inner.eps for inner in module.modules() if hasattr(inner, "eps")}
    if len(epsilons) != 1:
        raise InvalidArgument("its norms do not share one eps")
    return library, [replace(s, attrs={**s.attrs, "eps": min(epsilons)}) for s in sublayers]
