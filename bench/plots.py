#!/usr/bin/env python3
"""Draws the plots of docs/benchmarks.md from what `compare.py --json` and `scale.py` have printed. Needs matplotlib."""

import argparse
import json
from pathlib import Path
from typing import Any

from common import ROOT, run
from matplotlib import pyplot

FOLDER = ROOT / "docs/plots"
MET, MISSED = "#2a7f62", "#c4622d"


def save(name: str) -> None:
    FOLDER.mkdir(exist_ok=True)
    pyplot.savefig(FOLDER / f"{name}.svg", bbox_inches="tight", metadata={"Date": None, "Creator": None})


def draw_ratios(report: dict[str, Any]) -> None:
    rows = report["rows"][::-1]
    _, axes = pyplot.subplots(figsize=(6.5, 0.36 * len(rows)))
    targets = [report["targets"][row["key"]] for row in rows]
    bars = axes.barh(
        [f"{row['key']}: {row['title']}" for row in rows],
        [row["ratio"] for row in rows],
        color=[MET if row["ratio"] >= target else MISSED for row, target in zip(rows, targets, strict=True)],
    )
    axes.bar_label(bars, fmt="%.2f", label_type="center", color="white")
    axes.scatter(targets, range(len(rows)), marker="|", s=300, color="black", label="target")
    axes.set_xlabel("Times the peer's median")
    axes.legend(frameon=False, loc="upper right")
    save("peers")


def draw_soak(soak: dict[str, Any]) -> None:
    _, axes = pyplot.subplots(figsize=(6.5, 2))
    samples = soak["mib"]
    axes.plot([soak["seconds"] / 60 * (i + 1) / len(samples) for i in range(len(samples))], samples, "o-", color=MET)
    axes.set(xlabel="Minutes", ylabel="Anonymous MiB", ylim=(0, 1.3 * max(samples)))
    save("soak")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("compare", type=Path)
    parser.add_argument("scale", type=Path)
    options = parser.parse_args()
    style = {"svg.fonttype": "none", "svg.hashsalt": "0", "axes.spines.top": False, "axes.spines.right": False}
    pyplot.rcParams.update(style)
    draw_ratios(json.loads(options.compare.read_text()))
    for line in options.scale.read_text().splitlines():
        if soak := json.loads(line).get("soak"):
            draw_soak(soak)
    return 0


if __name__ == "__main__":
    run(main)
