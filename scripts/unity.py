"""Puts source files into batches that compile as one, so that their headers are parsed once.

    unity.py FOLDER SOURCE...

writes a file into FOLDER for each batch, and prints what to compile as a CMake list.

A file joins a batch only if the files before it bring no name into scope that it mentions. So
names in unnamed namespaces need not be unique, and a missing #include of ours is still an error.
"""

import os
import re
import sys
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from cxx_source import ROOT, Name, reached, read

# Larger batches save little more, and leave cores idle at the end of a build.
MAX_FILES = 12
MAX_BYTES = 70_000


@cache
def _from_headers(path: Path) -> frozenset[Name]:
    return frozenset(name for header in reached(path) for name in read(header).declared)


def can_follow(earlier: Path, later: Path) -> bool:
    first, second = read(earlier), read(later)
    differs = {name for name, _ in second.imported.items() - first.imported.items()}
    own = _from_headers(later) | (second.declared - second.private - differs)
    brought = first.private | ((first.declared | _from_headers(earlier)) - own)
    for namespace, name in brought:
        if name in second.mentioned and (
            any(scope[: len(namespace)] == namespace for scope in second.namespaces)
            or namespace[-1] + "::" in second.mentioned
        ):
            return False
    return not first.has_using_directive


def make_batches(
    paths: Iterable[Path], allowed: Callable[[Path, Path], bool] = can_follow
) -> list[list[Path]]:
    """Keeps the order of `paths` within each batch."""
    batches: list[list[Path]] = []
    for path in paths:
        for batch in batches:
            size = sum(member.stat().st_size for member in (*batch, path))
            fits = len(batch) < MAX_FILES and size <= MAX_BYTES
            if fits and all(allowed(member, path) for member in batch):
                batch.append(path)
                break
        else:
            batches.append([path])
    return batches


def _unwrap(path: Path) -> Path:
    """The source itself, for a file that only includes it so as to give it another language."""
    wrapper = re.fullmatch(r'#include "(.*)"\s*', path.read_text())
    return ROOT / wrapper[1] if wrapper else path


def main(folder: Path, paths: list[Path]) -> None:
    suffix = paths[0].suffix
    folder.mkdir(parents=True, exist_ok=True)
    results = []
    # Files of one name, such as each operator's cases.cc, instantiate the same templates.
    for batch in make_batches(sorted(map(_unwrap, paths), key=lambda path: (path.name, path))):
        result = folder / f"{os.path.relpath(batch[0], ROOT).replace('/', '-')}{suffix}"
        text = "".join(f'#include "{os.path.relpath(path, folder)}"\n' for path in batch)
        if not result.exists() or result.read_text() != text:
            result.write_text(text)
        results.append(result)
    print(*results, sep=";", end="")


if __name__ == "__main__":
    main(Path(sys.argv[1]), [Path(path).resolve() for path in sys.argv[2:]])
