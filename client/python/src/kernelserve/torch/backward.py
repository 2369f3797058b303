"""Each operator's backward pass, as the steps of one request."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernelserve import _arrays
from kernelserve._client import Client
from kernelserve._errors import Unimplemented
from kernelserve._steps import Step
from kernelserve.torch import operands
from kernelserve.torch.request import Request
from kernelserve.torch.schemas import SCHEMAS

Gradients = dict[str, Tensor]


@dataclass
class Pass:
    """What the forward call had, and the request that collects the steps for its gradients."""

    request: Request
    op: str
    inputs: dict[str, Any]
    attrs: dict[str, Any]
    autocast: torch.dtype | None
    wanted: list[str]
    _placed: dict[str, object] = field(default_factory=dict)

    def compute(self, d_out: Tensor) -> Gradients:
        rule, differentiable = _RULES[self.op]
        for name in self.wanted:
            if name not in differentiable or self.inputs[name].element_size() == 1:
                raise Unimplemented(f"{self.op} has no gradient for {name!r}; detach that tensor")
        gradients = rule(self, d_out)
        return {n: g.to(operands.result_dtype(self.inputs[n].dtype)) for n, g in gradients.items()}

    def __getitem__(self, name: str) -> object:
        """An input of the forward call, as a step reads it."""
        if name not in self._placed:
            value, schema = self.inputs[name], SCHEMAS.get(self.op)
            if schema and name in schema.broadcast and name in self.wanted:
                schema = replace(schema, broadcast=())  # Each element has a gradient of its own.
            self._placed[name] = self.request.place_input(schema, name, value, self.autocast)
        return self._placed[name]

    def all_inputs(self) -> dict[str, object]:
        return {name: self[name] for name in self.inputs}

    def step(self, op: str, inputs: Mapping[str, object], **options: Any) -> Step:
        return self.request.add(op, inputs, **options)

    def cast(self, value: object, have: object, want: object) -> object:
        return value if have == want else self.step("cast", {"x": value}, out_dtype=want)

    def gradient(
        self,
        of: Tensor,
        shape: Sequence[int],
        op: str,
        inputs: Mapping[str, object],
        **options: Any,
    ) -> Tensor:
        """Has the step's result, of `shape`, summed over the axes along which `of` was broadcast.

        The tensor is filled by `run`.
        """
        padded = [*[1] * (len(shape) - of.ndim), *of.shape]
        for axis in (axis for axis, size in enumerate(shape) if size != padded[axis]):
            inputs = {"x": self.step(op, inputs, **options, out_dtype="f32")}
            op, options = "sum", {"axis": axis, "keepdim": True}
        out = self.request.output(of, padded, of.dtype)
        self.step(op, inputs, **options, out_dtype=out.dtype, out=out)
        return out.view(of.shape)

    def output_for(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        """For the gradient of an input, by default in the dtype in which it was read."""
        of = self.inputs[name]
        is_factor = self.op in SCHEMAS and name in SCHEMAS[self.op].factors
        dtype = dtype or operands.cast_dtype(of, self.autocast if is_factor else None)
        return self.request.output(of, of.shape, dtype)

    def run(self) -> None:
        self.request.run()


def _is_true(value: Any) -> bool:
    """Reads a flag as the server does, which also takes it as text."""
    if isinstance(value, str):
        return value.lower() == "true" or (value.lower() != "false" and float(value) != 0)
    return bool(value)


def _gemm(work: Pass, d_out: Tensor) -> Gradients:
    inputs, attrs, gradients = work.inputs, work.attrs, {}
    a, b, y = inputs["a"], inputs["b"], inputs.get("y")
    dtype = _arrays.floating_dtype(d_out)

    def again(**changes: object) -> Step:
        """The forward product costs less than fetching its result and returning it."""
        factors = {name: work[name] for name in inputs if name != "y"}
        return work.step("gemm", factors, attrs=attrs | changes)

    d_sum: object = d_out
    if "y" in work.wanted:
        gradients["y"] = work.gradient(y, d_out.shape, "mul", {"a": d_out, "b": again()})
    if y is not None:
        gate = work.cast(work["y"], _arrays.floating_dtype(y), dtype)
        gated = work.step("mul", {"a": d_out, "b": gate})
        d_sum = work.step("add", {"a": d_out, "b": gated})
    if (activation := attrs.get("activation", "none")) != "none":
        x = again(activation="none")
        d_sum = work.step("activation_backward", {"x": x, "d_out": d_sum}, activation=activation)

    def product(of: Tensor, is_transposed: bool, *factors: tuple[object, bool]) -> Tensor:
        """Each factor comes with whether to transpose it."""
        if is_transposed:
            factors = tuple((factor, not swap) for factor, swap in reversed(factors))
        (left, trans_a), (right, trans_b) = factors
        options: dict[str, Any] = {name: attrs.get(name) for name in ("alpha", "precision")}
        options |= {"trans_a": trans_a, "trans_b": trans_b}
        shape = (*d_out.shape[:-2], *of.shape[-2:])
        return work.gradient(of, shape, "gemm", {"a": left, "b": right}, **options)

    trans_a, trans_b = _is_true(attrs.get("trans_a")), _is_true(attrs.get("trans_b"))
    d_product = d_sum if work.autocast else work.cast(d_sum, dtype, _arrays.floating_dtype(a))
    if "a" in work.wanted:
        gradients["a"] = product(a, trans_a, (d_product, False), (work["b"], not trans_b))
    if "b" in work.wanted:
        gradients["b"] = product(b, trans_b, (work["a"], not trans_a), (d_product, False))
    is_gathered = "c" in work.wanted and "c_index" in inputs
    if "c" in work.wanted:
        c = inputs["c"]
        if is_gathered:
            entry = (1, 1, *c.shape[1:])[-2:]
            c = c.new_empty((), dtype=torch.float32).expand(*d_out.shape[:-2], *entry)
        wide = work.step("cast", {"x": d_sum}, out_dtype="f32")
        scaled = {"a": wide, "b": np.float32(attrs.get("beta", 1))}
        gradients["c"] = work.gradient(c, d_out.shape, "mul", scaled)
    work.run()
    if is_gathered:
        gradients["c"] = _scatter_add(gradients["c"], inputs["c_index"], inputs["c"].shape)
    return gradients


def _scatter_add(entries: Tensor, index: object, shape: Sequence[int]) -> Tensor:
    """The gradient of a gather along the first axis, for which the server has no operator."""
    rows = torch.tensor(_arrays.to_numpy(index, "c_index"), dtype=torch.int64).flatten()
    entries = entries.reshape(len(rows), *shape[1:])
    return entries.new_zeros(shape).index_add_(0, rows.to(entries.device), entries)


def _grouped_input_gradient(work: Pass, d_out: object, experts: Step) -> Tensor:
    """`experts` is `[G,N,K]`."""
    x, sizes = work.inputs["x"], work["split_sizes"]
    inputs = {"x": d_out, "w": work.step("transpose", {"x": experts}), "split_sizes": sizes}
    return work.gradient(x, x.shape, "grouped_gemm", inputs, num_sms=work.attrs.get("num_sms"))


def _experts_shape(work: Pass, d_out: Tensor) -> tuple[int, int, int]:
    return work.inputs["split_sizes"].shape[0], d_out.shape[1], work.inputs["x"].shape[1]


def _grouped_gemm(work: Pass, d_out: Tensor) -> Gradients:
    w, shape, gradients = work.inputs["w"], _experts_shape(work, d_out), {}
    if "x" in work.wanted:
        experts = work.step("reshape", {"x": work["w"]}, shape=shape)
        gradients["x"] = _grouped_input_gradient(work, d_out, experts)
    if "w" in work.wanted:
        inputs = {"x": work["x"], "d_out": d_out, "split_sizes": work["split_sizes"]}
        stacked = w.new_empty(()).expand(shape)
        gradients["w"] = work.gradient(stacked, shape, "grouped_gemm_wgrad", inputs).view(w.shape)
    work.run()
    return gradients


def _dequantized(work: Pass, d_out: Tensor, elements: object, scale: object) -> tuple[object, Step]:
    """`d_out` and MXFP8 weights in one dtype. f16 would lack the range for the weights."""
    have = _arrays.floating_dtype(d_out)
    want = have if d_out.dtype == torch.bfloat16 else np.dtype(np.float32)
    options: dict[str, Any] = {"sf_layout": work.attrs.get("sf_layout"), "out_dtype": want}
    weights = work.step("dequantize_mxfp8", {"x": elements, "scale": scale}, **options)
    return work.cast(d_out, have, want), weights


def _mm_mxfp8(work: Pass, d_out: Tensor) -> Gradients:
    a = work.inputs["a"]
    d_product, b = _dequantized(work, d_out, work["b"], work["b_scale"])
    gradient = work.gradient(a, a.shape, "gemm", {"a": d_product, "b": b})
    work.run()
    return {"a": gradient}


def _grouped_gemm_mxfp8(work: Pass, d_out: Tensor) -> Gradients:
    groups, rows, columns = _experts_shape(work, d_out)
    w = work.step("reshape", {"x": work["w"]}, shape=(groups, rows, columns))
    scale = work["w_scale"]
    if work.attrs.get("sf_layout", "natural") == "natural":
        scale = work.step("reshape", {"x": scale}, shape=(groups, rows, columns // 32))
    gradient = _grouped_input_gradient(work, *_dequantized(work, d_out, w, scale))
    work.run()
    return {"x": gradient}


def _repeatable_kernel(client: Client, op: str) -> str | None:
    """Hopper's attention adds into `dq` atomically, in an order that varies."""
    if not torch.are_deterministic_algorithms_enabled():
        return None
    return f"{op}.{'cpu' if client.info()['device']['id'].startswith('cpu') else 'portable'}"


