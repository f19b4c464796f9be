"""The edits to try at one site, each with a cost: the less likely a person's mistake, the dearer.

`repairs` change or remove something that is there. `additions` put in something that is not, and are many
more. To add a kind of edit, write a function from a `Hole` to its `Change`s and list it in one of the two.
"""

import ast
import difflib
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.check.claims import Array
from tinygrad_mlp.check.mending.parentheses import held
from tinygrad_mlp.check.mending.scope import ACTIVATION, Scope
from tinygrad_mlp.check.mending.sites import SCOPES, Site
from tinygrad_mlp.check.spelling import OUTPUT, RATE
from tinygrad_mlp.check.updates import is_a_step
from tinygrad_mlp.usercode.effects import callee

SIGNS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.MatMult: "@", ast.Pow: "**"}
_TESTS = {ast.Gt: ">", ast.GtE: ">=", ast.Lt: "<", ast.LtE: "<=", ast.Eq: "==", ast.NotEq: "!="}
_PRODUCTS = (ast.Mult, ast.Div, ast.MatMult)
_FAMILIES = {
    "scale": [("sum", "mean")],
    "derivative": [
        ("exp", "log", "tanh", "sqrt", "square", "sin", "cos", "sinh", "cosh", "abs", "sign"),
        ("maximum", "minimum"),
        ("max", "min", "sum"),
        ("argmax", "argmin"),
        ("dot", "multiply", "outer", "matmul"),
        ("add", "subtract", "multiply", "divide"),
        ("zeros", "ones"),
        ("zeros_like", "ones_like"),
    ],
    "transpose": [("convolve2d", "correlate2d"), ("convolve", "correlate")],
}
_REDUCTIONS = ("sum", "mean", "max", "min", "average")
_DERIVATIVE = re.compile(r"^d|prime|deriv|grad|back|slope|_d$|_$", re.IGNORECASE)
_LONGEST_SIDE = 5000  # beyond it, an edit that changes a shape could broadcast to gigabytes


class Change(NamedTuple):
    """`new` takes the hole's place. `words` say what was wrong, with {old} and {new} for the two texts."""

    new: str
    cost: float
    kind: str
    words: str = "`{old}` was written where `{new}` belongs"
    number: float | None = None  # if it puts this in place of another


Changes = Iterator[Change]


