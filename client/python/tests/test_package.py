import ast
import graphlib
import shutil
import subprocess
import zipfile

import numpy as np
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet

import kernelserve
from kernelserve import _dtypes, _wire
from support import PACKAGE, ROOT, python


@pytest.mark.skipif(not shutil.which("protoc"), reason="needs protoc")
def test_the_descriptors_match_the_protocol(tmp_path):
    shipped, fresh = PACKAGE / "src/kernelserve/protocol.binpb", tmp_path / "fresh"
    command = ["protoc", "-Iproto", "--include_imports", "kernelserve/v1/service.proto", "-o"]
    subprocess.run([*command, fresh], cwd=ROOT, check=True)
    old, new = (FileDescriptorSet.FromString(path.read_bytes()) for path in (shipped, fresh))
    assert old == new, f"in {ROOT}, run: {' '.join(command)} {shipped}"


def test_the_dtypes_match_the_protocol():
    values = _wire._pool.FindEnumTypeByName("kernelserve.v1.DType").values[1:]
    names = {_dtypes.NUMBERS[dtype]: name for dtype, name in _dtypes.NAMES.items()}
    assert names == {value.number: value.name.lower() for value in values}


@pytest.mark.parametrize("size", [1, 127, 128, 20_000])
def test_hand_encoding_is_ordinary_protobuf(size):
    data = np.arange(size).astype(np.uint8)
    head = _wire.message("WriteTensorRequest", handle="h", offset=2**40)
    whole = _wire.message("WriteTensorRequest", handle="h", offset=2**40, data=data.tobytes())
    assert _wire.encode(head, [data]) == whole.SerializeToString()
    assert _wire.decode("WriteTensorRequest", whole.SerializeToString()) == (head, [data.tobytes()])


# From the bottom up, as docs/python.md lists them. A module imports only from earlier entries.
LAYERS = [
    *("_errors", "_dtypes", "_dlpack", "_arrays", "_wire", "_steps", "_scalars", "_grad", "_files"),
    *("transport", "sharing", "_replica", "_balancer"),
    *("_target", "_tensor", "_request", "_replay", "_run", "_definition", "_binding"),
    *("_model_folder", "_program", "_client", "local", "_default", "_async"),
    *("checkpoints", "models", "torch", "ops", "__init__"),
]


def test_imports_point_one_way():
    source = PACKAGE / "src"
    files = {".".join(f.relative_to(source).with_suffix("").parts): f for f in source.rglob("*.py")}
    graph = {module: set() for module in files}
    for module, file in files.items():
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                graph[module] |= {alias.name for alias in node.names} & files.keys()
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{module} has a relative import"
                for name in (f"{node.module}.{alias.name}" for alias in node.names):
                    candidates = name, f"{name}.__init__", node.module, f"{node.module}.__init__"
                    graph[module].update([each for each in candidates if each in files][:1])
    for module, imported in graph.items():
        for other in imported:
            assert LAYERS.index(other.split(".")[1]) <= LAYERS.index(module.split(".")[1]), module
    assert graph["kernelserve._client"]
    graphlib.TopologicalSorter(graph).prepare()  # Raises for a cycle within a subpackage.


def test_the_version_is_the_servers(ks):
    assert kernelserve.__version__ == ks.info()["version"]


def test_the_wheel_is_pure_and_works_alone(tmp_path, monkeypatch):
    backend = pytest.importorskip("flit_core.buildapi")
    monkeypatch.chdir(PACKAGE)
    wheel = tmp_path / backend.build_wheel(str(tmp_path))
    assert wheel.name.endswith("py3-none-any.whl")
    assert "kernelserve/py.typed" in zipfile.ZipFile(wheel).namelist()
    script = """
import sys
sys.path.insert(0, sys.argv[1])
import kernelserve
print(kernelserve.__file__, kernelserve.connect().put([7]).numpy(), "torch" in sys.modules)
"""
    assert python("-c", script, wheel) == f"{wheel}/kernelserve/__init__.py [7] False\n"


def test_the_package_with_kernels_is_the_same_package():
    toml = pytest.importorskip("tomllib")
    alone, whole = (
        toml.loads((at / "pyproject.toml").read_text())["project"] for at in (PACKAGE, ROOT)
    )
    assert whole.pop("version") == kernelserve.__version__
    assert alone.pop("dynamic") == ["version"]
    assert alone | {"description": ""} == whole | {"description": ""}
