"""One layer's experts, spread over servers. Each holds a shard from kernelserve-convert-experts."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

import kernelserve

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("x", help="a .npy file of the tokens [T,H], after the layer's norm")
parser.add_argument("servers", nargs="+", help="their addresses, in the order of their shards")
parser.add_argument("--experts", type=int, required=True, help="how many the layer has in all")
parser.add_argument("--layer", type=int, default=0)
parser.add_argument("--dtype", default="bfloat16", help="that of the models, as NumPy names it")
parser.add_argument("--out", default="out.npy")
options = parser.parse_args()
x, count = np.load(options.x).astype(options.dtype), len(options.servers)

with ExitStack() as stack:
    clients = [stack.enter_context(kernelserve.connect(address)) for address in options.servers]
    route = clients[0].model(f"router-{options.layer}")(x=x)
    if (chosen := route["ids"].max(initial=0)) >= options.experts:  # No shard would take it.
        parser.error(f"--experts is {options.experts}, but the router chose expert {chosen}")

    def share(shard: int) -> NDArray[Any]:
        """A server numbers its own experts from 0, and gets -1 for the others."""
        first, end = (options.experts * index // count for index in (shard, shard + 1))
        ids = np.where((route["ids"] >= first) & (route["ids"] < end), route["ids"] - first, -1)
        experts = clients[shard].model(f"experts-{options.layer}")
        return np.asarray(experts(x=x, ids=ids, weights=route["weights"])["out"], np.float32)

    with ThreadPoolExecutor(count) as threads:
        np.save(options.out, sum(threads.map(share, range(count))))
print(f"Added the results of {count} shards for {len(x)} tokens, in {options.out}")
