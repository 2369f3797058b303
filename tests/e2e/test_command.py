"""The `kernelserve` command as its users type it, on the device in KERNELSERVE_TEST_DEVICE."""

import json
import subprocess
from pathlib import Path

import kernelserve
import ml_dtypes
import numpy as np
import pytest
from blocks import make_block
from kernelserve.checkpoints import trimul_weights
from safetensors.numpy import load_file, save_file
from support import PROGRAM, Server, assert_close, assert_same, command, normal, wait_until

X, WEIGHTS = normal(5, 5, 8), trimul_weights(make_block("boltz", h=8), direction="outgoing")


@pytest.fixture
def call(server, tmp_path, monkeypatch):
    """Takes a command line, and runs it in the test's folder."""
    monkeypatch.chdir(tmp_path)
    return lambda line: command(*line.split(), KERNELSERVE_SERVER=server.address)


@pytest.fixture
def ks(server):
    with kernelserve.Client(server.address) as client:
        yield client


def report(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_it_runs_gemm_from_npy_files(call, ks):
    np.save("a.npy", a := normal(5, 7))
    np.save("b.npy", b := normal(3, 7))
    done = call("run gemm a=a.npy --attr trans_b=true b=b.npy --out result.npz")
    assert f" on {ks.info()['device']['id']}" in done.stdout and "f32[5,3]" in done.stdout
    assert_close(np.load("result.npz")["out"], a @ b.T)


def test_it_runs_trimul_from_a_checkpoint(call, ks):
    state = {f"trunk.1.tri.{name}": weight.copy() for name, weight in WEIGHTS.items()}
    save_file(state | {"trunk.1.attention.norm.weight": normal(8)}, "model.safetensors")
    np.savez("batch.npz", x=X)
    line = "run trimul --inputs batch.npz --inputs model.safetensors --out y.safetensors"
    miss = call(line)
    assert miss.returncode == 2 and "'trunk.1.tri.norm.weight'" in miss.stderr
    assert "try the prefix 'trunk.1.tri'" in miss.stderr
    expected = ks.run("trimul", {"x": X, **WEIGHTS})
    assert report(call(f"{line} --prefix trunk.1.tri --json"))["kernel"] == expected.kernel
    assert_same(load_file("y.safetensors")["out"], expected["out"])


def test_it_casts_inputs_and_saves_extra_outputs(call, ks):
    x = normal(1, 9, 2, 64)
    np.savez("qkv.npz", q=x, k=x, v=x)
    flags = "--dtype bfloat16 --attr causal --extra-output lse --out o.npz --json"
    outputs = report(call(f"run attention --inputs qkv.npz {flags}"))["outputs"]
    assert outputs["out"]["dtype"] == "bf16"
    cast = dict.fromkeys("qkv", x.astype(ml_dtypes.bfloat16))
    for name, expected in ks.run("attention", cast, causal=True, outputs=["out", "lse"]).items():
        assert_same(np.load("o.npz")[name], expected.astype(np.float32))


def test_it_saves_what_an_operator_changes_in_place(call):
    token, cache = np.float32([[[9]]]), np.float32([1, 2]).reshape(1, 2, 1, 1)
    np.savez("in.npz", k=token, v=token, k_cache=cache, v_cache=cache)
    assert call("run kv_append --inputs in.npz slots=1 --out caches.npz").returncode == 0
    assert np.load("caches.npz")["k_cache"].ravel().tolist() == [1, 9]


def test_it_says_once_that_float64_is_narrowed(call):
    np.save("x.npy", np.zeros(2))
    done = call("run add a=x.npy b=x.npy")
    assert (done.returncode, done.stderr) == (0, "note: float64 inputs are computed as f32\n")


def test_it_explains_mistakes_and_keeps_the_old_output(call):
    np.save("good.npy", normal(4, 4))
    Path("cut.npy").write_bytes(Path("good.npy").read_bytes()[:150])
    Path("old.npy").write_text("precious")
    for line, cause in {
        "run gemm a=good.npy b=cut.npy --out old.npy": "cut.npy",
        "run gemm a=good.npy b=1,2 --out old.npy": "f32[2]",
        "run add a=1 b=1 --attr gain=2 --out old.npy": "'gain'",
        "run add a=1 b=1 --kernel magic": "'magic'",
        "run add a=1 b=f32[2]": "only `bench`",
        "run add a=1 b=1 --out absent/out.npy": "absent/out.npy",
        "run attention --extra-output lse --out old.npy": "holds one tensor",
        "run add a=1 b=good.npy:key": "has no name",
        "bench add a=1 b=1 --samples 0": "samples is 0",
        "run gemm --attr trans_b=true alpha=2": "put --attr before",
        "run gemn": "'gemn'",
        "ops gemn": "'gemn'",
        "status --nonsense": "--nonsense",
        "serve --host-bytes lots": "'lots' is not a size",
        "frobnicate": "frobnicate",
        "": "Subcommands",
    }.items():
        done = call(line)
        assert done.returncode == 2 and cause in done.stderr, line
    assert Path("old.npy").read_text() == "precious"
    for line in ("run gemn --json", "selftest --op gemn --json"):
        assert json.loads(call(line).stdout)["error"]["code"] == "INVALID_ARGUMENT"


def test_it_benchmarks(call):
    line = "bench grouped_gemm x=bf16[48,64] w=bf16[2,32,64]:uniform split_sizes=40,8 --samples 4"
    one = report(call(f"{line} --json"))
    assert one["kernel"].startswith("grouped_gemm.") and len(one["samples_us"]) == 4
    assert "TFLOP/s" in call(line).stdout


def test_it_describes_the_server_and_runs_the_selftest(call, ks):
    status, device = report(call("status --json")), ks.info()["device"]["id"]
    assert status["device"]["id"] == device
    assert call("--version").stdout == f"kernelserve {status['version']}\n"
    for line, text in {"status": "serving", "ops": "grouped_gemm", "ops gemm": "trans_b"}.items():
        assert text in call(line).stdout
    assert len(report(call("ops --json"))["ops"]) == len(ks.ops())
    cases = report(call(f"selftest --device {device} --op add --tier small --json"))["cases"]
    assert any(case["kernel"].startswith("add.") for case in cases)


@pytest.mark.parametrize("line", ["run add a=1 b=1", "bench add a=1 b=1", "ops", "status"])
def test_a_flag_wins_over_its_variable(server, line):
    bad = {f"KERNELSERVE_{name}": "?" for name in ("SERVER", "TIMEOUT", "HOST_BYTES")}
    done = command(*line.split(), "--server", server.address, "--timeout", "60", **bad)
    assert done.returncode == 0, done.stderr


def test_it_runs_on_preloaded_tensors(call, ks):
    np.savez("model.npz", **{f"tri.{name}": weight for name, weight in WEIGHTS.items()})
    np.save("x.npy", X)
    with Server(".", KERNELSERVE_PRELOAD="model.npz") as own:
        at = f"--server {own.address}"
        assert call(f"run trimul x=x.npy --inputs @tri --out y.npy {at}").stderr == ""
        assert_same(np.load("y.npy"), ks.run("trimul", {"x": X, **WEIGHTS})["out"])
        assert call(f"bench add a=@tri.norm.weight b=1 {at}").returncode == 0
        assert "'nothing' was not found" in call(f"run add a=@nothing b=1 {at}").stderr
        assert "named 'try.'" in call(f"run trimul x=x.npy --inputs @try {at}").stderr


@pytest.mark.usefixtures("call")
def test_it_does_not_serve_with_a_bad_preload(serve):
    save_file({"w": np.zeros(3 << 20, np.uint8)}, "good.safetensors")
    Path("cut.safetensors").write_bytes(Path("good.safetensors").read_bytes()[:999])
    np.save("plain.npy", X)
    np.savez("more.npz", more=np.zeros(3 << 20, np.uint8))
    for second, cause in {
        "good.safetensors": "is in both",
        "plain.npy": "no name",
        "cut.safetensors": "cut.safetensors",
        "absent.safetensors": "No such file",
        "more.npz": "cannot preload 'more'",
    }.items():
        server = serve("--device-bytes=4MiB", "--preload=good.safetensors", "--preload", second)
        assert server.wait() != 0 and cause in server.logged("failed")
        assert not server.ready_file.exists()


def test_a_killed_commands_upload_is_freed(tmp_path):
    # A gigabyte of holes takes no time to write, and long enough to upload.
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (1 << 28,))
    with (
        Server(tmp_path, KERNELSERVE_SESSION_IDLE_SECONDS="1") as own,
        kernelserve.Client(own.address, session="") as ks,
    ):
        line = [PROGRAM, "run", "add", "--server", own.address, "a=x.npy", "b=1"]
        with subprocess.Popen(line, cwd=tmp_path) as uploader:
            wait_until(lambda: ks.info()["usage"]["tensors"], uploader)
            uploader.kill()
        held = ("tensors", "device_bytes", "host_bytes")
        wait_until(lambda: not any(map(ks.info()["usage"].get, held)))
        assert ks.run("add", {"a": 1.0, "b": 2.0})["out"] == 3
