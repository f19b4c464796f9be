"""Hand against auto: check gradients written by hand, and say which line is wrong, why, and what mends it."""

from tinygrad_mlp.check.comparison import compare
from tinygrad_mlp.check.layer import compare_layer
from tinygrad_mlp.check.mlp import compare_mlp
from tinygrad_mlp.check.report import Cause, Location, Mistake, Report, Row
from tinygrad_mlp.check.script import compare_training

__all__ = [
    "Cause",
    "Location",
    "Mistake",
    "Report",
    "Row",
    "compare",
    "compare_layer",
    "compare_mlp",
    "compare_training",
]
