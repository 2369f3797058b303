import asyncio
import inspect
import threading

import numpy as np
import pytest

import kernelserve
from kernelserve._balancer import Balancer
from support import MIB, assert_same, noise, normal


def test_both_clients_have_the_same_methods():
    for name, method in inspect.getmembers(kernelserve.Client, inspect.isfunction):
        if not name.startswith("_"):
            twin = getattr(kernelserve.AsyncClient, name)
            assert inspect.iscoroutinefunction(twin)
            assert inspect.signature(twin).parameters == inspect.signature(method).parameters


def test_calls_run_concurrently():
    async def double(ks, value):
        x = await ks.put(np.full(3, value, np.float32))
        y = (await ks.run("add", {"a": x, "b": x}, keep=True))["out"]
        result = await y.numpy()
        await asyncio.gather(x.release(), y.release())
        return result[0]

    async def main():
        async with kernelserve.connect_async() as ks:
            assert await asyncio.gather(*(double(ks, i) for i in range(20))) == [*range(0, 40, 2)]
            assert await ks.tensors() == []
            data = noise(20 * MIB)
            assert_same(await (await ks.put(data)).numpy(), data)
            with pytest.raises(kernelserve.InvalidArgument, match="gemm"):
                await ks.run("gemm", {"a": await ks.zeros(2)})
            assert not ks.closed and ks.replicas == {ks.address: True}
        assert ks.closed

    asyncio.run(main())


@pytest.mark.parametrize("call", ["run", "numpy"])
def test_cancelling_a_task_ends_its_call(own_server, monkeypatch, call, scheme):
    ended, original = threading.Event(), Balancer.perform

    def observed(*arguments, **keywords):
        try:
            return original(*arguments, **keywords)
        except kernelserve.Cancelled:
            ended.set()
            raise

    async def main():
        ks = await kernelserve.connect_async(scheme + own_server.address)
        x = await ks.put(normal(2))
        with own_server.frozen():
            work = ks.run("add", {"a": x, "b": x}) if call == "run" else x.numpy()
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(work, 0.2)
            assert ended.wait(30)
        assert (await x.numpy()).shape == (2,)
        await ks.close()

    monkeypatch.setattr(Balancer, "perform", observed)
    asyncio.run(main())
