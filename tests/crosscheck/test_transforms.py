"""`vmap` and `scan` against JAX's, alone and under each other and `grad`."""

from types import SimpleNamespace

import numpy as np
import pytest

import tinygrad_mlp as tm
from tests.autograd.calls import assert_close

jax = pytest.importorskip("jax")
jax.config.update("jax_enable_x64", True)

OURS = SimpleNamespace(
    np=np, vmap=tm.vmap, scan=tm.scan, grad=tm.grad, jacobian=tm.jacobian, hessian=tm.hessian
)
JAX = SimpleNamespace(
    np=jax.numpy, vmap=jax.vmap, scan=jax.lax.scan, grad=jax.grad, jacobian=jax.jacobian, hessian=jax.hessian
)
rng = np.random.default_rng(0)
ARGS = rng.normal(size=(3, 3)) / 2, rng.normal(size=(4, 5, 3)), rng.integers(0, 3, (4, 5))


def recurrent(L, W, xs, labels, reverse=False):
    def step(state, given):
        h = L.np.tanh(W @ state["h"] + given[0] + W[given[1]])
        return {"h": h, "t": state["t"] + 1}, (h[given[1]] * state["t"], h)

    last, (picked, hs) = L.scan(step, {"h": np.zeros(3), "t": 0}, (xs, labels), reverse=reverse)
    return picked.sum() + (hs**2).mean() + last["h"].sum()


def kalman(L, W, xs):
    def step(belief, x):
        mean, cov = W @ belief[0], W @ belief[1] @ W.T + np.eye(3)
        spread = cov + np.eye(3)
        gain, surprise = L.np.linalg.solve(spread, cov).T, x - mean
        cost = surprise @ L.np.linalg.solve(spread, surprise) + L.np.linalg.slogdet(spread)[1]
        return (mean + gain @ surprise, cov - gain @ cov), cost

    return L.scan(step, (np.zeros(3), np.eye(3)), xs)[1]


PROGRAMS = {
    "axes": lambda L, W, X, y: L.vmap(lambda x, w: (L.np.outer(x @ w, w), x.max()), (1, None), (2, -1))(
        X, W[0]
    ),
    "nested vmap": lambda L, W, X, y: L.vmap(L.vmap(lambda x, i: L.np.sort(W @ x)[i] * x), 1)(X, y),
    "vmap of hessian": lambda L, W, X, y: L.vmap(L.hessian(lambda x: L.np.sin(x @ W).prod()))(X[0]),
    "grad of scan": lambda L, W, X, y: L.grad(lambda *a: recurrent(L, *a), (0, 1))(W, X[0], y[0]),
    "reverse": lambda L, W, X, y: L.grad(lambda W: recurrent(L, W, X[0], y[0], reverse=True))(W),
    "hessian of scan": lambda L, W, X, y: L.hessian(lambda W: recurrent(L, W, X[0], y[0]))(W),
    "vmap of grad of scan": lambda L, W, X, y: L.vmap(L.grad(lambda *a: recurrent(L, *a)), (None, 0, 0))(
        W, X, y
    ),
    "grad of vmap of scan": lambda L, W, X, y: L.grad(lambda W: L.vmap(lambda x: kalman(L, W, x))(X).sum())(
        W
    ),
    "jacobian of scan": lambda L, W, X, y: L.jacobian(lambda W: kalman(L, W, X[0]))(W),
    "scan of scan": lambda L, W, X, y: L.grad(
        lambda W: L.scan(lambda W, x: (W * L.np.cos(kalman(L, W, x).mean()), None), W, X)[0].sum()
    )(W),
}


@pytest.mark.parametrize("backend", [None, "numpy", "native"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_it_agrees_with_jax(name, backend):
    def ours(*args):
        return PROGRAMS[name](OURS, *args)

    found = (tm.jit(ours, backend) if backend else ours)(*ARGS)
    expected = PROGRAMS[name](JAX, *map(jax.numpy.asarray, ARGS))
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_close(a, np.asarray(b), 1e-10)
