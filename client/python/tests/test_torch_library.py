"""The drop-ins as `torch.library` operators: under the compiler, export and `opcheck`."""

import io
from functools import partial

import pytest

import kernelserve
from blocks import make_block
from pairformers import boltz2, call, inputs, torch, weights_of
from support import needs

remote, operators = kernelserve.torch, torch.ops.kernelserve
pytestmark = pytest.mark.usefixtures("ks")
assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


class Model(torch.nn.Module):
    """Every drop-in, on `x [B,N,N,8]`."""

    def __init__(self, client=None):
        super().__init__()
        torch.manual_seed(0)
        block, self.client = make_block("boltz", h=8), client
        self.update = remote.TriMul.from_state_dict(
            block, direction="incoming", client=client, timeout=60
        )
        self.block = torch.nn.ParameterDict(
            {n.replace(".", "_"): torch.tensor(a) for n, a in block.items() if "norm_in" not in n}
        )
        self.layer, self.up = torch.nn.Linear(8, 8), torch.nn.Linear(8, 24)
        self.pairs = torch.nn.ParameterDict(weights_of(boltz2().layers[0]))
        self.experts = torch.nn.Parameter(torch.randn(2, 8, 8) / 3)

    def forward(self, x):
        own, mask = {"client": self.client}, x[..., 0] > -1
        block, pairs = ({n: w for n, w in each.items()} for each in (self.block, self.pairs))
        x = x + self.update(x, mask)
        x = x + remote.triangle_multiplicative_update(x, mask=mask, **block, **own)
        x = remote.linear(x, self.layer.weight, self.layer.bias, activation="gelu", **own)
        x = x + remote.scaled_dot_product_attention(x, x, x, x[:1, :1, :, :1], **own)
        q, bias = x[:, :, None], x[:, None, None, :, :, 0]
        x = x + remote.triangle_attention(q, q, q, bias, mask[:, :, None, None], **own)[:, :, 0]
        rows = remote.grouped_gemm(x.flatten(0, 2), self.experts, [3, 5], **own)
        x = x + rows.view(x.shape) + remote.gemm(x, self.experts[0], alpha=0.5, **own)
        s, z = self.up(x[:, 0]), torch.cat([x, x.sin()], -1)
        return remote.attention_pair_bias(s, z, mask[:, 0], 3, **pairs, **own)[0]


@pytest.fixture
def in_process(extension):
    """Makes a local client the default one for a while. A graph looks its client up as it runs."""
    return partial(kernelserve.connect, "local")


def results(function, model, x):
    out = function(x := x.clone().requires_grad_())
    leaves = {"x": x, **dict(model.named_parameters())}
    gradients = torch.autograd.grad(out.square().mean(), list(leaves.values()))
    return out, dict(zip(leaves, gradients, strict=True))


def test_a_whole_graph_compiles_for_any_size_and_client(in_process):
    model = Model()
    counter = needs("torch._dynamo.testing").CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    for shape in [(2, 5, 5, 8), (3, 7, 7, 8)]:
        x = torch.randn(shape)
        assert_close(results(compiled, model, x), results(model, model, x))
    expected = results(model, model, x)
    with in_process():
        assert_close([results(each, model, x) for each in (compiled, model)], [expected] * 2)
    assert counter.frame_count == 1


def test_a_graph_follows_autocast_and_inference_mode(in_process):
    model, x = Model(), torch.randn(2, 5, 5, 8)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    with torch.inference_mode(), torch.autocast("cpu"):
        expected = model(x)
        assert_close(compiled(x), expected, rtol=3e-2, atol=3e-2)
        with in_process():
            assert_close([compiled(x), model(x)], [expected] * 2, rtol=3e-2, atol=3e-2)


def test_inductor_calls_the_operators(in_process):
    """It checks each result's strides, which in eager mode may follow transposed heads."""

    def block(x, w):
        x = remote.linear(x, w).transpose(1, 2)
        return remote.scaled_dot_product_attention(x, x, x, is_causal=True)

    x, w = torch.randn(2, 5, 3, 8), torch.randn(8, 8)
    compiled, expected = torch.compile(block, fullgraph=True), block(x, w)
    assert_close(compiled(x, w), expected)
    with in_process():
        assert_close([compiled(x, w), block(x, w)], [expected] * 2)


def test_an_exported_model_is_saved_and_loaded(in_process):
    model, n = Model(), torch.export.Dim.DYNAMIC
    exported = torch.export.export(model, (torch.randn(2, 5, 5, 8),), dynamic_shapes=[{1: n, 2: n}])
    torch.export.save(exported, file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue()))
    assert operators.trimul.default in {node.target for node in loaded.graph.nodes}
    x = torch.randn(2, 6, 6, 8)
    module, expected = loaded.module(), results(model, model, x)
    assert_close(results(module, module, x), expected)
    with in_process():
        assert_close(results(module, module, x), expected)


