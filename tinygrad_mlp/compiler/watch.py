"""Finds the Python state that a traced function can read, so that a change to it brings a new trace.

A profile hook reports each function just before it runs. Its globals and closure are noted then, and on every
object reached so far, the attributes whose names its code mentions. So each fact is noted before the code
that could change it has run, and comparing afterwards shows the function's side effects.
"""

import array
import functools
import gc
import os
import random
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.errors import TraceError, describe_line
from tinygrad_mlp.autograd.mode import mode
from tinygrad_mlp.autograd.op import Op
from tinygrad_mlp.autograd.tensor import Tensor
from tinygrad_mlp.compiler import facts
from tinygrad_mlp.compiler.bytecode import is_library, line_that_uses, reads
from tinygrad_mlp.compiler.facts import ATOMS, Fact
from tinygrad_mlp.compiler.source import Source

_IMPURE = {
    "print", "input", "open", "TextIOWrapper.write", "urandom",
    "time", "time_ns", "perf_counter", "perf_counter_ns", "monotonic", "datetime.now",
}  # fmt: skip
_ANY_ATTRIBUTE = {"getattr", "vars", "__dict__", "asdict", "astuple", "attrgetter"}
_OURS = "tinygrad_mlp."
# What runs under these is not the function's own doing.
_ASIDES = {"importlib._bootstrap", "_frozen_importlib", "warnings", "_py_warnings", "logging"}


