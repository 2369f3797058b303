"""The stand-ins for cuEquivariance's attention functions, against their formulas and Boltz."""

import sys
from functools import partial
from types import SimpleNamespace

import pytest

import kernelserve
from pairformers import S, boltz2, call, inputs, torch, weights_of

functional = torch.nn.functional
triangle_attention = kernelserve.torch.triangle_attention
attention_pair_bias = kernelserve.torch.attention_pair_bias
assert_close = partial(torch.testing.assert_close, rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-4), (torch.bfloat16, 2e-2)])
def test_triangle_attention(ks, device, dtype, tolerance):
    normal = partial(torch.randn, device=device)
    q, k, v = (normal(2, 3, length, 4, 32).to(dtype).transpose(2, 3) for length in (5, 9, 9))
    bias, lengths = normal(2, 1, 4, 5, 9), torch.tensor([9, 0, 4, 1, 12, 8], device=device)
    lengths = lengths.int().reshape(2, 3, 1, 1, 1)
    prefix, holes = torch.arange(9, device=device) < lengths, normal(2, 3, 1, 1, 9) > 0

    def check(actual, mask, scale=32**-0.5, batch=slice(None)):
        logits = torch.where(mask, scale * q.float() @ k.float().mT + bias, -1e9)
        expected = (logits.softmax(-1) @ v.float()).to(dtype)
        assert_close(actual, expected[batch], rtol=tolerance, atol=tolerance)

    check(triangle_attention(q, k, v, bias), torch.ones_like(holes))
    check(triangle_attention(q, k, v, bias, holes, 0.3), holes, 0.3)
    check(triangle_attention(q, k, v, bias, kv_lengths=lengths), prefix)
    check(triangle_attention(q[0], k[0], v[0], bias[0], holes[0]), holes, batch=slice(1))
    with pytest.raises(kernelserve.InvalidArgument, match="not both"):
        triangle_attention(q, k, v, bias, holes, kv_lengths=lengths)
    with pytest.raises(kernelserve.Unimplemented, match="return_aux"):
        triangle_attention(q, k, v, bias, return_aux=True)


def test_boltz_can_call_ours_as_cuequivariances(ks, sent, monkeypatch):
    ours = SimpleNamespace(**vars(kernelserve.torch))
    monkeypatch.setitem(sys.modules, "cuequivariance_torch.primitives.triangle", ours)
    assert_close(call(boltz2(), *inputs(), use_kernels=True), call(boltz2(), *inputs()))
    assert [run.steps[0].op for run in sent["Run"]].count("triangle_attention_core") == 4


@pytest.fixture(params=[True, False], ids=["autograd", "no_grad"])
def _either_mode(request):
    """`attention_pair_bias` is one request without autograd, and several under it."""
    with torch.set_grad_enabled(request.param):
        yield


@pytest.mark.usefixtures("_either_mode")
@pytest.mark.parametrize("replicas", [1, 3])
def test_attention_pair_bias_is_boltzs(ks, device, replicas):
    layer, (s, z, mask, _) = boltz2().layers[0].to(device), inputs(device=device)
    s, masks = torch.randn(2 * replicas, 7, S, device=device), mask.repeat_interleave(replicas, 0)
    y, weights = layer.pre_norm_s(s), weights_of(layer)
    expected = layer.attention(y, z, masks, y, replicas)
    out, nothing = attention_pair_bias(s, z, mask, 3, **weights)
    assert_close((out, nothing), (expected, None))
    out, z_proj = attention_pair_bias(s, z, masks, 3, **weights, return_z_proj=True)
    assert_close((out, z_proj), (expected, layer.attention.proj_z(z)))
    assert_close(attention_pair_bias(s, z_proj, mask, 3, **weights, is_cached_z_proj=True)[0], out)
    with torch.autocast(device, torch.bfloat16):
        rounded = attention_pair_bias(s, z, mask, 3, **weights)[0]
    assert_close(rounded, expected.bfloat16(), rtol=3e-2, atol=3e-2)
    with pytest.raises(kernelserve.InvalidArgument, match=r"mask is \[2, 3\]"):
        attention_pair_bias(s, z, mask[:, :3], 3, **weights)


@pytest.mark.usefixtures("_either_mode")
@pytest.mark.parametrize("norm_kind", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize("inf", [1e4, 1e9])
def test_attention_pair_biass_options(ks, norm_kind, inf):
    s, z, mask, _ = inputs(lengths=(5, 0))
    w = weights_of(boltz2().layers[0]) | {"b_proj_z": torch.randn(3), "w_ln_q": torch.randn(S)}
    w |= {f"b_proj_{name}": torch.randn(S) for name in "kvgo"} | {"w_ln_k": torch.randn(S)}
    if norm_kind == "rms_norm":
        w |= {"b_ln_a": None, "b_ln_z": None}

    def norm(name, x):
        x = getattr(functional, norm_kind)(x, x.shape[-1:], w[f"w_ln_{name}"], eps=0.1)
        return x if w.get(f"b_ln_{name}") is None else x + w[f"b_ln_{name}"]

    def linear(name, x):
        return functional.linear(x, w[f"w_proj_{name}"], w[f"b_proj_{name}"])

    y = norm("a", s)
    projected = norm("q", linear("q", y)), norm("k", linear("k", y)), linear("v", y)
    q, k, v = (x.unflatten(-1, (3, -1)).transpose(1, 2) for x in projected)
    logits = 0.2 * q @ k.mT + linear("z", norm("z", z)).permute(0, 3, 1, 2)
    heads = (logits + inf * (mask[:, None, None] - 1)).softmax(-1) @ v
    expected = linear("o", linear("g", y).sigmoid() * heads.transpose(1, 2).flatten(2))
    options = {"inf": inf, "eps": 0.1, "attn_scale": 0.2, "norm_kind": norm_kind}
    out, _ = attention_pair_bias(s, z, mask, 3, **w, **options)
    # Subtracting 1e4 rounds the formula's logits to thousandths.
    assert_close(out, expected, rtol=2e-3, atol=2e-3)
