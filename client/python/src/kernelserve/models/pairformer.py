"""The steps of a stack of Pairformer blocks, whichever library its weights come from."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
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


def build(
    sublayers: Iterable[Sublayer],
    inputs: Mapping[str, object],
    precisions: Mapping[str, str],
    **attrs: object,
) -> tuple[list[Step], dict[str, Step]]:
    """Gives the steps, and the last one of each track. Masks may be left out of `inputs`.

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
        common = {} if op == "layer_norm" else {"residual": True, "precision": precisions[track]}
        settings = {**common, **own, **sublayer.attrs, **attrs}
        latest[track] = Step(op, operands, label=sublayer.label, attrs=settings)
        steps.append(latest[track])
    return steps, latest
