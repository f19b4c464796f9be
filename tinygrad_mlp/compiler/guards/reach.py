"""The objects that a function can reach, and the facts about them on which its trace depends.

The walk starts at the function and its fixed arguments. A path such as `config.scale` is followed exactly.
The object at its end is then *loose*, since the code may hand it anywhere: its items are watched, and each
attribute for which any code that has been reached has a word.
"""

import abc
import inspect
import operator
import os
import random
import sys
import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Protocol

import numpy as np

from tinygrad_mlp.autograd.core.op import Op
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.errors import describe_line
from tinygrad_mlp.autograd.transforms.scan import scan
from tinygrad_mlp.autograd.transforms.wrapping import Transformed
from tinygrad_mlp.compiler.guards import facts, kinds, places
from tinygrad_mlp.compiler.guards.attributes import CLOCKS, Attributes
from tinygrad_mlp.compiler.guards.bytecode import ANY, LENGTH, Path, line_that_uses, name_of
from tinygrad_mlp.compiler.guards.captured import MEASURES
from tinygrad_mlp.compiler.guards.facts import ATOMS, Fact
from tinygrad_mlp.compiler.guards.functions import Functions
from tinygrad_mlp.compiler.guards.holders import slots_of
from tinygrad_mlp.compiler.guards.owners import (
    ANY_VARIABLE,
    FRAME_READERS,
    OUTSIDE,
    Owner,
    is_compiled,
    is_compiled_function,
    is_forbidden,
    is_users,
    is_worth_a_wire,
    module_of,
    owner_of,
)
from tinygrad_mlp.compiler.guards.places import ABSENT, Place, attributes_of, inherited, is_descriptor
from tinygrad_mlp.compiler.guards.wires import is_alone, unwired
from tinygrad_mlp.compiler.source import Source

MOST_OBJECTS = 100_000
MOST_FUNCTIONS = 2000
_REFLECTIVE_PACKAGES = ("copy", "dataclasses", "inspect", "pickle", "string", "sklearn")
_REFLECTIVE = (vars, dir, locals, getattr, hasattr, setattr, delattr, operator.attrgetter)
_DRAWING = ("scipy", "pandas", "sklearn")  # they may use NumPy's global generator
# These use it without being its methods.
_GLOBAL_DRAWS = ("numpy.matlib", "seed", "sample", "ranf", "get_state", "set_state", "get_bit_generator")
_LAZY_IMPORT = getattr(types, "LazyImportType", None)


