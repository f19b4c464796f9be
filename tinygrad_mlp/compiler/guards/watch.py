"""Runs a function under wires, to learn what it reads beyond its inputs and what it changes.

Each fact is noted before any code that could change it has run, so comparing afterwards shows side effects.
"""

import sys
import threading
from collections.abc import Callable, Container
from types import FrameType, MethodType, ModuleType
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tinygrad_mlp.autograd.array.eager import EAGER
from tinygrad_mlp.autograd.core.runner import mode, switched
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.errors import TraceError, describe_line
from tinygrad_mlp.compiler.guards import facts, shims
from tinygrad_mlp.compiler.guards.bytecode import ANY, IDENTITY
from tinygrad_mlp.compiler.guards.captured import Captured, is_worth_reading_in_place
from tinygrad_mlp.compiler.guards.facts import Compile, Fact
from tinygrad_mlp.compiler.guards.owners import OUTSIDE, Owner, owner_of_scope
from tinygrad_mlp.compiler.guards.pinning import Pinning
from tinygrad_mlp.compiler.guards.places import Place
from tinygrad_mlp.compiler.guards.reach import Reach
from tinygrad_mlp.compiler.guards.steps import Steps
from tinygrad_mlp.compiler.guards.wires import Tripwire, Wire, is_alone, unwired
from tinygrad_mlp.compiler.source import Source

# A draw always shows as a change. With these, it also matters what a generator's state is.
_ON_RANDOM_STATE = ("seed()", "state", "get_state", "get_state()", "getstate", "getstate()")


class Change(NamedTuple):
    fact: Fact  # what is no longer so
    value: Any  # what its place holds now