class Watch:
    def __init__(self, source: Source, native: bool) -> None:
        self.facts: list[Fact] = []
        self.seen: dict[int, Any] = {}
        self._source, self._native = source, native
        self._codes: dict[CodeType, bool] = {}  # those that have run, and whether the user wrote them
        self._names = {"__wrapped__", "__call__"}
        self._holders: list[tuple[str, Any]] = []
        self._closures: dict[CodeType, list[FunctionType]] = {}
        self._noted: set[tuple[int, str]] = set()
        self._queue: deque[tuple[str, Any]] = deque()
        self._aside: FrameType | None = None
        self._refusal: TraceError | None = None

    @contextmanager
    def following(self, roots: list[tuple[str, Any]]) -> Iterator[None]:
        self._queue.extend(roots)
        self._queue.append(("random", random._inst))
        self._queue.append(("np.random", np.random.mtrand._rand))
        self._drain()
        profiler: Any = sys.getprofile()
        collecting = gc.isenabled()
        gc.disable()  # a collection would run finalisers that are no part of the function
        sys.setprofile(self._hook)
        try:
            yield
        finally:
            sys.setprofile(profiler if callable(profiler) else None)
            if hasattr(profiler, "enable"):
                profiler.enable()
            if collecting:
                gc.enable()
        if self._refusal is not None:
            raise self._refusal

    def _hook(self, frame: FrameType, event: str, called: Any) -> None:
        if self._aside is not None:
            if event == "return" and frame is self._aside:
                self._aside = None
        elif mode.trace is None:
            pass  # a custom op, which runs again at every call: nothing in it is frozen
        elif event == "call" and frame.f_code not in self._codes:
            if frame.f_globals.get("__name__") in _ASIDES:
                self._aside = frame
                return
            try:
                self._enter(frame)
            except TraceError as error:
                self._refusal = self._refusal or error
        elif event == "c_call" and getattr(called, "__qualname__", None) in _IMPURE:
            self._impure(frame, called)

    def _impure(self, frame: FrameType | None, called: Any) -> None:
        # Libraries may read clocks and files for ends of their own. Only their fresh entropy matters.
        while frame is not None and called is os.urandom and not self._codes.get(frame.f_code):
            frame = frame.f_back
        if frame is not None and self._codes.get(frame.f_code):
            what = "draws unseeded random numbers" if called is os.urandom else f"calls {called.__name__}()"
            line = describe_line(frame.f_code.co_filename, frame.f_lineno)
            self._refusal = self._refusal or _side_effect(what, line)

    def _enter(self, frame: FrameType) -> None:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        self._codes[code] = _is_users(module, code.co_filename)
        for function in self._closures.pop(code, ()):
            self._closure(function)
        if self._codes[code]:
            used = reads(code)
            for name in used.globals:
                if name in frame.f_globals or name not in frame.f_builtins:
                    self._entry(name, frame.f_globals, name, name in used.contents)
            self._queue.extend((name, sys.modules.get(name)) for name in used.imports)
        if not is_library(module, code.co_filename) and not self._names.issuperset(code.co_names):
            self._names.update(code.co_names)
            for label, holder in self._holders:
                self._attributes(label, holder)
        self._drain()

    def _drain(self) -> None:
        while self._queue:
            label, value = self._queue.popleft()
            if not isinstance(value, ATOMS) and id(value) not in self.seen:
                self.seen[id(value)] = value
                self._visit(label, value)

    def _visit(self, label: str, value: Any) -> None:
        source, queue = self._source, self._queue
        if isinstance(value, Tensor):
            self.facts.append(Fact(f"{label}.requires_grad", self.node_check(value)))
        elif isinstance(value, FunctionType):
            self._function(label, value)
        elif isinstance(value, MethodType):
            queue.extend([(label, value.__func__), ("self", value.__self__)])
        elif isinstance(value, functools.partial):
            queue.extend([(label, value.func), (label, value.args), (label, value.keywords)])
        elif isinstance(value, property):
            queue.extend([(label, value.fget), (label, value.fset)])
        elif isinstance(value, staticmethod | classmethod):
            queue.append((label, value.__func__))
        elif isinstance(value, ModuleType):
            built_in = value.__name__ in sys.builtin_module_names
            if not built_in and _is_users(value.__name__, getattr(value, "__file__", None) or ""):
                self._hold(label, value)
        elif isinstance(value, np.random.Generator):
            queue.append((label, value.bit_generator))
        elif isinstance(value, np.random.BitGenerator):
            get, put = (functools.partial(access, value, "state") for access in (getattr, setattr))
            self.facts.append(facts.random_state(source, label, get, put))
        elif isinstance(value, np.random.RandomState):
            self.facts.append(
                facts.random_state(source, label, lambda: value.get_state(False), value.set_state)
            )
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            self.facts.append(facts.random_state(source, label, value.getstate, value.setstate))
        elif isinstance(value, Iterator):
            raise _side_effect(f"uses the iterator {label}", self.line(label))
        elif isinstance(value, array.array | bytearray) or hasattr(type(value), "__array__"):
            self.facts.append(facts.contents(source, label, value, self._native))
        elif hasattr(type(value), "__jitted__"):
            queue.append((label, value.__wrapped__))
        elif type(value).__name__ == "builtin_function_or_method":
            queue.append((label, value.__self__))  # `draw = rng.normal`, `log = losses.append`
        elif not isinstance(value, Op | np.ufunc | np.dtype):
            self._object(label, value)

    def node_check(self, x: Tensor) -> str:
        node = f"{self._source.name(x)}._node"
        if x._node is None:
            return f"{node} is None"
        return f"{node}.op is {'' if x._node.op is None else 'not '}None"

    def _object(self, label: str, value: Any) -> None:
        if isinstance(value, list | dict | set | deque):
            self.facts.append(facts.items(self._source, label, value))
        if isinstance(value, list | dict | set | deque | tuple | frozenset):
            pairs = value.items() if isinstance(value, dict) else enumerate(value)
            self._queue.extend(
                (f"{label}[{key!r}]", item) for key, item in pairs if not isinstance(item, ATOMS)
            )
        kind = value if isinstance(value, type) else type(value)
        if kind.__module__ != "builtins":
            self._hold(label, value)
            bases = [base for base in kind.__mro__ if not _is_library_class(base)]
            self._queue.extend((base.__name__, base) for base in bases)
            if isinstance(getattr(value, "__dict__", None), dict):
                self.facts.append(facts.no_new_attributes(self._source, label, vars(value)))

    def _function(self, label: str, function: FunctionType) -> None:
        if _is_users(str(function.__module__), function.__code__.co_filename):
            self._queue.extend([(label, function.__defaults__), (label, function.__kwdefaults__)])
            self._hold(label, function)
        if function.__code__ in self._codes:
            self._closure(function)
        elif function.__closure__:
            self._closures.setdefault(function.__code__, []).append(function)

    def _closure(self, function: FunctionType) -> None:
        code = function.__code__
        inner = any(isinstance(constant, CodeType) for constant in code.co_consts)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                value = cell.cell_contents
            except ValueError:  # not assigned yet
                continue
            if self._first(cell, name) and name != "__class__":
                self.facts.append(facts.cell(self._source, name, cell))
            self._follow(name, value, inner or name in reads(code).contents)

    def _follow(self, label: str, value: Any, contents: bool) -> None:
        if contents or not isinstance(value, np.ndarray):  # `len(X)` does not depend on what X holds
            self._queue.append((label, value))

    def _first(self, holder: Any, name: str) -> bool:
        noted = (id(holder), name) in self._noted
        self._noted.add((id(holder), name))
        return not noted

    def _entry(self, label: str, mapping: dict[str, Any], name: str, contents: bool = True) -> None:
        if self._first(mapping, name):
            self.facts.append(facts.entry(self._source, label, mapping, name))
        self._follow(label, mapping.get(name), contents)

    def _hold(self, label: str, holder: Any) -> None:
        self._holders.append((label, holder))
        self._attributes(label, holder)

    def _attributes(self, label: str, holder: Any) -> None:
        if isinstance(holder, type) and _is_library_class(holder):
            return
        own = getattr(holder, "__dict__", {})
        for name in self._mentioned(own):
            if isinstance(own, dict):
                self._entry(f"{label}.{name}", own, name)
            elif self._first(holder, name):
                self._class_attribute(f"{label}.{name}", holder, name)
        for base in () if isinstance(holder, type | ModuleType | FunctionType) else type(holder).__mro__[:-1]:
            for name in self._mentioned(vars(base)) if hasattr(base, "__slots__") else ():
                if isinstance(vars(base)[name], MemberDescriptorType) and self._first(holder, name):
                    self.facts.append(facts.attribute(self._source, f"{label}.{name}", holder, name))
                    self._queue.append((f"{label}.{name}", getattr(holder, name, None)))

    def _class_attribute(self, label: str, kind: type, name: str) -> None:
        value = vars(kind)[name]
        self._queue.append((label, value))
        fixed = hasattr(type(value), "__get__") and kind.__module__.startswith(_OURS)
        if not fixed and getattr(kind, name, None) is value:
            self.facts.append(facts.attribute(self._source, label, kind, name))

    def _mentioned(self, attributes: Any) -> list[str]:
        if self._names.isdisjoint(_ANY_ATTRIBUTE):
            return [name for name in attributes if name in self._names]
        return [name for name in attributes if name in self._names or not str(name).startswith("__")]

    def line(self, label: str) -> str:
        codes = [code for code, users in self._codes.items() if users]
        names = [word for word in label.replace("[", ".").replace(" ", ".").split(".") if word.isidentifier()]
        found = (line_that_uses({name}, codes) for name in reversed(names))
        first = describe_line(codes[0].co_filename, codes[0].co_firstlineno) if codes else ""
        return next(filter(None, found), first)

    def undo(self) -> list[tuple[Fact, Any]]:
        """Take back what the function changed. Returns those facts, each variable's with its new value."""
        changed = [fact for fact in self.facts if not facts.holds(fact, self._source.namespace)]
        found = [(fact, _value(fact, self._source)) for fact in changed]
        for fact in changed:
            if fact.undo is not None:
                fact.undo()
        return found

    def refuse(self, fact: Fact) -> TraceError:
        return _side_effect(f"changes {fact.label}", self.line(fact.label))


def _value(fact: Fact, source: Source) -> Any:
    try:
        return eval(fact.value, source.namespace) if fact.value else facts.ABSENT
    except (KeyError, ValueError):
        return facts.ABSENT


def _is_users(module: str, filename: str) -> bool:
    """Our layers and optimisers are followed like a user's, but their globals and methods never change."""
    return not is_library(module, filename) and not f"{module}.".startswith(_OURS)


def _is_library_class(kind: type) -> bool:
    module = str(kind.__module__)
    return module.partition(".")[0] in sys.stdlib_module_names or is_library(module, "")


def _side_effect(what: str, line: str) -> TraceError:
    return TraceError(
        f"The function {what}, which a compiled call would not do again.\n  {line}\n"
        "Do it outside the function and pass or return the values. Inside, keep state in a Tensor "
        "and draw random numbers from a tm.RandomStream."
    )
