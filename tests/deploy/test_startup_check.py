"""A card that the tuned kernels have never run on."""

import json
import os
import signal

import kernelserve
from rig import serve, wait_until


def test_a_kernel_that_crashes_is_left_out_of_every_worker(tmp_path):
    def chosen():
        with kernelserve.connect(server.address) as ks:
            return ks.run("copy", {"x": [1, 2]}).kernel

    flags, variables = (
        ["--device", "cuda:0", "--log-format", "json"],
        {"STAND_IN_TUNED_KERNELS": "1"},
    )
    log = tmp_path / "log"
    with log.open("w") as file, serve(tmp_path, *flags, env=variables, stderr=file) as server:
        assert chosen() == "copy.sound"
        os.kill(server.first_worker, signal.SIGKILL)
        wait_until(lambda: json.loads((tmp_path / "ready").read_text())["restarts"], server.process)
        assert chosen() == "copy.sound"
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    (left_out,) = (line["message"] for line in lines if line["event"] == "left_out")
    assert left_out.startswith("copy.crashing is left out")