class Watch:
    running_in: int | None = None  # the thread in which there is one at work

    def __init__(self, source: Source, trace: Pinning, compile_: Compile) -> None:
        self.reach = Reach(source, self, compile_)
        self.changes: list[Change] = []
        self.source, self.trace = source, trace
        self._wires: list[Wire] = []
        self._staying: list[Wire] = []  # on methods: there are many, and the walk sees through them
        self._awaited: list[Callable[[], None]] = []
        self._is_closed = False
        self._captured: dict[int, Captured] = {}
        self._tapes: list[Fact] = []
        self._thread: int | None = None  # the one that runs the function, while it does
        self.shims, self.steps = shims.Shims(self), Steps(self)
        trace.on_recorded_vjp = self._follow_vjp

    def call(self, f: Callable[..., Any], args: Any, kwargs: Any, fixed: list[tuple[str, Any]]) -> Any:
        """`f(*args, **kwargs)`. What it changes stays changed, and is listed in `changes`."""
        for label, value in ("self" if type(f) is MethodType else getattr(f, "__name__", "self"), f), *fixed:
            self.reach.add(label, value)
        try:
            Watch.running_in = threading.get_ident()
            self.extend(lambda: None)
            returned = f(*args, **kwargs)
            self.shims.check_entropy()
        except Exception:
            if self._captured:  # it may not have taken the wire for an array
                self.trace.make_constants()
            raise
        finally:
            self.close()
        if not self.side_effects():
            self.steps.refuse_changes()
        elif self._captured:  # it may have kept the wire
            self.trace.make_constants()
        return returned

    def extend(self, more: Callable[[], object]) -> None:
        """Walk on from where `more` points. The walk sees every place as it really is."""
        self._lift()
        with switched(runner=EAGER):
            more()
            self.reach.finish()
            while self.tells_apart and self._awaited:  # `is` would tell a wire from its function
                self._awaited.pop()()
                self.reach.finish()
            self.shims.lay_standing_wires()
        for label, x in self.reach.tensors[len(self._tapes) :]:
            self._tapes.append(facts.on_tape(self.source, label, x))
        if self.tells_apart and not self.reach.seen.keys().isdisjoint(self._captured):
            self.trace.make_constants()
        self.trace.pin_tensors(None if id(id) in self.reach.seen else self.reach.seen)
        for wire in self._wires:
            wire.lay()
        self._thread = threading.get_ident()

    @property
    def tells_apart(self) -> bool:
        """Whether the code may ask if two objects are one."""
        return IDENTITY in self.reach.users_words or id(id) in self.reach.seen

    def arrays(self) -> list[Any]:
        loose = [x for x in self.reach.seen.values() if issubclass(type(x), np.ndarray)]
        return loose + [x._whole for x in self._captured.values()]

    def _follow_vjp(self, vjp: Any) -> None:
        if id(vjp) not in self.reach.seen:
            self.extend(lambda: self.reach.add("a custom op", vjp))

    def _lift(self) -> None:
        self._thread = None
        for wire in reversed(self._wires):
            wire.lift()

    def close(self) -> None:
        """Lift the wires and list the changes. It may be called again, as after an interrupt."""
        self._lift()
        for wire in reversed(self._staying):
            wire.lift()
        if not self._is_closed:
            Watch.running_in = None
            with switched(runner=EAGER):
                self.changes = [Change(x, x.place and x.place.read()) for x in self.reach.broken()]
            self._wires, self._staying, self._is_closed = [], [], True

    def undo(self, own: Container[str] = ()) -> None:
        """Take back the changes. Those with a label in `own` are known not to be another thread's."""
        self.close()
        for change in self.changes:
            is_import = isinstance(change.value, ModuleType)
            if (
                change.fact.undo
                and not is_import
                and (change.fact.label in own or self.may_have_made(change))
            ):
                change.fact.undo()
        self.changes = []

    def may_have_made(self, change: Change) -> bool:
        reach, words = self.reach, change.fact.changed_by
        is_named = any(word in reach.stores or word in reach.users_words for word in words)
        return is_named or ANY in reach.words or threading.active_count() == 1

    def side_effects(self) -> list[Change]:
        """The changes, but for flags that the function sets, as `model.train()` does."""
        return [x for x in self.changes if type(x.value) is not bool or not self.may_have_made(x)]

    def facts(self) -> list[Fact]:
        """What must hold for a later call to do as this one did."""
        reach, name = self.reach, self.source.name
        is_read = any(word in reach.users_words for word in _ON_RANDOM_STATE) or "copy" in reach.packages
        found = [x for x in reach.facts if x.each_call or (is_read and "seed" in x.changed_by)]
        if "name" in reach.users_words:
            found += [
                Fact(f"{label}.name", f"{name(x)}._name == {name(x._name)}") for label, x in reach.tensors
            ]
        return found + self._tapes + reach.attributes.closing_facts()

    # What the walk asks for.

    def stop(self, label: str, what: str, line: str = "") -> NoReturn:
        self.trace.give_up(f"{label}, {what}", line or self.line(label))

    def forbid(self, label: str, place: Place) -> None:
        def trip() -> None:
            if (line := self.calling_line()) is not None:
                self.stop(label, OUTSIDE, line)

        self.wire(place, Tripwire(place.read(), trip))

    def await_use(self, place: Place, then: Callable[[], object], stays: bool = False) -> None:
        def go_on() -> None:
            wire.needed = False
            wire.lift()
            then()

        def trip() -> None:
            if wire.needed and self.is_traced():
                self.extend(go_on)

        wire = Wire(place, place.read(), Tripwire(place.read(), trip))
        if stays:
            self._staying.append(wire)
            wire.lay()
        else:
            self._wires.append(wire)
            self._awaited.append(go_on)

    def replace(self, place: Place, value: Any) -> bool:
        if (
            is_worth_reading_in_place(value)
            and self.trace.reads_in_place
            and is_alone()
            and id(value) not in self.reach.seen
        ):
            if id(value) not in self._captured:
                self._captured[id(value)] = Captured(value, self._looked_at, self.is_traced, value)
                self.reach.facts.append(facts.layout(self.source, value))
            self.wire(place, self._captured[id(value)])
        elif (shim := self.shims.for_function(unwired(value))) is not None:
            self.wire(place, shim)
        else:
            return False
        return True

    def wire(self, place: Place, stand_in: Any) -> Wire:
        self._wires.append(Wire(place, place.read(), stand_in))
        return self._wires[-1]

    def is_read_in_place(self, value: Any) -> bool:
        return id(value) in self._captured

    def _looked_at(self) -> None:
        if self.is_traced():
            self.trace.make_constants()

    # Who is calling.

    def is_traced(self) -> bool:
        """Whether the code that is running would be frozen. That of a custom op runs at every call."""
        return self._thread == threading.get_ident() and mode.runner is not EAGER

    def calling_line(self) -> str | None:
        """The line of the function that is at work, or None for an import, a debugger or another thread."""
        frame: FrameType | None = sys._getframe(1) if self.is_traced() else None
        while frame is not None and frame.f_code is not Watch.call.__code__:
            if owner_of_scope(frame.f_globals) is not Owner.PURE:
                is_followed = frame.f_code in self.reach.codes
                return describe_line(frame.f_code.co_filename, frame.f_lineno) if is_followed else None
            frame = frame.f_back
        return frame and self.line()

    def line(self, label: str = "") -> str:
        return self.reach.line(label)

    def refuse(self, change: Change) -> TraceError:
        label = change.fact.label
        advice = (
            "Do it outside the function and pass or return the values. Inside, keep state in a Tensor "
            "and draw random numbers from a tm.RandomStream."
        )
        if (place := change.fact.place) is not None and isinstance(place.read(), Tensor):
            advice = f"Write into the Tensor that is there: {label}[...] = ..., under tm.no_grad()."
        return TraceError(
            f"The function changes {label}, which a compiled call would not do again.\n"
            f"  {self.line(label)}\n{advice}"
        )
