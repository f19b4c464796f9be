"""Weights that the loss reads and the code leaves as they are, which right gradients of the rest hide."""

import ast
import re
from collections.abc import Iterable

import numpy as np

from tinygrad_mlp.check import notes
from tinygrad_mlp.check.claims import Source
from tinygrad_mlp.check.pair import Pair
from tinygrad_mlp.check.report import listed
from tinygrad_mlp.check.spelling import DATA, spelling
from tinygrad_mlp.explain.recorded import Entry, Path
from tinygrad_mlp.usercode.names import Assignment

_OF_A_LAYER = re.compile(r"[wb]([h-kouxy]{1,2}|in|out|hid|hidden)\d*", re.I)
_OF_THE_LOSS = frozenset({"sample", "samples", "class", "loss", "pos", "true", "old", "init", "initial"})


def why_not_all(pair: Pair, sources: list[Source], left: list[Entry]) -> str | None:
    """Why right gradients at `sources` are no pass, if the entries that are `left` say so."""
    left = [e for e in left if e.name in pair.held and not _is_frozen(pair.held[e.name].value)]
    checked = [pair.entries[source.name].path for source in sources if source.name in pair.held]
    if skipped := [e.name for e in left if any(_is_beside(e.path, path) for path in checked)]:
        return notes.SKIPPED.format(listed(skipped))
    trains = any(source.is_update and source.name in pair.held for source in sources)
    views = pair.views_among(pair.held)
    untrained = [e.name for e in left if trains and e.name not in views and _is_a_weight(pair, e)]
    return notes.UNTRAINED.format(listed(untrained)) if untrained else None


def _is_frozen(value: object) -> bool:
    return isinstance(value, np.ndarray) and not value.flags.writeable


def _is_beside(path: Path, other: Path) -> bool:
    """Whether they are in one list, or the other is its bias."""
    own, others = spelling(path[-1:]), spelling(other[-1:])
    is_its_bias = own.stems == {"w"} and others == (frozenset("b"), own.numbers)
    return path[:-1] == other[:-1] and (type(path[-1]) is int or is_its_bias)


def _word(entry: Entry) -> str:
    return next((key for key in entry.path[::-1] if isinstance(key, str)), "")


def _is_a_weight(pair: Pair, entry: Entry) -> bool:
    """A `bias` of ones is an input. A number may be a setting, unless a function takes its gradient."""
    own, value = spelling((_word(entry),)), pair.held[entry.name].value
    if isinstance(value, float):
        functions = [node for unit in pair.program.functions for node in ast.walk(unit.function.args)]
        names = [spelling((x.arg,)) for x in functions if isinstance(x, ast.arg)]
        return any(x.stems and x.is_gradient_of(own) for x in names)
    is_named = (own.is_a_weight and own.stems.isdisjoint(_OF_THE_LOSS)) or _OF_A_LAYER.fullmatch(_word(entry))
    return bool(is_named and np.ndim(value) and np.any(entry.value != 1))


def has_an_unused_step(pair: Pair, entry: Entry, assignments: Iterable[Assignment]) -> bool:
    """Whether a variable that nothing reads holds its gradient, or what it would be after a step."""
    word, old = _word(entry), entry.value

    def is_read(name: str) -> bool:
        nodes = (x for unit in pair.program.functions for x in unit.nodes if isinstance(x, ast.Name))
        return any(x.id == name and isinstance(x.ctx, ast.Load) for x in nodes)

    def is_its_step(assigned: Assignment) -> bool:
        said, value = spelling((assigned.name,)), getattr(assigned.statement.node, "value", None)
        if said.stems and said.is_gradient_of(spelling((word,))):
            return True
        is_a_sum = isinstance(getattr(value, "op", None), ast.Add | ast.Sub)
        is_near = 0 < np.linalg.norm(assigned.value - old) < 0.5 * np.linalg.norm(old)
        return bool(is_a_sum and is_near and word in re.findall(r"\w+", ast.unparse(vars(value)["left"])))

    arrays = [x for x in assignments if isinstance(x.value, np.ndarray) and x.value.shape == np.shape(old)]
    variables = [x for x in arrays if x.statement.text.startswith(x.name)]
    return not DATA.fullmatch(word) and any(not is_read(x.name) and is_its_step(x) for x in variables)
