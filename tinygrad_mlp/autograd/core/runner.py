"""Who does the work. A Tensor asks the thread's runner, and features stack their own runners around it."""

import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tinygrad_mlp.autograd.core.op import Op, Value
from tinygrad_mlp.autograd.core.tape import Arrays, Node, Parents, Pull, Walk, add, walk

if TYPE_CHECKING:
    from tinygrad_mlp.autograd.core.tensor import Tensor


class Runner:
    """The plainest runner: ops run at once on NumPy arrays, and a Tensor's state is in the Tensor."""

    xp = Arrays()
    record = Node

    def run(self, op: Op, values: Sequence[Any], params: Mapping[str, Any], parents: Parents) -> Any:
        return op.forward(*values, **params)

    def walk(self, seeds: Mapping[Node, Value], pull: Pull) -> Walk:
        return walk(seeds, pull, add)

    def new(self, data: Any, dtype: Any, requires_grad: bool = False) -> Any:
        """The value of a new Tensor."""
        return np.array(data, dtype or (float if requires_grad else None))

    def constant(self, data: Any, kept: bool) -> Any:
        """The value of an operand that is no Tensor. One that may be `kept` is safe from later writes."""
        return np.array(data) if kept else np.asarray(data)

    def read(self, x: "Tensor") -> Any:
        return x._value if x._link is None else x._link.read(x)

    def write(self, x: "Tensor", value: Any) -> None:
        x._value, x._link = value, None

    def grad(self, x: "Tensor") -> Value:
        return x._grad

    def set_grad(self, x: "Tensor", grad: Value) -> None:
        if grad is not None:
            grad.setflags(False)  # read-only: it may share memory, so `.grad` copies it on first use
        x._grad = grad


class Stacked:
    """A runner around the current one, for a `with` block. What it does not define, the inner one does."""

    def __enter__(self) -> Self:
        self.inner, mode.runner = mode.runner, self
        return self

    def __exit__(self, *error: object) -> None:
        mode.runner = self.inner

    def __getattr__(self, name: str) -> Any:
        found = vars(self)[name] = getattr(object.__getattribute__(self, "inner"), name)
        return found


class Mode(threading.local):
    """All that a thread knows of what it is doing."""

    recording = True
    runner: Any = Runner()


mode = Mode()


class switched:
    """Change settings of `mode` for the length of a `with` block."""

    def __init__(self, recording: bool | None = None, runner: Any = None) -> None:
        self._settings = recording, runner

    def __enter__(self) -> None:
        self._before = mode.recording, mode.runner
        recording, runner = self._settings
        if recording is not None:
            mode.recording = recording
        if runner is not None:
            mode.runner = runner

    def __exit__(self, *error: object) -> None:
        mode.recording, mode.runner = self._before
