"""Reverse-mode differentiation. Read `op.py`, `tape.py`, `tensor.py` and `runner.py`, in that order."""
