"""The asyncio client: the blocking one on worker threads, with cancellation passed through."""

import asyncio
import contextvars
import os
from collections.abc import AsyncGenerator, Callable, Generator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from kernelserve import _errors, _grad
from kernelserve._client import Client, address_or_default
from kernelserve._default import is_local
from kernelserve._dtypes import Array
from kernelserve._program import Program
from kernelserve._steps import Result, Step, StepOutput, StepResult
from kernelserve._tensor import Resident, ResidentTensor
from kernelserve.local.client import LocalClient
from kernelserve.sharing import cuda
from kernelserve.transport.call import CANCELLATION, Cancellation

T = TypeVar("T")

# The loop's own executor is too small to fill with calls that wait on a network.
_workers = ThreadPoolExecutor(256, "kernelserve")


async def _offload(
    work: Callable[[], T], touches_arrays: bool = False, cancellation: Cancellation | None = None
) -> T:
    """With `touches_arrays`, a cancelled task ends only once the work has let go of them."""
    cancellation = cancellation or Cancellation()
    context = contextvars.copy_context()
    context.run(CANCELLATION.set, cancellation)
    callers_stream, callers_grad_mode = cuda.current_stream(), _grad.callers_mode()

    def on_worker() -> T:
        with callers_stream(), callers_grad_mode():
            return work()

    future = _workers.submit(context.run, on_worker)
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        cancellation.cancel()
        if touches_arrays and not future.cancel():
            failure = await _await_end(future)
            if isinstance(failure, _errors.Error) and failure.reason == _errors.OUTPUT_UNSAFE:
                raise failure from None
        raise


async def _await_end(future: Future[T]) -> BaseException | None:
    ended = asyncio.wrap_future(future)
    while not ended.done():
        with suppress(asyncio.CancelledError):  # The caller raises the first one.
            await asyncio.wait([ended])
    return ended.exception()


class AsyncResidentTensor(Resident):
    """A `ResidentTensor` whose methods are awaited."""

    def __init__(self, tensor: ResidentTensor) -> None:
        super().__init__(tensor.handle, tensor.dtype, tensor.shape)
        self._tensor = tensor

    async def numpy(self, *, out: Any = None, timeout: float | None = None) -> Array:
        return await _offload(
            lambda: self._tensor.numpy(out=out, timeout=timeout), touches_arrays=True
        )

    async def torch(self, device: Any = "cpu", *, timeout: float | None = None) -> Any:
        return await _offload(lambda: self._tensor.torch(device, timeout=timeout))

    async def release(self) -> None:
        await _offload(self._tensor.release)

    def _blocking(self) -> ResidentTensor:
        return self._tensor


def _make_awaitable(result: StepResult) -> None:
    for name, value in result.items():
        if isinstance(value, ResidentTensor):
            result.outputs[name] = AsyncResidentTensor(value)


