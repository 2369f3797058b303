"""TriMul's inputs, its PyTorch peers and its check, and the suites that time it."""

import importlib
import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import product

import torch
from torch.nn import functional

from measure import Case

H = 128
Tensors = dict[str, torch.Tensor]
SIDES = ("left_proj", "right_proj", "left_gate", "right_gate")


def make_inputs(
    n: int, batch: int, d: int, masked: bool, gate_after: bool, device: str = "cuda"
) -> Tensors:
    """The distributions of the GPU MODE task, in f32."""
    normal = partial(torch.randn, device=device)
    inputs = {"x": normal(batch, n, n, d), "to_out.weight": normal(d, H) / d**0.5}
    for norm, width in (("norm", d), ("to_out_norm", H)):
        inputs[f"{norm}.weight"], inputs[f"{norm}.bias"] = normal(width), normal(width)
    for side in SIDES:
        inputs[f"{side}.weight"] = normal(H, d) / H**0.5
    inputs["out_gate.weight"] = normal(d if gate_after else H, d) / H**0.5
    if masked:
        inputs["mask"] = torch.randint(2, (batch, n, n), device=device).float()
    return inputs


def eager(inputs: Tensors, incoming: bool, gate_after: bool) -> torch.Tensor:
    def norm(name: str, value: torch.Tensor) -> torch.Tensor:
        weight, bias = inputs[f"{name}.weight"], inputs[f"{name}.bias"]
        return functional.layer_norm(value, weight.shape, weight, bias)

    def linear(name: str, value: torch.Tensor) -> torch.Tensor:
        return functional.linear(value, inputs[f"{name}.weight"])

    z = norm("norm", inputs["x"])
    a, b = (linear(f"{s}_proj", z) * linear(f"{s}_gate", z).sigmoid() for s in ("left", "right"))
    if "mask" in inputs:
        mask = inputs["mask"].to(a.dtype)[..., None]
        a, b = a * mask, b * mask
    t = norm(
        "to_out_norm", torch.einsum("bkic,bkjc->bijc" if incoming else "bikc,bjkc->bijc", a, b)
    )
    gate = linear("out_gate", z).sigmoid()
    return linear("to_out", t) * gate if gate_after else linear("to_out", t * gate)


def _compiled(inputs: Tensors, incoming: bool, gate_after: bool) -> Callable[[], torch.Tensor]:
    """With 16-bit products, as ours has. It compiles on its first call."""
    dtype = inputs["x"].dtype

    def run() -> torch.Tensor:
        with torch.autocast("cuda", torch.float16, enabled=dtype == torch.float32):
            return eager(inputs, incoming, gate_after).to(dtype)

    @cache
    def compiled() -> Callable[[], torch.Tensor]:
        torch.compiler.reset()  # Or it would give up after a few shapes, and run eagerly.
        optimised: Callable[[], torch.Tensor] = torch.compile(run, dynamic=False)
        return optimised

    return lambda: compiled()()


def _cuequivariance(inputs: Tensors, incoming: bool) -> Callable[[], object]:
    def both_sides(kind: str) -> torch.Tensor:
        return torch.cat([inputs[f"left_{kind}.weight"], inputs[f"right_{kind}.weight"]])

    return partial(
        importlib.import_module("cuequivariance_torch").triangle_multiplicative_update,
        inputs["x"],
        direction="incoming" if incoming else "outgoing",
        mask=inputs.get("mask"),
        norm_in_weight=inputs["norm.weight"],
        norm_in_bias=inputs["norm.bias"],
        p_in_weight=both_sides("proj"),
        g_in_weight=both_sides("gate"),
        norm_out_weight=inputs["to_out_norm.weight"],
        norm_out_bias=inputs["to_out_norm.bias"],
        p_out_weight=inputs["to_out.weight"],
        g_out_weight=inputs["out_gate.weight"],
    )