def _backward_step(
    work: Pass, inputs: Mapping[str, object], gradients: Gradients, kernel: str | None = None
) -> Gradients:
    """Has the operator's backward form fill `gradients`, which are by the names of inputs."""
    out = {(f"d{n}" if len(n) == 1 else f"d_{n}"): gradient for n, gradient in gradients.items()}
    op = f"{work.op}_backward"
    work.step(op, inputs, outputs=list(out), out=out, attrs=work.attrs, kernel=kernel)
    work.run()
    return gradients


def _attention_core(work: Pass, d_out: Tensor, kernel: str | None = None) -> Gradients:
    gradients = {name: work.output_for(name) for name in work.wanted}
    return _backward_step(work, work.all_inputs() | {"d_out": d_out}, gradients, kernel)


def _attention(work: Pass, d_out: Tensor) -> Gradients:
    work.attrs = dict(work.attrs)
    if (precision := work.attrs.pop("precision", "none")) != "none":
        raise Unimplemented(f"attention has no gradients with precision={precision!r}")
    if "bias" in work.inputs:
        raise Unimplemented(
            "attention has no gradients with a 'bias'; add it into a floating 'mask'"
        )
    kernel = _repeatable_kernel(work.request.client, f"{work.op}_backward")
    return _attention_core(work, d_out, kernel)


