"""The small operators, whose time is that of moving their bytes."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.nn import functional

from call import Attrs
from measure import Case, accuracy_rule

ROWS, WIDTH = 16384, 4096
LEAST_SHARE_OF_COPY = 0.85

Peer = Callable[..., torch.Tensor]


def normal(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def beside_pytorch(
    op: str, inputs: dict[str, torch.Tensor], peer: Peer, attrs: Attrs | None = None
) -> Case:
    """`peer` takes the inputs in order."""
    first = next(iter(inputs.values()))
    sizes = "×".join(map(str, first.shape))
    options = "".join(f" {name}={value}" for name, value in (attrs or {}).items())
    exact = peer(*(x.double() if x.is_floating_point() else x for x in inputs.values()))
    return Case(
        name=f"{op}{options} {sizes} {str(first.dtype).removeprefix('torch.')}",
        op=op,
        inputs=inputs,
        attrs=attrs or {},
        peers={"PyTorch": partial(peer, *inputs.values())},
        check=accuracy_rule(exact, peer(*inputs.values())),
        unit="GB/s",
    )


def beside_copy(
    op: str, inputs: dict[str, torch.Tensor], peer: Peer, attrs: Attrs | None = None
) -> Case:
    """The copy moves what the operator must, so the ratio is our share of its bandwidth."""
    case = beside_pytorch(op, inputs, peer, attrs)
    moved = sum(x.nbytes for x in (*inputs.values(), peer(*inputs.values())))
    source, target = (normal(torch.float32, moved // 8) for _ in range(2))
    case.peers = {"copy": partial(target.copy_, source), **case.peers}
    case.least_ratio = LEAST_SHARE_OF_COPY
    return case


def layer_norm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return functional.layer_norm(x, weight.shape, weight, bias)


def layer_norm_inputs(dtype: torch.dtype, rows: int, width: int) -> dict[str, torch.Tensor]:
    return {
        "x": normal(dtype, rows, width),
        "weight": normal(dtype, width),
        "bias": normal(dtype, width),
    }


def rms_norm_case(x: torch.Tensor) -> Case:
    return beside_copy(
        "rms_norm",
        {"x": x, "weight": normal(x.dtype, x.shape[-1])},
        lambda x, weight: functional.rms_norm(x, weight.shape, weight, 1e-6),
        {"eps": 1e-6},
    )


def _cases_of(dtype: torch.dtype) -> Iterator[Case]:
    x, other = (normal(dtype, ROWS, WIDTH) for _ in range(2))
    row = normal(dtype, WIDTH)
    yield beside_copy("mul", {"a": x, "b": other}, torch.mul)
    yield beside_copy("sub", {"a": x, "b": row}, torch.sub)
    positive = x.abs() + 0.5
    yield beside_copy("div", {"a": other, "b": positive}, torch.div)
    yield beside_copy("pow", {"a": positive, "b": other}, torch.pow)
    for name in ("exp", "sigmoid", "tanh"):
        yield beside_copy(name, {"x": x}, getattr(torch, name))
    for name in ("log", "sqrt"):
        yield beside_copy(name, {"x": positive}, getattr(torch, name))
    for name in ("relu", "gelu", "silu"):
        yield beside_copy(name, {"x": x}, getattr(functional, name))
    yield beside_copy("sum", {"x": x}, torch.sum)
    for axis in (0, 1):
        yield beside_copy("sum", {"x": x}, partial(torch.sum, dim=axis), {"axis": axis})
    yield beside_copy("max", {"x": x}, partial(torch.amax, dim=1), {"axis": 1})
    for width in (WIDTH // 32, WIDTH, WIDTH * 4):
        yield beside_copy("softmax", {"x": x.view(-1, width)}, partial(torch.softmax, dim=1))
    yield beside_copy("layer_norm", layer_norm_inputs(dtype, ROWS, WIDTH), layer_norm)
    yield rms_norm_case(x)
    yield beside_copy(
        "batch_norm",
        {"x": x.view(-1, WIDTH // 16, 32, 32)}
        | {name: row[: WIDTH // 16].abs() for name in ("running_mean", "running_var")},
        functional.batch_norm,
    )


def cases() -> Iterator[Case]:
    """The small operators beside a device copy of as many bytes, and beside PyTorch."""
    for dtype in (torch.float32, torch.bfloat16):
        yield from _cases_of(dtype)


def _long_reductions(dtype: torch.dtype) -> Iterator[Case]:
    """Those whose rows, columns or channels do not fit in one block's registers."""
    for shape in ((2048, 32000), (1024, 50257), (512, 131072), (512, 151936)):
        yield beside_copy("softmax", {"x": normal(dtype, *shape)}, partial(torch.softmax, dim=1))
    yield beside_copy("layer_norm", layer_norm_inputs(dtype, 1024, 65536), layer_norm)
    yield rms_norm_case(normal(dtype, 1024, 65536))
    equal_sizes = [(rows, ROWS * WIDTH // rows) for rows in (256, 2048, 8192, ROWS, 65536)]
    for shape in (*equal_sizes, (12000, 5000)):
        x = normal(dtype, *shape)
        yield beside_copy("softmax", {"x": x}, partial(torch.softmax, dim=0), {"axis": 0})
    for images in ((256, 256, 32, 32), (128, 128, 56, 56), (128, 512, 28, 28)):
        yield beside_copy(
            "batch_norm",
            {"x": normal(dtype, *images)},
            lambda x: functional.batch_norm(x, None, None, training=True),
        )


def _other_functions(x: torch.Tensor) -> Iterator[Case]:
    tanh_form = {"approximate": "tanh"}
    yield beside_copy("gelu", {"x": x}, partial(functional.gelu, **tanh_form), {**tanh_form})
    for name in ("gelu", "silu"):
        slope = getattr(torch.ops.aten, f"{name}_backward")
        yield beside_copy(
            "activation_backward",
            {"x": x, "d_out": torch.randn_like(x)},
            partial(lambda slope, x, d_out: slope(d_out, x), slope),
            {"activation": name},
        )


def _other_cases_of(dtype: torch.dtype) -> Iterator[Case]:
    x, odd = normal(dtype, ROWS, WIDTH), normal(dtype, ROWS, WIDTH - 1)
    yield beside_copy("sum", {"x": odd}, partial(torch.sum, dim=1), {"axis": 1})
    yield beside_copy("softmax", {"x": odd}, partial(torch.softmax, dim=1))
    yield beside_copy("layer_norm", layer_norm_inputs(dtype, ROWS, WIDTH - 1), layer_norm)
    yield from _other_functions(x)
    yield from _long_reductions(dtype)
    yield beside_copy("transpose", {"x": x}, lambda x: x.T.contiguous())
    ids = torch.randperm(ROWS, device="cuda")
    yield beside_copy("embedding", {"weight": x, "ids": ids}, lambda x, ids: x[ids])


def other_cases() -> Iterator[Case]:
    """With no least ratio: odd widths, more functions, long reductions, and data movement."""
    for dtype in (torch.float32, torch.bfloat16):
        for case in _other_cases_of(dtype):
            case.least_ratio = 0
            yield case
