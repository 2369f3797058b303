"""`accelerate` and the conversion of checkpoints, against the libraries' own modules."""

import copy
import inspect
import io
import runpy
import warnings
from functools import partial

import pytest

import kernelserve
from kernelserve._program import Program
from kernelserve.models.convert_pairformer import main as convert
from pairformers import (
    OPENFOLD,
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
)
from support import ROOT, Server

accelerate, watch = kernelserve.torch.accelerate, kernelserve.torch.watch
assert_close = partial(torch.testing.assert_close, rtol=2e-4, atol=2e-4)
LONE_OPS = ["trimul"] * 2 + ["triangle_attention"] * 2 + ["transition"]
PAIR_OPS = ["trimul", "trimul", "triangle_attention_block"]
BLOCK_OPS = [*PAIR_OPS, "gated_attention", "transition"]

pytestmark = pytest.mark.filterwarnings("error:.*runs its own")


@pytest.fixture
def calls(ks, monkeypatch):
    """The operators that ran in each call of a program."""
    made, run = [], Program.__call__

    def spy(*args, **kwargs):
        result = run(*args, **kwargs)
        assert all(step.kernel.startswith(f"{step.op}.") for step in result.steps)
        made.append([step.op for step in result.steps])
        return result

    monkeypatch.setattr(Program, "__call__", spy)
    return made


def check(module, *args, **kwargs):
    expected = call(module, *args, **kwargs)
    assert_close(call(accelerate(copy.deepcopy(module)), *args, **kwargs), expected)


@pytest.mark.parametrize("build", [boltz2, boltz1, openfold3, partial(openfold3, fused=True)])
def test_a_stack_is_one_call(calls, build, device):
    check(build().to(device), *inputs(device=device))
    assert calls == [BLOCK_OPS * 2]


@pytest.mark.parametrize("either", ["in-process"], indirect=True)
@pytest.mark.parametrize("build", [boltz2, openfold3])
def test_a_local_client_runs_the_same_steps(either, build, device, monkeypatch):
    ops, run = [], either.run

    def spy(op, *args, **kwargs):
        ops.append(op)
        return run(op, *args, **kwargs)

    monkeypatch.setattr(either, "run", spy)
    check(build().to(device), *inputs(device=device))
    assert ops == BLOCK_OPS * 2


def test_boltzs_other_forms(calls):
    s, z, mask, pair_mask = inputs()
    check(boltz2(post_layer_norm=True), s, z, mask=mask, pair_mask=pair_mask, use_kernels=False)
    check(boltz2().layers[0], s, z, mask, pair_mask, 4)
    check(boltz_pairs(), z, pair_mask)
    check(boltz_pairs().layers[1], z, pair_mask)
    assert calls == [[*BLOCK_OPS, "layer_norm"] * 2, BLOCK_OPS, PAIR_OPS * 2, PAIR_OPS]


def test_an_entry_that_is_all_padding(calls):
    """Boltz subtracts 1e6 from each logit, which rounds them to sixteenths."""
    given = inputs(lengths=(7, 0))
    check(openfold3(), *given)
    assert_close(call(accelerate(boltz2()), *given), call(boltz2(), *given), rtol=0, atol=0.1)


@pytest.mark.parametrize("inplace_safe", [False, True])
def test_protenix(calls, inplace_safe):
    s, z, _, pair_mask = inputs()
    check(protenix(), s, z, pair_mask, inplace_safe=inplace_safe)
    check(protenix(), s[0], z[0], None, inplace_safe=inplace_safe)
    check(protenix(c_s=0), None, z, pair_mask)
    check(protenix(c_s=0).blocks[0], None, z[0], pair_mask[1])
    assert calls == [BLOCK_OPS * 2, BLOCK_OPS * 2, PAIR_OPS * 2, PAIR_OPS]


def test_openfold3s_other_forms(calls):
    s, z, mask, pair_mask = inputs()
    check(openfold3(), s[:, None], z[:, None], mask[:, None], pair_mask[:, None], _mask_trans=False)
    check(openfold3().blocks[0].pair_stack, z, pair_mask, inplace_safe=True)
    assert calls == [BLOCK_OPS * 2, PAIR_OPS]


