"""Forward, loss, backward and update, for a network of any depth."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from tinygrad_mlp.hand.functions import (
    ACTIVATIONS,
    Activation,
    Array,
    floats,
    softmax,
    softmax_jacobian,
    softplus,
)

HEADS = ("softmax", "sigmoid", "linear")


class Cache(dict[str, Array]):
    """The values of one forward pass, `A0, Z1, A1, ..., ZL, AL, P`, and the network that made them."""

    def __init__(self, depth: int, head: str, squash: bool, activation: str) -> None:
        if head not in HEADS:
            raise ValueError(f"head={head!r} is not one of {', '.join(HEADS)}.")
        if activation not in ACTIVATIONS:
            raise ValueError(f"activation={activation!r} is not one of {', '.join(ACTIVATIONS)}.")
        if squash and head != "softmax":
            raise ValueError(
                f"squash=True puts a sigmoid before a softmax, so it cannot go with head={head!r}."
            )
        self.depth, self.head, self.squash, self.activation = depth, head, squash, activation

    def activation_of(self, l: int) -> Activation:
        if l < self.depth:
            return ACTIVATIONS[self.activation]
        return ACTIVATIONS["sigmoid" if self.squash or self.head == "sigmoid" else "identity"]


def forward(
    params: Mapping[str, ArrayLike],
    X: ArrayLike,
    head: str = "softmax",
    squash: bool = False,
    activation: str = "sigmoid",
) -> Cache:
    """`Z[l] = W[l] A[l-1] + b[l]` and `A[l] = f(Z[l])`, from `A0 = X` of shape (n_0, m) to the output `P`.

    `f` is `activation` in the hidden layers. In the last it is σ with `squash` or a sigmoid head, and
    otherwise nothing. `P` is `softmax(A[L])` for a softmax head, and `A[L]` itself for the others.

    >>> forward({"W1": [[1.0, -1.0]], "b1": [[0.0]]}, [[2.0], [2.0]], head="sigmoid")["P"]
    array([[0.5]])
    """
    cache = Cache(_depth(params), head, squash, activation)
    A = cache["A0"] = floats(np.array(X))
    for l in range(1, cache.depth + 1):
        W, b = _layer(params, l, A)
        Z = cache[f"Z{l}"] = W @ A + b
        A = cache[f"A{l}"] = cache.activation_of(l).value(Z)
    cache["P"] = softmax(A) if head == "softmax" else A.copy()
    return cache


def loss(cache: Cache, Y: ArrayLike) -> float:
    """The mean loss against targets `Y`, which have the shape of `P`.

    Softmax head: the mean over examples of `-Σ y log P`, or with `squash` of `-log Σ y P`.
    Sigmoid head: the mean over all entries of `-y log P - (1 - y) log(1 - P)`. Linear: that of `(P - y)²`.

    >>> loss(forward({"W1": [[2.0]], "b1": [[1.0]]}, [[1.0]], head="linear"), [[0.0]])
    9.0
    """
    Y = _targets(cache, Y)
    P, Z = cache["P"], cache[f"Z{cache.depth}"]
    if cache.squash:
        J = -np.log((Y * P).sum(axis=0))
    elif cache.head == "softmax":
        J = (Y * (np.logaddexp.reduce(Z, axis=0) - Z)).sum(axis=0)  # -log P, from Z in case P underflowed
    elif cache.head == "sigmoid":
        J = Y * softplus(-Z) + (1 - Y) * softplus(Z)
    else:
        J = (P - Y) ** 2
    return float(J.mean())


def backward(params: Mapping[str, ArrayLike], cache: Cache, Y: ArrayLike) -> dict[str, Array]:
    """Every gradient of the mean loss, in the order of derivation: `dP, dAL, dZL, dWL, dbL, ..., dA0`.

    Each has the shape of the value that it is named after.

    >>> params = {"W1": [[2.0]], "b1": [[1.0]]}
    >>> backward(params, forward(params, [[1.0]], head="linear"), [[0.0]])["dW1"]
    array([[6.]])
    """
    Y, L = _targets(cache, Y), cache.depth
    dP, dA, dZ = _through_head(cache, Y)
    grads = {"dP": dP, f"dA{L}": dA}
    for l in range(L, 0, -1):
        if l < L:
            dZ = dA * cache.activation_of(l).slope(cache[f"Z{l}"])
        A_before = cache[f"A{l - 1}"]
        W, _ = _layer(params, l, A_before)
        grads[f"dZ{l}"] = dZ
        grads[f"dW{l}"] = dZ @ A_before.T
        grads[f"db{l}"] = dZ.sum(axis=1, keepdims=True)
        dA = grads[f"dA{l - 1}"] = W.T @ dZ
    return grads


def _through_head(cache: Cache, Y: Array) -> tuple[Array, Array, Array]:
    """`dP`, `dA[L]` and `dZ[L]`."""
    P, A = cache["P"], cache[f"A{cache.depth}"]
    K, m = P.shape
    if cache.squash:
        dP = -Y / (Y * P).sum(axis=0) / m
        dA = np.column_stack([softmax_jacobian(P[:, i]) @ dP[:, i] for i in range(m)])
        return dP, dA, dA * A * (1 - A)
    # In the cross-entropies the 1 / P of dP cancels on paper, so dZ is finite even where P has rounded to 0.
    if cache.head == "softmax":
        dP = -_ratio(Y, P) / m
        dZ = (P * Y.sum(axis=0) - Y) / m
        return dP, dZ.copy(), dZ
    if cache.head == "sigmoid":
        dP = (_ratio(1 - Y, 1 - P) - _ratio(Y, P)) / (K * m)
        return dP, dP.copy(), (P - Y) / (K * m)
    dP = 2 * (P - Y) / (K * m)
    return dP, dP.copy(), dP.copy()


def update(params: Mapping[str, ArrayLike], grads: Mapping[str, Array], lr: float = 1.0) -> dict[str, Array]:
    """New parameters, one step of gradient descent on: `W - η dW` and `b - η db`.

    >>> update({"W1": [[2.0]]}, {"dW1": np.array([[6.0]])}, lr=0.25)
    {'W1': array([[0.5]])}
    """
    for name, value in params.items():
        if np.shape(grads[f"d{name}"]) != np.shape(value):
            raise ValueError(
                f"d{name} has shape {np.shape(grads[f'd{name}'])}, but {name} has {np.shape(value)}."
            )
    return {name: floats(value) - lr * floats(grads[f"d{name}"]) for name, value in params.items()}


def _ratio(y: Array, p: Array) -> Array:
    """`y / p`, and 0 where `y` is 0: that term is not in the loss."""
    with np.errstate(divide="ignore", over="ignore"):
        return floats(y / np.where(y == 0, 1, p))


def _depth(params: Mapping[str, ArrayLike]) -> int:
    L = len(params) // 2
    if not L or set(params) != {f"{kind}{l}" for kind in "Wb" for l in range(1, L + 1)}:
        raise ValueError(f"params needs the keys W1, b1, ..., WL, bL and no others, and has {list(params)}.")
    return L


def _layer(params: Mapping[str, ArrayLike], l: int, A: Array) -> tuple[Array, Array]:
    W, b = floats(params[f"W{l}"]), floats(params[f"b{l}"])
    if W.ndim != 2 or A.ndim != 2 or W.shape[1] != len(A) or not A.shape[1]:
        raise ValueError(
            f"W{l} of shape {W.shape} does not fit A{l - 1} of shape {A.shape}. "
            "W is (n_out, n_in), and the examples, at least one, are the columns of X."
        )
    if b.shape != (len(W), 1):
        raise ValueError(f"b{l} must be a column of shape {(len(W), 1)}, not {b.shape}.")
    return W, b


def _targets(cache: Cache, Y: ArrayLike) -> Array:
    if not isinstance(cache, Cache):
        raise TypeError("Pass the cache that forward returned: it also knows the head and the activation.")
    P = cache["P"]
    if np.shape(Y) != P.shape:
        raise ValueError(
            f"Y has shape {np.shape(Y)}, but P has {P.shape}, with a column for each example. "
            "For class labels y, pass np.eye(K)[:, y]."
        )
    return np.asarray(Y, P.dtype)
