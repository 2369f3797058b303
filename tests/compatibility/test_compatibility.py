"""Holds the public interface to its record. docs/compatibility.md has the rules."""

import sys
from pathlib import Path

import interface
import pytest
import record
from support import PROGRAM

RECORD = Path(__file__).with_name("interface.txt")
CHANGELOG = Path(__file__).parents[2] / "CHANGELOG.md"


@pytest.fixture(scope="module")
def current(tmp_path_factory):
    return interface.current(tmp_path_factory.mktemp("interface"))


def check_nothing_broke(path, current):
    if found := list(record.breaks(record.read(path), current)):
        pytest.fail("\n".join(["this would break existing programs:", *found]), pytrace=False)


def check_all_is_recorded(path, current):
    if new := record.lines(record.additions(record.read(path), current)):
        command = f"KERNELSERVE_PROGRAM={PROGRAM} {sys.executable} -m pytest {path.parent} --record"
        advice = f"if they are meant to stay for good, run: {command}"
        pytest.fail("\n".join(["the record lacks these:", *new, advice]), pytrace=False)


def test_everything_public_is_recorded(current, request):
    if request.config.getoption("--record"):
        record.extend(RECORD, current, CHANGELOG.read_text(encoding="utf-8"))
    check_all_is_recorded(RECORD, current)


def test_nothing_recorded_is_gone_or_changed(current):
    check_nothing_broke(RECORD, current)


@pytest.fixture
def tampered(tmp_path, current):
    """Makes a record of the present interface, in which one fact was another or was absent."""

    def make(subject, now, before):
        assert now in current[subject]
        facts = [before if fact == now else fact for fact in current[subject]]
        path = tmp_path / RECORD.name
        path.write_text("\n".join(record.lines(current | {subject: facts})))
        return path

    return make


@pytest.mark.parametrize(
    ("subject", "now", "before"),
    [
        ("rpc kernelserve.v1.KernelServe.Run", "RunRequest->RunResponse", "Step->RunResponse"),
        ("message kernelserve.v1.Step", "op=1:string", "op=9:string"),
        ("enum kernelserve.v1.Priority", "PRIORITY_LOW=1", "PRIORITY_LOW=2"),
        ("op gemm", "alpha=1.0", "alpha=2.0"),
        ("op gemm", "b!", "b=None"),
        ("op gemm", "b!", ""),
        ("op gemm input a", "f32", "i32"),
        ("command serve --insecure", "switch", "value"),
        ("metric kernelserve_requests_total", "status", "code"),
        ("metric kernelserve_gpu_power_watts", "type=gauge", "type=counter"),
        ("python kernelserve.torch.linear", "1:weight", "2:weight"),
        ("plugin KsTensor.rank", "offset=20", "offset=24"),
        ("plugin KS_MAX_RANK", "value=8", "value=6"),
    ],
)
def test_a_break_is_named_and_cannot_be_recorded(tampered, current, subject, now, before):
    path = tampered(subject, now, before)
    text = path.read_text()
    with pytest.raises(pytest.fail.Exception, match=f"{subject}: {before or now} is"):
        check_nothing_broke(path, current)
    with pytest.raises(ValueError, match=subject):
        record.extend(path, current)
    assert path.read_text() == text


def test_only_the_newest_release_can_explain_a_break(tampered, current):
    path = tampered("op gemm", "alpha=1.0", "alpha=2.0")
    release = "\n## {}\nPass `alpha=2`. <!-- breaks: op {} -->\n".format
    with pytest.raises(ValueError, match="op gemm"):
        record.extend(path, current, release("0.3", "add") + release("0.2", "gemm"))
    record.extend(path, current, release("0.3", "gemm"))
    check_nothing_broke(path, current)


def test_a_removal_is_named():
    assert list(record.breaks({"op old": []}, {})) == ["op old: is gone"]


@pytest.mark.parametrize("before", ["", "c!"])
def test_an_addition_is_no_break_but_must_be_recorded(tampered, current, before):
    path = tampered("op gemm", "c=None", before)
    check_nothing_broke(path, current)
    with pytest.raises(pytest.fail.Exception, match=r"op gemm: c=None\n.* --record"):
        check_all_is_recorded(path, current)
    old = record.read(path)
    record.extend(path, current)
    check_all_is_recorded(path, current)
    assert not record.additions(record.read(path), old)


@pytest.mark.parametrize(
    ("later", "is_break"),
    [
        (lambda a, /, b, c=1, e=0, *, d=2, f=0: None, False),
        (lambda a, b=0, c=1, d=2: None, False),
        (lambda a, /, b, c=1, *, d=2, e: None, True),
        (lambda a, /, b, e=0, c=1, *, d=2: None, True),
        (lambda b, /, a, c=1, *, d=2: None, True),
        (lambda a, b, /, c=1, *, d=2: None, True),
        (lambda a, /, b, *, c=1, d=2: None, True),
        (lambda a, /, b, c, *, d=2: None, True),
        (lambda a, /, b, c=1, *, d=3: None, True),
        (lambda a, /, b, c=1: None, True),
    ],
)
def test_which_changes_break_a_signature(later, is_break):
    recorded = {"f": interface.parameters(lambda a, /, b, c=1, *, d=2: None)}
    assert any(record.breaks(recorded, {"f": interface.parameters(later)})) == is_break


def test_a_plugin_struct_may_grow_only_at_its_end(tmp_path):
    def layout(old, new):
        header = tmp_path / "plugin.h"
        header.write_text(interface.PLUGIN_HEADER.read_text().replace(old, new))
        return record.gather(interface.plugin(tmp_path, header))

    recorded = layout("", "")
    assert not any(record.breaks(recorded, layout("} KsCost;", "double more; } KsCost;")))
    moved = record.breaks(recorded, layout("double flops;", "double more; double flops;"))
    assert "plugin KsCost.flops: offset=8 is gone or changed" in moved
