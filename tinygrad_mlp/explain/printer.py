"""Formulas as NumPy expressions."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.core.op import Shape
from tinygrad_mlp.autograd.core.tape import Node
from tinygrad_mlp.autograd.errors import UnsupportedError
from tinygrad_mlp.autograd.ops import ARRAY
from tinygrad_mlp.autograd.records import ancestors, descendants
from tinygrad_mlp.explain import standalone
from tinygrad_mlp.explain.lines import Line, Names, Quantity, Working
from tinygrad_mlp.explain.simplify import constant, variable
from tinygrad_mlp.explain.symbols import EXPECT, Formulas, Symbols
from tinygrad_mlp.graph.program import Var

HELPERS = dict(inspect.getmembers(standalone, inspect.isfunction))

# Python's precedence, loosest first.
COMPARE, OR, XOR, AND, SHIFT, SUM, PRODUCT, UNARY, POWER, ATOM = range(10)
_INFIX = {
    "equal": ("==", COMPARE), "not_equal": ("!=", COMPARE), "less": ("<", COMPARE),
    "less_equal": ("<=", COMPARE), "greater": (">", COMPARE), "greater_equal": (">=", COMPARE),
    "bitwise_or": ("|", OR), "bitwise_xor": ("^", XOR), "bitwise_and": ("&", AND),
    "right_shift": (">>", SHIFT), "add": ("+", SUM), "subtract": ("-", SUM), "multiply": ("*", PRODUCT),
    "divide": ("/", PRODUCT), "floor_divide": ("//", PRODUCT), "remainder": ("%", PRODUCT),
    "matmul": ("@", PRODUCT), "power": ("**", POWER),
}  # fmt: skip
_PREFIX = {"negative": "-", "invert": "~"}
_LINALG = {"logabsdet": "np.linalg.slogdet({}).logabsdet", "det_sign": "np.linalg.slogdet({}).sign"}
_LINALG |= dict.fromkeys(  # these hand back their first input, a factor
    ("eigenvalues", "eigenvectors", "singular_values", "singular_vectors", "orthonormal", "completion"), "{}"
)

Text = tuple[str, int]  # and how tightly it binds


def number(value: Any) -> str:
    """Source for one number, exact to the last bit."""
    plain = np.asarray(value).item()
    text = repr(plain if isinstance(plain, int) else float(plain))
    return text.replace("inf", "np.inf").replace("nan", "np.nan")


def array_literal(array: Any) -> str:
    dtype = "" if array.dtype in (float, int, bool) and array.size else f", np.{array.dtype}"
    if array.dtype == int and np.array_equal(array, np.arange(array.size)):
        return f"np.arange({array.size})"
    if not array.size:
        return f"np.zeros({array.shape}{dtype})"
    return f"np.array({_nested(array)}{dtype})"


def _nested(array: Any) -> str:
    return f"[{', '.join(map(_nested, array))}]" if array.ndim else number(array)


def index_text(e: Var, show: Callable[[Var], str]) -> str:
    """What stands between the brackets of an indexing op."""
    key = e.params["key"]
    arrays = iter(e.args[len(e.args) - key.count(ARRAY) :])

    def part(item: Any) -> str:
        if isinstance(item, slice):
            bounds = ["" if n is None else str(n) for n in (item.start, item.stop, item.step)]
            return ":".join(bounds).removesuffix(":")
        return show(next(arrays)) if item == ARRAY else "..." if item is ... else repr(item)

    return ", ".join(map(part, key)) or "()"


def settings(e: Var) -> dict[str, Any]:
    """An op's settings as a person would pass them, leaving out defaults."""
    shown = {k: v for k, v in e.params.items() if k not in ("dtype", "error", "ends") and v is not None}
    if isinstance(axis := shown.get("axis"), tuple):
        shown["axis"] = axis[0] if len(axis) == 1 else axis
        if "keepdims" in shown and len(axis) == len(e.args[0].shape):
            del shown["axis"]
    if e.params.get("axis", 0) is None:
        shown["axis"] = None
    return {k: v.item() if isinstance(v, np.generic) else v for k, v in shown.items() if v is not False}


def function_name(e: Var) -> str:
    """The function that computes `e` in a file that imports only NumPy."""
    assert e.op is not None
    name = "rescued_log" if e.kind == "log" and len(e.args) == 2 else e.kind
    if e.op.kind != "opaque" or e.op is EXPECT:
        if name in HELPERS:
            return name
        for prefix, module in (("np.", np), ("np.linalg.", np.linalg)):
            if hasattr(module, name):
                return prefix + name
    raise UnsupportedError(
        f"The op {name!r} cannot be written as plain NumPy: like any custom op, it hides its code. "
        "Spell it with NumPy's functions to derive it."
    )


