"""`kernelserve run`, `preloaded` and `serve --preload`, on numbers and files as users have them."""

import json
import signal
import subprocess

import numpy as np
import pytest
from support import PROGRAM, command, environment, wait_until

INDEX = "model.safetensors.index.json"


def run(worker, folder, *arguments):
    kernel = ["--kernel", "cpu"] if arguments[0] == "run" else []
    return command(*arguments, *kernel, cwd=folder, KERNELSERVE_SERVER=worker["listen"])


def first_values(done):
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["kernel"] == report["op"] + ".cpu"
    return report["outputs"]["out"]["first_values"]


def save_shard(path, **tensors):
    """Each tensor is a list of floats, or a dtype's name with its two bytes."""
    header, data = {}, b""
    for name, value in tensors.items():
        dtype = value if isinstance(value, str) else "F32"
        content = np.float32(value).tobytes() if dtype == "F32" else b"\0\0"
        span = [len(data), len(data) + len(content)]
        header[name] = {"dtype": dtype, "shape": [2], "data_offsets": span}
        data += content
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    save_shard(folder / "one.safetensors", a=[1, 2])
    save_shard(folder / "two.safetensors", b=[10, 20], odd="F8_E5M2")
    shards = {"a": "one.safetensors", "b": "two.safetensors", "odd": "two.safetensors"}
    (folder / INDEX).write_text(json.dumps({"weight_map": shards}))
    return folder


def test_a_number_is_never_a_file(worker, tmp_path):
    (tmp_path / "10").mkdir()
    with open(tmp_path / "1,2", "wb") as file:
        np.save(file, np.float32([5, 6]))
    assert first_values(run(worker, tmp_path, "run", "add", "a=1,2", "b=10", "--json")) == [11, 12]
    assert first_values(run(worker, tmp_path, "run", "add", "a=./1,2", "b=+1", "--json")) == [6, 7]


def test_a_number_takes_the_dtype_of_the_tensor_beside_it(worker, tmp_path):
    np.save(tmp_path / "half.npy", np.float16([1, 2]))
    done = run(worker, tmp_path, "run", "mul", "a=half.npy", "b=3", "--json")
    assert first_values(done) == [3, 6]
    assert "range of f16" in run(worker, tmp_path, "run", "mul", "a=1e9", "b=half.npy").stderr
    np.save(tmp_path / "whole.npy", np.int32([2**30, 1]))
    done = run(worker, tmp_path, "run", "add", "a=whole.npy", "b=1", "--json")
    assert first_values(done) == [2**30 + 1, 2]
    assert "input 'b'" in run(worker, tmp_path, "run", "add", "a=whole.npy", "b=0.5").stderr
    assert "f32[3]" in run(worker, tmp_path, "run", "add", "a=1,2,3", "b=10").stdout


@pytest.mark.parametrize(
    "values",
    [np.int64([1234567, 2**53 + 1, -(2**63)]), np.int32([2**31 - 1]), np.float32([1234567])],
)
def test_values_are_printed_exactly(worker, tmp_path, values):
    np.save(tmp_path / "x.npy", values)
    assert (
        first_values(run(worker, tmp_path, "run", "copy", "x=x.npy", "--json")) == values.tolist()
    )
    text = " ".join(str(int(value)) for value in values)
    assert f"] {text}\n" in run(worker, tmp_path, "run", "copy", "x=x.npy").stdout


@pytest.mark.parametrize(("name", "start"), [("O.NPY", b"\x93NUMPY"), ("O.Npz", b"PK")])
def test_an_extension_may_have_capitals(worker, tmp_path, name, start):
    assert run(worker, tmp_path, "run", "add", "a=1", "b=2", "--out", name).returncode == 0
    assert (tmp_path / name).read_bytes().startswith(start)


def test_inputs_come_from_a_folder_or_an_index(worker, model):
    def add(path):
        return run(worker, model.parent, "run", "add", "--inputs", path, "--json")

    save_shard(model / "consolidated.safetensors", a=[0, 0])
    for path in ("model", "model/", f"model/{INDEX}"):
        assert first_values(add(path)) == [11, 22]
    assert "F8_E5M2" in run(worker, model, "run", "copy", "x=.:odd").stderr

    (model / "one.safetensors").rename(model / "moved.safetensors")
    assert "one.safetensors': No such file" in add("model").stderr
    (model / INDEX).write_text("{}")
    assert "weight_map" in add("model").stderr
    (model / INDEX).unlink()
    assert "in another of its files" in add("model").stderr
    (model / "consolidated.safetensors").unlink()
    assert first_values(add("model")) == [11, 22]
    assert "no .safetensors file" in add(".").stderr


def test_two_models_are_preloaded_under_prefixes_and_listed(serve, model, tmp_path):
    other = tmp_path / "epoch=3.npz"
    np.savez_compressed(other, a=np.float32([3, 4]), b=np.float32(1), z=np.complex64([1]))
    flags = [f"big={model}", f"small/={other}", str(other)]
    worker = serve(*(word for flag in flags for word in ("--preload", flag))).worker()

    def add(*inputs):
        return run(worker, tmp_path, "run", "add", *inputs, "--json")

    assert first_values(add("--inputs", "@big")) == [11, 22]
    assert first_values(add("a=@big.a", "--inputs", "@small/")) == [2, 3]
    for name, dtype in [("big.odd", "F8_E5M2"), ("z", "<c8")]:
        assert dtype in add(f"a=@{name}", "b=1").stderr

    listed = json.loads(run(worker, tmp_path, "preloaded", "--json").stdout)["tensors"]
    assert [one["name"] for one in listed] == ["a", "b", "big.a", "big.b", "small/a", "small/b"]
    assert listed[0] == {"name": "a", "dtype": "f32", "shape": [2]}
    lines = run(worker, tmp_path, "preloaded", "big.").stdout.splitlines()[1:]
    assert [line.split()[:2] for line in lines] == [["big.a", "f32[2]"], ["big.b", "f32[2]"]]


@pytest.mark.parametrize("name", ["out.npy", "out.npz"])
def test_an_interrupt_leaves_no_temporary_file(worker, tmp_path, name):
    def is_writing():
        try:
            return any(path.stat().st_size > 0 for path in tmp_path.iterdir())
        except FileNotFoundError:
            return False

    ones = "[" + ",".join(["1"] * (1 << 12)) + "]"
    np.save(column := tmp_path.parent / f"column-{name}.npy", np.ones((1 << 12, 1), "f4"))
    process = subprocess.Popen(
        [PROGRAM, "run", "add", f"a={column}", f"b={ones}", "--out", tmp_path / name],
        env=environment(KERNELSERVE_SERVER=worker["listen"]),
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_until(is_writing)
    process.send_signal(signal.SIGINT)
    assert process.wait() in (0, -signal.SIGINT)
    assert [path.name for path in tmp_path.iterdir()] in ([], [name])
