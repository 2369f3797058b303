"""The programs that these tests run, all on loopback."""

import functools
import os
import re
import subprocess
from contextlib import contextmanager

from support import PROGRAM, ROOT, Server

DEPLOY = ROOT / "deploy"
STAND_INS = PROGRAM.parents[1] / "tests/deploy/stand_ins"


def environment(**variables):
    """Holds none of the user's settings for kernelserve, proxies or clusters."""
    kept = ("PATH", "LD_LIBRARY_PATH", "ASAN_OPTIONS", "TSAN_OPTIONS", "UBSAN_OPTIONS")
    return {name: os.environ[name] for name in kept if name in os.environ} | variables


def attempt(*command, env=None, **options):
    options |= {"capture_output": True, "text": True, "timeout": 240}
    return subprocess.run(command, env=environment(**env or {}), **options)


def run(*command, **options):
    done = attempt(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@contextmanager
def background(*command):
    with subprocess.Popen(command, env=environment()) as process:
        try:
            yield process
        finally:
            process.kill()


def serve(folder, *flags, **variables):
    """A server whose cuda:N are the stand-in cards. The ports given here win over any variable."""
    ports = ["--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0"]
    libraries = os.pathsep.join(filter(None, [str(STAND_INS), os.environ.get("LD_LIBRARY_PATH")]))
    return Server(folder, *ports, *flags, LD_LIBRARY_PATH=libraries, **variables)


# `serve` overrides these two with loopback, so they are checked by their ports.
ADDRESSES = {"KERNELSERVE_LISTEN": "0.0.0.0:50051", "KERNELSERVE_METRICS_LISTEN": "0.0.0.0:9400"}


@functools.cache
def known_variables():
    flags = re.findall(r"^ +--([\w-]+)", run(PROGRAM, "serve", "--help"), re.M)
    return {"KERNELSERVE_" + flag.upper().replace("-", "_") for flag in flags}


def check_variables(variables):
    """Of a container. The program would ignore a misspelt one in silence."""
    unknown = {name for name in variables if name.startswith("KERNELSERVE_")} - known_variables()
    assert not unknown, unknown
    assert ADDRESSES.items() <= variables.items(), variables
