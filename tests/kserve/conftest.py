"""Stock clients of whichever `server` a test's module has."""

import csv
import os
import queue
import subprocess

import pytest
import tritonclient.grpc as triton
from inferring import tensors
from support import ROOT, tool

# Three windows of 50 requests, however unsteady. Not --request-count: perf_analyzer starts sending
# before it starts counting, and waits for ever for those that were answered in between.
WINDOWS = [
    "--measurement-mode=count_windows",
    "--measurement-request-count=50",
    "--stability-percentage=1000000",
]


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.address) as connected:
        yield connected


@pytest.fixture(params=["unary", "stream"])
def infer(request, client):
    answers = queue.Queue()

    def call(model, arrays, parameters):
        if request.param == "unary":
            return client.infer(model, tensors(arrays), parameters=parameters)
        client.async_stream_infer(model, tensors(arrays), parameters=parameters)
        result, error = answers.get(timeout=60)
        if error:
            raise error
        return result

    client.start_stream(lambda result, error: answers.put((result, error)))
    return call


@pytest.fixture
def perf_analyzer(server, client, tmp_path):
    home = ROOT / ".venv/perf_analyzer"
    program, report = tool(str(home / "bin/perf_analyzer")), tmp_path / "report.csv"

    def measure(model, *flags):
        def successes():
            return client.get_inference_statistics(model).model_stats[0].inference_count

        before, address = successes(), server.local if "system" in flags else server.address
        command = [program, "-i", "grpc", "-u", address, "-m", model, "-f", report, *flags]
        environment = {**os.environ, "LD_LIBRARY_PATH": str(home / "nvidia/cuda_runtime/lib")}
        subprocess.run([*command, *WINDOWS], env=environment, check=True, timeout=120)
        (row,) = csv.DictReader(report.read_text().splitlines())
        assert float(row["Inferences/Second"]) > 0
        assert successes() - before >= 50

    return measure
