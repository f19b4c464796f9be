"""`tinygrad_mlp.numpy` gives NumPy's values, and keeps them on the tape."""

import pickle

import numpy
import pytest

import tinygrad_mlp as tm
import tinygrad_mlp.numpy as tnp


def filled(np, x):
    out, more = np.zeros((2, 3)), np.ones_like(numpy.arange(3.0))
    out[0, :2] = x[:2] ** 2
    out += x
    more[1] *= x[2]
    return out * more


SPELLINGS = [
    filled,
    lambda np, x: np.array([[x[0], 1], [2.0, x[1] * x[2]]]),
    lambda np, x: np.array(x, ndmin=2, dtype=float),
    lambda np, x: np.asarray((x, 2 * x)),
    lambda np, x: np.ascontiguousarray(x[0]),
    lambda np, x: np.full((2, 2), x[0]) + np.full_like(numpy.ones(2), x[1]),
    lambda np, x: np.r_[x, 0:2, x[0], [x[1], 3]],
    lambda np, x: np.c_[x, numpy.ones((3, 2)), x**2],
    lambda np, x: np.sum([x[0], x[1] ** 2]) * np.exp([x[2], 0.0]),
    lambda np, x: np.concatenate([[x[0]], x]),
    lambda np, x: np.dot([x[0], x[1], 1.0], x) + np.linalg.norm(x),
]


@pytest.mark.parametrize("f", SPELLINGS)
def test_values_and_gradients(f):
    x = numpy.array([0.5, -1.0, 2.0])
    expected = f(numpy, x)
    assert type(f(tnp, x)) is type(expected)
    value, jacobian = tm.vjp(lambda x: f(tnp, x), x)[0], tm.jacobian(lambda x: f(tnp, x))(x)
    numpy.testing.assert_allclose(value, expected, strict=True)
    slopes = [(f(numpy, x + h) - f(numpy, x - h)) / 2e-6 for h in 1e-6 * numpy.eye(3)]
    numpy.testing.assert_allclose(jacobian, numpy.stack(slopes, -1), atol=1e-8)


def test_a_compiled_gradient_starts_each_call_from_zeros():
    slope = tm.jit(tm.grad(lambda x: filled(tnp, x).sum()))
    for x in (numpy.array([0.5, -1.0, 2.0]), numpy.ones(3)):
        numpy.testing.assert_allclose(
            slope(x), [2 * x[0] + 2, (2 * x[1] + 2) * x[2], x[1] ** 2 + 2 * x[1] + 2]
        )


def test_the_rest_is_numpy():
    assert tnp.pi == numpy.pi and tnp.random is numpy.random and tnp.float32 is numpy.float32
    assert tnp.add.reduce([1, 2]) == 3 and pickle.loads(pickle.dumps(tnp.exp))(0) == 1
    assert tm.grad(lambda x: x[tnp.zeros(2, int)].sum())(numpy.ones(2)).tolist() == [2, 0]
    with pytest.raises(AttributeError):
        tnp.no_such_name  # noqa: B018
