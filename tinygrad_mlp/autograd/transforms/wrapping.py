"""What a transform returns: a callable that knows how it was made, so that it can be pickled."""

import functools
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar, cast

Maker = TypeVar("Maker", bound=Callable[..., Callable[..., Any]])


class Transformed:
    """`__wrapped__`, under a transform such as `grad`."""

    __wrapped__: Callable[..., Any]

    def __init__(self, maker: Any, f: Callable[..., Any], args: Any, kwargs: Any) -> None:
        if not callable(f):
            raise TypeError(f"{maker.__name__} takes a function, not {type(f).__name__}.")
        functools.update_wrapper(self, f, updated=())
        self._recipe = maker, f, args, kwargs
        self._call = maker.__wrapped__(f, *args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        return own_name(self) or (Transformed, self._recipe)

    def __repr__(self) -> str:
        return f"{self._recipe[0].__name__}({self.__wrapped__!r})"


def own_name(wrapper: Any) -> str | None:
    """The name by which a decorated function is pickled, if `wrapper` has taken its place in its module."""
    name = getattr(wrapper, "__qualname__", "")
    return name if getattr(sys.modules.get(wrapper.__module__), name, None) is wrapper else None


def transform(make: Maker) -> Maker:
    @functools.wraps(make)
    def maker(f: Callable[..., Any], *args: Any, **kwargs: Any) -> Transformed:
        return Transformed(maker, f, args, kwargs)

    return cast("Maker", maker)
