"""CUDA IPC: its logic on a fake driver, and then on a card if there is one."""

import asyncio
import os
import re
import weakref
from pathlib import Path

import pytest

import kernelserve
from blocks import make_block, reference
from kernelserve import _replay
from kernelserve.sharing import cuda
from proxy import Proxy
from support import assert_close, needs, python, wait_until

torch = needs("torch")
X = torch.arange(12.0).view(3, 4)


def double(ks, x, **options):
    return ks.run("add", {"a": x, "b": x}, **options)["out"]


def last_input(sent):
    return [run for run in sent["Run"] if run.steps[0].op == "add"][-1].steps[0].inputs["a"]


def regions(ks):
    return {region.name for region in ks._ask("ListRegions").regions}


def test_the_attribute_numbers_are_cudas():
    header = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include/cuda.h")
    if not header.exists():
        pytest.skip("needs the CUDA toolkit")
    numbers = dict(re.findall(r"CU_POINTER_ATTRIBUTE_(\w+) += (\d+),", header.read_text()))
    assert {name: int(numbers[name]) for name in cuda.ATTRIBUTES} == cuda.ATTRIBUTES


def test_an_allocation_is_registered_once_for_all_its_tensors(gpu, near, sent):
    block = gpu.allocate()
    for offset in (512, 1024):
        x, out = block.tensor(X + offset, offset), block.tensor(X, 4096)
        assert torch.equal(double(near, x, out=out), x + x)
        assert last_input(sent).shared.offset == offset
        assert gpu.events[-2:] == ["synchronize", "Run"]
    assert len(sent["RegisterRegion"]) == 1 and len(sent["Run"]) == 2


def test_results_and_resident_tensors_never_visit_the_host(gpu, near, sent):
    x = gpu.allocate().tensor(X)
    for out, expected in [(double(near, x), X + X), (near.put(x).torch("cuda"), X)]:
        assert cuda.is_on_gpu(out) and torch.equal(out, expected)
    assert [run.steps[0].op for run in sent["Run"]] == ["add", "copy", "copy", "copy"]
    assert double(near, x, out=x) is x and torch.equal(x, X + X)
    assert not sent["CreateTensor"] and near.tensors() == []


def test_an_allocation_stays_alive_until_it_is_unmapped(gpu, near, own_server):
    block = gpu.allocate()
    x = block.tensor(X)
    with kernelserve.Client(own_server.local) as ks:
        ks.put(x)
        with own_server.frozen():
            del x
            wait_until(lambda: "UnregisterRegions" in gpu.events)
            assert not block.is_free
        wait_until(lambda: block.is_free)
        assert not regions(ks)


@pytest.mark.parametrize("end", ["unshare", "close", "drop", "server's death"])
def test_a_dropped_tensors_memory_comes_back(gpu, own_server, monkeypatch, end):
    is_prompt = end in ("unshare", "close")
    if end != "server's death":
        monkeypatch.setattr("kernelserve.sharing.regions._DROPPED_SECONDS", 600)
    block, ks = gpu.allocate(), kernelserve.Client(own_server.local)
    x = block.tensor(X)
    ks.put(x).release()
    if end == "server's death":
        own_server.kill()
    del x
    if is_prompt:
        assert not block.is_free
        getattr(ks, end)()
        assert block.is_free and "UnregisterRegions" in gpu.events
    elif end == "drop":
        del ks
    wait_until(lambda: block.is_free)


def test_a_loop_of_fresh_large_tensors_maps_no_more_memory(gpu, near, sent, monkeypatch):
    monkeypatch.setattr("kernelserve.sharing.regions._OWN_ALLOCATION_BYTES", 1)
    monkeypatch.setattr("kernelserve.sharing.regions._DROPPED_SECONDS", 600)
    for turn in range(12):
        x, out = gpu.empty(X.shape, X.dtype).copy_(X + turn), gpu.empty(X.shape, X.dtype)
        assert torch.equal(double(near, x, out=out), x + x)
        assert torch.equal(double(near, x), x + x)
        del x, out
        if turn == 3:
            registered, allocated = len(sent["RegisterRegion"]), len(gpu.blocks)
    assert (len(sent["RegisterRegion"]), len(gpu.blocks)) == (registered, allocated)
    assert sum(not block.is_free for block in gpu.blocks) == len(regions(near))


