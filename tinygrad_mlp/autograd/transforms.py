"""`grad` and its family: functions that turn a function into its derivatives.

Each call puts fresh records in front of its arguments and walks back only as far as those, so nested calls
cannot confuse their variables. Where the result also depends on an older record, the walk is itself
recorded and the answer is a Tensor; otherwise the answer is an array.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import ops, quick, tree
from tinygrad_mlp.autograd.batching import replay_on_basis
from tinygrad_mlp.autograd.convert import floating
from tinygrad_mlp.autograd.errors import ShapeError
from tinygrad_mlp.autograd.mode import mode, switched
from tinygrad_mlp.autograd.namespace import ARRAYS, TENSORS
from tinygrad_mlp.autograd.tape import Node, ancestors, tick, walk
from tinygrad_mlp.autograd.tensor import Tensor, as_tensor, plain, wrap

Function = Callable[..., Any]
Argnums = int | Sequence[int]

# With no more outputs than this, a Jacobian is quickest one backward pass at a time.
_FEW_ROWS = 4
_NUMBERS = (int, float, np.generic)
_quiet_walk = np.errstate(all="ignore")(walk)


class Recording:
    """One run of `f(point)`, with `point` a nest of arrays, kept for walking back to that point."""

    def __init__(self, f: Function, point: Any, has_aux: bool = False) -> None:
        leaves, self.point_structure = tree.flatten(point)
        values = list(map(_argument, leaves))
        self.since = tick()
        self.inputs = list(map(_variable, values))
        arguments = tree.unflatten(self.point_structure, [wrap(node.out, node) for node in self.inputs])
        with switched(recording=True, differentiating=True):
            result = f(arguments)
        self.aux = None
        if has_aux:
            if not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError("With has_aux=True the function must return a pair: (result, aux).")
            result, self.aux = result[0], tree.map_leaves(self._release_aux, result[1])
        leaves, self.structure = tree.flatten(result)
        self.outputs = list(map(_floats, leaves))
        self.active, self.nested = self._survey(self.outputs)

    def _survey(self, outputs: Sequence[Tensor]) -> tuple[set[Node], bool]:
        """The records that lead from the point to `outputs`, and whether an outer tape leads there too."""
        roots = [node for x in outputs if (node := x._current_node()) is not None]
        if (active := _enclosed(roots, self.inputs, self.since)) is not None:
            return active, False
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
        return _result(x, self._survey([x])[1]) if isinstance(x, Tensor) else x

    def value(self) -> Any:
        return tree.unflatten(self.structure, [_result(x, self.nested) for x in self.outputs])

    def pull(self, cotangents: Sequence[Any], last: bool = False) -> list[Any]:
        """Gradients at the point, given one for each output (None for zero)."""
        record = mode.recording and (self.nested or any(map(_is_recorded, cotangents)))
        xp = TENSORS if record or mode.trace is not None else ARRAYS
        seeds: dict[Node, Any] = {}
        for x, c in zip(self.outputs, cotangents, strict=True):
            if c is not None and np.shape(c) != x.shape:
                raise ShapeError(f"A vector of shape {np.shape(c)} was given for a value of shape {x.shape}.")
            if c is not None and x._node in self.active:
                seed = as_tensor(c).astype(x.dtype) if xp.records else np.asarray(c, x.dtype)
                seeds[x._node] = seeds[x._node] + seed if x._node in seeds else seed
        return self._walk(seeds, xp, record, last)

    def _walk(self, seeds: dict[Node, Any], xp: Any, record: bool, last: bool) -> list[Any]:
        with switched(recording=record):
            grads = _quiet_walk(
                seeds, xp, release=last and not record, keep=set(self.inputs), within=self.active
            )
        return [_result(grads[n] if n in grads else np.zeros(n.shape, n.dtype), record) for n in self.inputs]

    def gradient(self) -> Any:
        """The gradient of a scalar result, in the structure of the point. It uses the recording up."""
        if self.structure is not None or self.outputs[0].size != 1:
            found = f"a {self.structure[0].__name__}" if self.structure else f"shape {self.outputs[0].shape}"
            raise ShapeError(
                f"grad needs a function that returns a scalar, and got {found}. "
                "Sum it, use jacobian, or pass has_aux=True for extra results."
            )
        (out,) = self.outputs
        node = out._node
        if node is not None and node in self.active and not self.nested and mode.trace is None:
            grads = self._walk({node: quick.constant(1, node.shape, node.dtype)[()]}, ARRAYS, False, True)
        else:
            grads = self.pull([np.array(1, out.dtype, ndmin=out.ndim)], last=True)
        return tree.unflatten(self.point_structure, grads)

    def transposed(self) -> "Recording":
        """The recording of `pull`, which is linear. Pulling back through it pushes tangents forward."""
        flipped = Recording(self.pull, [generic(x) for x in self.outputs])
        flipped.nested = self.nested  # our own records are older than its start, but are no outer tape
        return flipped

    def rows(self, which: int) -> list[Any]:
        """For each input, the Jacobian of output `which`, with shape output + input."""
        out = self.outputs[which]

        def pull_one(cotangent: Any) -> list[Any]:
            return self.pull([cotangent if i == which else None for i in range(len(self.outputs))])

        if 0 < out.size <= _FEW_ROWS:
            pulled = [pull_one(row.reshape(out.shape)) for row in np.eye(out.size, dtype=out.dtype)]
            return [np.stack(rows).reshape(out.shape + rows[0].shape) for rows in zip(*pulled, strict=True)]
        linear = Recording(pull_one, generic(out))
        with np.errstate(all="ignore"), switched(recording=self.nested):
            blocks = replay_on_basis(linear.inputs[0], linear.active, linear.outputs)
        return [_result(block, self.nested) for block in blocks]

    def jacobians(self) -> list[list[Any]]:
        """The Jacobian of each output by each input, from whichever side has fewer entries."""
        n_in = sum(math.prod(node.shape) for node in self.inputs)
        n_out = sum(x.size for x in self.outputs)
        opaque = any(node.op is not None and node.op.kind == "opaque" for node in self.active)
        if n_out <= 4 * n_in + 32 or opaque:
            return [self.rows(i) for i in range(len(self.outputs))]
        flipped = self.transposed()
        columns = [flipped.rows(j) for j in range(len(self.inputs))]
        return [
            [
                np.moveaxis(column[i], range(x.ndim), range(-x.ndim, 0)).astype(x.dtype)
                for x, column in zip(flipped.outputs, columns, strict=True)
            ]
            for i in range(len(self.outputs))
        ]


def _enclosed(roots: list[Node], inputs: list[Node], since: int) -> set[Any] | None:
    """The records behind `roots`, if every path back ends at one of `inputs`, as it mostly does."""
    found: set[Any] = {None, *inputs}
    stack: list[Any] = [*roots, *(node.parents[0] for node in inputs)]
    while stack:
        node = stack.pop()
        if node not in found:
            op = node.op
            if node.seq < since or op is None or op is ops.copy_op or op.fused:  # another tape may start here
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


def _is_recorded(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad


def generic(like: Any) -> Any:
    """A point at which to record a linear map. Equal entries could cancel and pass for an unused branch."""
    return np.sqrt(np.arange(2, like.size + 2, dtype=like.dtype)).reshape(like.shape)


def _variable(x: Tensor) -> Node:
    value = x._read() if type(x) is Tensor else x.detach()._value
    node = Node(ops.copy_op, [value], {}, [x._node if mode.recording else None], value)
    node.name = x._name
    return node


def _result(x: Any, recorded: bool) -> Any:
    if not isinstance(x, Tensor):
        return np.array(x, order="C")
    return x.copy() if recorded else plain(x)


def _record(f: Function, argnums: Argnums, has_aux: bool, args: Sequence[Any], kwargs: Any) -> Recording:
    if type(argnums) is int and argnums == 0 and len(args) == 1 and not kwargs:
        return Recording(f, args[0], has_aux)
    single = isinstance(argnums, (int, np.integer))
    numbers: Any = [argnums] if single else list(argnums)  # type: ignore[arg-type]
    for i in numbers:
        if not -len(args) <= i < len(args):
            raise TypeError(f"argnums={argnums} needs more than the {len(args)} positional arguments given.")
    if not single and len({i % len(args) for i in numbers}) < len(numbers):
        raise ValueError(f"argnums={argnums} names an argument twice.")

    def at(point: Any) -> Any:
        arguments = list(args)
        for i, x in zip(numbers, [point] if single else point, strict=True):
            arguments[i] = x
        return f(*arguments, **kwargs)

    return Recording(at, args[numbers[0]] if single else tuple(args[i] for i in numbers), has_aux)


def value_and_grad(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Turn a scalar function into one that returns `(f(x), ∂f/∂x)`, or `((f(x), aux), ∂f/∂x)`.

    It fits `scipy.optimize.minimize(..., jac=True)` as it is.

    >>> value_and_grad(lambda x: np.sum(x**2))(np.array([1.0, 2.0]))
    (array(5.), array([2., 4.]))
    """

    @functools.wraps(f, updated=())
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        run = _record(f, argnums, has_aux, args, kwargs)
        grads = run.gradient()
        return (run.value(), run.aux) if has_aux else run.value(), grads

    return evaluate


