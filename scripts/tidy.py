"""Runs clang-tidy on files, in batches that share the parsing of their headers.

    tidy.py JOBS 'ARGUMENT...' FILE...

The arguments are clang-tidy's: either `-p BUILD_FOLDER`, or `--` and the compiler's flags.
"""

import json
import re
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import unity
from cxx_source import reached, read

TIDY = ["clang-tidy-22", "--quiet", "--extra-arg=-fno-caret-diagnostics"]
# These include nearly all of the standard library themselves.
BRINGS_EVERYTHING = re.compile(r"^(grpcpp|google|gtest|gmock|nlohmann)/|\.pb\.h$")


@cache
def system_headers(path: Path) -> frozenset[str]:
    return frozenset(name for file in (path, *reached(path)) for name in read(file).system_headers)


def can_follow(earlier: Path, later: Path) -> bool:
    # Builds precompile the standard headers, so only this run finds that a file leaves one out.
    needs = system_headers(later)
    if not (system_headers(earlier) <= needs or any(map(BRINGS_EVERYTHING.search, needs))):
        return False
    # The checks for unused names look at the main file alone, which is the last of a batch.
    return not read(earlier).has_unused_import and unity.can_follow(earlier, later)


def group_by_flags(build: Path, paths: list[Path]) -> list[list[Path]]:
    entries = json.loads((build / "compile_commands.json").read_text())
    flags = {Path(entry["file"]): entry["command"].split(" -o ")[0] for entry in entries}
    groups = defaultdict(list)
    for path in paths:
        # For a file that the build leaves out, clang-tidy takes a neighbour's flags.
        groups[flags.get(path, path)].append(path)
    return list(groups.values())


def run_tidy(arguments: list[str], batch: list[Path]) -> subprocess.CompletedProcess[str]:
    with tempfile.NamedTemporaryFile("w", suffix=".h") as earlier:
        earlier.writelines(f'#include "{path}"  // NOLINT\n' for path in batch[:-1])
        earlier.flush()
        command = [*TIDY, f"--extra-arg=-include{earlier.name}", str(batch[-1]), *arguments]
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def check(arguments: list[str], batch: list[Path]) -> bool:
    result = run_tidy(arguments, batch)
    if result.returncode != 0 and len(batch) > 1:
        # Only what a file shows by itself counts.
        passed = [check(arguments, [path]) for path in batch]
        if all(passed):
            print(f"Only as a batch, and so ignored: {result.stdout.splitlines()[:1]}", flush=True)
        return all(passed)
    print(result.stdout, end="", flush=True)
    return result.returncode == 0


def main(jobs: int, how: str, paths: list[Path]) -> bool:
    paths.sort(key=lambda path: (len(system_headers(path)), path.name))
    arguments = shlex.split(how)
    groups = group_by_flags(Path(arguments[1]), paths) if arguments[0] == "-p" else [paths]
    batches = [batch for group in groups for batch in unity.make_batches(group, can_follow)]
    batches.sort(key=len, reverse=True)
    with ThreadPoolExecutor(jobs) as pool:
        passed = list(pool.map(partial(check, arguments), batches))
    return all(passed)


if __name__ == "__main__":
    sys.exit(not main(int(sys.argv[1]), sys.argv[2], [Path(p).resolve() for p in sys.argv[3:]]))