def test_dropped_tensors_are_unmapped_before_they_pile_up(gpu, near, monkeypatch):
    monkeypatch.setattr("kernelserve.sharing.regions._MOST_DROPPED_BYTES", 2 << 16)
    for _ in range(8):
        near.put(gpu.empty(X.shape, X.dtype))
    assert len(gpu.blocks) <= 3


def test_a_result_for_the_gpu_is_delivered_while_the_server_stops(gpu, own_server):
    x = gpu.allocate().tensor(X)
    with Proxy(own_server.local) as proxy, kernelserve.Client(proxy.address) as ks:
        proxy.before_reply = own_server.begin_shutdown
        out = double(ks, x)
        assert cuda.is_on_gpu(out) and torch.equal(out, X + X)
        assert own_server.wait() == 0


def test_a_repeated_call_is_replayed_only_while_nothing_has_changed(gpu, near, sent, monkeypatch):
    block, replays, play = gpu.allocate(), [], _replay.Recording.play
    kernel = near.run("gemm", {"a": X.numpy(), "b": X.numpy()}, trans_b=True).kernel

    def counted(*arguments):
        replays.append(result := play(*arguments))
        return result

    def is_replayed(a, b=None, **attrs):
        replays.clear()
        out, b = block.tensor(torch.zeros(len(a), len(a)), 4096), a if b is None else b
        result = near.run("gemm", {"a": a, "b": b}, out=out, trans_b=True, **attrs)
        assert result["out"] is out and result.kernel == kernel
        assert torch.equal(out, attrs.get("alpha", 1) * a @ (X.T if b is resident else b.T))
        return any(replays)

    monkeypatch.setattr(_replay.Recording, "play", counted)
    x, resident = block.tensor(X), near.put(X.numpy())
    assert not is_replayed(x) and is_replayed(x.add_(1))
    assert gpu.events[-2:] == ["synchronize", "Run"]
    assert not is_replayed(x, resident) and is_replayed(x, resident)
    assert not is_replayed(x, alpha=2) and not is_replayed(x[:2]) and not is_replayed(x[1:])
    square = block.tensor(X[:, :3], 1024)
    assert not is_replayed(square) and not is_replayed(square.T) and not is_replayed(square.T)
    block = gpu.allocate(in_place_of=block)
    assert not is_replayed(x) and is_replayed(x)
    near.unshare()
    assert not is_replayed(x) and is_replayed(x)
    near._ask("UnregisterRegions", names=regions(near))
    assert not is_replayed(x) and is_replayed(x)


def test_idle_and_surplus_allocations_are_unmapped(gpu, near, monkeypatch):
    monkeypatch.setattr("kernelserve.sharing.regions._MOST_ALLOCATIONS", 1)
    a, b, c = (gpu.allocate().tensor(X) for _ in range(3))
    assert torch.equal(near.run("add", {"a": a, "b": b}, out=c)["out"], X + X)
    wait_until(lambda: len(regions(near)) == 1)
    near.unshare()
    assert not regions(near)
    monkeypatch.setattr("kernelserve.sharing.regions._IDLE_SECONDS", 0)
    near.put(a)
    wait_until(lambda: not regions(near))


@pytest.mark.parametrize("why", ["expandable segment", "another card", "network", "no driver"])
def test_memory_that_cannot_be_shared_is_copied(gpu, server, sent, monkeypatch, why):
    if why == "no driver":
        monkeypatch.setattr(cuda, "driver", lambda: None)
    block = gpu.allocate(int(why != "another card"), is_exportable=why != "expandable segment")
    x, out = block.tensor(X), block.tensor(X, 512)
    with kernelserve.Client(server.address if why == "network" else server.local) as ks:
        assert torch.equal(double(ks, x, out=out), X + X)
        assert_close(ks.put(x).numpy(), X)
    assert last_input(sent).HasField("tensor") and not sent["RegisterRegion"]


