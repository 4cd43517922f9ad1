#!/usr/bin/env python3
"""Draw the allreduce figures of `yardstick.py --json`, with a panel for each scene."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import yardstick
from matplotlib.axes import Axes

TRANSPORTS = {"shm": "shared memory", "tcp": "TCP"}
STYLES: dict[str, dict[str, Any]] = {
    "tutti": {"color": "#c1121f", "linewidth": 2.5, "marker": "o", "zorder": 3},
    "tutti mapped": {"color": "#c1121f", "linestyle": "--", "zorder": 3},
    "Intel MPI": {"color": "#0072b2"},
    "Open MPI": {"color": "#009e73"},
    "UCC": {"color": "#e69f00"},
    "MPICH": {"color": "#8e6bb5"},
    "Gloo": {"color": "#777777"},
}


def best_peer(times: dict[str, float]) -> float:
    return min(us for name, us in times.items() if not name.startswith(("tutti", "floor")))


def draw(axes: Axes, scene: str, cells: list[dict[str, Any]]) -> None:
    for name, style in STYLES.items():
        timed = [cell for cell in cells if name in cell["us"]]
        speeds = [best_peer(cell["us"]) / cell["us"][name] for cell in timed]
        if timed:
            axes.plot([cell["bytes"] for cell in timed], speeds, label=name, **style)
    sizes = [cell["bytes"] for cell in cells]
    axes.set_title(f"{scene[3:]} ranks, {TRANSPORTS[scene[:3]]}")
    axes.set_xscale("log")
    axes.set_xticks(sizes, [yardstick.size_text(size) for size in sizes], rotation=45, ha="right")
    axes.minorticks_off()
    axes.grid(axis="y", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path, help="the yardstick's JSON")
    parser.add_argument("picture", type=Path, help="the file to write, such as allreduce.svg")
    args = parser.parse_args()

    scenes: dict[str, list[dict[str, Any]]] = {}
    for cell in json.loads(args.figures.read_text()):
        if cell["collective"] == "allreduce":
            scenes.setdefault(cell["scene"], []).append(cell)
    if not scenes:
        parser.error(f"{args.figures} has no figures for allreduce")

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "tutti"}
    figure = plt.figure(figsize=(0.5 + 2.6 * len(scenes), 3.6), layout="constrained")
    panels = figure.subplots(1, len(scenes), sharey=True, squeeze=False)[0]
    for axes, (scene, cells) in zip(panels, scenes.items(), strict=True):
        draw(axes, scene, cells)
    panels[0].set_ylim(bottom=0)
    panels[0].set_ylabel("speed, with the best peer's as 1")
    lines = {line.get_label(): line for axes in panels for line in axes.lines}
    figure.legend(handles=list(lines.values()), loc="outside upper center", ncols=7, frameon=False)
    figure.savefig(args.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
