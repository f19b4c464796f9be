"""The part of the walk that follows a function: its globals, its closure, its defaults and its words."""

import builtins
import sys
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from tinygrad_mlp.compiler.guards import places
from tinygrad_mlp.compiler.guards.bytecode import ANY, COMPARISON, Path, codes_in, mentions, name_of
from tinygrad_mlp.compiler.guards.holders import is_special
from tinygrad_mlp.compiler.guards.owners import (
    ANY_VARIABLE,
    OUTSIDE,
    Owner,
    is_forbidden,
    is_published,
    is_worth_a_wire,
    module_of,
    owner_of,
)

if TYPE_CHECKING:
    from tinygrad_mlp.compiler.guards.reach import Reach

_REFLECTIVE_WORDS = ("__getattribute__", "__getstate__", "__reduce_ex__", "__reduce__")
_BACK_DOORS = ("__globals__", "__closure__", "f_globals", "f_locals", "__subclasses__")
_DATE_PARSERS = ("datetime64", "Timestamp", "to_datetime")


class Functions:
    def __init__(self, reach: "Reach") -> None:
        self._reach = reach

    def follow_method(self, label: str, function: Any, bound: Any) -> None:
        """A function whose first argument is `bound`, or an object of that class."""
        if type(function) is not FunctionType:
            return self._reach.add(label, function)
        kind = bound if issubclass(type(bound), type) else type(bound)
        if self._reach.first("method", id(function), id(kind)):
            self.follow(label, function, kind)

    def follow(self, label: str, function: FunctionType, kind: type | None = None) -> None:
        owner, code, source = owner_of(function), function.__code__, self._reach.source
        if is_forbidden(function):
            return self._reach.wiring.stop(label, OUTSIDE)
        if owner is Owner.PURE:
            self._reach.use(function)
            if not (is_published(function) and owner_of(sys.modules[function.__module__]) is not Owner.USER):
                for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                    self._reach.add(
                        label, places.cell(source, cell, name).read()
                    )  # it wraps the user's function
            return
        if owner is Owner.OURS and not (kind or code.co_freevars):
            return self._our_helper(function)
        self._code(function, owner, kind)
        if owner is Owner.USER and self._reach.first("function", id(function)):
            self._reach.attributes.hold(label, function)
            for part in "__code__", "__defaults__", "__kwdefaults__":
                if getattr(function, part):  # reloading a module may swap them
                    place = places.slot(source, function, vars(FunctionType)[part])
                    self._reach.watch_place(f"{code.co_name}.{part}", id(function), place)
            self._reach.add(f"a default of {code.co_name}", function.__defaults__)
            self._reach.add(f"a default of {code.co_name}", function.__kwdefaults__)

    def _our_helper(self, function: FunctionType) -> None:
        """Our plain functions look into no objects but ours. Their bare names will do, and are quick."""
        codes = codes_in(function.__code__)
        self._reach.codes.update(dict.fromkeys(codes, Owner.OURS))
        names = {name for code in codes for name in code.co_names}
        self._reach.searching |= "__getstate__" in names
        self._reach.our_words.update(name for name in names if not is_special(name))
        scopes = [function.__globals__]
        for scope in scopes:
            for name in names & scope.keys():
                if type(found := scope[name]) is not ModuleType:
                    self.ours_among(name, found)
                elif owner_of(found) is Owner.OURS and scope is function.__globals__:
                    scopes.append(vars(found))

    def ours_among(self, label: str, value: Any) -> None:
        for part in value.values() if type(value) is dict else value if type(value) is tuple else [value]:
            if isinstance(part, FunctionType | type) and owner_of(part) is Owner.OURS:
                self._reach.add(label, part)

    def _code(self, function: FunctionType, owner: Owner, kind: type | None) -> None:
        code, source = function.__code__, self._reach.source
        # What our own code has the runner do aside is no part of the trace.
        found = mentions(code, lambdas=not (owner is Owner.OURS and "aside" in code.co_names))
        codes = codes_in(code)
        self._reach.codes.update(dict.fromkeys(codes, owner))
        names = {name for inner in codes for name in inner.co_names}
        if owner is Owner.OURS:
            self._reach.searching |= not names.isdisjoint(("vars", ANY))
            self._reach.note_words(found.words - {ANY, COMPARISON})
        else:
            self._reach.note_words([*found.words, *[ANY] * (not names.isdisjoint((ANY, *_REFLECTIVE_WORDS)))])
            self._reach.users_words.update(found.words, *(path[1:] for path in found.globals | found.locals))
            for name in names.intersection(_BACK_DOORS):
                self._reach.wiring.stop(name, ANY_VARIABLE)
            for name in names.intersection(_DATE_PARSERS):
                if any(text in ("now", "today") for inner in codes for text in inner.co_consts):
                    self._reach.wiring.stop(name, "to read the clock")
        for path in sorted(found.globals):
            self._global(function, path, owner)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        first = code.co_varnames[0] if kind and code.co_argcount else None
        for path in sorted(found.locals):
            name = name_of(path[0])
            if name in cells:  # what our own closures hold is the user's
                self._reach.follow_path(
                    "", id(cells[name]), places.cell(source, cells[name], name), path, Owner.USER
                )
            elif kind and name == first and (f"{name}=",) not in found.locals and len(path) > 1:
                self._reach.mention(kind, path[1])
                self._reach.note_words(path[2:])
            else:
                self._reach.note_words(path[1:])
        for name, cell in cells.items() if "locals" in names else ():
            self._reach.add(name, places.cell(source, cell, name).read())

    def _global(self, function: FunctionType, path: Path, owner: Owner) -> None:
        scope, name = function.__globals__, name_of(path[0])
        place = places.entry(self._reach.source, scope, name)
        if name in scope or path[0] != name or name not in vars(builtins):
            return self._reach.follow_path("", id(scope), place, path, owner)
        if owner is Owner.OURS or not self._reach.first("built in", id(scope), path):
            return
        value, built_in = vars(builtins)[name], places.entry(self._reach.source, vars(builtins), name)
        self._reach.watch_place(name, id(scope), place)
        if module_of(value) not in ("builtins", "io", "_io"):  # somebody has put it there
            self._reach.follow_path("", id(vars(builtins)), built_in, path, owner)
        elif not self._reach.wiring.replace(place, value):
            self._reach.note_words(path[1:])
            if is_worth_a_wire(value):
                self._reach.wiring.forbid(name, built_in)
            else:
                self._reach.add(name, value)
