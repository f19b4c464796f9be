"""Where Python keeps a value: a global, a closure's cell, an attribute. None of this runs user code."""

import gc
import keyword
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import CellType, FunctionType
from typing import Any

from tinygrad_mlp.compiler.guards.owners import Owner, owner_of
from tinygrad_mlp.compiler.source import Source

ABSENT: Any = type("Absent", (), {"__slots__": ()})()


@dataclass
class Place:
    """`read` gives `ABSENT` where there is no value, and `assign` takes it."""

    name: str
    read: Callable[[], Any]
    assign: Callable[[Any], object]
    quick: str | None = None  # an expression that reads a value that is present, in less time than a call


def attributes_of(holder: Any) -> Any:
    """The object's own dict, whatever its `__getattr__` would say."""
    if isinstance(holder, type):
        return type.__getattribute__(holder, "__dict__")
    for kind in type(holder).__mro__:
        if not isinstance(look := vars(kind).get("__getattribute__"), FunctionType | None):
            with suppress(AttributeError):
                return look(holder, "__dict__")
    return {}


def inherited(kind: type, name: str) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), ABSENT)


def is_descriptor(value: Any) -> bool:
    return hasattr(type(value), "__get__")


def is_hidden(holder: Any, name: str) -> bool:
    """Whether code of its class may answer for this attribute, in place of its own dict."""
    kind = type(holder)
    return is_descriptor(inherited(kind, name)) or type(inherited(kind, "__getattribute__")) is FunctionType


def dotted(source: Source, holder: Any, name: str) -> str | None:
    is_plain = not isinstance(inherited(type(holder), "__getattribute__"), FunctionType)
    is_safe = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    return f"{source.name(holder)}.{name}" if is_plain and is_safe else None


def _in_dict(name: str, scope: Callable[[], dict[str, Any]], quick: str | None) -> Place:
    def assign(value: Any) -> None:
        if value is ABSENT:
            scope().pop(name, None)
        else:
            scope()[name] = value

    return Place(name, lambda: scope().get(name, ABSENT), assign, quick)


def entry(source: Source, scope: dict[str, Any], name: str) -> Place:
    return _in_dict(name, lambda: scope, f"{source.name(scope)}[{source.name(name)}]")


def attribute(source: Source, holder: Any, name: str) -> Place:
    """An entry of an object's or a class's own dict."""
    if not isinstance(holder, type):
        if owner_of(type(holder)) is Owner.OURS:  # ours keep their dict, which is quicker to read
            return entry(source, attributes_of(holder), name)
        quick = None if is_hidden(holder, name) else dotted(source, holder, name)
        return _in_dict(name, lambda: attributes_of(holder), quick)

    def assign(value: Any) -> None:
        if value is ABSENT:
            type.__delattr__(holder, name)
        else:
            type.__setattr__(holder, name, value)

    (scope,) = gc.get_referents(attributes_of(holder))  # the dict behind the proxy, which is quicker to read
    return Place(name, lambda: scope.get(name, ABSENT), assign, entry(source, scope, name).quick)


def slot(source: Source, holder: Any, descriptor: Any) -> Place:
    def read() -> Any:
        try:
            return descriptor.__get__(holder)
        except (AttributeError, ValueError):
            return ABSENT

    def assign(value: Any) -> None:
        if value is ABSENT:
            descriptor.__delete__(holder)
        else:
            descriptor.__set__(holder, value)

    name = descriptor.__name__
    is_visible = inherited(type(holder), name) is descriptor
    return Place(name, read, assign, dotted(source, holder, name) if is_visible else None)


def cell(source: Source, holder: CellType, name: str) -> Place:
    place = slot(source, holder, vars(CellType)["cell_contents"])
    place.name = name
    return place
