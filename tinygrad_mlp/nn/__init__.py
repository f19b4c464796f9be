"""Modules, the MLP and losses, all written with the engine's ops."""

from tinygrad_mlp.nn.activations import ACTIVATIONS
from tinygrad_mlp.nn.layers import Dropout, Embedding, Linear, Sequential
from tinygrad_mlp.nn.losses import binary_cross_entropy, cross_entropy, huber, likelihood_loss, mse, poisson
from tinygrad_mlp.nn.mlp import MLP
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.nn.normalization import BatchNorm, LayerNorm

__all__ = [
    "ACTIVATIONS",
    "MLP",
    "BatchNorm",
    "Dropout",
    "Embedding",
    "LayerNorm",
    "Linear",
    "Module",
    "Sequential",
    "binary_cross_entropy",
    "cross_entropy",
    "huber",
    "likelihood_loss",
    "mse",
    "poisson",
]
