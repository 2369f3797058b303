"""Operators whose gradients the server computes, in one request for each backward pass."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from kernelserve._client import Client
from kernelserve._errors import Unimplemented
from kernelserve._steps import Step


def output_like(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Given as `out`, it saves a second call where memory is shared."""
    dtype = torch.float32 if tensor.dtype == torch.float64 else tensor.dtype
    return tensor.new_empty(tuple(shape), dtype=dtype)


class ForwardOnly(torch.autograd.Function):
    """Makes a backward pass fail, where it would otherwise leave gradients out in silence."""

    @staticmethod
    def forward(_context: Any, compute: Any, *_inputs: Tensor | None) -> Tensor:
        return compute()

    @staticmethod
    def backward(*_: Any) -> NoReturn:
        raise Unimplemented("kernelserve.torch computes no gradients for TriMul")


class _Backward:
    """Collects the steps of a backward pass."""

    def __init__(self) -> None:
        self._steps: list[Step] = []

    def step(self, op: str, inputs: Mapping[str, object], **options: Any) -> Step:
        self._steps.append(Step(op, inputs, **options))
        return self._steps[-1]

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
        out = output_like(of, padded)
        self.step(op, inputs, **options, out_dtype=out.dtype, out=out)
        return out.view(of.shape)

    def run(self, client: Client) -> None:
        client.run_steps(self._steps)


class Gemm(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, a: Tensor, b: Tensor, c: Tensor | None, client: Client, attrs: dict[str, Any]
    ) -> Tensor:
        context.save_for_backward(a, b, c)
        context.client, context.attrs = client, attrs
        return client.run("gemm", {"a": a, "b": b, "c": c}, **attrs)["out"]

    @staticmethod
    @once_differentiable
    def backward(context: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        a, b, c = context.saved_tensors
        attrs, steps = context.attrs, _Backward()
        d_sum: object = d_out
        if attrs["activation"] != "none":
            # Computing the activation's input again costs less than fetching and returning it.
            x = steps.step("gemm", {"a": a, "b": b, "c": c}, **attrs | {"activation": "none"})
            inputs = {"x": x, "d_out": d_out}
            d_sum = steps.step("activation_backward", inputs, activation=attrs["activation"])

        def product(of: Tensor, is_stored_swapped: bool, *factors: tuple[object, bool]) -> Tensor:
            """Each factor comes with whether to transpose it."""
            if is_stored_swapped:
                factors = tuple((factor, not swap) for factor, swap in reversed(factors))
            (left, trans_a), (right, trans_b) = factors
            options = {"trans_a": trans_a, "trans_b": trans_b}
            options |= {name: attrs[name] for name in ("alpha", "precision")}
            shape = (*d_out.shape[:-2], *of.shape[-2:])
            return steps.gradient(of, shape, "gemm", {"a": left, "b": right}, **options)

        d_a = d_b = d_c = None
        if context.needs_input_grad[0]:
            d_a = product(a, attrs["trans_a"], (d_sum, False), (b, not attrs["trans_b"]))
        if context.needs_input_grad[1]:
            d_b = product(b, attrs["trans_b"], (a, not attrs["trans_a"]), (d_sum, False))
        if context.needs_input_grad[2]:
            wide = steps.step("cast", {"x": d_sum}, out_dtype="f32")
            d_c = steps.gradient(c, d_out.shape, "mul", {"a": wide, "b": np.float32(attrs["beta"])})
        steps.run(context.client)
        return d_a, d_b, d_c, None, None


class GroupedGemm(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: Tensor, w: Tensor, sizes: Tensor, client: Client, num_sms: int | None
    ) -> Tensor:
        context.save_for_backward(x, w, sizes)
        context.client, context.num_sms = client, num_sms
        inputs = {"x": x, "w": w, "split_sizes": sizes}
        return client.run("grouped_gemm", inputs, num_sms=num_sms)["out"]

    @staticmethod
    @once_differentiable
    def backward(context: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, w, sizes = context.saved_tensors
        stack = w.reshape(len(sizes), d_out.shape[1], x.shape[1])
        steps, d_x, d_w = _Backward(), None, None
        if context.needs_input_grad[0]:
            inputs = {"x": d_out, "w": steps.step("transpose", {"x": stack}), "split_sizes": sizes}
            d_x = steps.gradient(x, x.shape, "grouped_gemm", inputs, num_sms=context.num_sms)
        if context.needs_input_grad[1]:
            inputs = {"x": x, "d_out": d_out, "split_sizes": sizes}
            d_w = steps.gradient(stack, stack.shape, "grouped_gemm_wgrad", inputs).view(w.shape)
        steps.run(context.client)
        return d_x, d_w, None, None, None


class Attention(torch.autograd.Function):
    """On `[B,H,S,D]`."""

    @staticmethod
    def forward(
        context: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        client: Client,
        attrs: dict[str, Any],
        is_training: bool,
    ) -> Tensor:
        inputs = {"q": q, "k": k, "v": v, "mask": mask}
        out = output_like(q, (*q.shape[:-1], v.shape[-1]))
        if not is_training:
            client._perform([Step("attention", inputs, out=out, **attrs)])
            return out
        lse = q.new_empty(q.shape[:-1], dtype=torch.float32)
        client.run("attention", inputs, out={"out": out, "lse": lse}, **attrs)
        context.save_for_backward(q, k, v, mask, out, lse)
        context.client, context.attrs = client, attrs
        return out

    @staticmethod
    @once_differentiable
    def backward(context: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        if context.needs_input_grad[3]:
            raise Unimplemented("attention computes no gradient for attn_mask; detach it")
        inputs = dict(
            zip(("q", "k", "v", "mask", "out", "lse"), context.saved_tensors, strict=True)
        )
        outputs = {f"d{name}": output_like(inputs[name], inputs[name].shape) for name in "qkv"}
        inputs["d_out"] = d_out
        context.client.run("attention_backward", inputs, out=outputs, **context.attrs)
        return *outputs.values(), None, None, None, None
