"""The engine. Read `op.py`, `tape.py` and `tensor.py` first; the rest widens them."""

# Tensor's methods call the ops, and the ops return Tensors. Starting here resolves that circle.
from tinygrad_mlp.autograd import ops

__all__ = ["ops"]
