"""One watched trace of a call: its program, and the checks under which that program stands for the call."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import tree
from tinygrad_mlp.autograd.array import writes
from tinygrad_mlp.autograd.core.runner import mode
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.errors import TraceError
from tinygrad_mlp.compiler.guards import aliasing, strictness
from tinygrad_mlp.compiler.guards.arguments import Arguments, entangled
from tinygrad_mlp.compiler.guards.captured import Captured
from tinygrad_mlp.compiler.guards.facts import Compile, Fact, on_tape
from tinygrad_mlp.compiler.guards.pinning import Pinning
from tinygrad_mlp.compiler.guards.watch import Watch
from tinygrad_mlp.compiler.source import Source, as_tuple
from tinygrad_mlp.graph.program import Program
from tinygrad_mlp.graph.trace import RunEagerly, trace


class Tracing:
    """A restart begins everything anew, but for what it has pinned. `compile_` is None on NumPy alone."""

    program: Program
    watch: Watch

    def __init__(self, f: Callable[..., Any], compile_: Compile, args: Any, kwargs: Any) -> None:
        self._f, self._compile, self._given = f, compile_, (args, kwargs)
        self._pinned: set[Any] = set()
        self.cuts: dict[int, aliasing.Cut] = {}  # by the position of the result

    def run(self) -> None:
        """Trace the call. Tensors are then as before; its changes to Python's objects stay until `undo`."""
        self.program = trace(self._watched, self._given, self._begin)

    def undo(self) -> None:
        """Leave everything as it was found. This is safe at any moment, and more than once."""
        if hasattr(self, "watch"):
            self.watch.trace.put_back()
            self.watch.undo()

    def _begin(self) -> Pinning:
        self.source, runner = Source(), Pinning(self._pinned)
        self.arguments = Arguments(self.source, *self._given, self._pinned)
        self.watch = Watch(self.source, runner, self._compile)
        runner.on_failure = self.watch.undo
        if not self.arguments.traceable or strictness.is_strict():
            raise RunEagerly
        return runner

    def _watched(self, *given: Any) -> Any:
        watch, (leaves, structure) = self.watch, tree.flatten(given)
        returned = watch.call(self._f, given[0], given[1], self.arguments.fixed)
        if not self._are_distinct():
            raise RunEagerly("it may find that an argument is another, or is captured")
        self._stop_if_writing_to_captured()
        after = tree.flatten(given)
        if after[1] != structure or any(a is not b for a, b in zip(after[0], leaves, strict=True)):
            raise TraceError(
                "The function changes a list or dict among its arguments, which a compiled call would not do "
                f"again.\n  {watch.line()}\nReturn the new values, or change the arrays in place."
            )
        results, structure = tree.flatten(returned)
        if any(type(x) is Captured for x in results):
            watch.trace.make_constants()
        arguments = set(map(id, leaves))
        self.cuts = aliasing.uncut(results, lambda x: id(x) in arguments or id(x) in watch.trace.borrowed)
        return tree.unflatten(structure, results)

    def _stop_if_writing_to_captured(self) -> None:
        """The trace took a captured `x.data` for a constant, so it did not show the writes to `x`."""
        arrays = tuple(self.watch.arrays())
        for x in self.watch.trace.borrowed.values():
            if x.written_at and x.fields[1] is writes.OPEN and entangled((x.fields[0],), arrays):
                self.watch.stop("a captured `.data`", "of a Tensor that it writes to", x.written_at)

    def _are_distinct(self) -> bool:
        """Whether the arguments are different objects, as their stand-ins are, where the code could tell."""
        leaves = tree.flatten(self._given)[0]
        return not self.watch.tells_apart or aliasing.are_distinct(leaves, self.watch.arrays())

    def call_checks(self) -> list[Fact]:
        """That a call is of the same kind, whatever the state of the objects that it reaches."""
        return [
            Fact("no_grad", f"{self.source.name(mode)}.recording is {mode.recording}"),
            Fact("np.errstate", strictness.check(self.source)),
            *self.arguments.checks,
        ]

    def state_checks(self) -> list[Fact]:
        borrowed, seen = self.watch.trace.borrowed, self.watch.reach.seen
        more = [on_tape(self.source, "a Tensor", x.tensor) for key, x in borrowed.items() if key not in seen]
        if self.watch.tells_apart:
            name, leaves = self.source.name, as_tuple(self.arguments.locals)
            asking = f"{name(aliasing.are_distinct)}({leaves}, {name(self.watch.arrays())})"
            more.append(Fact("which arguments are one", f"{asking} is {self._are_distinct()}"))
        return self.watch.facts() + more

    def layout_checks(self) -> list[Fact]:
        if not aliasing.layout_matters(self.program, self.watch.trace, self.cuts.values()):
            return []
        found = []
        for local, x in zip(self.arguments.locals, tree.flatten(self._given)[0], strict=True):
            if isinstance(x, Tensor):
                local, x = f"{local}._read()", x._read()
            if isinstance(x, np.ndarray):
                found.append(Fact("an argument's order in memory", f"{local}.strides == {x.strides}"))
        return found
