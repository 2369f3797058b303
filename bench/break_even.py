#!/usr/bin/env python3
"""Calculates the tables of docs/performance/break-even.md from the measurements in the docs."""

import argparse
import re
from pathlib import Path
from typing import NamedTuple

DOCS = Path(__file__).resolve().parents[1] / "docs"
PAGE = DOCS / "performance/break-even.md"
BF16, F32 = 2, 4


class Problem(NamedTuple):
    name: str
    kernel_us: float
    flops: int
    bytes_up: int
    bytes_down: int


def cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.strip("|").split("|")]


def figure(page: str, row: str, column: str = "µs") -> float:
    """From the first table with that column, and a row that starts with those cells."""
    for table in re.findall(r"(?:^\|.*\n)+", (DOCS / page).read_text(), re.MULTILINE):
        header, *rows = map(cells, table.splitlines())
        for found in rows:
            if column in header and found[: len(cells(row))] == cells(row):
                return float(found[header.index(column)])
    raise SystemExit(f"docs/{page} has no table with the row {row!r} and the column {column!r}")


def links() -> dict[str, tuple[float, float]]:
    """GB/s to the server and back."""
    page = "performance/python.md"
    up, down = (figure(page, row, "GB/s") for row in ("`put`", "`numpy(out=)`"))
    text = (DOCS / "performance/transport.md").read_text()
    shared = re.search(r"`shared`.*?\| ([\d.]+) and ([\d.]+) GB/s", text)
    if not shared:
        raise SystemExit("docs/performance/transport.md gives no rates for shared memory")
    return {
        "1 Gb/s": (0.125, 0.125),
        "10 Gb/s": (1.25, 1.25),
        "loopback": (up, down),
        "shared memory": (float(shared[1]), float(shared[2])),
        "CUDA IPC": (float("inf"), float("inf")),
    }


def gemm(m: int, n: int, k: int, resident: bool) -> Problem:
    shape = f"{m}×{n}×{k}"
    name = f"GEMM {shape}, {'resident weights' if resident else 'both factors sent'}"
    up = m * k + (0 if resident else n * k)
    return Problem(name, figure("performance.md", shape), 2 * m * n * k, BF16 * up, BF16 * m * n)


def grouped(layer: str) -> Problem:
    t, n, k, us = (figure("performance/gemm.md", layer, name) for name in ("T", "N", "K", "µs"))
    sizes = (2 * t * n * k, BF16 * t * k, BF16 * t * n)
    return Problem(f"Grouped GEMM, {layer}", us, *map(int, sizes))


def prefill(s: int, d: int) -> Problem:
    elements = 4 * 8 * s * d  # B=4 and H=8.
    us = figure("performance/attention.md", f"{s} | {d} | causal")
    name = f"Attention, S={s}, D={d}, causal"
    return Problem(name, us, 2 * s * elements, 3 * BF16 * elements, BF16 * elements)


def decode(batch: int, keys: int) -> Problem:
    queries, new_tokens = batch * 32 * 128, 2 * batch * 8 * 128  # 32 heads and 8 KV heads.
    us = figure("performance/attention.md", f"B={batch}, {keys} keys, pages of 16")
    name = f"Decode, B={batch}, {keys} resident keys"
    return Problem(name, us, 4 * keys * queries, BF16 * (queries + new_tokens), BF16 * queries)


def trimul(n: int) -> Problem:
    elements = n * n * 128  # D=H=128.
    us = figure("performance/trimul.md", str(n), "outgoing µs")
    flops = 2 * elements * (6 * 128 + n)  # Six projections, and the contraction.
    return Problem(f"TriMul, N={n}", us, flops, BF16 * elements + n * n, BF16 * elements)


def add() -> Problem:
    size = 32 << 20
    us = figure("performance.md", "32M float32")
    return Problem("`add` of 32M f32", us, size, 2 * F32 * size, F32 * size)


def rounded(value: float) -> str:
    return f"{float(f'{value:.2g}'):.5f}".rstrip("0").rstrip(".")


def tables() -> list[str]:
    problems = [
        gemm(8192, 8192, 8192, resident=False),
        gemm(4096, 4096, 14336, resident=True),
        gemm(16, 14336, 4096, resident=True),
        *map(grouped, ["Mixtral", "Qwen3-30B decode"]),
        prefill(1024, 128),
        prefill(8192, 128),
        decode(32, 8192),
        *map(trimul, [512, 1024]),
        add(),
    ]
    rates, call_us = links(), figure("performance/python.md", "Resident inputs")
    times = [["problem", "MB up", "MB down", *rates]]
    speeds = [["problem", *rates]]
    for p in problems:
        seconds = [
            (p.kernel_us + call_us) / 1e6 + (p.bytes_up / up + p.bytes_down / down) / 1e9
            for up, down in rates.values()
        ]
        sizes = (p.bytes_up / 1e6, p.bytes_down / 1e6)
        times.append([p.name, *map(rounded, sizes), *(rounded(s * 1e3) for s in seconds)])
        speeds.append([p.name, *(rounded(p.flops / s / 1e12) for s in seconds)])

    def table(rows: list[list[str]]) -> str:
        lines = [f"| {' | '.join(row)} |\n" for row in rows]
        return "".join([lines[0], "|---" * len(rows[0]) + "|\n", *lines[1:]])

    return [table(times), table(speeds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if the page is out of date")
    args = parser.parse_args()
    old, fresh = PAGE.read_text(), iter(tables())
    new = re.sub(r"^\| problem .*\n(?:\|.*\n)*", lambda _: next(fresh), old, flags=re.MULTILINE)
    if new != old:
        if args.check:
            raise SystemExit(f"{PAGE} is out of date; run bench/break_even.py")
        PAGE.write_text(new)


if __name__ == "__main__":
    main()
