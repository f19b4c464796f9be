"""Backpropagation derived by hand, in plain NumPy: the witness against which the tape is held.

Examples are the columns of `X`. Layer `l` has `Wl` of shape (n_l, n_(l-1)) and `bl` of shape (n_l, 1).

>>> import numpy as np
>>> params = {"W1": np.zeros((2, 3)), "b1": np.zeros((2, 1))}
>>> X, Y = np.ones((3, 1)), np.array([[1.0], [0.0]])
>>> grads = backward(params, forward(params, X), Y)
>>> update(params, grads, lr=1.0)["b1"]
array([[ 0.5],
       [-0.5]])
"""

from tinygrad_mlp.hand.functions import ACTIVATIONS, sigmoid, sigmoid_prime, softmax, softmax_jacobian
from tinygrad_mlp.hand.network import Cache, backward, forward, loss, update

__all__ = [
    "ACTIVATIONS",
    "Cache",
    "backward",
    "forward",
    "loss",
    "sigmoid",
    "sigmoid_prime",
    "softmax",
    "softmax_jacobian",
    "update",
]
