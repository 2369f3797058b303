import copy
import enum
import gc
import weakref

import numpy as np
import pytest

import kernelserve
from blocks import NAMES, make_block, reference
from kernelserve.checkpoints import trimul_weights
from support import assert_close, needs, normal

torch = needs("torch")
remote = kernelserve.torch
pytestmark = pytest.mark.usefixtures("ks")


def tensors(block, device="cpu"):
    return {name: torch.tensor(array, device=device) for name, array in block.items()}


@pytest.mark.parametrize(
    "name", ["float32", "float16", "bfloat16", "float8_e4m3fn", "int64", "bool"]
)
def test_tensors_round_trip(ks, device, name):
    x = (torch.randn(5, 3) * 4).to(getattr(torch, name)).to(device).T
    resident = ks.put(x)
    for back in (resident.torch(device), torch.from_dlpack(resident).to(device)):
        assert back.dtype == x.dtype and torch.equal(back.float(), x.float())
    assert torch.equal(torch.tensor(resident.numpy().astype(np.float32)), x.float().cpu())


def test_other_producers_are_read_through_dlpack(ks, device):
    x = torch.randn(4, 2, device=device).bfloat16()

    class Producer:
        __dlpack__ = staticmethod(x.__dlpack__)
        __dlpack_device__ = staticmethod(x.__dlpack_device__)

    assert torch.equal(ks.put(Producer()).torch(device), x)


@pytest.mark.parametrize("size", [4, 3 << 20], ids=["inline", "chunked"])
def test_results_follow_the_input(ks, device, size):
    x = torch.randn(size, device=device, requires_grad=True)
    out = ks.run("add", {"a": x, "b": ks.put(x)}, out_dtype=torch.bfloat16)["out"]
    assert out.device == x.device and torch.equal(out, (x + x).bfloat16())


def test_ops_fill_a_tensor(device):
    a, out = torch.randn(3, 3), torch.zeros(3, 3, device=device)
    assert kernelserve.ops.mm(a, a, out=out) is out
    assert_close(out.cpu(), a @ a)
    with pytest.raises(kernelserve.InvalidArgument, match="requires a gradient"):
        kernelserve.ops.mm(a, a, out=out.requires_grad_())


def test_a_shared_tensor_is_filled_where_it_lies_and_autograd_knows(local, sent):
    x, out = (remote.shared_tensor((2, 3), torch.bfloat16).normal_() for _ in range(2))
    product = out * torch.ones(3, requires_grad=True)
    assert local.run("add", {"a": x, "b": x}, out=out)["out"] is out
    assert torch.equal(out, x + x) and len(sent["RegisterRegion"]) == 2
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@pytest.mark.parametrize(
    ("q", "k", "v", "mask", "options"),
    [
        ((2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 16), None, {"is_causal": True, "scale": 0.2}),
        ((2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8), (5, 7), {"enable_gqa": True}),
        ((2, 4, 5, 8), (2, 2, 7, 8), (2, 1, 7, 8), None, {"enable_gqa": True}),
        ((2, 1, 5, 8), (1, 3, 7, 8), (1, 3, 7, 8), (2, 1, 1, 7), {}),
        ((5, 8), (7, 8), (7, 8), (5, 7), {}),
        ((3, 5, 8), (3, 7, 8), (7, 8), (3, 1, 7), {}),
        ((2, 3, 2, 5, 8), (2, 3, 2, 7, 8), (2, 3, 2, 7, 8), (2, 1, 2, 5, 7), {}),
        ((2, 3, 2, 5, 8), (2, 3, 2, 7, 8), (2, 3, 2, 7, 8), (3, 1, 1, 7), {}),
    ],
)
def test_attention_matches_pytorch(device, q, k, v, mask, options):
    inputs = [torch.randn(shape) for shape in (q, k, v)]
    bias = mask and torch.randn(mask)
    for given in [bias, bias > bias.amin(-1, keepdim=True)] if mask else [None]:
        expected = torch.nn.functional.scaled_dot_product_attention(*inputs, given, **options)
        moved = [None if tensor is None else tensor.to(device) for tensor in (*inputs, given)]
        out = remote.scaled_dot_product_attention(*moved, **options)
        assert out.device.type == device
        assert_close(out.cpu(), expected)


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize("name", ["causal_upper_left", "causal_lower_right"])
@pytest.mark.parametrize(("queries", "keys"), [(4, 6), (5, 5), (6, 4), (1, 6)])
def test_attention_takes_pytorchs_causal_biases(device, name, queries, keys):
    bias = getattr(needs("torch.nn.attention.bias"), name)(queries, keys)
    inputs = [torch.randn(2, 3, length, 8) for length in (queries, keys, keys)]
    out = remote.scaled_dot_product_attention(*(tensor.to(device) for tensor in inputs), bias)
    assert_close(out.cpu(), torch.nn.functional.scaled_dot_product_attention(*inputs, bias))
    with pytest.raises(kernelserve.InvalidArgument, match="excludes is_causal"):
        remote.scaled_dot_product_attention(*inputs, bias, is_causal=True)


