"""`grad` and its family: functions that turn a function into its derivatives."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import tree
from tinygrad_mlp.autograd.transforms.jacobians import jacobians
from tinygrad_mlp.autograd.transforms.recording import Recording
from tinygrad_mlp.autograd.transforms.wrapping import transform

Function = Callable[..., Any]
Argnums = int | Sequence[int]


def _record(f: Function, argnums: Argnums, has_aux: bool, args: Sequence[Any], kwargs: Any) -> Recording:
    if type(argnums) is int and argnums == 0 and len(args) == 1 and not kwargs:
        return Recording(f, args[0], has_aux)
    single = isinstance(argnums, (int, np.integer))
    numbers: Any = [argnums] if single else list(argnums)  # type: ignore[arg-type]
    for i in numbers:
        if not -len(args) <= i < len(args):
            raise TypeError(f"argnums={argnums} needs more than the {len(args)} positional arguments given.")
    if not single and len({i % len(args) for i in numbers}) < len(numbers):
        raise ValueError(f"argnums={argnums} names an argument twice.")

    def at(point: Any) -> Any:
        arguments = list(args)
        for i, x in zip(numbers, [point] if single else point, strict=True):
            arguments[i] = x
        return f(*arguments, **kwargs)

    return Recording(at, args[numbers[0]] if single else tuple(args[i] for i in numbers), has_aux)


@transform
def value_and_grad(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Turn a scalar function into one that returns `(f(x), ∂f/∂x)`, or `((f(x), aux), ∂f/∂x)`.

    It fits `scipy.optimize.minimize(..., jac=True)` as it is.

    >>> value_and_grad(lambda x: np.sum(x**2))(np.array([1.0, 2.0]))
    (array(5.), array([2., 4.]))
    """

    def evaluate(*args: Any, **kwargs: Any) -> Any:
        run = _record(f, argnums, has_aux, args, kwargs)
        grads = run.gradient()
        return (run.value(), run.aux) if has_aux else run.value(), grads

    return evaluate


@transform
def grad(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Turn a scalar function into its gradient, which has the structure and shapes of the argument.

    `argnums` picks the argument, or a tuple of them. With `has_aux`, `f` returns `(value, aux)` and the
    result is `(gradient, aux)`.

    >>> grad(grad(lambda x: x**3))(2.0)
    array(12.)
    """

    def gradient(*args: Any, **kwargs: Any) -> Any:
        run = _record(f, argnums, has_aux, args, kwargs)
        return (run.gradient(), run.aux) if has_aux else run.gradient()

    return gradient


def vjp(f: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`f(*primals)` and a function from `v` to `vᵀ J`, a tuple with one entry for each primal.

    >>> out, pullback = vjp(lambda x: x**2, np.array([1.0, 2.0]))
    >>> pullback(np.array([1.0, 10.0]))
    (array([ 2., 40.]),)
    """
    run = Recording(lambda point: f(*point), primals, has_aux)

    def pullback(cotangent: Any) -> Any:
        return tree.unflatten(run.point_structure, run.pull(tree.flatten_like(run.structure, cotangent)))

    return (run.value(), pullback, run.aux) if has_aux else (run.value(), pullback)


def jvp(
    f: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """`f(*primals)` and `J v`, its derivative along `tangents`. Both are tuples with an entry per argument.

    >>> jvp(lambda x: x**2, (3.0,), (0.5,))
    (array(9.), array(3.))
    """
    if not (isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)):
        raise TypeError("jvp takes a tuple of arguments and a tuple of tangents: jvp(f, (x,), (v,)).")
    run = Recording(lambda point: f(*point), tuple(primals), has_aux)
    pushed = run.transposed().pull(tree.flatten_like(run.point_structure, tangents))
    results = run.value(), tree.unflatten(run.structure, pushed)
    return (*results, run.aux) if has_aux else results


@transform
def jacobian(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Turn a function into its Jacobian: `J[i, j] = ∂f(x)[i] / ∂x[j]`, of shape `f(x).shape + x.shape`.

    >>> jacobian(lambda x: x * x[0])(np.array([2.0, 3.0]))
    array([[4., 0.],
           [3., 2.]])
    """

    def evaluate(*args: Any, **kwargs: Any) -> Any:
        run = _record(f, argnums, has_aux, args, kwargs)
        result = tree.unflatten(
            run.structure, [tree.unflatten(run.point_structure, j) for j in jacobians(run)]
        )
        return (result, run.aux) if has_aux else result

    return evaluate


def hessian(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Turn a function into its second derivatives: `H[i, j] = ∂²f / ∂x[i] ∂x[j]`.

    >>> hessian(lambda x: x[0] ** 2 * x[1])(np.array([1.0, 3.0]))
    array([[6., 2.],
           [2., 0.]])
    """
    return jacobian(jacobian(f, argnums, has_aux), argnums, has_aux)


def hvp(f: Function, x: Any, v: Any) -> Any:
    """`H v`, the Hessian of the scalar `f` at `x` times `v`, at the cost of a few gradients.

    >>> hvp(lambda x: np.sum(x**3), np.array([1.0, 2.0]), np.array([1.0, 1.0]))
    array([ 6., 12.])
    """
    run = Recording(grad(f), x)
    return tree.unflatten(run.point_structure, run.pull(tree.flatten_like(run.structure, v), last=True))
