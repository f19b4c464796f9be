"""The tape for people to read: as a derivation in NumPy and LaTeX, and as a picture."""

from tinygrad_mlp.explain.derivation import Derivation, derive
from tinygrad_mlp.explain.picture import Picture, draw

__all__ = ["Derivation", "Picture", "derive", "draw"]
