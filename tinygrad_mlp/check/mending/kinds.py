"""What kind of mistake an edit undoes, judged by what it does to the values around it."""

import ast
import itertools
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from tinygrad_mlp.check.claims import Array
from tinygrad_mlp.check.diagnosis.factors import best_factor
from tinygrad_mlp.check.mending.holes import Change, Hole
from tinygrad_mlp.check.mending.parentheses import held, runnable
from tinygrad_mlp.check.mending.scope import ACTIVATION
from tinygrad_mlp.check.spelling import SETTING, as_a_target
from tinygrad_mlp.usercode.effects import callee

Levels = list[tuple[Hole, str]]

_OPEN_KINDS = ("derivative", "wrong-operand", "missing-path", "sign", "scale", "activation")


def kind_of(hole: Hole, change: Change) -> str:
    """The change's own, unless its place or its values say more."""
    levels, scope = list(_levels(hole, change.new)), hole.scope
    sides = [(hole.value, hole.text), (scope.numbers(runnable(change.new)), change.new)]
    swaps = change.kind == "wrong-operand" and not all(_is_a_setting(*side) for side in sides)
    if kind := _by_its_place(levels, change, swaps):
        return kind
    if hole.is_index or change.kind not in _OPEN_KINDS:
        return change.kind
    if kind := _by_its_values(levels, change, swaps):
        return kind
    if change.kind == "scale" and "lacks the factor" in change.words and not _is_plain(hole, change):
        return "missing-path"
    can_tell = bool(scope.known.slopes.rows) and any(
        h.value is not None and h.value.size > 1 for h, _ in levels
    )
    if not swaps and (
        _loses_a_call_of_a_slope(hole, change) or (not can_tell and _seems_part_of_a_slope(hole, change))
    ):
        return "activation"
    words = re.findall(r"(?<!len\()\b[A-Za-z][\w.]*", f"{(hole.above or hole).text} {change.new}")
    targets = [word for word in words if word in scope.values and as_a_target(word.rpartition(".")[2]) > 0]
    has_the_targets = any(word != "t" or word in scope.arrays for word in targets)
    is_the_first_step = has_the_targets and not re.search(r"@|dot\(|matmul\(", hole.site.text)
    is_weighed_by_them = any(change.words.endswith(f"factor `{word}`") for word in targets)
    return (
        "loss" if is_the_first_step and (change.kind == "derivative" or is_weighed_by_them) else change.kind
    )


def _by_its_place(levels: Levels, change: Change, swaps: bool) -> str | None:
    (hole, _), (whole, mended) = levels[0], levels[-1]
    scope, known = hole.scope, hole.scope.known
    result = scope.numbers(runnable(mended))
    around = [*(h.node for h, _ in levels), *([hole.site.tree.value] * isinstance(hole.site.tree, ast.Expr))]
    if any(isinstance(node, ast.Call) and callee(node) == "clip" for node in around):
        return "clipping"
    masks = [h for h, _ in levels if isinstance(h.node, ast.Compare) and np.ndim(h.value)]  # type: ignore[arg-type]
    if masks and not swaps and (masks[0] is not hole or hole.text not in change.new):
        return "activation" if known.slopes.rows or not known.is_complete else change.kind
    is_reshaped = result is not None and whole.value is not None and whole.value.shape != result.shape
    if change.kind == "scale" and is_reshaped:  # `X.shape[1]` may be a size as well as a count
        return "shape"
    if hole.in_a_slope and not swaps and result is not None and known.is_a_value(result):
        return "activation"  # which is worked out again for its slope
    if hole.operator is ast.Add and hole.site.source(hole.node.right) in scope.epsilons:
        return "epsilon" if change.new == hole.part(hole.node.left) else None
    is_in_a_factor = len(levels) > 2 and (levels[1][0].operator, levels[2][0].operator) == (ast.Sub, ast.Mult)
    if is_in_a_factor and change.number == 1 and hole.parent.left is hole.node and "/" not in whole.text:
        return "activation"  # the 1 of `g * (1 - a**2)`
    is_the_one = _is_a_term(whole) and isinstance(hole.site.target, ast.Subscript) and change.number == 1
    return "softmax" if is_the_one and change.kind == "derivative" else None  # of `p[rows, y] -= 1`


