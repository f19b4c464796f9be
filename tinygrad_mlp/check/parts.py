"""The parts of what `hand` returns, and which of them are no gradients."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.autograd import tree
from tinygrad_mlp.check.claims import Array, is_numeric
from tinygrad_mlp.check.spelling import DATA, LOSS, SETTING, as_a_target, spelling
from tinygrad_mlp.explain.recorded import Entry, Path, holds_floats
from tinygrad_mlp.usercode.state import is_table

_GRADIENT = re.compile(
    r"d_?[A-Z_]\w*|d[a-z]\d*|d(out|in|theta|param|weight|bias)\w*|g[A-Z_]\w*|(?i:.*(grad|deriv|nabla|delta).*)"
)
_PLAINLY_A_LOSS = re.compile(r"(?!d_?(loss|cost)|.*(grad|deriv))(.*(loss|cost).*|J|L|objective)", re.I)


class Part(NamedTuple):
    """Something that `hand` returned, where it stands in the result, and what their code calls it."""

    value: Any
    path: Path
    label: Path = ()

    @staticmethod
    def of(result: Any, variables: Mapping[int, str]) -> "Part":
        return Part(
            result, ("returned",), () if isinstance(result, tuple | dict) else _label(result, variables)
        )

    @property
    def is_called_a_gradient(self) -> bool:
        return bool(self.label and _GRADIENT.fullmatch(str(self.label[0])))

    def inside(self, variables: Mapping[int, str] = {}) -> list["Part"]:
        if not isinstance(self.value, dict | list | tuple):
            return []
        keys = getattr(self.value, "_fields", None) or [key for key, _ in tree.entries(self.value)]
        found = []
        for key, (_, x) in zip(keys, tree.entries(self.value), strict=True):
            # A place in the outermost tuple says less than the variable that was put there.
            label = (*self.label, key) if self.label or isinstance(key, str) else ()
            found.append(Part(x, (*self.path, key), label or _label(x, variables)))
        return found

    def leaves(self, variables: Mapping[int, str] = {}) -> list["Part"]:
        if isinstance(self.value, dict | list | tuple) and not is_table(self.value):
            return [leaf for part in self.inside(variables) for leaf in part.leaves(variables)]
        return [] if self.value is None or isinstance(self.value, bool) else [self]


def _label(x: Any, variables: Mapping[int, str]) -> Path:
    return (variables[id(x)],) if id(x) in variables else ()


class _Gathered(Part):
    """Some parts of the result, as if they were all of it."""

    def __new__(cls, items: Any) -> "_Gathered":
        return super().__new__(cls, items, ())

    def inside(self, variables: Mapping[int, str] = {}) -> list[Part]:
        return [part for _, part in tree.entries(self.value)]


def without_outputs(
    whole: Part,
    variables: Mapping[int, str],
    forward: list[Array] | None,
    parameters: list[Entry],
    value: Array,
) -> Part:
    """Beside parts that are named after parameters, a function may return its output, a state or an accuracy.

    Another part stays only if some parameter that is left could own it. `forward` is None for a layer.
    """
    items = whole.inside(variables)
    owned = {id(part): [e for e in parameters if _is_named_after(part, e, variables)] for part in items}
    named = [part for part in items if owned[id(part)] or _is_all_gradients(part)]
    left = [
        e for e in parameters if _may_be_trained(e) and not any(e is x for own in owned.values() for x in own)
    ]
    left = [] if any(map(_is_all_gradients, items)) and forward is not None else left
    the_loss = _the_loss(items, value)

    def stays(part: Part) -> bool:
        leaves = [leaf.value for leaf in part.leaves() if not isinstance(leaf.value, type)]
        if part.value is None or part is the_loss or any(part is other for other in named):
            return True
        is_marked = part.is_called_a_gradient
        if not all(map(is_numeric, leaves)):
            return False
        if not is_marked and any(_is_among(x, forward or []) for x in leaves):
            return False
        if forward is None and sum(map(np.size, leaves)) > 1:
            return True
        shapes = set(map(np.shape, leaves))
        if is_marked or not part.label:
            arrays = [e for e in left if np.ndim(e.value)]
            fits = not is_marked and any(np.shape(e.value) in shapes for e in arrays)
            may_fit = is_marked and any(
                not DATA.fullmatch(e.name) for e in (left if shapes == {()} else arrays)
            )
            return fits or may_fit or any(spelling(e.path).is_a_weight for e in left)
        return any(spelling(e.path).is_a_weight and np.shape(e.value) in shapes for e in left)

    has_names = named or any(x.is_called_a_gradient for x in whole.leaves(variables))
    # Without names to go by, a whole number beside a container of arrays is still a count.
    has_a_container = any(part.inside() for part in items)
    kept = [x for x in items if (stays(x) if has_names else type(x.value) is not int or not has_a_container)]
    if not isinstance(whole.value, tuple | list) or len(kept) == len(items):
        return whole
    return _Gathered(tuple(kept)) if len(kept) > 1 else kept[0]


def _is_named_after(part: Part, entry: Entry, variables: Mapping[int, str]) -> bool:
    """As `dW` and `W_new` are after `W`, and `new_params` after all that is in `params`."""
    words = str(part.label[0]).split("_") if part.label else []
    is_the_targets = as_a_target(entry.name) > 0  # an output may be called `y` too
    return not is_the_targets and (
        entry.path[0] in words or any(is_about(x, entry) for x in part.leaves(variables))
    )


def _the_loss(items: list[Part], value: Array) -> Part | None:
    """One that has the loss's value, or is plainly called one. An `entropy` or an `rmse` may be another."""
    single = [part for part in items if is_numeric(part.value) and np.size(part.value) == 1 == value.size]
    equal = [part for part in single if value.any() and np.allclose(part.value, value, 1e-6, 0)]
    plain = [part for part in single if part.label and _PLAINLY_A_LOSS.fullmatch(str(part.label[0]))]
    first = [part for part in single[:1] if part is items[0] and not part.label]
    return next(iter([*equal, *plain, *first]), None)


