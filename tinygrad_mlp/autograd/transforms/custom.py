"""`custom_op`: put any NumPy code on the tape, with the derivative that its author gives."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.array.backward import Tensors
from tinygrad_mlp.autograd.array.eager import EAGER
from tinygrad_mlp.autograd.convert import as_array, as_tensor, floating
from tinygrad_mlp.autograd.core.errors import ShapeError, TapeError
from tinygrad_mlp.autograd.core.op import EachInput, Op
from tinygrad_mlp.autograd.core.runner import switched
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.errors import UnsupportedError
from tinygrad_mlp.autograd.transforms import derivatives
from tinygrad_mlp.autograd.transforms.recording import generic


def custom_op(forward: Callable[..., Any], vjp: Callable[..., Any]) -> Op:
    """Make an op from `forward(*inputs)` and `vjp(g, out, *inputs)`, which returns a gradient per input.

    Both get copies of the arrays. Each gradient must have exactly its input's shape; None stands for zero,
    and with one input the tuple may be left off. Higher derivatives exist if `vjp` also runs on Tensors
    and works from its arguments, not from values that `forward` cached.

    >>> import tinygrad_mlp as tm
    >>> cube = custom_op(lambda x: x**3, lambda g, out, x: 3 * g * x**2)
    >>> tm.grad(cube)(2.0), tm.grad(tm.grad(cube))(2.0)
    (array(12.), array(12.))
    """
    name = getattr(forward, "__name__", "custom_op").replace("<lambda>", "custom_op")
    on_arrays = _on_copies(forward)

    def gradient(position: int, g: Any, out: Any, *inputs: Any, **params: Any) -> Any:
        grads = vjp(g, out, *inputs, **params)
        if not isinstance(grads, tuple | list):
            grads = (grads,)
        if len(grads) != len(inputs):
            raise ShapeError(f"The vjp of {name} gave {len(grads)} gradients for {len(inputs)} inputs.")
        shape = np.shape(inputs[position])
        if grads[position] is None:
            return np.zeros(shape, g.dtype)
        if np.shape(grads[position]) != shape:
            raise ShapeError(
                f"The vjp of {name} gave shape {np.shape(grads[position])} for input {position}, which has "
                f"shape {shape}. Sum the gradient over the axes along which that input was broadcast."
            )
        return grads[position]

    @functools.cache
    def backward_op(position: int) -> Op:
        function = functools.partial(gradient, position)
        rules = EachInput(_rule_of(function, on_arrays, name))
        return Op(f"{name}_vjp", _on_copies(function), rules, kind="opaque")

    def rule(position: int, xp: Any, *values: Any, **params: Any) -> Any:
        op = backward_op(position)
        return op(*values, **params) if isinstance(xp, Tensors) else op.forward(*values, **params)

    return Op(name, on_arrays, EachInput(rule), kind="opaque", doc=forward.__doc__ or name)


def _on_copies(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep the tape's arrays from code that may write to its arguments or reuse its result."""

    def call(*values: Any, **params: Any) -> Any:
        with switched(runner=EAGER):
            result = function(*(x.copy() if isinstance(x, np.ndarray) else x for x in values), **params)
            if isinstance(result, tuple):
                raise UnsupportedError(
                    "A custom op returns one array. Stack the results, or make an op for each."
                )
            array = as_array(result)
        return np.array(array, floating(array.dtype))

    return call


@np.errstate(all="ignore")
def _reads_cache(
    gradient: Callable[..., Any], forward: Callable[..., Any], at: int, out: Any, inputs: list[Any]
) -> bool:
    """Whether `gradient` answers the same arguments differently after `forward` saw input `at` moved."""
    x, g = np.asarray(inputs[at]), generic(out)
    step = np.sqrt(np.finfo(x.dtype).eps) * (abs(x) + (x == 0)) * np.sin(generic(x)) ** 2
    forward(*inputs[:at], x - step, *inputs[at + 1 :])
    moved = gradient(g, out, *inputs)
    forward(*inputs)
    return not np.array_equal(moved, gradient(g, out, *inputs), equal_nan=True)


def _rule_of(function: Callable[..., Any], forward: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Rules for a user's vjp, found by recording it."""

    def rule(position: int, xp: Any, g: Any, out: Any, *values: Any, **params: Any) -> Any:
        def varied(x: Tensor) -> Any:
            others = [v.copy() if hasattr(v, "copy") else v for v in values]
            return function(*others[:position], x, *others[position + 1 :], **params)

        if position >= 2:  # one of the op's own inputs, which follow `g` and `out`
            result, *inputs = (x._value if isinstance(x, Tensor) else x for x in values[1:])
            gradient, rerun = (functools.partial(f, **params) for f in (_on_copies(function), forward))
            if _reads_cache(gradient, rerun, position - 2, result, inputs):
                raise UnsupportedError(
                    f"The vjp of {name} uses values that its forward cached, so a higher derivative would "
                    "miss how they vary. Compute them inside the vjp, from its arguments."
                )
        try:
            share = derivatives.vjp(varied, as_tensor(values[position]).copy())[1](g)[0]
        except (TapeError, UnsupportedError) as error:
            raise UnsupportedError(
                f"A higher derivative or jvp of {name} needs a vjp that also runs on Tensors. {error}"
            ) from error
        return as_tensor(share) if isinstance(xp, Tensors) else np.asarray(share)

    return rule
