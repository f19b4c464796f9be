"""Which of NumPy's functions each of ours stands for."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {}


def implements(*functions: Callable[..., Any]) -> Callable[[F], F]:
    """Have these NumPy functions call the decorated one when they are given a Tensor."""

    def register(ours: F) -> F:
        FUNCTIONS.update(dict.fromkeys(functions, ours))
        ours.__doc__ = ours.__doc__ or f"`np.{functions[0].__name__}`, recorded on the tape."
        return ours

    return register