def test_a_failed_export_is_said_once(gpu, near, sent):
    x, gpu.export_error = gpu.allocate().tensor(X), 801
    with pytest.warns(RuntimeWarning, match="CUDA error 801") as said:
        assert torch.equal(double(near, x), double(near, x))
    assert len(said) == 1 and last_input(sent).HasField("tensor")


@pytest.mark.parametrize("is_replayed", [False, True])
def test_an_abandoned_calls_tensors_are_held_while_it_may_run(
    gpu, own_server, monkeypatch, is_replayed
):
    monkeypatch.setattr("kernelserve.sharing.regions.BACKGROUND_SECONDS", 0.1)
    block = gpu.allocate()
    x, out = block.tensor(X), block.tensor(X, 512)
    with kernelserve.Client(own_server.local) as ks:
        double(ks, x, out=out if is_replayed else block.tensor(X, 1024))
        with own_server.frozen():
            with pytest.raises(kernelserve.DeadlineExceeded, match="`out` is unsafe"):
                double(ks, x, out=out, timeout=0.5)
            held = weakref.ref(out)
            del out
            assert held() is not None
        wait_until(lambda: held() is None)


def test_trimul_reads_its_weights_where_they_lie(gpu, near, sent):
    block, weights = gpu.allocate(), make_block("boltz", h=8)
    x = block.tensor(torch.randn(5, 5, 8))
    given = {
        name.replace(".", "_"): block.tensor(torch.tensor(array), 1024 * place)
        for place, (name, array) in enumerate(weights.items(), 1)
    }
    out = kernelserve.torch.triangle_multiplicative_update(x, precision="ieee", **given)
    assert_close(
        out, reference("boltz", weights, x.numpy(), torch.ones(5, 5).numpy(), "outgoing"), 1e-3
    )
    (run,) = sent["Run"]
    assert all(value.HasField("shared") for value in run.steps[0].inputs.values())


def test_on_a_card_work_on_the_callers_stream_comes_first(card, sent):
    async def through_asyncio():
        async with kernelserve.connect_async(card.address) as ks:
            return (await ks.run("add", {"a": x, "b": x}))["out"]

    x = torch.zeros(1 << 20, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for value, run in enumerate(
            [lambda: double(card, x), lambda: asyncio.run(through_asyncio())], 1
        ):
            torch.cuda._sleep(1 << 29)
            x.fill_(value)
            assert (run() == 2 * value).all() and last_input(sent).HasField("shared")


def test_on_a_card_freed_memory_comes_back_once_it_is_unmapped(card, sent):
    def reserved():
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    before, free = reserved(), torch.cuda.mem_get_info()[0]
    for value in range(8):
        x = torch.full((1 << 28,), float(value), device="cuda")
        assert (double(card, x[1:1000]) == 2 * value).all() and last_input(sent).HasField("shared")
        name = last_input(sent).shared.region
        del x
        assert reserved() - before >= 1 << 30 or name not in regions(card)
        assert reserved() - before < 3 << 30
    wait_until(lambda: reserved() - before < 1 << 30)
    assert free - torch.cuda.mem_get_info()[0] < 1 << 30


def test_on_a_card_a_loop_of_fresh_large_tensors_reuses_its_regions(card, sent, monkeypatch):
    monkeypatch.setattr("kernelserve.sharing.regions._DROPPED_SECONDS", 600)
    for value in range(40):
        x = torch.full((8 << 20,), float(value), device="cuda")
        assert (double(card, x) == 2 * value).all()
        assert (double(card, x, out=torch.empty_like(x)) == 2 * value).all()
    assert len(sent["RegisterRegion"]) <= 10


@pytest.mark.parametrize("setting", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_on_a_card_other_allocators_are_copied(card, monkeypatch, setting):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", setting)
    script = f"""
import torch, kernelserve
ks, x = kernelserve.connect("{card.address}"), torch.ones(4, device="cuda")
print(ks.run("add", {{"a": x, "b": x}})["out"].sum().item(), len(ks._ask("ListRegions").regions))
"""
    assert python("-c", script).split() == ["8.0", "0"]
