"""What a trace leaves: values, the ops between them, and what a call reads, changes and returns."""

import math
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import tree
from tinygrad_mlp.autograd.core.op import Op, Shape


@dataclass(eq=False, repr=False, slots=True)
class Var:
    """A value: `op` applied to `args`, or a constant, or else an input."""

    shape: Shape
    dtype: np.dtype[Any]
    op: Op | None = None
    args: tuple["Var", ...] = ()
    params: Mapping[str, Any] = field(default_factory=dict)
    constant: Any = None  # the value itself, if no input affects it
    weak: bool = False  # it is a Python number, which adapts to the dtype of what it meets
    finite: bool = True  # False where it is known to hold a NaN or an infinity, or liable to
    name: str | None = None

    @property
    def kind(self) -> str:
        """The name of its op, if it has one."""
        return "" if self.op is None else self.op.name

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_number(self) -> bool:
        return self.constant is not None and not self.shape

    def equals(self, number: float) -> bool:
        """Whether it is this number, or a broadcast of it."""
        c = np.asarray(self.constant)
        return self.constant is not None and c.size > 0 and not any(c.strides) and bool(c.flat[0] == number)


def variable(like: Any) -> Var:
    return Var(np.shape(like), np.asarray(like).dtype, weak=type(like) in (int, float))


def constant(value: Any) -> Var:
    var = variable(value)
    var.constant = value
    return var


def ordered(roots: Iterable[Var], given: Container[Var] = ()) -> list[Var]:
    """The roots and what they are made of, each after its parts, without looking inside the `given` ones."""
    done: dict[Var, None] = {}
    stack = list(roots)[::-1]
    while stack:
        parts = [] if stack[-1] in given or stack[-1] in done else stack[-1].args
        missing = [part for part in reversed(parts) if part not in done]
        if missing:
            stack += missing
        else:
            done[stack.pop()] = None
    return list(done)


@dataclass(eq=False)
class State:
    """An argument, or a Tensor that the function reached: what a call finds in it, and leaves in it."""

    source: Any  # the array, float or Tensor of the traced call
    before: Var
    after: Var
    reads_grad: bool = False
    grad_before: Var | None = None
    has_grad_after: bool = False  # whether `.grad` was read or set, so that `grad_after` says what it is
    grad_after: Var | None = None
    requires_grad: bool | None = None  # what it is set to, if that is a change


@dataclass(eq=False)
class Output:
    """A computed result. `plain` is the type of its value: float, np.generic or np.ndarray."""

    var: Var
    plain: type
    is_tensor: bool
    made_by: Op | None = None  # if it was on a tape, which the function has used up
    logs: Var | None = None  # if it is a probability


@dataclass
class Program:
    """`values` holds each op that depends on an input, in the order in which they ran."""

    arguments: list[State | None]  # for each leaf of the arguments; None for one that is fixed
    captured: list[State]
    values: list[Var]
    results: list[
        Any
    ]  # the leaves of the result: an Output, a State that is handed back, or any other object
    structure: tree.Structure

    def rewritten(self, new: Callable[[Var], Var], values: list[Var]) -> "Program":
        """The same program, with `new(var)` for each value that it leaves or returns."""
        parts: dict[Any, Any] = {}
        for x in (*filter(None, self.arguments), *self.captured):
            parts[id(x)] = replace(x, after=new(x.after), grad_after=x.grad_after and new(x.grad_after))
        for y in self.results:
            if isinstance(y, Output):
                parts[id(y)] = replace(y, var=new(y.var), logs=y.logs and new(y.logs))
        captured: Any
        arguments, captured, results = (
            [parts.get(id(x), x) for x in old] for old in (self.arguments, self.captured, self.results)
        )
        return Program(arguments, captured, values, results, self.structure)
