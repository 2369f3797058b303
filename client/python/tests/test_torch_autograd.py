import re
import runpy

import pytest

import kernelserve
from support import PACKAGE, needs

torch = needs("torch")
remote, functional = kernelserve.torch, torch.nn.functional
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


@pytest.mark.parametrize("w", [(4, 6, 9), (24, 9)])
@pytest.mark.parametrize(("dtype", "frozen"), [(torch.float32, []), (torch.bfloat16, [1])])
def test_grouped_gemm(device, sent, w, dtype, frozen):
    sizes = [3, 0, 7, 1]

    def theirs(x, w):
        return torch.cat([a @ b.T for a, b in zip(x.split(sizes), w.view(4, 6, 9), strict=True)])

    check(
        lambda x, w: remote.grouped_gemm(x, w, sizes), theirs, [(11, 9), w], device, dtype, frozen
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
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.sum().backward()
    with pytest.raises(kernelserve.InvalidArgument, match=r"expected \[\.\.\.,K\] and \[N,K\]"):
        remote.linear(x, w[0])


def test_the_training_example_follows_pytorch(capsys):
    runpy.run_path(str(PACKAGE / "examples/train_mlp.py"))
    output = capsys.readouterr().out
    first, last = map(float, re.findall(r"\d\.\d+", output))
    assert last < first / 2 and "agrees with PyTorch" in output