@dataclass(eq=False)
class Hole:
    """A part of a site's expression, as it is at one moment of a run."""

    site: Site
    scope: Scope
    node: Any
    above: "Hole | None"

    @cached_property
    def text(self) -> str:
        return self.site.source(self.node)

    @cached_property
    def value(self) -> Array | None:
        return self.scope.numbers(self.text)

    def part(self, node: Any) -> str:
        return held(self.site.source(node))

    def with_part(self, node: Any, new: str) -> str:
        (first, _), (start, end) = self.site.span(self.node), self.site.span(node)
        return self.text[: start - first] + new + self.text[end - first :]

    @property
    def parent(self) -> Any:
        return self.above and self.above.node

    @property
    def operator(self) -> type | None:
        return type(self.node.op) if isinstance(self.node, ast.BinOp) else None

    @cached_property
    def is_index(self) -> bool:
        """Whether it picks entries or axes, rather than taking part in the arithmetic."""
        if self.above is None:
            return not self.site.is_value and self.value is not None and self.value.dtype.kind == "i"
        picks = getattr(self.parent, "slice", None) is self.node or isinstance(self.parent, ast.Tuple)
        is_no_arithmetic = self.above.value is None and not isinstance(self.parent, ast.List)
        return self.above.is_index or picks or is_no_arithmetic or self.is_axis

    @property
    def is_axis(self) -> bool:
        if not isinstance(self.parent, ast.Call):
            return False
        named = any(keyword.arg == "axis" and keyword.value is self.node for keyword in self.parent.keywords)
        whole = self.value is not None and self.value.dtype.kind == "i" and not self.value.ndim
        return named or (whole and callee(self.parent) in (*_REDUCTIONS, "transpose", "swapaxes"))

    @property
    def is_number(self) -> bool:
        return self.value is not None and not self.is_index

    @property
    def is_product(self) -> bool:
        """Whether it is a whole product, or stands alone: a further factor could go here."""
        inner = self.above is not None and self.above.operator in (ast.Mult, ast.Div)
        viewed = isinstance(self.parent, ast.Attribute | ast.Subscript | ast.UnaryOp)
        return self.is_number and not viewed and not (inner and not self._is_divisor)

    @property
    def _is_divisor(self) -> bool:
        return self.above is not None and self.above.operator is ast.Div and self.parent.right is self.node

    @property
    def as_factor(self) -> str:
        """Its text, safe in a product."""
        return self.text if self.operator in (ast.Mult, ast.Div) else held(self.text)

    @property
    def may_reshape(self) -> bool:
        return all(max(x.shape) <= _LONGEST_SIDE for x in self.scope.arrays.values())

    def fitting(self) -> dict[str, Array]:
        """The values in scope that broadcast to its room; and for a single number, the other single ones."""
        found = {text: x for text, x in self.scope.arrays.items() if _stretches(x.shape, self.room)}
        if self.value is not None and not self.value.ndim:
            found |= {text: x for text, x in self.scope.values.items() if not x.ndim and x.dtype.kind == "f"}
        return found

    @cached_property
    def room(self) -> tuple[int, ...]:
        """The shape that it is broadcast to."""
        around = self.value
        if self.above is not None and self.above.operator in (ast.Add, ast.Sub, ast.Mult, ast.Div):
            return self.above.room
        if self.above is None and self.site.is_value and isinstance(self.site.tree, ast.AugAssign):
            around = self.scope.numbers(self.site.source(self.site.target))
        return () if around is None else around.shape

    @cached_property
    def in_a_slope(self) -> bool:
        """Whether it seems to be part of an activation's derivative."""
        node, unit = self.node, self.site.statement.unit
        if isinstance(node, ast.Compare) or (isinstance(node, ast.Call) and ACTIVATION.search(callee(node))):
            return True
        if self.operator and self.operator not in _PRODUCTS and getattr(node.left, "value", None) == 1:
            return True
        if self.above is None:
            names = f"{unit.owner} {unit.name}"
            return bool(ACTIVATION.search(names)) and not re.search("cost|loss|mse|err", names, re.IGNORECASE)
        return self.above.in_a_slope or any(f"1-{self.text}" in re.sub(r"\s|\.0?\b", "", x) for x in [self.above.text])


