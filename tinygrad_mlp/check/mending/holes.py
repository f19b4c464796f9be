"""A part of an expression that an edit may replace, and the form in which one is proposed."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from tinygrad_mlp.check.claims import Array
from tinygrad_mlp.check.mending.parentheses import held
from tinygrad_mlp.check.mending.scope import ACTIVATION, Scope
from tinygrad_mlp.check.mending.sites import SCOPES, Site, last_word
from tinygrad_mlp.check.spelling import as_a_target
from tinygrad_mlp.usercode.effects import callee, only_computes

SIGNS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.MatMult: "@", ast.Pow: "**"}
_PRODUCTS = (ast.Mult, ast.Div, ast.MatMult)
REDUCTIONS = ("sum", "mean", "max", "min", "average")
_LONGEST_SIDE = 5000  # beyond it, an edit that changes a shape could broadcast to gigabytes


class Change(NamedTuple):
    """`new` takes the hole's place. `words` say what was wrong, with {old} and {new} for the two texts."""

    new: str
    cost: float
    kind: str
    words: str = "`{old}` was written where `{new}` belongs"
    number: float | None = None  # if it puts this in place of another
    is_anew: bool = False  # whether it keeps nothing of the hole

    def words_for(self, old: str) -> str:
        """With the new text between marks, as it is tidied only when it is told."""
        return self.words.replace("{old}", old).replace("{new}", f"\x01{self.new}\x01")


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
        if self.value is not None and self.value.dtype.kind == "f":
            return False
        if self.above is None:
            is_a_result = (
                self.site.is_value or self.site.name or self.node in getattr(self.site.tree.value, "elts", ())
            )
            return (
                (self.site.picks_entries or not is_a_result)
                and self.value is not None
                and self.value.dtype.kind == "i"
            )
        picks = getattr(self.parent, "slice", None) is self.node or isinstance(self.parent, ast.Tuple)
        is_no_arithmetic = self.above.value is None and not isinstance(self.parent, ast.List)
        return self.above.is_index or picks or is_no_arithmetic or self.is_axis

    @property
    def is_axis(self) -> bool:
        if self.above is not None and isinstance(self.parent, ast.Tuple):
            return self.above.is_axis
        if not isinstance(self.parent, ast.Call):
            return False
        named = any(keyword.arg == "axis" and keyword.value is self.node for keyword in self.parent.keywords)
        whole = self.value is not None and self.value.dtype.kind == "i" and not self.value.ndim
        return named or (whole and callee(self.parent) in (*REDUCTIONS, "transpose", "swapaxes"))

    @property
    def is_handed_on(self) -> bool:
        """Whether it is a variable that is only passed along, as in `return dW` and `self.backward(dk)`."""
        is_an_argument = isinstance(self.parent, ast.Call) and not only_computes(self.parent)
        is_all_it_does = len(self.site.statement.unit.statements) == 1
        is_stored = self.site.is_value and (self.site.target is not None or is_all_it_does)
        is_stored |= bool(self.site.name) and isinstance(self.site.tree.value, ast.List)
        return bool(last_word(self.node)) and (is_an_argument or (self.above is None and not is_stored))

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
    def is_only_turned(self) -> bool:
        """As in `g.T` and `g[:, None]`, where a factor of its own shape cannot go outside."""
        index = getattr(self.parent, "slice", self.node)
        gains_an_axis = index is not self.node and re.search(r"None|newaxis", self.site.source(index))
        return self.is_number and bool(gains_an_axis or getattr(self.parent, "attr", "") in ("T", "reshape"))

    @property
    def _is_divisor(self) -> bool:
        return self.above is not None and self.above.operator is ast.Div and self.parent.right is self.node

    @property
    def is_in_an_exponent(self) -> bool:
        if self.above is None:
            return False
        is_a_call = isinstance(self.parent, ast.Call) and callee(self.parent) in ("pow", "power")
        is_a_power = self.above.operator is ast.Pow or is_a_call
        return (is_a_power and operands_of(self.parent)[-1] is self.node) or self.above.is_in_an_exponent

    @property
    def as_factor(self) -> str:
        """Its text, safe in a product."""
        return self.text if self.operator in (ast.Mult, ast.Div) else held(self.text)

    @property
    def may_reshape(self) -> bool:
        return self.scope.longest_side <= _LONGEST_SIDE

    @property
    def joins_vectors(self) -> bool:
        """Whether an outer product could stand here. That of two matrices would be huge."""
        values = [self.scope.numbers(self.site.source(x)) for x in operands_of(self.node)]
        return all(x is None or x.size <= max(x.shape, default=1) for x in values)

    def fitting(self) -> dict[str, Array]:
        """The values in scope that broadcast to its room; and for a single number, the other single ones."""
        found = {text: x for text, x in self.scope.arrays.items() if _stretches(x.shape, self.room)}
        turned = {f"{text}.T": x.T for text, x in self.scope.arrays.items() if text not in found}
        found |= {text: x for text, x in turned.items() if x.shape == self.room}
        if self.above is None:  # a whole expression may have lost what gave it its shape
            found |= {text: x for text, x in self.scope.arrays.items() if _stretches(self.room, x.shape)}
        if len(self.room) > 2 and 1 in self.room:  # it was given axes, to be broadcast along them
            alike = {text: x for text, x in self.scope.arrays.items() if x.ndim == len(self.room)}
            found |= {text: x for text, x in alike.items() if 1 in x.shape}
        if self.value is not None and not self.value.ndim:
            singles = {text: x for text, x in self.scope.values.items() if not x.ndim}
            found |= {text: x for text, x in singles.items() if x.dtype.kind == "f" or as_a_target(text) > 0}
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

    @property
    def takes_several_arrays(self) -> bool:
        """Whether it calls an activation's function with more than the place of its slope."""
        if not isinstance(self.node, ast.Call) or not ACTIVATION.search(callee(self.node)):
            return False
        values = [self.scope.numbers(self.site.source(x)) for x in self.node.args]
        return sum(x is None or x.ndim > 0 for x in values) > 1

    @cached_property
    def in_a_slope(self) -> bool:
        """Whether it seems to be part of an activation's derivative."""
        node, unit = self.node, self.site.statement.unit
        if isinstance(node, ast.Compare) or (isinstance(node, ast.Call) and ACTIVATION.search(callee(node))):
            return True
        if self.above is not None and self.above.takes_several_arrays:
            return False  # in `relu_backward(dout, z)`, one of them is the incoming gradient
        if self.operator and self.operator not in _PRODUCTS and getattr(node.left, "value", None) == 1:
            # Slopes are factors. `(1 - y) / (1 - p)` comes from a loss.
            return self.above is None or self.above.operator is not ast.Div
        if self.above is None:
            names = f"{unit.owner} {unit.name}"
            return bool(ACTIVATION.search(names)) and not re.search(
                "cost|loss|mse|err|entropy|nll", names, re.IGNORECASE
            )
        return self.above.in_a_slope or any(
            f"1-{self.text}" in re.sub(r"\s|\.0?\b", "", x) for x in [self.above.text]
        )


