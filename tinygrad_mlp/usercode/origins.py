"""The variables that held the records of a tape."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from tinygrad_mlp.autograd.core.tape import Node
from tinygrad_mlp.autograd.core.tensor import Tensor, wrap
from tinygrad_mlp.usercode.names import Assignment, listening
from tinygrad_mlp.usercode.source import Program, Statement
from tinygrad_mlp.usercode.state import State


@dataclass(frozen=True)
class Origin:
    """What the person calls a record, and the first statement that assigned it."""

    name: str
    statement: Statement
    depth: int


@dataclass
class Taped:
    origins: dict[Node, Origin] = field(default_factory=dict)
    variables: dict[str, Tensor] = field(default_factory=dict)  # the record that each name was given last

    def note(self, assigned: Assignment) -> None:
        node = assigned.value._current_node() if isinstance(assigned.value, Tensor) else None
        if node is None:
            return
        self.variables.pop(assigned.name, None)
        self.variables[assigned.name] = wrap(assigned.value._value, node)
        # `hidden = relu(z)` says more than the `out` inside relu, and `self.x = x` says nothing new.
        first = self.origins.setdefault(node, Origin(assigned.name, assigned.statement, assigned.depth))
        if assigned.depth < first.depth:
            self.origins[node] = Origin(assigned.name, first.statement, assigned.depth)


@contextmanager
def naming(f: Any) -> Iterator[Taped]:
    """Note the names that `f`, and the person's functions that it reaches, give to records."""
    program, taped = Program(State({"f": f}).functions), Taped()
    with program.installed(), listening(program, taped.note):
        yield taped