def _norm(work: Pass, d_out: Tensor) -> Gradients:
    inputs = {name: work[name] for name in ("x", "weight") if name in work.inputs}
    gradients = {
        name: work.output_for(name, None if name == "x" else torch.float32) for name in work.wanted
    }
    return _backward_step(work, inputs | {"d_out": d_out}, gradients)


def _sublayer(work: Pass, d_out: Tensor) -> Gradients:
    """The operator computes the forward pass again, and gives all weights' gradients joined."""
    names = [name for name in SCHEMAS[work.op].inputs if "." in name and name in work.inputs]
    sizes = [math.prod(work.inputs[name].shape) for name in names]
    gradients = {name: work.output_for(name) for name in work.wanted if "." not in name}
    if len(gradients) < len(work.wanted):
        gradients["weights"] = work.request.output(d_out, [sum(sizes)], torch.float32)
    _backward_step(work, work.all_inputs() | {"d_out": d_out}, gradients)
    if "weights" in gradients:
        for name, part in zip(names, gradients.pop("weights").split(sizes), strict=True):
            if name in work.wanted:
                gradients[name] = part.view(work.inputs[name].shape)
    return gradients


# Each operator's rule, and the inputs that it gives gradients for.
_RULES: dict[str, tuple[Callable[[Pass, Tensor], Gradients], set[str]]] = {
    "gemm": (_gemm, {"a", "b", "c", "y"}),
    "grouped_gemm": (_grouped_gemm, {"x", "w"}),
    "mm_mxfp8": (_mm_mxfp8, {"a"}),
    "grouped_gemm_mxfp8": (_grouped_gemm_mxfp8, {"x"}),
    "attention": (_attention, {"q", "k", "v", "mask"}),
    "hstu_cross_attn": (_attention, {"q", "k", "v"}),
    "triangle_attention_core": (_attention_core, {"q", "k", "v", "bias"}),
    "layer_norm": (_norm, {"x", "weight", "bias"}),
    "rms_norm": (_norm, {"x", "weight"}),
    **{
        op: (_sublayer, set(SCHEMAS[op].inputs) - {"mask"})
        for op in ("trimul", "triangle_attention", "transition", "attention_pair_bias")
    },
}
