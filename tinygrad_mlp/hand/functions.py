"""The network's functions, each with its derivative."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]


def floats(x: ArrayLike) -> Array:
    array = np.asarray(x)
    return array if array.dtype.kind == "f" else array.astype(np.float64)


def sigmoid(z: ArrayLike) -> Array:
    """`σ(z) = 1 / (1 + exp(-z))`, entry by entry.

    >>> sigmoid([-800, 0, 800])
    array([0. , 0.5, 1. ])
    """
    z = floats(z)
    # For negative z, both halves of the fraction are multiplied by exp(z), so that neither overflows.
    return floats(np.exp(np.minimum(z, 0)) / (1 + np.exp(-np.abs(z))))


def sigmoid_prime(z: ArrayLike) -> Array:
    """`σ'(z) = σ(z) (1 - σ(z))`. It takes `z`, not the activation.

    >>> sigmoid_prime([0.0])
    array([0.25])
    """
    a = sigmoid(z)
    return floats(a * (1 - a))


def softmax(A: ArrayLike) -> Array:
    """`P_i = exp(a_i) / Σ_j exp(a_j)`, for a vector or for each column of a (K, m) matrix.

    >>> softmax([[0.0, 1000.0], [0.0, 0.0]])
    array([[0.5, 1. ],
           [0.5, 0. ]])
    """
    A = floats(A)
    E = np.exp(A - A.max(axis=0))  # a common factor cancels, and this one prevents overflow
    return floats(E / E.sum(axis=0))


def softmax_jacobian(p: ArrayLike) -> Array:
    """`∂P/∂a = diag(P) - P Pᵀ`, of shape (K, K), from one example's probabilities, (K,) or (K, 1).

    >>> softmax_jacobian([0.25, 0.75])
    array([[ 0.1875, -0.1875],
           [-0.1875,  0.1875]])
    """
    p = floats(p)
    if p.ndim == 0 or p.shape[1:] not in ((), (1,)):
        raise ValueError(f"softmax_jacobian takes one example, (K,) or (K, 1), not {p.shape}. Pass P[:, i].")
    return floats(np.diagflat(p) - np.outer(p, p))


def softplus(z: Array) -> Array:
    """`log(1 + exp(z))`, which is `-log σ(-z)`."""
    return floats(np.logaddexp(0, z))


def _normal_cdf(z: Array) -> Array:
    return floats(np.vectorize(math.erfc, otypes=[z.dtype])(-z / math.sqrt(2)) / 2)


def _normal_density(z: Array) -> Array:
    return floats(np.exp(-z * z / 2) / math.sqrt(2 * math.pi))


class Activation(NamedTuple):
    """`A = value(Z)` and `∂A/∂Z = slope(Z)`, entry by entry."""

    value: Callable[[Array], Array]
    slope: Callable[[Array], Array]


ACTIVATIONS = {
    "sigmoid": Activation(sigmoid, sigmoid_prime),
    "tanh": Activation(np.tanh, lambda z: 1 - np.tanh(z) ** 2),
    "relu": Activation(lambda z: np.maximum(z, 0), lambda z: (z > 0).astype(z.dtype)),
    "identity": Activation(np.copy, np.ones_like),
    "leaky_relu": Activation(
        lambda z: np.where(z > 0, z, 0.01 * z), lambda z: np.where(z > 0, 1, 0.01).astype(z.dtype)
    ),
    "elu": Activation(
        lambda z: np.maximum(z, 0) + np.expm1(np.minimum(z, 0)), lambda z: np.exp(np.minimum(z, 0))
    ),
    "softplus": Activation(softplus, sigmoid),
    "silu": Activation(lambda z: z * sigmoid(z), lambda z: sigmoid(z) + z * sigmoid_prime(z)),
    "gelu": Activation(lambda z: z * _normal_cdf(z), lambda z: _normal_cdf(z) + z * _normal_density(z)),
}
