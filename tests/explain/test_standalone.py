"""At ordinary values test_printer.py covers these. Here they meet the extremes."""

import math

import numpy as np
import pytest

from tinygrad_mlp.autograd.core.op import named
from tinygrad_mlp.explain import standalone

EXTREMES = np.array([-800, -30, -7, -1e-9, 0, 0.3, 5, 30, 800.0])


@pytest.mark.parametrize("name", ["sigmoid", "softplus", "relu", "normal_cdf"])
def test_activations(name):
    np.testing.assert_allclose(getattr(standalone, name)(EXTREMES), named(name).forward(EXTREMES), rtol=1e-12)


def test_erf():
    np.testing.assert_allclose(standalone.erf(EXTREMES), [math.erf(x) for x in EXTREMES], rtol=1e-13)


@pytest.mark.parametrize(
    ("left", "right"), [((2, 3), (3, 2)), ((3,), (3, 2)), ((2, 3), (3,)), ((4, 2, 3), (3, 2))]
)
def test_sparing_matmul(left, right):
    a, b = np.resize([0.0, 1, 2], left), np.resize([np.nan, 1, 2, 3, np.inf, 0], right)
    np.testing.assert_array_equal(standalone.sparing_matmul(a, b), named("sparing_matmul").forward(a, b))


def test_bad_labels_and_failed_checks_raise():
    with pytest.raises(ValueError, match="0 to 2"):
        standalone.one_hot(np.array([0, -1]), classes=3)
    with pytest.raises(ValueError, match="refuses"):
        standalone.checked(1.0, np.array([True, False]))