def _stretches(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return len(shape) <= len(to) and all(n in (1, k) for n, k in zip(shape[::-1], to[::-1], strict=False))


def holes(site: Site, scope: Scope) -> Iterator[Hole]:
    def inside(hole: Hole) -> Iterator[Hole]:
        node = hole.node
        if isinstance(node, ast.Call) and not scope.may_edit(node):
            return
        yield from () if isinstance(node, ast.Slice | ast.Starred) else [hole]
        for part in _operands(node):
            yield from inside(Hole(site, scope, part, hole))

    return inside(Hole(site, scope, site.node, None))


def _operands(node: Any) -> list[ast.expr]:
    if isinstance(node, ast.Call):
        receiver = [node.func.value] if isinstance(node.func, ast.Attribute) else []
        return [*receiver, *node.args, *(keyword.value for keyword in node.keywords)]
    children = () if isinstance(node, ast.JoinedStr) else ast.iter_child_nodes(node)
    return [x for x in children if isinstance(x, ast.expr) and not isinstance(x, SCOPES)]


def _unlike(a: str, b: str) -> float:
    return 1 - difflib.SequenceMatcher(None, a, b).ratio()


def _is_reference(node: Any) -> bool:
    return isinstance(node, ast.Name | ast.Subscript) or getattr(node, "attr", "T") != "T"


def other_variable(h: Hole) -> Changes:
    if not _is_reference(h.node):
        return
    words = "`{old}` was used where `{new}` belongs"
    if h.value is None:  # such as one layer's cache for another's
        kind = type(h.scope.locals.get(h.text))
        alike = [name for name, x in h.scope.locals.items() if type(x) is kind and kind in (tuple, list, dict)]
        yield from (Change(name, 1.3, "wrong-operand", words) for name in alike)
        return
    for text, x in h.scope.values.items():
        cost = 1 + 0.5 * _unlike(h.text, text)
        if x.shape == h.value.shape and (x.dtype.kind == "i" or not h.is_index or x.ndim):
            yield Change(text, cost, "wrong-operand", words)
        elif not h.is_index and h.may_reshape:
            yield Change(text, cost + (0.2 if x.ndim and h.value.ndim else 0.4), "wrong-operand", words)
    for text in h.scope.counts if not h.value.ndim and h.value.dtype.kind == "i" and not h.is_index else ():
        yield Change(text, 1.5, "scale", words)


def other_index(h: Hole) -> Changes:
    """Off by one, in a subscript or in the bounds of a loop."""
    if isinstance(h.node, ast.JoinedStr):
        for field in re.finditer(r"\{(\w+)[^{}]*\}", h.text):
            for step in ("", " - 1", " + 1"):
                new = f"{h.text[: field.start()]}{{{field[1]}{step}}}{h.text[field.end() :]}"
                yield Change(new, 1.1, "wrong-operand")
    whole = h.value is not None and not h.value.ndim and h.value.dtype.kind == "i"
    if whole and h.is_index and isinstance(h.node, ast.Name | ast.Call | ast.UnaryOp | ast.Attribute):
        if not h.is_axis and not isinstance(getattr(h.node, "operand", None), ast.Constant):
            yield from (Change(f"{held(h.text)} {sign} 1", 1.15, "wrong-operand") for sign in "-+")
        for name in [name for name, x in h.scope.scalars.items() if isinstance(x, int) and "." not in name]:
            yield from (Change(f"{held(h.text)} {sign} {name}", 2, "wrong-operand") for sign in "+-*")
    if h.site.statement.is_header and h.above is None and h.value is None:
        yield Change(f"reversed({h.text})", 1.2, "wrong-operand", "the loop runs forward, not from the end")


def other_constant(h: Hole) -> Changes:
    node = h.node.operand if _is_negated(h.node) else h.node
    if not isinstance(node, ast.Constant) or h.value is None or _is_negated(h.parent):
        return
    c = h.value.item()
    if isinstance(c, bool):
        if h.may_reshape:
            yield Change(str(not c), 1, "activation" if h.in_a_slope else "shape")
    elif h.is_axis:
        words = "axis {old} was taken where axis {new} belongs"
        yield from (Change(str(k), 0.9 + k / 100, "axis", words) for k in (0, 1, 2, 3) if h.may_reshape)
    elif h.is_index:
        is_a_size = h.above is not None and ".shape[" in h.above.text
        kind = "scale" if is_a_size else "wrong-operand"
        words = "`{old}` was written where `{new}` belongs" + (f", in `{h.above.text}`" if h.above else "")
        yield from (Change(str(k), 1, kind, words) for k in dict.fromkeys([c - 1, c + 1, 0, -1, -c]))
    else:
        written = [x.value for x in h.scope.nodes if isinstance(x, ast.Constant) and type(x.value) is float]
        for k in dict.fromkeys([c - 1, c + 1, 1, 2, 0, c / 2, 2 * c, 0.5, -c, c / 10, 10 * c, *written]):
            yield Change(like(c, k), 1, "derivative", number=k)
        yield from (Change(text, 1.5, "derivative") for text in h.scope.counts | h.scope.scalars)


def other_switch(h: Hole) -> Changes:
    if getattr(h.node, "value", None) in h.scope.switches and not isinstance(h.parent, ast.Compare):
        for word in h.scope.switches:
            kind = "activation" if ACTIVATION.search(word) else "wrong-operand"
            yield Change(h.text.replace(h.node.value, word), 1, kind)


def other_slice(h: Hole) -> Changes:
    """Which end of an array is dropped, as for the column of a bias."""
    for end in re.finditer(r"(?<=[\[, ])(1:|:-1|:)(?=\s*[\],])", h.text) if isinstance(h.node, ast.Subscript) else ():
        for other in ("1:", ":-1", ":", "::-1"):
            yield Change(h.text[: end.start()] + other + h.text[end.end() :], 1.1, "wrong-operand")


def _is_negated(node: Any) -> bool:
    return isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub)


def like(old: float, new: float) -> str:
    """`new`, spelled as a float if `old` was."""
    new = float(f"{new:.12g}")
    return repr(int(new) if isinstance(old, int) and new.is_integer() else new)