class AsyncProgram:
    """A `Program` whose methods are awaited, and whose loops are read with `async for`."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self.inputs, self.outputs = program.inputs, program.outputs
        self.batch_axis = program.batch_axis

    async def __call__(self, inputs: Mapping[str, object] | None = None, /, **named: Any) -> Result:
        result = await _offload(lambda: self._program(inputs, **named), touches_arrays=True)
        _make_awaitable(result)
        return result

    async def loop(
        self, inputs: Mapping[str, object] | None = None, /, **named: Any
    ) -> AsyncGenerator[Result, None]:
        rounds, cancellation = self._program.loop(inputs, **named), Cancellation()
        try:
            while True:
                result = await _offload(lambda: next(rounds, None), True, cancellation)
                if result is None:
                    return
                yield result
        finally:
            await _offload(rounds.close, True, cancellation)

    async def save(self, path: str | os.PathLike[str]) -> None:
        await _offload(lambda: self._program.save(path))

    async def release(self) -> None:
        await _offload(self._program.release)


class AsyncClient:
    """A `Client` whose methods are awaited. Cancelling a task cancels its call on the server."""

    def __init__(self, client: Client) -> None:
        self._client = client

    @property
    def address(self) -> str:
        return self._client.address

    @property
    def closed(self) -> bool:
        return self._client.closed

    @property
    def session(self) -> str:
        return self._client.session

    @property
    def replicas(self) -> dict[str, bool]:
        return self._client.replicas

    async def close(self) -> None:
        await _offload(self._client.close)

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def run(
        self,
        op: str,
        inputs: Mapping[str, object],
        /,
        *,
        timeout: float | None = None,
        priority: str | None = None,
        profile: bool = False,
        traceparent: str | None = None,
        **options: Any,
    ) -> Result:
        steps = [Step(op, inputs, **options)]
        return await self.run_steps(
            steps, timeout=timeout, priority=priority, profile=profile, traceparent=traceparent
        )

    async def run_steps(
        self,
        steps: Sequence[Step],
        *,
        timeout: float | None = None,
        priority: str | None = None,
        profile: bool = False,
        traceparent: str | None = None,
    ) -> Result:
        result = await _offload(
            lambda: self._client.run_steps(
                steps, timeout=timeout, priority=priority, profile=profile, traceparent=traceparent
            ),
            touches_arrays=True,
        )
        for step in result.steps:
            _make_awaitable(step)
        return result

    async def program(
        self,
        steps: Sequence[Step],
        *,
        outputs: Mapping[str, Step | StepOutput] | None = None,
        batch_axis: int | None = None,
    ) -> AsyncProgram:
        return AsyncProgram(
            await _offload(
                lambda: self._client.program(steps, outputs=outputs, batch_axis=batch_axis)
            )
        )

    async def model(self, name: str) -> AsyncProgram:
        return AsyncProgram(await _offload(lambda: self._client.model(name)))

    async def models(self) -> list[str]:
        return await _offload(self._client.models)

    async def put(
        self,
        array: object,
        dtype: object = None,
        *,
        replicate: bool = False,
        timeout: float | None = None,
    ) -> AsyncResidentTensor:
        tensor = await _offload(
            lambda: self._client.put(array, dtype, replicate=replicate, timeout=timeout)
        )
        return AsyncResidentTensor(tensor)

    async def zeros(self, shape: int | Sequence[int], dtype: object = "f32") -> AsyncResidentTensor:
        return AsyncResidentTensor(await _offload(lambda: self._client.zeros(shape, dtype)))

    async def attach(self, handle: str) -> AsyncResidentTensor:
        return AsyncResidentTensor(await _offload(lambda: self._client.attach(handle)))

    async def tensors(self) -> list[AsyncResidentTensor]:
        return [AsyncResidentTensor(tensor) for tensor in await _offload(self._client.tensors)]

    async def preloaded(self) -> dict[str, AsyncResidentTensor]:
        tensors = await _offload(self._client.preloaded)
        return {name: AsyncResidentTensor(tensor) for name, tensor in tensors.items()}

    async def synchronize(self) -> None:
        await _offload(self._client.synchronize)

    async def unshare(self) -> None:
        await _offload(self._client.unshare)

    async def info(self) -> dict[str, Any]:
        return await _offload(self._client.info)

    async def ops(self) -> dict[str, dict[str, Any]]:
        return await _offload(self._client.ops)


class _Connecting:
    def __init__(self, make: Callable[[], Client]) -> None:
        self._make = make

    def __await__(self) -> Generator[Any, None, AsyncClient]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> AsyncClient:
        self._client = AsyncClient(await _offload(self._make))
        return self._client

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()


def connect_async(address: str | None = None, **options: Any) -> _Connecting:
    """Gives an `AsyncClient`, under `await` or `async with`. The options are those of `Client`."""
    kind = LocalClient if is_local(address) else Client
    return _Connecting(lambda: kind(address_or_default(address), **options))
