"""What a run of `fit` measured."""

from dataclasses import dataclass, field
from typing import Any

from tinygrad_mlp.autograd.errors import require
from tinygrad_mlp.optim import Optimizer


@dataclass(repr=False)
class History:
    """One value an epoch. `loss` is the mean over the epoch's batches; the rest are taken at its end.

    `best_epoch`, counted from 0, is the one whose weights early stopping kept.
    `standardized` says which of "X" and "y" the model standardises; every value here is in raw units.
    Pass `optimizer` to `fit` or `save` to carry the run on.
    """

    optimizer: Optimizer = field(compare=False)
    loss: list[float] = field(default_factory=list)
    val_loss: list[float] = field(default_factory=list)
    metrics: dict[str, list[float]] = field(default_factory=dict)
    val_metrics: dict[str, list[float]] = field(default_factory=dict)
    best_epoch: int | None = None
    standardized: tuple[str, ...] = ()

    def curves(self) -> dict[str, list[float]]:
        """Every curve by name, as `pandas.DataFrame` takes them."""
        validated = {f"val_{name}": curve for name, curve in self.val_metrics.items()}
        every = {"loss": self.loss, "val_loss": self.val_loss, **self.metrics, **validated}
        return {name: curve for name, curve in every.items() if curve}

    def latest(self) -> str:
        return ", ".join(f"{name}={curve[-1]:.4g}" for name, curve in self.curves().items())

    def plot(self, path: Any = None) -> Any:
        """A matplotlib figure of the loss and each metric, also saved to `path` if given."""
        pyplot = require("matplotlib.pyplot", "plot")
        panels = {"loss": (self.loss, self.val_loss)}
        for name in self.metrics | self.val_metrics:
            panels[name] = self.metrics.get(name, []), self.val_metrics.get(name, [])
        figure, axes = pyplot.subplots(
            1, len(panels), figsize=(4.5 * len(panels), 3.4), squeeze=False, layout="constrained"
        )
        for panel, (name, curves) in zip(axes[0], panels.items(), strict=True):
            for curve, label, color in zip(curves, ("training", "validation"), ("C0", "C1"), strict=True):
                if curve:
                    panel.plot(curve, label=label, color=color, marker="." if len(curve) < 30 else "")
            if self.best_epoch is not None:
                panel.axvline(self.best_epoch, color="gray", linestyle=":", label="weights kept")
            panel.set_xlabel("epoch")
            panel.set_ylabel(name, parse_math=False)
            panel.xaxis.get_major_locator().set_params(integer=True)
            panel.legend()
        if path is not None:
            figure.savefig(path)
        # A notebook would show an open figure twice, and a loop that saves would pile them up.
        if path is not None or "inline" in pyplot.get_backend():
            pyplot.close(figure)
        return figure

    def __repr__(self) -> str:
        scaled = self.standardized and f"standardized {' and '.join(self.standardized)}"
        parts = [f"{len(self.loss)} epochs", self.latest(), scaled or ""]
        return f"History({', '.join(filter(None, parts))})"
