import gc
import weakref

import ml_dtypes
import numpy as np
import pytest

import kernelserve
from kernelserve import ops
from support import assert_close, assert_same, normal

pytestmark = pytest.mark.usefixtures("ks")


def attention(q, k, v, scale, causal):
    """Of one sequence, as [H,S,D]."""
    scores = q.astype(np.float64) @ k.swapaxes(-1, -2) * scale
    rows, columns = scores.shape[-2:]
    weights = np.exp(scores) * (np.tri(rows, columns, columns - rows) if causal else 1)
    return weights / weights.sum(-1, keepdims=True) @ v


def quantized(ks, x, layout):
    """Elements, scales, and the values that they stand for."""
    natural = ks.run("quantize_mxfp8", {"x": x})
    values = natural["out"].astype(np.float32) * natural["scale"].astype(np.float32).repeat(32, -1)
    return natural["out"], ks.run("quantize_mxfp8", {"x": x}, sf_layout=layout)["scale"], values


def test_products():
    a, b, c = normal(2, 3, 5), normal(2, 5, 4), normal(4)
    assert_close(ops.mm(a[0], b[0]), a[0] @ b[0])
    assert_close(ops.bmm(a, b), a @ b)
    assert_close(ops.addmm(c, a[0], b[0]), c + a[0] @ b[0])
    assert_close(ops.addmm(c, a[0], b[0], beta=2, alpha=3), 2 * c + 3 * a[0] @ b[0])


def test_a_resident_input_chooses_the_client():
    a = normal(3, 3)
    with kernelserve.Client() as other:
        square = ops.mm(other.put(a), a, keep=True)
        assert square.client is other
        assert_close(square.numpy(), a @ a)
        assert ops.mm(a, a, client=other, keep=True).client is other


def test_dropped_clients_go_and_the_default_still_returns_to_their_server(ks, server):
    dropped = [weakref.ref(kernelserve.connect(server.local)) for _ in range(3)]
    with kernelserve.connect(server.address) as newest:
        gc.collect()
        assert kernelserve.default_client() is newest
        assert [reference() for reference in dropped] == [None] * 3
    while (client := kernelserve.default_client()) is not ks:
        with client:
            assert client.address == server.local and client.info()
        dropped.pop()
    assert len(dropped) < 3


def test_out_is_filled_or_refused():
    a, out = normal(3, 3), np.zeros((3, 3), np.float32).T
    assert ops.mm(a, a, out=out) is out
    assert_close(out, a @ a)
    with pytest.raises(kernelserve.InvalidArgument, match=r"float16\[3, 3\]; expected float32"):
        ops.mm(a, a, out=out.astype(np.float16))
    with pytest.raises(kernelserve.InvalidArgument, match="exclude"):
        ops.mm(a, a, out=out, keep=True)
    with pytest.raises(kernelserve.InvalidArgument, match="must be a NumPy array"):
        ops.mm(a, a, out=[])


@pytest.mark.parametrize("layout", ["natural", "cublas_blocked"])
def test_mxfp8_products(ks, layout):
    x, x_scale, x_values = quantized(ks, normal(5, 64), layout)
    w, w_scale, w_values = quantized(ks, normal(3, 7, 64), layout)
    out = np.zeros((5, 7), ml_dtypes.bfloat16)
    assert ops.mm_mxfp8(x, x_scale, w[1], w_scale[1], out, layout) is out
    assert_close(out, x_values @ w_values[1].T, 2**-8)

    out = ops.grouped_gemm_mxfp8(x, x_scale, w, w_scale, [2, 0, 3], num_sms=4, sf_layout=layout)
    expected = np.vstack([x_values[:2] @ w_values[0].T, x_values[2:] @ w_values[2].T])
    assert_close(out, expected, 2**-8)
    with pytest.raises(kernelserve.InvalidArgument, match="split_sizes"):
        ops.grouped_gemm_mxfp8(x, x_scale, w, w_scale, [2, 0, 4], sf_layout=layout)


@pytest.mark.parametrize("causal", [False, True])
def test_flash_attn(causal):
    q, k, v = normal(2, 3, 4, 16), normal(2, 3, 6, 16), normal(2, 3, 6, 16)
    assert_close(ops.flash_attn(q, k, v, causal), attention(q, k, v, 0.25, causal))
    assert_close(ops.flash_attn(q, k, v, causal, 0.1), attention(q, k, v, 0.1, causal))


@pytest.mark.parametrize("causal", [False, True])
def test_flash_attn_varlen(causal):
    q, k, v = normal(5, 2, 16), normal(9, 2, 16), normal(9, 2, 16)
    out = ops.flash_attn_varlen(q, k, v, [0, 2, 5], [0, 5, 9], 3, 5, sm_scale=0.1, causal=causal)
    assert_same(ops.flash_attn_varlen(q, k, v, [0, 2, 5], [0, 5, 9], 3, 5, 0.1, causal), out)
    for rows, keys in [(slice(0, 2), slice(0, 5)), (slice(2, 5), slice(5, 9))]:
        sequence = (array.swapaxes(0, 1) for array in (q[rows], k[keys], v[keys]))
        assert_close(out[rows].swapaxes(0, 1), attention(*sequence, 0.1, causal))


