"""Generated source is right at other arguments than those it was derived at, or says that it is not."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tinygrad_mlp as tm

from .running import assert_matches_tape, compiled, statements

CAPTURED = np.linspace(-1, 2, 9).reshape(3, 3)
ROWS = np.arange(3)


def overwritten(a, b, y):
    a = a.copy()
    a[y, 1] = b[0]
    return a


# Each takes two 3×3 values and three labels, and gives a 3×3 value.
STEPS = [
    lambda a, b, y: a + b,
    lambda a, b, y: a - b[0],
    lambda a, b, y: -(a * b[:, :1]),
    lambda a, b, y: a / (1 + b * b),
    lambda a, b, y: 1 / (2 + a**2) * b,
    lambda a, b, y: a / -4 * -1,
    lambda a, b, y: -1 / 6 * a + -b / 3 * (1 - y) - (1 - a) * (-1 / 7),
    lambda a, b, y: -(-a / (2 - b.mean() / 9)),
    lambda a, b, y: a @ b.T / 3,
    lambda a, b, y: (a.T @ CAPTURED).T,
    lambda a, b, y: a * np.ones(3) + np.zeros((3, 3)),
    lambda a, b, y: a * (b[0] @ b[1]) + a @ b[2],
    lambda a, b, y: 1 / (1 + np.exp(-a)),
    lambda a, b, y: np.exp(np.tanh(a)) / np.exp(np.tanh(a)).sum(axis=0),
    lambda a, b, y: tm.log(tm.softmax(a)),
    lambda a, b, y: a * (a > 0),
    lambda a, b, y: a * (b > 0),
    lambda a, b, y: np.where(a > 0.1, np.sqrt(a), b),
    lambda a, b, y: np.where(a > 0.1, np.log(a) * b, 0),
    lambda a, b, y: np.clip(a, -0.7, 1.3),
    lambda a, b, y: a - b.max(axis=1, keepdims=True),
    lambda a, b, y: a * b.mean() + b.sum(axis=0),
    lambda a, b, y: a * b.detach(),
    lambda a, b, y: a[y],
    lambda a, b, y: a * b[ROWS, y],
    lambda a, b, y: a * (y[:, None] == ROWS) - y,
    lambda a, b, y: a + tm.nn.cross_entropy(b, y),
    lambda a, b, y: a.reshape(9)[::-1].reshape(1, 3, 3)[0],
    lambda a, b, y: np.concatenate([a, b])[1:4],
    lambda a, b, y: np.einsum("ij,kj->ki", a, np.sin(b)),
    lambda a, b, y: np.broadcast_to(a.sum(), (3, 3)) / 9,
    overwritten,
]
PROGRAMS = st.lists(
    st.tuples(st.sampled_from(STEPS), st.integers(0, 9), st.integers(0, 9), st.booleans()),
    min_size=1,
    max_size=7,
)
ENDINGS = st.sampled_from([np.sum, np.mean, lambda x: -x[1, 2], lambda x: (x * CAPTURED).sum(keepdims=True)])


@given(PROGRAMS, ENDINGS, st.integers(0, 2**32))
def test_random_graphs(program, ending, seed):
    def f(u, v, rate, y):
        values, named = [u, v * rate], {}
        for i, (step, first, second, has_name) in enumerate(program):
            values.append(step(values[-1 - first % len(values)], values[second % len(values)], y))
            if has_name:
                named[f"H{i}"] = values[-1]
        return ending(values[-1]).sum(), named

    rng = np.random.default_rng(seed)
    points = [(*rng.normal(size=(2, 3, 3)), rng.normal(), rng.integers(3, size=3)) for _ in range(3)]
    assert_matches_tape(f, *points)


@pytest.mark.parametrize(
    ("f", "here", "there"),
    [
        (lambda x, y: (x * (y > 0)).sum(), ([1, -1], [1, -1]), ([1, -1], [-1, 1])),
        (lambda x, y: (x * (x > 0.01) * y).sum(), ([1, -1], [1, 1]), ([0.005, 2], [1, 1])),
        (lambda x, y: (np.clip(x, 0, 100) * y).sum(), ([1, -1], [1, 1]), ([101, 2], [1, 1])),
        (lambda x, y: (np.where(x > 0, np.sqrt(x), x) * y).sum(), ([1, 4], [1, 1]), ([-4, 0], [1, 1])),
        (lambda x, y: np.where(x < 0, np.exp(x) * y, x).sum(), ([-1, -2], [1, 1]), ([1000, 0], [1, 1])),
        (lambda x, y: (np.log(x)[:, None] @ y[None])[1].sum(), ([1, 2], [1, 1]), ([0, 2], [1, 1])),
        (lambda x, y: np.where(np.isnan(y), 0, (x - y) ** 2).sum(), ([1, 2], [3, 4]), ([1, 2], [np.nan, 4])),
        (lambda x, y: tm.softmax(x).log()[1] * y[0], ([1, 2], [1, 1]), ([1000, -1000], [1, 1])),
        (lambda x, y: (tm.sigmoid(x).log() * y).sum(), ([1, 2], [1, 1]), ([1000, -1000], [1, 1])),
        (lambda x, y: (x[x > 0] ** 2).mean() + y.max(), ([1, -2], [1, 2]), ([-1, 2], [2, 2])),
        (lambda x, y: np.sort(x) @ y + x[y.argmax()], ([1, 2], [1, 2]), ([2, 1], [3, 1])),
    ],
)
def test_what_depends_on_the_data_follows_it(f, here, there):
    here, there = np.array(here, float), np.array(there, float)
    assert_matches_tape(f, here, there)
    assert_matches_tape(f, there, here)


def named_probability(z):
    P = tm.softmax(z)
    return tm.log(P)[1], {"P": P}


def test_a_probability_that_has_underflowed_is_derived_in_log_space():
    backward = compiled(tm.derive(named_probability, np.array([1000.0, -1000.0])))
    assert backward(np.array([1000.0, -1000.0]))[0].tolist() == [-1, 1]
    assert backward(np.zeros(2))[0].tolist() == [-0.5, 0.5]


@pytest.mark.parametrize(
    ("f", "here", "same", "other", "words"),
    [
        (lambda x: (x * x).sum() if x[0] > 0 else x.sum(), [1.0, 2], [3.0, 4], [-1.0, 2], "Python condition"),
        (lambda x: x[x > 0].mean(), [1.0, -2], [-3.0, 4], [1.0, 2], "boolean-mask"),
        (named_probability, [1.0, 2], [30.0, -30], [1000.0, -1000], "underflowed"),
    ],
)
def test_what_cannot_follow_is_checked(f, here, same, other, words):
    backward = compiled(assert_matches_tape(f, [np.array(here)], [np.array(same)]))
    with pytest.raises(ValueError, match=words):
        backward(np.array(other))


def test_labels_that_numpy_consumed_are_checked():
    def f(x, y):
        return (x * x * np.eye(3)[y]).sum()

    backward = compiled(assert_matches_tape(f, (CAPTURED, ROWS), (CAPTURED + 1, ROWS)))
    with pytest.raises(ValueError, match=r"in `return .*np\.eye\(3\)\[y\]"):
        backward(CAPTURED, ROWS[::-1])


def test_a_mask_reuses_the_step_it_came_from():
    def f(z):
        a = 1 / (1 + np.exp(-z))
        return np.where(a > 0.5, a, 0).sum()

    assert "exp" not in "".join(statements(assert_matches_tape(f, [CAPTURED], [-CAPTURED])))


def test_the_loss_may_be_returned_as_a_python_float():
    backward = compiled(tm.derive(lambda x: float((x * x).sum()), np.array([1.0, 2.0])))
    assert backward([3, 4])[0].tolist() == [6, 8]
