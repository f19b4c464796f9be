"""A program as the back ends take it: arrays in, and stores into arrays."""

from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from tinygrad_mlp.graph.program import Var


@dataclass
class Routine:
    """Computes `values` in order, then writes the second of each pair in `stores` into the first.

    `arrays` are what a call passes, all C-ordered: the inputs, and the destinations of the stores.
    Those in `fresh` hold nothing of value until the call has succeeded.
    """

    arrays: list[Var]
    values: list[Var]
    stores: list[tuple[Var, Var]]
    fresh: set[Var]
    fixed: dict[int, NDArray[Any]] = field(default_factory=dict)  # by position, those that every call passes


@dataclass(eq=False)
class Repeat:
    """A loop. The arrays of its `step` are carries, shared values, slices, and rows of stacked results.

    `carried` and `stacked` say which of the loop's results those are.
    """

    step: Routine
    length: int
    reverse: bool
    carried: list[int]
    stacked: list[int]
    first_moving: int  # from this position on, each step gets another row of the array
    parallel: bool = False  # the steps are independent, and large enough for threads to share
    # The back end fills in the kernels of a step that is all native, and a maker of the loop in Python.
    kernels: Any = None
    run: Any = None
