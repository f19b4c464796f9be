"""A person's two functions, run on copies of their arguments."""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import tree
from tinygrad_mlp.autograd.convert import as_array, same_bytes
from tinygrad_mlp.check.claims import Array, Claim, Gradients, Quantities
from tinygrad_mlp.check.verdicts import Precision
from tinygrad_mlp.explain.recorded import entries_of, entries_of_call, holds_floats, split_result, with_arrays

Function = Callable[..., Any]
_MOST_ROWS, _MOST_ENTRIES = 10_000, 25_000_000  # of a Jacobian


def copied(args: Sequence[Any]) -> Any:
    """Leaf by leaf, so that an array given twice becomes two arrays, as it is two quantities."""
    return tree.map_leaves(copy.deepcopy, tuple(args))


def in_float64(value: Any) -> Any:
    return value.astype(np.float64) if hasattr(value, "astype") and holds_floats(value) else value


def precision_of(values: Iterable[Any]) -> Precision:
    """That of the coarsest floats among `values`."""
    dtypes = [np.asarray(value).dtype for value in values if holds_floats(value)]
    return np.finfo(min([np.dtype(np.float64), *dtypes], key=lambda dtype: dtype.itemsize))


class Pair:
    """`value` is what the loss gave, and `readings` are the ways to understand what `hand` gave."""

    def __init__(self, loss: Function, hand: Function, args: tuple[Any, ...]) -> None:
        self.loss, self.args = loss, args
        self.entries = entries_of_call(loss, args)
        self.value, intermediates = self._run(args)
        self.quantities = Quantities(self.entries, entries_of(with_arrays(dict(intermediates))), self.value)
        # Straight after the plain forward, since that may have left a cache for `hand` to read.
        readings = self.quantities.readings(hand(*copied(args)))
        self.readings = [[self._as_jacobian(claim) for claim in claims] for claims in readings]

    def _run(self, args: Sequence[Any]) -> tuple[Array, dict[Any, Any]]:
        value, intermediates = split_result(self.loss(*copied(args)))
        return np.array(as_array(with_arrays(value)), np.float64), intermediates

    def repeats(self) -> bool:
        """Whether the forward gives its value again. This also puts back any cache that it keeps."""
        return same_bytes(self._run(self.args)[0], self.value)

    def value_at(self, point: Gradients) -> Array:
        """The forward in float64, with other values for some entries."""
        leaves = [point[e.name][()] if e.name in point else in_float64(e.value) for e in self.entries]
        value = self._run(tree.unflatten(tree.flatten(self.args)[1], leaves))[0]
        return value if value.size > 1 else value.reshape(())

    def precision(self, claims: list[Claim]) -> Precision:
        return precision_of([*(entry.value for entry in self.entries), *(claim.hand for claim in claims)])

    def _as_jacobian(self, claim: Claim) -> Claim:
        """A Jacobian may come as a matrix, outputs by inputs; an elementwise function's, as its diagonal."""
        out, shape, hand = self.value, self.quantities.shape(claim.name), claim.hand
        inputs = math.prod(shape)
        if out.size == 1:
            fits = hand.shape == out.shape + shape
            return dataclasses.replace(claim, hand=hand.reshape(shape)) if fits else claim
        if not 0 < out.size <= _MOST_ROWS or out.size * inputs > _MOST_ENTRIES:
            raise ValueError(
                f"The function returns shape {out.shape}, so {claim.label} is a Jacobian of {out.size:,} by "
                f"{inputs:,}. The limits are 1 to {_MOST_ROWS:,} rows and {_MOST_ENTRIES:,} entries. "
                "Return a scalar, or use smaller inputs."
            )
        if hand.shape == shape == out.shape:
            hand = np.diagflat(hand)
        fits = hand.shape == (out.size, inputs)
        return dataclasses.replace(claim, hand=hand.reshape(out.shape + shape)) if fits else claim
