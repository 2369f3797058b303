import asyncio
import re
import runpy

import pytest

import kernelserve
from kernelserve import Step
from support import PACKAGE, needs

torch = needs("torch")
remote, ops, functional = kernelserve.torch, kernelserve.ops, torch.nn.functional
pytestmark = pytest.mark.usefixtures("ks")

ACTIVATIONS = {
    "none": lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
}


def results(function, values, device, dtype, frozen):
    """The output and the gradients, for one fixed gradient of the output."""
    inputs = [
        x.to(device, dtype, copy=True).requires_grad_(i not in frozen) for i, x in enumerate(values)
    ]
    out = function(*inputs)
    d_out = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    wanted = [x for x in inputs if x.requires_grad]
    return [out.detach(), *torch.autograd.grad(out, wanted, d_out.to(out))]


def check(ours, theirs, shapes, device, dtype=torch.float32, frozen=()):
    """By the accuracy rule: twice eager PyTorch's error against float64, and a rounding step."""
    generator = torch.Generator().manual_seed(0)
    values = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
    actual = results(ours, values, device, dtype, frozen)
    plain, exact = (results(theirs, values, "cpu", t, frozen) for t in (dtype, torch.float64))
    for got, eager, expected in zip(actual, plain, exact, strict=True):
        assert (got.dtype, got.shape, got.device.type) == (dtype, expected.shape, device)
        if got.numel():
            step = torch.finfo(dtype).eps * expected.abs().max()
            assert (got.cpu() - expected).abs().max() <= 2 * (eager - expected).abs().max() + step


@pytest.mark.parametrize("trans_a", [False, True])
@pytest.mark.parametrize("trans_b", [False, True])
@pytest.mark.parametrize(
    ("a_batch", "b_batch", "c"),
    [
        ((), (), (7,)),
        ((2,), (2,), (2, 5, 7)),
        ((2, 1), (3,), (5, 1)),
        ((), (2,), ()),
        ((0,), (), (7,)),
    ],
)
def test_gemm(device, sent, trans_a, trans_b, a_batch, b_batch, c):
    a, b = (
        (*a_batch, *((9, 5) if trans_a else (5, 9))),
        (*b_batch, *((7, 9) if trans_b else (9, 7))),
    )
    options = {"trans_a": trans_a, "trans_b": trans_b, "alpha": 0.5, "beta": 3}

    def theirs(a, b, c):
        return 0.5 * ((a.mT if trans_a else a) @ (b.mT if trans_b else b)) + 3 * c

    check(lambda *inputs: remote.gemm(*inputs, **options), theirs, [a, b, c], device)
    assert [sum(step.op == "gemm" for step in run.steps) for run in sent["Run"]] == [1, 2]


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_linear(device, activation, dtype):
    def theirs(*inputs):
        return ACTIVATIONS[activation](functional.linear(*inputs))

    def ours(*inputs):
        return remote.linear(*inputs, activation=activation)

    check(ours, theirs, [(2, 6, 9), (7, 9), (7,)], device, dtype)
    check(ours, theirs, [(4, 9), (7, 9)], device, dtype, frozen=[0])


@pytest.mark.parametrize(
    "shapes", [[(2, 3, 4), (4,)], [(4,), (4,)], [(2, 3, 4), (5, 4), (3, 5)], [(0, 4), (5, 4), (5,)]]
)
def test_linear_takes_pytorchs_shapes(device, shapes):
    check(remote.linear, functional.linear, shapes, device)


