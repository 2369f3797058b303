"""The client that computes in its own process, on NumPy's arrays. A server is its oracle."""

import asyncio
import gc
import json
import os
import pickle
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import ml_dtypes
import numpy as np
import pytest

import kernelserve
from kernelserve import Input, InvalidArgument, NotFound, Step, _default
from kernelserve.models import Decoder
from support import PROGRAM, ROOT, assert_close, assert_same, kv_append_inputs, normal, python
from test_decoder import CONFIG, PROMPTS, random_state

pytestmark = pytest.mark.usefixtures("extension")
VERSION_1 = ROOT / "tests/e2e/models/version1"
VERSION_2 = ROOT / "tests/e2e/models/version2"


@pytest.fixture
def here():
    with kernelserve.connect("local", device="cpu") as client:
        yield client


@pytest.fixture
def queued(monkeypatch):
    """The calls that went through the engine's queue, and were not launched in place."""
    calls, queue = [], kernelserve.local.device.Device._queue

    def spy(device, steps, *rest):
        calls.append(steps)
        return queue(device, steps, *rest)

    monkeypatch.setattr("kernelserve.local.device.Device._queue", spy)
    return calls


def test_a_call_is_launched_in_place_and_reports_as_a_server_does(here, ks, queued):
    assert here.is_local and not ks.is_local and isinstance(here, kernelserve.Client)
    for rows in (3, 3, 5):
        inputs = {"a": normal(rows, 8), "b": normal(4, 8), "c": None}
        result = here.run("gemm", inputs, trans_b=True, alpha=2, label="it")
        assert_close(result["out"], 2 * inputs["a"] @ inputs["b"].T)
        assert (result.op, result.label, result.kernel) == ("gemm", "it", "gemm.cpu")
        assert (result.server, result.device, result.replayed) == ("local", "cpu", False)
        assert result.timing.kernel_us == result.kernel_us > 0 and result.tflops > 0
        assert result.cost.flops >= 2 * rows * 8 * 4
    assert not queued
    assert pickle.loads(pickle.dumps(result)).steps[0].kernel == "gemm.cpu"
    assert here.info()["version"] == kernelserve.__version__
    if ks.info()["device"]["id"] == "cpu":
        assert here.ops() == ks.ops()


def test_a_repeated_call_builds_no_message(here, monkeypatch):
    x = normal(4)
    for _ in range(2):
        assert_same(here.run("add", {"a": x, "b": x})["out"], x + x)
        assert_same(here.run_steps([Step("add", {"a": x, "b": x})])["out"], x + x)
        monkeypatch.setattr("kernelserve.local.client.Opened", None)


@pytest.mark.parametrize(
    "x",
    [
        normal(6, 4).T,
        normal(6, 4)[::2, 1:3],
        normal(5).astype(">f4"),
        normal(5).astype(ml_dtypes.bfloat16),
        np.arange(5, dtype=np.int16),
        np.frombuffer(bytes(range(21)), np.int32, offset=1),
        np.zeros((0, 3), np.float32),
        np.float32(3),
        [[1, 2], [3, 4]],
    ],
    ids=lambda x: f"{np.asarray(x).dtype}{np.shape(x)}",
)
def test_any_array_gives_what_a_server_gives(here, ks, x):
    expected = ks.run("add", {"a": x, "b": x})["out"]
    for options in ({}, {}, {"profile": True}):
        assert_same(here.run("add", {"a": x, "b": x}, **options)["out"], expected)
    for _ in range(2):
        assert_same(here.run("copy", {"x": x})["out"], ks.put(x).numpy())
    assert_same(here.put(x).numpy(), ks.put(x).numpy())


