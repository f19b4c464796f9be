"""What kind of mistake an edit undoes, judged by what it does to the values around it."""

import ast
import itertools
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.core.tape import Node
from tinygrad_mlp.check.claims import Array
from tinygrad_mlp.check.diagnosis.factors import best_factor
from tinygrad_mlp.check.mending.holes import Change, Hole
from tinygrad_mlp.check.mending.parentheses import held, runnable
from tinygrad_mlp.check.mending.scope import ACTIVATION
from tinygrad_mlp.check.spelling import RATE, SETTING
from tinygrad_mlp.usercode.effects import callee

Levels = list[tuple[Hole, str]]

GARBLED = "derivative"  # the kind of a change that says only that some formula was wrong
_OPEN_KINDS = (GARBLED, "wrong-operand", "missing-path", "scale", "activation")
_PICKING = ("delete", "insert", "take", "roll", "split", "pop")  # whose numbers are places
_A_SLOPE = re.compile(r"(?<![\w./])([\w.]+(?:\[[^]]*\])*)\*1-\1(?![\w\[])|(?<![\w.])1-[\w.\[\]]+\*\*2")
_LARGEST_EPSILON = 0.1


def kind_of(hole: Hole, change: Change) -> str:
    """The change's own, unless its place or its values say more."""
    levels, scope = list(_levels(hole, change.new)), hole.scope
    sides = [(hole.value, hole.text), (scope.numbers(runnable(change.new)), change.new)]
    swaps = change.kind == "wrong-operand" and not all(_is_a_setting(*side) for side in sides)
    swaps &= not isinstance(hole.node, ast.Constant) or hole.is_index  # as in `1 - a**2` for `a - a**2`
    swaps |= change.kind == "wrong-operand" and change.new in scope.counters
    if kind := _by_its_place(levels, change, swaps):
        return kind
    if isinstance(hole.parent, ast.Call) and callee(hole.parent) in _PICKING and change.number is not None:
        return "wrong-operand"
    if _is_a_sum_for_a_product(hole, change) and _has_a_setting(hole):
        return "scale"
    if hole.site.picks_entries and not hole.is_index:
        return "wrong-operand"
    if hole.is_index or change.kind not in _OPEN_KINDS:
        return change.kind
    is_a_slope = hole.value is not None and scope.known.is_a_slope(hole.value)
    if is_a_slope and hole.text in change.new and _gains_a_forward_value(hole, change):
        return "missing-path"  # the slope was whole, and what it multiplies was lost
    if kind := _by_its_values(levels, change, swaps):
        return kind
    if not swaps and (_loses_a_slope(hole, change) or (not scope.known.is_complete and hole.in_a_slope)):
        return "activation"
    # A function that only sounds like an activation's, or a mask that is none.
    is_ruled_out = scope.known.is_complete and (scope.known.slopes.rows or "activ" not in change.new)
    return GARBLED if change.kind == "activation" and is_ruled_out else change.kind


def _is_a_sum_for_a_product(hole: Hole, change: Change) -> bool:
    return hole.operator is ast.Add and change.words.startswith("`+` was written where `*`")


def _has_a_setting(hole: Hole) -> bool:
    sides = [hole.site.source(x) for x in (hole.node.left, hole.node.right)]
    return any(_is_a_setting(hole.scope.numbers(x), re.sub(r"^1\.?0? */ *", "", x)) for x in sides)


def _gains_a_forward_value(hole: Hole, change: Change) -> bool:
    gained = [hole.scope.numbers(name) for name in _names_in(change.new) - _names_in(hole.text)]
    return any(x is not None and hole.scope.known.is_a_value(x) for x in gained)


def is_about_a_slope(hole: Hole, change: Change) -> bool:
    """Whether it is spelled like a slope, or computes with a value of the forward."""
    texts = [change.new, *(h.text for h, _ in list(_levels(hole, change.new))[:2])]
    values = [hole.scope.numbers(name) for text in texts for name in _names_in(text)]
    return hole.in_a_slope or any(
        x is not None and x.size > 1 and hole.scope.known.is_a_value(x) for x in values
    )


def spells_a_slope(text: str) -> int:
    """How often it has `a * (1 - a)` or `1 - a**2`. Single numbers are known for slopes by nothing else."""
    return len(_A_SLOPE.findall(re.sub(r"^return\b|[\s()]|(?<=\b1)\.0?\b", "", text)))


def is_of_a_product(hole: Hole, change: Change) -> bool:
    """Whether it turns a quotient or a sum into a product of the same two, or mends an exponent."""
    return (
        hole.is_in_an_exponent
        or _is_a_sum_for_a_product(hole, change)
        or (
            hole.operator in (ast.Mult, ast.Div)
            and _names_in(hole.text) == _names_in(change.new)
            and hole.text.count("/") != change.new.count("/")
        )
    )


