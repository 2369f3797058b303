"""Servers that a benchmark starts for itself."""

import json
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

START_SECONDS = 120


def make_certificate(folder: str) -> Path:
    """One file with a key, and its self-signed certificate for 127.0.0.1."""
    new = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=bench"
    new += " -addext subjectAltName=IP:127.0.0.1 -keyout -"
    pem = Path(folder, "pem")
    pem.write_bytes(subprocess.run(new.split(), check=True, capture_output=True).stdout)
    return pem


@contextmanager
def serving(program: str, pem: Path | None, *flags: str) -> Iterator[dict[str, Any]]:
    """Gives the line of the server's ready file."""
    with tempfile.TemporaryDirectory() as folder:
        ready = Path(folder, "ready")
        command = [program, "serve", "--listen=127.0.0.1:0", "--metrics-listen=off", *flags]
        command += [f"--ready-file={ready}", "--log-calls=none"]
        command += [f"--tls-cert={pem}", f"--tls-key={pem}"] if pem else []
        with subprocess.Popen(command) as process:
            try:
                end = time.monotonic() + START_SECONDS
                while not ready.exists():
                    if process.poll() is not None or time.monotonic() > end:
                        raise ChildProcessError("the server did not start")
                    time.sleep(0.05)
                yield json.loads(ready.read_text())
            finally:
                process.terminate()
