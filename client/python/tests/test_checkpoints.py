import numpy as np
import pytest

import kernelserve
from blocks import NAMES, as_haiku, make_block, reference
from kernelserve._weights import as_inputs
from kernelserve.checkpoints import trimul_weights
from support import assert_close, assert_same, normal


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


def test_weights_upload_once_and_follow_changes_and_restarts(own_server):
    x, weights = normal(4), {"b": normal(4)}

    def handles_after_a_call():
        assert_same(ks.run("add", {"a": x, **as_inputs(ks, weights)})["out"], x + weights["b"])
        return [tensor.handle for tensor in ks.tensors()]

    with kernelserve.connect(own_server.address) as ks:
        first = handles_after_a_call()
        assert len(first) == 1 and handles_after_a_call() == first
        weights["b"][2] += 1
        second = handles_after_a_call()
        assert len(second) == 1 and second != first
        own_server.restart()
        assert len(handles_after_a_call()) == 1
        weights.clear()
        assert ks.tensors() == []
