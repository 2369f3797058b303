"""What the functions must know of `torch.compile`, `torch.export` and the other tracers."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar, cast

import torch

P = ParamSpec("P")
T = TypeVar("T")


def is_traced() -> bool:
    """Whether something is watching PyTorch's dispatcher, so that a call must go through it."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
    )


def graph_break(function: Callable[P, T]) -> Callable[P, T]:
    """Keeps the compiler from tracing into the client, whose work it cannot see."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        # As a plain decorator, `disable` would import the whole compiler, which takes seconds.
        if torch.compiler.is_compiling():
            return cast(T, torch.compiler.disable(function)(*args, **kwargs))
        return function(*args, **kwargs)

    return call
