"""The objects that a function can reach, and the facts about them on which its trace depends.

The walk starts at the function and its fixed arguments. A path such as `config.scale` is followed exactly.
The object at its end is then *loose*, since the code may hand it anywhere: its items are watched, and each
attribute for which any code that has been reached has a word.
"""

import builtins
import inspect
import io
import operator
import os
import sys
import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Protocol

import numpy as np

from tinygrad_mlp.autograd.core.op import Op
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.transforms.wrapping import Transformed
from tinygrad_mlp.compiler.guards import facts, kinds, places
from tinygrad_mlp.compiler.guards.bytecode import COMPARISON, LENGTH, Path, codes_in, mentions, name_of
from tinygrad_mlp.compiler.guards.captured import MEASURES
from tinygrad_mlp.compiler.guards.facts import ATOMS, Fact
from tinygrad_mlp.compiler.guards.holders import Holder, holds_tensors, slots_of
from tinygrad_mlp.compiler.guards.owners import (
    OUTSIDE,
    Owner,
    is_compiled,
    is_impure,
    is_published,
    module_of,
    owner_of,
)
from tinygrad_mlp.compiler.guards.places import ABSENT, Place, attributes_of, inherited, is_descriptor
from tinygrad_mlp.compiler.source import Source

MOST_OBJECTS = 100_000
MOST_FUNCTIONS = 2000

ANY = "__dict__"  # the word of code that reads attributes without naming them
_REFLECTIVE_WORDS = ("__getattribute__", "__getstate__", "__reduce_ex__", "__reduce__")
_REFLECTIVE_PACKAGES = ("copy", "dataclasses", "inspect", "pickle", "string", "sklearn")
_REFLECTIVE = (vars, dir, locals, getattr, hasattr, setattr, delattr, operator.attrgetter)
_BACK_DOORS = ("__globals__", "__closure__", "f_globals", "f_locals")
_FRAME_READERS = (globals, eval, exec, sys._getframe, inspect.currentframe)  # a wire would change their frame
_DATE_PARSERS = ("datetime64", "Timestamp", "to_datetime")
_DRAWING = ("scipy", "pandas", "sklearn")  # they may use NumPy's global generator
_MIXINS = ("abc", "typing", "enum", "contextlib", "collections.abc")  # their classes read no attributes
_LAZY_IMPORT = getattr(types, "LazyImportType", None)


class Wiring(Protocol):
    """What the walk asks of the watch."""

    def stop(self, label: str, what: str) -> None:
        """Nothing that reaches this can be compiled."""

    def forbid(self, label: str, place: Place) -> None:
        """Stop if what the place holds is used."""

    def await_use(self, place: Place, then: Callable[[], object]) -> None:
        """Go on with the walk if what the place holds is used."""

    def replace(self, place: Place, value: Any) -> bool:
        """Watch this value by a stand-in of the watch's own, if it has one."""


