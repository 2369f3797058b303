"""Calls of one model from our clients and from tritonclient, which the server runs as one."""

from concurrent.futures import ThreadPoolExecutor

import kernelserve
import numpy as np
import pytest
import tritonclient.grpc as triton
from inferring import tensors
from kernelserve import Input, Step
from support import Server, assert_close, normal, wait_until
from tritonclient.utils import InferenceServerException

EXPERTS, HIDDEN, INNER = 4, 64, 32
GATE_UP, DOWN = normal(EXPERTS, 2 * INNER, HIDDEN) / 8, normal(EXPERTS, HIDDEN, INNER) / 8


@pytest.fixture(scope="module")
def server(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "experts"
    inputs = {name: Input(name) for name in ("x", "ids", "weights")}
    with kernelserve.connect(server.address) as ks:
        layer = Step("moe", inputs | {"w_gate_up": GATE_UP, "w_down": DOWN})
        ks.program([layer, Step("add", {"a": layer, "b": inputs["x"]})], batch_axis=0).save(folder)
    with Server(tmp_path_factory.getbasetemp(), "--models", folder) as started:
        yield started


def tokens(count):
    ids = np.arange(count, 3 * count, dtype=np.int32).reshape(count, 2) % EXPERTS
    return {"x": normal(count, HIDDEN), "ids": ids, "weights": normal(count, 2)}


def expected(x, ids, weights):
    gate, up = np.split(np.einsum("tkih,th->tki", GATE_UP[ids], x.astype(np.float64)), 2, -1)
    return x + np.einsum("tk,tkhi,tki->th", weights, DOWN[ids], gate / (1 + np.exp(-gate)) * up)


@pytest.fixture
def together(server):
    """Makes the calls at once, each from a client of its own, every other one tritonclient.

    Gives each call's output and the calls in its batch, or its error.
    """
    ours = [kernelserve.connect(server.address) for _ in range(4)]
    models = [each.model("experts") for each in ours]
    theirs = [triton.InferenceServerClient(server.address) for _ in range(4)]

    def call(index, inputs):
        try:
            if index % 2 == 0:
                result = models[index // 2](inputs)
                return result["out"], result.timing.batch_calls
            result = theirs[index // 2].infer("experts", tensors(inputs))
            calls = result.get_response().parameters["batch_calls"].int64_param
            return result.as_numpy("out"), calls
        except (kernelserve.InvalidArgument, InferenceServerException) as error:
            return error, 0

    with ThreadPoolExecutor(8) as threads:
        yield lambda calls: list(threads.map(call, range(8), calls))
    for each in ours + theirs:
        each.close()


def test_calls_of_both_protocols_merge_and_a_nan_stays_with_its_caller(server, client, together):
    calls = [tokens(count) for count in (301, 1, 2, 3, 4, 5, 6, 7)]
    calls[3]["x"][:] = np.nan
    wanted = [expected(**inputs) for inputs in calls]

    def five_merge():
        """No more than four of them are of one protocol."""
        outputs, sizes = zip(*together(calls), strict=True)
        assert np.isnan(outputs[3]).all()
        for index in {*range(8)} - {3}:
            assert_close(outputs[index], wanted[index], 1e-3)
        return sizes[3] >= 5

    wait_until(five_merge)
    metrics = server.metrics()
    assert metrics["batch_rows_sum"] > metrics["batch_calls_sum"] > metrics["batch_calls_count"]
    assert metrics["batch_failures_total"] == 0
    (statistics,) = client.get_inference_statistics("experts").model_stats
    assert 0 < statistics.execution_count < statistics.inference_count


def test_a_bad_id_fails_only_its_caller_and_is_named_by_that_callers_row(server, together):
    calls = [tokens(count) for count in (301, 1, 2, 3, 4, 5, 6, 7)]
    wanted = [expected(**inputs) for inputs in calls]
    calls[4]["ids"][2, 1] = calls[5]["ids"][2, 1] = EXPERTS

    def a_batch_fails():
        for index, (output, _) in enumerate(together(calls)):
            if index in (4, 5):
                assert "step 0: moe: input 'ids' holds 4 at [2,1]" in str(output)
            else:
                assert_close(output, wanted[index], 1e-3)
        return server.metrics()["batch_failures_total"] > 0

    wait_until(a_batch_fails)