def other_operator(h: Hole) -> Changes:
    node = h.node
    if isinstance(node, ast.Compare) and len(node.ops) == 1:
        left, right = h.part(node.left), h.part(node.comparators[0])
        was = _TESTS.get(type(node.ops[0]), "")
        for sign in _TESTS.values():
            yield Change(f"{left} {sign} {right}", 1 + 0.05 * (len(sign) != len(was)) + 0.1 * ((sign[0] in '=!') != (was[0] in '=!')), "derivative")
    if h.operator not in SIGNS:
        return
    left, right, own = h.part(node.left), h.part(node.right), SIGNS[h.operator]
    between = h.text[h.site.span(node.left)[1] - h.site.span(node)[0] :]
    spaced = " " if between.lstrip(")").startswith(" ") else ""
    for sign in ("+", "-") if h.is_index else ("+", "-", "*", "/", "@", "**"):
        small = sign != "**" or getattr(node.right, "value", None) in (0.5, 2, 3)
        if small and (h.may_reshape or "@" not in (sign, own)):
            flipped = {sign, own} == {"+", "-"}
            kind = "wrong-operand" if h.is_index else "sign" if flipped else "derivative"
            words = f"`{own}` was written where `{sign}` belongs, in `{{old}}`"
            yield Change(spaced.join([left, sign, right]), 0.9 if flipped else 1.1, kind, words)
    if own in "-/@" and (own != "@" or h.may_reshape):
        kind = {"-": "sign", "/": "derivative", "@": "transpose"}[own]
        yield Change(spaced.join([right, own, left]), 0.8, kind)
    if own == "*" and h.may_reshape and not h.is_index:
        for name in ("dot", "outer"):
            yield Change(f"{h.scope.np}{name}({left}, {right})", 1.3, "derivative")


def part_removed(h: Hole) -> Changes:
    node = h.node
    if h.operator:
        for kept, lost in ((node.left, node.right), (node.right, node.left)):
            extra = h.site.source(lost).replace("{", "{{").replace("}", "}}")
            is_term = h.operator in (ast.Add, ast.Sub)
            kind = "wrong-operand" if h.is_index else "missing-path" if is_term else "derivative"
            kind = "activation" if _seems_a_slope(extra) and not is_term else kind
            words = f"the {'term' if is_term else 'factor'} `{extra}` does not belong in `{{old}}`"
            # Leaving a factor out is a commoner slip than putting one in.
            yield Change(h.part(kept), 1.05 if h.is_index else 1.3, kind, words)
    elif _is_negated(node):
        yield Change(h.part(node.operand), 0.8, "sign", "the minus in `{old}` does not belong")
    elif isinstance(node, ast.UnaryOp):
        yield Change(h.part(node.operand), 1, "derivative")
    elif isinstance(node, ast.Call):
        kind = "clipping" if callee(node) == "clip" else "axis" if callee(node) in _REDUCTIONS else "derivative"
        for operand in _operands(node)[:2] if h.may_reshape else ():
            yield Change(h.part(operand), 1.15, kind, f"`{callee(node)}` does not belong in `{{old}}`")
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice | ast.Tuple) and h.may_reshape:
        yield Change(h.part(node.value), 1.3, "shape")


def _seems_a_slope(text: str) -> bool:
    return bool(ACTIVATION.search(text) or re.search(r"[<>]|\b1(\.0?)?\s*-", text))


def other_transpose(h: Hole) -> Changes:
    if h.value is None or h.value.ndim < 2 or h.is_index or not h.may_reshape:
        return
    if getattr(h.node, "attr", "") == "T":
        yield Change(h.part(h.node.value), 0.9, "transpose", "`{new}` was transposed, and should not be")
    elif getattr(h.parent, "attr", "") != "T" and h.value.ndim == 2:
        cost = 0.9 if _is_reference(h.node) else 1.2
        yield Change(f"{held(h.text)}.T", cost, "transpose", "`{old}` was not transposed")
    if (factors := _matrix_factors(h)) is not None:
        a, b = (h.part(x.value if getattr(x, "attr", "") == "T" else x) for x in factors)
        for (x, y), s, t in itertools.product([(a, b), (b, a)], ("", ".T"), ("", ".T")):
            yield Change(_with_factors(h, factors, x + s, y + t), 1.15, "transpose")
    if isinstance(h.node, ast.Call) and callee(h.node) == "reshape":
        yield Change(f"{h.part(_operands(h.node)[0])}.T", 1.2, "transpose")


