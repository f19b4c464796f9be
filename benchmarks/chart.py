"""The one chart: how many times faster each interface is than its peer."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

FASTER, SLOWER = "#2a6fb0", "#e08a2e"


def draw(panels: dict[str, dict[str, float]], path: Path) -> None:
    """Each panel has a ratio for each label, or NaN for a row that failed."""
    columns = min(2, len(panels))
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(5.5 * columns, 2.3 * rows + 0.5), layout="constrained")
    values = [1, *(ratio for bars in panels.values() for ratio in bars.values())]
    low, high = np.nanmin(values) / 1.15, np.nanmax(values) * 1.7
    ticks = [x for x in (0.01, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100) if low <= x <= high]
    for place, (title, bars) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, columns, place, xscale="log", xlim=(low, high))
        for y, ratio in enumerate(bars.values()):
            axes.barh(y, ratio - 1, left=1, height=0.6, color=FASTER if ratio >= 1 else SLOWER)
            text = "failed" if np.isnan(ratio) else f"{ratio:.1f}×"
            axes.text(np.nanmax([ratio, 1]) * 1.04, y, text, va="center", fontsize=9)
        axes.axvline(1, color="grey", linewidth=0.8)
        axes.set_title(title, loc="left", fontsize=11)
        axes.set_xticks(ticks, [f"{x}×" for x in ticks])
        axes.set_yticks(range(len(bars)), list(bars))
        axes.set_ylim(len(bars) - 0.5, -0.5)
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle("A training step: times faster than the peer (log scale)")
    figure.savefig(path, dpi=130)
