"""Edits that change or remove something that is there. The less likely the mistake, the higher the cost."""

import ast
import difflib
import itertools
import re

import numpy as np

from tinygrad_mlp.check.mending.holes import (
    REDUCTIONS,
    SIGNS,
    Change,
    Changes,
    Hole,
    is_negated,
    is_reference,
    operands_of,
)
from tinygrad_mlp.check.mending.layouts import matrix_factors, with_factors
from tinygrad_mlp.check.mending.parentheses import held, runnable
from tinygrad_mlp.check.mending.scope import ACTIVATION
from tinygrad_mlp.usercode.effects import callee

_TESTS = {ast.Gt: ">", ast.GtE: ">=", ast.Lt: "<", ast.LtE: "<=", ast.Eq: "==", ast.NotEq: "!="}
_WRONG_END = "`{old}` counts from the wrong end"
_FAMILIES: dict[str, list[tuple[str, ...]]] = {
    "scale": [("sum", "mean"), ("sum", "average")],
    "derivative": [
        ("exp", "log", "tanh", "sqrt", "square", "sin", "cos", "sinh", "cosh", "abs", "sign"),
        ("maximum", "minimum"),
        ("max", "min", "sum"),
        ("argmax", "argmin"),
        ("dot", "multiply", "outer", "matmul"),
        ("add", "subtract", "multiply", "divide"),
    ],
    "wrong-operand": [("zeros", "ones"), ("zeros_like", "ones_like")],
    "transpose": [("convolve2d", "correlate2d"), ("convolve", "correlate")],
}


def _unlike(a: str, b: str) -> float:
    return 1 - difflib.SequenceMatcher(None, a, b).ratio()


def other_variable(h: Hole) -> Changes:
    if not is_reference(h.node):
        return
    words = "`{old}` was used where `{new}` belongs"
    if h.value is None:  # such as one layer's cache for another's
        kind = type(h.scope.locals.get(h.text, h.scope.attribute(h.text)))
        alike = [
            name for name, x in h.scope.locals.items() if type(x) is kind and kind in (tuple, list, dict)
        ]
        # A list that is put into itself can keep NumPy busy for minutes.
        yield from (
            Change(name, 1.3, "wrong-operand", words) for name in alike if f"{name}." not in h.site.text
        )
        return
    for text, x in h.scope.values.items():
        if not x.ndim and x == 0 and h.value.dtype.kind == "f" and type(h.scope.variables.get(text)) is int:
            continue  # a counter, which is 0 just now
        cost = 1 + 0.5 * _unlike(h.text, text)
        cost += h.above is None and not h.value.ndim and x.dtype.kind != h.value.dtype.kind  # as `m = lr`
        if x.shape == h.value.shape and (x.dtype.kind == "i" or not h.is_index or x.ndim):
            yield Change(text, cost, "wrong-operand", words)
        elif not h.is_index and h.may_reshape:
            yield Change(text, cost + (0.2 if x.ndim and h.value.ndim else 0.4), "wrong-operand", words)
        if x.ndim == 2 == h.value.ndim and x.shape != h.value.shape and not h.is_index and text != h.text:
            fits = x.T.shape == h.value.shape
            if fits or (h.above and matrix_factors(h.above) and h.may_reshape):
                yield Change(f"{text}.T", cost + (0.4 if fits else 0.6), "wrong-operand", words)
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
            yield Change(f"-{held(h.text)}", 1.2, "wrong-operand", _WRONG_END)
            yield from (Change(f"-{k} - {held(h.text)}", 1.5, "wrong-operand", _WRONG_END) for k in (1, 2))
        for name in [name for name, x in h.scope.scalars.items() if isinstance(x, int) and "." not in name]:
            yield from (Change(f"{held(h.text)} {sign} {name}", 2, "wrong-operand") for sign in "+-*")
    if h.site.statement.is_header and h.above is None and h.value is None:
        yield Change(f"reversed({h.text})", 1.2, "wrong-operand", "the loop runs forward, not from the end")


