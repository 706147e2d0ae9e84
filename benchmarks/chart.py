"""Draws the README's chart from the first table of docs/performance.md, so that the two cannot disagree."""

from __future__ import annotations

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
_ROW = re.compile(r"\| (.+?)(?: [†‡])? \| (.+?) \| \*\*×([\d.]+)\*\* \| ([\d.]+) to ([\d.]+) \|")


def main() -> None:
    table = (DOCS / "performance.md").read_text().split("\n## ")[1]
    rows = [
        (f"{work}\nbeside {peer}".replace("`", ""), *map(float, ratios)) for work, peer, *ratios in _ROW.findall(table)
    ]
    labels, ratios, lows, highs = zip(*reversed(rows), strict=True)
    figure = Figure(figsize=(8, 0.55 * len(rows) + 0.8), dpi=110, layout="constrained")
    axes = figure.subplots()
    axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color="#2b6cb0", height=0.6)
    axes.hlines(labels, lows, highs, color="black", linewidth=1)
    axes.axvline(1, color="#c53030", linewidth=1)
    for position, (ratio, high) in enumerate(zip(ratios, highs, strict=True)):
        end = max(high, 1), position
        axes.annotate(f"×{ratio:g}", end, (5, 0), textcoords="offset points", va="center", weight="bold")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("×{x:g}")
    axes.set(xlabel="times as fast as the peer, on two CPU cores", xlim=(min(lows) * 0.8, max(highs) * 1.6))
    axes.tick_params(labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "images" / "speed.png")


if __name__ == "__main__":
    main()
