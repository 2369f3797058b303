"""A card that the tuned kernels have never run on."""

import os
import signal

import kernelserve
from rig import serve


def test_a_kernel_that_crashes_is_left_out_of_every_worker(tmp_path):
    def chosen():
        with kernelserve.connect(server.address) as ks:
            return ks.run("copy", {"x": [1, 2]}).kernel

    with serve(tmp_path, "--device", "cuda:0", STAND_IN_TUNED_KERNELS="1") as server:
        assert chosen() == "copy.sound"
        os.kill(server.pid, signal.SIGKILL)
        server.worker(restarts=1)
        assert chosen() == "copy.sound"
    (left_out,) = server.log("left_out")
    assert left_out["message"].startswith("copy.crashing is left out")
