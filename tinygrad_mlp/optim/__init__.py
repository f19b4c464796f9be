"""Optimisers and learning-rate schedules."""

from tinygrad_mlp.optim.base import Optimizer
from tinygrad_mlp.optim.methods import SGD, Adam, AdamW
from tinygrad_mlp.optim.schedules import Schedule, cosine, exponential, step_decay, warmup

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "Schedule", "cosine", "exponential", "step_decay", "warmup"]
