"""A call's arguments: which are inputs of the program, and how a later call is seen to match."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tinygrad_mlp.autograd import tree, writes
from tinygrad_mlp.autograd.tensor import Tensor, wrap
from tinygrad_mlp.compiler.facts import Fact, identical
from tinygrad_mlp.compiler.program import Var
from tinygrad_mlp.compiler.source import Source
from tinygrad_mlp.compiler.standin import stand_in
from tinygrad_mlp.compiler.trace import RunEagerly, Trace


@dataclass
class Input:
    """An argument whose values are read at every call."""

    local: str  # its variable in the generated code
    kind: Literal["array", "number", "tensor"]
    proxy: Tensor
    var: Var


class Arguments:
    """Arrays, Tensors and floats become inputs. Anything else is fixed, and watched like a captured value."""

    def __init__(self, source: Source, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.inputs: list[Input] = []
        self.fixed: list[tuple[str, Any]] = []
        self.checks: list[Fact] = []
        self._source = source
        self._leaves: list[tuple[str, str, Any]] = []
        self._count = 0
        self._given = args, kwargs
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
            self._leaves.append((label, local, value))
        elif isinstance(value, dict):
            self.checks.append(Fact(f"the keys of {label}", f"tuple({local}) == {name(tuple(value))}"))
            for key, item in value.items():
                self._describe(f"{label}[{key!r}]", f"{local}[{name(key)}]", item)
        else:
            self.checks.append(Fact(f"the length of {label}", f"len({local}) == {len(value)}"))
            for i, item in enumerate(value):
                self._describe(f"{label}[{i}]", f"{local}[{i}]", item)

    def proxies(self, trace: Trace, pinned: set[Any]) -> Any:
        """`(args, kwargs)` as the traced function gets them."""
        leaves = [self._proxy(trace, pinned, *leaf) for leaf in self._leaves]
        return tree.unflatten(tree.flatten(self._given)[1], leaves)

    def _proxy(self, trace: Trace, pinned: set[Any], label: str, local: str, value: Any) -> Any:
        if isinstance(value, Tensor) and id(value) not in pinned:
            return self._tensor(trace, label, local, value)
        if isinstance(value, float | np.floating) and local not in pinned:
            handle, var = trace.input(value)
            trace.from_floats[var] = {local}
            self.inputs.append(Input(local, "number", stand_in(handle), var))
            return self.inputs[-1].proxy
        if type(value) in (np.ndarray, np.memmap):
            self._like(label, local, value, _is_traceable(value.dtype))
            handle, var = trace.input(np.asarray(value))
            self.inputs.append(Input(local, "array", stand_in(handle), var))
            return self.inputs[-1].proxy
        if isinstance(value, np.ndarray) or hasattr(type(value), "iloc") or hasattr(type(value), "tocsr"):
            raise RunEagerly  # masked arrays, DataFrames and sparse matrices have rules of their own
        self.checks.append(Fact(label, identical(self._source, local, value)))
        self.fixed.append((label, value))
        return value

    def _like(self, label: str, local: str, value: Any, traceable: bool = True) -> None:
        dtype = self._source.name(value.dtype)
        self.checks.append(
            Fact(f"the dtype of {label}", f"({local}.dtype is {dtype} or {local}.dtype == {dtype})")
        )
        if not traceable:
            raise RunEagerly
        self.checks.append(Fact(f"the shape of {label}", f"{local}.shape == {value.shape}"))

    def _tensor(self, trace: Trace, label: str, local: str, value: Tensor) -> Tensor:
        self.checks.append(Fact(f"whether {label} is a leaf", f"{local}.is_leaf is {value.is_leaf}"))
        if not value.is_leaf:
            raise RunEagerly
        self._like(label, local, value)
        self.checks.append(Fact(f"the name of {label}", f"{local}._name == {self._source.name(value.name)}"))
        self.checks.append(
            Fact(f"{label}.requires_grad", f"({local}._node is None) is {value._node is None}")
        )
        self.checks.append(Fact(f"the source of {label}", f"({local}._log is None) is {value._log is None}"))
        if value._log is not None:  # a probability, whose logarithm comes from its scores
            raise RunEagerly
        proxy = wrap(value._read())
        proxy.name, proxy.requires_grad, proxy._grad = value.name, value.requires_grad, value._grad
        slot = trace.slot(proxy)
        assert slot is not None
        trace.proxied.add(id(value))
        self.inputs.append(Input(local, "tensor", proxy, slot.var))
        return proxy


def _is_traceable(dtype: np.dtype[Any]) -> bool:
    return dtype.isnative and (dtype.kind in "iub" or dtype.char in "fd")


def entangled(written: tuple[Any, ...], others: tuple[Any, ...]) -> bool:
    """Whether a write to one of `written` would show in another of them, or in one of `others`."""
    earlier: dict[int, list[Any]] = {}  # by the owner of their memory, so that few pairs are compared
    for position, x in enumerate((*written, *others)):
        if isinstance(x, Tensor):
            x = x._link.root if isinstance(x._link, writes.View) else x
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