@pytest.mark.parametrize(
    ("op", "inputs", "options"),
    [
        ("nothing", {"x": normal(2)}, {}),
        ("gemm", {"a": normal(2, 3), "b": normal(4, 5)}, {}),
        ("gemm", {"a": normal(2, 3)}, {}),
        ("gemm", {"a": normal(2, 2), "b": normal(2, 2), "d": normal(2)}, {}),
        ("gemm", {"a": normal(2, 2), "b": normal(2, 2)}, {"alhpa": 2}),
        ("gemm", {"a": normal(2, 2), "b": normal(2, 2)}, {"kernel": "sm90"}),
        ("gemm", {"a": normal(2, 2), "b": normal(2, 2)}, {"space": "all"}),
        ("gemm", {"a": normal(2, 2), "b": normal(2, 2)}, {"outputs": ["lse"]}),
        ("gemm", {"a": normal(2, 2), "b": normal(2, 2)}, {"out": normal(2, 3)}),
        ("gemm", {"a": normal(2, 2), "b": normal(2, 2)}, {"out": [[0, 0], [0, 0]]}),
        ("copy", {"x": np.ma.masked_less(normal(9), 0)}, {}),
        ("copy", {"x": np.zeros(2, complex)}, {}),
        ("copy", {"x": np.zeros((1,) * 9, np.float32)}, {}),
        ("copy", {"x": Input("x")}, {}),
        ("embedding", {"ids": np.array([0, 9]), "weight": normal(4, 2)}, {}),
    ],
)
def test_a_mistake_raises_what_it_does_on_a_server(here, ks, op, inputs, options):
    with pytest.raises(kernelserve.Error) as remote:
        ks.run(op, inputs, **options)
    for _ in range(2):
        with pytest.raises(type(remote.value)):
            here.run(op, inputs, **options)
    assert_same(here.run("add", {"a": [1], "b": [2]})["out"], np.array([3]))


def test_out_is_filled_however_it_lies(here):
    a, b = normal(3, 3), normal(3, 3)
    for out in (normal(3, 3), normal(3, 3), normal(3, 3).T, a):
        expected = a @ b
        assert here.run("gemm", {"a": a, "b": b}, out=out)["out"] is out
        assert_close(out, expected)
    a.flags.writeable = False
    with pytest.raises(InvalidArgument, match="'out' is read-only"):
        here.run("gemm", {"a": b, "b": b}, out=a)


def test_transposed_inputs_are_read_where_they_lie(here, ks, copied):
    q, k, v = (normal(2, 5, 3, 8).swapaxes(1, 2) for _ in range(3))
    attention = {"q": q, "k": k, "v": v, "mask": normal(2, 3, 5, 5), "bias": normal(1, 3, 5, 5)}
    a, b = normal(4, 3).T, normal(5, 4).T
    assert_close(here.run("gemm", {"a": a, "b": b})["out"], a @ b)
    assert_close(here.run_steps([Step("gemm", {"a": b, "b": b}, trans_a=True)])["out"], b.T @ b)
    options = {"attrs": {"layout": "bhsd"}, "outputs": ["out", "lse"]}
    expected = ks.run("attention", attention, **options)
    for out in (None, normal(2, 3, 5, 8), {"out": np.empty_like(q)}):
        result = here.run("attention", attention, out=out, **options)
        assert_close(result["out"], expected["out"])
        assert_close(result["lse"], expected["lse"])
    assert not copied


def fused_heads(*leading):
    """Four heads of queries, and two each of keys and values."""
    return dict(zip("qkv", np.split(normal(*leading, 8, 8), [4, 6], axis=-2), strict=True))


OFFSETS = np.int32([0, 2, 6])
PAGED = {
    "q": normal(2, 1, 4, 8),
    "block_table": np.int32([[2, 0], [1, 2]]),
    "kv_lens": np.int32([7, 5]),
}
LATENT = {"q": normal(2, 1, 4, 8), "k": normal(2, 9, 1, 8)[:, :5]}


@pytest.mark.parametrize(
    ("inputs", "attrs", "copies"),
    [
        (fused_heads(2, 5), {"causal": True}, ""),
        (fused_heads(2, 1), {}, ""),
        (fused_heads(7) | {"cu_seqlens_q": OFFSETS, "cu_seqlens_k": OFFSETS}, {}, ""),
        (fused_heads(3, 4) | PAGED, {}, ""),
        (fused_heads(2, 5) | {"sinks": normal(4)}, {}, ""),
        (LATENT, {"value_dim": 4}, ""),
        (fused_heads(2, 5) | {"mask": normal(5, 5).T}, {}, "mask"),
        (fused_heads(2, 5) | {"v": normal(2, 5, 2, 16)[..., ::2]}, {}, "v"),
        (fused_heads(2, 5) | {"v": normal(2, 5, 2, 9)[..., :8]}, {}, "v"),
        (fused_heads(2, 5) | {"v": normal(2, 5, 2, 8)[:, ::-1]}, {}, "v"),
        (fused_heads(2, 5) | {"v": np.broadcast_to(normal(8), (2, 5, 2, 8))}, {}, "v"),
        (fused_heads(2, 5), {"precision": "mxfp8"}, "v k q"),
    ],
)
def test_attention_copies_only_the_views_that_its_kernel_cannot_follow(
    here, copied, queued, inputs, attrs, copies
):
    dense = here.run("attention", {name: x.copy() for name, x in inputs.items()}, **attrs)
    result = here.run("attention", inputs, **attrs)
    assert_close(result["out"], dense["out"])
    assert result.kernel == "attention.cpu" and not queued
    assert copied == [inputs[name].shape for name in copies.split()]


