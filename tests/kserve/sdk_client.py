"""Calls the server at the given address through KServe's own SDK, and checks the answers.

It is a program of its own because the SDK and tritonclient define the same protobuf messages.
"""

import asyncio
import sys

import numpy as np
from kserve import InferenceGRPCClient, InferInput, InferRequest
from kserve.protocol.infer_type import RequestedOutput


async def check(client):
    assert await client.is_server_ready() and await client.is_model_ready("gemm")
    for dtype, datatype in [(np.float32, "FP32"), (np.float16, "FP16")]:
        a, b = np.arange(6, dtype=dtype).reshape(2, 3), np.ones((4, 3), dtype)
        inputs = [InferInput("a", [2, 3], datatype, a), InferInput("b", [4, 3], datatype)]
        inputs[1].set_data_from_numpy(b)
        parameters = {"trans_b": True, "binary_data_output": True}
        outputs = [RequestedOutput("out", {"binary_data": True})]
        request = InferRequest("gemm", inputs, parameters=parameters, request_outputs=outputs)
        np.testing.assert_array_equal((await client.infer(request)).outputs[0].as_numpy(), a @ b.T)
    listed = InferRequest("relu", [InferInput("x", [2], "FP32", [-1.0, 2.0])])
    assert (await client.infer(listed)).outputs[0].as_numpy().tolist() == [0, 2]


async def main():
    async with InferenceGRPCClient(sys.argv[1]) as client:
        await check(client)


asyncio.run(main())
