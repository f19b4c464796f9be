"""Hand, auto and their difference, side by side."""

from typing import Any

import numpy as np

from tinygrad_mlp.autograd.errors import require
from tinygrad_mlp.check.claims import Array
from tinygrad_mlp.check.rounding import largest


def heat_maps(rows: list[tuple[str, Array, Array]]) -> Any:
    """A figure with a line for each `(name, hand, auto)`. Hand and auto share their colour scale."""
    if not rows:
        raise ValueError("No gradient was checked, so there is nothing to plot.")
    pyplot = require("matplotlib.pyplot", "plot")
    figure, grid = pyplot.subplots(
        len(rows), 3, figsize=(10, 2.3 * len(rows)), squeeze=False, layout="constrained"
    )
    colours = pyplot.get_cmap("RdBu_r").with_extremes(bad="black")
    for axes, (name, hand, auto) in zip(grid, rows, strict=True):
        shared = max(largest(hand), largest(auto))
        panels = [("hand", hand, shared), ("auto", auto, shared)]
        if hand.shape == auto.shape:
            panels.append(("hand − auto", hand - auto, largest(hand - auto)))
        else:
            axes[2].set_axis_off()
            axes[2].text(0.5, 0.5, f"shapes differ:\n{hand.shape} and {auto.shape}", ha="center", va="center")
        for ax, (title, values, limit) in zip(axes, panels, strict=False):
            matrix = (
                values.reshape(len(values), -1) if values.ndim > 1 and values.size else values.reshape(1, -1)
            )
            limit = limit or 1.0
            image = ax.imshow(np.asarray(matrix, float), colours, vmin=-limit, vmax=limit, aspect="auto")
            ax.set_title(f"{name}: {title}", parse_math=False, fontsize=10)
            ax.locator_params(integer=True, min_n_ticks=1)
            figure.colorbar(image, ax=ax)
    return figure