def with_and_without_a_loss(
    whole: Part, variables: Mapping[int, str], arguments: list[Entry], value: Array
) -> list[tuple[Part, Path | None]]:
    """The result as it is, or without the loss that it also holds."""
    items = whole.inside(variables)
    single = [part for part in items if is_numeric(part.value) and np.size(part.value) == 1 == value.size]
    named = [part for part in single if part.label and LOSS.fullmatch(str(part.label[0]))]
    equal = [part for part in single if value.any() and np.allclose(part.value, value, 1e-6, 0)]
    # A first number that nothing marks is a loss, unless it could be the gradient of a single number.
    could_be_one = any(np.size(e.value) == 1 and holds_floats(e.value) for e in arguments[:1])
    is_apart = len(single) < len(items) and not could_be_one
    unnamed = [part for part in single[:1] if part is items[0] and not part.label and is_apart]
    if len(items) < 2 or not (losses := named or equal or unnamed):
        return [(whole, None)]
    rest = [part for part in items if part is not losses[0]]
    if isinstance(whole.value, dict):
        without: Part = _Gathered({part.path[-1]: part for part in rest})
    else:
        without = rest[0] if len(rest) == 1 else _Gathered(tuple(rest))
    return [(without, losses[0].path)] if named else [(without, losses[0].path), (whole, None)]


def _is_all_gradients(part: Part) -> bool:
    """Whether it is called `grads`, or the like."""
    said = spelling(part.label[:1])
    return (
        bool(said.words) and not said.stems and bool(re.search("grad|deriv|nabla", str(part.label[0]), re.I))
    )


def _may_be_trained(entry: Entry) -> bool:
    """The targets are not, nor a setting, nor a function's default such as a margin."""
    is_a_setting = not np.ndim(entry.value) and (SETTING.fullmatch(entry.name) or "()[" in entry.name)
    return holds_floats(entry.value) and not is_a_setting and as_a_target(entry.name) <= 0


def _is_among(x: Any, values: list[Array]) -> bool:
    return bool(np.any(x)) and any(np.array_equal(x, value) for value in values)


def is_about(leaf: Part, entry: Entry) -> bool:
    said = spelling(leaf.label)
    return bool(said.stems) and any(said.is_about(spelling(entry.path[i:])) for i in range(len(entry.path)))
