"""Unmodified tritonclient, perf_analyzer and KServe's SDK against a server process."""

import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from inferring import parameter
from safetensors.numpy import save_file
from support import PROGRAM, ROOT, Server, assert_close, assert_same, normal
from tritonclient.utils import InferenceServerException


def codes(*shape):
    return (np.arange(np.prod(shape)) % 97).astype(np.uint8).reshape(shape)


def scales(*shape):
    return np.full(shape, 125, np.uint8)


LAYERS = ["left_proj", "right_proj", "left_gate", "right_gate", "out_gate", "to_out"]
TRIMUL = {f"{layer}.weight": normal(8, 8) for layer in LAYERS}
TRIMUL |= {"norm.weight": normal(8), "to_out_norm.weight": normal(8)}
PRELOADED = {"head": normal(64, 32)} | {f"block.{name}": w for name, w in TRIMUL.items()}
SPLITS = np.array([1, 3])
CASES = {
    "add": ({"a": normal(2, 3, dtype=np.float16), "b": normal(3, dtype=np.float16)}, {}),
    "attention": (
        {name: normal(1, 5, 2, 16) for name in "qkv"} | {"mask": normal(5, 5) > -1},
        {"causal": True, "scale": 0.5},
    ),
    "copy": ({"x": codes(3, 5)}, {}),
    "dequantize_mxfp8": ({"x": codes(2, 32), "scale": scales(2, 1)}, {"out_dtype": "f32"}),
    "gemm": ({"a": normal(4, 8), "b": normal(3, 8)}, {"trans_b": True, "alpha": "0.25"}),
    "grouped_gemm": ({"x": normal(4, 8), "w": normal(2, 8, 8), "split_sizes": SPLITS}, {}),
    "grouped_gemm_mxfp8": (
        {"x": normal(4, 32), "w": codes(2, 8, 32), "w_scale": scales(2, 8, 1)}
        | {"split_sizes": SPLITS},
        {},
    ),
    "mm_mxfp8": ({"a": normal(4, 32), "b": codes(8, 32), "b_scale": scales(8, 1)}, {}),
    "moe": (
        {"x": normal(2, 8), "w_gate_up": normal(2, 16, 8), "w_down": normal(2, 8, 8)}
        | {"ids": np.array([[1], [0]], np.int32), "weights": normal(2, 1)},
        {},
    ),
    "quantize_mxfp8": ({"x": normal(3, 64)}, {"rounding": "ceil"}),
    "topk_softmax": ({"logits": normal(3, 8)}, {"k": 2}),
    "trimul": ({"x": normal(5, 5, 8), **TRIMUL}, {"direction": "incoming"}),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    save_file(PRELOADED, folder / "weights.safetensors")
    with Server(folder, "--preload", folder / "weights.safetensors", socket=True) as started:
        yield started


def run_natively(server, folder, op, arrays, attrs):
    np.savez(folder / "in.npz", **arrays)
    files = ["--inputs", folder / "in.npz", "--out", folder / "out.npz"]
    flags = [f"--attr={name}={value}" for name, value in attrs.items()]
    subprocess.run([PROGRAM, "run", op, "--server", server.address, *files, *flags], check=True)
    return dict(np.load(folder / "out.npz"))


@pytest.mark.parametrize("op", CASES)
def test_an_operator_answers_as_in_the_native_protocol(server, infer, tmp_path, op):
    result = infer(op, *CASES[op])
    assert parameter(result, "kernel").startswith(op + ".")
    expected = run_natively(server, tmp_path, op, *CASES[op])
    assert {output.name for output in result.get_response().outputs} == set(expected)
    for name, array in expected.items():
        assert_same(result.as_numpy(name), array)


def test_a_cache_is_kept_changed_in_place_and_released(infer):
    zeros = {"a": np.zeros((1, 4, 1, 8), np.float32), "b": np.zeros(1, np.float32)}
    k_cache, v_cache = (
        parameter(infer("add", zeros, {"keep.out": True}), "resident.out") for _ in range(2)
    )
    token = {"k": normal(1, 1, 8), "v": normal(1, 1, 8), "slots": np.array([2])}
    infer("kv_append", token, {"resident.k_cache": k_cache, "resident.v_cache": v_cache})
    last_use = ("add", {"b": zeros["b"]}, {"resident.a": v_cache, "release.a": True})
    expected = zeros["a"].copy()
    expected[0, 2] = token["v"][0]
    assert_same(infer(*last_use).as_numpy("out"), expected)
    with pytest.raises(InferenceServerException, match="it was released"):
        infer(*last_use)


def test_preloaded_tensors_are_used_by_name(infer):
    a = normal(3, 64)
    with pytest.raises(InferenceServerException, match="'haed' was not found"):
        infer("gemm", {"a": a}, {"resident.b": "haed"})
    for _ in range(2):
        result = infer("gemm", {"a": a}, {"resident.b": "head", "release.b": True})
        assert_close(result.as_numpy("out"), a @ PRELOADED["head"])
    x = {"x": normal(5, 5, 8)}
    by_prefix = infer("trimul", x, {"resident_prefix": "block"})
    assert_same(by_prefix.as_numpy("out"), infer("trimul", x | TRIMUL, {}).as_numpy("out"))


def test_large_bf16_tensors_travel_both_ways(infer):
    a = normal(5, 1 << 20, dtype=ml_dtypes.bfloat16)
    assert_same(infer("add", {"a": a, "b": a}, {}).as_numpy("out"), a + a)


def test_models_are_listed_and_described(client):
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("gemm")
    names = {model.name for model in client.get_model_repository_index().models}
    assert names >= {*CASES, "kv_append", "gemm_bf16"}
    assert names == {model.name for model in client.get_inference_statistics().model_stats}
    typed = client.get_model_metadata("grouped_gemm_f16")
    assert [port.datatype for port in typed.inputs] == ["FP16", "FP16", "INT32"]
    config = client.get_model_config("attention").config
    assert [port.name for port in config.input if not port.optional] == ["q", "k", "v"]
    typed = client.get_model_metadata("attention_bf16")
    assert [port.name for port in typed.inputs] == ["q", "k", "v"]
    assert [port.name for port in config.output] == ["out", "lse"]


def test_the_kserve_sdk_sends_numpy_arrays_and_lists(server):
    home = ROOT / ".venv/kserve"
    if not (home / "kserve").exists():
        assert "CI" not in os.environ
        pytest.skip("KServe's SDK is not installed; run scripts/setup.sh test")
    command = [sys.executable, ROOT / "tests/kserve/sdk_client.py", server.address]
    subprocess.run(command, env={**os.environ, "PYTHONPATH": str(home)}, check=True, timeout=120)


@pytest.mark.parametrize("mode", [[], ["--streaming"], ["--shared-memory", "system"]])
def test_perf_analyzer_measures_an_operator(perf_analyzer, mode):
    perf_analyzer("gemm_f16", "--shape", "a:16,32", "--shape", "b:32,8", *mode)
