"""`kernelserve bench`. Stated peaks make its verdicts independent of this machine's speed."""

import csv
import json
from xml.etree import ElementTree

import pytest
from serving import PROBE
from support import command

VECTORS = ["add", "a=f32[N]", "b=f32[N]"]
HIGH_PEAKS = ["--peak-tflops", "1000", "--peak-gbps", "100000"]


@pytest.fixture
def bench(worker, tmp_path):
    def run(*arguments):
        flags = ["--server", worker["listen"], "--samples", "2", "--warmups", "0"]
        return command("bench", *arguments, *flags, cwd=tmp_path)

    return run


def report(done, status=0):
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)


def svg_texts(path):
    return [text.text for text in ElementTree.parse(path).iterfind(".//{*}text")]


def test_a_sweep_covers_every_shape_and_configuration(bench, tmp_path):
    flags = ["--sweep", "N=100..500", "--kernel", "cpu,right", "--all-configs", *HIGH_PEAKS]
    done = bench(*VECTORS, *flags, "--json", "--csv", "out.csv", "--svg", "out.svg")
    results = report(done)["results"]
    sizes = ["100", "200", "400", "500"]
    variants = ["add.cpu", "add.right", "add.right:one", "add.right:two"]
    expected = [(size, variant) for size in sizes for variant in variants]
    assert [(one["point"]["N"], one["variant"]) for one in results] == expected
    assert [one["config"] for one in results[:4]] == ["", "one", "one", "two"]
    for one in results:
        assert (one["result"], one["bound"], one["below_floor"]) == ("ok", "memory", False)
        assert one["bytes"] == 12 * int(one["point"]["N"])
        assert one["roofline_share"] == pytest.approx(one["gbps"] / 100000)

    with open(tmp_path / "out.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [(row["N"], row["variant"]) for row in rows] == expected
    medians = [one["median_us"] for one in results]
    assert [float(row["median_us"]) for row in rows] == pytest.approx(medians)
    assert {*sizes, *variants, "N", "GB/s", "roofline"} <= set(svg_texts(tmp_path / "out.svg"))


def test_dtypes_and_attributes_sweep_too(bench):
    sweeps = ["--sweep", "T=f32,bf16", "--sweep", "B=true,false", "--attr", "trans_b=B"]
    done = bench("gemm", "a=T[512,512]", "b=T[512,512]", *sweeps, *HIGH_PEAKS, "--json")
    results = report(done)["results"]
    assert [one["point"] for one in results[1:3]] == [
        {"T": "f32", "B": "false"},
        {"T": "bf16", "B": "true"},
    ]
    assert results[0]["bytes"] == 2 * results[2]["bytes"]
    assert {(one["result"], one["bound"]) for one in results} == {("ok", "compute")}


def test_a_wrong_result_fails_the_run_and_is_marked(bench, tmp_path):
    flags = ["--sweep", "N=7", "--kernel", "right,wrong", "--no-roofline", "--svg", "out.svg"]
    right, wrong = report(bench(*VECTORS, *flags, "--json"), status=1)["results"]
    assert (right["result"], wrong["result"]) == ("ok", "wrong")
    assert "7 of 7 checked elements are bad" in wrong["message"]
    assert "wrong result" in svg_texts(tmp_path / "out.svg")
    unchecked = report(bench(*VECTORS, *flags, "--json", "--no-check"))["results"]
    assert {one["result"] for one in unchecked} == {"unchecked"}


def test_a_time_below_the_floor_is_flagged(bench):
    slow_memory = ["add", "a=f32[999]", "b=f32[999]", "--peak-tflops", "9", "--peak-gbps", "1e-9"]
    assert "BELOW THE PHYSICAL FLOOR" in bench(*slow_memory).stdout
    assert report(bench(*slow_memory, "--json"))["below_floor"]
    assert not report(bench(*slow_memory, "--json", "--warm-cache"))["below_floor"]


def test_the_roofline_is_measured(bench):
    one = report(bench("add", "a=f32[999]", "b=f32[999]", "--json"))
    peaks = one["peaks"]
    roof = max(one["bytes"] / peaks["gbps"] / 1e3, one["flops"] / peaks["f32_tflops"] / 1e6)
    assert one["roofline_share"] == pytest.approx(roof / one["median_us"])
    assert 0 < one["floor_us"] <= roof / 2 * 1.0001


def test_declines_and_errors_cost_only_their_own_rows(bench, tmp_path):
    flags = ["--sweep", "N=8,1,3,<&>", "--kernel", "right", "--no-roofline", "--csv", "out.csv"]
    done = bench("add", "a=f32[8]", "b=f32[N]", *flags, "--svg", "out.svg")
    assert done.returncode == 1 and "declined: " in done.stdout
    with open(tmp_path / "out.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["result"] for row in rows] == ["ok", "declined", "failed", "failed"]
    assert "[3]" in rows[2]["message"] and "'<&>'" in rows[3]["message"]
    assert "add.right (one) N=8" in svg_texts(tmp_path / "out.svg")


def test_no_cell_of_the_csv_is_a_formula(bench, tmp_path):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "-inf"]
    sweep = "S=" + ",".join(["-2", *formulas])
    flags = ["--sweep", sweep, "--no-roofline", "--no-check", "--csv", "out.csv"]
    bench("add", "a=f32[8]", "b=f32[1]:normal:S", *flags)
    with open(tmp_path / "out.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["S"] for row in rows] == ["-2", *("'" + text for text in formulas)]


def test_a_plugins_operator_is_checked_by_its_reference(bench):
    call = ["pick", "x=f32[9]", "index=8,0,3", "--no-roofline", "--json"]
    done = bench(*call)
    assert report(done)["result"] == "unchecked" and "--plugin" in done.stderr
    assert report(bench(*call, "--plugin", PROBE, "--extra-output", "taken"))["result"] == "ok"


def test_a_change_in_place_is_checked(bench):
    inputs = ["k=f32[2,1,4]", "v=f32[2,1,4]", "k_cache=f32[2,2,1,4]", "v_cache=f32[2,2,1,4]"]
    done = bench("kv_append", *inputs, "slots=3,0", "--no-roofline", "--json")
    assert report(done)["result"] == "ok"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--sweep", "M=4"], "no input or attribute uses M"),
        (["--sweep", "N"], "NAME=VALUES"),
        (["--sweep", "N=8..4"], "rising"),
        (["--sweep", "N=4", "--sweep", "N=5"], "twice"),
        (["--sweep", "N=" + ",".join(["1"] * 10_001)], "limit of 10000"),
        (["--sweep", "N=-4"], "-4"),
        (["--sweep", "N=4", "--kernel", "cpu,fast"], "no kernel 'fast'"),
        (["--sweep", "N=4", "--csv", "absent/out.csv"], "cannot write"),
        (["--sweep", "N=4", "--peak-gbps", "nan"], "--peak-gbps"),
    ],
)
def test_mistakes_are_explained(bench, flags, cause):
    done = bench(*VECTORS, *flags)
    assert done.returncode == 2 and cause in done.stderr


def test_inputs_that_cannot_fit_are_not_drawn(bench):
    done = bench(*VECTORS, "--sweep", "N=1000000000000")
    assert done.returncode == 1 and "the inputs take" in done.stderr
