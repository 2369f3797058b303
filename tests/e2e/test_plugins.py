"""Plug-ins in the server and in the selftest. tests/install builds the worked example."""

import json

import kernelserve
import numpy as np
import pytest
from serving import LIBRARIES, PROBE
from support import command, fetch

X = np.float32([10, 20, 30])


@pytest.fixture
def ks(worker):
    with kernelserve.connect(worker["listen"], timeout=60) as client:
        yield client


def selftest(*flags, **variables):
    done = command("selftest", "--device", "cpu", "--plugin", PROBE, "--json", *flags, **variables)
    return done.returncode, json.loads(done.stdout)


def test_a_new_operator_is_listed_runs_and_is_counted(ks, worker):
    schema = ks.ops()["pick"]
    assert [item["is_optional"] for item in schema["inputs"]] == [False, False, True]
    assert schema["attrs"][0]["choices"] == ["plus", "minus"]
    inputs = {"x": X, "index": np.int64([2, 0])}
    assert ks.run("pick", inputs)["out"].tolist() == [30, 10]
    result = ks.run("pick", inputs | {"scale": np.float32([2])}, sign="minus")
    assert (result.kernel, result["out"].tolist()) == ("pick.cpu", [-60, -20])
    metrics = fetch(worker["metrics"], "/metrics")[1]
    assert 'op="pick"' in metrics and 'kernel="pick.cpu"' in metrics


def test_its_errors_reach_the_caller(ks):
    with pytest.raises(kernelserve.InvalidArgument, match=r"pick: index\[1\] is 3"):
        ks.run("pick", {"x": X, "index": np.int64([2, 3])})
    with pytest.raises(kernelserve.InvalidArgument, match="plus"):
        ks.run("pick", {"x": X, "index": np.int64([0])}, sign="times")
    with pytest.raises(kernelserve.Error, match="the rank 9"):
        ks.run("pick", {"x": X, "index": np.int64([0])}, rank=9)


def test_a_kernel_for_an_existing_operator_wins_or_declines(ks):
    result = ks.run("add", {"a": X, "b": X})
    assert (result.kernel, result["out"].tolist()) == ("add.right", [20, 40, 60])
    assert ks.run("add", {"a": X, "b": X[:1]}).kernel == "add.cpu"
    with pytest.raises(kernelserve.InvalidArgument, match="it needs f32 of one shape"):
        ks.run("add", {"a": X, "b": X[:1]}, kernel="right")


def test_the_selftest_runs_its_cases_and_finds_its_wrong_kernel():
    status, report = selftest("--op", "pick")
    assert (status, report["passed"]) == (0, 2)
    status, report = selftest("--case", "from_the_plugin", "--kernel", "right:two,add.wrong")
    results = {case["kernel"]: case["result"] for case in report["cases"]}
    assert (status, results) == (1, {"add.right:two": "passed", "add.wrong": "failed"})


def test_fields_that_an_older_header_lacked_count_as_zero():
    _, report = selftest("--op", "pick", PROBE_FLAW="older")
    assert "no case matches" in report["error"]["message"]
    assert "pick.cpu" in report["error"]["message"]


FLAWS = {
    "version": "built for version 2 of the plug-in interface, and this kernelserve has version 1",
    "newer": "KsOp number 0 sets a field that this kernelserve is too old to know",
    "size": "KsKernel number 1 has a struct_size of 0",
    "null": "a list of KsKernel is null",
    "taken_op": "operator 'gemm' is already registered",
    "taken_kernel": "kernel 'add.cpu' is already registered",
    "name": "an operator is named",
    "twice": "'x' is used twice",
    "dtypes": "KS_DTYPE_BIT",
    "default": "'many'",
    "infer": "no `infer`",
    "unknown_op": "unknown operator 'ad'",
    "compute": "needs `compute`",
}


@pytest.mark.parametrize("flaw", FLAWS)
def test_a_flawed_plugin_is_refused(serve, flaw):
    server = serve("--plugin", PROBE, PROBE_FLAW=flaw)
    assert server.wait() == 2
    assert FLAWS[flaw] in server.logged("failed") and PROBE.name in server.logged("failed")


@pytest.mark.parametrize(
    ("flaw", "cause"),
    [("reference", "no operator 'pick' has a reference"), ("case", "'x=f32[7;2]' is not an input")],
)
def test_the_selftest_refuses_flawed_cases(flaw, cause):
    _, report = selftest(PROBE_FLAW=flaw)
    assert cause in report["error"]["message"] and PROBE.name in report["error"]["message"]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (["absent.so"], "No such file"),
        ([__file__], "ELF"),
        ([LIBRARIES / "libkernelserve_types.so"], "does not define KernelservePlugin"),
        ([PROBE, PROBE], "'pick' is already registered"),
    ],
)
def test_a_file_that_is_no_new_plugin_is_refused(serve, files, cause):
    server = serve(*[word for file in files for word in ("--plugin", file)])
    assert server.wait() == 2
    assert cause in server.logged("failed")
