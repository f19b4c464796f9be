"""Programs beyond the MLP step. Each is written once, over a library's `np`, `grad`, `vmap` and `scan`.

A model takes its sizes from `Draws`, and gives the function to compile, with its arguments.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy

Problem = tuple[Callable[..., Any], list[Any]]


@dataclass
class Library:
    """The transforms have JAX's meaning. `grad` is by the first argument, an array or a list of them."""

    np: Any
    grad: Callable[..., Any]
    vmap: Callable[..., Any]
    scan: Callable[..., Any]
    softmax: Callable[..., Any]
    solve_lower: Callable[..., Any]


class Draws:
    """Sizes and data from a seed. `sizes` remembers those that were drawn."""

    def __init__(self, seed: list[int], large: bool) -> None:
        self._rng, self._large = numpy.random.default_rng(seed), large
        self.sizes: dict[str, int] = {}

    def size(self, name: str, low: int, middle: int, high: int) -> int:
        """A small problem has it below `middle`, and a large one above."""
        ends = numpy.log([middle, high] if self._large else [low, middle])
        self.sizes[name] = round(numpy.exp(self._rng.uniform(*ends)))
        return self.sizes[name]

    def normal(self, *shape: int, dtype: str = "f", scale: float = 1) -> numpy.ndarray:
        return self._rng.normal(0, scale, shape).astype(dtype)

    def matrix(self, *shape: int, dtype: str = "f") -> numpy.ndarray:
        return self.normal(*shape, dtype=dtype, scale=shape[-2] ** -0.5)

    def labels(self, count: int, *shape: int) -> numpy.ndarray:
        return self._rng.integers(count, size=shape)

    def layers(self, *sizes: int, stack: tuple[int, ...] = ()) -> list[numpy.ndarray]:
        pairs = [(self.matrix(*stack, m, n), self.normal(*stack, n, scale=0.1)) for m, n in pairwise(sizes)]
        return [array for pair in pairs for array in pair]


def _network(params: list[Any], h: Any, activation: Callable[[Any], Any]) -> Any:
    for W, b in zip(params[:-2:2], params[1:-2:2], strict=True):
        h = activation(h @ W + b)
    return h @ params[-2] + params[-1]


def gaussian_process(lib: Library, draw: Draws) -> Problem:
    np, n, d = lib.np, draw.size("points", 20, 80, 300), draw.size("features", 1, 3, 8)

    def loss(theta: Any, X: Any, y: Any) -> Any:
        distances = np.sum(((X[:, None] - X[None]) * np.exp(theta[2:])) ** 2, axis=-1)
        L = np.linalg.cholesky(np.exp(theta[0] - distances / 2) + np.exp(theta[1]) * numpy.eye(n))
        return np.sum(lib.solve_lower(L, y) ** 2) / 2 + np.sum(np.log(np.diag(L)))

    return lib.grad(loss), [draw.normal(*shape, dtype="d", scale=0.5) for shape in ([2 + d], [n, d], [n])]


def sine_network(lib: Library, draw: Draws) -> Problem:
    np, rows, width = lib.np, draw.size("rows", 32, 256, 2000), draw.size("width", 12, 48, 160)

    def loss(params: list[Any], X: Any, y: Any) -> Any:
        return np.mean((_network(params, X, lambda z: np.sin(3 * z)) - y) ** 2)

    return lib.grad(loss), [
        draw.layers(2, width, width, width, 1),
        draw.normal(rows, 2),
        draw.normal(rows, 1),
    ]


def attention(lib: Library, draw: Draws) -> Problem:
    np, batch, tokens = lib.np, draw.size("batch", 2, 8, 24), draw.size("tokens", 6, 24, 80)
    heads, size = draw.size("heads", 2, 3, 6), draw.size("head size", 4, 12, 32)
    width = heads * size

    def block(params: list[Any], x: Any) -> Any:
        q, k, v = ((x @ W).reshape((tokens, heads, size)).swapaxes(0, 1) for W in params[:3])
        weights = lib.softmax(q @ k.swapaxes(1, 2) / size**0.5, axis=-1)
        return x + (weights @ v).swapaxes(0, 1).reshape((tokens, width)) @ params[3]

    def loss(params: list[Any], X: Any) -> Any:
        return np.mean(lib.vmap(lambda x: block(params, x))(X) ** 2)

    return lib.grad(loss), [list(draw.matrix(4, width, width)), draw.normal(batch, tokens, width)]


