"""Holds includes to the direction that the table in docs/architecture.md gives."""

import os
import re
import shutil
import subprocess
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SUFFIXES = {".c", ".cc", ".h", ".cu", ".cuh", ".hip"}
PUBLIC_HEADERS = ["kernels/core/include", "client/cpp/include"]
# The same rule as in kernels/CMakeLists.txt.
TEST_ONLY = re.compile(r"/testing/|[/_](cases|reference)[^/]*$")


def documented_layers():
    """Each folder of the layout's table, with the folders that its row names."""
    section = (ROOT / "docs/architecture.md").read_text().split("## Layout")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `([^`]+)` \|.*\|(.*)\|$", section, re.MULTILINE)
    return {folder: set(re.findall(r"`([^`]+)`", uses)) for folder, uses in rows}


LAYERS = documented_layers()


def layer_of(path):
    if path.startswith("kernels/") and TEST_ONLY.search(path):
        return "kernels/cases"
    return max((folder for folder in LAYERS if path.startswith(folder + "/")), key=len)


def reachable(layer):
    if layer == "kernels/cases":
        return {layer, *reachable("kernels/ops"), *reachable("kernels/harness")}
    return {layer}.union(*map(reachable, LAYERS[layer]))


def includes():
    """Every (source, header) of ours, as paths from the root."""
    for top in {folder.split("/")[0] for folder in LAYERS}:
        for source in (path for path in (ROOT / top).rglob("*") if path.suffix in SUFFIXES):
            for name in re.findall(r'^#include "(.+)"', source.read_text(), re.MULTILINE):
                for header in (Path(base, name) for base in ["", *PUBLIC_HEADERS]):
                    if (ROOT / header).exists():
                        yield source.relative_to(ROOT).as_posix(), header.as_posix()


def test_the_documented_layers_exist_and_form_no_cycle():
    assert len(LAYERS) > 10
    assert [folder for folder in LAYERS if not (ROOT / folder).is_dir()] == []
    TopologicalSorter(LAYERS).prepare()


def test_includes_follow_the_documented_direction():
    edges = list(includes())
    assert len(edges) > 1000
    assert [edge for edge in edges if layer_of(edge[1]) not in reachable(layer_of(edge[0]))] == []


def test_an_operator_sees_only_the_public_header_of_another():
    uses = {}
    for source, header in includes():
        pair = [re.match(r"kernels/ops/(\w+)/", path) for path in (source, header)]
        if all(pair) and pair[0][1] != pair[1][1] and not TEST_ONLY.search(source):
            assert header.endswith("/op.h"), (source, header)
            uses.setdefault(pair[0][1], set()).add(pair[1][1])
    TopologicalSorter(uses).prepare()


@pytest.mark.skipif(not shutil.which("ldd"), reason="needs ldd")
def test_serving_links_no_references_or_cases():
    program = os.environ.get("KERNELSERVE_PROGRAM", ROOT / "build/bin/kernelserve")
    libraries = subprocess.run(["ldd", program], check=True, capture_output=True, text=True).stdout
    assert "libkernelserve_kernels" in libraries
    assert "libkernelserve_harness" not in libraries