def _matrix_factors(h: Hole) -> list[ast.expr] | None:
    if h.operator is ast.MatMult:
        return [h.node.left, h.node.right]
    is_product = isinstance(h.node, ast.Call) and callee(h.node) in ("dot", "matmul", "mm", "outer")
    return _operands(h.node)[-2:] if is_product and len(_operands(h.node)) > 1 else None


def _with_factors(h: Hole, nodes: list[ast.expr], first: str, second: str) -> str:
    start = h.site.span(h.node)[0]
    (a, b), (c, d) = ((i - start for i in h.site.span(node)) for node in nodes)
    return h.text[:a] + held(first) + h.text[b:c] + held(second) + h.text[d:]


def other_call(h: Hole) -> Changes:
    if not isinstance(node := h.node, ast.Call):
        return
    name, function = callee(node), h.site.source(node.func)
    words = f"`{name}` was called where `{{called}}` belongs"
    for kind, families in _FAMILIES.items() if h.may_reshape and function not in h.scope.functions else ():
        for other in dict.fromkeys(x for family in families if name in family for x in family):
            new = h.with_part(node.func, function.removesuffix(name) + other)
            yield Change(new, 1, kind, words.replace("{called}", other))
    if name in ("dot", "matmul", "outer") and h.may_reshape and (factors := _matrix_factors(h)):
        yield Change(" * ".join(map(h.part, factors)), 1.2, "derivative")
    for other, parameters in h.scope.functions.items():
        if sum(p.default is p.empty for p in parameters) <= len(node.args) <= len(parameters):
            kind = "activation" if ACTIVATION.search(other) else "derivative"
            cost = 1 + 0.3 * _unlike(function, other)
            yield Change(h.with_part(node.func, other), cost, kind, words.replace("{called}", other))
    for p in h.scope.functions.get(function, [])[len(node.args) :]:
        if p.default is False and not node.keywords:
            yield Change(f"{h.text[:-1]}, {p.name}=True)", 1, "activation")
    for a, b in itertools.combinations(node.args[:3], 2) if h.may_reshape else ():
        kind = "transpose" if name in ("dot", "matmul", "outer") else "wrong-operand"
        new = _with_factors(h, [a, b], h.site.source(b), h.site.source(a))
        yield Change(new, 1, kind, "the arguments of `{old}` are in the wrong order")


def other_reduction(h: Hole) -> Changes:
    if h.value is None or not h.may_reshape or h.is_index:
        return
    options = [f"axis={axis}{kept}" for axis in (0, 1) for kept in ("", ", keepdims=True")]
    if isinstance(h.node, ast.Call) and callee(h.node) in _REDUCTIONS:
        is_method = h.scope.numbers(h.site.source(_operands(h.node)[0])) is not None
        is_method = is_method and isinstance(h.node.func, ast.Attribute)
        summed = [] if is_method else [h.site.source(x) for x in h.node.args[:1]]
        was = re.search(r"axis\s*=\s*(-?\d)", h.text[h.site.span(h.node.func)[1] - h.site.span(h.node)[0] :])
        for option in [*options, "axis=(0, 1)", "axis=(0, 2, 3)", ""]:
            new = f"{h.site.source(h.node.func)}({', '.join(filter(None, [*summed, option]))})"
            same = was is not None and option.startswith(f"axis={int(was[1]) % 2}")
            yield Change(new, 0.95 if same else 1.05, "shape" if same else "axis")
    elif h.is_product and h.value.ndim:
        words = "`{old}` was never summed over the axis that was broadcast"
        for name, option in itertools.product(("sum", "mean"), [*options, ""]):
            new = f"{h.scope.np}{name}({', '.join(filter(None, [held(h.text), option]))})"
            yield Change(new, 1.5 + 0.1 * (h.above is not None), "shape", words)
    if h.above is None and h.value.ndim:
        for view in (".reshape(-1, 1)", ".reshape(1, -1)", ".ravel()"):
            yield Change(held(h.text) + view, 1.4, "shape", "`{old}` has the wrong shape")
        for text, x in h.scope.arrays.items():
            if x.size == h.value.size and x.shape != h.value.shape:
                yield Change(f"{held(h.text)}.reshape({text}.shape)", 1.45, "shape", "`{old}` has the wrong shape")


