"""The gradients agree with PyTorch's autograd, and attention's variants with their formulas."""

from functools import partial
from itertools import pairwise

import pytest

torch = pytest.importorskip("torch")
F = torch.nn.functional
close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)

QUERIES = [0, 9, 9, 22]
KEYS = [0, 14, 17, 40]
TARGETS = [3, 0, 5]


def operands(*shapes):
    return {
        name: torch.randn(shape, requires_grad=True)
        for name, shape in zip("qkv", shapes, strict=True)
    }


def saved_by(run, inputs, attrs):
    forward = run("attention", inputs, outputs=["out", "lse"], **attrs)
    return {name: forward[name] for name in ("out", "lse")}


def check_backward(run, op, inputs, out, attrs, saved=None):
    d_out = torch.randn_like(out)
    out.backward(d_out)
    ours = run(f"{op}_backward", inputs | (saved or {}) | {"d_out": d_out}, **attrs)
    close([ours[f"d{name}"] for name in "qkv"], [inputs[name].grad for name in "qkv"])


def packed(inputs, key_offsets, weigh):
    """Each sequence's weigh(index, scores [H,Lq,Lk]) times its values."""
    q, k, v = (inputs[name].transpose(0, 1) for name in "qkv")
    k, v = (x.repeat_interleave(len(q) // len(k), 0) for x in (k, v))
    spans = zip(pairwise(QUERIES), pairwise(key_offsets), strict=True)
    parts = [
        weigh(i, q[:, a:b] @ k[:, c:d].mT) @ v[:, c:d] for i, ((a, b), (c, d)) in enumerate(spans)
    ]
    return torch.cat(parts, 1).transpose(0, 1)


@pytest.mark.parametrize("masked", [False, True])
def test_attention_backward(run, masked):
    inputs = operands((2, 4, 11, 8), (2, 2, 13, 8), (2, 2, 13, 6))
    attrs = {"layout": "bhsd", "causal": not masked, "causal_align": "top_left"}
    if masked:
        inputs["mask"] = torch.randn(11, 13).index_fill(0, torch.tensor([4]), -torch.inf)
    out = F.scaled_dot_product_attention(*inputs.values(), is_causal=not masked, enable_gqa=True)
    check_backward(run, "attention", inputs, out, attrs, saved_by(run, inputs, attrs))


@pytest.mark.parametrize("shape", [(2, 4, 11, 13), (11, 13), (2, 1, 1, 13), (4, 11, 1)])
def test_the_gradient_of_a_bias(run, shape):
    inputs = operands((2, 4, 11, 8), (2, 4, 13, 8), (2, 4, 13, 6))
    inputs["mask"] = torch.randn(shape, requires_grad=True)
    scores = 2 * torch.tanh(inputs["q"] @ inputs["k"].mT / 4) + inputs["mask"]
    d_out = torch.randn(2, 4, 11, 6)
    (scores.softmax(-1) @ inputs["v"]).backward(d_out)
    attrs = {"layout": "bhsd", "scale": 0.5, "softcap": 2.0}
    given = inputs | saved_by(run, inputs, attrs) | {"d_out": d_out}
    ours = run("attention_backward", given, outputs=["d_mask"], **attrs)
    close(ours["d_mask"], inputs["mask"].grad)


def test_attention_backward_with_a_window_and_a_cap(run):
    inputs = operands((22, 4, 8), (40, 2, 8), (40, 2, 6))
    inputs |= {"cu_seqlens_q": torch.tensor(QUERIES), "cu_seqlens_k": torch.tensor(KEYS)}
    attrs = {"scale": 0.5, "softcap": 2.0, "causal": True, "window_left": 4}

    def weigh(_, scores):
        shift = scores.shape[2] - scores.shape[1]
        seen = torch.ones_like(scores).tril(shift).triu(shift - 4).bool()
        return (2 * torch.tanh(scores / 4)).masked_fill(~seen, -torch.inf).softmax(-1)

    saved = saved_by(run, inputs, attrs)
    check_backward(run, "attention", inputs, packed(inputs, KEYS, weigh), attrs, saved)


def attend(inputs):
    scores = inputs["q"] @ inputs["k"].mT / inputs["q"].shape[-1] ** 0.5
    return (scores + inputs.get("mask", 0)).softmax(-1) @ inputs["v"]


@pytest.mark.parametrize("hidden", [torch.finfo().min, -1e9])
def test_gradients_of_rows_that_a_finite_bias_hides(run, hidden):
    inputs = operands((1, 2, 9, 16), (1, 2, 150, 16), (1, 2, 150, 8))
    inputs["mask"] = torch.full((9, 150), hidden).tril(-1)
    inputs["mask"][::4] = hidden
    attrs = {"layout": "bhsd"}
    saved = saved_by(run, inputs, attrs)
    close(saved["out"], attend(inputs).detach())
    check_backward(run, "attention", inputs, attend(inputs), attrs, saved)


def test_gradients_of_huge_equal_scores(run):
    q, v, d_out = torch.full((1, 7, 1, 64), 4096.0), *torch.randn(2, 1, 7, 1, 4)
    inputs = {"q": q, "k": q, "v": v}
    ours = run("attention_backward", inputs | saved_by(run, inputs, {}) | {"d_out": d_out})
    close(ours["dv"], d_out.mean(1, keepdim=True).expand_as(v))


@pytest.mark.parametrize("bias", [50.0, 5000.0, -10000.0])
def test_an_lse_merged_over_parts_of_the_keys_stands(run, bias):
    inputs = operands((1, 2, 9, 16), (1, 2, 20, 16), (1, 2, 20, 8))
    inputs["mask"] = torch.tensor(bias)
    d_out = torch.randn(1, 2, 9, 8)
    attend(inputs).backward(d_out)
    given = inputs | saved_by(run, inputs, {"layout": "bhsd"}) | {"d_out": d_out}
    parts = [
        run("attention_backward", given | {"k": k, "v": v}, layout="bhsd")
        for k, v in zip(inputs["k"].chunk(2, 2), inputs["v"].chunk(2, 2), strict=True)
    ]
    # A probability is only as exact as the f32 lse.
    tolerance = max(1e-4, abs(bias) * torch.finfo().eps)
    near = partial(close, rtol=tolerance, atol=tolerance)
    near(sum(part["dq"] for part in parts), inputs["q"].grad)
    near(torch.cat([part["dk"] for part in parts], 2), inputs["k"].grad)


def test_tokens_after_the_last_offset_get_zeros(run):
    def padded(x, value):
        return F.pad(x.detach(), (0, 0, 0, 0, 0, 3), value=value)

    used = operands((22, 4, 8), (40, 2, 8), (40, 2, 6))
    out = packed(used, KEYS, lambda _, scores: (scores / 8**0.5).softmax(-1))
    d_out = torch.randn_like(out)
    out.backward(d_out)
    inputs = {name: padded(x, torch.nan) for name, x in used.items()}
    inputs |= {"cu_seqlens_q": torch.tensor(QUERIES), "cu_seqlens_k": torch.tensor(KEYS)}
    saved = saved_by(run, inputs, {})
    close(saved["out"], padded(out, 0))
    assert saved["lse"][:, 22:].isneginf().all()
    ours = run("attention_backward", inputs | saved | {"d_out": padded(d_out, torch.nan)})
    close([ours[f"d{name}"] for name in used], [padded(x.grad, 0) for x in used.values()])


def test_hstu_attn(run):
    inputs = operands((22, 2, 8), (22, 2, 8), (22, 2, 6))
    inputs |= {"cu_seqlens_q": torch.tensor(QUERIES), "num_targets": torch.tensor(TARGETS)}
    attrs = {"attn_scale": 0.5, "contextual_len": 2, "max_attn_len": 3}

    def weigh(i, scores):
        length = scores.shape[1]
        last = length - 1 - TARGETS[i]
        ids = (torch.arange(length) - 1).clamp(min=0).clamp(max=last)
        distance = ids[:, None] - ids
        seen = torch.eye(length).bool() | ((distance > 0) & (distance <= 3))
        return 0.5 * F.silu(scores / 8) * (seen | ((ids[:, None] == 0) & (ids < last)))

    out = packed(inputs, QUERIES, weigh)
    close(run("hstu_attn", inputs, **attrs)["out"], out.detach())
    check_backward(run, "hstu_attn", inputs, out, attrs)


def test_hstu_cross_attn_and_gdpa(run):
    inputs = operands((22, 4, 8), (40, 2, 8), (40, 2, 6))
    inputs |= {"cu_seqlens_q": torch.tensor(QUERIES), "cu_seqlens_k": torch.tensor(KEYS)}
    gelu = packed(inputs, KEYS, lambda _, scores: F.gelu(scores, approximate="tanh"))
    close(run("gdpa", inputs)["out"], gelu.detach())

    def weigh(i, scores):
        seen = torch.ones(scores.shape[1:]).tril(scores.shape[2] - scores.shape[1] + TARGETS[i])
        scores = scores / 8**0.5
        softmax = scores[:1].masked_fill(seen == 0, -torch.inf).softmax(-1)
        return torch.cat([softmax, 0.5 * F.silu(scores[1:]) * seen])

    inputs["num_targets"] = torch.tensor(TARGETS)
    attrs = {"attn_scale": 0.5, "num_softmax_heads": 1, "causal": True}
    out = packed(inputs, KEYS, weigh)
    close(run("hstu_cross_attn", inputs, **attrs)["out"], out.detach())
    check_backward(run, "hstu_cross_attn", inputs, out, attrs)


def through_mxfp8(x):
    blocks = x.unflatten(-1, (-1, 32))
    scale = (blocks.abs().amax(-1, keepdim=True) / 448).log2().ceil().exp2()
    return ((blocks / scale).to(torch.float8_e4m3fn).float() * scale).flatten(-2)


def test_attention_in_mxfp8(run):
    q, k, v = torch.randn(1, 2, 5, 64), torch.randn(1, 2, 96, 64), torch.randn(1, 2, 96, 7)
    probabilities = (through_mxfp8(q) @ through_mxfp8(k).mT / 8).softmax(-1)
    ours = run("attention", {"q": q, "k": k, "v": v}, layout="bhsd", precision="mxfp8")
    close(ours["out"], through_mxfp8(probabilities) @ through_mxfp8(v.mT).mT)


def test_kda(run):
    q, v, beta = torch.randn(2, 37, 3, 8), torch.randn(2, 37, 3, 5), torch.rand(2, 37, 3)
    k, g = F.normalize(torch.randn_like(q), dim=-1), -5 * torch.rand_like(q)
    state = torch.randn(2, 3, 8, 5)
    inputs = {"q": q, "k": k, "v": v, "g": g, "beta": beta, "initial_state": state}
    ours = run("kda", inputs, scale=0.5)
    for t in range(37):
        key, strength = k[:, t, :, :, None], beta[:, t, :, None, None]
        forget = torch.eye(8) - strength * key @ key.mT
        state = forget @ (g[:, t, :, :, None].exp() * state) + strength * key @ v[:, t, :, None]
        close(ours["out"][:, t], 0.5 * (q[:, t, :, None] @ state)[:, :, 0])
    close(ours["final_state"], state)


def test_embedding_backward(run):
    weight, ids = torch.randn(9, 5, requires_grad=True), torch.randint(7, (3, 20))
    d_out = torch.randn(3, 20, 5)
    F.embedding(ids, weight, padding_idx=2).backward(d_out)
    ours = run("embedding_backward", {"d_out": d_out, "ids": ids}, num_embeddings=9, padding_idx=2)
    close(ours["d_weight"], weight.grad)


def test_grouped_gemm_wgrad(run):
    x, d_out, sizes = torch.randn(12, 5), torch.randn(12, 7), [4, 0, 8]
    w = torch.randn(3, 7, 5, requires_grad=True)
    torch.cat([rows @ w[g].T for g, rows in enumerate(x.split(sizes))]).backward(d_out)
    inputs = {"x": x, "d_out": d_out, "split_sizes": torch.tensor(sizes)}
    close(run("grouped_gemm_wgrad", inputs)["out"], w.grad)
