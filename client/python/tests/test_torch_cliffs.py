"""That bench/cliffs.py works. Nothing here judges a time."""

import re
import runpy

import pytest

from support import PROGRAM, ROOT, needs, python

needs("torch")

BENCH = ROOT / "bench"
MISHAPS = """
import math, os, time
from isolation import isolated
jobs = [lambda: 1 / 0, lambda: os._exit(3), lambda: "on"]
print(*isolated(jobs, 60, math.inf), *isolated([lambda: time.sleep(99)], 0.1, math.inf), sep="\\n")
print(list(isolated([lambda: time.sleep(99)], 60, time.monotonic() + 0.1)))
"""


def test_every_operator_and_interface_agrees_with_pytorch(extension, monkeypatch):
    for library in ("OMP_NUM", "OPENBLAS_NUM", "KERNELSERVE_CPU"):  # Idle threads would spin.
        monkeypatch.setenv(f"{library}_THREADS", "1")
    sizes = ["--size=10", "--problems=90", "--samples=1", "--worst=999"]
    printed = python(BENCH / "cliffs.py", "--device=cpu", f"--program={PROGRAM}", *sizes)
    assert "Operators that it cannot draw: none" in printed
    assert "90 timed, 0 failed, 0 not reached" in printed
    assert "C++, TLS, 2 KiB" in printed and "| trimul.cpu |" in printed
    worst = printed.partition("Operators, the worst first")[2]
    ratios = [float(ratio) for ratio in re.findall(r"^\| (\d\S*) ", worst, re.MULTILINE)]
    assert len(ratios) == 90 and ratios == sorted(ratios)


def test_a_failure_costs_one_job(monkeypatch):
    monkeypatch.syspath_prepend(BENCH)
    assert python("-c", MISHAPS).splitlines() == [
        "ZeroDivisionError: division by zero",
        "its process ended with status 3",
        "on",
        "it took more than 0.1 s",
        "[]",
    ]


def test_hopper_plans_need_no_gpu(monkeypatch, capsys):
    if not (PROGRAM.parents[1] / "lib/libkernelserve_cuda.so").exists():
        pytest.skip("built without CUDA")
    monkeypatch.syspath_prepend(BENCH)
    monkeypatch.setattr("sys.argv", ["", "--hopper-plans", f"--program={PROGRAM}"])
    assert runpy.run_path(BENCH / "cliffs.py")["main"]() == 0
    printed = capsys.readouterr().out
    assert "| kda.portable | kda.sm80: it needs" in printed and "FAILED" not in printed
