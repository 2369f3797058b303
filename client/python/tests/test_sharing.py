"""Host memory that is shared over the Unix socket, and `out`."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernelserve
from kernelserve import Step
from support import MIB, Server, assert_close, assert_same, noise, normal, wait_until


def shared(array):
    copy = kernelserve.shared_array(array.shape, array.dtype)
    copy[...] = array
    return copy


def regions(ks):
    return list(ks._ask("ListRegions").regions)


def ways(run):
    """How the last step's inputs travelled, and whether its outputs were shared."""
    step = run.steps[-1]
    inputs = {name: value.WhichOneof("source") for name, value in step.inputs.items()}
    return inputs, [output.HasField("range") for output in step.outputs]


@pytest.fixture(params=["ks", "local"])
def either(request):
    return request.getfixturevalue(request.param)


def test_only_the_socket_may_share(ks, local, sent):
    assert local.info()["may_share"] and not ks.info()["may_share"]
    x, out = shared(normal(MIB)), shared(normal(MIB))
    assert_same(ks.run("add", {"a": x, "b": x}, out=out)["out"], x + x)
    assert not sent["RegisterRegion"]


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_shared_arrays_and_their_views_are_used_where_they_lie(local, sent, dtype):
    block = kernelserve.shared_array((3, 7, 5), dtype)
    assert not block.any()
    for _ in range(2):
        block[:2] = normal(2, 7, 5)
        out = block[2]
        assert local.run("add", {"a": block[0], "b": block[1, 3]}, out=out)["out"] is out
        assert_same(out, block[0] + block[1, 3])
        assert ways(sent["Run"][-1]) == ({"a": "shared", "b": "shared"}, [True])
    assert [request.bytes for request in sent["RegisterRegion"]] == [block.nbytes]
    assert_same(local.run("add", {"a": block.T, "b": block.T})["out"], block.T + block.T)
    assert ways(sent["Run"][-1]) == ({"a": "tensor", "b": "tensor"}, [False])


def test_resident_tensors_move_through_shared_arrays(local, sent):
    x, back = shared(noise(1001)), kernelserve.shared_array(1001, "u8")
    tensor, expected = local.put(x), x.copy()
    x[:] = 0
    assert tensor.numpy(out=back) is back
    assert_same(back, expected)
    assert [run.steps[0].op for run in sent["Run"]] == ["copy", "copy"]


def test_a_region_lasts_as_long_as_its_array(local, no_cycle_collector):
    x = shared(normal(4))
    view = x[1:]
    local.run("add", {"a": x, "b": x})
    del x
    assert len(regions(local)) == 1
    del view
    wait_until(lambda: not regions(local))


def test_large_ordinary_arrays_pass_through_segments_that_are_reused(local, sent):
    for _ in range(3):
        a, b = normal(1100, 1000).T, normal(1000, 1100).astype(">f4")
        assert_same(local.run("add", {"a": a, "b": b})["out"], np.ascontiguousarray(a + b))
        assert ways(sent["Run"][-2])[0] == {"a": "shared", "b": "shared"}
        assert ways(sent["Run"][-1]) == ({"x": "handle"}, [True])
    assert_same(local.put(a, "f16").numpy(), a.astype(np.float16))
    assert len(sent["RegisterRegion"]) == 2 and not sent["CreateTensor"]
    assert local.tensors() == []
    local.unshare()
    assert regions(local) == []


def test_staging_keeps_to_its_limit(server, sent):
    with kernelserve.Client(server.local, staging_bytes=8 * MIB) as ks:
        for size in (3 * MIB, 7 * MIB, 9 * MIB, 2 * MIB):
            data = noise(size)
            assert_same(ks.put(data).numpy(), data)
            assert 0 < sum(region.bytes for region in regions(ks)) <= 8 * MIB
    assert [list(request.spec.shape) for request in sent["CreateTensor"]] == [[9 * MIB]]


def test_threads_and_tasks_share_memory(server, local):
    def work(value):
        x = np.full(MIB // 4, value, np.float32)
        out = local.run("add", {"a": x, "b": ones}, out=np.empty_like(x))["out"]
        return set(out[::1000])

    async def main():
        async with kernelserve.connect_async(server.local) as ks:
            return await (await ks.put(ones)).numpy(out=kernelserve.shared_array(1))

    ones = shared(np.ones(1, np.float32))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(24))) == [{value + 1} for value in range(24)]
    assert asyncio.run(main()) == 1


