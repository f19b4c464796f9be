"""The `lbfgs` solver: `minimize`, on the estimator's objective over all rows."""

import copy
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import ThreadpoolController

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.transforms.derivatives import value_and_grad
from tinygrad_mlp.nn.inputs import Array
from tinygrad_mlp.training.data import take_in
from tinygrad_mlp.training.examples import Examples
from tinygrad_mlp.training.minimizing import minimize
from tinygrad_mlp.training.objective import objective_of
from tinygrad_mlp.training.pairing import pairing_shape

_thread_pools = functools.cache(ThreadpoolController)


def lbfgs(e: Any, X: Any, y: Array, weights: Array | None) -> None:
    """Minimise the estimator's objective on all rows at once."""
    if e.dropout:
        raise ValueError("lbfgs needs the same loss at every look, which dropout breaks. Use solver='adam'.")
    parameters = e.model_.parameters()
    examples = take_in(e.model_, e._objective(e.model_), e.model_.dtype, X, y, weights).training
    limits = {"maxfun": e.max_fun, "maxiter": e.max_iter, "gtol": e.tol}
    # NumPy and SciPy each keep BLAS threads spinning, which costs small problems more than threads gain.
    small = len(y) * sum(x.size for x in parameters) < 10**9
    with np.errstate(all="ignore"), _thread_pools().limit(limits=1 if small else None, user_api="blas"):
        start = [x.numpy() for x in parameters]
        result = minimize(_whole_loss(e, examples), start, backend="eager", options=limits)
    if not (all(np.isfinite(x).all() for x in result.x) and np.isfinite(result.fun)):
        raise ValueError(
            "lbfgs reached non-finite weights or loss. Scale the features and targets to about 1."
        )
    for x, values in zip(parameters, result.x, strict=True):
        x.data[...] = values
    e.model_.eval()
    e.n_iter_, e.loss_ = min(result.nit, e.max_iter), float(result.fun)
    if e.verbose:
        print(f"lbfgs took {e.n_iter_} iterations, loss = {e.loss_:.8f}")
    if result.status:
        message = f"lbfgs failed to converge ({result.message}). Raise max_iter or scale the data."
        warnings.warn(message, ConvergenceWarning, stacklevel=4)


def _whole_loss(e: Any, examples: Examples) -> Callable[[list[Tensor]], Any]:
    """The objective as a function of the weights and biases."""
    model, blocks = copy.deepcopy(e.model_).train(), math.ceil(len(examples.y) / examples.block_rows)
    penalised, dtype = (
        e._objective(model, parts=blocks),
        model.dtype,
    )  # each block adds its part of the L2 term
    objective = objective_of(model, penalised, None, pairing_shape(model, penalised, examples))
    total = len(examples.y) if examples.weights is None else examples.weights.sum()

    def loss(parameters: list[Tensor], X: Any, y: Array, weights: Array | None) -> Tensor:
        cast = [ops.astype(x, dtype, copy=False) for x in parameters]
        for layer, weight, bias in zip(model.layers, cast[::2], cast[1::2], strict=True):
            layer.weight, layer.bias = weight, bias
        return objective(X, y, weights)

    def by_blocks(parameters: list[Tensor]) -> Any:
        """The tangent plane, summed block by block, so that no tape holds more rows than one."""
        here, value, slopes = [x.detach().numpy() for x in parameters], 0.0, [0.0] * len(parameters)
        for X, y, weights in examples.blocks():
            share = float((len(y) if weights is None else weights.sum()) / total)
            part, gradients = value_and_grad(loss)(here, X, y, weights)
            value += share * float(part)
            slopes = [slope + share * g for slope, g in zip(slopes, gradients, strict=True)]
        return value + sum(
            ((x - at) * slope).sum() for x, at, slope in zip(parameters, here, slopes, strict=True)
        )

    if blocks > 1:
        return by_blocks
    rows = next(examples.blocks())
    return lambda parameters: loss(parameters, *rows)
