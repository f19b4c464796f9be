"""A gradient as SciPy's optimisers call it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import minimize

from benchmarks.functions import point
from benchmarks.worker import Trial


def replay(value_and_grad: Callable[[Any], Any], n: int) -> Trial:
    """Run L-BFGS, then time the evaluations that it asked for, without SciPy's own arithmetic.

    SciPy passes a NumPy array and needs a float and a NumPy array back, so those conversions are timed.
    """
    visited = []

    def evaluate(x: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = value_and_grad(x)
        return float(value), np.asarray(gradient)

    def visit(x: np.ndarray) -> tuple[float, np.ndarray]:
        visited.append(x.copy())
        return evaluate(x)

    found = minimize(visit, point(n), jac=True, method="L-BFGS-B", options={"maxiter": 10}).x
    return Trial(lambda: [evaluate(x) for x in visited], lambda: found, steps=len(visited))
