"""`scan`: a loop that carries a state, and that compiles to a loop."""

import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import tree
from tinygrad_mlp.autograd.convert import as_array
from tinygrad_mlp.autograd.core.errors import ShapeError
from tinygrad_mlp.autograd.core.runner import mode
from tinygrad_mlp.autograd.core.tensor import Tensor, wrap
from tinygrad_mlp.autograd.ops.links import logs_of
from tinygrad_mlp.autograd.ops.odds import Crossing
from tinygrad_mlp.autograd.transforms.loops import Scan, is_number
from tinygrad_mlp.autograd.transforms.recording import results_of


def scan(
    f: Callable[[Any, Any], Any], init: Any, xs: Any = None, length: int | None = None, reverse: bool = False
) -> tuple[Any, Any]:
    """Run `carry, y = f(carry, x)` for each `x` along the first axis of `xs`. Gives `(carry, ys)`.

    The carry, `x` and `y` may be containers, or None. The carry keeps its shapes and dtypes, though a Python
    number in `init` takes the dtype that `f` gives it. Without `xs`, `length` says how many steps to take.

    >>> scan(lambda total, x: (total + x, total), 0.0, np.array([1.0, 2.0, 3.0]))
    (array(6.), array([0., 1., 3.]))
    """
    (leaves, carried), (sequences, sliced) = tree.flatten_present(init), tree.flatten_present(xs)
    starts, sequences = [x if is_number(x) else _carry(x) for x in leaves], list(map(_array, sequences))
    stacked, entering, leaving = None, Crossing(), Crossing()

    def step(carries: list[Any], slices: list[Any]) -> list[Any]:
        nonlocal stacked
        result = f(tree.unflatten(carried, carries), tree.unflatten(sliced, entering.unpack(slices)))
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError("The function given to scan must return a pair: (carry, y). y may be None.")
        (following, structure), (ys, stacked) = map(tree.flatten_present, result)
        if structure != carried:
            following = _matched(carried, result[0])
        return [*map(_like, carries, following), *leaving.pack(list(map(_array, ys)))]

    job = Scan(step, starts, entering.pack(sequences), _length(sequences, length), reverse)
    results, count = results_of(mode.runner.scan(job)), len(starts)
    return tree.unflatten(carried, results[:count]), tree.unflatten(stacked, leaving.unpack(results[count:]))


def _matched(structure: tree.Structure, carry: Any) -> list[Any]:
    """The parts of a carry that may be a list for a tuple, or have its keys in another order."""
    with suppress(ValueError):
        parts = tree.flatten_like(structure, carry)
        if not any(x is None or isinstance(x, tuple | list | dict) for x in parts):
            return parts
    raise ValueError(
        "In scan, the carry that the function returns must have the structure of init. "
        "A list counts as a container: for one array, use np.stack."
    )


def _array(x: Any) -> Any:
    if isinstance(x, Tensor):
        return x.detach() if is_number(x) else x
    return as_array(x)


def _carry(x: Any) -> Any:
    """A compiled loop carries values alone, so a probability forgets its scores in an eager one too."""
    return wrap(x._read(), x._node) if isinstance(x, Tensor) and logs_of(x) else _array(x)


def _like(old: Any, new: Any) -> Any:
    """The next value of a carry, provided that it fits the last."""
    new = _array(new).astype(old.dtype) if is_number(new) and not is_number(old) else _carry(new)
    if new.shape != np.shape(old) or not (is_number(old) or new.dtype == old.dtype):
        raise ShapeError(
            f"In scan, a carry of shape {np.shape(old)} and dtype {_array(old).dtype} came back with shape "
            f"{new.shape} and dtype {new.dtype}. Start it as it will be, as in np.zeros({new.shape}, "
            f"'{new.dtype}'), or cast it with astype."
        )
    return new


def _length(sequences: list[Any], length: int | None) -> int:
    if not all(x.ndim for x in sequences):
        raise ShapeError(
            "scan goes along the first axis of xs. A list counts as a container: make it an array."
        )
    lengths = {len(x) for x in sequences} | (set() if length is None else {operator.index(length)})
    if len(lengths) != 1 or min(lengths) < 0:
        raise ShapeError(
            f"scan needs one length of at least 0, from xs or length=, and got {sorted(lengths)}."
        )
    return lengths.pop()