def _stretches(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return len(shape) <= len(to) and all(n in (1, k) for n, k in zip(shape[::-1], to[::-1], strict=False))


def holes(site: Site, scope: Scope) -> Iterator[Hole]:
    def inside(hole: Hole) -> Iterator[Hole]:
        node = hole.node
        if isinstance(node, ast.Call) and not scope.may_edit(node):
            return
        yield from () if isinstance(node, ast.Slice | ast.Starred) else [hole]
        for part in operands_of(node):
            yield from inside(Hole(site, scope, part, hole))

    return inside(Hole(site, scope, site.node, None))


def operands_of(node: Any) -> list[ast.expr]:
    if isinstance(node, ast.Call):
        receiver = [node.func.value] if isinstance(node.func, ast.Attribute) else []
        return [*receiver, *node.args, *(keyword.value for keyword in node.keywords if keyword.arg != "out")]
    children = () if isinstance(node, ast.JoinedStr) else ast.iter_child_nodes(node)
    return [x for x in children if isinstance(x, ast.expr) and not isinstance(x, SCOPES)]


def is_negated(node: Any) -> bool:
    return isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub)


def is_reference(node: Any) -> bool:
    return isinstance(node, ast.Name | ast.Subscript) or getattr(node, "attr", "T") != "T"