def test_a_program_copies_a_view_if_any_of_its_steps_needs_that(here, copied):
    attend = Step("attention", {name: Input(name) for name in "qkv"})
    program = here.program([attend, Step("add", {"a": attend, "b": Input("q")})])
    inputs = fused_heads(2, 5)
    expected = program({name: x.copy() for name, x in inputs.items()})["out"]
    assert_close(program(inputs)["out"], expected)
    assert copied == [inputs["q"].shape]


def test_out_may_lie_between_the_rows_of_a_view(here):
    memory = normal(4, 4, 2, 8)
    inputs = {"q": normal(1, 2, 4, 8), "k": memory[None, :, 0], "v": memory[None, :, 1]}
    expected = here.run("attention", inputs)["out"]
    here.run("attention", inputs, out=(out := memory[3].reshape(1, 2, 4, 8)))
    assert_close(out, expected)


def test_steps_keep_and_profile(here):
    x = normal(4, 6)
    first = Step("mul", {"a": x, "b": 3}, outputs=["out"])
    kept = Step("add", {"a": first, "b": x}, keep=True)
    last = Step("topk", {"x": kept}, k=2)
    result = here.run_steps([first, kept, last], profile=True)
    assert_close(result[first]["out"], 3 * x)
    assert_close(result[kept["out"]].numpy(), 4 * x)
    assert_same(result["indices"], np.argsort(-x)[:, :2])
    assert [launch.name for launch in result.launches] == ["topk.cpu"]
    large = normal(1 << 20)
    assert_same(here.run("copy", {"x": large}, profile=True)["out"], large)
    assert here.tensors() == [result[kept]["out"]]


def test_resident_tensors_change_in_place_and_go_when_dropped(here, ks):
    ours, theirs = kv_append_inputs(here), kv_append_inputs(ks)
    arrays = {name: value for name, value in ours.items() if "cache" not in name}
    for client, inputs in ((here, ours), (here, ours), (ks, theirs | arrays)):
        assert not client.run("kv_append", inputs)
    cache = ours["k_cache"]
    assert_same(cache.numpy(out=np.empty(cache.shape, cache.dtype)), theirs["k_cache"].numpy())
    assert cache._version == 2 and here.attach(cache.handle) is cache
    with pytest.raises(InvalidArgument, match="'k_cache' is changed in place, so it must be a res"):
        here.run("kv_append", ours | {"k_cache": cache.numpy()})
    with pytest.raises(InvalidArgument, match="another client"):
        here.run("kv_append", theirs)
    cache.release()
    with pytest.raises(NotFound):
        here.run("kv_append", ours)
    del ours, inputs, arrays
    gc.collect()
    assert here.info()["usage"]["resident_bytes"] == 0


def test_a_program_is_launched_looped_saved_and_opened(here, tmp_path, queued):
    weights = normal(1100, 1000)  # Too large to travel with the steps.
    h = Step("gemm", {"a": Input("x", "f32"), "b": weights}, trans_b=True, label="up")
    y = Step("mul", {"a": h, "b": here.put(np.float32(0.5))})
    program = here.program([h, y], outputs={"h": h, "y": y})
    queued.clear()
    x = normal(2, 1000)
    result = program(x=x)
    assert_close(result["y"], x @ weights.T / 2, 1e-3)
    assert result[h].kernel == "gemm.cpu" and result[h]["out"] is result["h"] and not queued
    assert list(program(x=x, outputs=["y"], keep=True)) == ["y"]
    for inputs, message in (({}, "'x' is missing"), ({"x": x, "z": x}, "no input 'z'")):
        with pytest.raises(InvalidArgument, match=message):
            program(inputs)
    program.save(tmp_path / "half")
    program.release()
    with pytest.raises(NotFound, match="released"):
        program(x=x)
    with kernelserve.connect("local", device="cpu", models=[tmp_path, VERSION_1]) as other:
        assert other.models() == ["half", "version1"]
        other.model("half").release()
        assert_same(other.model("half")(x=x)["y"], result["y"])


