"""Holds what a container is given against the real program."""

import functools
import re

from rig import PROGRAM, run

# `serve` in rig.py overrides these two with loopback, so they are checked by their ports.
ADDRESSES = {"KERNELSERVE_LISTEN": "0.0.0.0:50051", "KERNELSERVE_METRICS_LISTEN": "0.0.0.0:9400"}


@functools.cache
def known_variables():
    flags = re.findall(r"^ +--([\w-]+)", run(PROGRAM, "serve", "--help"), re.M)
    return {"KERNELSERVE_" + flag.upper().replace("-", "_") for flag in flags}


def check_variables(variables):
    """The program would ignore a misspelt one in silence."""
    unknown = {name for name in variables if name.startswith("KERNELSERVE_")} - known_variables()
    assert not unknown, unknown
    assert ADDRESSES.items() <= variables.items(), variables
