"""Unmodified tritonclient and perf_analyzer against a server's model folders."""

import kernelserve
import numpy as np
import pytest
import tritonclient.grpc as triton
from inferring import parameter, tensors
from kernelserve import Input, Step
from support import Server, assert_close, assert_same, normal
from tritonclient.utils import InferenceServerException

X, HEAD = normal(3, 8, dtype=np.float16), normal(8, 5, dtype=np.float16)


@pytest.fixture(scope="module")
def server(server, tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    with kernelserve.connect(server.address) as ks:
        for name, x in {"declared": Input("x", "f16", [-1, 8]), "gemm": Input("x")}.items():
            logits = Step("gemm", {"a": x, "b": HEAD})
            best = Step("argmax", {"x": logits})
            ks.program([logits, best], outputs={"logits": logits, "best": best}).save(root / name)
        token, k, v = Input("token"), Input("k"), Input("v")
        step = Step("kv_append", {"k": token, "v": token, "k_cache": k, "v_cache": v, "slots": [1]})
        ks.program([step, Step("copy", {"x": k})]).save(root / "cache")
    with Server(tmp_path_factory.getbasetemp(), "--models", root, socket=True) as started:
        yield started


@pytest.mark.parametrize("model", ["declared", "gemm"])
def test_a_model_answers_by_its_name(infer, model):
    result = infer(model, {"x": X}, {})
    assert result.get_response().model_name == model
    assert_close(result.as_numpy("logits"), X.astype(np.float64) @ HEAD, 1e-2)
    assert_same(result.as_numpy("best"), result.as_numpy("logits").argmax(-1))


@pytest.mark.parametrize(
    ("model", "arrays", "parameters", "cause"),
    [
        ("declared", {"y": X}, {}, "no such input; the inputs are: x"),
        ("declared", {"x": X.T.copy()}, {}, "step 0.*gemm"),
        ("declared", {"x": X}, {"alpha": 2}, "'alpha': a stored model has no attributes"),
        ("declared", {"x": X}, {"kernel": "cpu"}, "no kernel to choose"),
        ("declraed", {"x": X}, {}, "the stored models are: 'cache', 'declared', 'gemm'"),
    ],
)
def test_a_bad_request_is_told_its_cause(infer, model, arrays, parameters, cause):
    with pytest.raises(InferenceServerException, match=cause):
        infer(model, arrays, parameters)


def test_only_the_requested_outputs_come_back(client):
    wanted = [triton.InferRequestedOutput("best")]
    result = client.infer("declared", tensors({"x": X}), outputs=wanted)
    assert [output.name for output in result.get_response().outputs] == ["best"]


def test_a_caller_binds_its_own_cache(infer):
    cache, token = np.zeros((1, 2, 1, 4), np.float32), normal(1, 1, 4)
    kept = {
        f"resident.{name}": parameter(
            infer("copy", {"x": cache}, {"keep.out": True}), "resident.out"
        )
        for name in "kv"
    }
    cache[0, 1] = token[0]
    assert_same(infer("cache", {"token": token}, kept).as_numpy("out"), cache)


def test_models_are_listed_and_described(client):
    def ports(name):
        metadata = client.get_model_metadata(name)
        return [(p.name, p.datatype, list(p.shape)) for p in (*metadata.inputs, *metadata.outputs)]

    index = [(model.name, model.state) for model in client.get_model_repository_index().models]
    assert index[:3] == [("cache", "READY"), ("declared", "READY"), ("gemm", "READY")]
    assert len(index) == len(set(index)) and client.is_model_ready("declared", "1")
    x, logits = ("x", "FP16", [-1, 8]), ("logits", "FP16", [-1, 5])
    assert ports("declared") == [x, logits, ("best", "INT64", [-1])]
    assert ports("gemm")[0] == ("x", "FP16", [-1])
    assert list(client.get_model_config("declared").config.input[0].dims) == [-1, 8]
    inputs = client.get_model_config("cache").config.input
    assert {port.name for port in inputs if port.optional} == {"k", "v"}


@pytest.mark.parametrize(
    ("model", "mode"), [("gemm", []), ("declared", ["--shared-memory", "system"])]
)
def test_perf_analyzer_measures_a_model(perf_analyzer, model, mode):
    perf_analyzer(model, "--shape", "x:4,8", *mode)