def physics(lib: Library, draw: Draws) -> Problem:
    """The residual of u'' = -sin x, at each of some points."""
    np, points, width = lib.np, draw.size("points", 24, 200, 1500), draw.size("width", 10, 32, 100)

    def loss(params: list[Any], xs: Any) -> Any:
        curvature = lib.grad(lib.grad(lambda x: _network(params, x[None], np.tanh)[0]))
        return np.mean((lib.vmap(curvature)(xs) + np.sin(xs)) ** 2)

    return lib.grad(loss), [draw.layers(1, width, width, 1), draw.normal(points)]


def stacked(lib: Library, draw: Draws) -> Problem:
    np, count = lib.np, draw.size("networks", 8, 24, 80)
    rows, inputs, width = (
        draw.size("rows", 8, 32, 128),
        draw.size("inputs", 2, 8, 30),
        draw.size("width", 4, 16, 64),
    )

    def loss(params: list[Any], X: Any, y: Any) -> Any:
        return np.sum(lib.vmap(lambda own: np.mean((_network(own, X, np.tanh) - y) ** 2))(params))

    params = draw.layers(inputs, width, width, 2, stack=(count,))
    return lib.grad(loss), [params, draw.normal(rows, inputs), draw.normal(rows, 2)]


def embedding(lib: Library, draw: Draws) -> Problem:
    np, words, size = lib.np, draw.size("words", 50, 500, 5000), draw.size("size", 8, 24, 64)
    rows, length = draw.size("rows", 16, 64, 256), draw.size("length", 3, 8, 20)

    def loss(params: list[Any], tokens: Any, y: Any) -> Any:
        return np.mean((_network(params[1:], np.mean(params[0][tokens], axis=1), np.tanh) - y) ** 2)

    params = [draw.normal(words, size), *draw.layers(size, size, 3)]
    return lib.grad(loss), [params, draw.labels(words, rows, length), draw.normal(rows, 3)]


def clipped(lib: Library, draw: Draws) -> Problem:
    """The mean of the gradients of single examples, each cut to a norm of at most 1."""
    np, rows = lib.np, draw.size("rows", 8, 48, 256)
    inputs, width = draw.size("inputs", 4, 20, 80), draw.size("width", 8, 32, 128)

    def one(params: list[Any], x: Any, y: Any) -> list[Any]:
        grads = lib.grad(lambda params: np.sum((_network(params, x, np.tanh) - y) ** 2))(params)
        scale = 1 / np.maximum(np.sqrt(sum(np.sum(g**2) for g in grads)), 1)
        return [g * scale for g in grads]

    def mean(params: list[Any], X: Any, Y: Any) -> list[Any]:
        return [np.mean(g, axis=0) for g in lib.vmap(lambda x, y: one(params, x, y))(X, Y)]

    return mean, [draw.layers(inputs, width, 3), draw.normal(rows, inputs), draw.normal(rows, 3)]


def leapfrog(lib: Library, draw: Draws) -> Problem:
    """A trajectory of Hamiltonian Monte Carlo, for Bayesian logistic regression."""
    np, steps = lib.np, draw.size("steps", 8, 25, 100)
    rows, d = draw.size("rows", 30, 200, 1500), draw.size("variables", 3, 12, 50)

    def trajectory(q: Any, p: Any, X: Any) -> list[Any]:
        force = lib.grad(lambda q: -np.sum(np.logaddexp(0, -(X @ q))) - np.sum(q**2) / 2)

        def step(state: list[Any], _: None) -> tuple[list[Any], None]:
            q = state[0] + 0.005 * state[1]
            p = state[1] + 0.01 * force(q)
            return [q + 0.005 * p, p], None

        return lib.scan(step, [q, p], None, length=steps)[0]

    return trajectory, [draw.normal(*shape, dtype="d") for shape in ([d], [d], [rows, d])]


