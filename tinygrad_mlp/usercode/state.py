"""Everything that a person's functions can reach, saved so that it can be put back."""

import dis
import random
import site
import sys
import sysconfig
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from pathlib import Path as FilePath
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

Path = tuple[Any, ...]
Place = tuple[Any, Any]  # a holder, and a key in it

_LIBRARIES = [
    FilePath(__file__).parents[1],
    *map(FilePath, [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]),
]
_WRAPPERS = {
    MethodType: ("__self__", "__func__"),
    partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    np.vectorize: ("pyfunc",),
}
_MISSING = object()


@cache
def is_own_file(name: str) -> bool:
    """Whether this is the person's file or notebook cell, rather than a library's."""
    return not name.startswith("<frozen") and not any(map(FilePath(name).is_relative_to, _LIBRARIES))


def is_own(x: Any) -> bool:
    """Whether the person wrote this function, class or module."""
    if isinstance(x, FunctionType):
        return is_own_file(x.__code__.co_filename)
    name = x.__name__ if isinstance(x, ModuleType) else x.__module__
    module = x if isinstance(x, ModuleType) else sys.modules.get(name)
    file = getattr(module, "__dict__", {}).get("__file__")
    return is_own_file(file) if file else name.partition(".")[0] not in sys.stdlib_module_names


def is_number(x: Any) -> bool:
    if isinstance(x, np.ndarray | np.number):
        return x.dtype.kind in "fiu" and not isinstance(x, np.memmap)
    return type(x) in (int, float)


def is_table(x: Any) -> bool:
    """Whether `x` is a list that spells an array, as the weights of a network without NumPy do."""
    if type(x) is not list or not x:
        return False
    if type(x[0]) is list:
        return all(map(is_table, x)) and len({np.shape(row) for row in x}) == 1
    return all(isinstance(item, int | float) for item in x)


@lru_cache(maxsize=1024)
def _names_used(code: CodeType, *ways: str) -> tuple[str, ...]:
    """By the instructions whose names end so, also in the functions inside it."""
    names = [i.argval for i in dis.get_instructions(code) if i.opname.endswith(ways)]
    inner = [name for x in code.co_consts if isinstance(x, CodeType) for name in _names_used(x, *ways)]
    return tuple(dict.fromkeys([*names, *inner]))


@lru_cache(maxsize=1024)
def _set_before_use(code: CodeType) -> frozenset[str]:
    uses = [i for i in dis.get_instructions(code) if i.opname.endswith(("_GLOBAL", "_DEREF"))]
    firsts = {i.argval: i.opname for i in reversed(uses)}
    return frozenset(name for name, use in firsts.items() if use.startswith("STORE"))


def _cells(f: FunctionType) -> dict[str, Any]:
    return dict(zip(f.__code__.co_freevars, f.__closure__ or (), strict=True))


def _variable(f: FunctionType, name: str) -> Any:
    if name not in f.__code__.co_freevars:
        return f.__defaults__ if name == "__defaults__" else f.__globals__.get(name, _MISSING)
    with suppress(ValueError):  # not yet assigned
        return _cells(f)[name].cell_contents
    return _MISSING


def _variables(f: FunctionType) -> dict[str, Any]:
    code = f.__code__
    found = {name: _variable(f, name) for name in _names_used(code, "_DEREF") if name in code.co_freevars}
    if is_own(f):
        names = (*_names_used(code, "_GLOBAL", "_NAME"), "__defaults__")
        return found | {name: _variable(f, name) for name in names}
    # Of a library's function, such as a decorator's wrapper, only the person's code in it matters.
    return {name: x for name, x in found.items() if isinstance(x, FunctionType | MethodType)}


def _attributes(x: Any) -> dict[str, Any]:
    kinds = [kind for kind in type(x).__mro__ if "__slots__" in vars(kind)]
    slots = [name for kind in kinds for name, v in vars(kind).items() if isinstance(v, MemberDescriptorType)]
    return {name: getattr(x, name, _MISSING) for name in slots} | getattr(x, "__dict__", {})


