"""The Pairformer under autograd, on a server and in process, against the libraries' own modules."""

import copy
import re
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest

import kernelserve
import ranks
from pairformers import (
    S,
    Z,
    boltz1,
    boltz2,
    boltz_pairs,
    call,
    inputs,
    library,
    openfold3,
    protenix,
    randomised,
    torch,
    weights_of,
)
from support import PACKAGE, python

remote, accelerate = kernelserve.torch, kernelserve.torch.accelerate
assert_close = partial(torch.testing.assert_close, rtol=5e-4, atol=5e-4)
PAIR_OPS = ["trimul"] * 2 + ["triangle_attention"] * 2 + ["transition"]
BLOCK_OPS = [*PAIR_OPS, "attention_pair_bias", "transition"]

pytestmark = [pytest.mark.usefixtures("either"), pytest.mark.filterwarnings("error:.*runs its own")]


def padded(device="cpu"):
    """The second entry's last three rows are fully masked, and the third entry is all padding."""
    return inputs(lengths=(7, 4, 0), device=device)


def gradients(function, module, given):
    """The results, and the gradients of a loss that leaves out padding. All by name."""
    s, z, mask, pair_mask = given
    leaves = {"s": s.clone().requires_grad_(), "z": z.clone().requires_grad_()}
    module.zero_grad()
    torch.manual_seed(2)
    results = function(leaves["s"], leaves["z"], mask, pair_mask)
    results = [y for y in (results if isinstance(results, tuple) else [results]) if y is not None]
    valid = {3: mask, 4: mask[:, :, None] * mask[:, None]}
    results = [y * valid[y.ndim][..., None] for y in results]
    generator = torch.Generator().manual_seed(3)
    d_out = [torch.randn(y.shape, generator=generator).to(y) for y in results]
    torch.autograd.backward(results, d_out)
    found = {name: x.grad for name, x in (leaves | dict(module.named_parameters())).items()}
    found = {name: gradient for name, gradient in found.items() if gradient is not None}
    return found | {f"result {index}": y.detach() for index, y in enumerate(results)}


def of_stack(model, given=None):
    name = type(model).__name__

    def function(s, z, mask, pair_mask):
        if "NoSeq" in name:
            return model(z, pair_mask)
        return model(s, z, pair_mask) if name == "PairformerStack" else model(s, z, mask, pair_mask)

    return gradients(function, model, given or padded())


def errors(actual, exact):
    assert actual.keys() == exact.keys()
    return {name: float((actual[name] - x).abs().max()) for name, x in exact.items()}


@pytest.mark.parametrize("is_training", [False, True], ids=["eval", "dropout"])
@pytest.mark.parametrize(
    "build",
    [
        boltz2,
        partial(boltz2, post_layer_norm=True),
        boltz1,
        boltz_pairs,
        protenix,
        openfold3,
        partial(openfold3, fused=True),
    ],
)
def test_a_stack_has_the_librarys_gradients_and_dropout(ran, device, build, is_training):
    model, given = build().train(is_training).to(device), padded(device)
    expected = of_stack(model, given)
    assert_close(of_stack(accelerate(model), given), expected)
    assert expected.keys() >= dict(model.named_parameters()).keys()
    forward = [op for op in ran if "layer_norm" not in op and "backward" not in op]
    assert forward == (PAIR_OPS if build is boltz_pairs else BLOCK_OPS) * 2
    assert sum(op.endswith("_backward") for op in ran) == len(ran) / 2


def test_a_loss_on_hidden_rows_has_boltzs_gradients():
    model, (s, z, mask, pair_mask) = boltz_pairs(), padded()

    def function(_s, z, *_):
        return model(z, pair_mask)

    everywhere = s, z, torch.ones_like(mask), pair_mask
    expected = gradients(function, model, everywhere)
    assert_close(gradients(function, accelerate(model), everywhere), expected)


@pytest.mark.parametrize("has_mask", [False, True])
def test_protenix_trains_with_or_without_a_mask(ran, has_mask):
    model, given = protenix().train(), inputs(lengths=(7, 7))
    if not has_mask:
        given[3] = None
    expected = of_stack(model, given)
    assert_close(of_stack(accelerate(model), given), expected)
    assert [op for op in ran if "backward" not in op] == BLOCK_OPS * 2


