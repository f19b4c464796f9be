"""A person's gradients, and where in the outcome of their code each is found."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.explain.recorded import Path

Array = NDArray[Any]
Gradients = dict[str, Array]


@dataclass(frozen=True, eq=False)
class Claim:
    """A person's gradient for `name`. It is right if it is the true one times one of `factors`."""

    name: str
    hand: Array
    intermediate: bool
    factors: tuple[int, ...] = (1,)
    convention_seen: bool = False  # whether another gradient is right with one of those factors
    noise: float = 0.0  # rounding that came in after the gradient was computed, as from an update

    @property
    def label(self) -> str:
        return f"d{self.name}"


@dataclass(frozen=True)
class Source:
    """At `path` stands the gradient of `name`, or with `is_update` its value after a step."""

    name: str
    path: Path
    intermediate: bool = False
    is_update: bool = False


def is_numeric(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.dtype.kind in "fiu"
    return type(value) in (int, float) or (
        hasattr(value, "__array__") and np.asarray(value).dtype.kind in "fiu"
    )
