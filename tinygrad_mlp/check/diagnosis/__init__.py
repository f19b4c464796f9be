"""Why a gradient is wrong: find the known mistake that reproduces it."""

from tinygrad_mlp.check.diagnosis.findings import diagnose

__all__ = ["diagnose"]
