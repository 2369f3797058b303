"""Runs our kernels on PyTorch's tensors in this process, so that one method times both."""

from collections.abc import Mapping, Sequence
from typing import Any

import kernelserve
import torch

Attrs = Mapping[str, bool | int | float | str]


def open_device(device: str) -> tuple[Any, str]:
    """Gives a client, and a heading for its tables. It packs weights only once."""
    client = kernelserve.connect("local", device=device, trust_versions=True, untried_kernels=True)
    about = client.info()["device"]
    return client, f"benchmark on {device} ({about['name']}, {about['arch']})"


def configs(client: Any, op: str, kernel: str) -> list[str]:
    """Every "kernel:config" of a kernel."""
    kernels = (each for each in client.ops()[op]["kernels"] if each["name"] == kernel)
    return [f"{kernel}:{config}" for each in kernels for config in each["configs"]]


class Call:
    """One operator with its inputs and outputs. Calling it enqueues its launches."""

    def __init__(
        self,
        client: Any,
        op: str,
        inputs: Mapping[str, torch.Tensor],
        attrs: Attrs,
        kernel: str = "",
        out: torch.Tensor | None = None,
        outputs: Sequence[str] | None = None,
    ) -> None:
        self._client, self._op = client, op
        self._inputs = {name: tensor.contiguous() for name, tensor in inputs.items()}
        # Only a resident tensor can be changed in place.
        changed = {each["name"] for each in client.ops()[op]["inputs"] if each["in_place"]}
        self._inputs |= {name: client.put(inputs[name]) for name in changed & inputs.keys()}
        self._options = {"attrs": attrs, "kernel": kernel, "outputs": outputs}
        first = client.run(op, self._inputs, out=out, **self._options)
        self.kernel: str = first.kernel + (f":{first.config}" if first.config else "")
        self.flops, self.bytes, self.scratch_bytes = first.cost
        self.outputs = dict(first)

    def __call__(self) -> None:
        self._client.run(self._op, self._inputs, out=self.outputs, **self._options)

    def result(self, output: str = "out") -> torch.Tensor:
        """Runs once on poisoned outputs, waits, and returns one of them."""
        for tensor in self.outputs.values():
            tensor.reshape(-1).view(torch.uint8).fill_(0xFF)
        self()
        self._client.synchronize()
        return self.outputs[output]
