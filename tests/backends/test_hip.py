"""What can be shown of the HIP back end without an AMD card: it loads, and its code is sound."""

import os
import re
import shutil
import struct
import subprocess
from pathlib import Path

import pytest

BIN = Path(os.environ["KERNELSERVE_PROGRAM"]).parent
MODULE = BIN.parent / "lib" / "libkernelserve_hip.so"
ROCM_TOOLS = Path(os.environ.get("ROCM_PATH", "/opt/rocm")) / "llvm" / "bin"
TARGETS = ("gfx90a", "gfx942", "gfx950")
BUILT = os.environ.get("KERNELSERVE_HIP_TARGETS", "").split(",")
BUNDLE_MAGIC = b"__CLANG_OFFLOAD_BUNDLE__"
MATRIX_KERNELS = {"Gemm", "Grouped", "Attend", "Project", "Contract", "Gate", "Output"}
MATRIX_KERNELS |= {"Gradient", "Backward", "Latent"}

if not MODULE.exists() and not os.environ.get("CI"):
    pytest.skip("this build has no HIP back end", allow_module_level=True)


def require(condition, reason):
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def llvm(tool, *arguments):
    program = shutil.which(f"{tool}-22") or shutil.which(tool, path=ROCM_TOOLS)
    require(program, f"{tool}-22 is missing; install llvm-22")
    return subprocess.run([program, *arguments], check=True, capture_output=True, text=True).stdout


def code_objects(target):
    """A bundle is the magic, a count, and for each entry its offset, size and name."""
    data = MODULE.read_bytes()
    for bundle in re.finditer(BUNDLE_MAGIC, data):
        at = bundle.end() + 8
        for _ in range(struct.unpack_from("<Q", data, bundle.end())[0]):
            offset, size, name_size = struct.unpack_from("<3Q", data, at)
            at += 24 + name_size
            if data[at - name_size : at].endswith(target.encode()):
                yield data[bundle.start() + offset : bundle.start() + offset + size]


@pytest.fixture(scope="module", params=TARGETS)
def kernels(request, tmp_path_factory):
    """Each kernel's file and metadata, by mangled name."""
    require(request.param in BUILT, f"this build is not for {request.param}")
    found = {}
    for number, code in enumerate(code_objects(request.param)):
        path = tmp_path_factory.mktemp(request.param) / f"{number}.so"
        path.write_bytes(code)
        for entry in re.split(r"^  - ", llvm("llvm-readelf", "--notes", path), flags=re.M)[1:]:
            fields = dict(re.findall(r"^(?:    )?\.(\w+): +(\S+)$", entry, flags=re.M))
            if "name" in fields:
                found[fields["name"]] = {**fields, "path": path}
    return found


def matrix_kernels(kernels):
    chosen = {name: fields for name, fields in kernels.items() if "MmaKernel" in name}
    assert {re.search(r"([A-Za-z]+)MmaKernel", name)[1] for name in chosen} == MATRIX_KERNELS
    return chosen


@pytest.mark.skipif(Path("/dev/kfd").exists(), reason="this machine has AMD's driver")
def test_loads_and_finds_no_device():
    command = [BIN / "kernelserve-selftest", "--device", "hip:0"]
    result = subprocess.run(command, check=False, capture_output=True, text=True)
    assert result.returncode == 2
    assert "the hip runtime finds no device" in result.stderr


def test_every_kernel_fits_a_compute_unit(kernels):
    assert any("GemmKernel" in name for name in kernels)
    for name, fields in kernels.items():
        assert fields["wavefront_size"] == "64", name
        assert int(fields["group_segment_fixed_size"]) <= 64 << 10, name


def test_matrix_kernels_do_not_spill(kernels):
    for name, fields in matrix_kernels(kernels).items():
        # Scalars that overflow wait in the lanes of a vector register, and never reach memory.
        for field in ("vgpr_spill_count", "private_segment_fixed_size"):
            assert fields[field] == "0", f"{field} of {name}"


def test_matrix_kernels_use_mfma(kernels):
    chosen = matrix_kernels(kernels)
    paths = {fields["path"] for fields in chosen.values()}
    listing = llvm(
        "llvm-objdump", "--disassemble", f"--disassemble-symbols={','.join(chosen)}", *paths
    )
    pieces = re.split(r"^[0-9a-f]+ <(\w+)>:$", listing, flags=re.M)
    code = dict(zip(pieces[1::2], pieces[2::2], strict=True))
    for name in chosen:
        dtypes = set(re.findall(r"v_mfma_f32_16x16x16_?(b?f16)", code[name]))
        assert dtypes == {"bf16" if re.search("BFloat16|in_mxfp8", name) else "f16"}, name
        assert "scratch_" not in code[name], name