class Wiring(Protocol):
    """What the walk asks of the watch."""

    def stop(self, label: str, what: str) -> None:
        """Nothing that reaches this can be compiled."""

    def forbid(self, label: str, place: Place) -> None:
        """Stop if what the place holds is used."""

    def await_use(self, place: Place, then: Callable[[], object], stays: bool = False) -> None:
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
        self.source, self.wiring, self._compile = source, wiring, compile_
        self.own_words: dict[type, set[str]] = defaultdict(set)  # words for the objects of one class only
        self.our_words: set[str] = set()  # for objects of our classes
        self._tails: dict[str, set[str]] = defaultdict(set)  # what paths take from each name
        self.attributes, self.functions = Attributes(self), Functions(self)
        self.searching = False  # whether our own code looks through models for their Tensors
        self._done: set[tuple[Any, ...]] = set()
        self._queue: deque[tuple[str, Any]] = deque([("Tensor", Tensor)])

    def add(self, label: str, value: Any) -> None:
        """Let `value` loose."""
        if type(value) not in ATOMS and value is not ABSENT:
            self._queue.append((label, unwired(value)))

    def mention(self, value: Any, word: str) -> bool:
        """Note a word for this object and its like. Returns whether it is news."""
        known = self.own_words[value if issubclass(type(value), type) else type(value)]
        if word in known:
            return False
        known.add(word)
        self.note_words([word], anywhere=False)
        return True

    def imported(self, module: ModuleType) -> None:
        """An `import` in the code has given this module, and may have loaded parts of it."""
        self.add(module.__name__, module)
        self.attributes.adopt_submodules()
        place = places.entry(self.source, sys.modules, module.__name__)
        self.watch_place(f"the module {module.__name__}", id(sys.modules), place)

    def finish(self) -> None:
        """Walk on until nothing new is found."""
        progress = None
        while self._queue or progress != (progress := (len(self._done), len(self.words), len(self.codes))):
            while self._queue:
                label, value = self._queue.popleft()
                if len(self.seen) > MOST_OBJECTS or len(self.codes) > MOST_FUNCTIONS:
                    self.wiring.stop(label, "one of too many objects to check at every call")
                if id(value) not in self.seen:
                    self.seen[id(value)] = value
                    self._visit(label, value)
            for store in self.stores & self._tails.keys():  # a path may then lead to another object
                self.words |= self._tails.pop(store)
            self.attributes.look_at_all()

    def broken(self) -> list[Fact]:
        """The facts that are no longer so."""
        found, namespace = self.facts, self.source.namespace
        if facts.holds(" and ".join(fact.check for fact in found) or "True", namespace):
            found = []
        return [fact for fact in found if not facts.holds(fact.check, namespace)] + self.attributes.gains()

    def line(self, label: str) -> str:
        """The user's line that most likely has to do with `label`."""
        codes = [code for code, owner in self.codes.items() if owner is Owner.USER]
        names = [word for word in label.replace("[", ".").replace(" ", ".").split(".") if word.isidentifier()]
        found = (line_that_uses(name, codes) for name in reversed(names))
        first = describe_line(codes[0].co_filename, codes[0].co_firstlineno) if codes else ""
        return next(filter(None, found), first)

    def first(self, *key: Any) -> bool:
        known = key in self._done
        self._done.add(key)
        return not known

    def _visit(self, label: str, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, Tensor):
            self.tensors.append((label, value))
            if owner_of(kind) is Owner.USER:
                self.attributes.hold(label, value)
        elif value is scan:  # held where no wire can go, as in a partial
            self.wiring.stop(label, "a scan whose steps cannot be watched unless the code calls it by name")
        elif kind is FunctionType:
            self.functions.follow(label, value)
        elif kind is MethodType:
            self.add(label, value.__self__)
            self.functions.follow_method(label, value.__func__, value.__self__)
        elif issubclass(kind, type):
            self._loose_class(label, value)
        elif kind is ModuleType:
            self.use(value)
            self.attributes.hold(label, value)
        elif kind is Op:
            pass  # a custom op runs again at every call, so nothing in it is frozen
        elif hasattr(kind, "__jitted__"):
            self.add(label, value.__wrapped__)
        elif kind is Transformed:
            self.searching = True  # a model may be its variable
            self.add(label, value._recipe[1:])
        elif is_compiled_function(value):
            self._compiled_function(label, value)
        else:
            self._object(label, value)

    def _object(self, label: str, value: Any) -> None:
        kind = type(value)
        if kind is inspect.Signature:  # NumPy caches one in a ufunc, and it looks into nothing
            self._queue += [(label, p.default) for p in value.parameters.values() if p.default is not p.empty]
            return
        if kind not in (list, dict, tuple, np.ndarray):
            self.use(kind)
        if module_of(kind) == "logging":  # the watch asks loggers what they let through
            return
        try:
            inside = kinds.inside(self.source, label, value, self._compile)
        except kinds.Unwatchable as what:
            return self.wiring.stop(label, str(what))
        self.facts += inside.facts
        self._queue += [(name, unwired(part)) for name, part in inside.parts]
        if (attributes_of(value) or kind.__dictoffset__ or not is_compiled(kind) or slots_of(kind)) and not (
            kinds.is_frame(value) or issubclass(kind, np.ufunc | np.memmap)
        ):
            self.attributes.hold(label, value)

    def _compiled_function(self, label: str, function: Any) -> None:
        bound, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
        if bound is not None and not isinstance(bound, ModuleType):  # `draw = rng.normal`
            self.mention(bound, f"{name}()")
            self.add(label, bound)
        elif is_forbidden(function):
            self.wiring.stop(label, ANY_VARIABLE if function in FRAME_READERS else OUTSIDE)
        else:
            self.use(function)

    def use(self, thing: Any) -> None:
        """Take on what comes with a library's function, class or module."""
        module = module_of(thing)
        package = module.partition(".")[0].lstrip("_")
        self.searching |= module.startswith("tinygrad_mlp.autograd.transforms")
        if any(thing is x for x in _REFLECTIVE):
            self.words.add(ANY)
        if module in _GLOBAL_DRAWS or getattr(thing, "__name__", "") in _GLOBAL_DRAWS:
            self.add("np.random", np.random.rand)
        if thing is os.getenv:
            self.add("os.environ", os.environ)
        if package not in self.packages and owner_of(thing) is Owner.PURE:
            self.packages.add(package)
            if package in _REFLECTIVE_PACKAGES:
                self.words.add(ANY)
            if package in _DRAWING:
                self.add("np.random", np.random.rand)
            if package == "statistics":
                self.add("random", random.random)
            if package == "decimal":
                self.facts.append(facts.answer(self.source, "the decimal context", kinds.decimal_settings))

    def _loose_class(self, label: str, kind: type) -> None:
        self.use(kind)
        if is_compiled(kind) and not issubclass(kind, BaseException) and is_forbidden(kind):
            self.wiring.stop(label, "a compiled class")
        if isinstance(kind, abc.ABCMeta) and self.first("abc"):
            self.facts.append(facts.answer(self.source, "a class's registry", abc.get_cache_token))
        self.attributes.hold_class(kind)

    def module_entry(self, module: ModuleType, word: str) -> tuple[int, Place]:
        scope, name = vars(module), name_of(word)
        if name not in scope and owner_of(module) in (Owner.PURE, Owner.OURS):
            getattr(module, name, None)  # it may load on first use
        return id(scope), places.entry(self.source, scope, name)

    def watch_place(self, label: str, home: int, place: Place) -> None:
        if self.first("place", home, place.name):
            self.facts.append(facts.holding(self.source, label, place, unwired(place.read())))

    def follow_path(self, prefix: str, home: int, place: Place, path: Path, owner: Owner) -> None:
        """Follow `path` from the place of its first word, for code that is `owner`'s."""
        word, label, value = path[0], prefix + place.name, place.read()
        if _LAZY_IMPORT and type(value) is _LAZY_IMPORT:
            place.assign(value := value.resolve())
        if owner is not Owner.OURS:
            self.watch_place(label, home, place)
        self.note_words([word], anywhere=False)
        self._tails[f"{place.name}="].update(path[1:])
        if word.endswith("=") or type(value) in ATOMS:
            return
        if len(path) == 1:
            return self._arrive(label, home, place, value, owner)
        if _leads_to_a_clock(value, path) and is_alone():  # a compiled class takes no wire, but its name does
            if self.first("clock", home, place.name):
                self.wiring.forbid(f"{label}.{name_of(path[-1])}", place)
        elif type(value) is np.ndarray and path[1] in (LENGTH, *MEASURES):
            if self.first("layout", id(value)):
                self.facts.append(facts.layout(self.source, value))
        elif (step := self._step(value, path[1])) is not None:
            self.follow_path(f"{label}.", *step, path[1:], owner)
        elif owner is not Owner.OURS or issubclass(type(value), type):
            self.mention(value, path[1])
            self.note_words(path[2:])
            method = unwired(inherited(value, name_of(path[1]))) if issubclass(type(value), type) else None
            if type(method) is FunctionType:
                self.add(label, method)  # `Base.forward(x)` takes any `self`
            self._arrive(label, home, place, value, owner)

    def _step(self, value: Any, word: str) -> tuple[int, Place] | None:
        """The place of an attribute, if it is one that Python just looks up."""
        kind, name = type(value), name_of(word)
        if kind is ModuleType:
            home, place = self.module_entry(value, word)
            if place.read() is ABSENT and owner_of(value) is Owner.USER:
                self.watch_place(f"{value.__name__}.{name}", home, place)
            return None if place.read() is ABSENT else (home, place)
        found = attributes_of(value).get(name, ABSENT)
        if found is ABSENT or (issubclass(kind, type) and is_descriptor(found)) or word.endswith("="):
            return None
        if places.is_hidden(value, name):
            return None
        return id(value), places.attribute(self.source, value, name)

    def _arrive(self, label: str, home: int, place: Place, value: Any, owner: Owner) -> None:
        """The code has this value in hand."""
        if owner is Owner.OURS:
            self.functions.ours_among(label, value)
        elif self.first("value", home, place.name) and not self.wiring.replace(place, value):
            if is_worth_a_wire(value):
                self.wiring.forbid(label, place)
            elif is_users(value) and "site-packages" in value.__code__.co_filename:
                # Another package's function may lead far, so it is followed only if it is called.
                self.wiring.await_use(place, lambda: self.add(label, value))
            else:
                self.add(label, value)

    def note_words(self, words: Iterable[str], anywhere: bool = True) -> None:
        for word in words:
            if word.endswith("="):
                self.stores.add(word)
            if anywhere:
                self.words.add(word)


def _leads_to_a_clock(value: Any, path: Path) -> bool:
    """As `datetime.now` does, which the code may well not call."""
    is_scope = issubclass(type(value), type | ModuleType)
    return is_scope and name_of(path[-1]) in CLOCKS and module_of(value) == "datetime"
