"""Which line is wrong, and what mends it: edit a copy of the person's code until its gradients pass."""

from tinygrad_mlp.check.mending.telling import mend

__all__ = ["mend"]