def make_case(name: str, inputs: Tensors, incoming: bool = False, gate_after: bool = False) -> Case:
    def check(out: torch.Tensor) -> float:
        """Every element against the f32 computation."""
        expected = eager({k: v.float() for k, v in inputs.items()}, incoming, gate_after)
        return float(((out - expected).abs_() / (2e-2 + 2e-2 * expected.abs())).max())

    peers: dict[str, Callable[[], object]] = {
        "eager": partial(eager, inputs, incoming, gate_after),
        "torch.compile": _compiled(inputs, incoming, gate_after),
    }
    # It has only AlphaFold's gate.
    if gate_after and importlib.util.find_spec("cuequivariance_torch"):
        peers["cuEquivariance"] = _cuequivariance(inputs, incoming)
    attrs = {
        "direction": "incoming" if incoming else "outgoing",
        "gate": "after_projection" if gate_after else "before_projection",
    }
    return Case(name, "trimul", inputs, peers, check, attrs, samples=10)


def alphafold_case(n: int, incoming: bool) -> Case:
    """AlphaFold's form: bf16, D = H = 128, the gate after the projection, and a mask."""
    inputs = {k: v.bfloat16() for k, v in make_inputs(n, 1, H, True, True).items()}
    inputs["mask"] = inputs["mask"].bool()
    name = f"N={n} {'incoming' if incoming else 'outgoing'}"
    return make_case(name, inputs, incoming, gate_after=True)


TASK_SHAPES = [  # N, B, D, masked
    (256, 2, 128, False),
    (768, 1, 128, False),
    (256, 2, 384, True),
    (512, 1, 128, False),
    (1024, 1, 128, False),
    (768, 1, 384, True),
    (1024, 1, 384, False),
]


def cases() -> Iterator[Case]:
    """The seven shapes of the GPU MODE TriMul task: f32 in and out, H = 128."""
    for n, batch, d, masked in TASK_SHAPES:
        name = f"N={n} B={batch} D={d}{' mask' if masked else ''}"
        yield make_case(name, make_inputs(n, batch, d, masked, gate_after=False))


CHECKED_SHAPES = [  # N, B, D
    (32, 1, 128),
    (64, 2, 256),
    (128, 1, 768),
    (256, 1, 128),
    (768, 2, 128),
    (1024, 1, 384),
    (1024, 1, 768),
]


def accuracy_cases() -> Iterator[Case]:
    """The GPU MODE task's correctness shapes, checked on every element. Best with --no-peers."""
    for (n, batch, d), cauchy, masked in product(CHECKED_SHAPES, (False, True), (False, True)):
        inputs = make_inputs(n, batch, d, masked, gate_after=False)
        if cauchy:
            inputs["x"].cauchy_(0, 2)
        kind = f"{'Cauchy' if cauchy else 'normal'}{' mask' if masked else ''}"
        yield make_case(f"N={n} B={batch} D={d} {kind}", inputs)


def alphafold_cases() -> Iterator[Case]:
    """TriMul in AlphaFold's form, in both directions."""
    for n in (512, 768, 1024):
        for incoming in (False, True):
            yield alphafold_case(n, incoming)


def _exact_case(n: int) -> Case:
    inputs = make_inputs(n, 1, H, masked=True, gate_after=True)
    case = make_case(f"N={n} exact", inputs, gate_after=True)

    def check(out: torch.Tensor) -> float:
        expected = eager({k: v.double() for k, v in inputs.items()}, False, True)
        return float(((out - expected).abs_() / (2e-4 + 2e-4 * expected.abs())).max())

    peers = {name: case.peers[name] for name in ("cuEquivariance", "eager") if name in case.peers}
    attrs = {**case.attrs, "precision": "exact"}
    return replace(case, attrs=attrs, peers=peers, check=check)


def exact_cases() -> Iterator[Case]:
    """AlphaFold's form with precision=exact, against peers that have TF32 off, as by default."""
    for n in (256, 563, 768, 1024):
        yield _exact_case(n)


def ragged_cases() -> Iterator[Case]:
    """AlphaFold's form at lengths that proteins have, each beside the next multiple of 64."""
    for n in (250, 256, 509, 512, 563, 576, 1001, 1024):
        yield alphafold_case(n, incoming=False)
