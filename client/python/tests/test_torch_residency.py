"""What the drop-ins send: one call each, without parameters, resident tensors or expanded masks."""

from functools import partial

import pytest

import kernelserve
from blocks import make_block
from pairformers import boltz2, inputs, torch, weights_of

remote, functional = kernelserve.torch, torch.nn.functional
pytestmark = pytest.mark.usefixtures("ks")
assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


def drop_ins():
    """Each function, with its activations and its weights."""
    normal, block = torch.randn, make_block("boltz", h=8)
    block = {name.replace(".", "_"): torch.tensor(array) for name, array in block.items()}
    s, z, mask, _ = inputs()
    pairs = partial(remote.attention_pair_bias, mask=mask, num_heads=3)
    qkv = {name: normal(2, 3, 2, 5, 8) for name in "qkv"}
    return {
        "linear": (
            remote.linear,
            {"input": normal(2, 3, 8)},
            {"weight": normal(4, 8), "bias": normal(4)},
        ),
        "gemm": (remote.gemm, {"a": normal(2, 3, 8)}, {"b": normal(8, 4)}),
        "grouped_gemm": (
            remote.grouped_gemm,
            {"x": normal(5, 8), "split_sizes": torch.tensor([2, 3])},
            {"w": normal(8, 8)},
        ),
        "attention": (
            remote.scaled_dot_product_attention,
            dict(zip(("query", "key", "value"), qkv.values(), strict=True)),
            {"attn_mask": normal(2, 5, 5)},
        ),
        "trimul": (
            remote.triangle_multiplicative_update,
            {"x": normal(4, 4, 8), "mask": normal(4, 4) > 0},
            block,
        ),
        "triangle_attention": (remote.triangle_attention, qkv, {"bias": normal(2, 1, 2, 5, 5)}),
        "attention_pair_bias": (
            lambda **given: pairs(**given)[0],
            {"single_repr": s, "pair_repr": z},
            weights_of(boltz2().layers[0]),
        ),
    }


NAMES = list(drop_ins())


def sent_sizes(run):
    given = (value for step in run.steps for value in step.inputs.values())
    return sorted(torch.Size(v.tensor.spec.shape).numel() for v in given if v.HasField("tensor"))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("autocast", [False, True])
@torch.no_grad()
def test_one_call_that_leaves_the_parameters_on_the_server(ks, sent, name, autocast):
    function, activations, weights = drop_ins()[name]
    parameters = {key: torch.nn.Parameter(value.clone()) for key, value in weights.items()}
    with torch.autocast("cpu", enabled=autocast):
        expected = function(**activations, **weights)
        function(**activations, **parameters)
        sent.clear()
        assert torch.equal(function(**activations, **parameters), expected)
    assert {method: len(calls) for method, calls in sent.items() if calls} == {"Run": 1}
    mask = [14] if name == "attention_pair_bias" else []
    assert sent_sizes(sent["Run"][0]) == sorted([x.numel() for x in activations.values()] + mask)
    del parameters, weights
    assert ks.tensors() == []


@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_any_operand_may_be_resident(ks, sent, name):
    function, activations, weights = drop_ins()[name]
    expected = function(**activations, **weights)
    resident = {key: ks.put(value) for key, value in (activations | weights).items()}
    sent.clear()
    assert torch.equal(function(**resident), expected)
    assert sent_sizes(sent["Run"][0]) == ([14] if name == "attention_pair_bias" else [])


def test_a_resident_weight_chooses_the_client_and_passes_gradients(own_server):
    x, w = torch.randn(2, 3, 8, requires_grad=True), torch.randn(4, 8)
    with kernelserve.Client(own_server.address) as client, torch.autocast("cpu"):
        remote.linear(x, client.put(w)).sum().backward()
        with pytest.raises(kernelserve.InvalidArgument, match=r"resident tensor .* be broadcast"):
            remote.scaled_dot_product_attention(x.expand(3, 2, 3, 8), *[client.put(w)] * 2)
    assert_close(x.grad, w.sum(0).expand_as(x), rtol=2e-2, atol=2e-2)


