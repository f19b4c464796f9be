"""The objects that traced code can reach, and the facts about them on which its trace depends.

It starts from the function and its arguments, and goes on through containers, closures, and those attributes
whose names the code has mentioned so far.
"""

import array
import functools
import gc
import operator
import random
import sys
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, MappingView
from contextvars import ContextVar
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import tree
from tinygrad_mlp.autograd.core.op import Op
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.transforms.wrapping import Transformed
from tinygrad_mlp.compiler.guards import facts
from tinygrad_mlp.compiler.guards.bytecode import Reads, is_library, is_users, reads
from tinygrad_mlp.compiler.guards.facts import ATOMS, Fact
from tinygrad_mlp.compiler.source import Source

_FROZEN_ITERATOR = "False"  # nothing shows whether an iterator has advanced, so it counts as changed


def _wrapped(value: Any) -> list[Any] | None:
    """What a thin wrapper stands for, or None if `value` is not one."""
    if isinstance(value, MethodType | staticmethod | classmethod):
        return [value.__func__, getattr(value, "__self__", None)]
    if isinstance(value, BuiltinFunctionType):  # `draw = rng.normal`, `log = losses.append`
        return [value.__self__]
    if isinstance(value, functools.partial | functools.partialmethod):
        return [value.func, value.args, value.keywords]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, np.vectorize):
        return [value.pyfunc]
    if isinstance(value, functools._lru_cache_wrapper):  # its function, and the results that it hands out
        held = [part for part in gc.get_referents(value) if not isinstance(part, type)]
        return [x for part in held for x in (part.values() if isinstance(part, dict) else [part])]
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, MappingProxyType | MappingView):
        return gc.get_referents(value)
    if hasattr(type(value), "bit_generator"):
        return [value.bit_generator, value.bit_generator.seed_seq]
    if hasattr(type(value), "__jitted__") or isinstance(value, Transformed):
        return [value.__wrapped__]
    if hasattr(type(value), "tocsr"):  # a SciPy sparse matrix
        return [part for part in vars(value).values() if isinstance(part, np.ndarray | tuple | dict)]
    return [] if isinstance(value, Op | np.ufunc | np.dtype) else None


def _random_state(value: Any) -> tuple[Any, Any] | None:
    """How to get and set the state of a random generator, or None if `value` is not one."""
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate, value.setstate
    if "numpy.random" not in sys.modules:
        return None
    if isinstance(value, np.random.RandomState):
        return lambda: value.get_state(False), value.set_state
    if isinstance(value, np.random.SeedSequence):
        return lambda: value.n_children_spawned, lambda count: None  # a count that cannot be set back
    if isinstance(value, np.random.BitGenerator):
        return lambda: value.state, lambda state: setattr(value, "state", state)
    return None


