"""`minimize`: SciPy's optimisers, on a container or a model, with compiled derivatives."""

import copy
import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import tree
from tinygrad_mlp.autograd.convert import as_tensor, floating
from tinygrad_mlp.autograd.core.runner import switched
from tinygrad_mlp.autograd.errors import TraceError, require
from tinygrad_mlp.autograd.transforms.derivatives import hessian, hvp, jacobian, value_and_grad
from tinygrad_mlp.compiler import jit
from tinygrad_mlp.nn.module import Module

_WITHOUT_GRADIENT = ("nelder-mead", "powell", "cobyla", "cobyqa")
_WITH_PRODUCTS = ("newton-cg", "trust-ncg", "trust-krylov", "trust-constr")
_WITH_HESSIAN = ("dogleg", "trust-exact")


def minimize(
    f: Callable[..., Any],
    x0: Any,
    method: str = "L-BFGS-B",
    *,
    args: tuple[Any, ...] = (),
    bounds: Any = None,
    constraints: Any = (),
    tol: float | None = None,
    callback: Callable[..., Any] | None = None,
    backend: str | None = None,
    options: dict[str, Any] | None = None,
    **more_options: Any,
) -> Any:
    """Minimise the scalar `f(x, *args)` from `x0`: an array, a container of arrays, or a Module.

    This is `scipy.optimize.minimize` in float64, given the derivatives that `method` wants. Other keywords,
    such as `maxiter`, are the method's options. The result's `.x` has the form and dtypes of `x0`, which is
    left as it is; of a Module, it is a copy in which the parameters that are not frozen have moved.

    `f`, `callback` and constraints given as dicts get `x` in that form too. `bounds` and SciPy's constraint
    classes are about one vector of all the entries, in order. `backend` is `jit`'s, or "eager".

    >>> found = minimize(lambda p: (p["a"] - 3) ** 2 + np.sum(p["b"] ** 2), {"a": 0.0, "b": np.ones(2)})
    >>> found.x["a"].round(6), found.success
    (np.float64(3.0), True)
    """
    optimize, point, name = require("scipy.optimize", "scipy"), _Point(x0), method.lower()

    def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
        return function if backend == "eager" else _or_eager(jit(function, backend), function)

    def on_vector(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda vector, *args: function(point.at(point.cut(as_tensor(vector))), *args)

    loss, by_parts = on_vector(f), value_and_grad(lambda parts, *args: f(point.at(parts), *args))

    def value_and_gradient(vector: Any, *args: Any) -> tuple[Any, Any]:
        value, gradients = by_parts(point.cut(vector), *args)  # cutting it up need not be on the tape
        return value, np.concatenate(gradients, axis=None)

    given: dict[str, Any] = {"fun": compiled(value_and_gradient), "jac": True}
    if name in _WITHOUT_GRADIENT:
        given = {"fun": compiled(_values(loss))}
    elif name in _WITH_PRODUCTS:
        given["hessp"] = compiled(lambda vector, v, *args: hvp(lambda x: loss(x, *args), vector, v))
    elif name in _WITH_HESSIAN:
        given["hess"] = compiled(hessian(loss))

    def with_jacobian(constraint: Any) -> Any:
        if not isinstance(constraint, dict):
            return constraint
        function = on_vector(constraint["fun"])
        return constraint | {"fun": compiled(_values(function)), "jac": compiled(jacobian(function))}

    with switched(recording=False):  # so that results are arrays, whatever Tensors `f` captures
        result = optimize.minimize(
            x0=point.start,
            args=args,
            method=method,
            bounds=bounds,
            constraints=[
                *map(with_jacobian, constraints if isinstance(constraints, list | tuple) else [constraints])
            ],
            tol=tol,
            callback=callback and _in_form(callback, point),
            options=(options or {}) | more_options,
            **given,
        )
    result.x = point.in_form(result.x)
    return result


class _Point:
    """The entries of `x0` that may move, as one float64 vector."""

    def __init__(self, x0: Any) -> None:
        leaves, self._structure = tree.flatten(x0)
        self._leaves = [copy.deepcopy(x) if isinstance(x, Module) else x for x in leaves]
        parts, self._parts = tree.flatten([_moving(x) for x in self._leaves])
        self._arrays = [as_tensor(x).detach().numpy() for x in parts]
        self._ends = list(itertools.accumulate((x.size for x in self._arrays), initial=0))
        if not self._ends[-1]:
            raise ValueError("minimize has nothing to move: x0 is empty, or all its parameters are frozen.")
        self.start = np.concatenate(self._arrays, axis=None, dtype=float)

    def cut(self, vector: Any) -> list[Any]:
        return [
            vector[a:b].reshape(x.shape)
            for x, (a, b) in zip(self._arrays, itertools.pairwise(self._ends), strict=True)
        ]

    def at(self, parts: list[Any]) -> Any:
        """What the function gets for the parts of a vector, which are Tensors."""
        values = tree.unflatten(self._parts, [x if x.ndim else x[()] for x in parts])
        pairs = zip(self._leaves, values, strict=True)
        leaves = [
            x.with_parameters(dict(x.named_parameters()) | v) if isinstance(x, Module) else v
            for x, v in pairs
        ]
        return tree.unflatten(self._structure, leaves)

    def in_form(self, vector: Any) -> Any:
        """What the user gets for this array."""
        arrays = [
            x.astype(floating(like.dtype))[()] for x, like in zip(self.cut(vector), self._arrays, strict=True)
        ]
        leaves = tree.unflatten(self._parts, arrays)
        for i, x in enumerate(self._leaves):
            if isinstance(x, Module):
                values, leaves[i] = leaves[i], copy.deepcopy(x)
                leaves[i].load_state_dict(x.state_dict() | values)
        return tree.unflatten(self._structure, leaves)


def _moving(x: Any) -> Any:
    return {name: p for name, p in x.named_parameters() if p.requires_grad} if isinstance(x, Module) else x


def _values(f: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: as_tensor(f(*args)).numpy()


def _in_form(callback: Callable[..., Any], point: _Point) -> Callable[..., Any]:
    """SciPy tells a callback's two styles by the name of its parameter, which `wraps` passes on."""

    @functools.wraps(callback)
    def call(*args: Any, intermediate_result: Any = None) -> Any:
        if intermediate_result is None:
            return callback(point.in_form(args[0]), *args[1:])
        so_far = type(intermediate_result)(intermediate_result, x=point.in_form(intermediate_result.x))
        return callback(intermediate_result=so_far)

    return call


def _or_eager(compiled: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        nonlocal compiled
        try:
            return compiled(*args)
        except TraceError as error:
            if compiled is function:
                raise
            warnings.warn(
                f"The function cannot be compiled, so minimize runs it eagerly. {error}", stacklevel=2
            )
            compiled = function
            return function(*args)

    return call
