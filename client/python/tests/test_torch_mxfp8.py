"""The quantiser's bytes and the blocked layout, against torchao's."""

import pytest

import kernelserve
from support import needs

torch = needs("torch")
mx = needs("torchao.prototype.mx_formats.mx_tensor")

MODES = {"floor": mx.ScaleCalculationMode.FLOOR, "ceil": mx.ScaleCalculationMode.RCEIL}


def their_bytes(x, rounding):
    scale, elements = mx.to_mx(x, torch.float8_e4m3fn, 32, MODES[rounding])
    return elements.view(torch.uint8), scale.view(torch.uint8)


def our_bytes(ks, x, rounding, layout="natural"):
    result = ks.run("quantize_mxfp8", {"x": x}, rounding=rounding, sf_layout=layout)
    assert result.kernel.startswith("quantize_mxfp8.")
    return result["out"].view(torch.uint8), result["scale"].view(torch.uint8)


def random(*shape, spread=0):
    """Each block's magnitude is a power of two from 2^-spread to 2^spread."""
    generator = torch.Generator().manual_seed(0)
    blocks = torch.randn(*shape[:-1], shape[-1] // 32, 32, generator=generator)
    exponents = torch.randint(-spread, spread + 1, (*blocks.shape[:-1], 1), generator=generator)
    return (blocks * 2.0**exponents).flatten(-2)


def edges():
    """Blocks of zeros, and maxima at and beside the points where either rule changes its scale."""
    ramp = torch.arange(-16, 16) / 16
    maxima = torch.tensor([0, 255, 256, 258, 446, 448, 450, 480, 510, 512])
    return torch.cat([maxima[:, None] * ramp * 2.0**power for power in (-60, -8, 0, 60)])


def every_bf16():
    """Each value from 2^-30 up to 448 beside a 448, which covers every tie and subnormal."""
    values = torch.arange(97 << 7, 0x43E1, dtype=torch.int16).view(torch.bfloat16).float()
    return torch.stack([torch.full_like(values, 448), values, -values, 0 * values], 1).repeat(1, 8)


@pytest.mark.parametrize("rounding", MODES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("make", [lambda: random(257, 288, spread=100), edges, every_bf16])
def test_elements_and_scales_are_the_same_bytes(ks, rounding, dtype, make):
    x = make().to(dtype)
    for ours, theirs in zip(our_bytes(ks, x, rounding), their_bytes(x, rounding), strict=True):
        assert torch.equal(ours, theirs)


@pytest.mark.parametrize("rounding", MODES)
@pytest.mark.parametrize("shape", [(1, 1, 32), (1, 128, 128), (1, 129, 160), (3, 300, 416)])
def test_the_blocked_layout_is_the_same_bytes(ks, rounding, shape):
    x = random(*shape, spread=50)
    theirs = torch.stack([mx.to_blocked(scale) for scale in their_bytes(x, rounding)[1]])
    assert torch.equal(our_bytes(ks, x, rounding, "cublas_blocked")[1].flatten(1), theirs)


def test_a_product_reads_what_torchao_wrote(ks):
    operands, values = [], []
    for x in (random(130, 160, spread=3), random(70, 160, spread=2)):
        scale, elements = mx.to_mx(x, torch.float8_e4m3fn, 32)
        operands += [elements, mx.to_blocked(scale)]
        values.append(mx.to_dtype(elements, scale, elements.dtype, 32, torch.float32).double())
    out = kernelserve.ops.mm_mxfp8(*operands, None, "cublas_blocked", "full")
    expected = values[0] @ values[1].T
    assert (out - expected).abs().max() <= 2**-8 * expected.abs().max()
