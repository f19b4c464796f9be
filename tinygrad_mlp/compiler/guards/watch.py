"""Follows the Python code that a traced function runs, to learn what it can read and what it changes.

A profile hook reports each function just before it runs, and `Reach` then notes what that code can get at.
So each fact is noted before the code that could change it has run, and comparing afterwards shows the side
effects.
"""

import functools
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.array.eager import EAGER
from tinygrad_mlp.autograd.core.runner import mode
from tinygrad_mlp.autograd.errors import TraceError, describe_line
from tinygrad_mlp.compiler.guards.bytecode import Reads, is_library, is_users, line_that_uses, reads
from tinygrad_mlp.compiler.guards.captured import Captured
from tinygrad_mlp.compiler.guards.facts import Compile, Fact, holds
from tinygrad_mlp.compiler.guards.pinning import Pinning
from tinygrad_mlp.compiler.guards.reach import Reach
from tinygrad_mlp.compiler.source import Source
from tinygrad_mlp.graph.trace import Restart

_IMPURE = {
    "print", "input", "open", "TextIOWrapper.write", "urandom",
    "time", "time_ns", "perf_counter", "perf_counter_ns", "monotonic", "datetime.now",
}  # fmt: skip
# What runs under these is not the function's own doing.
_ASIDES = {"importlib._bootstrap", "_frozen_importlib", "warnings", "_py_warnings", "logging"}
_CONTAINERS = {"collections", "queue"}  # library code whose objects hold the user's state
_DRAWING = ("numpy.random", "scipy.", "pandas.", "sklearn.")  # may use NumPy's global generator