def first_gradient(hole: Hole, change: Change) -> list[Node]:
    """Of the true gradients that the change makes, the one nearest the loss, as the records that have it."""
    made = []
    for h, text in _levels(hole, change.new):
        if any(RATE.fullmatch(name.rpartition(".")[2]) for name in _names_in(text)):
            break  # this is the update
        new, known = h.scope.numbers(runnable(text)), h.scope.known
        records = [] if new is None or known.is_a_slope(new) else known.records_with(new)
        if records and (h.value is None or records != known.records_with(h.value)):
            made.append(records)
    return max(made, key=lambda records: records[-1].seq, default=[])


def factor_of(hole: Hole, change: Change) -> float:
    """From the inside out, the first number that the change multiplies a value by; 0 if there is none."""
    return next(filter(None, (_factor_at(h, text) for h, text in _levels(hole, change.new))), 0)


def _factor_at(h: Hole, text: str) -> float:
    """A constant counts only as a factor: another 1 in `1 - a` or in `p[y] -= 1` scales nothing."""
    if h.is_in_an_exponent:
        return 0
    old, new = h.value, h.scope.numbers(runnable(text))
    if old is None or new is None or old.shape != new.shape or np.array_equal(old, new):
        return 0
    is_added = isinstance(getattr(h.site.tree, "op", None), ast.Add | ast.Sub)
    is_added |= isinstance(h.site.tree, ast.Assign) and isinstance(h.site.target, ast.Subscript)
    is_a_factor = h.above.operator in (ast.Mult, ast.Div) if h.above else not is_added
    t = best_factor(new.ravel() * 1.0, old.ravel() * 1.0)
    return t if (is_a_factor or _names_in(h.text)) and np.allclose(new, t * old, 1e-6, 0) else 0


def _by_its_place(levels: Levels, change: Change, swaps: bool) -> str | None:
    (hole, _), (whole, mended) = levels[0], levels[-1]
    scope, known = hole.scope, hole.scope.known
    result = scope.numbers(runnable(mended))
    around = [*(h.node for h, _ in levels), *([hole.site.tree.value] * isinstance(hole.site.tree, ast.Expr))]
    for clip in [node for node in around if isinstance(node, ast.Call) and callee(node) == "clip"]:
        bounds = [*clip.args[-2:], *(keyword.value for keyword in clip.keywords)]
        if any(node in bounds for node in around) or hole.node is clip:
            return "clipping"
    if hole.site.statement.key == "iter" and hasattr(turns := scope.value(runnable(mended)), "__len__"):
        is_as_long = not hasattr(were := scope.value(whole.text), "__len__") or len(were) == len(turns)
        return "wrong-operand" if is_as_long else "missing-path"
    masks = [h for h, _ in levels if isinstance(h.node, ast.Compare) and np.ndim(h.value)]  # type: ignore[arg-type]
    if masks and not swaps and (masks[0] is not hole or hole.text not in change.new):
        return "activation" if known.slopes.rows or not known.is_complete else change.kind
    is_reshaped = result is not None and whole.value is not None and whole.value.shape != result.shape
    if change.kind == "scale" and is_reshaped:  # `X.shape[1]` may be a size as well as a count
        return "shape"
    if change.kind == "transpose" and hole.above and hole.above.operator in (ast.Add, ast.Sub, ast.Mult):
        joined = scope.numbers(runnable(levels[1][1]))
        if joined is not None and joined.size != np.size(hole.above.value):  # type: ignore[arg-type]
            return "shape"  # a row and a column were broadcast
    is_a_mask = isinstance(hole.site.target, ast.Subscript) and known.slopes.rows
    if hole.above is None and isinstance(hole.node, ast.Constant) and change.number == 0 and not is_a_mask:
        return "wrong-operand"  # what a sum starts from
    if hole.in_a_slope and not swaps and result is not None and known.is_a_value(result):
        return "activation"  # which is worked out again for its slope
    if change.kind == "wrong-operand" and isinstance(hole.node, ast.Subscript) and "," in hole.text:
        old, new = (re.findall(r"\w+", text) for text in (hole.text, change.new))
        if sorted(old) == sorted(new) and (old != new or is_reshaped):
            return "shape" if old == new else "transpose"  # another end of a slice; `g[j, i]` for `g[i, j]`
    return "epsilon" if _is_of_an_epsilon(hole, change) else None


def _names_in(text: str) -> set[str]:
    return set(re.findall(r"[A-Za-z_][\w.]*", text))