class Reach:
    def __init__(self, source: Source, compile_: facts.Compile) -> None:
        self.facts: list[Fact] = []
        self.seen: dict[int, Any] = {}
        self.named: dict[int, tuple[Any, set[str]]] = {}  # arrays, and the variables that hold them
        self._unnamed: Counter[int] = Counter()  # how often each was reached in any other way
        self._source, self._compile = source, compile_
        self._names = Reads(attributes={"__wrapped__"})
        self._own_names: dict[type, set[str]] = defaultdict(set)  # by the type of `self`
        self._searched: set[type] = set()
        self._ran: set[CodeType] = set()
        self._waiting: dict[CodeType, list[FunctionType]] = defaultdict(list)
        self._holders: list[tuple[str, Any]] = []
        self._caches: list[tuple[Any, int]] = []
        self._noted: set[tuple[int, str]] = set()
        self._queue: deque[tuple[str, Any]] = deque()

    def add(self, label: str, value: Any) -> None:
        self._queue.append((label, value))
        self._drain()

    def add_globals(self, used: Reads, scope: dict[str, Any], builtins: dict[str, Any]) -> None:
        for name in used.globals:
            if name in scope or name not in builtins:
                self._entry(name, scope, name, name in used.contents, is_variable=True)
        self._drain()

    def running(self, code: CodeType) -> None:
        """`code` is about to run, so the closures of its functions count."""
        self._ran.add(code)
        for function in self._waiting.pop(code, ()):
            self._closure(function)
        self._drain()

    def mention(self, used: Reads, owner: type | None = None, users: bool = True) -> None:
        """Follow these attribute names too. `owner` is the type of the code's `self`."""
        known = self._vocabulary()
        self._names.attributes |= used.attributes
        self._names.methods |= used.methods
        self._names.spelled |= used.spelled
        self._names.anything |= used.anything and users
        if used.anything and owner is not None:  # our own code only searches `self`, for Tensors and modules
            self._searched.add(owner)
        (self._names.attributes if owner is None else self._own_names[owner]).update(used.own)
        if self._vocabulary() != known:
            self.look_again(
                None if used.anything else used.attributes | used.methods | used.own | used.spelled
            )

    def _vocabulary(self) -> tuple[int, ...]:
        names, own = self._names, sum(map(len, self._own_names.values()))
        return (
            len(names.attributes),
            len(names.methods),
            len(names.spelled),
            names.anything,
            len(self._searched),
            own,
        )

    def look_again(self, names: set[str] | None = None) -> None:
        """At every object met so far, or at those to which these names could matter."""
        for label, holder in self._holders:
            if names is None or _may_have(holder, names):
                self._attributes(label, holder)
        self._drain()

    def has_other_ways_to(self, array: Any) -> bool:
        return self._unnamed[id(array)] > 0

    def caches_grew(self) -> bool:
        return any(cache.cache_info().misses > misses for cache, misses in self._caches)

    def _drain(self) -> None:
        while self._queue:
            label, value = self._queue.popleft()
            if type(value) is np.ndarray:
                self._unnamed[id(value)] += 1
            if not isinstance(value, ATOMS) and id(value) not in self.seen:
                self.seen[id(value)] = value
                self._visit(label, value)

    def _visit(self, label: str, value: Any) -> None:
        if isinstance(value, Tensor):
            self.facts.append(facts.on_tape(self._source, label, value))
        elif isinstance(value, FunctionType):
            self._function(label, value)
        elif isinstance(value, ModuleType):
            if value.__name__ in ("random", "numpy.random"):
                self._queue.append((label, value.random))  # a method of the module's own generator
            if is_users(value.__name__, getattr(value, "__file__", None) or ""):
                self._hold(label, value)
        elif (parts := _wrapped(value)) is not None:
            self._queue.extend((label, part) for part in parts)
            if isinstance(value, functools._lru_cache_wrapper):
                self._caches.append((value, value.cache_info().misses))
        elif (access := _random_state(value)) is not None:
            self.facts.append(facts.random_state(self._source, label, *access))
        elif isinstance(value, Iterator):
            self.facts.append(Fact(f"the iterator {label}", _FROZEN_ITERATOR))
        elif isinstance(value, ContextVar):
            self.facts.append(facts.context(self._source, label, value))
            self._queue.append((label, value.get(None)))
        elif isinstance(value, operator.attrgetter):
            self.mention(Reads(anything=True))
        elif isinstance(value, array.array | bytearray) or _is_array_like(value):
            self._array(label, value)
        else:
            self._object(label, value)

    def _array(self, label: str, value: Any) -> None:
        self.facts.append(facts.contents(self._source, label, value, self._compile))
        self._queue.append((label, getattr(value, "_mask", None)))
        if isinstance(value, np.ndarray) and value.dtype.kind == "O":
            self._queue.extend((label, item) for item in value.flat)
        if hasattr(type(value), "iloc"):
            self.facts += [facts.slot(self._source, label, value, axis) for axis in ("index", "columns")]

    def _object(self, label: str, value: Any) -> None:
        if isinstance(value, list | dict | set | deque):
            self.facts.append(facts.items(self._source, label, value))
        if isinstance(value, list | dict | set | deque | tuple | frozenset):
            for key, item in tree.entries(value):
                self._queue.extend(
                    (f"{label}[{key!r:.30}]", x) for x in (key, item) if not isinstance(x, ATOMS)
                )
        kind = value if isinstance(value, type) else type(value)
        bases = [base for base in kind.__mro__ if not _is_library_class(base)]
        if kind.__module__ == "builtins" or (value is kind and not bases):
            return
        self._hold(label, value)
        self._queue.extend((base.__name__, base) for base in bases)
        if hasattr(value, "__dict__") and (value is not kind or is_users(str(kind.__module__))):
            self.facts.append(facts.no_new_attributes(self._source, label, value))

    def _function(self, label: str, function: FunctionType) -> None:
        if is_users(str(function.__module__), function.__code__.co_filename):
            self._queue.extend([(label, function.__defaults__), (label, function.__kwdefaults__)])
            self._hold(label, function)
        if function.__code__ in self._ran:
            self._closure(function)
        else:
            self._waiting[function.__code__].append(function)

    def _closure(self, function: FunctionType) -> None:
        code = function.__code__
        if is_users(str(function.__module__), code.co_filename):  # reloading a module may swap these
            for part in ("__code__", *["__defaults__"] * bool(function.__defaults__)):
                self.facts.append(facts.slot(self._source, f"{code.co_name}.{part}", function, part))
        inner = any(isinstance(constant, CodeType) for constant in code.co_consts)
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                value = cell.cell_contents
            except ValueError:  # not assigned yet
                continue
            if self._first(cell, variable) and variable != "__class__":
                self.facts.append(facts.cell(self._source, variable, cell))
            self._follow(variable, value, inner or variable in reads(code).contents, is_variable=True)

    def _follow(self, label: str, value: Any, contents: bool, is_variable: bool) -> None:
        if contents and is_variable and type(value) is np.ndarray:  # any library code may read an attribute
            self.named.setdefault(id(value), (value, set()))[1].add(label)
            self._unnamed[id(value)] -= 1  # it is counted again as it leaves the queue
        if contents or not isinstance(value, np.ndarray):
            self._queue.append((label, value))
        elif self._first(value, "shape"):  # `len(X)` does not depend on what X holds
            self.facts.append(
                Fact(f"the shape of {label}", f"{self._source.name(value)}.shape == {value.shape}")
            )

    def _first(self, holder: Any, name: str) -> bool:
        noted = (id(holder), name) in self._noted
        self._noted.add((id(holder), name))
        return not noted

    def _entry(
        self, label: str, mapping: dict[str, Any], name: str, contents: bool = True, is_variable: bool = False
    ) -> None:
        if self._first(mapping, name):
            self.facts.append(facts.entry(self._source, label, mapping, name))
        self._follow(label, mapping.get(name), contents, is_variable)

    def _hold(self, label: str, holder: Any) -> None:
        self._holders.append((label, holder))
        self._attributes(label, holder)

    def _attributes(self, label: str, holder: Any) -> None:
        own = getattr(holder, "__dict__", {})
        if isinstance(holder, type):
            for name in self._mentioned(holder, own):
                fixed = hasattr(type(own[name]), "__get__") and not is_users(str(holder.__module__))
                if self._first(holder, name) and not fixed:
                    self.facts.append(facts.class_attribute(self._source, f"{label}.{name}", holder, name))
                self._queue.append((f"{label}.{name}", own[name]))
            return
        # Modules and functions gain attributes all the time, so only the named ones count as absent.
        absent = self._names.spelled if isinstance(holder, ModuleType | FunctionType) else ()
        for name in (*self._mentioned(holder, own), *absent):
            self._entry(f"{label}.{name}", own, name)
        for base in () if isinstance(holder, ModuleType | FunctionType) else type(holder).__mro__[:-1]:
            members = vars(base)
            for name in self._mentioned(holder, members):
                if isinstance(members[name], bool) and hasattr(holder, "__dict__"):
                    self._entry(f"{label}.{name}", own, name)  # a flag's default, which the code may override
                elif isinstance(members[name], MemberDescriptorType) and self._first(holder, name):
                    self.facts.append(facts.slot(self._source, f"{label}.{name}", holder, name))
                    self._queue.append((f"{label}.{name}", getattr(holder, name, None)))

    def _mentioned(self, holder: Any, attributes: Any) -> list[str]:
        names, kind = self._names, holder if isinstance(holder, type) else type(holder)
        is_class = holder is kind
        own = [found for t, found in self._own_names.items() if t is kind or (is_class and kind in t.__mro__)]

        def counts(name: str, value: Any) -> bool:
            if name in names.attributes or any(name in found for found in own):
                return True
            if name.startswith("__"):  # operators call these without naming them
                return isinstance(value, FunctionType)
            if name in names.methods and (callable(value) or hasattr(type(value), "__get__")):
                return True
            searched = names.anything or (type(holder) in self._searched and not _is_log(value))
            return searched and not isinstance(value, Iterator)

        return [name for name, value in attributes.items() if counts(str(name), value)]


def _may_have(holder: Any, names: set[str]) -> bool:
    if isinstance(holder, ModuleType | FunctionType):  # for these, a name that is absent counts too
        return True
    scopes = getattr(holder, "__dict__", {}), *map(vars, type(holder).__mro__[:-1])
    return not all(scope.keys().isdisjoint(names) for scope in scopes)


def _is_log(value: Any) -> bool:
    """Whether it holds only numbers and text, where a search for Tensors and modules finds nothing."""
    if isinstance(value, list | dict):
        return all(map(_is_log, value.values() if isinstance(value, dict) else value))
    return isinstance(value, ATOMS)


def _is_library_class(kind: type) -> bool:
    return is_library(str(kind.__module__))


def _is_array_like(value: Any) -> bool:
    kind = type(value)
    return isinstance(value, np.ndarray) or (hasattr(kind, "__array__") and _is_library_class(kind))
