"""An object or class whose attributes are watched by name."""

from collections.abc import Iterator
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.compiler.guards import facts, places
from tinygrad_mlp.compiler.guards.bytecode import name_of, words_for
from tinygrad_mlp.compiler.guards.facts import ATOMS, Fact
from tinygrad_mlp.compiler.guards.owners import Owner, is_compiled, owner_of
from tinygrad_mlp.compiler.guards.places import ABSENT, Place, attributes_of
from tinygrad_mlp.compiler.source import Source


def is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def slots_of(kind: type) -> dict[str, Any]:
    return {
        name: member
        for base in reversed(kind.__mro__)
        if not is_compiled(base) or base.__name__ == "defaultdict"
        for name, member in vars(base).items()
        if type(member) is MemberDescriptorType
    }


class Holder:
    def __init__(self, label: str, value: Any, owner: Owner) -> None:
        self.label, self.value, self.owner = label, value, owner
        self.is_class = issubclass(type(value), type)
        self.is_scope = self.is_class or issubclass(type(value), ModuleType | FunctionType)
        self.is_whole = False  # whether it is read by code that does not name what it reads
        self.is_searched = False  # whether our own code looks through it for Tensors
        self.names = {name for name in attributes_of(value) if type(name) is str}  # as they were found
        self.slots = {} if self.is_scope else slots_of(type(value))
        self.waiting = {word for name in (*self.names, *self.slots) for word in words_for(name)}
        self.logs: list[str] = []  # attributes in which a search for Tensors found none

    def place(self, source: Source, name: str) -> Place:
        if name in self.slots:
            return places.slot(source, self.value, self.slots[name])
        return places.attribute(source, self.value, name)

    def adopt_submodules(self) -> None:
        for name, value in vars(self.value).items():
            if name not in self.names and isinstance(value, ModuleType):
                self.names.add(name)
                self.waiting.update(words_for(name))

    def everything(self) -> set[str]:
        """The words for reading all of it. Python keeps its own books in a class's special attributes."""
        return {name for name in (*self.names, *self.slots) if not (self.is_scope and is_special(name))}

    def no_new_attributes(self, source: Source, words: set[str]) -> Fact:
        """That it gains none of the attributes that the code would notice."""
        name, label = source.name(self.value), f"the attributes of {self.label}"
        if self.is_scope or self.owner is Owner.OURS:
            scope = source.name(attributes_of(self.value))
        else:
            has_dict = type(self.value).__dictoffset__ and places.dotted(source, self.value, "__dict__")
            scope = has_dict or f"{source.name(attributes_of)}({name})"
        if not self.is_scope and (self.is_whole or self.is_searched or self.owner is Owner.OURS):
            checks = [f"len({scope}) == {len(self.names)}"]  # ours lose none, and the others' are all watched
        else:
            checks = [f"{source.name(set(map(name_of, words)) - self.names)}.isdisjoint({scope})"]
        if self.is_class:
            checks.append(f"{name}.__mro__ is {source.name(self.value.__mro__)}")
        if self.owner is Owner.USER and not self.is_scope:
            checks.append(f"type({name}) is {source.name(type(self.value))}")
            checks += [_no_tensors(source, self.place(source, log)) for log in self.logs]
        return Fact(label, " and ".join(checks))

    def gains(self, source: Source) -> Iterator[Fact]:
        """For each attribute that it has gained, the fact that was: that it had none."""
        for name in [name for name in attributes_of(self.value) if name not in self.names]:
            if type(name) is str and not (self.is_scope and is_special(name)):
                yield facts.holding(source, f"{self.label}.{name}", self.place(source, name), ABSENT)


def holds_tensors(value: Any) -> bool:
    """Whether a model's search for its parameters and layers would find any in there."""
    stack, seen = [value], set()
    while stack:
        kind = type(value := stack.pop())
        if kind in ATOMS or id(value) in seen or issubclass(kind, type | ModuleType):
            continue
        seen.add(id(value))
        if issubclass(kind, Tensor) or any(owner_of(base) is Owner.OURS for base in kind.__mro__):
            return True
        if kind.__name__ == "deque" or issubclass(kind, list | tuple | dict):
            stack += value.values() if isinstance(value, dict) else value
        elif owner_of(kind) is Owner.USER or kind.__name__ in ("SimpleNamespace", "RandomStream"):
            stack += attributes_of(value).values()
            stack += [getattr(value, name, None) for name in slots_of(kind)]
    return False


def _no_tensors(source: Source, place: Place) -> str:
    held, found = place.read(), place.quick or f"{source.name(place.read)}()"
    check = f"{source.name(_is_still_a_log)}({found})"
    can_grow = type(held) not in ATOMS and not isinstance(held, tuple | frozenset | np.ndarray)
    return check if can_grow else f"({found} is {source.name(held)} or {check})"


def _is_still_a_log(value: Any) -> bool:
    """A list of losses grows at every step, so only its newest entry is looked at."""
    while type(value) is list or type(value) is dict:
        value = next(reversed(value.values() if type(value) is dict else value), None)
    return type(value) in ATOMS or not holds_tensors(value)
