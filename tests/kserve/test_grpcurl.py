"""grpcurl, which knows the services only by reflection."""

import json
import os
import re
import shutil
import subprocess

import pytest
from support import ROOT, Server


def test_the_manuals_commands_work(tmp_path):
    path = os.pathsep.join([str(ROOT / ".tools/bin"), os.environ["PATH"]])
    if not shutil.which("grpcurl", path=path):
        assert "CI" not in os.environ
        pytest.skip("grpcurl is not installed; run scripts/setup.sh test")
    manual = (ROOT / "docs/protocol.md").read_text()
    script = re.search(r"```sh\n(grpcurl.*?)```", manual, re.DOTALL)[1]
    with Server(tmp_path) as server:
        described, health, run, listed = (
            subprocess.check_output(
                ["sh", "-c", "grpcurl " + arguments.replace("127.0.0.1:50051", server.address)],
                env={**os.environ, "PATH": path},
                text=True,
                timeout=60,
            )
            for arguments in [*script.split("grpcurl ")[1:], "-plaintext 127.0.0.1:50051 list"]
        )
    assert "rpc RunStream" in described
    assert json.loads(health) == {"status": "SERVING"}
    assert json.loads(run)["payloads"] == ["AAAwQQ=="]
    assert json.loads(run)["steps"][0]["kernel"].startswith("gemm.")
    assert "inference.GRPCInferenceService" in listed.split()