def test_a_batch_axis_is_checked_reported_and_opened(here, tmp_path):
    steps = [Step("add", {"a": Input("x"), "b": Input("bias", batched=False)})]
    here.program(steps, batch_axis=0).save(tmp_path / "biased")
    x, bias = normal(3, 8), normal(8)
    with kernelserve.connect("local", device="cpu", models=[tmp_path, VERSION_2]) as other:
        model = other.model("biased")
        assert (model.batch_axis, here.program(steps).batch_axis) == (0, None)
        for options in ({}, {"profile": True}):
            result = model(x=x, bias=bias, **options)
            assert_close(result["out"], x + bias)
            assert (result.timing.batch_calls, result.timing.batch_rows) == (1, 3)
        with ThreadPoolExecutor(4) as pool:  # Queued calls may merge.
            kept = pool.map(lambda i: model(x=x * i, bias=bias, keep=True)["out"], range(12))
            for i, each in enumerate(kept):
                assert_close(each.numpy(), x * i + bias)
        expected = json.loads(VERSION_2.with_suffix(".json").read_text())
        result = other.model("version2")(ids=np.int32(expected["ids"]), scale=1)
        assert_close(result["hidden"], np.array(expected["hidden"]), 1e-3)
    with pytest.raises(InvalidArgument, match="mixes the rows"):
        here.program([Step("mean", {"x": Input("x")})], batch_axis=0)


def test_a_loop_stops_fails_and_closes(here):
    count = Step("add", {"a": Input("n", "i64"), "b": 1})
    done = Step("less", {"a": 29, "b": count})
    row = Step("embedding", {"ids": count, "weight": normal(40, 1)})
    program = here.program([count, done, row], outputs={"next": count, "done": done, "row": row})
    options = {"n": 0, "rounds": 2**60, "carry": {"n": "next"}, "outputs": ["next"]}
    assert [int(r["next"]) for r in program.loop(stop="done", **options)] == list(range(1, 31))
    seen = []
    with pytest.raises(InvalidArgument, match="round 39"):
        seen.extend(result.kernel for result in program.loop(**options))
    assert seen == ["embedding.cpu"] * 39
    rounds = program.loop(**options)
    next(rounds)
    rounds.close()
    next(rounds := program.loop(**options))
    here.close()
    with pytest.raises(kernelserve.Cancelled, match="closed"):
        next(rounds)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.update(version=99), "format version 99"),
        (lambda d: d.update(batch_axis=0), "needs format version 2"),
        (lambda d: d.update(version=2, batch_axis=0, unbatched_inputs=["y"]), "no step uses it"),
        (lambda d: d["steps"][0].update(atrs={}), "the field 'atrs'"),
        (lambda d: d["outputs"][0].update(step=-1), "'step' is not a whole number from 0"),
        (lambda d: d["steps"][0].update(attrs={"z": 1}), "has no attribute 'z'"),
        (lambda d: next(iter(d["weights"].values())).update(crc32=1), "corrupt"),
        (lambda d: d.update(weights_file="../weights"), "same folder"),
        (lambda d: d.update(weights_file="gone"), "gone"),
    ],
)
def test_a_damaged_model_is_refused(tmp_path, change, message):
    shutil.copytree(VERSION_1, tmp_path / "model")
    document = json.loads((VERSION_1 / "program.json").read_text())
    change(document)
    (tmp_path / "model/program.json").write_text(json.dumps(document))
    with pytest.raises(InvalidArgument, match=f"the model 'model': '{tmp_path}/model/.*{message}"):
        kernelserve.connect("local", device="cpu", models=tmp_path)


def test_a_folder_without_a_model_gets_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="holds no model"):
        kernelserve.connect("local", device="cpu", models=tmp_path).close()


def test_a_decoder_generates_what_it_does_on_a_server(here, ks):
    ours, theirs = (
        Decoder(CONFIG, random_state(), client=client, batch=3, capacity=64, progress=False)
        for client in (here, ks)
    )
    for options in ({}, {"temperature": 1.5, "seed": 3}):
        expected = theirs.generate(PROMPTS, max_new_tokens=20, **options)
        assert ours.generate(PROMPTS, max_new_tokens=20, **options) == expected