def missing_scale(h: Hole) -> Changes:
    if not h.is_product or isinstance(h.node, ast.Constant) or h.value.dtype == bool:  # type: ignore[union-attr]
        return
    # A sum or a product of the whole is the same number, and people write the factor outside.
    depth = 0 if h.above is None else 0.15
    text, lacks = h.as_factor, "`{old}` lacks "
    yield Change(f"-{text}", 1.1 + depth, "sign", "`{old}` has the wrong sign")
    yield Change(f"2 * {text}", 1.25 + depth, "scale", lacks + "a factor 2")
    yield Change(f"{text} / 2", 1.3 + depth, "scale", lacks + "a factor 1/2")
    for name, count in h.scope.counts.items():
        cost = depth + 0.1 * (count == 2) + 0.1 * ("shape" in name or ".size" in name)
        yield Change(f"{text} / {name}", 1.2 + cost, "scale", lacks + f"the division by `{name}`")
        yield Change(f"{text} * {name}", 1.5 + cost, "scale", lacks + f"the factor `{name}`")
        yield Change(f"2 * {text} / {name}", 1.7 + cost, "scale", lacks + f"the factor `2 / {name}`")
    for name in h.scope.scalars:
        yield Change(f"{name} * {text}", 1.55 - 0.45 * _is_the_rate(h, name) + depth, "scale", lacks + f"the factor `{name}`")
        yield Change(f"{text} / {name}", 1.6 + depth, "scale", lacks + f"the division by `{name}`")


def _is_the_rate(h: Hole, name: str) -> bool:
    tree, target = h.site.tree, h.site.target
    reads_its_target = target is not None and h.site.source(target) in h.site.source(tree.value)
    return bool(RATE.fullmatch(name.rpartition(".")[2])) and (is_a_step(tree) or reads_its_target)


def missing_scales(h: Hole) -> Changes:
    if h.is_product and not isinstance(h.node, ast.Constant) and (h.above is None or h.above.above is None):
        numbers = dict.fromkeys(["2", *h.scope.scalars, *h.scope.counts])
        for (a, b), sign in itertools.product(itertools.permutations(list(numbers)[:10], 2), "*/"):
            yield Change(f"{a} {sign} {b} * {h.as_factor}", 2.4, "scale", f"`{{old}}` lacks the factor `{a} {sign} {b}`")


def _slopes(h: Hole, name: str) -> Iterator[tuple[str, float]]:
    """The usual derivatives of an activation, written with the variable `name`."""
    for function, parameters in h.scope.functions.items():
        if sum(p.default is p.empty for p in parameters) == 1:
            yield f"{function}({name})", 0 if _DERIVATIVE.search(function.rpartition(".")[2]) else 0.4
            if re.search("sig|logistic", function) and not _DERIVATIVE.search(function.rpartition(".")[2]):
                yield f"{function}({name}) * (1 - {function}({name}))", 1.5 if OUTPUT.fullmatch(name) or name == "y" else -0.5
            yield from ((f"{function}({name}, {p.name}=True)", 0) for p in parameters if p.default is False)
    yield f"({name} > 0)", 0.05
    yield f"{name} * (1 - {name})", 0.1
    yield f"(1 - {name} ** 2)", 0.1
    yield f"(1 - {name})", 0.15
    for leak in h.scope.leaks:
        yield f"{h.scope.np}where({name} > 0, 1, {leak})", 0.3
    yield f"(1 - {h.scope.np}tanh({name}) ** 2)", 0.2
    for function in ("exp", "cos", "sign"):
        yield f"{h.scope.np}{function}({name})", 0.5


