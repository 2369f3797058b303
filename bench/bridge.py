"""Runs kernelserve's kernels on PyTorch tensors in this process, through bridge.cc."""

import ctypes
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

Attrs = Mapping[str, bool | int | float | str]

DTYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
    "e8m0": torch.uint8,
    "i32": torch.int32,
    "i64": torch.int64,
    "u8": torch.uint8,
    "bool": torch.bool,
}


class BridgeError(RuntimeError):
    """An error status from the library."""


class Bridge:
    """Opens one device. A GPU's stream becomes PyTorch's current one."""

    def __init__(self, build: Path, device: str = "cuda:0") -> None:
        self.device = device
        self._library = ctypes.CDLL(str(build.resolve() / "lib" / "libkernelserve_bench.so"))
        self._library.KernelserveCommand.restype = ctypes.c_char_p
        self._library.KernelserveLaunch.restype = ctypes.c_char_p
        self._library.KernelserveLaunch.argtypes = [ctypes.c_size_t]
        opened = self.command("open", device=device)
        self.heading = f"benchmark on {device} ({opened['name']}, {opened['arch']})"
        if device != "cpu":
            torch.cuda.set_stream(torch.cuda.ExternalStream(opened["stream"]))

    def command(self, name: str, /, **request: object) -> dict[str, Any]:
        text = self._library.KernelserveCommand(name.encode(), json.dumps(request).encode())
        reply: dict[str, Any] = json.loads(text)
        if "error" in reply:
            raise BridgeError(reply["error"])
        return reply

    def launch(self, call: int) -> None:
        error = self._library.KernelserveLaunch(call)
        if error is not None:
            raise BridgeError(error.decode())

    def configs(self, op: str, kernel: str) -> list[str]:
        """Every "kernel:config" of a kernel."""
        name = kernel if "." in kernel else f"{op}.{kernel}"
        return [f"{name}:{config}" for config in self.command("kernels", op=op).get(name, [])]


def _poisoned(size: int, device: str) -> torch.Tensor:
    return torch.full((size,), 0xFF, dtype=torch.uint8, device=device)


class Call:
    """One planned operator with its buffers. Calling it enqueues a launch."""

    def __init__(
        self,
        bridge: Bridge,
        op: str,
        inputs: Mapping[str, torch.Tensor],
        attrs: Attrs,
        kernel: str = "",
        outputs: Sequence[str] = (),
        workspace_limit: int = 1 << 62,
        out: torch.Tensor | None = None,
    ) -> None:
        self._bridge = bridge
        self._inputs = {name: tensor.contiguous() for name, tensor in inputs.items()}
        described = {
            name: {"dtype": str(t.dtype), "shape": list(t.shape), "address": t.data_ptr()}
            for name, t in self._inputs.items()
        }
        plan = bridge.command(
            "plan",
            op=op,
            inputs=described,
            attrs=dict(attrs),
            kernel=kernel,
            outputs=list(outputs),
            workspace_limit=workspace_limit,
        )
        self._id: int = plan["call"]
        self.kernel: str = plan["kernel"]
        self.flops: float = plan["flops"]
        self.bytes: float = plan["bytes"]
        self.workspace = _poisoned(plan["workspace_bytes"], bridge.device)
        self._packed = _poisoned(plan["packed_bytes"], bridge.device)
        self.outputs = {
            name: torch.empty(spec["shape"], dtype=DTYPES[spec["dtype"]], device=bridge.device)
            for name, spec in plan["outputs"].items()
        }
        if out is not None:
            self.outputs["out"] = out
        for output in self.outputs.values():
            output.reshape(-1).view(torch.uint8).fill_(0xFF)
        bridge.command(
            "bind",
            call=self._id,
            outputs={name: tensor.data_ptr() for name, tensor in self.outputs.items()},
            workspace=self.workspace.data_ptr(),
            packed=self._packed.data_ptr(),
        )

    def __call__(self) -> None:
        self._bridge.launch(self._id)

    def result(self, output: str = "out") -> torch.Tensor:
        """Runs once, waits, and returns one output."""
        self()
        self._bridge.command("finish", call=self._id)
        return self.outputs[output]
