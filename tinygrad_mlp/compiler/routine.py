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
