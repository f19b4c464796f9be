"""Second derivatives at a corner are right, conventional where the slope jumps by selection, or refused."""

import math

import numpy as np
import pytest

import tinygrad_mlp as tm
from tests.autograd.calls import assert_close

X, y = np.array([[1.0, 2], [3, -1], [0.5, 1]]), np.array([1.0, 0, 1])
norm = np.linalg.norm


def logistic(w):
    z = X @ w
    return np.sum(np.maximum(z, 0) - z * y + np.log1p(np.exp(-abs(z))))


def distances(x):
    return norm(x[:, None, None] - x[None, :, None], axis=-1)


REFUSED = {
    "the stable logistic loss": logistic,
    "half a square": lambda x: (0.5 * abs(x) * abs(x)).sum(),
    "a cosine of a norm": lambda x: np.cos(norm(x)),
    "a Matérn kernel": lambda x: (1 + norm(x)) * np.exp(-norm(x)),
    "two corners that cancel": lambda x: abs(x) @ abs(-x),
    "the length of a difference": lambda x: np.cos(np.hypot(x[0] - x[1], x[1] - x[0])),
    "the norms of rows": lambda x: np.cos(norm(np.stack([x, x + 1]), axis=1)).sum(),
    "under vmap": lambda x: tm.vmap(lambda row: np.cos(norm(row)))(np.stack([x, x + 1])).sum(),
    "in a loop": lambda x: tm.scan(lambda total, item: (total + np.cos(abs(item)), None), 0.0, x)[0],
    "a spread": lambda x: np.cosh(np.std(x)),
    "behind a selection": lambda x: np.where(x < 1, np.cos(abs(x)), 0).sum(),
}
# The function, and its Hessian at 0.
KEPT = {
    "a cube": (lambda x: (abs(x) ** 3).sum() + norm(x) ** 3, 0),
    "a corner that is not chosen": (lambda x: np.where(abs(x) < 1, x**2, abs(x)).sum(), 2),
    "a corner with no weight": (lambda x: (0 * abs(x) + x**2).sum(), 2),
    "a dead unit": (lambda x: (abs(tm.relu(x - 1)) + x**2).sum(), 2),
    "the distance of a point from itself": (lambda x: np.exp(distances(x + np.arange(2))).trace(), 0),
    "Huber's loss": (lambda x: tm.nn.huber(x, np.zeros(2)), 0.5),
    "relu, maximum and clip": (lambda x: (tm.relu(x) + np.maximum(x, 0) + x.clip(0, 1) + x * x).sum(), 2),
}


def hessians(f):
    yield tm.hessian(f)
    yield lambda x: np.stack([tm.hvp(f, x, v) for v in np.eye(2)])
    yield lambda x: np.stack([tm.jvp(tm.grad(f), (x,), (v,))[1] for v in np.eye(2)])
    for backend in ("numpy", None):
        compiled = tm.jit(tm.hessian(f), backend=backend)
        assert_close(compiled(np.array([0.3, -0.2])), tm.hessian(f)(np.array([0.3, -0.2])))
        yield compiled


@pytest.mark.parametrize("f", REFUSED.values(), ids=REFUSED)
def test_a_corner_that_moves_and_matters_is_refused(f):
    for hessian in hessians(f):
        with pytest.raises(tm.TapeError, match=r"exactly 0.*\n.*test_corners.py.*\n.*logaddexp"):
            hessian(np.zeros(2))
    x = tm.Tensor(np.zeros(2), True)
    with pytest.raises(tm.TapeError, match="exactly 0"):
        tm.grad(f)(x)[0].backward()


@pytest.mark.parametrize(("f", "diagonal"), KEPT.values(), ids=KEPT)
def test_any_other_corner_keeps_its_hessian(f, diagonal):
    for hessian in hessians(f):
        assert_close(hessian(np.zeros(2)), diagonal * np.eye(2))


@pytest.mark.parametrize("f", [abs, norm, lambda x: np.hypot(x[0], x[1])])
def test_the_slope_at_a_corner_is_zero_in_every_mode(f):
    x = np.zeros(2)
    assert not tm.jvp(f, (x,), (x + 1,))[1].any()
    assert not tm.jacobian(lambda x: np.tile(f(x), 50))(x).any()
    assert not tm.grad(lambda x: f(x).sum())(tm.Tensor(x, True)).detach().numpy().any()


def test_the_spelling_that_the_error_gives_is_right():
    assert_close(tm.hessian(lambda w: np.sum(np.logaddexp(0, X @ w) - X @ w * y))(np.zeros(2)), X.T @ X / 4)


def test_a_fourth_derivative_is_refused_where_the_second_is_right():
    second = tm.grad(tm.grad(lambda x: math.prod([abs(x)] * 4)))
    assert second(0.0) == 0
    with pytest.raises(tm.TapeError, match="exactly 0"):
        tm.grad(tm.grad(second))(0.0)


@pytest.mark.parametrize("f", [abs, norm])
def test_a_corner_is_refused_in_a_batch_of_gradients(f):
    slopes = tm.vmap(tm.grad(lambda row: np.cos(f(row)).sum()))
    with pytest.raises(tm.TapeError, match="exactly 0"):
        tm.jacobian(slopes)(np.zeros((3, 2)))
    with pytest.raises(tm.TapeError, match="exactly 0"):
        tm.hessian(lambda x: np.cos(f(x)).sum() * np.arange(6))(np.zeros(2))