def grad(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Turn a scalar function into its gradient, which has the structure and shapes of the argument.

    `argnums` picks the argument, or a tuple of them. With `has_aux`, `f` returns `(value, aux)` and the
    result is `(gradient, aux)`.

    >>> grad(grad(lambda x: x**3))(2.0)
    array(12.)
    """

    @functools.wraps(f, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        run = _record(f, argnums, has_aux, args, kwargs)
        return (run.gradient(), run.aux) if has_aux else run.gradient()

    return gradient


def vjp(f: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`f(*primals)` and a function from `v` to `vᵀ J`, a tuple with one entry for each primal.

    >>> out, pullback = vjp(lambda x: x**2, np.array([1.0, 2.0]))
    >>> pullback(np.array([1.0, 10.0]))
    (array([ 2., 40.]),)
    """
    run = Recording(lambda point: f(*point), primals, has_aux)

    def pullback(cotangent: Any) -> Any:
        return tree.unflatten(run.point_structure, run.pull(tree.flatten_like(run.structure, cotangent)))

    return (run.value(), pullback, run.aux) if has_aux else (run.value(), pullback)


def jvp(
    f: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """`f(*primals)` and `J v`, its derivative along `tangents`. Both are tuples with an entry per argument.

    >>> jvp(lambda x: x**2, (3.0,), (0.5,))
    (array(9.), array(3.))
    """
    if not (isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)):
        raise TypeError("jvp takes a tuple of arguments and a tuple of tangents: jvp(f, (x,), (v,)).")
    run = Recording(lambda point: f(*point), tuple(primals), has_aux)
    pushed = run.transposed().pull(tree.flatten_like(run.point_structure, tangents))
    results = run.value(), tree.unflatten(run.structure, pushed)
    return (*results, run.aux) if has_aux else results


def jacobian(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Turn a function into its Jacobian: `J[i, j] = ∂f(x)[i] / ∂x[j]`, of shape `f(x).shape + x.shape`.

    >>> jacobian(lambda x: x * x[0])(np.array([2.0, 3.0]))
    array([[4., 0.],
           [3., 2.]])
    """

    @functools.wraps(f, updated=())
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        run = _record(f, argnums, has_aux, args, kwargs)
        result = tree.unflatten(
            run.structure, [tree.unflatten(run.point_structure, j) for j in run.jacobians()]
        )
        return (result, run.aux) if has_aux else result

    return evaluate


def hessian(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Turn a function into its second derivatives: `H[i, j] = ∂²f / ∂x[i] ∂x[j]`.

    >>> hessian(lambda x: x[0] ** 2 * x[1])(np.array([1.0, 3.0]))
    array([[6., 2.],
           [2., 0.]])
    """
    return jacobian(jacobian(f, argnums, has_aux), argnums, has_aux)


def hvp(f: Function, x: Any, v: Any) -> Any:
    """`H v`, the Hessian of the scalar `f` at `x` times `v`, at the cost of a few gradients.

    >>> hvp(lambda x: np.sum(x**3), np.array([1.0, 2.0]), np.array([1.0, 1.0]))
    array([ 6., 12.])
    """
    run = Recording(grad(f), x)
    return tree.unflatten(run.point_structure, run.pull(tree.flatten_like(run.structure, v), last=True))
