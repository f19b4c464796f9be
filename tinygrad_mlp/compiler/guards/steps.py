"""A step of `scan` is traced a few times and runs many, so it must leave Python's objects as they are.

The watch over the whole call would miss those that the call makes itself, such as a local counter.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tinygrad_mlp.autograd import tree
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.errors import TraceError
from tinygrad_mlp.compiler.guards.places import Place
from tinygrad_mlp.compiler.guards.reach import Reach
from tinygrad_mlp.compiler.guards.wires import unwired
from tinygrad_mlp.compiler.source import Source
from tinygrad_mlp.graph.standin import StandIn

if TYPE_CHECKING:
    from tinygrad_mlp.compiler.guards.watch import Watch


class Steps:
    def __init__(self, watch: "Watch") -> None:
        self._watch = watch
        self._refusal: TraceError | None = None

    def scan(self, original: Any, f: Any, init: Any, xs: Any = None, *args: Any, **kwargs: Any) -> Any:
        if self._watch.is_traced():
            plain = [all(type(x) is not Tensor for x in tree.flatten(part)[0]) for part in (init, xs)]
            f = functools.partial(self._step, f, plain)
        return original(f, init, xs, *args, **kwargs)

    def _step(self, f: Callable[..., Any], plain: list[bool], *given: Any) -> Any:
        for part, is_plain in zip(given, plain, strict=True):
            for x in tree.flatten(part)[0]:
                if (
                    is_plain and type(x) is Tensor
                ):  # eagerly it is NumPy's, for which `x += 1` may be no write
                    x.__class__ = StandIn
        reach = Reach(Source(), self, None)
        self._watch.extend(lambda: self._walk(reach, f))
        result = f(*given)
        self._watch.extend(lambda: self._compare(reach))
        return result

    def _walk(self, reach: Reach, f: Callable[..., Any]) -> None:
        """It takes its words from the whole call, whose wires show which methods run."""
        whole = self._watch.reach
        reach.words |= whole.words
        for kind, words in whole.own_words.items():
            reach.own_words[kind] |= words
        reach.add("self", f)
        reach.finish()

    def _compare(self, reach: Reach) -> None:
        for fact in reach.broken():
            held = fact.place and fact.place.read()
            # A library may note what it has found out, as SciPy does that a sparse matrix is in order.
            is_note = type(held) is bool and self._watch.reach.stores.isdisjoint(fact.changed_by)
            if not is_note and unwired(held) is held:  # a local variable may hold a wire
                self._refusal = self._refusal or TraceError(
                    f"A step of scan changes {fact.label}, which a compiled loop would not do each time.\n"
                    f"  {reach.line(fact.label)}\n"
                    "Keep it in the carry, return it as y, or pass what differs from step to step as xs."
                )

    def refuse_changes(self) -> None:
        """This waits for the end of the call, since one that only sets something up is not compiled."""
        if self._refusal is not None:
            raise self._refusal

    # What the walk asks for. The wires of the whole call are enough.

    def stop(self, label: str, what: str) -> None:
        self._watch.stop(label, what)

    def forbid(self, label: str, place: Place) -> None:
        pass

    def await_use(self, place: Place, then: Callable[[], object], stays: bool = False) -> None:
        pass

    def replace(self, place: Place, value: Any) -> bool:
        return (
            self._watch.is_read_in_place(value) or self._watch.shims.for_function(unwired(value)) is not None
        )
