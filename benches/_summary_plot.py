"""Draws the summary table of docs/performance.md. Run it after changing that table."""

import importlib
import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
TICKS = [0.5, 1, 2, 5, 10, 20, 50, 100]
FASTER = "#0072b2"
SLOWER = "#d55e00"


def speedups() -> dict[str, list[float]]:
    """Each row's work and peer, with its one speed-up, or its lowest and its highest."""
    section = (DOCS / "performance.md").read_text().split("\n## Summary\n")[1].split("\n## ")[0]
    _titles, _rule, *rows = (line for line in section.splitlines() if line.startswith("|"))
    found = {}
    for row in rows:
        plain = re.sub(r"\[([^]]*)\]\(.*?\)", r"\1", row).replace("`", "")
        work, peer, speedup = (cell.strip() for cell in plain.split("|")[1:4])
        found[f"{work}, against {peer}"] = [float(x) for x in re.findall(r"([\d.]+)x", speedup)]
    return found


def draw() -> None:
    matplotlib = importlib.import_module("matplotlib")
    # Text stays text, and the file changes only where the figures do.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    rows = speedups()
    size = (9, 0.8 + 0.28 * len(rows))
    figure = importlib.import_module("matplotlib.figure").Figure(size, layout="constrained")
    axes = figure.subplots()
    for place, values in enumerate(rows.values()):
        colour = FASTER if min(values) >= 1 else SLOWER
        axes.plot(values, [place] * len(values), color=colour, marker="o", linewidth=3)
    axes.axvline(1, color="#555555", linewidth=1)
    axes.set_xscale("log")
    axes.set_xticks(TICKS, [f"{tick:g}x" for tick in TICKS])
    axes.minorticks_off()
    axes.set_xlabel("Speed-up; a bar spans the workloads")
    axes.set_yticks(range(len(rows)), list(rows))
    axes.invert_yaxis()
    axes.grid(color="#e8e8e8")
    axes.spines[["top", "right"]].set_visible(False)
    metadata = {"Date": None, "Creator": None, "Format": None, "Type": None}
    figure.savefig(DOCS / "speedups.svg", metadata=metadata)


if __name__ == "__main__":
    draw()