@pytest.mark.parametrize(
    ("arguments", "keywords"),
    [
        ([0.0], {"causal": True}),
        ([0.1], {}),
        ([0.1], {"causal": True}),
        ([0.1, 1], {}),
        ([0.1, 0.25], {}),
        ([0.1, None], {"causal": True}),
        ([0.1, 1, True], {}),
        ([0.1], {"softmax_scale": None}),
    ],
)
def test_flash_attentions_dropout_is_not_taken_for_a_scale(arguments, keywords):
    q = normal(5, 2, 16)
    with pytest.raises(kernelserve.InvalidArgument, match="dropout_p"):
        ops.flash_attn_varlen(q, q, q, [0, 5], [0, 5], 5, 5, *arguments, **keywords)


@pytest.mark.parametrize("scale", [None, 24**-0.5, np.float32(24**-0.5), 1.0, 1.3])
def test_a_scale_that_is_no_dropout_may_stand_alone(ks, scale):
    q = normal(5, 2, 24)
    given = ks.put(q), q, q, [0, 5], [0, 5], 5, 5
    expected = ops.flash_attn_varlen(*given, sm_scale=scale)
    assert_same(ops.flash_attn_varlen(*given, scale), expected)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_flash_attentions_dropout_is_not_taken_for_causal(dropout):
    q = normal(1, 5, 2, 16)
    with pytest.raises(kernelserve.InvalidArgument, match="dropout_p"):
        ops.flash_attn(q, q, q, dropout, 0.25)


def test_other_outputs_are_refused():
    q = normal(1, 2, 5, 16)
    with pytest.raises(kernelserve.InvalidArgument, match="returns only `out`"):
        ops.flash_attn(q, q, q, outputs=["lse"])


def test_addmm_glu_and_bmm_shared_a():
    a, b, bias, y = normal(3, 5), normal(2, 5, 4), normal(4), normal(3, 4)
    x = bias + a @ b[0]
    assert_close(ops.addmm_glu(bias, a, b[0], y), x + x * y)
    assert_close(ops.bmm_shared_a(a, b), np.stack([a @ matrix for matrix in b]))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float16, 2**-10)])
def test_ikbo_lce(ks, sent, dtype, tolerance):
    shapes = [(3, 5), (3, 7), (4, 5, 6), (2, 7, 6)]
    operands, index = [normal(*shape, dtype=dtype) for shape in shapes], [1, 0, 1, 1]
    w_cand, w_user, e_cand, e_user = (array.astype(np.float64) for array in operands)
    out = ops.ikbo_lce(*operands, index, timeout=60)
    assert out.dtype == dtype and len(sent["Run"]) == 1
    assert_close(out, w_cand @ e_cand + w_user @ e_user[index], tolerance)
    assert_close(ops.ikbo_lce(*map(ks.put, operands), index, keep=True).numpy(), out, tolerance)
    with pytest.raises(kernelserve.InvalidArgument, match="c_index"):
        ops.ikbo_lce(*operands, [1, 0, 2, 1])


def test_ikbo_fa():
    q, k, v, index = normal(4, 3, 2, 16), normal(2, 6, 2, 16), normal(2, 6, 2, 16), [1, 1, 0, 1]
    repeated = (array.swapaxes(1, 2) for array in (q, k[index], v[index]))
    assert_close(ops.ikbo_fa(q, k, v, index).swapaxes(1, 2), attention(*repeated, 0.25, False))
    with pytest.raises(kernelserve.InvalidArgument, match="kv_index"):
        ops.ikbo_fa(q, k, v, [0, 0, 0, 2])


@pytest.mark.parametrize("alpha", [None, 0.1])
def test_cross_attention(alpha):
    q, k, v = normal(5, 2, 16), normal(9, 2, 16), normal(9, 2, 16)
    out = ops.cross_attention(q, k, v, [0, 2, 5], [0, 5, 9], 7, alpha)
    for rows, keys in [(slice(0, 2), slice(0, 5)), (slice(2, 5), slice(5, 9))]:
        scores = np.einsum("ihd,jhd->hij", q[rows], k[keys]) * (alpha or 0.25)
        expected = np.einsum("hij,jhd->ihd", scores / (1 + np.exp(-scores)), v[keys]) / 7
        assert_close(out[rows], expected)
    with pytest.raises(kernelserve.InvalidArgument, match="max_seq_len"):
        ops.cross_attention(q, k, v, [0, 5], [0, 9], 0)
