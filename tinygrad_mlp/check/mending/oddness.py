"""How odd the person's code is once it is mended. Several places may take a mend, and this tells them apart.

In code that is right, each variable holds something with a meaning, each step does something, and things are
called what they are.
"""

import ast
import itertools
import re
from collections import Counter, defaultdict
from functools import partial
from typing import Any

from tinygrad_mlp.check.claims import Array
from tinygrad_mlp.check.mending.judge import Judge
from tinygrad_mlp.check.mending.known import DELTA, ERROR, Known
from tinygrad_mlp.check.mending.scope import numbers_of
from tinygrad_mlp.check.mending.sites import Site, last_word, sites_of, watched
from tinygrad_mlp.check.spelling import spelling
from tinygrad_mlp.check.updates import is_a_step

_SAMPLES = 3  # of a site's values
_ACTIVATED = {"a", "al", "act", "hat", "yhat"}  # so `dA` does not yet hold the activation's slope
_A_LINK = re.compile(r"d\w+_d\w+")  # of the chain rule, as `dL_dz`

# `a * (a - 1)` and `a**2 - 1`
_TURNED_SLOPE = re.compile(r"([\w.]+(?:\(.*?\)|\[.*?\])*)\*\(+\1-1\.?0?\)|\*\*2\)?-1\.?0?(?![\d.])")

# In the unit of the edits' own costs. Rounded from a fit to which of several passing fixes undid a planted
# mistake, but for "misnamed", "negated", "rescaled", "scaled" and "turned slope", which are set by hand.
_COSTS = {
    "meaningless": 0.5,
    "transposed": 0.5,
    "idle": 0.6,
    "turned slope": 1.0,
    "one": 0.4,
    "scaled": 0.2,
    "misnamed": 0.5,
    "negated": 0.15,
    "rescaled": 0.25,
    "well named": -0.35,
    "an echo": -0.2,
}


def oddness(judge: Judge) -> float:
    """Of the code as it now stands."""
    return sum(_COSTS[name] * count for name, count in _oddities(judge).items())


def _oddities(judge: Judge) -> Counter[str]:
    program, updates = judge.pair.program, judge.reading.updates
    every = [site for statement in program.statements for site in sites_of(program, statement)]
    values: dict[Site, list[Array]] = defaultdict(list)
    in_order: list[tuple[Site, Array]] = []

    def note(site: Site, value: Any) -> Any:
        if len(values[site]) < _SAMPLES and (x := numbers_of(value)) is not None:
            values[site].append(x.copy())
            in_order.append((site, values[site][-1]))
        return value

    with program.changed(
        watched({site: partial(note, site) for site in every if site.is_value or site.name})
    ):
        judge.attempt(judge.claims)
    found: Counter[str] = Counter(rescaled=_changes_of_scale(in_order, judge))
    texts = [re.sub(r"\s", "", program.text(statement)) for statement in program.statements]
    found["turned slope"] = sum(len(_TURNED_SLOPE.findall(text)) for text in texts)
    for site, seen in values.items():
        found.update({"idle": _is_idle(site), "an echo": _is_an_echo(site)} if seen else {})
        is_an_update = site.statement in updates if updates else is_a_step(site.tree)
        for x in seen:
            found.update(dict.fromkeys(_of_a_value(site, x, judge.known, is_an_update), 1 / len(seen)))
    found["negated"] = min(found["negated"], 1)  # a habit, however many values have it
    if judge.reading.fits_the_step(judge.pair):  # then no scale is the true one
        del found["scaled"]
    return found