def test_a_segment_is_not_reused_after_a_call_is_abandoned(own_server, sent):
    x = normal(MIB)
    with kernelserve.Client(own_server.local) as ks:
        first = ks.put(x)
        with own_server.frozen(), pytest.raises(kernelserve.DeadlineExceeded):
            ks.put(x, timeout=0.5)
        assert_same(first.numpy(), x)
        assert len(sent["RegisterRegion"]) == 2
        wait_until(lambda: len(regions(ks)) == 1)


@pytest.mark.parametrize("session", [None, ""], ids=["own session", "default session"])
def test_memory_is_shared_again_after_a_restart(own_server, sent, session):
    x, out = shared(normal(4)), kernelserve.shared_array(4)
    with kernelserve.Client(own_server.local, session=session) as ks:
        ks.run("add", {"a": x, "b": x}, out=out)
        own_server.restart()
        x += 1
        assert_same(ks.run("add", {"a": x, "b": x}, out=out)["out"], x + x)
        assert ways(sent["Run"][-1]) == ({"a": "shared", "b": "shared"}, [True])


def test_memory_that_the_server_refuses_is_copied(tmp_path, sent, monkeypatch):
    x = shared(normal(MIB // 2))
    with (
        Server(tmp_path, "--shared-bytes", "1MiB", socket=True) as own,
        kernelserve.Client(own.local) as ks,
    ):
        monkeypatch.setattr("kernelserve.sharing.regions._IDLE_SECONDS", 600)
        with pytest.warns(RuntimeWarning, match="could not share"):
            for _ in range(2):
                assert_same(ks.run("add", {"a": x, "b": x})["out"], x + x)
    assert len(sent["RegisterRegion"]) == 1


@pytest.mark.parametrize("make", [np.copy, shared], ids=["ordinary", "shared"])
@pytest.mark.parametrize("size", [6, 2 * MIB])
def test_out_may_be_an_input_or_strided(either, make, size):
    x = make(normal(size))
    expected = x + x
    assert either.run("add", {"a": x, "b": x}, out=x)["out"] is x
    assert_same(x, expected)
    wide = make(np.zeros((size, 2), np.float32))
    either.run("add", {"a": x, "b": x}, out=wide[:, 1])
    assert_same(wide[:, 1], x + x)
    assert_same(either.put(x).numpy(out=wide[:, 0]), x)
    assert either.tensors() == []


def test_out_names_outputs_of_any_step(either):
    q, lse, total = normal(1, 3, 2, 8), kernelserve.shared_array((1, 2, 3)), normal(1, 3, 2, 8)
    plain = either.run("attention", {"q": q, "k": q, "v": q}, outputs=["out", "lse"])
    attend = Step("attention", {"q": q, "k": q, "v": q}, out={"lse": lse})
    result = either.run_steps([attend, Step("add", {"a": attend, "b": q}, out=total)])
    assert list(result.steps[0]) == ["lse"] and result["out"] is total
    assert_close(lse, plain["lse"])
    assert_close(total, plain["out"] + q)
    codes = kernelserve.shared_array(32, "e4m3")
    assert list(either.run("quantize_mxfp8", {"x": normal(32)}, out=codes)) == ["out", "scale"]


@pytest.mark.parametrize("make", [np.copy, shared], ids=["ordinary", "shared"])
def test_a_wrong_out_is_refused(either, make):
    x = normal(4)
    for out in (normal(3), normal(5), normal(2, 2), np.zeros(4, np.int32)):
        with pytest.raises(kernelserve.InvalidArgument, match="out"):
            either.run("add", {"a": x, "b": x}, out=make(out))
        with pytest.raises(kernelserve.InvalidArgument, match=r"expected float32\[4\]"):
            either.put(x).numpy(out=make(out))
    with pytest.raises(kernelserve.InvalidArgument, match="read-only"):
        either.run("add", {"a": x, "b": x}, out=np.broadcast_to(x, 4))


def test_shared_arrays_of_odd_sizes(local):
    for shape in [(), (0, 3)]:
        x = kernelserve.shared_array(shape)
        assert_same(local.run("add", {"a": x, "b": x}, out=shared(x))["out"], x)
    for shape in (-1, 2.5):
        with pytest.raises(kernelserve.InvalidArgument, match="shape"):
            kernelserve.shared_array(shape)
    with pytest.raises(kernelserve.ResourceExhausted, match="less memory"):
        kernelserve.shared_array((1 << 30, 1 << 30))
