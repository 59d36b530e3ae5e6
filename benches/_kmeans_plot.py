"""Draws the objective that each k-means reaches against the time that it takes."""

import importlib
from collections.abc import Mapping, Sequence
from pathlib import Path

PATH = Path(__file__).parents[1] / "docs/kmeans-objective.svg"
# Told apart by their markers as well as their colours.
STYLES = {
    "rowfeed": ("#0072b2", "o"),
    "Faiss": ("#d55e00", "s"),
    "scikit-learn": ("#009e73", "^"),
    "oneDAL": ("#e69f00", "v"),
    "SuperKMeans": ("#cc79a7", "D"),
}

# For each library, the seconds and the objective of fits of more and more iterations.
Curves = Mapping[str, Sequence[tuple[float, float]]]


def draw(panels: Mapping[str, Curves]) -> None:
    matplotlib = importlib.import_module("matplotlib")
    # Text stays text, and the file changes only where the figures do.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure = importlib.import_module("matplotlib.figure").Figure((8, 5.6), layout="constrained")
    for axes, (title, curves) in zip(figure.subplots(2, 2).flat, panels.items(), strict=True):
        best = min(objective for curve in curves.values() for _, objective in curve)
        for name, curve in curves.items():
            colour, marker = STYLES[name]
            seconds = [seconds for seconds, _ in curve]
            excess = [100 * (objective / best - 1) for _, objective in curve]
            axes.plot(seconds, excess, color=colour, marker=marker, markersize=4, label=name)
        axes.set_title(title, loc="left", fontweight="bold")
        axes.set_xlim(left=0)
        axes.grid(color="#e8e8e8")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=len(STYLES))
    figure.supxlabel("Seconds for a whole fit; each mark has more iterations", fontsize=9)
    figure.supylabel("Objective, % above the best reached", fontsize=9)
    figure.savefig(PATH, metadata={"Date": None, "Creator": None, "Format": None, "Type": None})
