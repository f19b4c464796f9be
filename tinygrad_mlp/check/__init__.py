"""Hand against auto: check gradients written by hand, and say which step is wrong and why."""

from tinygrad_mlp.check.comparison import compare
from tinygrad_mlp.check.mlp import compare_mlp
from tinygrad_mlp.check.report import Cause, Report, Row

__all__ = ["Cause", "Report", "Row", "compare", "compare_mlp"]