def _changes_of_scale(values: list[tuple[Site, Array]], judge: Judge) -> int:
    """People keep the gradients that they pass back at one scale, and those of the weights at one."""
    weights = {claim.name for claim in judge.truth.claims if not claim.intermediate}
    scales: dict[bool, list[str]] = {True: [], False: []}
    for site, x in values:
        match = judge.known.gradients.match(x) if x.size > 1 and not is_a_step(site.tree) else None
        if match and not match.is_a_share and not judge.known.is_a_value(x):
            scales[match.names.isdisjoint(weights)].append(f"{abs(match.factor):.5g}")
    return sum(a != b for a, b in itertools.pairwise(scales[True])) + len(set(scales[False]))


def _of_a_value(site: Site, x: Array, known: Known, is_an_update: bool) -> list[str]:
    if x.size < 2 and not (x.size and x.item() != 1 and _A_LINK.fullmatch(site.name)):
        return ["one"] * bool(x.size and x.item() == 1 and not isinstance(site.node, ast.Constant))
    if x.size == 1:  # only its name says that it should be a known number
        match = known.gradients.match(x)
        is_known = known.is_a_slope(x) or known.is_a_value(x)
        return [] if is_known else ["meaningless"] if not match else ["misnamed"] * (match.factor < 0)
    if x.min() == x.max() or known.is_a_slope(x):
        return []
    if known.is_a_value(x):
        return ["misnamed"] * (site.is_named_for_a_gradient and not known.gradients.match(x))
    if (match := known.gradients.match(x)) is None:
        return ["meaningless"]
    said, names = spelling((site.name,)), [spelling((name,)) for name in match.names]
    is_named = any((said.stems, said.numbers) == (name.stems, name.numbers) for name in names if name.stems)
    is_named |= any(word in site.name.lower() and word in match.names for word in (ERROR, DELTA))
    is_scaled = match.is_scaled and not is_a_step(site.tree)
    is_taken_off = isinstance(getattr(site.tree, "op", None), ast.Sub)
    is_negated = (match.factor < 0) != is_taken_off and not (
        is_an_update or re.search(f"{ERROR}|{DELTA}", site.name.lower())
    )
    marks = {
        "negated": is_negated,
        "scaled": is_scaled,
        "well named": is_named,
        "misnamed": bool(said.stems & _ACTIVATED) and DELTA in match.names and ERROR not in match.names,
        "transposed": match.is_transposed,
    }
    return [mark for mark, holds in marks.items() if holds]


def _is_idle(site: Site) -> bool:
    """`dz = da`, `g * 1` and `x.T.T`; or a function that returns what it is given."""
    text, unit = site.source(site.node), site.statement.unit
    if re.search(r"\* ?\(?(1(\.0?)?|True)(?![\d.]| ?[-/+])|\.T\.T\b", text):
        return True
    if isinstance(site.tree, ast.Return):
        return len(unit.statements) == 1 and text in [x.arg for x in unit.function.args.args]
    node = getattr(site.node, "operand", site.node)  # a sign gives such a step no purpose
    old, new = spelling((last_word(node),)), spelling((site.name,))
    is_a_new_name = isinstance(site.target, ast.Name | ast.Attribute) and isinstance(node, ast.Name)
    # One example's `db = dz` is all there is to it.
    is_a_new_name &= isinstance(site.tree, ast.Assign) and not new.is_a_weight
    is_another = not new.stems & old.stems or all(map(_A_LINK.fullmatch, (last_word(node), site.name)))
    return (is_a_new_name and is_another) or (site.is_value and text == _target_of(site))


def _target_of(site: Site) -> str:
    return site.source(site.target) if isinstance(site.tree, ast.Assign) else ""


def _is_an_echo(site: Site) -> bool:
    """`W2 = params["W2"]`, `Z_prev = layer.Z`, `{"dW": dW}` and `W2 -= lr * dW2`."""
    text, name = site.source(site.node), re.match(r"[A-Za-z]+\d*", site.name)
    words = set(re.findall(r"[A-Za-z]+\d*", text))
    is_plain = not any(isinstance(part, ast.Call) for part in ast.walk(site.node))
    return name is not None and is_plain and bool({name[0], f"d{name[0]}"} & words)
