"""HIPS autograd."""

from typing import Any

import autograd
import autograd.numpy as np
from autograd.scipy.special import expit

from benchmarks import functions
from benchmarks.contenders.with_numpy import training
from benchmarks.worker import Trial
from benchmarks.workloads import Workload

ACTIVATIONS = {"sigmoid": expit, "relu": lambda z: np.maximum(z, 0), "tanh": np.tanh}


def eager(w: Workload, epochs: int) -> Trial:
    one_hot = np.eye(w.layers[-1], dtype=w.dtype)

    def loss(params: Any, h: Any, y: Any) -> Any:
        for i in range(0, len(params) - 2, 2):
            h = ACTIVATIONS[w.activation](h @ params[i] + params[i + 1])
        z = h @ params[-2] + params[-1]
        top = np.max(autograd.tracer.getval(z), axis=1, keepdims=True)
        log_total = np.log(np.sum(np.exp(z - top), axis=1, keepdims=True)) + top
        return np.sum((log_total - z) * (one_hot[y] / len(y)))

    return training(w, epochs, autograd.value_and_grad(loss))


def derivative(transform: str, function: str, n: int) -> Trial:
    f, args = functions.problem(np, transform, function, n)
    derived = getattr(autograd, "hessian_vector_product" if transform == "hvp" else transform)(f)
    return Trial(lambda: derived(*args))
