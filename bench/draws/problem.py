"""A problem that holds no memory yet, and the random choices that make one."""

import math
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
Tensors = dict[str, Tensor]
# Prepares, which is not timed, and gives the call that is.
Peer = Callable[[Tensors], Callable[[], Any]]

DTYPE_NAMES = {
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.uint8: "u8",
    torch.bool: "bool",
}


class Spec(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    fill: Callable[[tuple[int, ...]], Tensor] = torch.randn

    def make(self, device: str) -> Tensor:
        with torch.device(device):
            return self.fill(self.shape).to(self.dtype)

    def __str__(self) -> str:
        return f"{DTYPE_NAMES[self.dtype]}[{','.join(map(str, self.shape))}]"


def normal(dtype: torch.dtype, *shape: int) -> Spec:
    return Spec(dtype, shape)


def positive(dtype: torch.dtype, *shape: int) -> Spec:
    return Spec(dtype, shape, lambda shape: torch.rand(shape) + 0.5)


def matrix(dtype: torch.dtype, *shape: int) -> Spec:
    """Weights whose products keep the size of their input."""
    return Spec(dtype, shape, lambda shape: torch.randn(shape) / shape[-1] ** 0.5)


def integers(dtype: torch.dtype, low: int, end: int, *shape: int) -> Spec:
    return Spec(dtype, shape, partial(torch.randint, low, end))


def distinct(end: int, *shape: int) -> Spec:
    return Spec(
        torch.int32, shape, lambda shape: torch.randperm(end)[: math.prod(shape)].view(shape)
    )


def listed(values: Sequence[int]) -> Spec:
    return Spec(torch.int32, (len(values),), lambda _: torch.tensor(values))


def flags(*shape: int) -> Spec:
    return Spec(torch.bool, shape, lambda shape: torch.rand(shape) < 0.9)


@dataclass
class Problem:
    op: str
    inputs: dict[str, Spec]
    peer: Peer | None  # Without one, the floor stands in.
    attrs: dict[str, Any] = field(default_factory=dict)
    flops: float = 0  # Roughly, as are the elements of the largest output or intermediate.
    largest: float = 0
    compared: str = "out"  # The output that the peer gives too. Empty if there is none.
    outputs: Sequence[str] | None = None  # Where not the operator's usual ones.
    forward: "Problem | None" = None  # Its outputs take the place of the inputs of their names.

    def fits(self, most_elements: int) -> bool:
        sizes = (math.prod(spec.shape) for spec in self.inputs.values())
        return max(self.largest, *sizes) <= most_elements and self.flops**2 <= most_elements**3

    def __str__(self) -> str:
        """As the arguments of `kernelserve bench`."""
        inputs = (f"{name}={spec}" for name, spec in self.inputs.items())
        attrs = (f"--attr {name}={str(value).lower()}" for name, value in self.attrs.items())
        return " ".join([self.op, *inputs, *attrs])


def in_order(function: Callable[..., Any]) -> Peer:
    return lambda tensors: partial(function, *tensors.values())


def by_name(function: Callable[..., Any], **options: Any) -> Peer:
    return lambda tensors: partial(function, **tensors, **options)


def backward(forward: Problem, d_out: Spec, wanted: Iterable[str], compared: str) -> Problem:
    """Autograd's pass alone is the peer. `compared` is the gradient of the first of `wanted`."""

    def peer(tensors: Tensors) -> Callable[[], Tensor]:
        assert forward.peer
        given = {name: tensors[name].detach() for name in forward.inputs}
        leaves = [given[name].requires_grad_() for name in wanted]
        with torch.enable_grad():
            out = forward.peer(given)()
        seed = tensors["d_out"].view(out.shape).to(out.dtype)
        return lambda: torch.autograd.grad(out, leaves, seed, retain_graph=True)[0]

    return replace(
        forward,
        op=f"{forward.op}_backward",
        inputs=forward.inputs | {"d_out": d_out},
        peer=peer,
        flops=3 * forward.flops,
        compared=compared if forward.compared else "",
    )


class Draw:
    """A problem's sizes scatter around one level, so that some are tiny and some are large."""

    def __init__(self, seed: str) -> None:
        self._random = random.Random(seed)
        self._level = self._random.random()

    def shrink(self) -> bool:
        """False once sizes can get no smaller."""
        self._level -= 0.02
        return self._level > -1

    def chance(self, share: float = 0.5) -> bool:
        return self._random.random() < share

    def of(self, *choices: T) -> T:
        return self._random.choice(choices)

    def between(self, low: int, high: int) -> int:
        return self._random.randint(low, high)

    def some(self, choices: Mapping[str, T], share: float = 0.5) -> dict[str, T]:
        return {name: value for name, value in choices.items() if self.chance(share)}

    def size(self, high: int, low: int = 1) -> int:
        reach = min(max(self._random.gauss(self._level, 0.2), 0), 1)
        return round(low * math.pow(high / low, reach))

    def width(self, high: int, step: int = 0) -> int:
        """A model's widths are mostly, but not always, round."""
        step = step or self.of(1, 8, 8, 64, 64, 64)
        return max(self.size(high, 8) // step, 1) * step

    def shape(self) -> tuple[int, ...]:
        leading = self.of((), (), (self.size(32),))
        return (*leading, self.size(1 << 16), self.width(1 << 17 if self.chance(0.2) else 1 << 14))

    def parts(self, total: int, count: int) -> list[int]:
        cuts = sorted(self.between(0, total) for _ in range(count - 1))
        return [end - start for start, end in zip([0, *cuts], [*cuts, total], strict=True)]

    def floating(self) -> torch.dtype:
        return self.of(torch.bfloat16, torch.bfloat16, torch.float16, torch.float32)

    def integer(self) -> torch.dtype:
        return self.of(torch.int32, torch.int64)


Drawer = Callable[[Draw, str], Problem]
