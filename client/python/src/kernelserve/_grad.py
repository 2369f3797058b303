"""Keeps PyTorch's autograd from losing a gradient in silence, without importing PyTorch."""

import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any, NoReturn

from kernelserve import _arrays
from kernelserve._errors import Unimplemented
from kernelserve._steps import Step, StepResult


def _is_enabled() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and bool(torch.is_grad_enabled())


def callers_mode() -> Callable[[], AbstractContextManager[object]]:
    """What carries this thread's `torch.no_grad()` over to another thread."""
    torch = sys.modules.get("torch")
    return partial(torch.set_grad_enabled, torch.is_grad_enabled()) if torch else nullcontext


def tracked(values: Iterable[object]) -> list[Any]:
    """The tensors among the values that autograd expects a gradient for."""
    return [v for v in values if getattr(v, "requires_grad", False)] if _is_enabled() else []


def tracked_operands(steps: Iterable[Step]) -> list[Any]:
    return tracked(v for step in steps for v in (*step.inputs.values(), *step.attrs.values()))


@cache
def _no_backward() -> Any:
    import torch

    class NoBackward(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, result: Any, message: str, *_sources: Any) -> Any:
            context.mark_dirty(result)
            context.message = message
            return result

        @staticmethod
        def backward(context: Any, *_: Any) -> NoReturn:
            raise Unimplemented(context.message)

    return NoBackward


def forbid_backward(result: Any, sources: Sequence[Any], message: str) -> None:
    """Makes a backward pass fail on its way from the result to the tracked tensors `sources`."""
    # An `out` that a loop fills again and again would otherwise collect a node for each call.
    if result.requires_grad and result._base is None and all(s is not result for s in sources):
        result.detach_()
    if sources or result.requires_grad:
        _no_backward().apply(result, message, *sources)


def guard_results(steps: Sequence[Step], results: Iterable[StepResult]) -> None:
    """For a plain request, whose gradients nothing computes."""
    if not _is_enabled():
        return
    sources = tracked_operands(steps)
    for done in results:
        for value in done.outputs.values():
            if _arrays.is_torch(value) and value.is_floating_point():
                message = (
                    f"this call of {done.op} has no gradients; only the functions of"
                    " kernelserve.torch have them, and those of kernelserve.ops without `out`"
                )
                forbid_backward(value, sources, message)