class NumpyPrinter:
    """`_x` writes op `x` where that is no plain call. `helpers` collects the functions that NumPy lacks."""

    def __init__(self, names: Mapping[Var, str]) -> None:
        self.names = names
        self.helpers: set[str] = set()

    def line(self, line: Line) -> str:
        text = self.use(line.expr) if line.repeats else self._spell(line.expr)[0]
        return text if line.name is None else f"{line.name} = {text}"

    def use(self, e: Var, level: int = COMPARE) -> str:
        """`e` where it must bind at least as tightly as `level`."""
        if e in self.names:
            return self.names[e]
        text, binds = self._spell(e)
        return text if binds >= level else f"({text})"

    def _spell(self, e: Var) -> Text:
        if e.op is None:
            return self._literal(e)
        if e.op.kind != "opaque":
            if e.kind in _INFIX:
                return self._infix(e, *_INFIX[e.kind])
            if e.kind in _PREFIX:
                return _PREFIX[e.kind] + self.use(e.args[0], UNARY), UNARY
            if e.kind in _LINALG:
                return _LINALG[e.kind].format(self.use(e.args[0])), ATOM
            if special := getattr(self, f"_{e.kind}", None):
                return special(e, *e.args), ATOM
        keywords = [f"{key}={value!r}" for key, value in settings(e).items()]
        return self._call(function_name(e), *map(self.use, e.args), *keywords), ATOM

    def _call(self, function: str, *arguments: str) -> str:
        self.helpers |= {function} & HELPERS.keys()
        return f"{function}({', '.join(arguments)})"

    def _literal(self, e: Var) -> Text:
        if e.shape:
            return array_literal(e.constant), ATOM
        text = number(e.constant)
        if e.dtype not in (float, int, bool) and type(e.constant) is not int:
            return f"np.{e.dtype}({text})", ATOM
        return text, UNARY if text.startswith("-") else ATOM

    def _infix(self, e: Var, sign: str, level: int) -> Text:
        a, b = e.args
        left = ATOM if level == POWER else level + (level == COMPARE)
        if level == PRODUCT and a.kind != e.kind and "matmul" in (a.kind, e.kind):
            left = UNARY  # Python needs no brackets in (a * b) @ c, but a reader does
        sides = [self.use(a, left), self.use(b, min(level + 1, UNARY))]
        for i, (side, other) in enumerate([(a, b), (b, a)]):
            promoted = e.kind == "divide" or (other.dtype == float and not other.is_number)
            if promoted and side.op is None and side not in self.names:
                sides[i] = sides[i].removesuffix(".0")
        return f" {sign} ".join(sides), level

    def _transpose(self, e: Var, x: Var) -> str:
        return self.use(x, ATOM) + transposition(e.params["axes"])

    def _reshape(self, e: Var, x: Var) -> str:
        return f"{self.use(x, ATOM)}.reshape({', '.join(map(str, e.shape)) or '()'})"

    def _broadcast_to(self, e: Var, x: Var) -> str:
        if x.dtype == float and x not in self.names and (x.equals(0) or x.equals(1)):
            return f"np.{'ones' if x.constant else 'zeros'}({e.shape})"
        return f"np.full({e.shape}, {self.use(x)})"

    def _astype(self, e: Var, x: Var) -> str:
        return f"{self.use(x, ATOM)}.astype(np.{e.dtype})"

    def _concatenate(self, e: Var, *pieces: Var) -> str:
        return f"np.concatenate([{', '.join(map(self.use, pieces))}], axis={e.params['axis']})"

    def _getitem(self, e: Var, x: Var, *_: Var) -> str:
        return f"{self.use(x, ATOM)}[{index_text(e, self.use)}]"

    def _scatter(self, e: Var, values: Var, *_: Var) -> str:
        return self._call("scatter", self.use(values), f"np.s_[{index_text(e, self.use)}]", str(e.shape))

    def _setitem(self, e: Var, x: Var, values: Var, *_: Var) -> str:
        return self._call("setitem", self.use(x), f"np.s_[{index_text(e, self.use)}]", self.use(values))


def transposition(axes: Shape) -> str:
    plain = tuple(range(len(axes)))
    if axes == plain[::-1]:
        return ".T"
    return ".mT" if axes == (*plain[:-2], plain[-1], plain[-2]) else f".transpose{axes}"


def gradient_text(
    target: Node, root: Node, names: Mapping[Node, str], arrays: Mapping[str, Any] | None = None
) -> str:
    """The gradient of `target` as NumPy, in terms of the nearest named values and named gradients.

    The walk starts at `root`, from `d<name>` if it has a name and otherwise from 1. `arrays` names constants,
    such as labels. What has no name and is needed twice follows after ", where".

    >>> import tinygrad_mlp as tm
    >>> z = tm.Tensor([0.5, -1.0], requires_grad=True)
    >>> a = tm.sigmoid(z)
    >>> gradient_text(z._node, a._node, {z._node: "Z1", a._node: "A1"})
    'dZ1 = dA1 * A1 * (1 - A1)'
    """
    symbols, nodes = Symbols(), ancestors([root])
    taken = Names([*names.values(), *(f"d{name}" for name in names.values()), *(arrays or ())])
    known = {n: variable(np.zeros(n.shape)) for n in nodes if n in names or n.op is None}
    given = {e: names.get(node) or taken.fresh("x") for node, e in known.items()}
    given |= {symbols.var(array): name for name, array in (arrays or {}).items()}
    xp = Formulas(symbols, known, [root]).for_reading()
    seed = variable(root.out) if root in names else constant(np.ones(root.shape))
    grads = xp.gradients(root, seed, descendants([target], nodes))
    for node, g in grads.items():
        if node in names and node is not target:
            given[g] = f"d{names[node]}"  # of two that are equal, the one nearer to the target
    name = f"d{names.get(target) or taken.fresh('x')}"
    if target not in grads:
        return f"{name} = 0"
    for g in given:
        g.op, g.args = None, ()
    quantities = [
        Quantity(None, xp.values[node], g, name if node is target else None) for node, g in grads.items()
    ]
    working = Working(quantities[::-1], given, taken.fresh)
    printer = NumpyPrinter(working.names)
    *before, last = working.forward + working.backward
    before = [line for line in before if line.expr.op is not None]  # an array's entries would fill the page
    return printer.line(last) + (", where " + "; ".join(map(printer.line, before)) if before else "")
