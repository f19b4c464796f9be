"""Programs of built-in code, kept by their outline for whatever model next has it.

A program is handed every array at each run, so it holds no model and no data, only its working memory.
"""

from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import tree
from tinygrad_mlp.autograd.array.eager import EAGER
from tinygrad_mlp.autograd.core.runner import mode
from tinygrad_mlp.compiler.backend import Run, compile_routine
from tinygrad_mlp.compiler.entry import make_own
from tinygrad_mlp.compiler.outline import Outline, outline_of
from tinygrad_mlp.compiler.passes.rewrites import Rewrites
from tinygrad_mlp.compiler.routine import Routine
from tinygrad_mlp.compiler.turns import take_turn, without_forks
from tinygrad_mlp.graph.program import Output, Program, Var, variable
from tinygrad_mlp.graph.trace import is_input, trace

MOST_PROGRAMS = 64
MOST_BYTES = 128 << 20  # counting every value that a program computes, though most never reach memory


@dataclass
class Shelf:
    """The copies of a program that no thread is running. Each takes `(*inputs, *values, result)`."""

    idle: list[Run] = field(default_factory=list)
    result: Any = None  # the Var of the array that it fills, if any
    copies: int = 0
    bytes: int = 0

    def run(self, arrays: tuple[Any, ...], repeats: int) -> bool | None:
        """Whether that went well: False if an op failed, and None if no copy was free."""
        try:
            run = self.idle.pop()
        except IndexError:
            return None
        try:
            return not run(arrays, repeats)
        finally:
            self.idle.append(run)


_shelves: dict[Hashable, Shelf] = {}  # the oldest first


def shelf_for(
    key: Hashable, outline: Outline, f: Callable[..., Any], args: Any, native: bool
) -> Shelf | None:
    """A shelf with a free copy of `f`, whose work on such `args` only `key` and `outline` decide.

    None if `f` had something to set up, which has changed the outline.
    """
    key = key, outline.key, native

    def stocked() -> Shelf | None:
        shelf = _shelves.get(key) or Shelf()
        if not shelf.idle:
            program = Rewrites(native).program(trace(f, args))
            if outline.values(outline.root) is None:
                return None
            routine = _routine(program, outline)
            shelf.result = next(iter(routine.fresh), None)
            shelf.bytes += sum(x.size * x.dtype.itemsize for x in routine.values)
            shelf.copies += 1
            shelf.idle.append(compile_routine(routine, native))
            _keep(key, shelf)
        return shelf

    if (shelf := _shelves.get(key)) and shelf.idle:
        return shelf
    return take_turn(lambda _: without_forks(stocked, native))


def _routine(program: Program, outline: Outline) -> Routine:
    states = {id(x.source): x for x in program.captured}
    arrays = [x.before for x in program.arguments if x is not None]
    arrays += [states.pop(id(x)).before if id(x) in states else variable(x._value) for x in outline.tensors]
    assert not states, "the outline has missed a Tensor"
    stores = [(x.before, x.after) for x in program.captured if x.after is not x.before]
    results = {Var(x.var.shape, x.var.dtype): x.var for x in program.results if isinstance(x, Output)}
    return Routine([*arrays, *results], program.values, [*stores, *results.items()], set(results))


def _keep(key: Hashable, shelf: Shelf) -> None:
    if shelf.bytes > MOST_BYTES:
        _shelves.pop(key, None)
        return
    _shelves[key] = shelf
    kept = _shelves.values()
    while sum(x.copies for x in kept) > MOST_PROGRAMS or sum(x.bytes for x in kept) > MOST_BYTES:
        del _shelves[next(iter(_shelves))]


class SharedStep:
    """A step that leaves no gradients and returns nothing, compiled once for all steps with its outline."""

    def __init__(self, f: Callable[..., None], ignored: Container[str], native: bool) -> None:
        self._f, self._ignored, self._native = f, ignored, native
        self._outline: Outline | None = None
        self._shelves: dict[Hashable, Shelf | None] = {}  # even those too large for others to keep

    def is_built_in(self) -> bool:
        """Whether it is so now, which must be asked before each `repeat`."""
        if self._outline is None or self._outline.values(self._f) is None:
            self._outline, self._shelves = outline_of(self._f, self._ignored), {}
        return self._outline is not None

    def repeat(self, n: int, *args: Any) -> None:
        """Take up to `n` steps. It stops before one that has to be eager, as to raise an error."""
        outline: Any = self._outline
        if mode.runner is not EAGER or any(x._grad is not None and x._node for x in outline.tensors):
            return
        leaves, structure = tree.flatten(args)
        leaves = [np.asarray(x, None, "C") if is_input(x) else x for x in leaves]
        inputs = tuple([x for x in leaves if type(x) is np.ndarray])
        key = structure, *[(x.shape, x.dtype) if type(x) is np.ndarray else x for x in leaves]
        while (shelf := self._shelves.get(key)) is None or not shelf.idle:
            self._shelves[key] = shelf_for(key, outline, self._f, args, self._native)
            if not self.is_built_in():  # tracing may have set something up, which makes a new outline
                return
            outline = self._outline
        if make_own(outline.tensors, inputs) and shelf.run(inputs + outline.values(self._f), n) is None:
            self.repeat(n, *args)  # another thread was quicker, and an eager step would round differently
