import numpy as np
import pytest
from hypothesis import find, given, settings
from hypothesis import strategies as st

from tinygrad_mlp import hand, testing


@given(
    st.data(),
    st.sampled_from(["float32", "float64"]),
    st.sampled_from([(0.1, 0.7), (-np.inf, np.inf), (5, 9)]),
)
def test_arrays_keep_to_their_shape_dtype_and_domain(data, dtype, domain):
    shape = data.draw(testing.shapes())
    x = data.draw(testing.arrays(shape, dtype, domain))
    assert (x.shape, x.dtype) == (shape, dtype)
    assert np.isfinite(x).all()
    assert domain[0] <= float(x.min()) <= float(x.max()) <= domain[1]


@pytest.mark.parametrize(
    "wanted",
    [
        lambda x: x[0] == x[1] != 0,
        lambda x: x[0] == 0 != x[1],
        lambda x: len(set(x)) == 3,
        lambda x: x.max() > 500,
    ],
    ids=["tie", "zero", "distinct", "extreme"],
)
def test_arrays_reach_the_awkward_values(wanted):
    assert wanted(find(testing.arrays(3, domain=(-1e3, 1e3)), wanted, settings=settings(max_examples=200)))


@given(testing.tensors())
def test_tensors_are_leaves(x):
    (2 * x).sum().backward()
    assert np.array_equal(x.grad, np.full(x.shape, 2.0))


@given(testing.broadcastable_shapes(3), testing.matmul_shapes())
def test_shapes_fit(shapes, pair):
    assert sum(map(np.ones, shapes)).min() == 3
    assert (np.ones(pair[0]) @ np.ones(pair[1])).min() == pair[0][-1]


@given(testing.probabilities((3, 2), axis=0))
def test_probabilities_are_positive_and_sum_to_one(p):
    assert p.min() > 0
    np.testing.assert_allclose(p.sum(0), 1)


@given(testing.mlp_problems())
def test_a_problem_gives_the_same_loss_by_hand_and_as_a_model(problem):
    by_model = problem.model().loss(problem.X.T, problem.Y.T).item()
    assert by_model == pytest.approx(hand.loss(problem.forward(), problem.Y), rel=1e-9, abs=1e-9)
