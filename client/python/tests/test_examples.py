import numpy as np
import pytest

from blocks import make_block, reference
from support import PACKAGE, ROOT, assert_close, python

EXAMPLES = PACKAGE / "examples"


@pytest.mark.parametrize(
    ("name", "output"),
    [("moe_layer", "agrees"), ("decode_loop", "agrees"), ("trimul_pair", "incoming: trimul.")],
)
def test_an_example_runs(name, output):
    assert output in python(EXAMPLES / f"{name}.py")


def test_the_trimul_pair_reads_a_checkpoint(tmp_path):
    safetensors = pytest.importorskip("safetensors.numpy")
    blocks = {"tri_mul_out": make_block("openfold"), "tri_mul_in": make_block("openfold")}
    state = {f"b.{at}.{key}": array for at in blocks for key, array in blocks[at].items()}
    checkpoint, saved = tmp_path / "model.safetensors", tmp_path / "out.npz"
    safetensors.save_file(state, checkpoint)
    python(EXAMPLES / "trimul_pair.py", checkpoint, "--block=b", "--tokens=6", "--out", saved)

    x = np.load(saved)["x"]
    for block, direction in zip(blocks.values(), ["outgoing", "incoming"], strict=True):
        x = x + reference("openfold", block, x, np.ones((6, 6)), direction)
    assert_close(np.load(saved)["out"], x, 2e-2)


def test_the_break_even_page_follows_the_measurements():
    assert python(ROOT / "bench/break_even.py", "--check") == ""


def test_the_benchmarks_run(server):
    assert "graphs" in python(
        ROOT / "bench/program_call.py", "--steps=2", "--repeats=2", "--shapes=9"
    )
    sizes = ["--models=tiny", "--cached=8", "--tokens=4", "--prefill=8", "--repeats=1"]
    assert "gate_up" in python(ROOT / "bench/tokens.py", *sizes, "--no-peer", "--profile")
    assert "bare grpcio echo" in python(ROOT / "bench/python_latency.py", "--repeats=2")
    arguments = ["rate", "--mib=1", "--repeats=1", "--socket", server.local.removeprefix("unix:")]
    assert "download" in python(ROOT / "bench/python_sharing.py", *arguments)