def parts(x: Any) -> dict[Any, Any]:
    """What `x` holds, by key. A library's objects are not looked into."""
    if isinstance(x, dict):
        return dict(x)
    if isinstance(x, tuple) and hasattr(x, "_fields"):
        return dict(zip(x._fields, x, strict=True))
    if isinstance(x, list | tuple | deque) or (isinstance(x, np.ndarray) and x.dtype == object and x.ndim):
        return dict(enumerate(x))
    if isinstance(x, FunctionType):
        return _variables(x)
    if type(x) in _WRAPPERS:
        return {name: getattr(x, name) for name in _WRAPPERS[type(x)]}
    if isinstance(x, ModuleType | type):
        members = vars(x).items() if is_own(x) else ()
        return {k: v for k, v in members if not k.startswith("__") or isinstance(v, FunctionType)}
    return _attributes(x) if isinstance(x, SimpleNamespace) or is_own(type(x)) else {}


def at(x: Any, path: Path) -> Any:
    """What is now at the end of `path`."""
    for key in path:
        if isinstance(x, FunctionType):
            x = _variable(x, key)
        elif type(x) in (dict, list, tuple):
            x = x[key]
        else:
            x = key if isinstance(key, type) else parts(x)[key]
    return x


def is_set(x: Any) -> bool:
    """Not so for what `at` finds in a variable that has no value yet."""
    return x is not _MISSING


def put_at(x: Any, path: Path, value: Any) -> None:
    _put(at(x, path[:-1]), path[-1], value)


def _put(holder: Any, key: Any, value: Any) -> None:
    if isinstance(holder, FunctionType) and key in holder.__code__.co_freevars:
        cell = _cells(holder)[key]
        delattr(cell, "cell_contents") if value is _MISSING else setattr(cell, "cell_contents", value)
    elif isinstance(holder, FunctionType) and key != "__defaults__":
        _put(holder.__globals__, key, value)
    elif isinstance(holder, dict) and value is _MISSING:
        holder.pop(key, None)
    elif isinstance(holder, dict | list | deque | np.ndarray):
        holder[key] = value
    elif value is _MISSING:
        (type if isinstance(holder, type) else object).__delattr__(holder, key)
    elif type(holder) not in _WRAPPERS:
        (type if isinstance(holder, type) else object).__setattr__(holder, key, value)


def _refill(holder: Any, saved: dict[Any, Any]) -> None:
    # A changed copy of a function may name other globals, which are not new for that.
    now = (
        {key: _variable(holder, key) for key in saved} if isinstance(holder, FunctionType) else parts(holder)
    )
    if isinstance(holder, dict | list | deque) and list(now) != list(saved):
        holder.clear()
        holder.update(saved) if isinstance(holder, dict) else holder.extend(saved.values())
        return
    for key in now | saved:
        if now.get(key, _MISSING) is not (value := saved.get(key, _MISSING)):
            _put(holder, key, value)


@dataclass(eq=False)
class Held:
    """A number or an array, with a copy of its contents and every path that leads to it."""

    value: Any
    saved: Any
    paths: list[Path] = field(default_factory=list)
    places: list[Place] = field(default_factory=list)


