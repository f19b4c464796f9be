"""Tripwires: for the length of a trace, a place holds something that tells when it is used.

They show which of the functions that the code could call it really does call. A wire passes everything on to
what it stands for, so other threads, and whoever keeps one, go on as before.
"""

import functools
import operator
import pkgutil
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

from tinygrad_mlp.compiler.guards.owners import module_of
from tinygrad_mlp.compiler.guards.places import Place, is_descriptor

_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
_PROTOCOLS = """lt le gt ge eq ne neg pos abs invert bool float int index hash repr str format len iter next
    reversed contains getitem setitem delitem setattr enter exit array buffer copy deepcopy
    instancecheck subclasscheck"""
SPECIAL_METHODS = [f"__{side}{name}__" for name in _OPERATORS for side in ("", "r", "i")]
SPECIAL_METHODS += [f"__{name}__" for name in _PROTOCOLS.split()]
# Their threads run none of the user's code.
_BYSTANDERS = ("ipykernel", "IPython", "tqdm", "debugpy", "_pydevd_bundle", "pydevd")


class Tripwire:
    """Calls `trip`, and then acts as `target` would."""

    __slots__ = ("_target", "_trip")
    _target: Any
    _trip: Callable[[], object]

    def __init__(self, target: Any, trip: Callable[[], object]) -> None:
        object.__setattr__(self, "_target", target)
        object.__setattr__(self, "_trip", trip)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._target)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._target, name)
        self._trip()
        return found

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        self._trip()
        return self._target.__get__(instance, owner) if is_descriptor(self._target) else self._target

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self._trip()
        return self._target(*args, **kwargs)

    def __mro_entries__(self, bases: Any) -> tuple[Any]:
        return (self._target,)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A function is pickled by its name, under which pickle may now find the wire."""
        target = self._target
        if isinstance(target, FunctionType | type) or isinstance(
            found := self._special("__reduce_ex__", protocol), str
        ):
            return pkgutil.resolve_name, (f"{target.__module__}:{target.__qualname__}",)
        return found

    def _special(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        self._trip()
        method = operator.truth if name == "__bool__" else getattr(type(self._target), name, None)
        return NotImplemented if method is None else method(self._target, *map(unwired, args), **kwargs)


def _forward(name: str) -> Callable[..., Any]:
    return lambda self, /, *args, **kwargs: self._special(name, *args, **kwargs)


for _name in SPECIAL_METHODS:
    setattr(Tripwire, _name, _forward(_name))


class Detour(Tripwire):
    """Stands for a function, and has `around(function, ...)` answer its calls."""

    __slots__ = ("_call",)

    def __init__(self, target: Any, around: Callable[..., Any]) -> None:
        super().__init__(target, lambda: None)
        object.__setattr__(self, "_call", functools.partial(around, target))

    __call__ = property(lambda self: self._call)  # no frame comes between the caller and `around`

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return MethodType(self, instance) if instance is not None and is_descriptor(self._target) else self


def is_alone() -> bool:
    """Whether no other thread could meet a wire. Only then may one stand for data, which `is` could tell."""
    others = [x for x in threading.enumerate() if x is not threading.current_thread()]
    homes = [module_of(getattr(x, "_target", None) or type(x)) for x in others]
    return all(home.partition(".")[0] in _BYSTANDERS for home in homes)


def unwired(value: Any) -> Any:
    return value._target if issubclass(type(value), Tripwire) else value


@dataclass
class Wire:
    """While it is laid, the place holds `stand_in` for `original`. What others put there meanwhile stays."""

    place: Place
    original: Any
    stand_in: Any
    needed: bool = True

    def lay(self) -> None:
        if self.needed and self.place.read() is self.original:
            self.place.assign(self.stand_in)

    def lift(self) -> None:
        if self.place.read() is self.stand_in:
            self.place.assign(self.original)