def _is_a_term(whole: Hole) -> bool:
    """Whether a single number is added to something, which no factor of it would scale."""
    adds = isinstance(getattr(whole.site.tree, "op", None), ast.Add | ast.Sub)
    return adds and whole.value is not None and not whole.value.ndim


def _by_its_values(levels: Levels, change: Change, swaps: bool) -> str | None:
    """From the inside out: the first value that becomes a slope, a multiple of itself, or is rearranged."""
    hole, is_a_factor = levels[0][0], not _is_a_term(levels[-1][0])
    for h, text in levels:
        is_a_factor &= h.above is None or h.above.operator in (ast.Mult, ast.Div)
        old, new = h.value, h.scope.numbers(runnable(text))
        if old is None or new is None:
            continue
        if _makes_a_slope(h, text):
            return "wrong-operand" if swaps and not _are_of_one_layer(hole, change) else "activation"
        if not swaps and old.shape != new.shape and np.array_equal(old.ravel(), new.ravel()):
            return "shape"
        if swaps or old.shape != new.shape or np.array_equal(old, new):
            continue
        is_of_arrays = (hole.value is None or hole.value.size > 1) and not _divides_by_an_entry(hole)
        if (t := _ratio(new, old)) and (is_of_arrays or (is_a_factor and _is_plain(hole, change))):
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


def _ratio(new: Array, old: Array) -> float:
    """0 unless `new` is a multiple of `old`."""
    t = best_factor(new.ravel() * 1.0, old.ravel() * 1.0)
    return t if np.allclose(new, t * old, 1e-6, 0) else 0


def _divides_by_an_entry(hole: Hole) -> bool:
    """`W / dZ[i, j]` is a multiple of `W * dZ[i, j]` too, but another in each turn of the loop."""
    return (
        hole.operator is ast.Div and isinstance(hole.node.right, ast.Subscript) and ".shape" not in hole.text
    )


def _is_plain(hole: Hole, change: Change) -> bool:
    """Any two numbers are multiples of each other. It is a scale only among constants, counts and rates."""
    before, after = (set(re.findall(r"[A-Za-z_][\w.]*", text)) for text in (hole.text, change.new))
    names = [name for name in before ^ after if not re.search(r"\b(shape|size|len|sqrt|e)$", name)]
    return (
        change.kind != "sign"
        and not _divides_by_an_entry(hole)
        and all(_is_a_setting(hole.scope.numbers(name), name) for name in names)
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
    for own, other in ((after, before), (before, after)):
        values = [x for x, _ in own if x is not None]
        fresh = [
            x
            for x, power in own
            if x is not None
            and not any(k == power and y is not None and np.array_equal(x, y) for y, k in other)
        ]
        for group in [*zip(fresh), *itertools.product(fresh, values)]:
            with suppress(ValueError):  # their shapes do not fit
                if (group[0].ndim or not h.room) and h.scope.known.slopes.match(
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


def _loses_a_call_of_a_slope(hole: Hole, change: Change) -> bool:
    """One that does not belong is no slope of the forward, so only its name can tell."""
    calls = [callee(x) for x in ast.walk(hole.node) if isinstance(x, ast.Call)]
    lost = [name for name in calls if name not in change.new and not re.search("loss|cost|err|entropy", name)]
    return "does not belong" in change.words and any(map(ACTIVATION.search, lost))


def _seems_part_of_a_slope(hole: Hole, change: Change) -> bool:
    """By its spelling, for where the forward's slopes are not known."""
    around = hole.above.text if hole.above else hole.text
    is_complemented = any(re.search(r"\(1(\.0?)? ?- ?\w", text) for text in (around, change.new))
    is_of_a_loss = bool(re.search(r"\(1(\.0?)? ?- ?[yt]\)", around, re.IGNORECASE))
    if added := re.search(r"lacks the \w+ `(.*)`", change.words):
        return hole.in_a_slope and (hole.above is not None or added[1] in hole.text)
    return hole.in_a_slope or (is_complemented and not is_of_a_loss and change.kind == "derivative")
