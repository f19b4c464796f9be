"""The one chart: how many times faster each interface is than its peer."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

MET, MISSED = "#2a6fb0", "#e08a2e"
TARGET = {"marker": "|", "markersize": 15, "markeredgewidth": 2, "color": "black", "linestyle": ""}


class Bar(NamedTuple):
    name: str
    ratio: float  # NaN for a failed row
    target: float


def draw(panels: dict[str, list[Bar]], path: Path) -> None:
    columns = min(2, len(panels))
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(5.5 * columns, 2.6 * rows + 0.8), layout="constrained")
    values = [x for bars in panels.values() for bar in bars for x in (bar.ratio, bar.target, 1)]
    low, high = np.nanmin(values) / 1.3, np.nanmax(values) * 1.3
    ticks = [x for x in (0.01, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100) if low <= x <= high]
    for place, (title, bars) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, columns, place, xscale="log", xlim=(low, high))
        for y, (_, ratio, target) in enumerate(bars):
            axes.barh(y, ratio - 1, left=1, height=0.6, color=MET if ratio >= target else MISSED)
            axes.plot(target, y, **TARGET)
        labels = [f"{name}: " + ("failed" if np.isnan(ratio) else f"{ratio:.2f}×") for name, ratio, _ in bars]
        axes.axvline(1, color="grey", linewidth=0.8)
        axes.set_title(title, loc="left", fontsize=11)
        axes.set_xticks(ticks, [f"{x}×" for x in ticks])
        axes.set_yticks(range(len(bars)), labels)
        axes.set_ylim(len(bars) - 0.5, -0.5)
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle("Training step: times faster than the peer (log scale)")
    keys = [Patch(color=MET), Patch(color=MISSED), Line2D([], [], **TARGET)]
    figure.legend(keys, ["met", "missed", "target"], loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=130)
