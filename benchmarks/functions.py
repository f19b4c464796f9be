"""NumPy functions to differentiate. Each is written once, over whichever `np` a library needs."""

from collections.abc import Callable
from typing import Any

import numpy

Function = Callable[[Any], Any]


def rosenbrock(np: Any, n: int) -> Function:
    return lambda x: np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def logistic(np: Any, n: int) -> Function:
    """Ridge logistic regression on 4n examples."""
    A = _matrix(4 * n, n)
    return lambda x: np.mean(np.logaddexp(0, -(A @ x))) + 0.01 * np.sum(x**2)


def layers(np: Any, n: int) -> Function:
    """From n values to n values, through two layers."""
    A = _matrix(n, n)
    return lambda x: np.sin(A @ np.tanh(A @ x)) * x


def chain(np: Any, n_ops: int) -> Function:
    """`n_ops` elementwise ops one after another, and a sum."""

    def f(x: Any) -> Any:
        for _ in range(n_ops // 4):
            x = np.tanh(x * 0.1) * 0.01 + x
        return np.sum(x)

    return f


def point(n: int, seed: int = 0) -> numpy.ndarray:
    return numpy.random.default_rng(seed).uniform(-1, 1, n)


def problem(np: Any, transform: str, function: str, n: int) -> tuple[Function, list[numpy.ndarray]]:
    """The function, and the float64 arguments of its `transform`."""
    f = {"rosenbrock": rosenbrock, "logistic": logistic, "layers": layers}[function](np, n)
    return f, [point(n), point(n, seed=1)] if transform == "hvp" else [point(n)]


def _matrix(rows: int, columns: int) -> numpy.ndarray:
    return numpy.random.default_rng(2).normal(0, columns**-0.5, (rows, columns))
