"""The client of kernelserve, a gRPC server for GPU kernels.

with kernelserve.connect("localhost:50051") as ks:
    w = ks.put(weights)
    y = ks.run("gemm", {"a": x, "b": w}, trans_b=True)["out"]
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from kernelserve import checkpoints, ops
from kernelserve._async import AsyncClient, AsyncProgram, AsyncResidentTensor, connect_async
from kernelserve._client import Client
from kernelserve._default import connect, default_client
from kernelserve._errors import (
    Cancelled,
    DeadlineExceeded,
    Error,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
    Unauthenticated,
    Unavailable,
    Unimplemented,
)
from kernelserve._program import Program
from kernelserve._steps import Input, Launch, Result, Step, StepResult, Timing
from kernelserve._tensor import ResidentTensor
from kernelserve.sharing.segments import shared_array
from kernelserve.transport.progress import Progress

__version__ = "0.1.0"

__all__ = [
    "AsyncClient",
    "AsyncProgram",
    "AsyncResidentTensor",
    "Cancelled",
    "Client",
    "DeadlineExceeded",
    "Error",
    "Input",
    "InvalidArgument",
    "Launch",
    "NotFound",
    "Program",
    "Progress",
    "ResidentTensor",
    "ResourceExhausted",
    "Result",
    "Step",
    "StepResult",
    "Timing",
    "Unauthenticated",
    "Unavailable",
    "Unimplemented",
    "checkpoints",
    "connect",
    "connect_async",
    "default_client",
    "ops",
    "shared_array",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> ModuleType:
        """Imports PyTorch only for those who use `kernelserve.torch`."""
        if name == "torch":
            return importlib.import_module("kernelserve.torch")
        raise AttributeError(f"module 'kernelserve' has no attribute {name!r}")