def rnn(lib: Library, draw: Draws) -> Problem:
    np, steps, rows = lib.np, draw.size("steps", 10, 40, 200), draw.size("rows", 2, 12, 48)
    inputs, width = draw.size("inputs", 2, 6, 20), draw.size("width", 8, 32, 100)

    def loss(params: list[Any], xs: Any, ys: Any) -> Any:
        W, b, V, c, U = params

        def step(h: Any, x: Any) -> tuple[Any, Any]:
            h = np.tanh(x @ W + h @ U + b)
            return h, h @ V + c

        return np.mean((lib.scan(step, numpy.zeros((rows, width), "f"), xs)[1] - ys) ** 2)

    params = [*draw.layers(inputs, width, 2), draw.matrix(width, width)]
    return lib.grad(loss), [params, draw.normal(steps, rows, inputs), draw.normal(steps, rows, 2)]


def kalman(lib: Library, draw: Draws) -> Problem:
    np, steps = lib.np, draw.size("steps", 40, 200, 1000)
    n, m = draw.size("states", 2, 5, 12), draw.size("sensors", 2, 3, 8)

    def loss(params: list[Any], ys: Any) -> Any:
        A, H, q, r = params
        Q, R = np.diag(np.exp(q)), np.diag(np.exp(r))

        def step(state: list[Any], y: Any) -> tuple[list[Any], Any]:
            mean, P = A @ state[0], A @ state[1] @ A.T + Q
            S, error = H @ P @ H.T + R, y - H @ mean
            gain = np.linalg.solve(S, H @ P).T
            surprise = error @ np.linalg.solve(S, error) + np.linalg.slogdet(S)[1]
            return [mean + gain @ error, P - gain @ S @ gain.T], surprise / 2

        return np.sum(lib.scan(step, [numpy.zeros(n), numpy.eye(n)], ys)[1])

    params = [draw.matrix(n, n, dtype="d") / 2, *(draw.normal(*s, dtype="d") for s in ([m, n], [n], [m]))]
    return lib.grad(loss), [params, draw.normal(steps, m, dtype="d")]


def rk4(lib: Library, draw: Draws) -> Problem:
    """The rates of Lotka and Volterra's equations, fitted to a path."""
    np, steps = lib.np, draw.size("steps", 50, 400, 5000)
    h = 10 / steps

    def loss(p: Any, seen: Any) -> Any:
        def slope(y: Any) -> Any:
            return np.stack([p[0] * y[0] - p[1] * y[0] * y[1], p[2] * y[0] * y[1] - p[3] * y[1]])

        def step(y: Any, _: None) -> tuple[Any, Any]:
            a = slope(y)
            b = slope(y + h / 2 * a)
            c = slope(y + h / 2 * b)
            y = y + h / 6 * (a + 2 * b + 2 * c + slope(y + h * c))
            return y, y

        return np.mean((lib.scan(step, numpy.array([1.0, 0.5]), None, length=steps)[1] - seen) ** 2)

    return lib.grad(loss), [1 + draw.normal(4, dtype="d", scale=0.1), draw.normal(steps, 2, dtype="d")]


_ALL = (
    gaussian_process,
    sine_network,
    attention,
    physics,
    stacked,
    embedding,
    clipped,
    leapfrog,
    rnn,
    kalman,
    rk4,
)
MODELS = {model.__name__: model for model in _ALL}
LOOPED = {"leapfrog", "rnn", "kalman", "rk4"}


def problem(lib: Library, name: str, seed: int, large: bool) -> tuple[Problem, dict[str, int]]:
    """The function and its arguments, then the sizes that were drawn."""
    draw = Draws([seed, list(MODELS).index(name), large], large)
    return MODELS[name](lib, draw), draw.sizes


def joined(results: Any) -> numpy.ndarray:
    return numpy.concatenate(results if isinstance(results, list) else [results], axis=None)
