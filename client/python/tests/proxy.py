"""A gRPC server in front of a real one, which records unary calls and spoils some on demand."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import grpc


class Proxy(grpc.GenericRpcHandler):
    def __init__(self, address):
        self.metadata = defaultdict(list)  # By method, of each call.
        self.is_serving = True
        self._faults = []
        self._channel = grpc.insecure_channel(address)
        self._server = grpc.server(ThreadPoolExecutor(4), [self])
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def spoil_runs(self, count, code, retry_ms=0, after_running=False):
        self._faults += [(grpc.StatusCode[code], retry_ms, after_running)] * count

    def service(self, details):
        name = details.method.rpartition("/")[2]
        metadata = dict(details.invocation_metadata)

        def forward(request, context):
            self.metadata[name].append(metadata)
            if name == "Check" and not self.is_serving:
                return b"\x08\x02"
            fault = self._faults.pop(0) if name == "Run" and self._faults else None
            if fault is None or fault[2]:
                session = [item for item in metadata.items() if item[0] == "kernelserve-session"]
                try:
                    reply = self._channel.unary_unary(details.method)(request, metadata=session)
                except grpc.RpcError as error:
                    context.abort(error.code(), error.details())
            if fault:
                context.set_trailing_metadata([("kernelserve-retry-after-ms", str(fault[1]))])
                context.abort(fault[0], "spoilt: 100% é")
            return reply

        return grpc.unary_unary_rpc_method_handler(forward)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.stop(None).wait()
        self._channel.close()