@pytest.mark.parametrize("inplace_safe", [False, True])
def test_lone_sublayers_of_an_openfold3_template_block(calls, inplace_safe):
    module = library("openfold3.core.model.latent.template_module").TemplatePairBlock
    sizes = {"c_t": Z, "c_hidden_tri_mul": Z, "c_hidden_tri_att": 8, "no_heads": 2}
    sizes |= {"pair_transition_n": 2, "dropout_rate": 0.25, "ckpt_per_template": False}
    options = {name: OPENFOLD[name] for name in ("transition_type", "inf")}
    block = module(**sizes, **options, tri_mul_first=True, fuse_projection_weights=False)
    _, z, _, pair_mask = inputs()
    check(randomised(block), z[:, None], pair_mask[:, None], inplace_safe=inplace_safe)
    assert calls == [[op] for op in LONE_OPS]


def test_lone_sublayers_of_boltzs_msa_layer(calls):
    layer = library("boltz.model.modules.trunk").MSALayer(8, Z, 0.1, 0.1, 8, 2)
    _, z, mask, pair_mask = inputs()
    check(randomised(layer), z, torch.randn(2, 3, 7, 8), pair_mask, mask[:, None].repeat(1, 3, 1))
    assert calls == [[op] for op in LONE_OPS]


@pytest.mark.parametrize("build", [boltz2, protenix, openfold3])
def test_a_stack_with_a_hook_runs_in_parts(calls, build):
    s, z, mask, pair_mask = inputs()
    given = (s, z, pair_mask) if build is protenix else (s, z, mask, pair_mask)
    options = {} if build is boltz2 else {"inplace_safe": True}
    model, seen = accelerate(build()), []
    call(model, *given)
    first = next(module for name, module in model.named_modules() if name.endswith("tri_att_end"))
    first.register_forward_hook(lambda *arguments: seen.append(arguments))
    with pytest.warns(UserWarning, match="tri_att_end has a hook"):
        assert_close(call(model, *given, **options), call(build(), *given))
    assert len(seen) == 1
    assert calls[1:] == [*([op] for op in LONE_OPS), BLOCK_OPS]


def test_an_adapter_is_not_ignored(calls):
    plain, model = boltz2(), accelerate(boltz2())
    call(model, *inputs())
    for each in (plain, model):
        each.layers[1].tri_mul_in.p_out.bias = torch.nn.Parameter(torch.linspace(-1, 1, Z))
        each.layers[1].transition_z.fc3.bias = torch.nn.Parameter(torch.linspace(1, -1, Z))
    with pytest.warns(UserWarning, match="fc3.bias is no parameter"):
        assert_close(call(model, *inputs()), call(plain, *inputs()))


def test_parameters_names_and_signatures_stay(ks):
    plain, model = boltz2(), boltz2()
    parameters = list(model.parameters())
    assert accelerate(accelerate(model)) is model
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert list(model.state_dict()) == list(plain.state_dict())
    assert repr(model) == repr(plain)
    for ours, theirs in zip(model.modules(), plain.modules(), strict=True):
        assert isinstance(ours, type(theirs))
        assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)


