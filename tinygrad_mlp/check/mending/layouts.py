"""Edits of how an array is cut, turned, summed or laid out."""

import ast
import itertools
import re

from tinygrad_mlp.check.mending.holes import (
    REDUCTIONS,
    Change,
    Changes,
    Hole,
    is_negated,
    is_reference,
    operands_of,
)
from tinygrad_mlp.check.mending.parentheses import held
from tinygrad_mlp.usercode.effects import callee

_TURNS = ("transpose", "swapaxes", "moveaxis", "flip", "fliplr", "flipud", "rot90")


def other_slice(h: Hole) -> Changes:
    """Which end of an array is kept or dropped, as for the column of a bias."""
    index = h.node.slice if isinstance(h.node, ast.Subscript) else None
    if isinstance(index, ast.Tuple) and h.site.source(index).endswith("::-1"):
        new = h.with_part(index, f"{h.site.source(index)}, ::-1")
        yield Change(new, 1.1, "transpose", "`{old}` flips only one of the two axes")
    for part in getattr(index, "elts", [index]):
        if isinstance(part, ast.Slice) and h.site.source(part) == "::-1" and part is not index:
            yield Change(h.with_part(part, ":"), 0.9, "transpose", "the flip in `{old}` does not belong")
        if isinstance(part, ast.Slice) and not part.step:
            bounds = [h.part(x.operand if is_negated(x) else x) for x in (part.lower, part.upper) if x]  # type: ignore[attr-defined]
            a, b = (bounds or ["1"])[0], (bounds or ["1"])[-1]
            others = [f"{a}:-{b}"] if bounds[1:] else [f"{a}:", f":-{a}", f":{a}", f"-{a}:", ":", "::-1"]
            for i, other in enumerate(others):
                kind = "transpose" if other == "::-1" else "wrong-operand"
                yield Change(h.with_part(part, other), 1.1 + 0.1 * (i in (2, 3)), kind)


def other_window(h: Hole) -> Changes:
    """Slices that begin at 0 where they should begin further in, as after padding."""
    index = getattr(h.node, "slice", None)
    parts = getattr(index, "elts", [index])
    windows = [x for x in parts if isinstance(x, ast.Slice) and x.upper and not x.step]
    windows = [x for x in windows if x.lower is None or getattr(x.lower, "value", None) == 0]
    offsets = [name for name, x in h.scope.scalars.items() if isinstance(x, int) and x > 0]
    for offset in [*offsets, "1"] if windows else ():
        new, first = h.text, h.site.span(h.node)[0]
        for window in windows[::-1]:
            start, end = (i - first for i in h.site.span(window))
            new = f"{new[:start]}{offset}:{offset} + {h.part(window.upper)}{new[end:]}"
        # Several offsets may be equal here, and the padding is the likeliest.
        yield Change(new, 1.4 if "pad" in offset.lower() else 1.6, "wrong-operand")


def other_transpose(h: Hole) -> Changes:
    if h.value is None or h.value.ndim < 2 or h.is_index or not h.may_reshape:
        return
    if getattr(h.node, "attr", "") == "T":
        yield Change(h.part(h.node.value), 0.9, "transpose", "`{new}` was transposed, and should not be")
    elif getattr(h.parent, "attr", "") not in ("T", "shape") and h.value.ndim == 2:
        is_summed = isinstance(h.parent, ast.Call) and callee(h.parent) in REDUCTIONS
        is_picked_from = isinstance(h.parent, ast.Subscript)
        cost = 0.9 if is_reference(h.node) and not (is_summed or is_picked_from) else 1.3
        yield Change(f"{held(h.text)}.T", cost, "transpose", "`{old}` was not transposed")
    if (factors := matrix_factors(h)) is not None:
        a, b = (h.part(x.value if isinstance(x, ast.Attribute) and x.attr == "T" else x) for x in factors)
        for (x, y), s, t in itertools.product([(a, b), (b, a)], ("", ".T"), ("", ".T")):
            yield Change(with_factors(h, factors, x + s, y + t), 1.15, "transpose")
    if isinstance(h.node, ast.Call) and callee(h.node) == "reshape":
        yield Change(f"{h.part(operands_of(h.node)[0])}.T", 1.2, "transpose")


def other_axis_order(h: Hole) -> Changes:
    """A transpose of many axes. The likeliest undo one that the code makes somewhere."""
    if h.value is None or h.value.ndim < 3 or h.is_index:
        return
    is_one = isinstance(h.node, ast.Call) and callee(h.node) == "transpose"
    arrays = [x for x in operands_of(h.node) if h.scope.numbers(h.site.source(x)) is not None]
    array = h.part(arrays[0]) if is_one and arrays else held(h.text)
    undone = [tuple(map(order.index, range(len(order)))) for order in h.scope.axis_orders]
    others = list(itertools.permutations(range(h.value.ndim)))[1:] if h.value.ndim < 5 else []
    cost = 1.1 if is_one else 1.2 if is_reference(h.node) else 1.4
    if not is_one:
        yield Change(f"{array}.swapaxes(-1, -2)", cost - 0.1, "transpose", "`{old}` was not transposed")
    for order in [*undone, *others]:
        if len(order) == h.value.ndim:
            words = "`{old}` has its axes in the wrong order"
            yield Change(f"{array}.transpose{order}", cost + 0.5 * (order not in undone), "transpose", words)