def test_a_causal_bias_of_other_lengths_is_refused():
    bias, q = needs("torch.nn.attention.bias").causal_lower_right(2, 3), torch.randn(1, 1, 4, 8)
    with pytest.raises(kernelserve.InvalidArgument, match=r"of \[2, 3\]; expected \[4, 4\]"):
        remote.scaled_dot_product_attention(q, q, q, bias)


def test_attention_follows_autocast():
    q = torch.randn(1, 2, 5, 8)
    with torch.autocast("cpu", torch.bfloat16):
        out = remote.scaled_dot_product_attention(q, q, q)
        expected = torch.nn.functional.scaled_dot_product_attention(q, q, q)
    torch.testing.assert_close(out, expected, atol=2e-2, rtol=2e-2)


def test_attention_refuses_what_it_cannot_do():
    q, k = torch.randn(1, 4, 5, 8, requires_grad=True), torch.randn(1, 2, 5, 8)
    with pytest.raises(kernelserve.Unimplemented, match="dropout"):
        remote.scaled_dot_product_attention(q, q, q, dropout_p=0.1)
    with pytest.raises(kernelserve.InvalidArgument, match="enable_gqa"):
        remote.scaled_dot_product_attention(q, k, k)


@pytest.mark.parametrize("direction", ["outgoing", "incoming"])
@pytest.mark.parametrize("batch", [(), (2,), (2, 3)])
def test_the_cuequivariance_function(ks, device, direction, batch):
    block = make_block("boltz", h=8) | {"p_in.bias": normal(16), "g_out.bias": normal(8)}
    x, mask = normal(*batch, 5, 5, 8), normal(*batch[1:], 5, 5) > -0.5
    given = tensors({name.replace(".", "_"): a for name, a in block.items()}, device)
    given |= tensors({"x": x, "mask": mask}, device)
    given |= {"direction": direction, "precision": enum.Enum("Precision", "IEEE").IEEE}
    out = remote.triangle_multiplicative_update(**given)
    assert_close(out.cpu(), reference("boltz", block, x, mask, direction), 1e-3)
    handles = {tensor.handle for tensor in ks.tensors()}
    assert torch.equal(remote.triangle_multiplicative_update(**given), out)
    assert handles and {tensor.handle for tensor in ks.tensors()} == handles


@pytest.mark.parametrize(
    ("dtype", "autocast", "allow_tf32", "options", "expected"),
    [
        (torch.float32, False, False, {}, "exact"),
        (torch.float32, False, True, {}, "default"),
        (torch.float32, True, False, {}, "default"),
        (torch.bfloat16, False, False, {}, "default"),
        (torch.float32, False, False, {"precision": "default"}, "default"),
        (torch.float32, True, True, {"precision": "exact"}, "exact"),
    ],
)
def test_trimul_keeps_f32_unless_tf32_is_allowed(
    sent, request, dtype, autocast, allow_tf32, options, expected
):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.backends.cuda.matmul.allow_tf32 = allow_tf32
    block, x = make_block("boltz", h=8), torch.randn(4, 4, 8, dtype=dtype)
    weights = tensors({name.replace(".", "_"): array for name, array in block.items()})
    with torch.autocast("cpu", enabled=autocast):
        remote.triangle_multiplicative_update(x, **weights, **options)
        remote.TriMul.from_state_dict(block, direction="outgoing", **options)(x)
    assert [run.steps[0].attrs["precision"].string_value for run in sent["Run"]] == [expected] * 2


@torch.no_grad()
def test_f32_trimul_is_accurate_at_a_width_that_the_f16_kernels_take(device):
    block, x = make_block("boltz", d=128, h=128), normal(1, 9, 9, 128)
    block = {name: array / 5 if array.ndim == 2 else array for name, array in block.items()}
    weights = tensors({name.replace(".", "_"): array for name, array in block.items()}, device)
    out = remote.triangle_multiplicative_update(torch.tensor(x, device=device), **weights)
    assert_close(out.cpu(), reference("boltz", block, x, np.ones((9, 9)), "outgoing"), 2e-5)


def test_the_cuequivariance_function_makes_up_no_matrices():
    with pytest.raises(kernelserve.InvalidArgument, match="p_in_weight"):
        remote.triangle_multiplicative_update(torch.zeros(2, 2, 8))


@pytest.mark.parametrize("library", NAMES)
def test_a_module_from_a_state_dict(device, library):
    block, x, mask = make_block(library), normal(2, 5, 5, 8), normal(2, 5, 5) > -0.5
    state = {f"m.{name}": tensor for name, tensor in tensors(block, device).items()}
    with torch.inference_mode():
        module = remote.TriMul.from_state_dict(state, "m", direction="incoming", residual=True)
        out = module.to(device)(**tensors({"x": x, "mask": mask}, device))
    assert_close(out.cpu(), x + reference(library, block, x, mask, "incoming"), 2e-2)