@pytest.mark.parametrize("w", [(4, 6, 9), (24, 9)])
@pytest.mark.parametrize(("dtype", "frozen"), [(torch.float32, []), (torch.bfloat16, [1])])
def test_grouped_gemm(device, sent, w, dtype, frozen):
    sizes = [3, 0, 7, 1]  # The last two rows are padding.

    def theirs(x, w):
        experts = zip(x[:11].split(sizes), w.view(4, 6, 9), strict=True)
        return functional.pad(torch.cat([a @ b.T for a, b in experts]), (0, 0, 0, 2))

    check(
        lambda x, w: remote.grouped_gemm(x, w, sizes), theirs, [(13, 9), w], device, dtype, frozen
    )
    assert ("grouped_gemm_wgrad" in [step.op for step in sent["Run"][1].steps]) == (not frozen)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("q", "kv", "options"),
    [
        ((2, 4, 5, 16), (2, 4, 7, 16), {"is_causal": True, "scale": 0.2}),
        ((2, 4, 5, 16), (2, 2, 7, 16), {"enable_gqa": True}),
        ((2, 1, 5, 16), (1, 3, 7, 16), {}),
        ((5, 16), (7, 16), {"attn_mask": torch.arange(35).view(5, 7) % 3 > 0}),
    ],
)
def test_attention(device, sent, dtype, q, kv, options):
    def ours(*inputs):
        return remote.scaled_dot_product_attention(*inputs, **options)

    def theirs(q, k, v):
        if options.get("enable_gqa"):
            k, v = (t.repeat_interleave(2, dim=1) for t in (k, v))
        visible = torch.ones(5, 7).tril(0 if options.get("is_causal") else 7) > 0
        scores = q @ k.mT * options.get("scale", 0.25)
        return scores.where(options.get("attn_mask", visible), -torch.inf).softmax(-1) @ v

    check(ours, theirs, [q, kv, kv], device, dtype)
    assert [run.steps[0].op for run in sent["Run"]] == ["attention", "attention_backward"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("bias", [(5, 7), (2, 1, 4, 5, 7), (3, 1, 1, 7), (2, 3, 4, 5, 7)])
def test_attention_has_a_gradient_for_its_bias(device, dtype, bias):
    def theirs(q, k, v, bias):
        return (q @ k.mT / 4 + bias).softmax(-1) @ v

    def expanded(q, k, v, bias):
        return remote.scaled_dot_product_attention(q, k, v, bias.expand(2, 3, 4, 5, 7))

    shapes = [(2, 3, 4, 5, 16), (2, 3, 4, 7, 16), (2, 3, 4, 7, 16), bias]
    for ours in (remote.scaled_dot_product_attention, expanded):
        check(ours, theirs, shapes, device, dtype)


def test_flash_attn_has_gradients_with_a_mask_and_refuses_them_with_a_bias(device):
    def theirs(q, k, v, mask):
        return (q @ k.mT / 4 + mask).softmax(-1) @ v

    shapes = [(6, 2, 5, 16), (6, 2, 7, 16), (6, 2, 7, 16), (6, 1, 1, 7)]
    check(lambda q, k, v, mask: ops.flash_attn(q, k, v, mask=mask), theirs, shapes, device)

    draw = torch.Generator().manual_seed(0)
    values = [torch.randn(shape, generator=draw) for shape in [*shapes, (2, 2, 5, 7)]]
    q, k, v, mask, bias = (x.to(device) for x in values)
    out = ops.flash_attn(q.requires_grad_(), k, v, mask=mask, bias=bias)
    torch.testing.assert_close(out, theirs(q, k, v, mask + bias.repeat_interleave(3, 0)))
    with pytest.raises(kernelserve.Unimplemented, match="no gradients with a 'bias'"):
        out.sum().backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_triangle_attention_with_rows_that_are_fully_masked(device, dtype):
    mask = torch.arange(7) < torch.tensor([7, 0, 4, 1, 0, 6]).view(2, 3, 1, 1, 1)

    def theirs(q, k, v, bias):
        return torch.where(mask, q @ k.mT / 4 + bias, -1e9).softmax(-1) @ v

    shapes = [(2, 3, 4, 5, 16), (2, 3, 4, 7, 16), (2, 3, 4, 7, 16), (2, 1, 4, 5, 7)]
    check(lambda *t: remote.triangle_attention(*t, mask.to(device)), theirs, shapes, device, dtype)


def attend(q, k, v, causal=False):
    """On `[...,H,S,D]`, with the last query beside the last key."""
    k, v = (t.repeat_interleave(q.shape[-3] // t.shape[-3], dim=-3) for t in (k, v))
    scores = q @ k.mT * 0.25
    rows, columns = scores.shape[-2:]
    visible = torch.ones(rows, columns).tril(columns - rows if causal else columns) > 0
    return scores.where(visible, -torch.inf).softmax(-1) @ v


def tokens_first(function, *tensors):
    return function(*(t.transpose(-2, -3) for t in tensors)).transpose(-2, -3)


def packed(function):
    """Two sequences, with `OFFSETS`."""

    def over_sequences(q, k, v):
        parts = zip(q[:5].split([2, 3]), k[:9].split([5, 4]), v[:9].split([5, 4]), strict=True)
        out = torch.cat([tokens_first(function, *part) for part in parts])
        return functional.pad(out, (0, 0, 0, 0, 0, len(q) - 5))

    return over_sequences


OFFSETS, INDEX = ([0, 2, 5], [0, 5, 9]), [1, 0, 1, 1]
# Ours, PyTorch's, and the inputs' shapes.
OPS = {
    "mm": (ops.mm, torch.mm, [(5, 9), (9, 7)]),
    "text flags": (
        lambda a, b: ops.mm(a, b, trans_a="false", attrs={"trans_b": "true"}),
        lambda a, b: a @ b.T,
        [(9, 9), (9, 9)],
    ),
    "bmm": (ops.bmm, torch.bmm, [(2, 5, 9), (2, 9, 7)]),
    "bmm_shared_a": (ops.bmm_shared_a, torch.matmul, [(5, 9), (2, 9, 7)]),
    "addmm": (
        lambda *t: ops.addmm(*t, beta=2, alpha=0.5, activation="silu"),
        lambda *t: functional.silu(torch.addmm(*t, beta=2, alpha=0.5)),
        [(7,), (5, 9), (9, 7)],
    ),
    "addmm_glu": (
        ops.addmm_glu,
        lambda c, a, b, y: (x := c + a @ b) + x * y,
        [(7,), (5, 9), (9, 7), (5, 1)],
    ),
    "ikbo_lce": (
        lambda *t: ops.ikbo_lce(*t, INDEX),
        lambda w_cand, w_user, e_cand, e_user: w_cand @ e_cand + w_user @ e_user[INDEX],
        [(3, 5), (3, 7), (4, 5, 6), (3, 7, 6)],
    ),
    "flash_attn": (
        lambda *t: ops.flash_attn(*t, True),
        lambda *t: attend(*t, True),
        [(2, 4, 5, 16), (2, 2, 7, 16), (2, 2, 7, 8)],
    ),
    "flash_attn bshd": (
        lambda *t: ops.flash_attn(*t, layout="bshd"),
        lambda *t: tokens_first(attend, *t),
        [(2, 5, 4, 16), (2, 7, 4, 16), (2, 7, 4, 16)],
    ),
    "flash_attn_varlen": (
        lambda *t: ops.flash_attn_varlen(*t, *OFFSETS, 3, 5, None, True),
        packed(lambda *t: attend(*t, True)),
        [(5, 16, 16), (9, 16, 16), (9, 16, 16)],  # With few heads, the largest errors are luck.
    ),
    "ikbo_fa": (
        lambda *t: ops.ikbo_fa(*t, INDEX),
        lambda q, k, v: tokens_first(attend, q, k[INDEX], v[INDEX]),
        [(4, 3, 2, 16), (3, 6, 2, 16), (3, 6, 2, 16)],
    ),
    "cross_attention": (
        lambda *t: ops.cross_attention(*t, *OFFSETS, 8),
        packed(lambda q, k, v: functional.silu(q @ k.mT * 0.25) @ v / 8),
        [(5, 2, 16), (9, 2, 16), (9, 2, 16)],
    ),
}


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize(
    ("dtype", "frozen"), [(torch.float32, []), (torch.bfloat16, []), (torch.float32, [0])]
)
def test_ops_have_gradients(device, name, dtype, frozen):
    check(*OPS[name], device, dtype, frozen)


@pytest.mark.parametrize("name", ["flash_attn_varlen", "cross_attention"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tokens_after_the_last_offset_get_zeros(device, name, dtype):
    ours, theirs, _ = OPS[name]
    shapes = [(8, 2, 16), (12, 2, 16), (12, 2, 16)]
    check(ours, theirs, shapes, device, dtype)
    values, used = [torch.randn(shape) for shape in shapes], [5, 9, 9]
    for value, count in zip(values, used, strict=True):
        value[count:] = torch.nan
    for result, count in zip(results(ours, values, device, dtype, ()), [5, *used], strict=True):
        assert result.isfinite().all() and not result[count:].any()


@pytest.mark.parametrize("hidden", [torch.finfo().min, -1e9])
def test_rows_that_a_finite_bias_hides_have_the_plain_gradients(device, hidden):
    """In f32 such a bias absorbs the scores, so each of those rows is a uniform average."""
    values = torch.randn(3, 2, 2, 20, 16, generator=torch.Generator().manual_seed(0))
    bias = torch.zeros(2, 1, 20, 20)
    bias[0, :, :6] = bias[1, :, :, 15:] = hidden

    def ours(*inputs):
        return remote.scaled_dot_product_attention(*inputs, bias.to(device))

    def theirs(q, k, v):
        return (q @ k.mT / 4 + bias).softmax(-1) @ v

    actual = [result.cpu() for result in results(ours, values, device, torch.float32, ())]
    torch.testing.assert_close(actual, results(theirs, values, "cpu", torch.float32, ()))


@pytest.mark.parametrize("function", [remote.scaled_dot_product_attention, ops.flash_attn])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("spread", [0, 1], ids=["equal", "different"])
def test_huge_scores_have_the_plain_gradients(device, function, dtype, spread):
    # Every product and sum of these is exact, so each kernel sees the same scores.
    q = torch.full((1, 2, 70, 16), 4096.0)
    k = q * (1 + spread * (torch.arange(70) % 2)[:, None])
    check(
        lambda v: function(q.to(v), k.to(v), v),
        lambda v: attend(q.to(v), k.to(v), v),
        [q.shape],
        device,
        dtype,
    )
    values = [q, k, torch.randn(q.shape, generator=torch.Generator().manual_seed(0)).to(dtype)]
    _, d_q, d_k, _ = results(function, values, device, dtype, ())
    expected = results(attend, values, "cpu", torch.float64, ())[2]
    # The keys that count are equal, so d_q is a sum that cancels, and only its rounding is left.
    limit = 16 * torch.finfo(dtype).eps * expected.abs().max()
    assert (d_k.cpu() - expected).abs().max() <= limit and d_q.abs().max() <= limit


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("layout", ["natural", "cublas_blocked"])
def test_mxfp8_weights_pass_gradients_to_a_floating_factor(ks, device, dtype, layout):
    w = torch.randn(2, 6, 64, generator=torch.Generator().manual_seed(2))
    natural = ks.run("quantize_mxfp8", {"x": w})
    values = ks.run("dequantize_mxfp8", {"x": natural["out"], "scale": natural["scale"]})["out"]
    elements, scale = ks.run("quantize_mxfp8", {"x": w}, sf_layout=layout).values()

    def dense(x):
        return ops.mm_mxfp8(x, None, elements[1], scale[1], sf_layout=layout)

    def grouped(x):
        stacked = elements.flatten(0, 1), scale.flatten(0, 1)
        return ops.grouped_gemm_mxfp8(x, None, *stacked, [2, 3], sf_layout=layout)

    def each_expert(x):
        return torch.cat([x[:2] @ values[0].to(x).T, x[2:] @ values[1].to(x).T])

    check(dense, lambda x: x @ values[1].to(x).T, [(5, 64)], device, dtype)
    check(grouped, each_expert, [(5, 64)], device, dtype)


@pytest.mark.parametrize("is_on", [False, True])
def test_deterministic_algorithms_avoid_the_kernel_that_sums_atomically(ks, sent, request, is_on):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(is_on)
    check(*OPS["flash_attn"], "cpu", torch.bfloat16)
    check(*OPS["cross_attention"], "cpu", torch.bfloat16)
    kind = "cpu" if ks.info()["device"]["id"].startswith("cpu") else "portable"
    for run in sent["Run"][1::2]:
        assert run.steps[0].kernel == (f"{run.steps[0].op}.{kind}" if is_on else "")


def test_arrays_and_resident_tensors_are_constants(ks):
    x, w = torch.randn(3, 4, requires_grad=True), torch.randn(4, 5)
    array, resident = w.numpy().copy(), ks.put(w)
    out = ops.mm(x, array) + ops.mm(x, resident, out_dtype="f16")
    array[:] = 0
    out.sum().backward(retain_graph=True)
    torch.testing.assert_close(x.grad, 2 * w.sum(1).expand(3, 4))
    ks.run("sgd_step", {"param": resident, "grad": w})
    with pytest.raises(kernelserve.InvalidArgument, match="'b', a resident tensor that has been"):
        out.sum().backward()


@pytest.mark.parametrize(
    "call",
    [
        lambda ks, x: ks.run("relu", {"x": x})["out"],
        lambda ks, x: ks.run_steps([s := Step("relu", {"x": x}), Step("exp", {"x": s})])["out"],
        lambda ks, x: ops.mm(x, x, out=torch.empty(32, 32)),
        lambda ks, x: ops.mm(x, x, out=torch.empty(2, 32, 32)[1]),
        lambda ks, x: ops.mm(x.detach(), x.detach(), alpha=x[0, 0]),
        lambda ks, x: ops.flash_attn(*[x[None, None]] * 3, precision="mxfp8"),
        lambda ks, x: torch.autograd.grad(ops.mm(x, x).sum(), x, create_graph=True)[0],
    ],
    ids=["run", "run_steps", "out", "view as out", "attribute", "mxfp8", "second derivative"],
)
def test_a_missing_gradient_is_an_error(ks, call):
    x = torch.randn(32, 32, requires_grad=True)
    loss = (x + call(ks, x)).sum()
    with pytest.raises(kernelserve.Unimplemented, match=r"has no (gradient|second derivatives)"):
        torch.autograd.grad(loss, x)


def test_a_loop_fills_one_out_without_growing_its_history(either):
    ks = either
    x, out = torch.randn(3, requires_grad=True), torch.empty(3)
    for _ in range(3):
        assert ks.run("relu", {"x": x}, out=out)["out"] is out
        assert [node.variable for node, _ in out.grad_fn.next_functions if node] == [x]
    ks.run("relu", {"x": x.detach()}, out=out)
    assert not out.requires_grad and torch.equal(out, x.relu())


@pytest.mark.parametrize("is_enabled", [False, True])
def test_asyncio_follows_the_callers_grad_mode(is_enabled):
    async def run():
        async with kernelserve.connect_async() as ks:
            return (await ks.run("relu", {"x": torch.ones(2, requires_grad=True)}))["out"]

    with torch.set_grad_enabled(is_enabled):
        assert asyncio.run(run()).requires_grad == is_enabled


def block(x, w):
    x = remote.linear(x.sin(), w)
    return remote.scaled_dot_product_attention(x, x, x).cos()


@pytest.mark.parametrize(
    "ours",
    [
        lambda *t: torch.compile(block, backend="eager")(*t),
        lambda *t: needs("torch.utils.checkpoint").checkpoint(block, *t, use_reentrant=False),
    ],
    ids=["compile", "checkpoint"],
)
def test_a_model_may_be_compiled_or_checkpointed(ours):
    for _ in range(2):
        values = [torch.randn(2, 5, 8), torch.randn(8, 8)]
        actual, expected = (results(f, values, "cpu", torch.float32, ()) for f in (ours, block))
        assert all(map(torch.equal, actual, expected))


def test_an_input_that_changes_before_the_backward_pass_is_an_error():
    x, w = torch.randn(3, 4, requires_grad=True), torch.randn(4, 5)
    out = ops.mm(x, w)
    w += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_product_may_be_changed_in_place():
    def ours(a, b):
        return remote.gemm(a, b).relu_()

    check(ours, lambda a, b: (a @ b).relu(), [(3, 4), (4, 5)], "cpu")


def test_gradients_follow_autocast_and_stop_at_the_first_order():
    x, w = torch.randn(3, 8), torch.randn(4, 8, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        out = remote.linear(x, w)
    (gradient,) = torch.autograd.grad(out.square().sum(), w, create_graph=True)
    assert (out.dtype, gradient.dtype) == (torch.bfloat16, torch.float32)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        gradient.sum().backward()
    with pytest.raises(kernelserve.InvalidArgument, match=r"expected \[\.\.\.,K\], and \[N,K\]"):
        remote.linear(x, w[None])


def test_the_training_example_follows_pytorch(capsys):
    runpy.run_path(str(PACKAGE / "examples/train_mlp.py"))
    output = capsys.readouterr().out
    first, last = map(float, re.findall(r"\d\.\d+", output))
    assert last < first / 2 and "agrees with PyTorch" in output