def other_constant(h: Hole) -> Changes:
    node = h.node.operand if is_negated(h.node) else h.node
    if not isinstance(node, ast.Constant) or h.value is None or is_negated(h.parent):
        return
    c = h.value.item()
    if c == -1 and getattr(h.parent, "step", None) is h.node and h.site.source(h.parent) == "::-1":
        return  # a flip is taken out whole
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
        counters = [name for name, x in h.scope.locals.items() if type(x) is int and name in h.scope.counters]
        for name in () if is_a_size else counters:
            yield Change(name, 1.3, "wrong-operand", words)
            yield from (Change(f"{name} {sign} 1", 1.5, "wrong-operand", words) for sign in "-+")
    else:
        written = [x.value for x in h.scope.nodes if isinstance(x, ast.Constant) and type(x.value) is float]
        usual = [c - 1, c + 1, 1, 2, 0, c / 2, 2 * c, 0.5, -c, c / 10, 10 * c]
        usual += [3, -3] * h.is_in_an_exponent
        for k in dict.fromkeys([*usual, *written, *(-x for x in written)]):
            yield Change(like(c, k), 1 + 0.2 * (k < 0 < c), "sign" if k == -c else "derivative", number=k)
        yield from (
            Change(text, 1.5 + 0.5 * h.in_a_slope, "derivative") for text in h.scope.counts | h.scope.scalars
        )


def other_condition(h: Hole) -> Changes:
    """Which turns of a loop take a branch, as all layers but the last take an activation's slope."""
    if h.site.statement.key == "test" and isinstance(h.node, ast.Compare):
        words = "the branch is taken for `{old}`, where it belongs to `{new}`"
        counters = [name for name in h.scope.counters if re.search(rf"\b{name}\b", h.text)]
        ends = [text for text, x in (h.scope.scalars | h.scope.lengths).items() if isinstance(x, int)]
        bounds = ["0", "1", *(end + less for end in ends[:8] if end not in counters for less in ("", " - 1"))]
        for name, sign, bound in itertools.product(counters, ("<", ">", "=="), bounds):
            yield Change(f"{name} {sign} {bound}", 1.9, "missing-path", words)


def other_switch(h: Hole) -> Changes:
    if getattr(h.node, "value", None) in h.scope.switches and not isinstance(h.parent, ast.Compare):
        for word in h.scope.switches:
            kind = "activation" if ACTIVATION.search(word) else "wrong-operand"
            yield Change(h.text.replace(h.node.value, word), 1, kind)


def other_key(h: Hole) -> Changes:
    if isinstance(key := getattr(h.node, "value", None), str) and isinstance(h.parent, ast.Subscript):
        for other in h.scope.keys(h.site.source(h.parent.value)):
            yield Change(h.text.replace(key, other), 1.1 + 0.5 * _unlike(key, other), "wrong-operand")
        stem = h.text.replace(key, key.rstrip("0123456789"))  # one layer's key may stand for each layer's
        for name, step in itertools.product(
            sorted(h.scope.counters) * (stem != h.text), ("", " - 1", " + 1")
        ):
            yield Change(f"{stem} + str({name}{step})", 1.4, "wrong-operand")


def like(old: float, new: float) -> str:
    """`new`, spelled as a float if `old` was."""
    new = float(f"{new:.12g}")
    return repr(int(new) if isinstance(old, int) and new.is_integer() else new)


def other_operator(h: Hole) -> Changes:
    node = h.node
    if isinstance(node, ast.Compare) and len(node.ops) == 1:
        left, right = h.part(node.left), h.part(node.comparators[0])
        was = _TESTS.get(type(node.ops[0]), "is")
        for sign in _TESTS.values():
            yield Change(
                f"{left} {sign} {right}",
                1 + 0.05 * (len(sign) != len(was)) + 0.1 * ((sign[0] in "=!") != (was[0] in "=!")),
                "derivative",
            )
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
            # The end of `start:start - n` can be right by chance, as it counts from the other side.
            cost = 1.6 if sign == "-" and _ends_a_window(h) else 0.9 if flipped else 1.1
            yield Change(spaced.join([left, sign, right]), cost, kind, words)
    if own in "-/@" and (own != "@" or h.may_reshape):
        kind = "wrong-operand" if h.is_index else {"-": "sign", "/": "derivative", "@": "transpose"}[own]
        has_a_constant = isinstance(node.left, ast.Constant) or isinstance(node.right, ast.Constant)
        cost = 1.05 if has_a_constant or h.text[0] == "-" else 0.8
        cost -= 0.15 * (own == "-" and getattr(node.right, "value", None) == 1)  # slopes have `1 - a`
        is_a_mean = own == "/" and (m := h.scope.numbers(runnable(right))) is not None and m.dtype.kind == "i"
        yield Change(spaced.join([right, own, left]), cost + 0.5 * is_a_mean, kind)
    if own == "*" and h.may_reshape and not h.is_index:
        for name in ("dot", "outer")[: 1 + h.joins_vectors]:
            yield Change(f"{h.scope.np}{name}({left}, {right})", 1.3, "derivative")