class State:
    """The containers, objects, variables, arrays and random generators behind `roots`, as they are now."""

    def __init__(self, roots: dict[str, Any]) -> None:
        self.roots = roots
        self.functions: list[FunctionType] = []
        self._held: dict[Any, Held] = {}
        self._holders: list[tuple[Any, dict[Any, Any]]] = []
        self._places: dict[int, list[Place]] = defaultdict(list)
        self._undo = [partial(np.random.set_state, np.random.get_state()), _undoing(random)]
        queue: deque[tuple[Path, Any]] = deque([((), roots)])
        # What a variable such as `layer` has left from an earlier loop goes by its lasting path.
        self._left_over: deque[tuple[Path, Any, Any]] = deque()
        while queue or self._left_over:
            queue += self._visit(*queue.popleft()) if queue else self._meet(*self._left_over.popleft())

    @property
    def held(self) -> list[Held]:
        return list(self._held.values())

    def _visit(self, path: Path, holder: Any) -> Iterator[tuple[Path, Any]]:
        inside = parts(holder)
        if isinstance(holder, FunctionType) and is_own(holder):
            self.functions.append(holder)
        if not isinstance(holder, tuple) and (inside or _is_fillable(holder)):
            self._holders.append((holder, inside))
        if isinstance(holder, _WITH_A_STATE):
            self._undo.append(_undoing(holder))
        for key, x in [*inside.items(), *_classes(holder)]:
            if is_number(x) or is_table(x) or (isinstance(x, np.ndarray) and x.dtype == bool):
                self._hold((*path, key), (holder, key), x)
            elif isinstance(x, str) or x is None or x is _MISSING:
                continue
            elif isinstance(holder, FunctionType) and key in _set_before_use(holder.__code__):
                self._left_over.append(((*path, key), holder, x))
            else:
                yield from self._meet((*path, key), holder, x)

    def _meet(self, path: Path, holder: Any, x: Any) -> Iterator[tuple[Path, Any]]:
        if id(x) not in self._places:
            yield path, x
        self._places[id(x)].append((holder, path[-1]))

    def _hold(self, path: Path, place: Place, x: Any) -> None:
        """An array is one thing under all its names. Equal numbers are not."""
        holder, key = place
        if isinstance(holder, FunctionType):
            holder = _cells(holder).get(key, holder.__globals__)
        home = vars(holder) if isinstance(holder, ModuleType) else holder
        identity = id(x) if isinstance(x, np.ndarray | list) else (id(home), key)
        if identity not in self._held:
            self._held[identity] = Held(x, np.array(x) if isinstance(x, np.ndarray | list) else x)
            self._holders += [(row, parts(row)) for row in _rows(x)]
        self._held[identity].paths.append(path)
        self._held[identity].places.append(place)

    def restore(self) -> None:
        for holder, saved in self._holders:
            _refill(holder, saved)
        for held in self._held.values():
            if isinstance(held.value, np.ndarray) and held.value.flags.writeable:
                if held.value.shape != held.saved.shape:
                    held.value.resize(held.saved.shape, refcheck=False)
                held.value[...] = held.saved
        for undo in self._undo:
            undo()

    def replace(self, values: Mapping[Held, Any]) -> None:
        """Put other values in. A like array is written into the old one, so that its views follow."""
        rebuilt: dict[int, list[Any]] = {}

        def put(holder: Any, key: Any, value: Any) -> None:
            if not isinstance(holder, tuple):
                return _put(holder, key, value)
            items = rebuilt.setdefault(id(holder), list(holder))
            items[list(parts(holder)).index(key)] = value
            for place in self._places[id(holder)]:
                put(*place, tuple.__new__(type(holder), items))

        for held, value in values.items():
            old = held.value
            if isinstance(old, list):
                _write_table(old, value.tolist() if isinstance(value, np.ndarray) else value)
                continue
            arrays = isinstance(old, np.ndarray) and isinstance(value, np.ndarray | np.number)
            if arrays and old.dtype == value.dtype and old.flags.writeable:
                old[...] = value
                continue
            value = np.array(value).view(type(old)) if arrays else value
            value = value.copy() if isinstance(value, np.ndarray) else value  # their code may write into it
            for place in held.places:
                put(*place, value)


def _rows(x: Any) -> list[Any]:
    return [x, *(row for item in x for row in _rows(item))] if type(x) is list else []


def _write_table(table: list[Any], values: Any) -> None:
    for i, item in enumerate(table):
        if type(item) is list:
            _write_table(item, values[i])
        else:
            table[i] = values[i]


_WITH_A_STATE = (np.random.Generator, np.random.RandomState, random.Random, set)


def _undoing(x: Any) -> partial[Any]:
    if isinstance(x, np.random.Generator):
        return partial(setattr, x.bit_generator, "state", x.bit_generator.state)
    if isinstance(x, np.random.RandomState):
        return partial(x.set_state, x.get_state(legacy=False))
    if isinstance(x, set):
        return partial(_refill_set, x, set(x))
    return partial(x.setstate, x.getstate())


def _refill_set(x: set[Any], saved: set[Any]) -> None:
    x.intersection_update(saved)
    x.update(saved)


def _is_fillable(x: Any) -> bool:
    return isinstance(x, dict | list | deque | SimpleNamespace) or is_own(type(x))


def _classes(x: Any) -> list[tuple[type, type]]:
    """The person's classes that `x` gets its methods from. In a path, a class stands for itself."""
    return [(kind, kind) for kind in (x if isinstance(x, type) else type(x)).__mro__ if is_own(kind)]