def missing_factor(h: Hole) -> Changes:
    if not h.is_product:
        return
    depth = 0 if h.above is None else 0.15
    for name, x in h.fitting().items():
        cost, lacks = 2 + depth + 0.1 * (x.shape != h.room), "`{old}` lacks the factor `%s`"
        yield Change(f"{h.as_factor} * {name}", cost + 0.1, "missing-path", lacks % name)
        yield Change(f"{h.as_factor} / {name}", cost + 0.3, "derivative", "`{old}` is not divided by `%s`" % name)
        for power in (f"{name} ** 2", f"{name} ** 3", f"{h.scope.np}sqrt({name})") if x.dtype.kind == "f" else ():
            yield Change(f"{h.as_factor} / {power}", cost + 0.6, "derivative", f"`{{old}}` is not divided by `{power}`")
        for slope, dearer in _slopes(h, name) if x.dtype.kind == "f" else ():
            words = f"the activation's derivative, `{slope}`, was left out"
            yield Change(f"{h.as_factor} * {slope}", cost + dearer, "activation", words)


def missing_term(h: Hole) -> Changes:
    if not h.is_number or isinstance(h.parent, ast.Attribute):
        return
    text, lacks = held(h.text), "`{old}` lacks the term `%s`"
    depth = 0 if h.above is None else 0.1
    yield Change(f"1 - {text}", 2, "derivative")
    yield Change(f"{text} ** 2", 2, "derivative")
    for new in (f"{text} - 1", f"{text} + 1", f"1 / {text}", f"{text} > 0"):
        yield Change(new, 2.3, "derivative")
    for name in h.fitting():
        for new in (f"{text} - {name}", f"{text} + {name}", f"{name} - {text}"):
            yield Change(new, 2.15 + depth + 0.1 * new.startswith(name) + 0.4 * (name in h.text), "missing-path", lacks % name)
    for name, x in h.fitting().items() if h.is_product else ():
        for axis, kind in itertools.product(range(x.ndim), ("mean", "sum")) if x.ndim > 1 else ():
            term = f"{name}.{kind}(axis={axis}{', keepdims=True' * bool(axis)})"
            yield Change(f"{text} - {term}", 2.8, "missing-path", lacks % term)
    if h.above is None or h.is_product:
        for term, cost in _penalties(h):
            yield Change(f"{text} + {term}", cost + 2 * depth, "missing-path", lacks % term)


def _penalties(h: Hole) -> Iterator[tuple[str, float]]:
    rates = [name for name, x in h.scope.scalars.items() if x and (isinstance(x, float) or "la" in name)]
    alike = [name for name, x in h.fitting().items() if x.shape == h.room]
    for rate, name in itertools.product(rates, alike):
        likely = 2.1 if re.search("reg|lam|lmb|l2|decay|alpha", rate, re.IGNORECASE) else 2.9
        yield f"{rate} * {name}", likely
        yield f"2 * {rate} * {name}", likely + 0.05
        yield f"{rate} * {h.scope.np}sign({name})", likely + 0.3
        for count in list(h.scope.counts)[:3]:
            yield f"{rate} / {count} * {name}", likely + 0.1
            yield f"2 * {rate} / {count} * {name}", likely + 0.3


def missing_call(h: Hole) -> Changes:
    if h.is_number and not isinstance(h.node, ast.Constant):
        single = [f for f, ps in h.scope.functions.items() if sum(p.default is p.empty for p in ps) == 1]
        library = [h.scope.np + name for name in ("tanh", "exp", "sqrt", "sign", "abs", "log")]
        for function in [*single, *library]:
            kind = "activation" if ACTIVATION.search(function) else "derivative"
            words = f"`{{old}}` was used where `{function}({{old}})` belongs"
            yield Change(f"{function}({held(h.text)})", 2 if function in single else 2.3, kind, words)


def other_slope(h: Hole) -> Changes:
    """Another activation's derivative in place of a whole factor, or of the last two of a product."""
    if not h.is_number or isinstance(h.node, ast.Constant | ast.Name):
        return
    kept = [""]
    if h.operator is ast.Mult and isinstance(h.node.left, ast.BinOp) and isinstance(h.node.left.op, ast.Mult):
        kept.append(f"{h.part(h.node.left.left)} * ")
    for name, x in h.fitting().items():
        named = re.search(rf"(?<![\w.]){re.escape(name)}(?!\w)", h.text)
        for (slope, dearer), start in itertools.product(_slopes(h, name), kept) if x.dtype.kind == "f" else ():
            yield Change(start + slope, 2 + dearer + (0 if named else 0.4) + (0 if h.in_a_slope or start else 0.2), "activation")


