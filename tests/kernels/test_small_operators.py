"""The small operators mean what PyTorch's do. The selftest covers their shapes and accuracy."""

from functools import partial

import kernelserve
import pytest

torch = pytest.importorskip("torch")
F = torch.nn.functional
close = partial(torch.testing.assert_close, rtol=1e-5, atol=1e-5, equal_nan=True)

SPECIAL = [0.0, -1.0, 2.0, -30.0, float("nan"), float("inf")]
ACTIVATIONS = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


@pytest.mark.parametrize("op", ["sub", "mul", "div", "pow", "minimum", "maximum"])
def test_binary(run, op):
    a = torch.cat([torch.randn(5), torch.tensor(SPECIAL)])
    close(run(op, {"a": a[:, None], "b": a})["out"], getattr(torch, op)(a[:, None], a))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integers(run, dtype):
    least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    b = torch.tensor([least, least + 1, -7, -2, 1, 3, most // 3, most - 1, most], dtype=dtype)
    a = torch.cat([b, b.new_zeros(1)])[:, None]
    peers = {"floor_div": "floor_divide", "equal": "eq"}
    for op in ("add", "sub", "mul", "minimum", "maximum", "remainder", "less", *peers):
        expected = getattr(torch, peers.get(op, op))(a, b)
        torch.testing.assert_close(run(op, {"a": a, "b": b})["out"], expected)
    assert torch.equal(run("clamp", {"x": a}, min=-3)["out"], a.clamp(min=-3))
    assert torch.equal(run("isin", {"x": a, "values": b[1::2]})["out"], torch.isin(a, b[1::2]))
    chosen = run("where", {"condition": a < b, "a": a, "b": b})["out"]
    assert torch.equal(chosen, torch.where(a < b, a, b))
    with pytest.raises(kernelserve.InvalidArgument, match="'b' holds 0 at position 9"):
        run("remainder", {"a": b, "b": a})


def test_argmax_topk_gather_and_clamp(run):
    x = torch.randn(3, 10, 9)
    x[0, 1], x[1, 2, 3:5] = -torch.inf, torch.nan
    for axis in range(3):
        assert torch.equal(run("argmax", {"x": x}, axis=axis)["out"], x.argmax(axis))
        index = torch.randint(3, (2, 3, 4))
        close(run("gather", {"x": x, "index": index}, axis=axis)["out"], x.gather(axis, index))
    top, ordered = run("topk", {"x": x}, k=4), x.sort(descending=True, stable=True)
    close([top["values"], top["indices"]], [x.topk(4).values, ordered.indices[..., :4]])
    close(run("clamp", {"x": x}, min=-0.5, max=1)["out"], x.clamp(-0.5, 1))


@pytest.mark.parametrize(("k", "p"), [(5, 1.0), (40, 0.6), (9, 0.8), (40, 0.0)])
def test_sample_draws_the_tokens_that_transformers_keeps(run, k, p):
    hf = pytest.importorskip("transformers.generation.logits_process")
    logits = torch.randperm(40)[None] / 20
    logits[logits == 34 / 20] = 35 / 20  # The fifth has an equal.
    kept = logits
    for step in (hf.TemperatureLogitsWarper(0.7), hf.TopKLogitsWarper(k), hf.TopPLogitsWarper(p)):
        kept = step(None, kept)
    inputs = {"logits": logits.expand(2000, -1), "seed": 1}
    drawn = run("sample", inputs, temperature=0.7, top_k=k, top_p=p)["out"]
    assert torch.equal(drawn.unique(), kept[0].isfinite().nonzero()[:, 0])


@pytest.mark.parametrize("name", ["exp", "log", "sqrt", *ACTIVATIONS])
def test_unary(run, name):
    # PyTorch's own kernels disagree on gelu(Inf).
    x = torch.cat([torch.randn(50), torch.tensor(SPECIAL[: -1 if "gelu" in name else None])])
    op, attrs = ("gelu", {"approximate": "tanh"}) if name == "gelu_tanh" else (name, {})
    close(run(op, {"x": x}, **attrs)["out"], (ACTIVATIONS.get(name) or getattr(torch, name))(x))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_backward(run, name):
    x = torch.cat([torch.randn(50), torch.tensor(SPECIAL[:-1])]).requires_grad_()
    d_out = torch.randn_like(x)
    ACTIVATIONS[name](x).backward(d_out)
    close(run("activation_backward", {"x": x, "d_out": d_out}, activation=name)["out"], x.grad)


@pytest.mark.parametrize("to", ["float16", "bfloat16", "int32", "int64", "uint8", "bool"])
def test_cast(run, to):
    dtype = getattr(torch, to)
    for x in (torch.rand(40) * 200, torch.tensor([0, -1, 257, 2**31, 2**60 + 1])):
        assert torch.equal(run("cast", {"x": x}, out_dtype=dtype)["out"], x.to(dtype))


def test_movement(run):
    x = torch.randn(3, 10, 9)
    assert torch.equal(run("transpose", {"x": x})["out"], x.mT)
    assert torch.equal(run("transpose", {"x": x}, perm="-1,0,1")["out"], x.permute(-1, 0, 1))
    assert torch.equal(run("reshape", {"x": x}, shape="5,-1")["out"], x.reshape(5, -1))
    sliced = run("slice", {"x": x}, axis=1, start=-9, end=-2, step=3)["out"]
    assert torch.equal(sliced, x[:, -9:-2:3])
    joined = run("concat", {"x0": x, "x1": sliced}, axis=-2)["out"]
    assert torch.equal(joined, torch.cat([x, sliced], -2))
    ids = torch.randint(10, (2, 7))
    assert torch.equal(
        run("embedding", {"weight": x[0], "ids": ids})["out"], F.embedding(ids, x[0])
    )


@pytest.mark.parametrize(("op", "peer"), [("sum", "sum"), ("mean", "mean"), ("max", "amax")])
def test_reductions(run, op, peer):
    x = torch.randn(3, 10, 9)
    close(run(op, {"x": x})["out"], getattr(torch, peer)(x))
    x[1, 2, 3] = torch.nan
    close(run(op, {"x": x}, axis=1, keepdim=True)["out"], getattr(torch, peer)(x, 1, keepdim=True))


def test_softmax(run):
    x = torch.randn(4, 6)
    x[0], x[1, :3], x[2, 0] = -torch.inf, -torch.inf, torch.inf
    for axis in (0, -1):
        close(run("softmax", {"x": x}, axis=axis)["out"], x.softmax(axis))


def test_norms_add_a_residual(run):
    x, residual, weight = torch.randn(3, 7), torch.randn(3, 7), torch.randn(7)
    for op in ("rms_norm", "layer_norm"):
        result = run(op, {"x": x, "weight": weight, "residual": residual}, outputs=["out", "sum"])
        close(result["sum"], x + residual)
        close(result["out"], getattr(F, op)(x + residual, (7,), weight))


@pytest.mark.parametrize("name", ["silu", "gelu", "gelu_tanh"])
def test_gates(run, name):
    shapes = {
        "x": (2, 3, 8),
        "weight": (10, 8),
        "bias": 10,
        "norm_weight": 8,
        "residual": (2, 3, 5),
    }
    inputs = {key: torch.randn(shape) for key, shape in shapes.items()}
    x, weight, bias, norm_weight, residual = inputs.values()
    both = F.linear(F.rms_norm(x, (8,), norm_weight, 1e-6), weight, bias)
    product = ACTIVATIONS[name](both[..., :5]) * both[..., 5:]
    close(run("gated_product", {"x": both}, activation=name)["out"], product)
    close(run("fused_linear", inputs, gate=name)["out"], residual + product)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_multiplies_complex_numbers(run, interleaved):
    heads, angles, positions = torch.randn(3, 4, 8), torch.randn(9, 4), torch.tensor([8, 0, 5])
    cos_sin = torch.cat([angles.cos(), angles.sin()], -1)
    inputs = {"qkv": heads.flatten(1), "positions": positions, "cos_sin": cos_sin}
    result = run(
        "rope", inputs, q_heads=2, kv_heads=1, interleaved=interleaved, outputs=["q", "k", "v"]
    )

    def numbers(x):
        return torch.complex(*((x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)))

    turned = numbers(heads[:, :3]) * torch.exp(1j * angles[positions, None])
    close(numbers(torch.cat([result["q"], result["k"]], 1)), turned)
    close(result["v"], heads[:, 3:])


def test_layer_norm_and_rms_norm(run):
    x, weight, bias = torch.randn(3, 5, 7) / 1000, torch.randn(5, 7), torch.randn(5, 7)
    ours = run(
        "layer_norm", {"x": x, "weight": weight, "bias": bias}, outputs=["out", "mean", "rstd"]
    )
    out, mean, rstd = torch.native_layer_norm(x, (5, 7), weight, bias, 1e-5)
    close([ours["out"], ours["mean"], ours["rstd"]], [out, mean.flatten(), rstd.flatten()])
    close(run("rms_norm", {"x": x, "weight": weight})["out"], F.rms_norm(x, (5, 7), weight))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("shape", [(6, 4), (3, 4, 5, 2)])
def test_batch_norm(run, training, shape):
    names = ["running_mean", "running_var", "weight", "bias"]
    inputs = {"x": torch.randn(shape)} | {name: torch.rand(4) for name in names}
    renewed = [f"new_{name}" for name in names[:2]]
    ours = run("batch_norm", inputs, training=training, outputs=["out", *renewed])
    close(ours["out"], F.batch_norm(*inputs.values(), training=training))
    close([ours[name] for name in renewed], [inputs[name] for name in names[:2]])


def test_batch_norm_refuses_a_batch_that_would_make_running_var_nan(run):
    inputs = {"x": torch.ones(1, 4), "running_mean": torch.zeros(4), "running_var": torch.ones(4)}
    with pytest.raises(ValueError, match="more than 1 value"):
        F.batch_norm(*inputs.values(), training=True)
    with pytest.raises(kernelserve.InvalidArgument, match="more than one value"):
        run("batch_norm", inputs, training=True, outputs=["new_running_var"])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_losses_and_their_gradients(run, reduction):
    classes = torch.randint(5, (6, 3))
    classes[2] = -100
    for op, name, shape, target in (
        ("mse_loss", "x", (6, 5), torch.randn(6, 5)),
        ("cross_entropy", "logits", (6, 5), classes[:, 0]),
        ("cross_entropy", "logits", (6, 5, 3), classes),
    ):
        x = torch.randn(shape, requires_grad=True)
        loss = getattr(F, op)(x, target, reduction=reduction)
        loss.sum().backward()
        ours = run(op, {name: x, "target": target}, reduction=reduction, outputs=["out", "grad"])
        close([ours["out"], ours["grad"]], [loss.detach(), x.grad])


def test_dropout(run):
    x = torch.ones(100_000)
    first, again, other = (run("dropout", {"x": x}, p=0.25, seed=s)["out"] for s in (1, 1, 2))
    close(first.unique(), F.dropout(x, 0.25).unique())
    assert torch.equal(first, again)
    # Elements are dropped independently of their neighbours, and of other seeds.
    for pair in (first[::2] + first[1::2], first + other):
        assert (pair == 0).float().mean() == pytest.approx(0.25**2, abs=0.005)


def test_dropout_needs_a_seed_in_training(run):
    x = torch.ones(256)
    with pytest.raises(kernelserve.InvalidArgument, match="'seed' is missing"):
        run("dropout", {"x": x})
    assert torch.equal(run("dropout", {"x": x}, training=False)["out"], x)


def test_dropout_takes_its_seed_from_a_tensor(ks, run):
    x = torch.ones(256)
    for seed in (-1, 7, 2**62 + 1):
        expected = run("dropout", {"x": x}, seed=seed)["out"]
        for given in (seed, torch.tensor([seed]), ks.put(torch.tensor(seed))):
            assert torch.equal(run("dropout", {"x": x, "seed": given})["out"], expected)


@pytest.mark.parametrize(
    ("op", "peer", "options"),
    [
        ("sgd_step", "SGD", {}),
        ("sgd_step", "SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        ("sgd_step", "SGD", {"momentum": 0.9, "nesterov": True}),
        ("adam_step", "Adam", {"weight_decay": 0.1}),
        ("adam_step", "Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    ],
)
def test_optimisers(ks, run, op, peer, options):
    param = torch.randn(50, requires_grad=True)
    optimiser = getattr(torch.optim, peer)([param], lr=0.1, **options)
    names = ["exp_avg", "exp_avg_sq"] if op == "adam_step" else ["momentum_buffer"]
    state = {"param": ks.put(param.detach())} | {name: ks.zeros(50) for name in names}
    for step in range(1, 5):
        param.grad = torch.randn(50)
        optimiser.step()
        counted = {"step": step} if op == "adam_step" else {}
        run(op, state | {"grad": param.grad}, lr=0.1, **options, **counted)
    close(state["param"].torch(), param.detach())
