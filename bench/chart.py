"""Draws each backend's share of the floor's speed, from the --json file of time_kernels.py. It needs matplotlib.

    python chart.py kernels.json kernels.svg

Each group gets a panel: of lines if its names differ only in a size at their end, else of bars.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

Shares = dict[str, dict[str, float]]  # By backend, then by workload.
COLUMNS = 2


def draw_lines(panel: Any, shares: Shares) -> None:
    for backend, by_name in shares.items():
        points = sorted((int(name.rpartition("_")[2]), share) for name, share in by_name.items())
        panel.plot(*zip(*points, strict=True), marker=".", label=backend)
    panel.set_xscale("log", base=2)
    panel.set(ylim=(0, 110), xlabel="row length", ylabel="% of the floor's speed")


def draw_bars(panel: Any, shares: Shares, names: list[str]) -> None:
    height = 0.8 / len(shares)
    for k, (backend, by_name) in enumerate(shares.items()):
        places = [names.index(name) + (k + 0.5) * height - 0.4 for name in by_name]
        panel.barh(places, list(by_name.values()), height, label=backend)
    panel.set_yticks(range(len(names)), names)
    panel.set(xlim=(0, 110), xlabel="% of the floor's speed")
    panel.invert_yaxis()


def draw(rows: dict[str, Any]) -> Figure:
    groups = list(dict.fromkeys(row["group"] for row in rows.values()))
    lines = -(-len(groups) // COLUMNS)
    figure = Figure(figsize=(11, 2.6 * lines), layout="constrained")
    for number, group in enumerate(groups, 1):
        names = [name for name, row in rows.items() if row["group"] == group]
        shares: Shares = {}
        for name in names:
            for backend, us in rows[name]["us"].items():
                shares.setdefault(backend, {})[name] = 100 * rows[name]["floor"] / us
        panel = figure.add_subplot(lines, COLUMNS, number, title=group)
        if all(name.removeprefix(f"{group}_").isdigit() for name in names):
            draw_lines(panel, shares)
        else:
            draw_bars(panel, shares, names)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    matplotlib.rcParams["svg.fonttype"] = "none"  # Text, not outlines.
    draw(json.loads(options.results.read_text())).savefig(options.picture)


if __name__ == "__main__":
    main()
