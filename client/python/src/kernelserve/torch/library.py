"""The operators as `torch.ops.kernelserve`, for the compiler and PyTorch's other tracers.

`torch.ops.kernelserve.NAME` takes the server operator's inputs, with `_` for `.`, and then its
attributes as keywords. `NAME_backward` gives the gradients of the inputs that `wanted` marks.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from kernelserve import _grad
from kernelserve._client import Client
from kernelserve._default import default_client
from kernelserve._errors import InvalidArgument, Unimplemented
from kernelserve._steps import REQUEST_OPTIONS, Step, take_request_options
from kernelserve.local.client import LocalClient
from kernelserve.torch import backward, operands
from kernelserve.torch.autograd import Call
from kernelserve.torch.compiler import graph_break, is_traced
from kernelserve.torch.request import Request, client_for
from kernelserve.torch.schemas import SCHEMAS, lse_shape

_COMMON = (
    "ScalarType autocast, str client, str kernel_name, str space, str label, float timeout,"
    " str priority, str traceparent, bool profile"
)
# A precision that is settled as the call runs, since the compiler cannot read PyTorch's setting.
AS_TF32 = "as_tf32"


def _allows_tf32() -> bool:
    # PyTorch 2.9 added `fp32_precision`. Once that has been set, reading `allow_tf32` raises.
    matmul = torch.backends.cuda.matmul
    setting = getattr(matmul, "fp32_precision", None)
    return bool(setting == "tf32" if setting else matmul.allow_tf32)


def _prepare(op: str, inputs: Mapping[str, Any], attrs: dict[str, Any], client: Any) -> Call:
    if attrs.get("precision") == AS_TF32:
        attrs["precision"] = "default" if _allows_tf32() else "exact"
    options, autocast = take_request_options(attrs), attrs.pop("autocast", None)
    return Call(client_for(inputs.values(), client), Step(op, inputs, **attrs), options, autocast)


def _as_they_are(op: str, inputs: Mapping[str, Any], attrs: dict[str, Any]) -> dict[str, Tensor]:
    """The inputs that are given, if a local client has nothing to record or prepare for them."""
    if attrs.get("autocast") or attrs.get("precision") == AS_TF32:
        return {}
    given, broadcast = {}, SCHEMAS[op].broadcast
    for name, value in inputs.items():
        if value is None:
            continue
        if not isinstance(value, Tensor):
            return {}
        if name in broadcast and value.ndim > 1 and 0 in operands.checked(value, name).stride():
            return {}
        given[name] = value
    is_tracked = torch.is_grad_enabled() and _grad.tracked([*given.values(), *attrs.values()])
    return given if not is_tracked and REQUEST_OPTIONS.isdisjoint(attrs) else {}


@graph_break
def _run(op: str, inputs: Mapping[str, Any], attrs: dict[str, Any], client: Any) -> Tensor:
    given = _as_they_are(op, inputs, attrs)
    if given and isinstance(client := client or default_client(), LocalClient):
        attrs.pop("autocast", None)
        return client._run_alone(op, given, attrs, None, False).outputs["out"]
    for name, value in inputs.items():
        operands.checked(value, name)
    return _prepare(op, inputs, attrs, client).run()


def call(op: str, client: Client | None, inputs: Mapping[str, Any], /, **attrs: Any) -> Tensor:
    """Gives the operator's `out`. In eager mode it saves the dispatcher's time by going around it.

    It refuses a tensor that is not plain, so a caller need check only those that it changes first.
    `attrs` may also have `autocast`, a dtype for the factors, and the keywords of `Client.run`.
    """
    if not is_traced() or not all([v is None or isinstance(v, Tensor) for v in inputs.values()]):
        return _run(op, inputs, attrs, client)
    tensors = {name.replace(".", "_"): value for name, value in inputs.items()}
    attrs["kernel_name"] = attrs.pop("kernel", None)  # Inductor has a use of its own for `kernel`.
    attrs["client"] = None if client is None else client._name
    result = getattr(torch.ops.kernelserve, op)(**tensors, **attrs)
    return result[0] if op == "attention" else result


def add_dropped(
    op: str, client: Client | None, inputs: Mapping[str, Any], factor: Tensor, attrs: dict[str, Any]
) -> Tensor:
    """Gives `x + factor * update` for a sublayer. Its backward operator applies the factor too."""
    attrs = attrs | {"residual": False}
    if is_traced():
        return torch.addcmul(inputs["x"], factor, call(op, client, inputs, **attrs))
    for name, value in inputs.items():
        operands.checked(value, name)
    return replace(_prepare(op, inputs, attrs, client), dropout=factor).run()


def _client_named(name: str | None) -> Client:
    if name is None:
        return default_client()
    if (client := Client._by_name.get(name)) is None:
        raise InvalidArgument(
            "this graph was traced with a `client` that is gone, or that is another process's;"
            " trace it without one, and it will use the default client"
        )
    return client


class _Operator:
    """The implementations of one operator and of its backward pass."""

    def __init__(self, op: str) -> None:
        self._op, self._schema = op, SCHEMAS[op]
        self._results = ["out", "lse"] if op == "attention" else ["out"]

    def register(self) -> None:
        tensors = [f"Tensor? {name.replace('.', '_')}=None" for name in self._schema.inputs]
        attrs = f"{self._schema.attrs}, {_COMMON}".split(", ")
        arguments = ", ".join([*tensors, "*", *(f"{a.replace(' ', '? ')}=None" for a in attrs)])
        results = "(Tensor, Tensor)" if "lse" in self._results else "Tensor"
        name, define = f"kernelserve::{self._op}", torch.library.custom_op
        forward = define(name, self._forward, mutates_args=(), schema=f"({arguments}) -> {results}")
        forward.register_fake(self._fake_forward)
        forward.register_autograd(self._differentiate, setup_context=self._save)
        schema = f"(Tensor d_out, Tensor[] results, bool[] wanted, {arguments}) -> Tensor[]"
        self._gradients = define(f"{name}_backward", self._backward, mutates_args=(), schema=schema)
        self._gradients.register_fake(self._fake_backward)
        self._gradients.register_autograd(self._refuse)

    def _named(self, tensors: Sequence[Any]) -> dict[str, Any]:
        """The dispatcher leaves out trailing defaults."""
        pairs = zip(self._schema.inputs, tensors, strict=False)
        return {name: tensor for name, tensor in pairs if tensor is not None}

    def _call(self, tensors: Sequence[Any], attrs: dict[str, Any]) -> Call:
        client = _client_named(attrs.pop("client", None))
        attrs["kernel"] = attrs.pop("kernel_name", None)
        return _prepare(self._op, self._named(tensors), attrs, client)

    def _forward(self, *tensors: Tensor | None, **attrs: Any) -> Any:
        results = self._call(tensors, attrs).forward(saves=True)
        return tuple(results.values()) if len(results) > 1 else results["out"]

    def _fake_forward(self, *tensors: Any, **attrs: Any) -> Any:
        first = tensors[0]
        dtype = operands.result_dtype(operands.cast_dtype(first, attrs.get("autocast")))
        out = first.new_empty(self._schema.shape(self._named(tensors), attrs), dtype=dtype)
        if "lse" not in self._results:
            return out
        rows = lse_shape(first.shape, attrs.get("layout"))
        return out, first.new_empty(rows, dtype=torch.float32)

    def _save(self, ctx: Any, inputs: Any, keyword_only_inputs: Any, output: Any) -> None:
        results = output if "lse" in self._results else ()
        ctx.save_for_backward(*inputs, *results)
        ctx.mark_non_differentiable(*results[1:])
        ctx.attrs = keyword_only_inputs

    def _differentiate(self, ctx: Any, d_out: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        saved, count = ctx.saved_tensors, len(self._schema.inputs)
        wanted = list(ctx.needs_input_grad)
        arguments = d_out, list(saved[count:]), wanted, *saved[:count]
        gradients = iter(self._gradients(*arguments, **ctx.attrs))
        return tuple(next(gradients) if is_wanted else None for is_wanted in wanted)

    def _backward(
        self, d_out: Tensor, results: list[Tensor], wanted: list[bool], *tensors: Any, **attrs: Any
    ) -> list[Tensor]:
        made = self._call(tensors, attrs)
        inputs = made.step.inputs | dict(zip(self._results, results, strict=False))
        names = [name for name, is_wanted in self._named(wanted).items() if is_wanted]
        request = Request(made.client, made.options)
        work = backward.Pass(request, self._op, inputs, made.step.attrs, made.autocast, names)
        gradients = map(work.compute(d_out).__getitem__, names)
        # An operator's results must not share memory.
        return [g if g.nbytes == g.untyped_storage().nbytes() else g.clone() for g in gradients]

    def _fake_backward(
        self, _d_out: Tensor, _results: list[Tensor], wanted: list[bool], *tensors: Any, **_: Any
    ) -> list[Tensor]:
        chosen = [tensor for tensor, is_wanted in zip(tensors, wanted, strict=False) if is_wanted]
        return [t.new_empty(t.shape, dtype=operands.result_dtype(t.dtype)) for t in chosen]

    def _refuse(self, *_: object) -> NoReturn:
        raise Unimplemented(f"{self._op} has no second derivatives")


for _op in SCHEMAS:
    _Operator(_op).register()