@torch.no_grad()
def test_a_module_takes_either_gate(ks):
    x = normal(4, 4, 8)
    weights = trimul_weights(make_block("boltz", h=8), direction="outgoing")
    for gate in ("before_projection", "after_projection"):
        out = remote.TriMul(weights, direction="outgoing", gate=gate, client=ks)(torch.tensor(x))
        assert_close(out, ks.run("trimul", {"x": x, **weights}, gate=gate)["out"])


@torch.no_grad()
def test_a_residual_stream_stays_f32_under_autocast(sent):
    block, x = make_block("boltz"), normal(4, 4, 8) + 1000
    module = remote.TriMul.from_state_dict(block, direction="outgoing", residual=True)
    with torch.autocast("cpu"):
        out = module(torch.tensor(x))
    assert out.dtype == torch.float32
    assert_close(out.numpy() - x, reference("boltz", block, x, np.ones((4, 4)), "outgoing"), 2e-2)
    assert sent["Run"][0].steps[0].attrs["precision"].string_value == "default"


@torch.no_grad()
def test_a_module_uses_a_parametrized_weight():
    module = remote.TriMul.from_state_dict(make_block("boltz"), direction="outgoing")
    twin, x = copy.deepcopy(module), torch.randn(4, 4, 8)
    torch.nn.utils.parametrize.register_parametrization(module.norm, "bias", torch.nn.Tanh())
    twin.norm.bias.tanh_()
    assert torch.equal(module(x), twin(x))


@torch.no_grad()
def test_a_module_may_be_compiled():
    module = remote.TriMul.from_state_dict(make_block("boltz"), direction="outgoing")
    compiled = torch.compile(lambda x: x + module(x), backend="eager")
    for x in torch.randn(2, 4, 4, 8):
        assert torch.equal(compiled(x), x + module(x))


def test_a_module_keeps_its_call_options_and_client_when_copied(ks, sent):
    options = {"direction": "outgoing", "client": ks, "timeout": 60, "priority": "high"}
    module, x = remote.TriMul.from_state_dict(make_block("boltz"), **options), torch.randn(4, 4, 8)
    twin = copy.deepcopy(module)
    assert twin.client is ks and torch.equal(twin(x), module(x))
    assert [run.priority for run in sent["Run"]] == [2, 2]


def test_missing_norms_upload_once_and_go_with_their_matrices(ks, sent):
    block, x = make_block("boltz", h=8), normal(5, 5, 8)
    for norm in ("norm_in", "norm_out"):
        block[f"{norm}.weight"][:] = 1
    given = tensors({name.replace(".", "_"): a for name, a in block.items()}, "cpu")
    del given["norm_in_weight"], given["norm_out_weight"]
    expected = reference("boltz", block, x, x[..., 0] * 0 + 1, "outgoing")
    for _ in range(2):
        sent.clear()
        out = remote.triangle_multiplicative_update(torch.tensor(x), client=ks, **given)
        assert_close(out, expected, 2e-2)
    assert not sent["CreateTensor"] and len(sent["Run"]) == 1
    del given, out
    assert ks.tensors() == []


@torch.no_grad()
def test_a_module_follows_its_parameters_and_restarts(own_server):
    x = torch.randn(4, 4, 8)
    with kernelserve.Client(own_server.address) as ks:
        module = remote.TriMul.from_state_dict(make_block("boltz"), direction="outgoing", client=ks)
        first = module(x)
        handles = {tensor.handle for tensor in ks.tensors()}
        module.to_out.weight.data *= 2
        assert_close(module(x), 2 * first)
        assert len(handles - {tensor.handle for tensor in ks.tensors()}) == 1
        own_server.restart()
        assert_close(module(x), 2 * first)
        del module
        assert ks.tensors() == []


@pytest.mark.parametrize("is_closed", [False, True], ids=["dropped", "closed"])
def test_weights_leave_with_their_client(server, is_closed):
    block, x = make_block("boltz", h=8), torch.randn(4, 4, 8)
    weights = tensors({name.replace(".", "_"): array for name, array in block.items()})

    def use_a_client():
        client = kernelserve.Client(server.address)
        remote.triangle_multiplicative_update(x, client=client, **weights)
        stored = client._weight_copies.values()
        copies = [weakref.ref(copy.resident) for views in stored for copy in views.copies.values()]
        if is_closed:
            client.close()
            assert copies and not any(copy() for copy in copies)
        return [weakref.ref(client), *copies]

    references = use_a_client()
    gc.collect()
    assert not any(reference() for reference in references)
    assert not any(weakref.getweakrefcount(w.untyped_storage()) for w in weights.values())
