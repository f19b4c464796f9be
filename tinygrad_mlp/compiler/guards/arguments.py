"""A call's arguments: which are inputs of the program, and how a later call is seen to match."""

from collections.abc import Container
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import tree
from tinygrad_mlp.autograd.array import writes
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.ops.links import logs_of, root_of
from tinygrad_mlp.compiler.guards.facts import Fact, identical
from tinygrad_mlp.compiler.guards.owners import Owner, owner_of
from tinygrad_mlp.compiler.source import Source
from tinygrad_mlp.graph.trace import is_input


class Arguments:
    """Arrays, Tensors and floats become inputs. Anything else is fixed, and watched like a captured value."""

    def __init__(self, source: Source, args: Any, kwargs: dict[str, Any], pinned: Container[Any]) -> None:
        self.locals: list[str] = []  # each leaf's variable in the generated code
        self.fixed: list[tuple[str, Any]] = []
        self.checks: list[Fact] = []
        self.traceable = True
        self._source, self._pinned = source, pinned
        self._count = 0
        self.checks.append(Fact("the number of arguments", f"len(args) == {len(args)}"))
        self.checks.append(
            Fact("the keywords", f"tuple(kwargs) == {source.name(tuple(kwargs))}" if kwargs else "not kwargs")
        )
        for i, value in enumerate(args):
            self._describe(f"argument {i}", f"args[{i}]", value)
        for key, value in kwargs.items():
            self._describe(f"argument {key}", f"kwargs[{source.name(key)}]", value)

    def _describe(self, label: str, expression: str, value: Any) -> None:
        local = f"a{self._count}"
        self._count += 1
        name = self._source.name
        self.checks.append(
            Fact(f"the type of {label}", f"type({local} := {expression}) is {name(type(value))}")
        )
        if tree.flatten(value)[1] is None:
            self._leaf(label, local, value)
            self.locals.append(local)
            return
        if isinstance(value, dict):
            self.checks.append(Fact(f"the keys of {label}", f"tuple({local}) == {name(tuple(value))}"))
        else:
            self.checks.append(Fact(f"the length of {label}", f"len({local}) == {len(value)}"))
        if hasattr(value, "_fields"):  # a named tuple may have methods
            self.fixed.append((label, type(value)))
        for key, item in tree.entries(value):
            self.fixed.append((f"a key of {label}", key))
            self._describe(f"{label}[{key!r}]", f"{local}[{name(key)}]", item)

    def _leaf(self, label: str, local: str, value: Any) -> None:
        if is_input(value) and len(self.locals) not in self._pinned:
            if owner_of(type(value)) is Owner.USER:  # a stand-in would lack the methods of a subclass
                self.traceable = False
            elif isinstance(value, Tensor):
                self._tensor(label, local, value)
            elif isinstance(value, np.ndarray):
                self._like(label, local, value, _is_traceable(value.dtype))
        elif isinstance(value, np.ndarray) or hasattr(type(value), "iloc") or hasattr(type(value), "tocsr"):
            self.traceable = False  # masked arrays, DataFrames and sparse matrices have rules of their own
        else:
            self.checks.append(Fact(label, identical(self._source, local, value)))
            self.fixed.append((label, value))

    def _like(self, label: str, local: str, value: Any, traceable: bool = True) -> None:
        dtype = self._source.name(value.dtype)
        self.checks.append(
            Fact(f"the dtype of {label}", f"({local}.dtype is {dtype} or {local}.dtype == {dtype})")
        )
        self.traceable &= traceable
        if self.traceable:
            self.checks.append(Fact(f"the shape of {label}", f"{local}.shape == {value.shape}"))

    def _tensor(self, label: str, local: str, value: Tensor) -> None:
        name = self._source.name
        self.checks += [
            Fact(f"whether {label} is a leaf", f"{local}.is_leaf is {value.is_leaf}"),
            Fact(f"the source of {label}", f"({name(logs_of)}({local}) is None) is {logs_of(value) is None}"),
        ]
        self._like(label, local, value, value.is_leaf)
        self.checks += [
            Fact(f"the name of {label}", f"{local}._name == {name(value.name)}"),
            Fact(f"{label}.requires_grad", f"({local}._node is None) is {value._node is None}"),
        ]


def _is_traceable(dtype: np.dtype[Any]) -> bool:
    return dtype.isnative and (dtype.kind in "iub" or dtype.char in "fd")


def entangled(written: tuple[Any, ...], others: tuple[Any, ...]) -> bool:
    """Whether a write to one of `written` would show in another of them, or in one of `others`."""
    earlier: dict[int, list[Any]] = {}  # by the owner of their memory, so that few pairs are compared
    for position, x in enumerate((*written, *others)):
        if isinstance(x, Tensor):
            x = root_of(x)
            x = x._value if x._link is writes.OPEN else x
        owner = x
        while isinstance(owner, np.ndarray) and isinstance(owner.base, np.ndarray):
            owner = owner.base
        for y in earlier.get(id(owner), ()):
            if x is y or np.may_share_memory(x, y):
                return True
        if position < len(written):
            earlier.setdefault(id(owner), []).append(x)
    return False
