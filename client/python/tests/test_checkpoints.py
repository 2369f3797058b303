import json

import ml_dtypes
import numpy as np
import pytest

import kernelserve
from blocks import NAMES, as_haiku, make_block, reference
from kernelserve.checkpoints import trimul_weights
from support import assert_close, assert_same, needs, normal


def check(ks, weights, library, block, direction):
    x, mask = normal(5, 5, 8), normal(5, 5) > -0.5
    options = {"direction": direction, "gate": "after_projection", "precision": "exact"}
    out = ks.run("trimul", {"x": x, "mask": mask, **weights}, **options)["out"]
    assert_close(out, reference(library, block, x, mask, direction), 1e-3)


@pytest.mark.parametrize("direction", ["outgoing", "incoming"])
@pytest.mark.parametrize("library", NAMES)
def test_a_block_is_found_among_others(ks, library, direction):
    blocks = {"layers.1": make_block(library), "layers.10": make_block(library)}
    state = {f"{at}.{key}": array for at in blocks for key, array in blocks[at].items()}
    state |= {"step": 3, "layers.1.dropout.rate": None}
    weights = trimul_weights(state, "layers.1.", direction=direction)
    check(ks, weights, library, blocks["layers.1"], direction)


@pytest.mark.parametrize("direction", ["outgoing", "incoming"])
@pytest.mark.parametrize("h", [4, 8])
def test_alphafold3s_own_parameters(ks, direction, h):
    layers = [make_block("alphafold3", h=h) for _ in range(3)]
    first, *others = (as_haiku(block, "trunk/update") for block in layers)
    weights = trimul_weights(first, "trunk/update", direction=direction)
    check(ks, weights, "alphafold3", layers[0], direction)

    stack = {
        scope: {name: np.stack([part[scope][name] for part in (first, *others)]) for name in leaves}
        for scope, leaves in first.items()
    }
    weights = trimul_weights(stack, "trunk/update", direction=direction, layer=2)
    check(ks, weights, "alphafold3", layers[2], direction)
    with pytest.raises(kernelserve.InvalidArgument, match="a layer from 0 to 2"):
        trimul_weights(stack, "trunk/update", direction=direction)


@pytest.mark.parametrize(
    ("state", "prefix", "message"),
    [
        ({"a.tri_mul_in": make_block("boltz")}, "a.trimul_in", "nearest are 'a.tri_mul_in'"),
        ({"other.weight": normal(1)}, "", "none at all"),
        (dict(list(make_block("boltz").items())[:-1]), "", "no weights for g_in"),
        (make_block("boltz") | {"p_in.weight": normal(3, 8)}, "", "p_in has the wrong shape"),
        (make_block("alphafold3") | {"projection.bias": normal(12)}, "", "AlphaFold 2"),
    ],
)
def test_a_bad_checkpoint_is_explained(state, prefix, message):
    with pytest.raises(kernelserve.InvalidArgument, match=message):
        trimul_weights(state, prefix, direction="outgoing")


@pytest.fixture
def model(tmp_path):
    """A bf16 block across two shards, beside a tensor of a dtype that the server lacks."""
    save = needs("safetensors.numpy").save_file
    state = {f"m.{key}": a.astype(ml_dtypes.bfloat16) for key, a in make_block("boltz").items()}
    state["other.p_in.weight"] = np.ones(2, np.complex64)
    shards = {name: f"model-{i % 2}.safetensors" for i, name in enumerate(state)}
    for shard in set(shards.values()):
        save({name: state[name] for name in state if shards[name] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (tmp_path / "whole").mkdir()
    save(state, tmp_path / "whole/model.safetensors")
    save(state, tmp_path / "copy.safetensors")
    return state


@pytest.mark.parametrize("path", ["", "model.safetensors.index.json", "whole", "copy.safetensors"])
def test_a_checkpoint_is_read_from_its_path(model, tmp_path, path):
    expected = trimul_weights(model, "m", direction="outgoing")
    weights = trimul_weights(str(tmp_path / path), "m", direction="outgoing")
    assert weights.keys() == expected.keys()
    for name in expected:
        assert_same(weights[name], expected[name])


def test_only_the_blocks_tensors_are_read(tmp_path):
    block, path = make_block("boltz"), tmp_path / "MODEL.NPZ"
    state = {f"{at}.{key}": array for at in ("good", "bad") for key, array in block.items()}
    with path.open("wb") as file:
        np.savez(file, **state | {"bad.norm_in.bias": np.array([None])})
    weights = trimul_weights(path, "good", direction="outgoing")
    assert_same(weights["to_out.weight"], block["p_out.weight"])
    with pytest.raises(kernelserve.InvalidArgument, match=r"cannot read .*'bad\.norm_in\.bias'"):
        trimul_weights(path, "bad", direction="outgoing")


def test_a_bad_path_is_explained(model, tmp_path):
    def read(path):
        trimul_weights(tmp_path / path, "m", direction="outgoing")

    with pytest.raises(kernelserve.InvalidArgument, match=r"model\.ckpt.*torch\.load"):
        read("model.ckpt")
    (tmp_path / "model-1.safetensors").unlink()
    with pytest.raises(kernelserve.InvalidArgument, match=r"model-1\.safetensors"):
        read("")
    (tmp_path / "model.safetensors.index.json").unlink()
    with pytest.raises(kernelserve.InvalidArgument, match="twice"):
        read("")