def test_dropout_follows_the_generator_even_without_gradients():
    plain, model, given = boltz2().train(), accelerate(boltz2().train()), inputs()

    def z_for(module, seed):
        torch.manual_seed(seed)
        return call(module, *given)[1]

    assert_close(z_for(model, 5), z_for(plain, 5))
    assert not torch.allclose(z_for(model, 5), z_for(model, 6), atol=0.1)


@pytest.mark.parametrize("autocast", [False, True], ids=["f32", "autocast"])
def test_gradients_hold_the_accuracy_rule(device, monkeypatch, autocast):
    """Twice the error of Boltz's own gradients against float64, and a rounding step."""
    model, given = boltz2(1).to(device), padded(device)
    with monkeypatch.context() as patch:
        # Boltz casts to f32 here and there.
        patch.setattr(torch.Tensor, "float", torch.Tensor.double)
        exact = of_stack(copy.deepcopy(model).double(), [x.double() for x in given])
    enter = torch.autocast
    # Boltz keeps its single track out of autocast only on CUDA.
    monkeypatch.setattr(torch, "autocast", lambda _, **options: enter(device, **options))

    def run(module):
        def function(*tensors):
            with enter(device, torch.bfloat16, enabled=autocast):
                return module(*tensors)

        return errors(gradients(function, module, given), exact)

    theirs, ours = run(model), run(accelerate(model))
    eps = torch.finfo(torch.bfloat16 if autocast else torch.float32).eps
    bounds = {name: 2 * theirs[name] + eps * float(x.abs().max()) for name, x in exact.items()}
    assert {name: (ours[name], bounds[name]) for name in ours if ours[name] > bounds[name]} == {}


@pytest.mark.filterwarnings("ignore:.*use_reentrant")
@pytest.mark.parametrize("how", ["Boltz's", "not reentrant"])
def test_activation_checkpointing_repeats_the_dropout(ran, how):
    expected = of_stack(boltz2().train())
    model = accelerate(boltz2(activation_checkpointing=how == "Boltz's").train())
    checkpoint = partial(library("torch.utils.checkpoint").checkpoint, model, use_reentrant=False)
    assert_close(gradients(model if how == "Boltz's" else checkpoint, model, padded()), expected)
    assert (ran.count("trimul"), ran.count("trimul_backward")) == (8, 4)