def other_subscripts(h: Hole) -> Changes:
    """Of an `einsum`: two letters of one operand, or of the result, change places."""
    if isinstance(h.node, ast.Constant) and isinstance(h.parent, ast.Call) and callee(h.parent) == "einsum":
        for group in re.finditer(r"[A-Za-z]{2,}", h.text):
            for i, j in itertools.combinations(range(*group.span()), 2):
                text = h.text
                yield Change(text[:i] + text[j] + text[i + 1 : j] + text[i] + text[j + 1 :], 0.9, "transpose")


def other_turn(h: Hole) -> Changes:
    """A kernel that is transposed where it should be flipped, or the other way round."""
    turns = callee(h.node) in _TURNS if isinstance(h.node, ast.Call) else getattr(h.node, "attr", "") == "T"
    if not turns or h.value is None or not 1 < h.value.ndim < 5:
        return
    arrays = [h.part(x) for x in operands_of(h.node) if h.scope.numbers(h.site.source(x)) is not None]
    for array, (a, b) in itertools.product(arrays[:1], itertools.combinations(range(h.value.ndim), 2)):
        yield Change(f"{h.scope.np}flip({array}, ({a}, {b}))", 1.3, "transpose")
        yield Change(f"{h.scope.np}swapaxes({array}, {a}, {b})", 1.4, "transpose")


def matrix_factors(h: Hole) -> list[ast.expr] | None:
    if h.operator is ast.MatMult:
        return [h.node.left, h.node.right]
    is_product = isinstance(h.node, ast.Call) and callee(h.node) in ("dot", "matmul", "mm", "outer")
    return operands_of(h.node)[-2:] if is_product and len(operands_of(h.node)) > 1 else None


def with_factors(h: Hole, nodes: list[ast.expr], first: str, second: str) -> str:
    start = h.site.span(h.node)[0]
    (a, b), (c, d) = ((i - start for i in h.site.span(node)) for node in nodes)
    return h.text[:a] + held(first) + h.text[b:c] + held(second) + h.text[d:]


def other_order(h: Hole) -> Changes:
    """Rows for columns, where weights are laid out in one vector."""
    order = r""",? *order *= *["']F["']"""
    words = "`{old}` lays its entries out by %s, and the parameters are not"
    if re.search(order, h.text):
        yield Change(re.sub(order, "", h.text), 1, "transpose", words % "columns")
    for added in (r"(ravel|flatten)\(\)", r"\1(order='F')"), (r"(ravel\([\w.]+)\)", r"\1, order='F')"):
        yield Change(re.sub(*added, h.text), 1.2, "transpose", words % "rows")


def other_reduction(h: Hole) -> Changes:
    if h.value is None or not h.may_reshape or h.is_index:
        return
    if isinstance(h.node, ast.Call) and callee(h.node) in REDUCTIONS:
        is_method = h.scope.numbers(h.site.source(operands_of(h.node)[0])) is not None
        is_method = is_method and isinstance(h.node.func, ast.Attribute)
        summed = [] if is_method else [h.site.source(x) for x in h.node.args[:1]]
        was = re.search(r"axis\s*=\s*(-?\d)", h.text[h.site.span(h.node.func)[1] - h.site.span(h.node)[0] :])
        operands = [h.scope.numbers(h.site.source(x)) for x in operands_of(h.node)[:2]]
        ndim = max([2, *(x.ndim for x in operands if x is not None)])
        for option in (text.removeprefix(", ") for text in h.scope.sums(ndim)):
            new = f"{h.site.source(h.node.func)}({', '.join(filter(None, [*summed, option]))})"
            same = was is not None and option.startswith(f"axis={int(was[1]) % ndim}")
            yield Change(new, 0.95 if same else 1.05, "shape" if same else "axis")
    elif h.is_product and h.value.ndim:
        words = "`{old}` was never summed over the axis that was broadcast"
        for name, option in itertools.product(("sum", "mean"), h.scope.sums(h.value.ndim)):
            new = f"{h.scope.np}{name}({held(h.text)}{option})"
            yield Change(new, 1.5 + 0.1 * (h.above is not None), "shape", words)
    if h.above is None and h.value.ndim:
        for view in (".reshape(-1, 1)", ".reshape(1, -1)", ".ravel()"):
            yield Change(held(h.text) + view, 1.4, "shape", "`{old}` has the wrong shape")
        for text, x in h.scope.arrays.items():
            if x.size == h.value.size and x.shape != h.value.shape:
                yield Change(
                    f"{held(h.text)}.reshape({text}.shape)", 1.45, "shape", "`{old}` has the wrong shape"
                )
