"""One trace of a function, made into a callable that first checks that the trace still applies."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tinygrad_mlp.autograd import tree
from tinygrad_mlp.autograd.errors import TraceError
from tinygrad_mlp.autograd.mode import mode, switched
from tinygrad_mlp.compiler.arguments import Arguments
from tinygrad_mlp.compiler.backend import compile_program
from tinygrad_mlp.compiler.entry import EAGER, MISS, Entry
from tinygrad_mlp.compiler.facts import Fact, holds, on_tape
from tinygrad_mlp.compiler.source import Source
from tinygrad_mlp.compiler.trace import Restart, RunEagerly, Trace
from tinygrad_mlp.compiler.watch import Watch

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


def make_variant(f: Callable[..., Any], native: bool, args: Any, kwargs: Any) -> Variant:
    source = Source()
    if _too_many(args, kwargs):
        return _guarded(source, [Fact("its arguments", f"{source.name(_too_many)}(args, kwargs)")], None)
    pinned: set[Any] = set()
    # A collection would run finalisers that the watch takes for the function's own code. It is slow, too.
    collecting = gc.isenabled()
    gc.disable()
    try:
        while True:
            try:
                return _traced(f, native, pinned, args, kwargs)
            except Restart as restart:
                restart.prepare()
    finally:
        if collecting:
            gc.enable()


def _too_many(args: Any, kwargs: Any) -> bool:
    return len(tree.flatten((args, kwargs))[0]) > MOST_ARGUMENTS


def _traced(f: Callable[..., Any], native: bool, pinned: set[Any], args: Any, kwargs: Any) -> Variant:
    source = Source()
    trace, arguments = Trace(native, pinned), Arguments(source, args, kwargs)
    watch = Watch(source, trace)
    try:
        entry = _run(f, source, trace, watch, arguments, arguments.proxies(trace, pinned))
    except RunEagerly:
        entry = None
    finally:
        trace.undo()
        changes = watch.undo()

    checks = [Fact("no_grad", f"{source.name(mode)}.recording is {mode.recording}"), *arguments.checks]
    in_place = set() if entry is None else set(map(id, watch.captured.only_operands()))
    checks += [fact for fact in watch.reach.facts if fact.each_call and id(fact.contents_of) not in in_place]
    unwatched = [slot.tensor for key, slot in trace.slots.items() if key not in watch.reach.seen]
    checks += [on_tape(source, "a Tensor", x) for x in unwatched]
    if entry is None:
        return _guarded(source, checks, None)
    for fact, value in changes:
        # A flag set inside, as by model.train(), is set again by each call.
        if fact.variable is None or not isinstance(value, bool):
            raise watch.refuse(fact)
        entry.after.append(f"{source.name(fact.variable.assign)}({value})")
        entry.repeatable = False
    return _guarded(source, checks + entry.checks, entry.lines(compile_program(entry.program, native)))


def _run(
    f: Callable[..., Any], source: Source, trace: Trace, watch: Watch, arguments: Arguments, given: Any
) -> Entry:
    before = tree.flatten(given)
    with switched(trace=trace):
        with watch.following([(getattr(f, "__name__", "self"), f), *arguments.fixed]):
            returned = f(*given[0], **given[1])
        trace.pin_tensors(among=watch.reach.seen)
        if watch.reach.caches_grew():  # their new results have not been watched
            trace.restart_once("caches")
        if trace.objection is not None:
            raise trace.objection
        entry = Entry(source, trace, arguments, watch, returned)
    after = tree.flatten(given)
    if after[1] != before[1] or any(a is not b for a, b in zip(after[0], before[0], strict=True)):
        raise TraceError(
            "The function changes a list or dict among its arguments, which a compiled call would not do "
            f"again.\n  {watch.line()}\nReturn the new values, or change the arrays in place."
        )
    return entry


def _guarded(source: Source, checks: list[Fact], body: list[str] | None) -> Variant:
    """Without a `body`, the variant only remembers that such calls run eagerly."""
    miss = source.name(MISS)
    lines = [
        "try:",
        f"    if not ({' and '.join(fact.check for fact in checks)}): return {miss}",
        f"except (AttributeError, KeyError, ValueError): return {miss}",
        "if not repeats: return None",
        *(body or [f"return {source.name(EAGER)}"]),
    ]
    return Variant(source.function("call(args, kwargs, repeats)", lines), checks, source.namespace)