def test_a_call_on_a_shared_gpu_is_one_call(near, gpu, sent, monkeypatch):
    block = gpu.allocate()
    x, w, out = (block.tensor(torch.randn(4, 4), 1024 * index) for index in range(3))
    monkeypatch.setattr(remote.operands, "new_output", lambda *_: out.detach())
    with torch.no_grad():
        assert_close(remote.linear(x, torch.nn.Parameter(w), client=near), x @ w.T)
    assert len(sent["Run"]) == 1 and not sent["CreateTensor"] and not sent["ReleaseTensors"]
    assert all(value.HasField("shared") for value in sent["Run"][0].steps[0].inputs.values())


CHANGES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "through data": lambda layer: layer.weight.data[3, 5].add_(1),
    "through NumPy": lambda layer: layer.bias.detach().numpy().fill(1),
    "new data": lambda layer: setattr(layer.weight, "data", torch.randn(8, 8)),
    "a new view": lambda layer: setattr(layer.weight, "data", layer.weight.data.T),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("method", ["comparison", "checksum"])
def test_a_resident_parameter_is_never_stale(ks, monkeypatch, change, mode, method):
    if method == "checksum":
        on_host = lambda tensor: int(remote.watch.checksum([tensor.detach()]))  # noqa: E731
        monkeypatch.setattr(remote.weights, "_checksum_on_gpu", on_host)
    with mode():
        layer, x = torch.nn.Linear(8, 8), torch.randn(3, 8)
        remote.linear(x, layer.weight, layer.bias)
        CHANGES[change](layer)
        for _ in range(5):  # A small one travels with the first few calls after a change.
            assert_close(remote.linear(x, layer.weight, layer.bias), layer(x))
    assert len(ks.tensors()) == 2 + (change == "a new view")


def test_parameters_come_back_after_a_restart(own_server):
    layer, x = torch.nn.Linear(8, 8), torch.randn(3, 8, requires_grad=True)
    with kernelserve.Client(own_server.address) as client:
        out = remote.linear(x, layer.weight, layer.bias, client=client)
        own_server.restart()
        assert_close(*(torch.autograd.grad(y.sum(), x) for y in (out, layer(x))))


def test_a_training_step_is_two_calls(sent):
    layer, x = torch.nn.Linear(8, 8), torch.randn(3, 8, requires_grad=True)
    optimiser = torch.optim.SGD(layer.parameters(), 0.1)
    for _ in range(3):
        sent.clear()
        out = remote.linear(x, layer.weight, layer.bias)
        assert_close(out, layer(x))
        out.sum().backward()
        optimiser.step()
    assert {method: len(calls) for method, calls in sent.items() if calls} == {"Run": 2}


@torch.no_grad()
def test_slices_of_a_parameter_do_not_fill_the_server(ks):
    w, x = torch.nn.Parameter(torch.randn(16, 8)), torch.randn(3, 8)
    for rows in range(1, 17):
        assert_close(remote.linear(x, w[:rows]), x @ w[:rows].T)
    assert 0 < sum(tensor.nbytes for tensor in ks.tensors()) <= 2 * w.nbytes


@pytest.mark.parametrize("is_expanded", [False, True])
@pytest.mark.parametrize(
    "shape",
    [(1, 1, 4, 5, 7), (4, 5, 7), (2, 1, 4, 5, 7), (3, 4, 5, 7), (2, 1, 1, 5, 7), (3, 1, 5, 7)],
)
def test_a_broadcast_bias_is_not_expanded(sent, shape, is_expanded):
    q, k = torch.randn(2, 3, 4, 5, 8, requires_grad=True), torch.randn(2, 3, 2, 7, 8)
    bias = torch.randn(shape)
    given = bias.expand(2, 3, 4, 5, 7) if is_expanded else bias
    results = [
        (out := attend(q, k, k, given, enable_gqa=True), torch.autograd.grad(out.square().sum(), q))
        for attend in (remote.scaled_dot_product_attention, functional.scaled_dot_product_attention)
    ]
    assert_close(*results)
    for run in sent["Run"]:
        assert torch.Size(run.steps[0].inputs["mask"].tensor.spec.shape).numel() == bias.numel()
