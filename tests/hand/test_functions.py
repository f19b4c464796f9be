import mpmath
import numpy as np
import pytest
from hypothesis import given

from tinygrad_mlp import hand
from tinygrad_mlp.testing.strategies import arrays

EXACT = {
    "sigmoid": lambda z: 1 / (1 + mpmath.exp(-z)),
    "tanh": mpmath.tanh,
    "relu": lambda z: max(z, 0),
    "identity": lambda z: z,
    "leaky_relu": lambda z: max(z, z / 100),
    "elu": lambda z: z if z > 0 else mpmath.expm1(z),
    "softplus": lambda z: mpmath.log1p(mpmath.exp(z)),
    "silu": lambda z: z / (1 + mpmath.exp(-z)),
    "gelu": lambda z: z * mpmath.ncdf(z),
}


@pytest.mark.parametrize("name", hand.ACTIVATIONS)
def test_activations_and_their_slopes_against_mpmath(name):
    z = np.array([-800, -30, -2.5, -0.3, 0.4, 1.7, 30, 800])
    value, slope = hand.ACTIVATIONS[name]
    with np.errstate(over="raise", invalid="raise"):
        np.testing.assert_allclose(value(z), [float(EXACT[name](mpmath.mpf(x))) for x in z], rtol=1e-12)
        np.testing.assert_allclose(slope(z), [float(mpmath.diff(EXACT[name], x)) for x in z], atol=1e-15)
    assert value(z.astype(np.float32)).dtype == slope(z.astype(np.float32)).dtype == np.float32


def test_slopes_at_a_kink_are_those_on_the_left():
    assert [hand.ACTIVATIONS[name].slope(np.zeros(1)) for name in ("relu", "leaky_relu")] == [0, 0.01]


@given(arrays((3, 4), domain=(-800, 800)))
def test_softmax_takes_each_column_alone(A):
    exact = [[float(mpmath.exp(a) / sum(map(mpmath.exp, column))) for a in column] for column in A.T]
    np.testing.assert_allclose(hand.softmax(A).T, exact, atol=1e-15)


def test_unsigned_integers_do_not_wrap():
    assert np.array_equal(hand.sigmoid(np.uint8([3])), hand.sigmoid([3.0]))


def test_the_jacobian_takes_one_example_as_a_vector_or_a_column():
    expected = [[0.16, -0.06, -0.1], [-0.06, 0.21, -0.15], [-0.1, -0.15, 0.25]]
    np.testing.assert_allclose(hand.softmax_jacobian([0.2, 0.3, 0.5]), expected)
    np.testing.assert_allclose(hand.softmax_jacobian([[0.2], [0.3], [0.5]]), expected)
    for wrong in (np.ones((3, 2)), 1.0):
        with pytest.raises(ValueError, match="one example"):
            hand.softmax_jacobian(wrong)
