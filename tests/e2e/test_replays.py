"""Views and replays with real kernels, on whichever device the tests have."""

import kernelserve
import numpy as np
import pytest
from kernelserve import Input, InvalidArgument, Step
from support import assert_same, normal


@pytest.fixture(scope="module")
def client(server):
    with kernelserve.connect(server.address) as connected:
        yield connected


@pytest.mark.parametrize(
    ("attrs", "index", "is_view"),
    [
        ({"axis": 1, "start": 1, "end": 3}, np.s_[:, 1:3], True),
        ({"axis": 1, "start": -1, "step": 2}, np.s_[:, -1:], True),
        ({"axis": 2}, np.s_[:], True),
        ({"axis": 1, "step": 2}, np.s_[:, ::2], False),
        ({"axis": 2, "end": 32}, np.s_[:, :, :32], False),
    ],
)
def test_a_slice_is_a_view_only_if_it_is_one_run_of_bytes(client, attrs, index, is_view):
    x = normal(256)
    shaped = Step("reshape", {"x": x}, shape="1,4,64")
    part = Step("slice", {"x": shaped}, **attrs)
    result = client.run_steps([shaped, part, Step("copy", {"x": part})])
    assert_same(result["out"], x.reshape(1, 4, 64)[index])
    assert result[shaped].kernel == "view"
    assert (result[part].kernel == "view") == is_view


def test_changes_after_a_bad_index_skip_on_the_device(client):
    table = np.arange(12, dtype=np.float32).reshape(3, 4)
    param, k_cache, v_cache = (client.zeros(shape) for shape in [(1, 4), *[(1, 2, 1, 4)] * 2])
    row = Step("embedding", {"weight": table, "ids": Input("id")}, label="lookup")
    token = Step("reshape", {"x": row}, shape="1,1,4")
    caches = {"k_cache": k_cache, "v_cache": v_cache, "slots": np.int32([0])}
    following = Step("add", {"a": Input("id", "i32"), "b": 1})
    steps = [
        row,
        Step("sgd_step", {"param": param, "grad": row}, lr=1.0),
        token,
        Step("kv_append", {"k": token, "v": token, **caches}),
        following,
    ]
    program = client.program(steps)
    rounds = program.loop(id=np.int32([0]), rounds=10, carry={"id": "out"})
    results = [next(rounds) for _ in range(3)]
    with pytest.raises(InvalidArgument, match="round 3: step 0 'lookup'"):
        next(rounds)
    assert results[-1].replayed == results[-1].device.startswith(("cuda", "hip"))
    assert_same(param.numpy(), -table.sum(0, keepdims=True))
    assert_same(k_cache.numpy()[0, 0, 0], table[2])
