"""The parts of what `hand` returns, and which of them are no gradients."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.autograd import tree
from tinygrad_mlp.check.claims import Array, is_numeric
from tinygrad_mlp.check.spelling import DATA, LOSS, SETTING, spelling
from tinygrad_mlp.explain.recorded import Entry, Path, holds_floats
from tinygrad_mlp.usercode.state import is_table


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
    whole: Part, variables: Mapping[int, str], forward: list[Array], parameters: list[Entry], value: Array
) -> Part:
    """Beside what it names as gradients, a function may return its output, a state or an accuracy."""
    items = whole.inside(variables)
    others = [part for part in items if not _is_named_as_a_gradient(part, variables)]
    weights = [e for e in parameters if holds_floats(e.value) and np.ndim(e.value)]
    without = [e for e in parameters if holds_floats(e.value) and not any(is_about(x, e) for x in items)]
    left = [e for e in without if np.ndim(e.value)]
    shapes = {np.shape(e.value) for e in left if spelling(e.path).is_a_weight or len(left) == len(weights)}

    losses = [part for part in items if part.label and LOSS.fullmatch(str(part.label[0]))]
    the_loss = max(losses, key=lambda part: np.array_equal(part.value, value), default=None)

    def is_an_output(part: Part) -> bool:
        leaves = [leaf.value for leaf in part.leaves()]
        if part.value is None or part is the_loss:
            return False
        is_of_the_forward = any(_is_among(x, forward) for x in leaves if np.size(x) > 1 or part.label)
        if is_of_the_forward or not all(map(is_numeric, leaves)):
            return True
        if not part.label:  # as an accuracy is, which is worked out in the `return`
            return (
                is_numeric(part.value)
                and np.size(part.value) == 1
                and not np.array_equal(part.value, value)
                and not any(map(_may_be_trained, without))
            )
        is_a_misfit = not any(np.shape(x) in shapes for x in leaves)
        return is_a_misfit and not any(is_about(part, e) for e in parameters)

    kept = [part for part in items if not any(part is other and is_an_output(part) for other in others)]
    if not isinstance(whole.value, tuple | list) or len(items) in (len(kept), len(others)):
        return whole
    return _Gathered(tuple(kept)) if len(kept) > 1 else kept[0]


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


def _is_named_as_a_gradient(part: Part, variables: Mapping[int, str]) -> bool:
    labels = [spelling(x.label) for x in [part, *part.inside(variables)]]
    return any(said.stems != said.words for said in labels)


def _may_be_trained(entry: Entry) -> bool:
    """A default of a function, such as a margin, is not."""
    return not (DATA.fullmatch(entry.name) or SETTING.fullmatch(entry.name) or "()[" in entry.name)


def _is_among(x: Any, values: list[Array]) -> bool:
    return bool(np.any(x)) and any(np.array_equal(x, value) for value in values)


def is_about(leaf: Part, entry: Entry) -> bool:
    said = spelling(leaf.label)
    return bool(said.stems) and any(said.is_about(spelling(entry.path[i:])) for i in range(len(entry.path)))
