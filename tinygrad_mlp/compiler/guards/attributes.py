"""The part of the walk that looks into loose objects and their classes, by the words that the code has."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable
from types import FunctionType, ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

from tinygrad_mlp.compiler.guards import kinds
from tinygrad_mlp.compiler.guards.bytecode import ANY, COMPARISON, name_of
from tinygrad_mlp.compiler.guards.facts import Fact
from tinygrad_mlp.compiler.guards.holders import Holder, holds_tensors
from tinygrad_mlp.compiler.guards.owners import (
    OUTSIDE,
    Owner,
    is_compiled,
    is_users,
    module_of,
    owner_of,
)
from tinygrad_mlp.compiler.guards.places import attributes_of, is_descriptor
from tinygrad_mlp.compiler.guards.wires import unwired

if TYPE_CHECKING:
    from tinygrad_mlp.compiler.guards.reach import Reach

CLOCKS = ("now", "today", "utcnow")
_NEVER_WIRED = ("__del__", "__getattribute__", "__annotate_func__")
_MIXINS = ("abc", "typing", "enum", "contextlib", "collections.abc")  # their classes read no attributes


class Attributes:
    def __init__(self, reach: "Reach") -> None:
        self._reach = reach
        self._holders: dict[type, list[Holder]] = defaultdict(list)  # by the class whose words apply
        self._held: dict[int, Holder] = {}

    def look_at_all(self) -> None:
        for kind, holders in list(self._holders.items()):
            words = self._words_for(kind)
            for holder in list(holders):
                self._look(holder, words)

    def adopt_submodules(self) -> None:
        for holder in self._holders[ModuleType]:
            holder.adopt_submodules()

    def closing_facts(self) -> list[Fact]:
        """Those that depend on all the words: an attribute that is absent must stay so."""
        words: dict[int, set[str]] = defaultdict(set)
        for kind, holders in self._holders.items():
            found = self._words_for(kind)
            for holder in holders:
                words[id(holder.value)] |= found
        known = {**self._reach.seen, **{key: holder.value for key, holder in self._held.items()}}
        return [*kinds.descriptions(self._reach.source, known.values(), self._reach.users_words)] + [
            holder.no_new_attributes(self._reach.source, words[key])
            for key, holder in self._held.items()
            if not (holder.is_scope and holder.owner is not Owner.USER)
            and (
                type(holder.value) is not FunctionType or holder.names or self._reach.own_words[FunctionType]
            )
        ]

    def gains(self) -> list[Fact]:
        holders = [x for x in self._held.values() if x.owner is Owner.USER or not x.is_scope]
        return [fact for holder in holders for fact in holder.gains(self._reach.source)]

    def hold_class(self, kind: type) -> None:
        """Watch the class and its bases by the words for its objects."""
        if not self._reach.first("class", id(kind)):
            return
        metaclasses = type(kind).__mro__[:-2] if owner_of(type(kind)) is Owner.USER else ()
        for base in (*kind.__mro__[:-1], *metaclasses):
            if id(base) not in self._held:
                holder = self._held[id(base)] = Holder(base.__name__, base, owner_of(base))
                if holder.owner is Owner.PURE or is_compiled(base):
                    holder.waiting = {word for word in holder.waiting if name_of(word) in CLOCKS}
                    self._await_methods(holder, only=is_users)  # such as `Tensor.mish = ...`
                else:
                    self._await_methods(holder, only=is_descriptor)
            self._holders[kind].append(self._held[id(base)])

    def _await_methods(self, holder: Holder, only: Callable[[Any], bool]) -> None:
        """Operators and libraries call methods without naming them, and most are not called at all."""
        for name, member in attributes_of(holder.value).items():
            if name == "__getattribute__":  # the walk must see that it is there
                self._reach.own_words[holder.value].add(name)
            if not only(member) or inspect.isdatadescriptor(member) or name in _NEVER_WIRED:
                continue
            holder.waiting -= {name, f"{name}()"}
            place, label = holder.place(self._reach.source, name), f"{holder.label}.{name}"
            if holder.owner is Owner.SYSTEM:
                self._reach.wiring.forbid(label, place)
            else:
                self._reach.wiring.await_use(place, functools.partial(self._called, holder, name), stays=True)

    def hold(self, label: str, value: Any) -> None:
        kind = type(value)
        is_scope = kind in (ModuleType, FunctionType)
        holder = self._held[id(value)] = Holder(label, value, owner_of(value if is_scope else kind))
        self._holders[kind].append(holder)
        if not is_scope:
            self.hold_class(kind)
            holder.is_whole = issubclass(kind, defaultdict) or any(map(_reads_unseen, kind.__mro__))
        elif kind is ModuleType and "__getattr__" in holder.names:
            if holder.owner is Owner.USER:
                self._reach.add(label, value.__getattr__)
            elif holder.owner is Owner.PURE:
                holder.waiting.add("random")  # NumPy imports it on first use

    def _words_for(self, kind: type) -> set[str]:
        bases = (*kind.__mro__, *type(kind).__mro__[:-2])
        is_ours = any(self._held[id(b)].owner is Owner.OURS for b in kind.__mro__ if id(b) in self._held)
        return self._reach.words.union(
            self._reach.our_words if is_ours else (),
            *(self._reach.own_words[b] for b in bases if b in self._reach.own_words),
        )

    def _look(self, holder: Holder, words: set[str]) -> None:
        value = holder.value
        is_reflected = ANY in words
        if type(value) is SimpleNamespace and COMPARISON in words:  # `==` reads all of both
            count = sum(not x.is_class for x in self._holders[SimpleNamespace])
            is_reflected |= count > 1 or id(SimpleNamespace) in self._reach.seen
        if is_reflected and (holder.owner is Owner.USER or not holder.is_scope):
            holder.is_whole = True
        due = holder.waiting & (words | holder.everything() if holder.is_whole else words)
        if self._reach.searching and not (holder.is_scope or holder.is_searched):
            holder.is_searched = True
            for name in holder.everything() & holder.waiting - due:
                found = holds_tensors(holder.place(self._reach.source, name).read())
                (due.add if found else holder.logs.append)(name)
        holder.waiting -= due
        for word in sorted(due):
            if holder.is_class:
                self._member(holder, word)
            elif type(value) is ModuleType:
                self._reach.follow_path(
                    f"{holder.label}.", *self._reach.module_entry(value, word), (word,), holder.owner
                )
            else:
                place = holder.place(self._reach.source, name_of(word))
                if callable(place.read()) or not word.endswith("()"):
                    self._reach.follow_path(f"{holder.label}.", id(value), place, (word,), Owner.USER)

    def _called(self, holder: Holder, name: str) -> None:
        self._reach.own_words[holder.value].add(
            f"{name}()"
        )  # an object or a subclass must not come to hide it
        self._member(holder, f"{name}()")

    def _member(self, holder: Holder, word: str) -> None:
        """An attribute of a class."""
        name, kind = name_of(word), holder.value
        label, place = f"{holder.label}.{name}", holder.place(self._reach.source, name)
        member = unwired(place.read())
        if name in CLOCKS and (holder.owner is Owner.PURE or is_compiled(kind)):
            return self._reach.wiring.stop(label, OUTSIDE)
        if not is_descriptor(member):
            if callable(member) or not word.endswith("()"):
                self._reach.follow_path(f"{holder.label}.", id(kind), place, (word,), Owner.USER)
            return
        if holder.owner is not Owner.OURS or name == "forward" or word in self._reach.users_words:
            self._reach.watch_place(label, id(kind), place)
        for part in (member.fget, member.fset, member.fdel) if type(member) is property else (member,):
            self._reach.functions.follow_method(label, part, kind)


def _reads_unseen(kind: type) -> bool:
    """Whether the class has methods that are not followed, and may read any attribute."""
    return not is_compiled(kind) and owner_of(kind) is Owner.PURE and module_of(kind) not in _MIXINS