class Watch:
    def __init__(self, source: Source, trace: Pinning, compile_: Compile) -> None:
        self.reach = Reach(source, compile_)
        self.captured = Captured(self.reach)
        trace.find_live = self.captured.find
        self._source, self._trace = source, trace
        self._followed_codes: set[CodeType] = set()
        self._codes: dict[CodeType, bool] = {}  # those that have run, and whether the user wrote them
        self._methods: dict[CodeType, set[type]] = {}  # with the types that `self` has had
        # Code objects compare by value, so equal functions of two modules differ only in their globals.
        self._entered: set[tuple[CodeType, int]] = set()
        self._followed: list[Reads] = []
        self._imports: set[str] = set()
        self._aside: FrameType | None = None

    @contextmanager
    def following(self, roots: list[tuple[str, Any]]) -> Iterator[None]:
        for label, value in roots:
            self.reach.add(label, value)
        profiler: Any = sys.getprofile()
        sys.setprofile(self._hook)
        try:
            yield
        finally:
            sys.setprofile(profiler if callable(profiler) else None)
            if hasattr(profiler, "enable"):
                profiler.enable()

    def _hook(self, frame: FrameType, event: str, arg: Any) -> None:
        try:
            if self._aside is not None:
                if event == "return" and frame is self._aside:
                    self._aside = None
                    self._follow_imports()
            elif mode.runner is EAGER:
                pass  # a custom op, which runs again at every call: nothing in it is frozen
            elif event == "call":
                if (frame.f_code, id(frame.f_globals)) not in self._entered:
                    self._enter(frame)
                if frame.f_code in self._followed_codes:
                    self.captured.entered(frame.f_code)
                if frame.f_code in self._methods:
                    self._enter_method(frame)
            elif event == "c_call":
                self._built_in(frame, arg)
        except TraceError as error:
            self._trace.object_to(error)

    def _enter(self, frame: FrameType) -> None:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if module in _ASIDES:
            self._aside = frame
            return
        if code is functools.cached_property.__get__.__code__:
            descriptor, instance = frame.f_locals["self"], frame.f_locals["instance"]
            if id(instance) in self.reach.seen:  # fill the cache first, outside the trace
                self._trace.object_to(Restart(lambda: descriptor.__get__(instance)))
            return
        self._entered.add((code, id(frame.f_globals)))
        self._codes[code] = is_users(module, code.co_filename)
        self.reach.running(code)
        followed = module in _CONTAINERS or not is_library(module, code.co_filename)
        used = reads(code) if followed else Reads()
        self._followed += [used] * followed
        self._followed_codes.update([code] * followed)
        if self._codes[code]:
            self.reach.add_globals(used, frame.f_globals, frame.f_builtins)
            package = frame.f_globals.get("__package__")
            self._imports.update(
                importlib.util.resolve_name(name, package)
                for name in used.imports
                if package or name[0] != "."
            )
            self._follow_imports()
        if module.startswith(_DRAWING) or (self._codes[code] and "random" in code.co_names):
            self.reach.add("np.random", np.random.rand)
        if module.startswith("scipy.stats"):  # a distribution may have a generator of its own
            self.reach.mention(Reads(attributes={"dist", "_random_state"}))
        if used.own or (used.anything and "self" in code.co_varnames):
            self._methods[code] = set()
        elif followed:
            self.reach.mention(used, users=self._codes[code])

    def _enter_method(self, frame: FrameType) -> None:
        instance = frame.f_locals.get("self")
        if type(instance) not in self._methods[frame.f_code]:
            self._methods[frame.f_code].add(type(instance))
            owner = None if instance is None or isinstance(instance, type) else type(instance)
            self.reach.mention(reads(frame.f_code), owner, self._codes[frame.f_code])

    def _follow_imports(self) -> None:
        for name in self._imports:
            self.reach.add(name, sys.modules.get(name))
        if self._imports:
            self.reach.look_again()  # importing may have given a package new attributes

    def _built_in(self, frame: FrameType | None, called: Any) -> None:
        if called is id and frame is not None and self._codes.get(frame.f_code):
            self._trace.pin_tensors()
        if frame is None or getattr(called, "__qualname__", None) not in _IMPURE:
            return
        # Libraries may read clocks and files for ends of their own, but not entropy or the user's paths.
        blamed = called is os.urandom or str(frame.f_globals.get("__name__")).startswith("pathlib")
        while blamed and frame is not None and not self._codes.get(frame.f_code):
            frame = frame.f_back
        if frame is not None and self._codes.get(frame.f_code):
            what = "draws unseeded random numbers" if called is os.urandom else f"calls {called.__name__}()"
            raise _side_effect(what, describe_line(frame.f_code.co_filename, frame.f_lineno))

    def line(self, label: str = "") -> str:
        """The user's line that most likely has to do with `label`."""
        codes = [code for code, users in self._codes.items() if users]
        names = [word for word in label.replace("[", ".").replace(" ", ".").split(".") if word.isidentifier()]
        found = (line_that_uses(name, codes) for name in reversed(names))
        first = describe_line(codes[0].co_filename, codes[0].co_firstlineno) if codes else ""
        return next(filter(None, found), first)

    def undo(self) -> list[tuple[Fact, Any]]:
        """Take back what the function changed. Returns those facts, each variable's with its new value."""
        namespace, changes = self._source.namespace, []
        followed = self._followed
        stored = {name for used in followed for name in used.stores}
        sets_any = any("setattr" in used.globals or used.anything for used in followed)
        for fact in sorted(self.reach.facts, key=lambda fact: fact.variable is None):
            if fact.of_tensor or holds(fact, namespace):  # the trace itself takes back what is done to those
                continue
            variable = fact.variable
            if variable and variable.name not in stored and not sets_any and len(sys._current_frames()) > 1:
                continue  # another thread's doing
            changes.append((fact, variable and variable.read()))
            if fact.undo is not None:
                fact.undo()
        return changes

    def refuse(self, fact: Fact) -> TraceError:
        return _side_effect(f"changes {fact.label}", self.line(fact.label))


def _side_effect(what: str, line: str) -> TraceError:
    return TraceError(
        f"The function {what}, which a compiled call would not do again.\n  {line}\n"
        "Do it outside the function and pass or return the values. Inside, keep state in a Tensor "
        "and draw random numbers from a tm.RandomStream."
    )
