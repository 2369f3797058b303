"""Model folders, from `Program.save` to a server that loads them, and the command."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kernelserve
import ml_dtypes
import numpy as np
import pytest
from kernelserve import Input, Step
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from support import MIB, PACKAGE, Server, assert_close, assert_same, command, normal

VERSIONS = [Path(__file__).with_name("models") / f"version{number}" for number in (1, 2)]
X, GAIN, HEAD = normal(3, 8), normal(8), normal(5, 8)


def mlp(ks, head=HEAD):
    norm = Step("rms_norm", {"x": Input("x", "f32", [None, 8]), "weight": GAIN}, label="norm")
    return ks.program([norm, Step("gemm", {"a": norm, "b": head}, trans_b=True, label="head")])


def expected(x=X, head=HEAD):
    return x / np.sqrt((x**2).mean(-1, keepdims=True)) * GAIN @ head.T


def append(ks, k_cache, v_cache):
    token = Input("token")
    caches = {"k_cache": k_cache, "v_cache": v_cache}
    step = Step("kv_append", {"k": token, "v": token, "slots": Input("slots", "i32"), **caches})
    return ks.program([step, Step("copy", {"x": k_cache})])


def weights_of(folder):
    (file,) = folder.glob("*.safetensors")
    return file


def edit(folder, change):
    document = json.loads((folder / "program.json").read_text())
    change(document)
    (folder / "program.json").write_text(json.dumps(document))


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture(scope="module")
def ks(server):
    with kernelserve.connect(server.address) as client:
        yield client


@pytest.fixture(scope="module")
def saved(ks, tmp_path_factory):
    """A folder of models, with what else a real one has."""
    root = tmp_path_factory.mktemp("models")
    mlp(ks).save(root / "mlp")
    mlp(ks, -HEAD).save(root / "softmax")
    append(ks, Input("k"), Input("v")).save(root / "cache")
    for version in VERSIONS:
        (root / version.name).symlink_to(version)

    # As Kubernetes lays out a projected volume, and with a file that Windows has saved.
    data = shutil.copytree(root / "mlp", root / "mounted" / "..2027_01_01")
    text = (data / "program.json").read_text()
    (data / "program.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    (root / "mounted/..data").symlink_to(data.name)
    for file in data.iterdir():
        (root / "mounted" / file.name).symlink_to(f"..data/{file.name}")

    for name in ("lost+found", ".cache", "notes", "unfinished"):
        (root / name).mkdir()
    for name in ("README.md", "._mlp", "mlp/._program.json", "unfinished/.program.json.saving"):
        (root / name).write_text("stray")
    shutil.copy(weights_of(root / "mlp"), root / "unfinished")
    return root


@pytest.fixture(scope="module")
def serving(saved, tmp_path_factory):
    with Server(tmp_path_factory.getbasetemp(), "--models", saved) as started:
        yield started


@pytest.fixture
def served(serving):
    with kernelserve.connect(serving.address) as client:
        yield client


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved / "mlp", tmp_path / "models/mlp")


def test_models_are_served_by_name_among_stray_files(serving, served):
    assert served.models() == ["cache", "mlp", "mounted", "softmax", "version1", "version2"]
    for name in ("mlp", "mounted"):
        for x in (X, normal(2, 7, 8)[0]):
            result = served.model(name)(x=x)
            assert_close(result["out"], expected(x))
    assert [(step.label, step.kernel.split(".")[0]) for step in result.steps] == [
        ("norm", "rms_norm"),
        ("head", "gemm"),
    ]
    assert len(serving.log("no_model")) == 2
    assert "notes' is not served: it has no program.json" in serving.logged("no_model")
    with pytest.raises(kernelserve.NotFound, match="'mpl'"):
        served.model("mpl")


@pytest.mark.parametrize(("version", "batch_axis"), [(VERSIONS[0], None), (VERSIONS[1], 0)])
def test_a_folder_of_each_version_gives_the_results_that_it_always_has(served, version, batch_axis):
    recorded, model = (
        json.loads(version.with_suffix(".json").read_text()),
        served.model(version.name),
    )
    result = model(ids=np.array(recorded["ids"], np.int32), scale=0.5)
    assert model.batch_axis == batch_axis
    assert list(result) == ["logits", "hidden"]
    for name, values in result.items():
        assert_close(values, np.array(recorded[name]), 2e-3)


def test_only_a_program_with_a_batch_axis_is_saved_in_version_2(ks, saved, tmp_path):
    step = Step("mul", {"a": Input("x"), "b": Input("scale", batched=False)})
    ks.program([step], batch_axis=0).save(tmp_path)
    document = json.loads((tmp_path / "program.json").read_text())
    assert document.items() >= {"version": 2, "batch_axis": 0}.items()
    assert document["unbatched_inputs"] == ["scale"]
    assert json.loads((saved / "mlp/program.json").read_text())["version"] == 1


def test_no_caller_can_release_a_model_or_reach_its_weights(serving, served):
    served.model("mlp").release()
    with pytest.raises(kernelserve.Error):
        served._ask("ReleasePrograms", handles=["mlp"])
    assert served.preloaded() == {} and served.tensors() == []
    assert_close(served.model("mlp")(x=X)["out"], expected())
    with pytest.raises(kernelserve.InvalidArgument, match="copy its folder"):
        served.model("mlp").save("unused")


def test_each_caller_changes_only_the_cache_that_it_binds(serving, served):
    def first_append(client, token):
        caches = {name: client.zeros((1, 2, 1, 4)) for name in "kv"}
        slot = np.array([int(token[0, 0, 0] > 1)], np.int32)
        return client.model("cache")(token=token, slots=slot, **caches)["out"].ravel().tolist()

    ones = np.ones((1, 1, 4), np.float32)
    with kernelserve.connect(serving.address) as other:
        assert first_append(served, ones) == [1] * 4 + [0] * 4
        assert first_append(other, 2 * ones) == [0] * 4 + [2] * 4


def test_a_program_that_changes_its_own_tensor_is_not_saved(ks, tmp_path):
    program = append(ks, Input("k"), ks.zeros((1, 2, 1, 4)))
    with pytest.raises(kernelserve.InvalidArgument, match=r"changes 'v_cache' in place.*an Input"):
        program.save(tmp_path / "model")
    assert not any(tmp_path.iterdir())


def test_weights_of_every_kind_are_stored_once_for_other_tools(ks, serve, tmp_path):
    small, large = normal(1, 1200), normal(1000, 1200)
    resident, half = ks.put(normal(1, 1200)), normal(3, dtype=ml_dtypes.bfloat16)
    steps = [Step("add", {"a": Input("x"), "b": 2.0})]
    for weight in (small, large, resident, ks.attach(resident.handle), large, small):
        steps.append(Step("add", {"a": steps[-1], "b": weight}, label="same"))
    odd = [np.zeros((0, 2), np.int64), np.array([True]), half, half.astype(ml_dtypes.float8_e4m3fn)]
    copies = {f"copy{i}": Step("copy", {"x": array}) for i, array in enumerate(odd)}
    program = ks.program([*steps, *copies.values()], outputs={"out": steps[-1], **copies})
    program.save(tmp_path / "model")

    with safe_open(weights_of(tmp_path / "model"), "numpy") as file:
        assert len(file.keys()) == 4 + len(odd)
        assert_same(file.get_tensor("same.b"), small)
        assert file.get_slice("10.x").get_dtype() == "F8_E4M3"
    address = serve("--models", tmp_path / "model/").worker()["listen"]
    with kernelserve.connect(address) as client:
        result = client.model("model")(x=small)
    assert_close(result["out"], 3 * small + 2 + 2 * large + 2 * resident.numpy())
    for name, array in zip(copies, odd, strict=True):
        assert_same(result[name], array)


def test_a_save_holds_one_tensor_at_a_time(ks, tmp_path):
    steps = [Step("copy", {"x": ks.zeros(2 * MIB)}) for _ in range(8)]
    program = ks.program(steps)
    tracemalloc.start()
    try:
        program.save(tmp_path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert weights_of(tmp_path).stat().st_size > 64 * MIB > 3 * peak


def test_a_save_replaces_only_the_model_and_is_reproducible(ks, folder):
    (folder / "README.md").write_text("mine")
    before = contents(folder)
    mlp(ks, -HEAD).save(str(folder))
    assert_same(load_file(weights_of(folder))["head.b"], -HEAD)
    assert weights_of(folder).stat().st_mode == (folder / "README.md").stat().st_mode
    (folder / "program.json").write_text("{ damaged")
    mlp(ks).save(folder)
    assert contents(folder) == before


@pytest.mark.parametrize("name", ["thesis.tex", "program.json", "model.safetensors"])
def test_a_save_refuses_a_folder_that_is_not_a_model(ks, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(kernelserve.InvalidArgument, match=f"'{name}' and is not a model's folder"):
        mlp(ks).save(tmp_path)
    assert contents(tmp_path) == {name: b"{}"}


def test_a_save_that_fails_leaves_things_as_they_were(ks, folder):
    head, before = ks.put(-HEAD), contents(folder)
    program = mlp(ks, head)
    head.release()
    for path in (folder, folder.with_name("new")):
        with pytest.raises(kernelserve.NotFound):
            program.save(path)
    assert contents(folder) == before and os.listdir(folder.parent) == ["mlp"]


KILLED_SAVE = """
import os, sys, numpy, kernelserve
address, folder, syncs = sys.argv[1], sys.argv[2], iter(range(int(sys.argv[3])))
os.fsync = lambda _: next(syncs, None) is None and os._exit(9)
step = kernelserve.Step("mul", {"a": kernelserve.Input("x"), "b": 2.0})
kernelserve.connect(address).program([step]).save(folder)
"""


def test_a_killed_save_leaves_the_old_model_or_the_new_one(ks, server, serve, saved, tmp_path):
    root, variables = tmp_path / "models", os.environ | {"PYTHONPATH": str(PACKAGE / "src")}
    # Before the weights are renamed, before the program is, and before the old weights go.
    for syncs in "123":
        for path in (shutil.copytree(saved / "mlp", root / f"old{syncs}"), root / f"new{syncs}"):
            arguments = [sys.executable, "-c", KILLED_SAVE, server.address, path, syncs]
            assert subprocess.run(arguments, env=variables, timeout=120).returncode == 9
    with kernelserve.connect(serve("--models", root).worker()["listen"]) as client:
        results = {name: client.model(name)(x=X)["out"] for name in client.models()}
    assert list(results) == ["new3", "old1", "old2", "old3"]
    for name, result in results.items():
        assert_close(result, 2 * X if name.endswith("3") else expected())
    mlp(ks).save(root / "new2")
    assert sorted(os.listdir(root / "new2")) == ["program.json", weights_of(saved / "mlp").name]


def test_saves_to_one_folder_take_turns(ks, tmp_path):
    programs = [mlp(ks, HEAD * factor) for factor in range(8)]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda program: program.save(tmp_path), programs))
    document = json.loads((tmp_path / "program.json").read_text())
    assert sorted(os.listdir(tmp_path)) == ["program.json", document["weights_file"]]


def test_the_asyncio_client_saves_and_calls(serving, saved, tmp_path):
    async def main():
        async with kernelserve.connect_async(serving.address) as client:
            await (await mlp(client)).save(tmp_path)
            assert "mlp" in await client.models()
            return await (await client.model("mlp"))(x=X)

    assert_close(asyncio.run(main())["out"], expected())
    assert contents(tmp_path).items() <= contents(saved / "mlp").items()


def rewrite(change):
    return lambda file: file.write_bytes(change(file.read_bytes()))


def in_program(change):
    return lambda file: edit(file.parent, change)


def change_a_weight_in_place(document):
    names = ("k", "v", "k_cache", "v_cache", "slots")
    inputs = {name: {"input": "x"} for name in names} | {"k_cache": {"weight": "head.b"}}
    document["steps"].append({"op": "kv_append", "inputs": inputs})


WEIGHTS_DAMAGE = {
    "No such file": Path.unlink,
    "truncated": rewrite(lambda data: data[:-1]),
    "it is empty": rewrite(lambda _: b""),
    "'head.b': its bytes are corrupt": rewrite(lambda data: data[:-4] + bytes(4)),
    "Git LFS pointer": rewrite(lambda _: b"version https://git-lfs.github.com/spec/v1\n"),
    "'head.b': it is missing": lambda file: save_file({"norm.weight": GAIN}, file),
    "it is f32[8,5], but program.json says f32[5,8]": lambda file: save_file(
        {"norm.weight": GAIN, "head.b": HEAD.reshape(8, 5)}, file
    ),
}
PROGRAM_DAMAGE = {
    "No such file": Path.unlink,
    "not valid JSON in UTF-8: 'parse error at line 5": rewrite(
        lambda data: b"\n".join(data.split(b"\n")[:5])
    ),
    "not a model's program": rewrite(lambda _: b"[]"),
    "version 3, but this release reads up to version 2": in_program(
        lambda d: d.update(version=3, steps="anything", more=1)
    ),
    "'batch_axis' needs format version 2": in_program(lambda d: d.update(batch_axis=0)),
    "'out' has no batch axis": in_program(
        lambda d: d.update(version=2, batch_axis=0, unbatched_inputs=["x"])
    ),
    "the field 'steps' is missing": in_program(lambda d: d.pop("steps")),
    "step 1: it has the field 'atrs'": in_program(lambda d: d["steps"][1].update(atrs={})),
    "'gemn'": in_program(lambda d: d["steps"][1].update(op="gemn")),
    "gemm has no attribute 'z'": in_program(lambda d: d["steps"][1]["attrs"].update(z=1)),
    "'head.b' is not among": in_program(lambda d: d["weights"].pop("head.b")),
    "'y': no step takes it": in_program(lambda d: d["inputs"].update(y=d["inputs"]["x"])),
    "do not take the inputs": in_program(lambda d: d["inputs"]["x"].update(shape=[3, 9])),
    "in the same folder": in_program(
        lambda d: d.update(weights_file="../mlp/" + d["weights_file"])
    ),
    "in place": in_program(change_a_weight_in_place),
}


@pytest.mark.parametrize(
    ("damages", "cause"),
    [(each, cause) for each in (WEIGHTS_DAMAGE, PROGRAM_DAMAGE) for cause in each],
)
def test_a_damaged_folder_stops_the_start_with_its_file_and_cause(serve, folder, damages, cause):
    file = weights_of(folder) if damages is WEIGHTS_DAMAGE else folder / "program.json"
    damages[cause](file)
    server = serve("--models", folder.parent)
    assert server.wait() == 2
    assert f"the model 'mlp': '{file}': " in server.logged("failed")
    assert cause in server.logged("failed")


def test_a_missing_folder_and_a_bad_name_stop_the_start(serve, saved, folder):
    assert "No such file" in serve("--models", folder / "absent").logged("failed")
    twice = serve("--models", folder, "--models", saved)
    assert "two models are named 'mlp'" in twice.logged("failed")
    latin1 = folder.rename(folder.with_name(os.fsdecode(b"caf\xe9")))
    assert "not UTF-8" in serve("--models", latin1).logged("failed")


def test_a_replacement_worker_loads_the_models_that_are_still_sound(serve, folder):
    spoilt = shutil.copytree(folder, folder.with_name("copy"))
    server = serve(KERNELSERVE_MODELS=folder.parent)
    with kernelserve.connect(server.worker()["listen"]) as client:
        model = client.model("mlp")
        weights_of(spoilt).unlink()
        os.kill(server.worker()["pid"], signal.SIGKILL)
        server.worker(restarts=1)
        assert_close(model(x=X)["out"], expected())
        assert client.models() == ["mlp"]
    assert "cannot load the model 'copy'" in server.logged("no_model")


@pytest.fixture
def run(serving, tmp_path):
    def call(*arguments, status=0, **variables):
        done = command(*arguments, cwd=tmp_path, KERNELSERVE_SERVER=serving.address, **variables)
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout

    np.save(tmp_path / "x.npy", X)
    return call


def test_the_command_lists_models(run):
    rows = [line.split() for line in run("models").splitlines()]
    assert ["mlp", "2", "x:", "f32[-1,8]", "out"] in rows
    assert any(row[0] == "version2" and "(batched)," in row for row in rows)
    cache, listed, *_ = json.loads(run("models", "--json"))["models"]
    x = {"name": "x", "in_place": False, "dtype": "f32", "shape": [-1, 8]}
    assert listed == {"name": "mlp", "steps": 2, "inputs": [x], "outputs": ["out"]}
    assert {each["name"] for each in cache["inputs"] if each["in_place"]} == {"k", "v"}


def test_the_command_runs_a_model_on_files(run, tmp_path):
    assert "head: gemm." in run("run", "mlp", "x=x.npy", "--out=y.npy", "--profile")
    assert_close(np.load(tmp_path / "y.npy"), expected())
    # This model hides the operator of its name.
    report = json.loads(run("run", "softmax", "x=x.npy", "--json"))
    assert report["program"] == "softmax"
    assert_close(np.array(report["outputs"]["out"]["first_values"]), -expected().ravel()[:6])
    assert "needs the input 'x'" in run("run", "mlp", status=2)
    assert "--attr" in run("run", "mlp", "x=x.npy", "--attr=eps=1", status=2)
    assert "its models are: 'cache', 'mlp'" in run("run", "mpl", "x=x.npy", status=2)


def test_the_command_saves_the_inputs_that_a_model_changes(run, tmp_path):
    cache, token = np.zeros((1, 2, 1, 4), np.float32), normal(1, 1, 4)
    np.savez(tmp_path / "in.npz", k=cache, v=cache, token=token)
    run("run", "cache", "--inputs=in.npz", "slots=1", "--out=out.npz")
    cache[0, 1] = token[0]
    for name in ("out", "k", "v"):
        assert_same(np.load(tmp_path / "out.npz")[name], cache)


def test_the_command_lists_and_runs_a_sessions_programs(run, served, tmp_path):
    program, session = mlp(served, 2 * HEAD), {"KERNELSERVE_SESSION": served.session}
    (listed,) = json.loads(run("programs", "--json", **session))["programs"]
    run("run", listed["name"], "x=x.npy", "--out=y.npy", **session)
    assert_same(np.load(tmp_path / "y.npy"), program(x=X)["out"])