def test_a_block_saves_only_its_sublayers_inputs():
    model, (s, z, mask, pair_mask), saved = accelerate(boltz2(1).train()), inputs(), {}

    def pack(tensor):
        saved[tensor.data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(s, z, mask, pair_mask)
    kept = [x for x in saved.values() if not isinstance(x, torch.nn.Parameter)]
    assert [x.shape for x in kept if x.numel() >= z.numel()] == [z.shape] * 6


def test_steps_change_the_weights_for_training_and_for_validation():
    plain, model = boltz2().train(), accelerate(boltz2().train())
    for _ in range(2):
        assert_close(call(model.eval(), *inputs()), call(plain.eval(), *inputs()))
        for each in (plain, model):
            ranks.loss_of(each.train(), 0, 0).backward()
            ranks.descend(each)
    assert_close(model.state_dict(), plain.state_dict())


def test_frozen_parameters_get_no_gradients():
    def build():
        model = boltz2().requires_grad_(False)
        model.layers[1].tri_mul_in.p_in.requires_grad_()
        return model

    assert_close(of_stack(accelerate(build())), of_stack(build()))
    assert not accelerate(build()).requires_grad_(False)(*inputs())[1].requires_grad


@pytest.mark.parametrize("register", ["full_backward_hook", "full_backward_pre_hook"])
def test_a_backward_hook_inside_a_block_is_called(register):
    def hooked(model):
        call(model, *inputs())
        add = getattr(model.layers[0].transition_z.fc3, f"register_{register}")
        add(lambda _, gradients, *__: (gradients[0] / 2,))
        return model

    with pytest.warns(UserWarning, match="fc3 has a hook"):
        assert_close(of_stack(hooked(accelerate(boltz2(1)))), of_stack(hooked(boltz2(1))))


def test_lone_sublayers_train(ran):
    layer = library("boltz.model.modules.trunk").MSALayer(8, Z, 0.1, 0.1, 8, 2)
    layer, msa = randomised(layer).train(), torch.randn(3, 2, 7, 8)

    def function(_s, z, mask, pair_mask):
        return layer(z, msa, pair_mask, mask[:, None].repeat(1, 2, 1))[0]

    expected = gradients(function, layer, padded())
    assert_close(gradients(function, accelerate(layer), padded()), expected)
    assert ran == PAIR_OPS + [f"{op}_backward" for op in reversed(PAIR_OPS)]


def test_the_trimul_module_trains(device):
    theirs, given = boltz2().layers[0].tri_mul_in.to(device), padded(device)
    ours = remote.TriMul.from_state_dict(theirs.state_dict(), direction="incoming").to(device)
    actual = gradients(lambda _s, z, _m, mask: ours(z, mask), ours, given)
    expected = gradients(lambda _s, z, _m, mask: theirs(z, mask), theirs, given)
    renamed = kernelserve.checkpoints.trimul_weights(expected, direction="incoming")
    expected = {name: expected[name] for name in ("z", "result 0")}
    assert_close(actual, expected | {n: torch.tensor(a, device=device) for n, a in renamed.items()})


def test_boltz_trains_on_ours_as_on_cuequivariances(ran, device, monkeypatch):
    ours = SimpleNamespace(**vars(remote))
    monkeypatch.setitem(sys.modules, "cuequivariance_torch.primitives.triangle", ours)
    model, given = boltz2().train().to(device), padded(device)
    assert_close(gradients(partial(model, use_kernels=True), model, given), of_stack(model, given))
    assert ran.count("trimul_backward") == 4
    assert ran.count("triangle_attention_core_backward") == 4


@pytest.mark.parametrize("replicas", [1, 2])
def test_the_attention_pair_bias_function_trains(device, replicas):
    layer, given = boltz2().layers[0].to(device), padded(device)
    offsets = torch.randn(3 * replicas, 7, S, device=device)

    def theirs(s, z, mask, _):
        y = layer.pre_norm_s(s.repeat_interleave(replicas, 0) + offsets)
        out = layer.attention(y, z, mask.repeat_interleave(replicas, 0), y, replicas)
        return out.unflatten(0, (3, -1)).sum(1)

    def ours(s, z, mask, _):
        s = s.repeat_interleave(replicas, 0) + offsets
        out, _ = remote.attention_pair_bias(s, z, mask, 3, **weights_of(layer))
        return out.unflatten(0, (3, -1)).sum(1)

    assert_close(gradients(ours, layer, given), gradients(theirs, layer, given))


def test_gradients_repeat_under_deterministic_algorithms(request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)  # It also fills every new tensor with NaN.
    model = accelerate(boltz2().train())
    assert_close(of_stack(model), of_stack(model), rtol=0, atol=0)


@pytest.mark.parametrize("either", ["server"], indirect=True)
def test_two_ranks_under_distributed_data_parallel(either, extension, tmp_path, monkeypatch):
    """This rank uses a server, and the other one computes in its own process."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("KERNELSERVE_SERVER", "local")
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(python, ranks.__file__, "1", tmp_path / "store")
        model = ranks.train(0, tmp_path / "store")
        other.result()
    plain = boltz2(1).train()
    for step in range(ranks.STEPS):
        (sum(ranks.loss_of(plain, rank, step) for rank in range(2)) / 2).backward()
        ranks.descend(plain)
    assert_close(model.state_dict(), plain.state_dict())
    assert not torch.allclose(
        *(m.layers[0].tri_mul_in.p_in.weight for m in (plain, boltz2(1))), atol=1e-2
    )


@pytest.mark.parametrize("either", ["in-process"], indirect=True)
def test_the_fine_tuning_example_follows_boltz(either, capsys, monkeypatch):
    library("boltz.model.layers.pairformer")
    monkeypatch.setattr("sys.argv", ["", "--steps=20"])
    runpy.run_path(str(PACKAGE / "examples/finetune_pairformer.py"), run_name="__main__")
    output = capsys.readouterr().out
    first, last = map(float, re.findall(r"loss (\d+\.\d+)", output))
    assert last < first / 2
    assert float(re.findall(r"at most (\S+)", output)[0]) < 1e-3