def _is_of_an_epsilon(hole: Hole, change: Change) -> bool:
    """Whether a small number that is added to an array is taken out, or becomes another."""

    def is_small(text: str) -> bool:
        x = hole.scope.numbers(runnable(text))
        is_fixed = text in hole.scope.epsilons or "eps" in text or not _names_in(text.replace("e-", ""))
        return is_fixed and x is not None and not x.ndim and 0 < x.item() <= _LARGEST_EPSILON

    if hole.operator is ast.Add and change.new == hole.part(hole.node.left):
        return is_small(hole.site.source(hole.node.right))
    is_a_term = hole.above is not None and hole.above.operator is ast.Add
    return is_a_term and is_small(hole.text) and is_small(change.new)


def _by_its_values(levels: Levels, change: Change, swaps: bool) -> str | None:
    """From the inside out: the first value that becomes a slope, a multiple of itself, or is rearranged."""
    hole = levels[0][0]
    for h, text in levels:
        old, new = h.value, h.scope.numbers(runnable(text))
        if old is None or new is None:
            continue
        if (text.count("@") == h.text.count("@")) and _makes_a_slope(h, text):
            return "wrong-operand" if swaps and not _are_of_one_layer(hole, change) else "activation"
        if not swaps and old.shape != new.shape and np.array_equal(old.ravel(), new.ravel()):
            return "shape"
        if swaps or old.shape != new.shape or np.array_equal(old, new):
            continue
        if change.kind != "missing-path" and (t := _factor_at(h, text)):
            return "sign" if t < 0 and (old.size > 1 or t == -1) else "scale"
        if old.size > 1 and np.array_equal(np.sort(old, None), np.sort(new, None)):
            return "transpose"
    return None


def _levels(hole: Hole, new: str) -> Iterator[tuple[Hole, str]]:
    """The hole and all that is around it, each with its text after the change."""
    yield hole, new
    if hole.above:
        yield from _levels(hole.above, hole.above.with_part(hole.node, held(new)))


def _is_a_setting(x: Array | None, text: str) -> bool:
    """A count or a rate, as opposed to a value that flows through the network."""
    return (
        x is not None
        and not x.ndim
        and (x.dtype.kind != "f" or bool(SETTING.fullmatch(text.rpartition(".")[2])))
    )


def _factors(node: Any, power: int = 1) -> Iterator[tuple[str, int]]:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult | ast.Div):
        yield from _factors(node.left, power)
        yield from _factors(node.right, -power if isinstance(node.op, ast.Div) else power)
    elif isinstance(node, ast.Call) and callee(node) == "multiply":
        yield from (factor for operand in node.args for factor in _factors(operand, power))
    else:
        yield ast.unparse(node), power


def _makes_a_slope(h: Hole, text: str) -> bool:
    """Whether a factor that it gains or loses is an activation's slope, alone or with one other."""
    sides = [_factors(ast.parse(f"({x})", mode="eval").body) for x in (h.text, runnable(text))]
    before, after = ([(h.scope.numbers(name), power) for name, power in side] for side in sides)
    for own, other in ((after, before), (before, after))[: 1 + (h.text not in text)]:
        values = [x for x, _ in own if x is not None]
        fresh = [
            x
            for x, power in own
            if x is not None
            and not any(k == power and y is not None and np.array_equal(x, y) for y, k in other)
        ]
        for group in [*zip(fresh), *itertools.product(fresh, values)]:
            with suppress(ValueError):  # their shapes do not fit
                if (group[0].size > 1 or math.prod(h.room) == 1) and h.scope.known.slopes.match(
                    np.asarray(math.prod(group), float)
                ):
                    # The incoming gradient, put back beside a slope that was all there was, is no part of it.
                    return not (own is before and len(before) == 1 and len(after) > 1)
    return False


def _are_of_one_layer(hole: Hole, change: Change) -> bool:
    """As an activation's input and output are: each rises with the other."""
    old, new = hole.value, hole.scope.numbers(runnable(change.new))
    if old is None or new is None or old.shape != new.shape:
        return False
    return any(
        np.all(np.diff(y.ravel()[np.argsort(x, None)] * 1.0) >= 0) for x, y in ((old, new), (new, old))
    )


def _loses_a_slope(hole: Hole, change: Change) -> bool:
    """One that does not belong is no slope of the forward, so only its function's name can tell."""
    calls = [x for x in ast.walk(hole.node) if isinstance(x, ast.Call) and len(x.args) == 1]
    lost = [name for x in calls if (name := callee(x)) not in change.new]
    is_a_factor = hole.operator is ast.Mult or hole.text.partition("(")[0].endswith("multiply")
    return is_a_factor and any(
        ACTIVATION.search(name) and not re.search("loss|cost|err|entropy", name) for name in lost
    )
