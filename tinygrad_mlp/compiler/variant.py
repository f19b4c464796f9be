"""One trace of a function, made into a callable that first checks that the trace still applies."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tinygrad_mlp.autograd import tree
from tinygrad_mlp.compiler.backend import compile_routine
from tinygrad_mlp.compiler.entry import MISS, UNCOMPILED, Entry
from tinygrad_mlp.compiler.guards.facts import Compile, Fact, holds
from tinygrad_mlp.compiler.guards.pinning import Unwatched
from tinygrad_mlp.compiler.passes.rewrites import Rewrites
from tinygrad_mlp.compiler.source import Source
from tinygrad_mlp.compiler.tracing import Tracing
from tinygrad_mlp.compiler.turns import Turn, without_forks
from tinygrad_mlp.graph.trace import RunEagerly

# Each value among the arguments gets checks of its own. A long list of numbers is quicker run eagerly.
MOST_ARGUMENTS = 2000


@dataclass
class Variant:
    """`call(args, kwargs, repeats)` gives `MISS` unless all `checks` hold. With 0 repeats it only checks."""

    call: Callable[..., Any]
    checks: list[Fact]
    namespace: dict[str, Any]
    warning: str = ""  # why such calls run eagerly, if the user should hear of it

    def objections(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
        scope = {**self.namespace, "args": args, "kwargs": kwargs}
        return [fact.label for fact in self.checks if not holds(fact.check, scope)]


def make_variant(
    f: Callable[..., Any], compile_: Compile, args: Any, kwargs: Any, turn: Turn
) -> Variant | None:
    """None if the call sets something up, such as a cache: it must run eagerly, and the next is traced."""
    if _too_many(args, kwargs):
        source = Source()
        return _guarded(source, [Fact("its arguments", f"{source.name(_too_many)}(args, kwargs)")], None)
    traced = Tracing(f, compile_, args, kwargs)
    turn.at_end(traced.undo)
    try:
        traced.run()
    except RunEagerly as reason:
        return _eager(traced, reason)
    if traced.watch.side_effects():
        _refuse_if_repeated(traced, Tracing(f, compile_, args, kwargs), turn)
        return None
    return without_forks(lambda: _compiled(traced, compile_ is not None), compile_ is not None)


def _compiled(traced: Tracing, native: bool) -> Variant:
    source, changes = traced.source, traced.watch.changes
    traced.undo()
    entry = Entry(traced, Rewrites(native).program(traced.program))
    for fact, value in changes:  # a flag set inside, as by model.train(), is set again by each call
        assert fact.place is not None
        entry.after.append(f"{source.name(fact.place.assign)}({value})")
        entry.repeatable = False
    checks = traced.call_checks() + traced.layout_checks() + traced.state_checks() + entry.checks
    return _guarded(source, checks, entry.lines(compile_routine(entry.routine, native)))


def _too_many(args: Any, kwargs: Any) -> bool:
    return len(tree.flatten((args, kwargs))[0]) > MOST_ARGUMENTS


def _refuse_if_repeated(first: Tracing, second: Tracing, turn: Turn) -> None:
    """A second run tells a side effect from what happens once: setting up, or another thread's work."""
    changes = first.watch.side_effects()
    turn.at_end(second.undo)
    try:
        second.run()
        again = {change.fact.label for change in second.watch.side_effects()}
    except (Exception, RunEagerly):  # it has stumbled over what the first run left
        again = {change.fact.label for change in changes}
    # Seeding a generator leaves it in the same state each time, but is no less an effect.
    seeded = [x for x in changes if "seed" in x.fact.changed_by and first.watch.may_have_made(x)]
    if again or seeded:
        blamed = next((change for change in changes if change.fact.label in again), changes[0])
        second.watch.undo(own=again)
        first.watch.undo(own=again)
        raise first.watch.refuse(blamed)


def _eager(traced: Tracing, reason: RunEagerly) -> Variant:
    """Remembers that such calls run eagerly, until something that may have been the cause changes."""
    watch, checks = traced.watch, traced.call_checks()
    if not isinstance(reason, Unwatched):
        return _guarded(traced.source, checks + traced.state_checks(), None)
    # An eager call is right whatever has changed, and the function may change much itself.
    settings = [x for x in watch.reach.facts if x.place and watch.reach.stores.isdisjoint(x.changed_by)]
    variant = _guarded(traced.source, checks + settings, None)
    variant.warning = str(reason)
    return variant


def _guarded(source: Source, checks: list[Fact], body: list[str] | None) -> Variant:
    """Without a `body`, the variant only remembers that such calls run eagerly."""
    miss = source.name(MISS)
    lines = [
        "try:",
        f"    if not ({' and '.join(fact.check for fact in checks)}): return {miss}",
        f"except Exception: return {miss}",
        "if not repeats: return None",
        *(body or [f"return {source.name(UNCOMPILED)}"]),
    ]
    return Variant(source.function("call(args, kwargs, repeats)", lines), checks, source.namespace)
