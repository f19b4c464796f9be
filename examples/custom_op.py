"""Property-test a hand-written derivative, then put it on the tape. Needs the `testing` extra."""

import numpy as np

import tinygrad_mlp as tm


def scaled_tanh(x, scale):
    return np.tanh(x) * scale


def first_try(g, out, x, scale):
    """Right when the shapes are equal, which is all that a quick test would try."""
    return g * scale / np.cosh(x) ** 2, g * np.tanh(x)


def sum_to(gradient, shape):
    """An input that was broadcast gets the sum over its copies."""
    gradient = np.sum(gradient, axis=tuple(range(np.ndim(gradient) - len(shape))))
    return np.sum(gradient, axis=tuple(i for i, n in enumerate(shape) if n == 1), keepdims=True)


def second_try(g, out, x, scale):
    dx, dscale = first_try(g, out, x, scale)
    return sum_to(dx, x.shape), sum_to(dscale, scale.shape)


try:
    tm.testing.check_vjp(scaled_tanh, first_try)
except AssertionError as failure:
    print(f"The first try fails:\n\n{failure}\n")

tm.testing.check_vjp(scaled_tanh, second_try)
op = tm.custom_op(scaled_tanh, second_try)
slope = tm.grad(lambda scale: op(np.array([0.5, 1.0]), scale).sum())(2.0)
print(f"The second try passes. On the tape, d/dscale = {slope:.4f}")