class Reach:
    def __init__(self, source: Source, wiring: Wiring, compile_: facts.Compile) -> None:
        self.facts: list[Fact] = []
        self.seen: dict[int, Any] = {}  # the loose objects
        self.tensors: list[tuple[str, Tensor]] = []
        self.codes: dict[CodeType, Owner] = {}
        self.packages: set[str] = set()  # the pure ones that are used
        self.words = {"_value_"}  # an enum's `value`
        self.users_words: set[str] = set()  # all that the user's code has, for whatever object
        self.stores: set[str] = set()  # the words for assignments, to whatever object
        self._source, self._wiring, self._compile = source, wiring, compile_
        self._own: dict[type, set[str]] = defaultdict(set)  # words for the objects of one class only
        self._our_words = {"__call__", "__getitem__", "__iter__", "__len__"}  # for objects of our classes
        self._tails: dict[str, set[str]] = defaultdict(set)  # what paths take from each name
        self._holders: dict[type, list[Holder]] = defaultdict(list)  # by the class whose words apply
        self._held: dict[int, Holder] = {}
        self._searching = False  # whether our own code looks through models for their Tensors
        self._done: set[tuple[Any, ...]] = set()
        self._queue: deque[tuple[str, Any]] = deque()

    def add(self, label: str, value: Any) -> None:
        """Let `value` loose."""
        if type(value) not in ATOMS and value is not ABSENT:
            self._queue.append((label, value))

    def mention(self, value: Any, word: str) -> bool:
        """Note a word for this object and its like. Returns whether it is news."""
        known = self._own[value if issubclass(type(value), type) else type(value)]
        if word in known:
            return False
        known.add(word)
        self._note_words([word], anywhere=False)
        return True

    def imported(self, module: ModuleType) -> None:
        """An `import` in the code has given this module, and may have loaded parts of it."""
        self.add(module.__name__, module)
        for holder in self._holders[ModuleType]:
            holder.adopt_submodules()
        place = places.entry(self._source, sys.modules, module.__name__)
        self._watch(f"the module {module.__name__}", id(sys.modules), place)

    def finish(self) -> None:
        """Walk on until nothing new is found."""
        progress = None
        while self._queue or progress != (progress := (len(self._done), len(self.words), len(self.codes))):
            while self._queue:
                label, value = self._queue.popleft()
                if len(self.seen) > MOST_OBJECTS or len(self.codes) > MOST_FUNCTIONS:
                    self._wiring.stop(label, "one of too many objects to check at every call")
                if id(value) not in self.seen:
                    self.seen[id(value)] = value
                    self._visit(label, value)
            for store in self.stores & self._tails.keys():  # a path may then lead to another object
                self.words |= self._tails.pop(store)
            for kind, holders in list(self._holders.items()):
                words = self._words_for(kind)
                for holder in list(holders):
                    self._look(holder, words)

    def closing_facts(self) -> list[Fact]:
        """Those that depend on all the words: an attribute that is absent must stay so."""
        words: dict[int, set[str]] = defaultdict(set)
        for kind, holders in self._holders.items():
            found = self._words_for(kind)
            for holder in holders:
                words[id(holder.value)] |= found
        return [
            holder.no_new_attributes(self._source, words[key])
            for key, holder in self._held.items()
            if not (holder.is_scope and holder.owner is not Owner.USER)
            and (type(holder.value) is not FunctionType or holder.names or self._own[FunctionType])
        ]

    def gains(self) -> list[Fact]:
        holders = [x for x in self._held.values() if x.owner is Owner.USER or not x.is_scope]
        return [fact for holder in holders for fact in holder.gains(self._source)]

    def _first(self, *key: Any) -> bool:
        known = key in self._done
        self._done.add(key)
        return not known

    # Objects

    def _visit(self, label: str, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, Tensor):
            self.tensors.append((label, value))
            if owner_of(kind) is Owner.USER:
                self._hold(label, value)
        elif kind is FunctionType:
            self._function(label, value)
        elif kind is MethodType:
            self.add(label, value.__self__)
            self._method(label, value.__func__, value.__self__)
        elif issubclass(kind, type):
            self._loose_class(label, value)
        elif kind is ModuleType:
            self._use(value)
            self._hold(label, value)
        elif kind is Op:
            pass  # a custom op runs again at every call, so nothing in it is frozen
        elif hasattr(kind, "__jitted__"):
            self.add(label, value.__wrapped__)
        elif kind is Transformed:
            self._searching = True  # a model may be its variable
            self.add(label, value._recipe[1:])
        elif _is_compiled_function(value):
            self._compiled_function(label, value)
        else:
            self._object(label, value)

    def _object(self, label: str, value: Any) -> None:
        kind = type(value)
        if kind not in (list, dict, tuple, np.ndarray):
            self._use(kind)
        if module_of(kind) == "logging":  # the watch asks loggers what they let through
            return
        try:
            inside = kinds.inside(self._source, label, value, self._compile)
        except kinds.Unwatchable as what:
            return self._wiring.stop(label, str(what))
        self.facts += inside.facts
        self._queue += inside.parts
        if (attributes_of(value) or kind.__dictoffset__ or not is_compiled(kind) or slots_of(kind)) and not (
            kinds.is_frame(value) or issubclass(kind, np.ufunc | np.memmap)
        ):
            self._hold(label, value)

    def _compiled_function(self, label: str, function: Any) -> None:
        bound, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
        if bound is not None and not isinstance(bound, ModuleType):  # `draw = rng.normal`
            self.mention(bound, f"{name}()")
            self.add(label, bound)
        elif _is_forbidden(function):
            self._wiring.stop(label, OUTSIDE)
        else:
            self._use(function)

    def _use(self, thing: Any) -> None:
        """Take on what comes with a library's function, class or module."""
        module = module_of(thing)
        package = module.partition(".")[0].lstrip("_")
        self._searching |= module.startswith("tinygrad_mlp.autograd.transforms")
        if any(thing is x for x in _REFLECTIVE):
            self.words.add(ANY)
        if thing is os.getenv:
            self.add("os.environ", os.environ)
        if package not in self.packages and owner_of(thing) is Owner.PURE:
            self.packages.add(package)
            if package in _REFLECTIVE_PACKAGES:
                self.words.add(ANY)
            if package in _DRAWING:
                self.add("np.random", np.random.rand)
            if package == "decimal":
                self.facts.append(facts.answer(self._source, "the decimal context", kinds.decimal_settings))

    def _loose_class(self, label: str, kind: type) -> None:
        self._use(kind)
        owner = owner_of(kind)
        if is_compiled(kind) and not issubclass(kind, BaseException) and _is_forbidden(kind):
            self._wiring.stop(label, "a compiled class")
        self._classes(kind)
        if owner is Owner.OURS:  # its objects are made by code that has no wires
            self._own[kind].update(("__init__", "__post_init__"))

    def _classes(self, kind: type) -> None:
        """Watch the class and its bases by the words for its objects."""
        if not self._first("class", id(kind)):
            return
        metaclasses = type(kind).__mro__[:-2] if owner_of(type(kind)) is Owner.USER else ()
        for base in (*kind.__mro__[:-1], *metaclasses):
            if id(base) not in self._held:
                holder = self._held[id(base)] = Holder(base.__name__, base, owner_of(base))
                if holder.owner is Owner.PURE or is_compiled(base):
                    holder.waiting = {word for word in holder.waiting if is_impure(name_of(word))}
                elif holder.owner is not Owner.OURS:
                    self._await_methods(holder)
            self._holders[kind].append(self._held[id(base)])

    def _await_methods(self, holder: Holder) -> None:
        """Operators and libraries call methods without naming them, and most are not called at all."""
        for name, member in attributes_of(holder.value).items():
            if not is_descriptor(member) or inspect.isdatadescriptor(member) or name == "__del__":
                continue
            holder.waiting -= {name, f"{name}()"}
            place, label = holder.place(self._source, name), f"{holder.label}.{name}"
            if holder.owner is Owner.SYSTEM:
                self._wiring.forbid(label, place)
            else:
                self._wiring.await_use(place, lambda name=name: self._member(holder, name, named=True))  # type: ignore[misc]

    def _hold(self, label: str, value: Any) -> None:
        kind = type(value)
        is_scope = kind in (ModuleType, FunctionType)
        holder = self._held[id(value)] = Holder(label, value, owner_of(value if is_scope else kind))
        self._holders[kind].append(holder)
        if not is_scope:
            self._classes(kind)
            holder.is_whole = issubclass(kind, defaultdict) or any(map(_reads_unseen, kind.__mro__))
        elif kind is ModuleType and "__getattr__" in holder.names:
            if holder.owner is Owner.USER:
                self.add(label, value.__getattr__)
            elif holder.owner is Owner.PURE:
                holder.waiting.add("random")  # NumPy imports it on first use

    # Attributes

    def _words_for(self, kind: type) -> set[str]:
        bases = (*kind.__mro__, *type(kind).__mro__[:-2])
        is_ours = any(self._held[id(b)].owner is Owner.OURS for b in kind.__mro__ if id(b) in self._held)
        return self.words.union(
            self._our_words if is_ours else (), *(self._own[b] for b in bases if b in self._own)
        )

    def _look(self, holder: Holder, words: set[str]) -> None:
        value = holder.value
        is_reflected = ANY in words
        if type(value) is SimpleNamespace and COMPARISON in words:  # `==` reads all of both
            is_reflected |= (
                sum(not x.is_class for x in self._holders[SimpleNamespace]) > 1
                or id(SimpleNamespace) in self.seen
            )
        if is_reflected and (holder.owner is Owner.USER or not holder.is_scope):
            holder.is_whole = True
        due = holder.waiting & (words | holder.everything() if holder.is_whole else words)
        if self._searching and not (holder.is_scope or holder.is_searched):
            holder.is_searched = True
            for name in holder.everything() & holder.waiting - due:
                found = holds_tensors(holder.place(self._source, name).read())
                due.add(name) if found else holder.logs.append(name)
        holder.waiting -= due
        for word in sorted(due):
            if holder.is_class:
                self._member(holder, word)
            elif type(value) is ModuleType:
                self._path(f"{holder.label}.", *self._module_entry(value, word), (word,), holder.owner)
            else:
                place = holder.place(self._source, name_of(word))
                if callable(place.read()) or not word.endswith("()"):
                    self._path(f"{holder.label}.", id(value), place, (word,), Owner.USER)

    def _member(self, holder: Holder, word: str, named: bool = False) -> None:
        """An attribute of a class."""
        name, kind = name_of(word), holder.value
        label, place = f"{holder.label}.{name}", holder.place(self._source, name)
        member = place.read()
        if holder.owner is Owner.PURE or is_compiled(kind):
            return self._wiring.stop(label, OUTSIDE)
        if not is_descriptor(member):
            if callable(member) or not word.endswith("()"):
                self._path(f"{holder.label}.", id(kind), place, (word,), Owner.USER)
            return
        if named:
            self._own[kind].add(name)  # an object or a subclass must not come to hide it
        if holder.owner is not Owner.OURS or name == "forward" or word in self.users_words:
            self._watch(label, id(kind), place)
        for part in (member.fget, member.fset, member.fdel) if type(member) is property else (member,):
            self._method(label, part, kind)

    def _module_entry(self, module: ModuleType, word: str) -> tuple[int, Place]:
        scope, name = vars(module), name_of(word)
        if name not in scope and owner_of(module) in (Owner.PURE, Owner.OURS):
            getattr(module, name, None)  # it may load on first use
        return id(scope), places.entry(self._source, scope, name)

    def _watch(self, label: str, home: int, place: Place) -> None:
        if self._first("place", home, place.name):
            self.facts.append(facts.holding(self._source, label, place, place.read()))

    def _path(self, prefix: str, home: int, place: Place, path: Path, owner: Owner) -> None:
        """Follow `path` from the place of its first word, for code that is `owner`'s."""
        word, label, value = path[0], prefix + place.name, place.read()
        if _LAZY_IMPORT and type(value) is _LAZY_IMPORT:
            place.assign(value := value.resolve())
        if owner is not Owner.OURS:
            self._watch(label, home, place)
        self._note_words([word], anywhere=False)
        self._tails[f"{place.name}="].update(path[1:])
        if word.endswith("=") or type(value) in ATOMS:
            return
        if len(path) == 1:
            return self._arrive(label, home, place, value, owner)
        if type(value) is np.ndarray and path[1] in (LENGTH, *MEASURES):
            if self._first("layout", id(value)):
                self.facts.append(facts.layout(self._source, value))
        elif (step := self._step(value, path[1])) is not None:
            self._path(f"{label}.", *step, path[1:], owner)
        elif owner is not Owner.OURS or issubclass(type(value), type):
            self.mention(value, path[1])
            self._note_words(path[2:])
            if issubclass(type(value), type) and type(inherited(value, name_of(path[1]))) is FunctionType:
                self.add(label, inherited(value, name_of(path[1])))  # `Base.forward(x)` takes any `self`
            self._arrive(label, home, place, value, owner)

    def _step(self, value: Any, word: str) -> tuple[int, Place] | None:
        """The place of an attribute, if it is one that Python just looks up."""
        kind, name = type(value), name_of(word)
        if kind is ModuleType:
            home, place = self._module_entry(value, word)
            if place.read() is ABSENT and owner_of(value) is Owner.USER:
                self._watch(f"{value.__name__}.{name}", home, place)
            return None if place.read() is ABSENT else (home, place)
        found = attributes_of(value).get(name, ABSENT)
        if found is ABSENT or (issubclass(kind, type) and is_descriptor(found)) or word.endswith("="):
            return None
        return (
            None
            if places.is_hidden(value, name)
            else (id(value), places.attribute(self._source, value, name))
        )

    def _arrive(self, label: str, home: int, place: Place, value: Any, owner: Owner) -> None:
        """The code has this value in hand."""
        if owner is Owner.OURS:
            self._ours_among(label, value)
        elif self._first("value", home, place.name) and not self._wiring.replace(place, value):
            if _is_worth_a_wire(value):
                self._wiring.forbid(label, place)
            elif type(value) is FunctionType and "site-packages" in value.__code__.co_filename:
                self._await_function(label, place, value)
            else:
                self.add(label, value)

    def _await_function(self, label: str, place: Place, function: FunctionType) -> None:
        """Another package's function may lead far, so it is followed only if it is called."""
        if owner_of(function) is Owner.USER:
            self._wiring.await_use(place, lambda: self.add(label, function))
        else:
            self.add(label, function)

    def _note_words(self, words: Iterable[str], anywhere: bool = True) -> None:
        for word in words:
            if word.endswith("="):
                self.stores.add(word)
            if anywhere:
                self.words.add(word)

    # Functions

    def _method(self, label: str, function: Any, bound: Any) -> None:
        """A function whose first argument is `bound`, or an object of that class."""
        if type(function) is not FunctionType:
            return self.add(label, function)
        kind = bound if issubclass(type(bound), type) else type(bound)
        if self._first("method", id(function), id(kind)):
            self._function(label, function, kind)

    def _function(self, label: str, function: FunctionType, kind: type | None = None) -> None:
        owner, code, source = owner_of(function), function.__code__, self._source
        if _is_forbidden(function):
            return self._wiring.stop(label, OUTSIDE)
        if owner is Owner.PURE:
            self._use(function)
            if not (is_published(function) and owner_of(sys.modules[function.__module__]) is not Owner.USER):
                for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                    self.add(label, places.cell(source, cell, name).read())  # it wraps the user's function
            return
        if owner is Owner.OURS and not (kind or code.co_freevars):
            return self._our_helper(function)
        self._code(function, owner, kind)
        if owner is Owner.USER and id(function) not in self._held:
            self._hold(label, function)
            for part in "__code__", "__defaults__", "__kwdefaults__":
                if getattr(function, part):  # reloading a module may swap them
                    place = places.slot(source, function, vars(FunctionType)[part])
                    self._watch(f"{code.co_name}.{part}", id(function), place)
            self.add(f"a default of {code.co_name}", function.__defaults__)
            self.add(f"a default of {code.co_name}", function.__kwdefaults__)

    def _our_helper(self, function: FunctionType) -> None:
        """Our plain functions look into no objects but ours. Their bare names will do, and are quick to get."""
        codes = codes_in(function.__code__)
        self.codes.update(dict.fromkeys(codes, Owner.OURS))
        names = {name for code in codes for name in code.co_names}
        self._searching |= "__getstate__" in names
        self._our_words |= names - {ANY}
        scopes = [function.__globals__]
        for scope in scopes:
            for name in names & scope.keys():
                if type(found := scope[name]) is not ModuleType:
                    self._ours_among(name, found)
                elif owner_of(found) is Owner.OURS and scope is function.__globals__:
                    scopes.append(vars(found))

    def _ours_among(self, label: str, value: Any) -> None:
        for part in value.values() if type(value) is dict else value if type(value) is tuple else [value]:
            if isinstance(part, FunctionType | type) and owner_of(part) is Owner.OURS:
                self.add(label, part)

    def _code(self, function: FunctionType, owner: Owner, kind: type | None) -> None:
        code, source = function.__code__, self._source
        # What our own code has the runner do aside is no part of the trace.
        found = mentions(code, lambdas=not (owner is Owner.OURS and "aside" in code.co_names))
        codes = codes_in(code)
        self.codes.update(dict.fromkeys(codes, owner))
        names = {name for inner in codes for name in inner.co_names}
        if owner is Owner.OURS:
            self._searching |= not names.isdisjoint(("vars", ANY))
            self._note_words(found.words - {ANY, COMPARISON})
        else:
            self._note_words([*found.words, *[ANY] * (not names.isdisjoint((ANY, *_REFLECTIVE_WORDS)))])
            self.users_words.update(found.words, *(path[1:] for path in found.globals | found.locals))
            for name in names.intersection(_BACK_DOORS):
                self._wiring.stop(name, "a way to any variable")
            for name in names.intersection(_DATE_PARSERS):
                if any(text in ("now", "today") for inner in codes for text in inner.co_consts):
                    self._wiring.stop(name, "to read the clock")
        for path in sorted(found.globals):
            self._global(function, path, owner)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        first = code.co_varnames[0] if kind and code.co_argcount else None
        for path in sorted(found.locals):
            name = name_of(path[0])
            if name in cells:  # what our own closures hold is the user's
                self._path("", id(cells[name]), places.cell(source, cells[name], name), path, Owner.USER)
            elif kind and name == first and (f"{name}=",) not in found.locals and len(path) > 1:
                self.mention(kind, path[1])
                self._note_words(path[2:])
            else:
                self._note_words(path[1:])
        for name, cell in cells.items() if "locals" in names else ():
            self.add(name, places.cell(source, cell, name).read())

    def _global(self, function: FunctionType, path: Path, owner: Owner) -> None:
        scope, name = function.__globals__, name_of(path[0])
        place = places.entry(self._source, scope, name)
        if name in scope or path[0] != name or name not in vars(builtins):
            return self._path("", id(scope), place, path, owner)
        if owner is Owner.OURS or not self._first("built in", id(scope), path):
            return
        value, built_in = vars(builtins)[name], places.entry(self._source, vars(builtins), name)
        self._watch(name, id(scope), place)
        if module_of(value) not in ("builtins", "io", "_io"):  # somebody has put it there
            self._path("", id(vars(builtins)), built_in, path, owner)
        elif not self._wiring.replace(place, value):
            self._note_words(path[1:])
            self._wiring.forbid(name, built_in) if _is_worth_a_wire(value) else self.add(name, value)


def _is_compiled_function(value: Any) -> bool:
    kind = type(value)
    if not is_compiled(kind) or issubclass(kind, staticmethod | classmethod) or hasattr(kind, "cache_info"):
        return False
    return inspect.isroutine(value) and not inspect.ismethod(value)


def _is_forbidden(thing: Any) -> bool:
    owner = owner_of(thing)
    return owner is Owner.SYSTEM or (owner is Owner.PURE and is_impure(getattr(thing, "__name__", "")))


def _is_worth_a_wire(value: Any) -> bool:
    """Whether it cannot be watched, but the code may well not use it, as in `if verbose: print(...)`."""
    if issubclass(type(value), io.IOBase):
        return True
    if type(value) is not FunctionType and not _is_compiled_function(value):
        return False
    is_bound = not isinstance(getattr(value, "__self__", None), ModuleType | None)
    return not is_bound and _is_forbidden(value) and not any(value is x for x in _FRAME_READERS)


def _reads_unseen(kind: type) -> bool:
    """Whether the class has methods that are not followed, and may read any attribute."""
    return not is_compiled(kind) and owner_of(kind) is Owner.PURE and module_of(kind) not in _MIXINS
