"""One trace of a function, made into a callable that first checks that the trace still applies."""

import gc
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from tinygrad_mlp.autograd import tree
from tinygrad_mlp.autograd.core.runner import mode, switched
from tinygrad_mlp.autograd.errors import TraceError
from tinygrad_mlp.compiler.backend import compile_routine
from tinygrad_mlp.compiler.entry import MISS, UNCOMPILED, Entry
from tinygrad_mlp.compiler.guards.arguments import Arguments
from tinygrad_mlp.compiler.guards.facts import Compile, Fact, holds, on_tape
from tinygrad_mlp.compiler.guards.pinning import Pinning
from tinygrad_mlp.compiler.guards.watch import Watch
from tinygrad_mlp.compiler.passes.rewrites import Rewrites
from tinygrad_mlp.compiler.source import Source
from tinygrad_mlp.graph.trace import RunEagerly, trace

# Each value among the arguments gets checks of its own. A long list of numbers is quicker run eagerly.
MOST_ARGUMENTS = 2000


@dataclass
class Variant:
    """`call(args, kwargs, repeats)` gives `MISS` unless all `checks` hold. With 0 repeats it only checks."""

    call: Callable[..., Any]
    checks: list[Fact]
    namespace: dict[str, Any]

    def objections(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
        scope = {**self.namespace, "args": args, "kwargs": kwargs}
        return [fact.label for fact in self.checks if not holds(fact, scope)]


def make_variant(f: Callable[..., Any], compile_: Compile, args: Any, kwargs: Any) -> Variant:
    """`compile_` is None on the NumPy back end."""
    if _too_many(args, kwargs):
        source = Source()
        return _guarded(source, [Fact("its arguments", f"{source.name(_too_many)}(args, kwargs)")], None)
    # A collection would run finalisers that the watch takes for the function's own code. It is slow, too.
    collecting = gc.isenabled()
    gc.disable()
    try:
        return _Tracing(f, compile_, args, kwargs).variant()
    finally:
        if collecting:
            gc.enable()


def _too_many(args: Any, kwargs: Any) -> bool:
    return len(tree.flatten((args, kwargs))[0]) > MOST_ARGUMENTS


class _Tracing:
    """A function traced under watch. A restart begins everything anew, but for what it has pinned."""

    def __init__(self, f: Callable[..., Any], compile_: Compile, args: Any, kwargs: Any) -> None:
        self._f, self._compile, self._given = f, compile_, (args, kwargs)
        self._pinned: set[Any] = set()
        self._changes: list[tuple[Fact, Any]] = []

    def _begin(self) -> Pinning:
        self._source, self._trace = Source(), Pinning(self._pinned)
        self._arguments = Arguments(self._source, *self._given, self._pinned)
        self._watch = Watch(self._source, self._trace, self._compile)
        if not self._arguments.traceable:
            raise RunEagerly
        return self._trace

    def _watched(self, *given: Any) -> Any:
        watch, before = self._watch, tree.flatten(given)
        try:
            with watch.following([(getattr(self._f, "__name__", "self"), self._f), *self._arguments.fixed]):
                returned = self._f(*given[0], **given[1])
            self._trace.pin_tensors(among=watch.reach.seen)
            if watch.reach.caches_grew():  # their new results have not been watched
                self._trace.restart_once("caches")
        finally:
            with switched(runner=self._trace.inner):
                self._changes = watch.undo()
        after = tree.flatten(given)
        if after[1] != before[1] or any(a is not b for a, b in zip(after[0], before[0], strict=True)):
            raise TraceError(
                "The function changes a list or dict among its arguments, which a compiled call would not do "
                f"again.\n  {watch.line()}\nReturn the new values, or change the arrays in place."
            )
        return returned

    def variant(self) -> Variant:
        try:
            program = trace(self._watched, self._given, self._begin)
        except RunEagerly:
            return _guarded(self._source, self._checks(()), None)
        source, watch, native = self._source, self._watch, self._compile is not None
        entry = Entry(source, Rewrites(native).program(program), self._arguments.locals, watch)
        for fact, value in self._changes:
            # A flag set inside, as by model.train(), is set again by each call.
            if fact.variable is None or not isinstance(value, bool):
                raise watch.refuse(fact)
            entry.after.append(f"{source.name(fact.variable.assign)}({value})")
            entry.repeatable = False
        checks = self._checks(watch.captured.only_operands()) + entry.checks
        return _guarded(source, checks, entry.lines(compile_routine(entry.routine, native)))

    def _checks(self, read_in_place: Iterable[Any]) -> list[Fact]:
        source, reach, exempt = self._source, self._watch.reach, set(map(id, read_in_place))
        unwatched = [x.tensor for key, x in self._trace.borrowed.items() if key not in reach.seen]
        return [
            Fact("no_grad", f"{source.name(mode)}.recording is {mode.recording}"),
            *self._arguments.checks,
            *(fact for fact in reach.facts if fact.each_call and id(fact.contents_of) not in exempt),
            *(on_tape(source, "a Tensor", x) for x in unwatched),
        ]


def _guarded(source: Source, checks: list[Fact], body: list[str] | None) -> Variant:
    """Without a `body`, the variant only remembers that such calls run eagerly."""
    miss = source.name(MISS)
    lines = [
        "try:",
        f"    if not ({' and '.join(fact.check for fact in checks)}): return {miss}",
        f"except (AttributeError, KeyError, ValueError): return {miss}",
        "if not repeats: return None",
        *(body or [f"return {source.name(UNCOMPILED)}"]),
    ]
    return Variant(source.function("call(args, kwargs, repeats)", lines), checks, source.namespace)
