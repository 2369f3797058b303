#!/usr/bin/env python3
"""Draws the README's table of speed-ups as docs/headlines.svg."""

import re
from html import escape
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ROW = re.compile(r"^\| ([^|]+) \| ([^|]+) \| ([0-9.]+)× \|$", re.MULTILINE)
WIDTH = 760
LABELS = 250  # Left of the bars.
LONGEST_BAR = 450
ROW_HEIGHT = 42
MARGIN = 34


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{attributes}>{escape(words.replace("`", ""))}</text>'


def draw(readme: str) -> str:
    rows = [(operator, peer, float(ratio)) for operator, peer, ratio in ROW.findall(readme)]
    unit = LONGEST_BAR / max(ratio for _, _, ratio in rows)
    height = MARGIN + ROW_HEIGHT * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}"'
        ' font-family="sans-serif" font-size="14" fill="#1f2328">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for index, (operator, peer, ratio) in enumerate(rows):
        top = MARGIN + ROW_HEIGHT * index
        length = unit * ratio
        parts += [
            _text(LABELS - 10, top + 12, operator, ' text-anchor="end"'),
            _text(LABELS - 10, top + 28, peer, ' text-anchor="end" font-size="12" fill="#59636e"'),
            f'<rect x="{LABELS}" y="{top + 2}" width="{length:.0f}" height="26" fill="#2f6fb7"/>',
            _text(LABELS + max(length, unit) + 8, top + 20, f"{ratio:.2f}×"),
        ]
    level = LABELS + unit
    parts += [
        f'<path d="M{level:.0f} 24V{height}" stroke="#1f2328" stroke-dasharray="4 3"/>',
        _text(level, 17, "the peer's speed on an H100", ' text-anchor="middle"'),
        "</svg>\n",
    ]
    return "\n".join(parts)


if __name__ == "__main__":
    chart = draw((ROOT / "README.md").read_text(encoding="utf-8"))
    (ROOT / "docs" / "headlines.svg").write_text(chart, encoding="utf-8")
