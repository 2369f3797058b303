"""What each library calls a Pairformer's parameters, and how its mathematics differs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from kernelserve import checkpoints
from kernelserve._dtypes import Array
from kernelserve._errors import InvalidArgument
from kernelserve.models.pairformer import ROLES, Sublayer

State = Mapping[str, Array]  # With PyTorch's `weight` and `bias`, and matrices as [out,in].


@dataclass(frozen=True)
class Library:
    """`paths` has each role's prefix in a block. The tables after it map our modules to theirs.

    Ours are joined by "+" where theirs is fused. `kernelserve.checkpoints` has TriMul's tables.
    """

    name: str
    paths: Mapping[str, str]
    triangle_attention: Mapping[str, str]
    transition: Mapping[str, str]
    attention_pair_bias: Mapping[str, str]
    transpose_bias: bool = False  # That of the ending node.
    unmasked: tuple[str, ...] = ("pair_transition", "single_transition")
    fully_masked: str = "mean"
    f32_tracks: str = ""  # Those that stay in f32 under autocast.
    ignores_autocast: str = ""  # Those whose products are in f32 too.


def _heads(pattern: str) -> dict[str, str]:
    ours = ("q_proj", "k_proj", "v_proj", "gate", "to_out")
    return {name: pattern.format(letter) for name, letter in zip(ours, "qkvgo", strict=True)}


def _triangles(prefix: str = "") -> dict[str, str]:
    theirs = ("tri_mul_out", "tri_mul_in", "tri_att_start", "tri_att_end")
    return {role: f"{prefix}{name}." for role, name in zip(ROLES, theirs, strict=False)}


BOLTZ1 = Library(
    "Boltz-1",
    paths=_triangles()
    | {"pair_transition": "transition_z.", "attention": "", "single_transition": "transition_s."},
    triangle_attention={"norm": "layer_norm", "bias_proj": "linear", **_heads("mha.linear_{}")},
    transition={"norm": "norm", "gate_proj": "fc1", "up_proj": "fc2", "down_proj": "fc3"},
    attention_pair_bias={
        "norm": "attention.norm_s",
        "pair_norm": "attention.proj_z.0",
        "bias_proj": "attention.proj_z.1",
        **_heads("attention.proj_{}"),
    },
    fully_masked="unmasked",
    f32_tracks="z",
)
BOLTZ2 = replace(
    BOLTZ1,
    name="Boltz-2",
    paths={**BOLTZ1.paths, "single_norm": "s_post_norm."},
    attention_pair_bias={**BOLTZ1.attention_pair_bias, "norm": "pre_norm_s"},
    f32_tracks="sz",
    ignores_autocast="s",
)
PROTENIX = Library(
    "Protenix",
    paths=_triangles()
    | {
        "pair_transition": "pair_transition.",
        "attention": "attention_pair_bias.",
        "single_transition": "single_transition.",
    },
    triangle_attention=BOLTZ1.triangle_attention,
    transition={
        "norm": "layernorm1",
        "gate_proj": "linear_no_bias_a",
        "up_proj": "linear_no_bias_b",
        "down_proj": "linear_no_bias",
    },
    attention_pair_bias={
        "norm": "layernorm_a",
        "pair_norm": "layernorm_z",
        "bias_proj": "linear_nobias_z",
        **_heads("attention.linear_{}"),
    },
    unmasked=("pair_transition", "attention", "single_transition"),
)
OPENFOLD3 = Library(
    "OpenFold3",
    paths=_triangles("pair_stack.")
    | {
        "pair_transition": "pair_stack.pair_transition.",
        "attention": "attn_pair_bias.",
        "single_transition": "single_transition.",
    },
    triangle_attention={"norm": "layer_norm", "bias_proj": "linear_z", **_heads("mha.linear_{}")},
    transition={
        "norm": "layer_norm",
        "gate_proj": "swiglu.linear_a",
        "up_proj": "swiglu.linear_b",
        "down_proj": "linear_out",
    },
    attention_pair_bias={
        "norm": "layer_norm_a",
        "pair_norm": "layer_norm_z",
        "bias_proj": "linear_z",
        **_heads("mha.linear_{}"),
    },
    transpose_bias=True,
    unmasked=(),
)
ALPHAFOLD3 = Library(
    "AlphaFold 3",
    paths={
        "outgoing": "triangle_multiplication_outgoing.",
        "incoming": "triangle_multiplication_incoming.",
        "starting": "pair_attention1.",
        "ending": "pair_attention2.",
        "pair_transition": "pair_transition.",
        "attention": "single_",
        "single_transition": "single_transition.",
    },
    triangle_attention={
        "norm": "act_norm",
        "bias_proj": "pair_bias_projection",
        **_heads("{}_projection"),
        "gate": "gating_query",
        "to_out": "output_projection",
    },
    transition={
        "norm": "input_layer_norm",
        "gate_proj+up_proj": "transition1",
        "down_proj": "transition2",
    },
    attention_pair_bias={
        "norm": "attention_layer_norm",
        "pair_norm": "pair_logits_norm",
        "bias_proj": "pair_logits_projection",
        **_heads("attention_{}_projection"),
        "gate": "attention_gating_query",
        "to_out": "attention_transition2",
    },
    transpose_bias=True,
)
LIBRARIES = (BOLTZ2, BOLTZ1, PROTENIX, OPENFOLD3, ALPHAFOLD3)

_WITH_BIAS = {
    "triangle_attention": ("norm",),
    "transition": ("norm",),
    "attention_pair_bias": ("norm", "pair_norm", "q_proj"),
}


def _norm_of(library: Library, role: str) -> str:
    """A parameter that a block has whenever it has that sublayer."""
    return f"{library.paths[role]}{getattr(library, ROLES[role].op)['norm']}.weight"


def marker(library: Library) -> str:
    """A parameter of every block, which tells all but the two versions of Boltz apart."""
    return _norm_of(library, "pair_transition")


def version_of(library: Library, names: Mapping[str, object]) -> Library:
    """Tells the two versions of Boltz apart, by the names in a block."""
    return BOLTZ1 if library is BOLTZ2 and _norm_of(BOLTZ1, "attention") in names else library


def _take_trimul(role: str, left: dict[str, Array], path: str) -> dict[str, Array]:
    weights = checkpoints.trimul_weights(left, path, direction=role)
    own = {name: left.pop(name).size for name in list(left) if name.startswith(path)}
    if sum(own.values()) != sum(array.size for array in weights.values()):
        raise InvalidArgument(f"one of {', '.join(own)} is no parameter of a TriMul")
    return weights


def _take(library: Library, role: str, left: dict[str, Array], path: str) -> dict[str, Array]:
    """Removes a sublayer's parameters from `left`, and gives them with the operator's names."""
    op = ROLES[role].op
    if op == "trimul":
        return _take_trimul(role, left, path)
    if op == "layer_norm":
        return {kind: left.pop(path + kind) for kind in ("weight", "bias") if path + kind in left}
    weights: dict[str, Array] = {}
    for ours, theirs in getattr(library, op).items():
        if (array := left.pop(f"{path}{theirs}.weight", None)) is None:
            raise InvalidArgument(f"there is no {path}{theirs}.weight, which {library.name} has")
        names = [f"{name}.weight" for name in ours.split("+")]
        weights |= dict(zip(names, np.array_split(array, len(names)), strict=True))
        if ours in _WITH_BIAS[op] and f"{path}{theirs}.bias" in left:
            weights[f"{ours}.bias"] = left.pop(f"{path}{theirs}.bias")
    return weights


def _read(library: Library, state: State, paths: Mapping[str, str], label: str) -> list[Sublayer]:
    attrs: dict[str, dict[str, object]] = {
        "ending": {"transpose_bias": library.transpose_bias},
        "attention": {"fully_masked": library.fully_masked},
    }
    left, sublayers = dict(state), []
    for role, path in paths.items():
        if weights := _take(library, role, left, path):
            is_masked = role not in (*library.unmasked, "single_norm")
            sublayers.append(Sublayer(role, label + role, weights, attrs.get(role, {}), is_masked))
    # Such a parameter, as of an adapter, would change the result.
    if left:
        raise InvalidArgument(f"{min(left)} is no parameter of {library.name}'s Pairformer")
    return sublayers


def read_sublayer(library: Library, role: str, state: State) -> list[Sublayer]:
    return _read(library, state, {role: ""}, "")


def read_block(library: Library, state: State, index: int) -> list[Sublayer]:
    """With or without the single track."""
    tracks = "sz" if _norm_of(library, "single_transition") in state else "z"
    paths = {role: path for role, path in library.paths.items() if ROLES[role].track in tracks}
    try:
        return _read(library, state, paths, f"{index}.")
    except InvalidArgument as error:
        raise InvalidArgument(f"block {index}: {error}") from None
