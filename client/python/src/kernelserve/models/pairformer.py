"""The steps of a stack of Pairformer blocks, whichever library its weights come from."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

from kernelserve._steps import Step


class Role(NamedTuple):
    op: str
    track: str  # The representation that it updates: "z" for pairs, or "s" for single tokens.
    attrs: Mapping[str, object]


# In the order in which a block runs them.
ROLES = {
    "outgoing": Role("trimul", "z", {"direction": "outgoing", "gate": "after_projection"}),
    "incoming": Role("trimul", "z", {"direction": "incoming", "gate": "after_projection"}),
    "starting": Role("triangle_attention", "z", {"node": "starting"}),
    "ending": Role("triangle_attention", "z", {"node": "ending"}),
    "pair_transition": Role("transition", "z", {}),
    "attention": Role("attention_pair_bias", "s", {}),
    "single_transition": Role("transition", "s", {}),
    "single_norm": Role("layer_norm", "s", {}),
    # These two come only from `fuse`.
    "attention_block": Role("triangle_attention_block", "z", {}),
    "gated_attention": Role("gated_attention", "s", {}),
}
MASKS = {"z": "pair_mask", "s": "mask"}


@dataclass(frozen=True)
class Sublayer:
    """`weights` and `attrs` have the operator's names."""

    role: str
    label: str
    weights: Mapping[str, Any]
    attrs: Mapping[str, object]
    is_masked: bool


def inputs_of(sublayers: Iterable[Sublayer]) -> set[str]:
    """Which of `s`, `z`, `mask` and `pair_mask` they read."""
    names = set()
    for sublayer in sublayers:
        track = ROLES[sublayer.role].track
        names |= {track, MASKS[track]} if sublayer.is_masked else {track}
    return names


def _named(sublayer: Sublayer, prefix: str) -> dict[str, Any]:
    return {f"{prefix}.{name}": weight for name, weight in sublayer.weights.items()}


def _split_bias(attention: Sublayer) -> tuple[dict[str, Any], Sublayer]:
    """The weights that project the pairs, as a block's `pair_bias`, and the rest of the layer."""
    names = {
        "pair_norm.weight": "pair_bias.norm.weight",
        "pair_norm.bias": "pair_bias.norm.bias",
        "bias_proj.weight": "pair_bias.proj.weight",
    }
    rest = {name: weight for name, weight in attention.weights.items() if name not in names}
    taken = {names[name]: weight for name, weight in attention.weights.items() if name in names}
    return taken, replace(attention, role="gated_attention", weights=rest)


def fuse(sublayers: Sequence[Sublayer], precisions: Mapping[str, str]) -> list[Sublayer]:
    """Joins what follows each block's TriMuls in the pair track, which saves passes over z."""
    fused, left = [], deque(sublayers)
    while left:
        if [s.role for s in islice(left, 3)] != ["starting", "ending", "pair_transition"]:
            fused.append(left.popleft())
            continue
        starting, ending, transition = (left.popleft() for _ in range(3))
        weights = _named(starting, "starting") | _named(ending, "ending")
        weights |= _named(transition, "transition")
        if left and left[0].role == "attention" and precisions["s"] == precisions["z"]:
            bias_weights, left[0] = _split_bias(left[0])
            weights |= bias_weights
        label = starting.label.removesuffix("starting") + "attention_block"
        attrs = {**ending.attrs, "mask_transition": transition.is_masked}
        fused.append(Sublayer("attention_block", label, weights, attrs, is_masked=True))
    return fused


def build(
    sublayers: Iterable[Sublayer],
    inputs: Mapping[str, object],
    precisions: Mapping[str, str],
    **attrs: object,
) -> tuple[list[Step], dict[str, Step]]:
    """Gives a step for each, and the last one of each track. Masks may be left out of `inputs`.

    `precisions` has one for each track, and `attrs` go to every step.
    """
    steps: list[Step] = []
    latest: dict[str, Step] = {}
    for sublayer in sublayers:
        op, track, own = ROLES[sublayer.role]
        values = {**inputs, **latest}
        operands = {"x": values[track], **sublayer.weights}
        if sublayer.is_masked:
            operands["mask"] = inputs.get(MASKS[track])
        if op == "attention_pair_bias":
            operands["z"] = values["z"]
        if op == "gated_attention":
            operands["bias"] = latest["z"]["bias"]
        common: dict[str, object] = {} if op == "layer_norm" else {"precision": precisions[track]}
        if op not in ("layer_norm", "triangle_attention_block"):
            common["residual"] = True
        settings = {**common, **own, **sublayer.attrs, **attrs}
        latest[track] = Step(op, operands, label=sublayer.label, attrs=settings)
        steps.append(latest[track])
    return steps, latest
