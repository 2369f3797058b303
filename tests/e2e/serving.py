"""The programs that these tests build, and plain gRPC calls that nothing retries."""

import grpc
import numpy as np
from google.protobuf import json_format
from kernelserve import _wire
from support import PROGRAM

FAKE = PROGRAM.with_name("kernelserve-fake-server")
LIBRARIES = PROGRAM.parents[1] / "lib"
PROBE = LIBRARIES / "libprobe_plugin.so"
TIMEOUT = 60


class Caller:
    def __init__(self, worker):
        address = worker["listen"] or "unix:" + worker["socket"]
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        self._channel = grpc.insecure_channel(address, options)

    def start(self, method, fields, metadata=()):
        request = json_format.ParseDict(fields, _wire.message(f"{method}Request"))
        call = self._channel.unary_unary(
            f"/kernelserve.v1.KernelServe/{method}",
            response_deserializer=lambda data: _wire.decode(f"{method}Response", data),
        )
        return call.future(request.SerializeToString(), TIMEOUT, metadata)

    def iota(self, n=3, **attrs):
        """A call of the fake operator, whose attributes can make it fault or hang."""
        values = {name: {"string_value": str(value)} for name, value in (attrs | {"n": n}).items()}
        return self.start("Run", {"steps": [{"op": "iota", "attrs": values}]})

    def works(self):
        _, payloads = self.iota().result()
        return np.frombuffer(payloads[0], np.int32).tolist() == [0, 1, 2]

    def usage(self):
        return self.start("ServerInfo", {}).result()[0].usage