def softmax_rule(h: Hole) -> Changes:
    """The whole Jacobian of a softmax, where its diagonal or nothing stood."""
    if not h.is_product or h.value is None or not h.value.ndim:
        return
    alike = [name for name, x in h.scope.arrays.items() if x.shape == h.value.shape and x.dtype.kind == "f"]
    for p, axis in itertools.product(alike, range(h.value.ndim)):
        if np.allclose(h.scope.arrays[p].sum(axis), 1) and h.value.shape[axis] > 1:
            diagonal = p in h.text
            words = "only the diagonal of the softmax's Jacobian was used, in `{old}`"
            for g in [*(name for name in alike if name in h.text), *map(h.part, _first_factors(h.node))]:
                new = f"{p} * ({g} - {h.scope.np}sum({g} * {p}, axis={axis}, keepdims=True))"
                yield Change(new, 2.2, "softmax", words if diagonal else "the softmax's Jacobian was left out")


def _first_factors(node: Any) -> list[Any]:
    return [node, *_first_factors(node.left)] if isinstance(getattr(node, "op", None), ast.Mult) else [node]


def _matrices(h: Hole) -> dict[str, Array]:
    return {name + t: x.T if t else x for name, x in (h.scope.arrays | h.scope.differences).items() for t in ("", ".T") if x.ndim == 2}


def missing_matrix(h: Hole) -> Changes:
    if h.value is not None and h.value.ndim and h.is_product and h.may_reshape:
        for name, x in _matrices(h).items():
            words, cost = f"`{{old}}` lacks the product with `{name}`", 2.5 + 0.2 * (not name.endswith(".T"))
            if h.value.shape[-1] == len(x):
                yield Change(f"{held(h.text)} @ {name}", cost, "missing-path", words)
            if len(h.value) == x.shape[1]:
                yield Change(f"{name} @ {held(h.text)}", cost, "missing-path", words)


def _products(h: Hole) -> Iterator[str]:
    """Of two arrays, with the shape of the hole's room."""
    for (a, x), (b, y) in itertools.product(_matrices(h).items(), repeat=2):
        if x.shape[1] == len(y) and (len(x), y.shape[1]) == h.room and (a + b).count(".T") == 1:
            yield f"{a} @ {b}"
    for (a, x), (b, y) in itertools.permutations(h.scope.arrays.items(), 2):
        if x.shape + y.shape == h.room:
            yield f"{h.scope.np}outer({a}, {b})"


def missing_product(h: Hole) -> Changes:
    """A whole path, such as the gradient that comes from the next time step."""
    if h.value is None or not h.is_product:
        return
    for product in _products(h):
        yield Change(f"{held(h.text)} + {product}", 3.2, "missing-path", f"`{{old}}` lacks the term `{product}`")
        yield Change(product, 3, "wrong-operand")
        if not h.value.ndim:
            yield Change(f"{h.as_factor} * {held(product)}", 2.9, "missing-path", f"`{{old}}` lacks `{product}`")
    alike = [name for name, x in h.fitting().items() if x.ndim][-12:]
    for a, b in itertools.combinations(alike, 2):
        for sign in "+-":
            yield Change(f"{held(h.text)} {sign} {a} * {b}", 3.1, "missing-path", f"`{{old}}` lacks the term `{a} * {b}`")
    for (a, b), sign in itertools.product(itertools.permutations(alike, 2), "-*"):
        yield Change(f"{a} {sign} {b}", 3.1, "derivative")
        yield Change(f"{h.as_factor} * ({a} {sign} {b})", 3.3, "missing-path")


Family = Callable[[Hole], Changes]

# Each with the least cost that its edits have.
ROUNDS: list[tuple[float, list[Family]]] = [
    (
        0.0,
        [
            other_variable,
            other_index,
            other_constant,
            other_switch,
            other_slice,
            other_operator,
            part_removed,
            other_transpose,
            other_call,
            other_reduction,
            missing_scale,
        ],
    ),
    (1.6, [missing_scales, missing_factor, missing_matrix, missing_term, missing_call, other_slope, softmax_rule]),
    (2.8, [missing_product]),
]