def _ends_a_window(h: Hole) -> bool:
    start = h.parent.lower if isinstance(h.parent, ast.Slice) else None
    return start is not None and ast.dump(start) == ast.dump(h.node.left)


def part_removed(h: Hole) -> Changes:
    node = h.node
    if h.operator:
        for kept, lost in ((node.left, node.right), (node.right, node.left)):
            extra = h.site.source(lost)
            is_term = h.operator in (ast.Add, ast.Sub)
            kind = "wrong-operand" if h.is_index else "missing-path" if is_term else "derivative"
            what = "term" if is_term else "power" if h.operator is ast.Pow else "factor"
            words = f"the {what} `{extra}` does not belong in `{{old}}`"
            # Leaving a factor out is a commoner slip than putting one in.
            is_a_literal = isinstance(kept, ast.Constant) and h.above is None  # as `L = 3`, for these sizes
            yield Change(h.part(kept), (1.05 if h.is_index else 1.3) + 0.5 * is_a_literal, kind, words)
        if h.operator in (ast.Mult, ast.Div) and isinstance(
            getattr(node.left, "op", None), ast.Mult | ast.Div
        ):
            extra = h.text[h.site.span(node.left.right)[0] - h.site.span(node)[0] :]
            extra = "(" * (extra.count(")") - extra.count("(")) + extra
            yield Change(
                h.part(node.left.left), 1.45, "derivative", f"`{extra}` does not belong in `{{old}}`"
            )
    elif is_negated(node) and getattr(h.parent, "step", None) is not node:
        cost, kind = (1.1, "wrong-operand") if h.is_index else (0.8, "sign")
        yield Change(h.part(node.operand), cost, kind, "the minus in `{old}` does not belong")
    elif isinstance(node, ast.UnaryOp) and not is_negated(node):
        yield Change(h.part(node.operand), 1, "derivative")
    elif isinstance(node, ast.Call):
        kind = "wrong-operand" if h.is_index else "axis" if callee(node) in REDUCTIONS else "derivative"
        for operand in operands_of(node)[:2] if h.may_reshape else ():
            yield Change(h.part(operand), 1.15, kind, f"`{callee(node)}` does not belong in `{{old}}`")
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice | ast.Tuple) and h.may_reshape:
        is_an_array = h.scope.numbers(h.site.source(node.value)) is not None  # and no `np.r_`
        is_a_flip = "::-1" in h.site.source(node.slice)
        kind, what = ("transpose", "flip") if is_a_flip else ("shape", "slice")
        yield from [
            Change(h.part(node.value), 1.3, kind, f"the {what} in `{{old}}` does not belong")
        ] * is_an_array


def other_grouping(h: Hole) -> Changes:
    """`a / b * c` for `a / (b * c)`, `2 * p - y` for `2 * (p - y)`, and the other way round."""
    words = "the brackets are wrong in `{old}`"
    match h.node:
        case ast.Call(args=[ast.BinOp(first, op, second) as both]) if type(op) in SIGNS and not h.is_index:
            new = f"{h.with_part(both, h.site.source(first))} {SIGNS[type(op)]} {h.part(second)}"
            yield Change(new, 1.3, "derivative", words)
    if h.operator not in SIGNS or h.is_index:
        return
    sign, left, right = SIGNS[h.operator], h.node.left, h.node.right
    if isinstance(left, ast.Call) and left.args:
        call = Hole(h.site, h.scope, left, h)
        new = call.with_part(left.args[0], f"{h.part(left.args[0])} {sign} {h.part(right)}")
        yield Change(new, 1.3, "epsilon" if h.site.source(right) in h.scope.epsilons else "derivative", words)
    if inner := SIGNS.get(type(getattr(left, "op", None))):  # type: ignore[arg-type]
        new = f"{h.part(left.left)} {inner} ({h.part(left.right)} {sign} {h.part(right)})"
        yield Change(new, 1.2, "derivative", words)
    if inner := SIGNS.get(type(getattr(right, "op", None))):  # type: ignore[arg-type]
        new = f"{held(f'{h.part(left)} {sign} {h.part(right.left)}')} {inner} {h.part(right.right)}"
        yield Change(new, 1.2, "derivative", words)


