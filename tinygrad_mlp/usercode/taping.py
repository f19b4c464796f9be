"""Plain NumPy code on the tape, untouched: its copy calls stand-ins where a call would lose a gradient."""

import ast
import copy
import math
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CodeType
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tinygrad_mlp import numpy as recording_numpy
from tinygrad_mlp.autograd import ops, tree
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.usercode.effects import within_bounds
from tinygrad_mlp.usercode.names import listening, telling_names
from tinygrad_mlp.usercode.origins import Taped
from tinygrad_mlp.usercode.source import Program, Statement, call, embedded, unboxed

_MATH = """exp expm1 log1p log2 log10 sqrt sin cos tan sinh cosh tanh asin acos atan atan2 fabs pow hypot
    isnan isinf isfinite""".split()  # noqa: SIM905
_OPERATIONS = {ast.Mult: operator.mul, ast.MatMult: operator.matmul, ast.Sub: operator.sub}


def _is_recorded(x: Any) -> bool:
    return any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in tree.flatten(x)[0])


def _if_recorded(original: Callable[..., Any], ours: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return (ours if _is_recorded(args) else original)(*args, **kwargs)


def _scalar(x: Any) -> Any:
    return x.reshape(())[()]


def as_a_list(x: Any) -> Any:
    """`tolist`, which keeps the entries of a Tensor on the tape."""
    if not isinstance(x, Tensor):
        return x.tolist()
    return [as_a_list(row) for row in x] if x.ndim else x


def _is_instance(x: Any, kinds: Any) -> bool:
    return isinstance(x, kinds) or isinstance(x._value if isinstance(x, Tensor) else x, kinds)


def _entry_by_entry(function: np.vectorize, *args: Any) -> Any:
    shape = np.broadcast_shapes(*map(np.shape, args))
    spread = [np.broadcast_to(x, shape) for x in args]
    entries = [stand_in(function.pyfunc)(*(x[i] for x in spread)) for i in np.ndindex(shape)]
    return recording_numpy.array(entries).reshape(shape)


def _strides(x: Any) -> Any:
    """A Tensor's are those of a fresh array, which is what `_windows` takes it for."""
    return np.empty(x.shape, x.dtype).strides if isinstance(x, Tensor) else x.strides


def _windows(x: Tensor, shape: Any = None, strides: Any = None, **options: Any) -> Any:
    """`as_strided`, as a look-up."""
    places = np.arange(x.size, dtype=f"i{x.dtype.itemsize}").reshape(x.shape)
    return x.ravel()[within_bounds(as_strided)(places, shape, strides)]


def _of_scalars(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: function(*(_scalar(x) if hasattr(x, "reshape") else x for x in args))


_STAND_INS: dict[Any, Callable[..., Any]] = {
    **{getattr(math, name): _of_scalars(getattr(np, name.replace("fabs", "abs"))) for name in _MATH},
    math.log: _of_scalars(lambda x, base=None: np.log(x) if base is None else np.log(x) / np.log(base)),
    math.erf: _of_scalars(ops.erf),
    math.fsum: sum,
    float: _scalar,
    np.float64: partial(recording_numpy.asarray, dtype=np.float64),
    np.float32: partial(recording_numpy.asarray, dtype=np.float32),
    as_strided: _windows,
    copy.copy: lambda x: x.copy(),
    copy.deepcopy: partial(
        tree.map_leaves, lambda x: x.copy() if isinstance(x, Tensor) else copy.deepcopy(x)
    ),
    isinstance: _is_instance,
    np.isscalar: lambda x: np.isscalar(x._value if isinstance(x, Tensor) else x),
}
# SciPy's, which is not imported for them.
_BY_NAME: dict[str, Callable[..., Any]] = {
    "expit": ops.sigmoid,
    "log_expit": ops.log_sigmoid,
    "erf": ops.erf,
    "softmax": lambda x, axis=None: ops.softmax(x, axis),
    "log_softmax": lambda x, axis=None: ops.log_softmax(x, axis),
    "logsumexp": lambda a, axis=None, *, keepdims=False: ops.logsumexp(a, axis, keepdims),
}


def stand_in(f: Any) -> Any:
    """What to call in place of `f`, so that Tensors among the arguments stay on the tape."""
    name, owner = getattr(f, "__name__", ""), getattr(f, "__self__", None)
    if isinstance(owner, Tensor):
        ours = stand_in(np.dot) if f == owner.dot else {"item": _scalar, "tolist": as_a_list}.get(name)
        return partial(ours, owner) if ours else f
    if type(owner) is np.ndarray:
        if name == "copy":
            return partial(recording_numpy.copy, owner)
        return partial(_if_recorded, f, lambda *args, **kwargs: getattr(Tensor(owner), name)(*args, **kwargs))
    if isinstance(f, np.vectorize):
        return partial(_if_recorded, f, partial(_entry_by_entry, f))
    if name in _BY_NAME and f in [getattr(sys.modules.get("scipy.special"), name, None)]:
        return partial(_if_recorded, f, _BY_NAME[name])
    if f.__hash__ and f in _STAND_INS:
        return partial(_if_recorded, f, _STAND_INS[f])
    if f is vars(np).get("row_stack"):
        return stand_in(np.vstack)
    if f is np.r_ or f is np.c_:
        return recording_numpy.r_ if f is np.r_ else recording_numpy.c_
    return getattr(recording_numpy, name) if vars(np).get(name) is f else f


def _resized(x: Any, *shape: Any, **options: Any) -> Any:
    if isinstance(x, Tensor):
        return x.reshape(*shape)
    if isinstance(x, np.ndarray) and not x.flags.owndata:
        return x.reshape(*shape)
    x.resize(*shape, **options | ({"refcheck": False} if isinstance(x, np.ndarray) else {}))
    return x


def _beside(left: Any, operation: Callable[[Any, Any], Any], right: Any) -> Any:
    """Beside an array a list is one too, also if it holds Tensors."""
    if list in (type(left), type(right)) and any(getattr(x, "ndim", 0) for x in (left, right)):
        left, right = (recording_numpy.asarray(x) if type(x) is list else x for x in (left, right))
    return operation(left, right)


class _StandingIn(ast.NodeTransformer):
    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        operation = _OPERATIONS.get(type(node.op))
        return call(_beside, node.left, embedded(operation), node.right) if operation else node

    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        node.func = call(stand_in, node.func)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        self.generic_visit(node)
        return call(_strides, node.value) if node.attr == "strides" else node

    def visit_Subscript(self, node: ast.Subscript) -> ast.Subscript:
        self.generic_visit(node)
        if ast.unparse(node.value).rpartition(".")[2] in ("r_", "c_"):
            node.value = call(stand_in, node.value)
        return node


def _on_the_tape(statement: Statement, code: Any) -> ast.stmt:
    if isinstance(code, ast.Assert):  # it has held on arrays
        return ast.Pass()
    target = getattr(code, "targets", [getattr(code, "target", None)])[0]
    if getattr(target, "attr", "") == "shape" and ast.unparse(target.value) != "self":
        shape = ast.BinOp(target, code.op, code.value) if isinstance(code, ast.AugAssign) else code.value
        code = statement.parsed(f"{ast.unparse(target.value)}.resize({ast.unparse(shape)})")
    called = getattr(code.value, "func", None) if isinstance(code, ast.Expr) else None
    if getattr(called, "attr", "") == "resize" and not statement.is_header:  # a Tensor's shape is for life
        array, resizing = ast.unparse(vars(called)["value"]), code.value
        code = statement.parsed(f"{array} = _({array})")
        code.value = ast.Call(
            vars(call(_resized))["func"], [*code.value.args, *resizing.args], resizing.keywords
        )
    code.value = _StandingIn().visit(code.value)
    return telling_names(statement, code)


def taped_expression(text: str) -> CodeType:
    """An expression of the person's, compiled with stand-ins."""
    expression = ast.fix_missing_locations(_StandingIn().visit(ast.parse(text, mode="eval")))
    return unboxed(compile(expression, "<loss>", "eval"))


@contextmanager
def taping(program: Program) -> Iterator[Taped]:
    """Run `program` with stand-ins, and note the names that it gives to records."""
    taped = Taped()
    with listening(program, taped.note, _on_the_tape):
        yield taped
