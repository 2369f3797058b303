#!/usr/bin/env python3
"""Times the Pairformer's forward and backward passes together under autograd, in this process.

The peer is Boltz's own module with the same weights, on cuEquivariance where that is installed. The
block has Boltz-2's dropout and runs under bf16 autocast. Peak memory is what a step adds to the
weights and inputs. The difference is the norm of that between the two gradients of z, or of q, over
the peer's.
"""

import argparse
import copy
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import kernelserve
import torch
from boltz.model.layers.triangular_attention import primitives
from torch import Tensor

from measure import random_tensor, row, time_alternating, time_launches
from pairformer import random_stack

HAS_CUEQUIVARIANCE = importlib.util.find_spec("cuequivariance_torch") is not None
autocast = torch.autocast("cuda", torch.bfloat16)


@dataclass
class Work:
    """Both functions take `inputs`, and `compared` is the index of one of them."""

    ours: Callable[..., Any]
    peer: Callable[..., Any]
    inputs: Sequence[Tensor]
    weights: Sequence[Tensor] = ()
    compared: int = 0


def _masks(n: int) -> tuple[Tensor, Tensor]:
    mask = torch.ones(1, n, device="cuda")
    return mask, mask[:, :, None] * mask[:, None]


def _both(module: Any, **options: Any) -> tuple[Any, Any]:
    """The accelerated module, and the plain one, which shares its parameters."""
    ours = copy.deepcopy(module, {id(p): p for p in module.parameters()})
    return kernelserve.torch.accelerate(ours, **options), module


@cache
def _block() -> Any:
    with torch.no_grad():
        return random_stack(1, "cuda").layers[0].train()


def sublayer(name: str, n: int) -> Work:
    ours, plain = _both(getattr(_block(), name))
    options = {"mask": _masks(n)[1], "use_kernels": HAS_CUEQUIVARIANCE}
    if name == "transition_z":
        options = {}
    functions = [autocast(partial(module, **options)) for module in (ours, plain)]
    return Work(functions[0], functions[1], [random_tensor(1, n, n, 128)], [*plain.parameters()])


def core(n: int) -> Work:
    mask = _masks(n)[1].bool()[:, :, None, None]

    def plain(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Any:
        if HAS_CUEQUIVARIANCE:
            return primitives.kernel_triangular_attn(q, k, v, bias, mask, 32**-0.5)
        return autocast(primitives._attention)(q * 32**-0.5, k, v, [1e9 * (mask.float() - 1), bias])

    inputs = [random_tensor(1, n, 4, n, 32) for _ in "qkv"] + [random_tensor(1, 1, 4, n, n).float()]
    return Work(partial(kernelserve.torch.triangle_attention, mask=mask), plain, inputs)


def block(pair_dtype: torch.dtype, n: int) -> Work:
    options = {"pair_dtype": pair_dtype, "precision": "default"} if pair_dtype.itemsize == 2 else {}
    ours, plain = _both(_block(), **options)
    mask, pair_mask = _masks(n)
    given = {"mask": mask, "pair_mask": pair_mask, "use_kernels": HAS_CUEQUIVARIANCE}
    inputs = [random_tensor(1, n, 384).float(), random_tensor(1, n, n, 128).to(pair_dtype)]
    functions = [autocast(partial(module, **given)) for module in (ours, plain)]
    return Work(functions[0], functions[1], inputs, [*plain.parameters()], compared=1)


PARTS: dict[str, Callable[[int], Work]] = {
    "outgoing": partial(sublayer, "tri_mul_out"),
    "incoming": partial(sublayer, "tri_mul_in"),
    "core": core,
    "starting": partial(sublayer, "tri_att_start"),
    "ending": partial(sublayer, "tri_att_end"),
    "transition": partial(sublayer, "transition_z"),
    "block": partial(block, torch.float32),
    "block-bf16": partial(block, torch.bfloat16),
}


def stepper(function: Callable[..., Any], work: Work) -> Callable[[], Tensor]:
    """A step gives the gradient that is compared."""
    leaves = [*(x.requires_grad_() for x in work.inputs), *work.weights]
    d_out: list[Tensor] = []

    def step() -> Tensor:
        results = function(*work.inputs)
        results = results if isinstance(results, tuple) else (results,)
        if not d_out:
            generator = torch.Generator("cuda").manual_seed(1)
            d_out.extend(
                torch.randn(y.shape, device="cuda", generator=generator).to(y) for y in results
            )
        return torch.autograd.grad(results, leaves, d_out, allow_unused=True)[work.compared]

    return step


def gradient_and_peak(step: Callable[[], Tensor]) -> tuple[Tensor, int]:
    step()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.manual_seed(0)
    return step().float(), (torch.cuda.max_memory_allocated() - before) >> 20


def measure(part: str, n: int, args: argparse.Namespace) -> None:
    work = PARTS[part](n)
    steps = [stepper(f, work) for f in ([work.ours] if args.no_peers else [work.ours, work.peer])]
    gradients, peaks = zip(*map(gradient_and_peak, steps), strict=True)
    times = time_alternating(steps, args.samples)
    cells = [part, n, f"{times[0]:.0f}", peaks[0]]
    if not args.no_peers:
        difference = (gradients[0] - gradients[1]).norm() / gradients[1].norm()
        cells += [f"{times[1]:.0f}", peaks[1], f"{times[1] / times[0]:.2f}", f"{difference:.4f}"]
    if args.launches:
        launches = time_launches(steps[0], samples=2, ours_only=False)
        cells.append(", ".join(f"{name} {us:.0f}" for name, us in launches))
    row(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=[*PARTS])
    parser.add_argument("--sizes", nargs="+", type=int, default=[384, 512, 768], help="N")
    parser.add_argument("--samples", type=int, default=10)
    parser.add_argument("--launches", action="store_true", help="time each launch of ours")
    parser.add_argument("--no-peers", action="store_true", help="time ours alone")
    args = parser.parse_args()

    header = ["part", "N", "µs", "peak MiB"]
    if not args.no_peers:
        peer = "cuEquivariance" if HAS_CUEQUIVARIANCE else "PyTorch"
        header += [f"{peer} µs", "its peak MiB", "ratio", "difference"]
    header += ["launches µs"] * args.launches
    row(header)
    row("---" for _ in header)
    with kernelserve.connect("local", device="cuda:0"):
        for part in args.parts:
            for n in args.sizes:
                measure(part, n, args)


if __name__ == "__main__":
    main()
