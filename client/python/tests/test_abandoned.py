"""Calls that time out or are cancelled: nothing is written to `out` once they have raised."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import kernelserve
from kernelserve import Step
from kernelserve.transport.http2 import Connection
from proxy import status
from support import MIB, assert_same, normal, wait_until


def slow_steps(ks, out):
    """They fill `out` with zeros, after a while."""
    x = ks.zeros((1000, 1000))
    return [*(Step("gemm", {"a": x, "b": x}) for _ in range(8)), Step("relu", {"x": x}, out=out)]


def is_busy(observer):
    usage = observer.info()["usage"]
    return usage["running_requests"] + usage["queued_requests"] > 0


def assert_left_alone(out, observer):
    out[...] = 7
    wait_until(lambda: not is_busy(observer))
    assert (out == 7).all()


def test_a_cancelled_task_waits_until_the_server_has_let_go(own_server):
    async def main():
        async with kernelserve.connect_async(own_server.local) as ks:
            task = asyncio.ensure_future(ks.run_steps(slow_steps(ks._client, out)))
            await asyncio.to_thread(wait_until, lambda: task.done() or is_busy(observer))
            while not task.done():
                task.cancel()
                await asyncio.sleep(0.001)
            assert_left_alone(out, observer)
            assert not (await ks.run_steps(slow_steps(ks._client, out)))["out"].any()

    out = kernelserve.shared_array((1000, 1000))
    with kernelserve.Client(own_server.local) as observer:
        asyncio.run(main())


def test_calls_that_time_out_on_one_region_each_wait(own_server):
    def time_out(out):
        try:
            ks.run_steps(slow_steps(ks, out) * 4, timeout=0.05)
        except kernelserve.DeadlineExceeded as error:  # A fast device may be in time.
            assert error.reason is None
        out[...] = 7

    outs = kernelserve.shared_array((3, 1000, 1000))
    with kernelserve.Client(own_server.local) as ks, ThreadPoolExecutor(3) as threads:
        ks.put(outs[0])
        list(threads.map(time_out, outs))
        wait_until(lambda: not is_busy(ks))
        assert (outs == 7).all()


def test_closing_the_client_waits_until_the_server_has_let_go(own_server):
    def fill():
        with suppress(kernelserve.Cancelled):
            ks.run_steps(steps)
        out[...] = 7

    out, ks = kernelserve.shared_array((1000, 1000)), kernelserve.Client(own_server.local)
    steps = slow_steps(ks, out)
    with kernelserve.Client(own_server.local) as observer, ThreadPoolExecutor(1) as thread:
        call = thread.submit(fill)
        wait_until(lambda: call.done() or is_busy(observer))
        ks.close()
        call.result()
        wait_until(lambda: not is_busy(observer))
    assert (out == 7).all()


def test_an_error_says_when_out_is_unsafe(own_server, monkeypatch):
    monkeypatch.setattr("kernelserve.sharing.regions.BACKGROUND_SECONDS", 0.1)
    monkeypatch.setattr("kernelserve.sharing.regions._PROBE_SECONDS", 0.01)

    async def main():
        async with kernelserve.connect_async(own_server.local) as ks:
            await ks.run("relu", {"x": x}, out=out)
            with own_server.frozen(), pytest.raises(kernelserve.Cancelled) as caught:
                await asyncio.wait_for(ks.run("relu", {"x": x}, out=out), 0.3)
            return caught.value.reason

    x, out = normal(4), kernelserve.shared_array(4)
    assert asyncio.run(main()) == "OUTPUT_UNSAFE"
    with kernelserve.Client(own_server.local) as ks:
        for target, reason in [(out, "OUTPUT_UNSAFE"), (np.empty_like(x), None)]:
            ks.run("relu", {"x": x}, out=target)
            with own_server.frozen(), pytest.raises(kernelserve.DeadlineExceeded) as caught:
                ks.run("relu", {"x": x}, out=target, timeout=0.1)
            assert caught.value.reason == reason


def test_out_is_unsafe_if_a_joined_session_is_closed_under_its_call(own_server, monkeypatch):
    def give_up(connection, request, spin=(0, 0)):
        monkeypatch.undo()
        connection.send(request, last=True)
        owner.close()
        raise TimeoutError

    x, out = normal(4), kernelserve.shared_array(4)
    owner = kernelserve.Client(own_server.local)
    with kernelserve.Client(own_server.local, session=owner.session) as ks:
        ks.run("relu", {"x": x}, out=out)
        monkeypatch.setattr(Connection, "exchange", give_up)
        with pytest.raises(kernelserve.Unavailable) as caught:
            ks.run("relu", {"x": x}, out=out)
    assert caught.value.reason == "OUTPUT_UNSAFE"


def test_a_cancelled_download_has_stopped_when_it_raises(monkeypatch):
    reached, stopped, read_into = threading.Event(), [], Connection.read_into

    def slow_read(connection, target):
        reached.set()
        wait_until(lambda: not connection._takes_calls)
        try:
            read_into(connection, target)
        finally:
            stopped.append(connection)

    async def main():
        async with kernelserve.connect_async() as ks:
            tensor = await ks.zeros(MIB)
            monkeypatch.setattr(Connection, "read_into", slow_read)
            task = asyncio.ensure_future(tensor.numpy(out=np.empty(MIB, np.float32)))
            await asyncio.to_thread(reached.wait)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert stopped

    asyncio.run(main())


@pytest.mark.parametrize("method", ["Run", "CreateTensor"])
def test_a_tensor_whose_handle_never_arrives_is_released(proxy, method):
    x = normal(4)
    with kernelserve.Client(proxy.address) as ks:
        proxy.spoil(status("UNAVAILABLE"), method=method, after_running=True)
        kept = ks.run("add", {"a": ks.put(x), "b": x}, keep=True)["out"]
        assert [tensor.handle for tensor in ks.tensors()] == [kept.handle]
        assert_same(kept.numpy(), x + x)
    assert len(proxy.calls[method]) == 2
