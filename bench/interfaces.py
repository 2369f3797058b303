"""One product, x [rows,64] by w [64,64] in f32, through each interface as its caller sees it."""

import asyncio
import importlib
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import kernelserve
import numpy as np
import torch
from torch import Tensor

from python_timing import Work, medians

WIDTH = 64


@dataclass
class Route:
    """Without an address, the call stays in this process, on tensors that lie on the device."""

    device: str
    program: Path
    address: str = ""
    pem: Path | None = None

    def options(self) -> dict[str, Any]:
        if not self.address:
            return {"address": "local", "device": self.device}
        return {"address": self.address, "tls_ca": self.pem or "", "progress": None}


# Each gives a call that returns the product.


@contextmanager
def _python(route: Route, x: Tensor, w: Tensor) -> Iterator[Work]:
    a, b = (x.numpy(), w.numpy()) if route.address else (x, w)
    with kernelserve.connect(**route.options()) as ks:
        yield lambda: ks.run("gemm", {"a": a, "b": b}, trans_b=True)["out"]


@contextmanager
def _asyncio(route: Route, x: Tensor, w: Tensor) -> Iterator[Work]:
    async def connect() -> Any:
        return await kernelserve.connect_async(**route.options()).__aenter__()

    async def call() -> Any:
        return (await ks.run("gemm", {"a": x.numpy(), "b": w.numpy()}, trans_b=True))["out"]

    loop = asyncio.new_event_loop()
    ks = loop.run_until_complete(connect())
    yield lambda: loop.run_until_complete(call())
    loop.run_until_complete(ks.close())
    loop.close()


@contextmanager
def _drop_in(route: Route, x: Tensor, w: Tensor) -> Iterator[Work]:
    with kernelserve.connect(**route.options()) as ks:
        yield partial(kernelserve.torch.linear, x, w, client=ks)


@contextmanager
def _kserve(route: Route, x: Tensor, w: Tensor) -> Iterator[Work]:
    def call() -> Any:
        inputs = [
            triton.InferInput(name, list(tensor.shape), "FP32").set_data_from_numpy(tensor.numpy())
            for name, tensor in (("a", x), ("b", w))
        ]
        return client.infer("gemm", inputs, parameters={"trans_b": True}).as_numpy("out")

    triton = importlib.import_module("tritonclient.grpc")
    tls = {"ssl": True, "root_certificates": str(route.pem)} if route.pem else {}
    with triton.InferenceServerClient(route.address, **tls) as client:
        yield call


def _output_of(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=60)
    if done.returncode != 0:
        raise ChildProcessError(done.stderr)
    return done.stdout


@contextmanager
def _command(route: Route, x: Tensor, w: Tensor) -> Iterator[Work]:
    def call() -> Any:
        _output_of(route.program, "run", "gemm", *words, "--attr=trans_b", f"--out={folder}/o.npy")
        return np.load(f"{folder}/o.npy", mmap_mode="c")

    words = [f"--server={route.address}", *([f"--tls-ca={route.pem}"] if route.pem else [])]
    with tempfile.TemporaryDirectory() as folder:
        for name, tensor in (("a", x), ("b", w)):
            np.save(f"{folder}/{name}.npy", tensor.numpy())
            words.append(f"{name}={folder}/{name}.npy")
        yield call


def _cpp_seconds(route: Route, rows: int, repeats: int) -> float:
    """That program checks its own result."""
    words = [f"--server={route.address}", f"--bytes={4 * WIDTH * rows}", f"--repeats={repeats}"]
    words += [f"--tls={route.pem}"] if route.pem else []
    return float(_output_of(route.program.with_name("kernelserve-transport"), "call", *words))


CALLS: dict[str, Callable[[Route, Tensor, Tensor], Any]] = {
    "Python": _python,
    "drop-in": _drop_in,
    "asyncio": _asyncio,
    "KServe": _kserve,
    "the command": _command,
}
IN_PROCESS = ("Python", "drop-in")
TO_A_SERVER = ("C++", *CALLS)


def time_call(interface: str, route: Route, rows: int, repeats: int) -> tuple[float, float]:
    """The median seconds of ours, and of PyTorch with the copies that the same tensors need."""

    def finished(work: Work) -> None:
        work()
        if x.is_cuda:
            torch.cuda.synchronize(x.device)

    def peer() -> Tensor:
        return (x.to(route.device) @ w.to(route.device).T).to(x.device)

    home = "cpu" if route.address else route.device
    x, w = torch.randn(rows, WIDTH, device=home), torch.randn(WIDTH, WIDTH, device=home)
    if interface == "C++":
        ours = _cpp_seconds(route, rows, repeats)
    else:
        with CALLS[interface](route, x, w) as call:
            out = call()
            out = out if isinstance(out, Tensor) else torch.tensor(out)
            torch.testing.assert_close(out, peer(), atol=1e-3, rtol=1e-3)
            ours = medians({"": partial(finished, call)}, repeats)[""]
    # Not in turns: PyTorch's threads would spin while ours works.
    return ours, medians({"": partial(finished, peer)}, repeats)[""]