def other_call(h: Hole) -> Changes:
    if not isinstance(node := h.node, ast.Call):
        return
    name, function = callee(node), h.site.source(node.func)
    words = f"`{name or function}` was called where `{{called}}` belongs"
    for kind, families in _FAMILIES.items() if h.may_reshape and function not in h.scope.functions else ():
        for other in dict.fromkeys(x for family in families if name in family for x in family):
            new = h.with_part(node.func, function.removesuffix(name) + other)
            if other != "outer" or h.joins_vectors:
                yield Change(new, 1, kind, words.replace("{called}", other))
    if name in ("dot", "matmul", "outer") and h.may_reshape and (factors := matrix_factors(h)):
        yield Change(" * ".join(map(h.part, factors)), 1.2, "derivative")
    for other, parameters in (
        h.scope.functions.items() if h.value is not None or not h.site.statement.is_header else ()
    ):
        if sum(p.default is p.empty for p in parameters) <= len(node.args) <= len(parameters):
            kind = "activation" if ACTIVATION.search(other) else "derivative"
            cost = 1 + 0.3 * _unlike(function, other)
            yield Change(h.with_part(node.func, other), cost, kind, words.replace("{called}", other))
    if name == "flip" and h.value is not None and h.value.ndim > 1:
        for axes in itertools.combinations(range(h.value.ndim), 2):
            new = f"{function}({h.site.source(node.args[0])}, {axes})"
            yield Change(new, 1, "transpose", "`{old}` does not flip the two axes that `{new}` does")
    if name == "tile" and len(node.args) == 2 and isinstance(node.args[1], ast.Tuple) and h.may_reshape:
        times = [(h.site.source(x), axis) for axis, x in enumerate(node.args[1].elts)]
        new = h.part(node.args[0]) + "".join(f".repeat({n}, axis={axis})" for n, axis in times if n != "1")
        yield Change(new, 1.2, "transpose", "`{old}` repeats the whole, where each entry has to be repeated")
    if name == "rot90" and len(node.args) == 1 and all(x.arg != "k" for x in node.keywords):
        yield Change(
            h.with_part(node.args[0], f"{h.site.source(node.args[0])}, 2"),
            1,
            "transpose",
            "`{old}` makes a quarter turn, where a half belongs",
        )
    if re.search("stack|concat", name) and len(pieces := getattr(next(iter(node.args), 0), "elts", ())) == 2:
        new = with_factors(h, list(pieces), *map(h.site.source, pieces[::-1]))
        yield Change(new, 1.4, "wrong-operand", "the pieces of `{old}` are in the wrong order")
    for p in h.scope.functions.get(function, [])[len(node.args) :]:
        if p.default is False and not node.keywords:
            yield Change(f"{h.text[:-1]}, {p.name}=True)", 1, "activation")
    for a, b in itertools.combinations(node.args[:3], 2) if h.may_reshape and name != "range" else ():
        kind = (
            "transpose"
            if name in ("dot", "matmul", "outer", "kron")
            else "shape"
            if name == "reshape"
            else "wrong-operand"
        )
        kind = "derivative" if name == "where" else kind
        new = with_factors(h, [a, b], h.site.source(b), h.site.source(a))
        yield Change(new, 1, kind, "the arguments of `{old}` are in the wrong order")


def everywhere(whole: Hole, changes: list[tuple[Hole, Change]]) -> Changes:
    """A wrong count or epsilon is often wrong in each term, and a wrong array in each factor."""
    places: dict[tuple[str, str], list[tuple[Hole, Change]]] = {}
    for hole, change in changes:
        is_single = isinstance(hole.node, ast.Name | ast.Constant) and not np.ndim(hole.value)  # type: ignore[arg-type]
        is_swapped = is_reference(hole.node) and change.kind == "wrong-operand" and hole.in_a_slope
        if hole.is_number and (is_single or is_swapped):
            places.setdefault((hole.text, change.new), []).append((hole, change))
    for (old, new), alike in places.items():
        if len(alike) > 1:
            words = f"`{old}` was written where `\x01{new}\x01` belongs, {len(alike)} times"
            text = re.sub(
                rf"(?<![\w.]){re.escape(old)}(?![\w.])", held(new).replace("\\", "\\\\"), whole.text
            )
            change = alike[0][1]
            if np.ndim(alike[0][0].value):  # type: ignore[arg-type]
                yield Change(text, change.cost + 0.1, "activation", words)
                continue
            is_a_term = all(h.above and h.above.operator is ast.Add and 0 < h.value < 0.5 for h, _ in alike)  # type: ignore[operator]
            kind = "epsilon" if is_a_term else "scale" if change.kind == "scale" else "derivative"
            yield Change(re.sub(r" *\+ *\x020(\.0)?\x03", "", text), change.cost + 0.3, kind, words)
