#!/usr/bin/env python3
"""Times small calls of the Python client against a running server, beside a bare grpcio echo."""

import argparse
import time

import kernelserve
import numpy as np

from python_timing import Work, bare_echo, medians, through_grpcio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", help="HOST:PORT or unix:PATH; by default $KERNELSERVE_SERVER")
    parser.add_argument("--repeats", type=int, default=2000)
    args = parser.parse_args()

    with kernelserve.connect(args.server) as ks:
        x = np.ones((16, 16), np.float32)
        resident = ks.put(x)
        plain = kernelserve.connect(through_grpcio(ks.address), session=ks.session)
        inputs = {"a": resident, "b": resident}
        works: dict[str, Work] = {
            "bare grpcio echo": bare_echo(ks.address),
            "16³ GEMM, resident inputs": lambda: ks.run("gemm", inputs),
            "the same through grpcio": lambda: plain.run("gemm", inputs),
            "16³ GEMM, arrays": lambda: ks.run("gemm", {"a": x, "b": x}),
        }
        result = ks.run("gemm", {"a": resident, "b": x})
        if not (result["out"] == 16).all():
            raise SystemExit("the product is wrong")
        print(f"{result.kernel} on {ks.info()['device']['name']}; µs a call")
        print(f"{'':28}{'median':>8}{'mean CPU':>12}")
        for name, work in works.items():
            elapsed = medians({name: work}, args.repeats)[name]
            # Over many calls, so that grpcio's own threads are counted too.
            start = time.process_time()
            for _ in range(args.repeats):
                work()
            busy = (time.process_time() - start) / args.repeats
            print(f"{name:28}{elapsed * 1e6:8.0f}{busy * 1e6:12.0f}")


if __name__ == "__main__":
    main()