def test_copies_are_accelerated_and_free_their_weights(calls, ks, no_cycle_collector):
    model = accelerate(boltz2())
    expected = call(model, *inputs())
    torch.save(model, file := io.BytesIO())
    copies = [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    assert_close([call(each, *inputs()) for each in copies], [expected] * 2)
    assert calls == [BLOCK_OPS * 2] * 3
    del model, copies
    assert not ks.tensors()


def test_weights_upload_once_in_bulk_with_progress(ks, sent, capsys):
    model = accelerate(boltz2(8))
    call(model, *inputs())
    assert sum(map(len, sent.values())) < 12
    assert "100%" in capsys.readouterr().err
    sent.clear()
    call(model, *inputs(5, [5]))
    assert [len(sent[name]) for name in ("Run", "CreateTensor", "CreateProgram")] == [1, 0, 0]
    assert not capsys.readouterr().err


CHANGES = {
    "one value, through data": lambda m: m.fc3.weight.data[3, 5].add_(1),
    "signs": lambda m: m.fc3.weight.data[:, 1::2].neg_(),
    "order": lambda m: m.fc3.weight.data.copy_(m.fc3.weight.data.flip(1)),
    "through NumPy": lambda m: m.norm.bias.detach().numpy().fill(1),
    "new data": lambda m: setattr(m.norm.bias, "data", torch.ones(Z)),
    "new parameter": lambda m: setattr(m.norm, "bias", torch.nn.Parameter(torch.ones(Z))),
    "no parameter": lambda m: setattr(m.norm, "bias", None),
    "new module": lambda m: setattr(m, "norm", torch.nn.LayerNorm(Z).eval()),
    "loaded": lambda m: m.load_state_dict({"norm.bias": torch.ones(Z)}, strict=False),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("method", ["_by_copies", "_by_checksums"])
def test_changed_weights_are_never_stale(ks, sent, monkeypatch, change, method):
    monkeypatch.setattr(watch, "_by_copies", getattr(watch, method))
    plain, model = boltz2(), accelerate(boltz2())
    call(model, *inputs())
    before = call(model, *inputs())
    assert len(sent["CreateProgram"]) == 1
    for each in (plain, model):
        CHANGES[change](each.layers[1].transition_z)
    after = call(model, *inputs())
    assert_close(after, call(plain, *inputs()))
    assert not torch.allclose(after[1], before[1], atol=1e-2)


def test_a_restart_and_a_new_client(own_server):
    model, expected = accelerate(boltz2()), call(boltz2(), *inputs())
    with kernelserve.connect(own_server.address), torch.inference_mode():
        assert_close(call(model, *inputs()), expected)
        own_server.restart()
        assert_close(call(model, *inputs()), expected)
    with kernelserve.connect(own_server.local):
        assert_close(call(model, *inputs()), expected)


def test_a_compiled_model_breaks_its_graph_at_the_stack(calls):
    model = accelerate(boltz2())
    compiled = torch.compile(lambda *given: model(*given)[1] * 2, backend="eager")
    assert_close(call(compiled, *inputs()), call(boltz2(), *inputs())[1] * 2)
    assert calls == [BLOCK_OPS * 2]


def test_mistakes_are_explained(ks):
    s, z, mask, pair_mask = inputs()
    for mistake, message in [
        (lambda: accelerate(torch.nn.Linear(2, 2)), "has no Pairformer"),
        (lambda: accelerate(boltz2(), precision="high"), "precision is 'high'"),
        (lambda: accelerate(boltz2())(s, z[..., :8], mask, pair_mask), "0.outgoing"),
        (lambda: accelerate(boltz2())(s, z, mask[:, :3], pair_mask), "mask"),
        (lambda: accelerate(boltz2())(None, z, mask, pair_mask), "s must be a tensor"),
    ]:
        with pytest.raises(kernelserve.InvalidArgument, match=message):
            mistake()


@pytest.mark.parametrize(
    ("build", "options", "precisions"),
    [
        (boltz2, {}, ["default", "exact"]),
        (boltz2, {"precision": "default", "pair_dtype": torch.bfloat16}, ["default"] * 2),
        (openfold3, {}, ["default"] * 2),
    ],
)
def test_autocast_gives_the_librarys_dtypes(ks, sent, build, options, precisions):
    s, z, mask, pair_mask = inputs()
    given = s.bfloat16(), z.bfloat16(), mask, pair_mask
    with torch.autocast("cpu", torch.bfloat16):
        expected, actual = call(build(), *given), call(accelerate(build(), **options), *given)
    assert [y.dtype for y in actual] == [y.dtype for y in expected]
    assert max(map(error, actual, call(build(), s, z, mask, pair_mask))) < 0.03
    steps = sent["CreateProgram"][0].steps
    assert [steps[index].attrs["precision"].string_value for index in (2, 4)] == precisions


def error(actual, expected):
    return float((actual.float() - expected).norm() / expected.norm())


def test_a_whole_trunk_drifts_no_more_than_boltzs_autocast(calls, device, monkeypatch):
    """64 blocks, 4 times over. On a GPU the sizes are Boltz-2's, which its tuned kernels take."""
    if device == "cuda":
        module = library("boltz.model.layers.pairformer").PairformerModule
        with torch.device(device):
            model = randomised(module(384, 128, 64, v2=True))
        s, z, mask, pair_mask = inputs(48, [44], (384, 128), device)
    else:
        model, (s, z, mask, pair_mask) = boltz2(64), inputs(6, [6])
    # With larger weights the trunk is chaotic, and any rounding gives an error of about 1.
    for parameter in model.parameters():
        parameter.data *= 0.5 if parameter.ndim == 2 else 1

    def trunk():
        """Recycling adds the normalised result of the last pass to the first one's input."""
        state = [torch.zeros_like(s), torch.zeros_like(z)]
        for _ in range(4):
            last_s, last_z = (torch.nn.functional.layer_norm(x, x.shape[-1:]) for x in state)
            state = call(model, s + last_s, z + last_z, mask, pair_mask)
        return state

    exact = trunk()
    autocast = torch.autocast
    # Boltz keeps its single track out of autocast only on CUDA.
    monkeypatch.setattr(torch, "autocast", lambda _, **options: autocast(device, **options))
    with autocast(device, torch.bfloat16):
        theirs = list(map(error, trunk(), exact))
        accelerate(model)
        ours = list(map(error, trunk(), exact))
    print(f"errors of s and z on {device}: Boltz's autocast {theirs}, ours {ours}")
    # The single track is in f32, so its bias cannot come from the pair track's products.
    assert calls == [[*PAIR_OPS, "attention_pair_bias", "transition"] * 64] * 4
    assert max(theirs) < 0.2
    assert all(mine <= 1.5 * bound for mine, bound in zip(ours, theirs, strict=True))


class Settings(dict):
    """Stands for a trainer's classes, which a checkpoint names beside its tensors."""

    def __reduce__(self):
        return warnings.warn, ("the checkpoint's code ran",), {"a": 1}, None, iter([("b", 2)])


def prefixed(prefix, module):
    return {f"{prefix}.{name}": value for name, value in module.state_dict().items()}


def test_checkpoints_become_models(tmp_path, capsys):
    trunk = prefixed("pairformer_module", boltz2(3)) | prefixed("msa_module.0", boltz_pairs())
    old = prefixed("pairformer_module", boltz1()) | prefixed("confidence_module.stack", boltz1())
    checkpoints = {
        "boltz2": {"state_dict": trunk, "hyper_parameters": Settings(), "step": torch.tensor(3)},
        "boltz1": {"state_dict": old},
        "protenix": {"model": prefixed("module.pairformer_stack", protenix())},
        "openfold3": prefixed("pairformer_stack", openfold3())
        | {"version_tensor": torch.tensor([2.0, 0, 0])},
    }
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for name, checkpoint in checkpoints.items():
            torch.save(checkpoint, tmp_path / f"{name}.ckpt")
            convert([f"{tmp_path}/{name}.ckpt", f"{tmp_path}/models/{name}", "--precision=exact"])
    assert "3 blocks of Boltz-2's 'state_dict.pairformer_module'" in capsys.readouterr().out
    pairs = ["--stack=state_dict.msa_module.0", "--precision=exact"]
    convert([f"{tmp_path}/boltz2.ckpt", f"{tmp_path}/models/pairs", *pairs])

    given = dict(zip(("s", "z", "mask", "pair_mask"), inputs(), strict=True))
    modules = {"boltz2": boltz2(3), "boltz1": boltz1(), "pairs": boltz_pairs()}
    modules |= {"protenix": protenix(), "openfold3": openfold3()}
    with (
        Server(tmp_path, "--models", tmp_path / "models") as server,
        kernelserve.connect(server.address) as ks,
    ):
        for name, module in modules.items():
            model = ks.model(name)
            used = {key: value for key, value in given.items() if key in model.inputs}
            result, expected = model(used), call(module, *used.values())
            assert_close(result["z"] if name == "pairs" else (result["s"], result["z"]), expected)


def test_an_ambiguous_checkpoint_is_refused(tmp_path):
    arguments = [f"{tmp_path}/of3.pt", f"{tmp_path}/model"]
    torch.save(prefixed("ema", openfold3()) | prefixed("model", openfold3()), arguments[0])
    with pytest.raises(SystemExit, match=r"--stack:\n  'ema', of 2 blocks\n  'model'"):
        convert(arguments)
    with pytest.raises(SystemExit, match="version_tensor does not show"):
        convert([*arguments, "--stack=ema"])
    assert not (tmp_path / "model").exists()
    convert([*arguments, "--stack=ema", "--no-transpose-bias"])
    assert '"transpose_bias": false' in (tmp_path / "model/program.json").read_text()


def test_the_benchmark_runs(monkeypatch, capsys):
    """In this process, which has imported Boltz already."""
    library("boltz.model.layers.pairformer")
    sizes = ["--blocks=2", "--sizes=4", "--padding=1", "--repeats=1", "--device=cpu", "--profile"]
    monkeypatch.setattr("sys.argv", ["", *sizes, "--parts", "ours-bf16", "boltz"])
    monkeypatch.syspath_prepend(ROOT / "bench")
    with torch.no_grad():
        runpy.run_path(ROOT / "bench/pairformer.py", run_name="__main__")
    printed = capsys.readouterr().out
    assert "triangle_attention_block." in printed
    assert printed.splitlines()[-1].startswith("boltz ")