def test_threads_share_a_client_and_each_gets_its_own_error(here):
    weight = normal(2000, 64)

    def work(index):
        ids = np.full(2000, index - 20)
        try:
            return here.run("embedding", {"ids": ids, "weight": weight})["out"][0]
        except InvalidArgument as error:
            return str(error)

    with ThreadPoolExecutor(4) as pool:
        for index, got in enumerate(pool.map(work, range(60))):
            assert str(index - 20) in got if index < 20 else (got == weight[index - 20]).all()


def test_closing_frees_the_engine_and_later_calls_say_so():
    with kernelserve.connect("local", device="cpu", timeout=5) as client:
        tensor, device = client.put([1.0], "f32"), weakref.ref(client._device_for([]))
        client.run("copy", {"x": tensor})
    for call in (tensor.numpy, partial(client.run, "copy", {"x": tensor}), client.info):
        with pytest.raises(kernelserve.Cancelled, match="closed"):
            call()
    del tensor, call
    gc.collect()
    assert device() is None
    with pytest.raises(TypeError, match="devcie"):
        kernelserve.connect("local", devcie="cpu")
    with pytest.raises(InvalidArgument, match="unknown device 'tpu'"):
        kernelserve.connect("local", device="tpu")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_connects_for_itself(here):
    program = here.program([Step("add", {"a": Input("x"), "b": here.put([1])})])
    if (child := os.fork()) == 0:
        try:
            own = kernelserve.connect("local", device="cpu")
            os._exit(int(own.put([6]).numpy()[0]) + here.closed)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7 and not here.closed
    assert_same(program(x=[2])["out"], np.array([3]))


def test_a_process_exits_while_a_daemon_thread_computes():
    script = """
import threading, numpy, kernelserve
ks = kernelserve.connect("local", device="cpu")
x, busy = numpy.ones(1 << 16, "f4"), threading.Event()
def work():
    while ks.run("exp", {"x": x}):
        busy.set()
threading.Thread(target=work, daemon=True).start()
print(busy.wait())
"""
    assert python("-c", script) == "True\n"


def test_asyncio():
    async def main():
        async with kernelserve.connect_async("local", device="cpu") as client:
            kept = (await client.run("add", {"a": await client.put([1]), "b": 2}, keep=True))["out"]
            await client.synchronize()
            return await kept.numpy()

    assert_same(asyncio.run(main()), np.array([3]))


@pytest.mark.parametrize(
    ("variables", "is_installed", "address"),
    [
        ({}, True, "local"),
        ({}, False, "127.0.0.1:50051"),
        ({"KERNELSERVE_SERVER": "elsewhere:1"}, True, "elsewhere:1"),
        ({"KERNELSERVE_SERVER": "local"}, True, "local"),
        ({"KERNELSERVE_TOKEN": "secret"}, True, "127.0.0.1:50051"),
    ],
)
def test_the_default_client_is_local_unless_a_server_is_meant(
    monkeypatch, variables, is_installed, address
):
    class Unconnected:
        def __init__(self, address):
            self.address = address

    for name in _default._SERVER_VARIABLES:
        monkeypatch.setenv(name, variables.get(name, ""))
    monkeypatch.setattr(_default, "_default", None)
    monkeypatch.setattr(_default, "_unclosed", {})
    monkeypatch.setattr(_default, "_ConnectedClient", Unconnected)
    monkeypatch.setattr(_default.extension, "is_installed", lambda: is_installed)
    assert kernelserve.default_client().address == address
    if address == "local":
        with kernelserve.default_client():
            assert_same(kernelserve.ops.mm(np.float32([[2]]), np.float32([[3]])), np.float32([[6]]))
    assert kernelserve.connect().address == variables.get("KERNELSERVE_SERVER", "127.0.0.1:50051")


def test_a_plug_in_loads_once_for_any_number_of_clients():
    # In a process of its own, since its operators stay in the registry.
    script = """
import sys, numpy, kernelserve
for _ in range(2):
    ks = kernelserve.connect("local", device="cpu", plugins=[sys.argv[1]])
    result = ks.run("pick", {"x": numpy.float32([5, 6, 7]), "index": numpy.int64([2, 0])})
print(result["out"], result.kernel.startswith("pick."))
"""
    plugin = PROGRAM.parents[1] / "lib/libprobe_plugin.so"
    assert python("-c", script, plugin) == "[7. 5.] True\n"
    with pytest.raises(InvalidArgument, match=r"plug-in 'missing\.so'"):
        kernelserve.connect("local", device="cpu", plugins="missing.so")
