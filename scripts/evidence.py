#!/usr/bin/env python3
"""Records which kernels have passed the selftest, or been timed, on which card and at which commit.

It reads logs of `kernelserve selftest -v`, bench/compare.py and bench/compare_cpu.py. They must
come from a build of the commit that is checked out. The hardware table is made from the record.
"""

import argparse
import csv
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
RECORD = ROOT / "docs" / "evidence.csv"
KERNEL = r"(\w+\.\w+)"


class Evidence(NamedTuple):
    arch: str
    kernel: str
    level: str  # "checked" or "measured".
    card: str
    commit: str


def read_log(text: str, commit: str) -> Iterator[Evidence]:
    heading = re.search(r"^(selftest|benchmark) on \S+ \((.+), (\w+)\)", text, re.MULTILINE)
    if heading is None:
        raise ValueError("it has no line that names the device")
    if re.search(r"^FAIL |\| WRONG ", text, re.MULTILINE):
        raise ValueError("it holds a failure")
    kind, card, arch = heading.groups()
    if kind == "selftest":
        if not re.search(r"^\d+ passed, 0 failed", text, re.MULTILINE):
            raise ValueError("the selftest did not run to its end")
        level, pattern = "checked", rf"^pass {KERNEL}"
    else:
        level, pattern = "measured", rf"^\| [^|]+ \| {KERNEL}\S* \| [0-9.]+ \|"
    for kernel in set(re.findall(pattern, text, re.MULTILINE)):
        yield Evidence(arch, kernel, level, card, commit)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="+", type=Path, metavar="LOG")
    describe = ["git", "rev-parse", "--short", "HEAD"]
    commit = subprocess.check_output(describe, cwd=ROOT, text=True).strip()
    with RECORD.open(newline="", encoding="utf-8") as file:
        rows = [Evidence(**row) for row in csv.DictReader(file)]
    for log in parser.parse_args().logs:
        try:
            rows += read_log(log.read_text(encoding="utf-8"), commit)
        except (OSError, ValueError) as error:
            sys.exit(f"nothing was recorded, because of {log}: {error}")
    newest = {row[:3]: row for row in rows}
    with RECORD.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(
            [Evidence._fields, *sorted(newest.values())]
        )


if __name__ == "__main__":
    main()
