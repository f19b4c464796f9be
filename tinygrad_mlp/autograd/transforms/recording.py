"""One run of a function, kept for walking back to its arguments.

Each run puts fresh records in front of its arguments and walks back only as far as those, so nested calls
cannot confuse their variables. Where the result also depends on an older record, the walk is itself
recorded and the answer is a Tensor; otherwise the answer is an array.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import ops, tree
from tinygrad_mlp.autograd.array.backward import TENSORS, confined
from tinygrad_mlp.autograd.convert import as_tensor, floating, refuse_if_recorded
from tinygrad_mlp.autograd.core.errors import ShapeError, TapeError
from tinygrad_mlp.autograd.core.runner import Stacked, mode, switched
from tinygrad_mlp.autograd.core.tape import Node, pull, tick
from tinygrad_mlp.autograd.core.tensor import Tensor, wrap
from tinygrad_mlp.autograd.ops.usage import uses_of
from tinygrad_mlp.autograd.records import ancestors

Function = Callable[..., Any]

_FRESH: dict[str, Any] = {}
_NUMBERS = (int, float, np.generic)


class Differentiating(Stacked):
    """The runner inside a function that is being differentiated, where a plain number is a lost gradient."""

    differentiating = True
    passed: Collection[Any] = ()

    def __init__(self, passed: Collection[Any] = ()) -> None:
        # The records of the Tensors that the outermost transform was given. Further in, an outer variable
        # may well be used beside an inner one that starts from it.
        self.passed = mode.runner.passed if mode.runner.differentiating else passed

    def leave(self, x: Tensor, use: str) -> None:
        refuse_if_recorded(x, f"Inside grad, {use}")


class Recording:
    """One run of `f(point)`, with `point` a nest of arrays, kept for walking back to that point."""

    def __init__(self, f: Function, point: Any, has_aux: bool = False) -> None:
        point, as_given, passed = _unpacked(point)
        leaves, self.point_structure = tree.flatten(point)
        values = list(map(_argument, leaves))
        self.since = tick()
        self.inputs = list(map(_variable, values))
        arguments = as_given(tree.unflatten(self.point_structure, [wrap(x.out, x) for x in self.inputs]))
        nodes = {x._node for x in passed if isinstance(x, Tensor) and x._node is not None}
        with switched(recording=True), Differentiating(nodes) as runner:
            result = f(arguments)
        self.aux = None
        if has_aux:
            if not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError("With has_aux=True the function must return a pair: (result, aux).")
            result, self.aux = result[0], tree.map_leaves(self._release_aux, result[1])
        leaves, self.structure = tree.flatten(result)
        self.outputs = list(map(_floats, leaves))
        roots = [node for x in self.outputs if (node := x._current_node()) is not None]
        self._whole = _enclosed(roots, self.inputs, self.since)
        self.active: set[Any]
        self.active, self.nested = self._survey(roots) if self._whole is None else (self._whole, False)
        if self.nested and runner.passed:
            self._refuse_other_ways(roots, runner.passed)

    def _refuse_other_ways(self, roots: list[Node], passed: Collection[Any]) -> None:
        """A use of the very Tensor that was passed in would count for nothing, which is seldom meant."""
        nodes, stack, oldest = set(roots), list(roots), min(node.seq for node in passed)
        while stack:
            node = stack.pop()
            if node in passed:
                raise TapeError(
                    f"The function reaches {node.name or 'a Tensor that was passed in'} by another way than "
                    "its argument, and that part of the gradient would be lost. Compute the result from the "
                    "argument; for a model, pass the model: tm.grad(lambda m: m.loss(X, y))(model). If the "
                    "other use is meant as a constant, detach() it or put it under no_grad()."
                )
            for parent in () if node.params is _FRESH or node.seq < oldest else node.parents:
                if parent is not None and parent not in nodes:
                    nodes.add(parent)
                    stack.append(parent)

    def _survey(self, roots: list[Node]) -> tuple[set[Node], bool]:
        """The records that lead from the point to `roots`, and whether an outer tape leads there too."""
        active = set(self.inputs)
        nested = any(root.seq < self.since for root in roots)
        for node in ancestors(roots, self.since):
            for parent in node.parents:
                if parent in active:
                    active.add(node)
                elif parent is not None and parent.seq < self.since:
                    nested = True
        return active, nested and mode.recording

    def _release_aux(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        return result_of(x, (node := x._current_node()) is not None and self._survey([node])[1])

    def value(self) -> Any:
        return tree.unflatten(self.structure, [result_of(x, self.nested) for x in self.outputs])

    def pull(self, cotangents: Sequence[Any], last: bool = False) -> list[Any]:
        """Gradients at the point, given one for each output (None for zero)."""
        record = mode.recording and (self.nested or any(map(is_recorded, cotangents)))
        runner = mode.runner
        xp = TENSORS if record else runner.xp
        seeds: dict[Any, Any] = {}
        for x, c in zip(self.outputs, cotangents, strict=True):
            if c is not None and np.shape(c) != x.shape:
                raise ShapeError(f"A vector of shape {np.shape(c)} was given for a value of shape {x.shape}.")
            if c is not None and x._node in self.active:
                seed = as_tensor(c).astype(x.dtype) if record else xp.operand(runner.new(c, x.dtype))
                seeds[x._node] = seeds[x._node] + seed if x._node in seeds else seed
        grads, inputs, step = {}, set(self.inputs), functools.partial(pull, xp)
        with switched(recording=record), np.errstate(all="ignore"):
            for node, g in runner.walk(seeds, step if self._whole else confined(step, self.active)):
                if node in inputs:
                    grads[node] = g
                if last and not record:
                    node.release()
        return [
            result_of(grads[n] if n in grads else np.zeros(n.shape, n.dtype), record) for n in self.inputs
        ]

    def uses(self, used: Sequence[Any]) -> list[Any]:
        """Like `pull`, for which entries are used at all: 1 where they are, and 0 where they are left out."""
        starts: dict[Any, Any] = {}
        for x, marks in zip(self.outputs, used, strict=True):
            if x._node in self.active:
                starts[x._node] = starts.get(x._node, 0) + marks
        found = uses_of(confined(functools.partial(pull, TENSORS), self.active), starts, self.active)
        return [(as_tensor(found.get(n, np.zeros(n.shape))) != 0).astype(n.dtype) for n in self.inputs]

    def gradient(self) -> Any:
        """The gradient of a scalar result, in the structure of the point. It uses the recording up."""
        if self.structure is not None or self.outputs[0].size != 1:
            found = f"a {self.structure[0].__name__}" if self.structure else f"shape {self.outputs[0].shape}"
            raise ShapeError(
                f"grad needs a function that returns a scalar, and got {found}. "
                "Sum it, use jacobian, or pass has_aux=True for extra results."
            )
        (out,) = self.outputs
        grads = self.pull([np.array(1, out.dtype, ndmin=out.ndim)], last=True)
        return tree.unflatten(self.point_structure, grads)

    def transposed(self) -> "Recording":
        """The recording of `pull`, which is linear. Pulling back through it pushes tangents forward."""
        flipped = Recording(self.pull, [generic(x) for x in self.outputs])
        flipped.nested = self.nested  # our own records are older than its start, but are no outer tape
        return flipped


def _unpacked(point: Any) -> tuple[Any, Function, list[Any]]:
    """`point` with a dict of parameters for each model in it, the way back, and all that it holds."""
    leaves, structure = tree.flatten(point)
    if not any(hasattr(type(x), "with_parameters") for x in leaves):
        return point, lambda same: same, leaves
    named = [dict(x.named_parameters()) if hasattr(type(x), "with_parameters") else x for x in leaves]

    def as_given(nest: Any) -> Any:
        pairs = zip(leaves, tree.flatten_like(structure, nest), strict=True)
        return tree.unflatten(
            structure, [x.with_parameters(v) if isinstance(v, dict) else v for x, v in pairs]
        )

    # A model's own parameters are on no outer tape, unless an outer transform has put them there.
    free = [
        {k: p.detach() if p.is_leaf else p for k, p in x.items()} if isinstance(x, dict) else x for x in named
    ]
    return tree.unflatten(structure, free), as_given, tree.flatten(named)[0]


def _enclosed(roots: list[Node], inputs: list[Node], since: int) -> set[Any] | None:
    """The records behind `roots`, if every path back ends at one of `inputs`, as it mostly does."""
    found: set[Any] = {None, *inputs}
    stack: list[Any] = [*roots, *(node.parents[0] for node in inputs)]
    while stack:
        node = stack.pop()
        if node not in found:
            if node.seq < since or node.op is None or node.params is _FRESH:  # another tape may start here
                return None
            found.add(node)
            stack += node.parents
    found.remove(None)
    return found


def _floats(x: Any) -> Tensor:
    if x is None:
        raise TypeError("Expected numbers to differentiate, and got None. Is a return missing?")
    if type(x) is Tensor and x._node is not None:
        return x
    tensor = as_tensor(x)
    return tensor if tensor.dtype.kind == "f" else tensor.astype(floating(tensor.dtype))


def _argument(x: Any) -> Tensor:
    """A number stays a scalar, so that `y = x; y *= x` leaves `x` alone as it would outside."""
    return _floats(x)[()] if isinstance(x, _NUMBERS) else _floats(x)


def is_recorded(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad


def generic(like: Any) -> Any:
    """A point at which to record a linear map. Equal entries could cancel and pass for an unused branch."""
    return np.sqrt(np.arange(2, like.size + 2, dtype=like.dtype)).reshape(like.shape)


def fresh_record(value: Any, parent: Node | None = None) -> Node:
    """A record to start from. Unlike a leaf, it lets the function write to its argument."""
    return Node(ops.copy_op, [value], _FRESH, [parent], value)


def is_variable(x: Tensor) -> bool:
    """Whether `x` is, unchanged, what a transform handed to its function."""
    return x._node is not None and x._node.params is _FRESH


def _variable(x: Tensor) -> Node:
    value = x._read() if type(x) is Tensor else x.detach()._value
    parent = x._node if mode.recording else None
    # The runner sees an op, which changes nothing, and so learns whether a gradient passes here.
    node = fresh_record(mode.runner.run(ops.astype_op, [value], {"dtype": value.dtype}, [parent]), parent)
    node.name = x._name
    return node


def result_of(x: Any, recorded: bool) -> Any:
    """A value as a transform hands it back: a Tensor if it is recorded, and else an array."""
    if not isinstance(x, Tensor):
        return np.array(x, order="C")
    return x.copy() if recorded else mode.runner.plain(x._read(), copy=True)


def results_of(values: Sequence[Any]) -> list[Any]:
    """Tensors if any of them is recorded, and else arrays."""
    recorded = mode.recording and any(map(is_recorded, values))
    return [result_of(as_tensor(x) if recorded else x, recorded) for x in values]