@pytest.mark.parametrize("way", ["eager", "inductor", "export", "autocast"])
def test_a_model_on_a_card_gives_the_cpus_results_and_gradients(card, either, way):
    def flat(outcome):
        return torch.cat([each.flatten().float().cpu() for each in outcome])

    model, x = Model(), torch.randn(2, 5, 5, 8)
    with kernelserve.connect("local", device="cpu"):
        expected = results(model, model, x)
    function, x = model.cuda(), x.cuda()
    if way == "inductor":
        function = torch.compile(model, fullgraph=True)
    elif way == "export":
        function = model = torch.export.export(model, (x,)).module()
    with torch.autocast("cuda", torch.bfloat16, enabled=way == "autocast"):
        out, gradients = results(function, model, x)
    assert out.is_cuda and kernelserve.default_client().info()["device"]["id"] == "cuda:0"
    # A GPU multiplies f32 as TF32.
    bound = 0.1 if way == "autocast" else 0.02
    wanted = [gradients[name] for name in expected[1]]
    for ours, theirs in (([out], [expected[0]]), (wanted, expected[1].values())):
        assert (flat(ours) - flat(theirs)).norm() < bound * flat(theirs).norm()


def test_an_accelerated_model_is_exported(either):
    model = remote.accelerate(boltz2(1))
    with torch.no_grad():
        exported = torch.export.export(model, tuple(inputs()))
    assert operators.attention_pair_bias.default in {node.target for node in exported.graph.nodes}
    expected = call(boltz2(1), *inputs())
    assert_close([call(each, *inputs()) for each in (exported.module(), model)], [expected] * 2)


def test_a_graph_keeps_to_its_client_and_to_resident_parameters(own_server, sent):
    layer, x = torch.nn.Linear(8, 8), torch.randn(3, 8)
    with kernelserve.Client(own_server.address) as client, torch.no_grad():
        product = partial(remote.linear, client=client)
        compiled = torch.compile(product, fullgraph=True, backend="aot_eager")
        for _ in range(2):
            assert_close(compiled(x, layer.weight, layer.bias), layer(x))
        assert len(client.tensors()) == len(sent["CreateTensor"]) == 2
    with pytest.raises(kernelserve.InvalidArgument, match="traced with a `client` that is gone"):
        operators.gemm(x, x, trans_b=True, client="another")


def test_a_resident_tensor_breaks_the_graph(ks):
    x, w = torch.randn(2, 3, 8), torch.randn(4, 8)
    compiled = torch.compile(lambda x, w: remote.linear(x.sin(), w).cos(), backend="eager")
    assert_close(compiled(x, ks.put(w)), (x.sin() @ w.T).cos())


def test_the_compiler_takes_a_causal_bias():
    q, k = torch.randn(1, 2, 3, 8), torch.randn(1, 2, 5, 8)
    bias = needs("torch.nn.attention.bias").causal_lower_right(3, 5)
    compiled = torch.compile(remote.scaled_dot_product_attention, fullgraph=True, backend="eager")
    assert_close(compiled(q, k, k, bias), remote.scaled_dot_product_attention(q, k, k, bias))


def sample(op):
    """Arguments and keywords, from the calls that the drop-ins and `accelerate` make."""
    seen = {}

    class Recorder(needs("torch.utils._python_dispatch").TorchDispatchMode):
        def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
            seen.setdefault(function, (args, kwargs))
            return function(*args, **kwargs or {})

    model, stack, x = Model(), remote.accelerate(boltz2(1)), torch.randn(2, 3, 3, 8)
    with Recorder(), torch.no_grad():
        stack(*inputs(3, (3, 2)))
        model(x)
        operators.rms_norm(x, x[0, 0, 0].clone())
    return seen[op.default]


@pytest.mark.parametrize("name", remote.schemas.SCHEMAS)
def test_opcheck(in_process, name, device):
    args, kwargs = sample(op := getattr(operators, name))
    names = remote.schemas.SCHEMAS[name].inputs
    trained = remote.backward._RULES[name][1]
    args = [
        x
        if x is None
        else x.detach()
        .to(device, copy=True)
        .requires_grad_(role in trained and x.is_floating_point())
        for x, role in zip(args, names, strict=False)
    ]
    assert set(torch.library.opcheck(op.default, args, kwargs).values()) == {"SUCCESS"}
    # The check that this leaves out traces the fake implementation, which no client affects.
    checks = "test_schema", "test_autograd_registration", "test_faketensor"
    with in_process():
        outcomes = torch.library.opcheck(op.default, args, kwargs, test_utils=checks)
    assert set(outcomes.values()) == {"SUCCESS"}
