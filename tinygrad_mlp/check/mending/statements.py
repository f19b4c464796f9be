"""An edited statement, and the edits that are about a whole one: its operator, its targets and its place."""

import ast
import difflib
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from tinygrad_mlp.check.mending.holes import SIGNS, Change
from tinygrad_mlp.check.mending.parentheses import held, runnable
from tinygrad_mlp.check.mending.repairs import like
from tinygrad_mlp.check.mending.sites import Site, last_word
from tinygrad_mlp.check.spelling import RATE, SETTING, as_a_target
from tinygrad_mlp.usercode.source import Statement

KEPT = "passed_back"
_NUMBER = re.compile(rf"[\d.]+|.*(shape|size|len\().*|(self\.)?({SETTING.pattern})", re.I)


@dataclass(frozen=True, eq=False)
class Edit:
    """`statement` with `text` in its place; or with `moved_to`, further down its block or after its loop."""

    statement: Statement
    text: str
    cost: float
    kind: str
    words: str
    moved_to: Statement | None = None
    along: tuple[Statement, ...] = ()  # the next statements, which are moved with it
    doubt: float = 0  # that it will pass, which makes it wait longer than it costs
    is_promising: bool = False  # whether it turns the value into a true gradient
    leans: bool = False  # whether the code then passes on the person's data, and fails on other data
    constant: tuple[str, float, str] | None = None  # a number that it raises by 1, between its texts
    prepared: tuple[Statement, str] | None = None  # an earlier statement, and a new one to follow it
    returned: Statement | None = None  # a later `return`, whose value is worked out before the statement
    origin: tuple[Any, int, Change] | None = None  # the suspect, the number of its hole, and what goes there

    def with_constant(self, right: float) -> "Edit":
        """With another number in place of its `constant`."""
        assert self.constant and self.origin
        (before, old, after), (suspect, hole, change) = self.constant, self.origin
        new, kind = like(old, right), "sign" if right == -old else self.kind
        origin = suspect, hole, change._replace(new=new, kind=kind, number=right)
        words = f"`{old}` was written where `{new}` belongs"
        return replace(
            self, text=before + held(new) + after, kind=kind, words=words, constant=None, origin=origin
        )

    @property
    def lines(self) -> range:
        """Those that are shown with it."""
        ends = [s.node for s in (self.statement, self.moved_to, self.returned, *self.along) if s]
        return range(self.statement.line, max(node.end_lineno for node in ends) + 1)

    def clashes_with(self, other: "Edit") -> bool:
        """Whether one moves the other's statement, or both move something over the same lines."""
        moving = [edit for edit in (self, other) if edit.moved_to or edit.returned]
        if not moving or self.statement.unit is not other.statement.unit:
            return False
        if len(moving) == 2:
            return bool(set(self.lines) & set(other.lines))
        return not self.texts.keys().isdisjoint(other.texts)

    @property
    def texts(self) -> dict[Statement, str]:
        text = runnable(self.text)
        if self.returned:
            early = self.returned.text.replace("return", f"{KEPT} =", 1)
            return {self.statement: early, self.statement.later()[0]: text, self.returned: f"return {KEPT}"}
        if self.prepared:
            return {self.statement: text, self.prepared[0].later()[0]: self.prepared[1]}
        if not self.moved_to:
            return {self.statement: text}
        moved = "; ".join([text, *(statement.text for statement in self.along)])
        return dict.fromkeys([self.statement, *self.along], "pass") | {self.moved_to: f"if True: {moved}"}


def texts_of(edits: Iterable[Edit]) -> dict[Statement, str]:
    return {statement: text for edit in edits for statement, text in edit.texts.items()}


def of_the_statement(site: Site) -> Iterator[Edit]:
    statement, tree, text = site.statement, site.tree, site.text
    if isinstance(tree, ast.Expr) and "clip(" in text and not statement.is_header:
        yield Edit(statement, "pass", 0.4, "clipping", f"the gradient is clipped, in `{text}`")
    if not isinstance(tree, ast.Assign | ast.AugAssign):
        return
    target = site.target
    name, gap = site.source(target), slice(site.span(target)[1], site.span(tree.value)[0])
    was = SIGNS.get(type(getattr(tree, "op", None)), "") + "="  # type: ignore[arg-type]
    of_a_factor = "scale" if _NUMBER.fullmatch(site.source(tree.value)) else "derivative"
    for sign in ("=", "+=", "-=", "*=", "/=") if not isinstance(target, ast.Tuple) else ():
        kinds = {"+=-=": "sign", "-=+=": "sign", "*=/=": of_a_factor, "/=*=": of_a_factor}
        kind = kinds.get(was + sign, "missing-path")
        words = f"`{name}` is overwritten with `=` where `{sign}` belongs" if was == "=" else None
        new = text[: gap.start] + text[gap].replace(was, sign, 1) + text[gap.stop :]
        if sign != was:
            cost = 0.9 if kind != "missing-path" or "+=" in (was, sign) else 1.1
            cost += 0.1 * (sign == "-=" and not any(map(RATE.fullmatch, re.findall(r"\w+", text))))
            yield Edit(statement, new, cost, kind, words or f"`{was}` was written where `{sign}` belongs")
    yield from as_a_copy(site, 1.3)
    yield from _swaps(site)
    yield from _swapped_counters(site)
    yield from _for_each_example(site, name, text[gap.start :])
    if was in ("+=", "-=") and isinstance(target, ast.Subscript):
        index = site.source(target.slice)
        parts = (
            site.source(target.value),
            f"np.s_[{index}]" if ":" in index else held(index),
            site.source(tree.value),
        )
        new = f"np.{'add' if was == '+=' else 'subtract'}.at({', '.join(parts)})"
        yield Edit(
            statement,
            new,
            1.4,
            "missing-path",
            f"an index that occurs twice gets only one share from `{was}`",
        )
    if was != "=" or name in site.source(tree.value) or isinstance(target, ast.Subscript):
        kind = "scale" if was in ("*=", "/=") else "missing-path"
        yield Edit(statement, "pass", 1.35, kind, f"the step `{text}` does not belong")


def as_a_copy(site: Site, cost: float) -> Iterator[Edit]:
    value = site.tree.value
    if isinstance(site.tree, ast.Assign) and last_word(value) and not isinstance(value, ast.Constant):
        name, other = site.source(site.target), site.source(value)
        words = f"`{name}` is no copy of `{other}`, so a change in place reaches both"
        yield Edit(site.statement, f"{site.text}.copy()", cost, "wrong-operand", words)


def _swaps(site: Site) -> Iterator[Edit]:
    """Of two indices, or of two targets."""
    text, indices = site.text, [x.slice for x in ast.walk(site.tree) if isinstance(x, ast.Subscript)]
    for items in [site.target, *indices]:
        for a, b in itertools.combinations(getattr(items, "elts", ()), 2):
            (i, j), (k, l) = site.span(a), site.span(b)
            are_places = items is not site.target or "unravel_index" in text
            cost = 0.85 if are_places and type(a) is type(b) and isinstance(a, ast.Name | ast.BinOp) else 1.6
            new = text[:i] + text[k:l] + text[j:k] + text[i:j] + text[l:]
            words = f"`{text[i:j]}` and `{text[k:l]}` change places"
            kind = "axis" if ":" in (text[i:j], text[k:l]) else "transpose"
            if new != text:
                yield Edit(site.statement, new, cost, kind if are_places else "wrong-operand", words)


def _swapped_counters(site: Site) -> Iterator[Edit]:
    """`W[i][j]` for `W[j][i]`, and `w[i * n + j]` for `w[j * n + i]`."""
    loops = [x for x in ast.walk(site.statement.unit.function) if isinstance(x, ast.For | ast.comprehension)]
    counters = {x.target.id for x in loops if isinstance(x.target, ast.Name)}
    for node in [
        x for x in ast.walk(site.tree) if isinstance(x, ast.Subscript) and "," not in site.source(x)
    ]:
        old, (start, end) = site.source(node), site.span(node)
        if len(pair := sorted(counters.intersection(re.findall(r"\w+", old)))) == 2:
            other = dict(zip(pair, pair[::-1], strict=True))
            new = "".join(other.get(token, token) for token in re.split(r"(\w+)", old))
            words = f"`{pair[0]}` and `{pair[1]}` change places, in `{old}`"
            yield Edit(site.statement, site.text[:start] + new + site.text[end:], 0.9, "transpose", words)


def _for_each_example(site: Site, name: str, rest: str) -> Iterator[Edit]:
    """`P[:, y] -= 1` and `P -= 1`, where each row has an entry of its own."""
    kind = "softmax" if re.fullmatch(r" *-?= *1\.?0?", rest) else "axis"
    words = f"`{name}` is more than one entry for each example"
    if columns := re.search(r"\[(?::,\s*)?([\w.]+(?:\(.*\))?)\]$", name):
        picks = [f"{name[: columns.start()]}[range(len({columns[1]})), {columns[1]}]"]
    else:
        arguments = site.statement.unit.function.args.args if re.fullmatch(r" *-= *1\.?0?", rest) else ()
        targets = [x.arg for x in arguments if as_a_target(x.arg) > 0]
        picks = [f"{name}[{index}]" for y in targets for index in (y, f"range(len({y})), {y}")]
    yield from (Edit(site.statement, pick + rest, 1.3, kind, words) for pick in picks)


def other_targets(site: Site) -> Iterator[Edit]:
    """A result that nothing reads may have been meant for another variable of a like name."""
    if not isinstance(site.tree, ast.Assign) or not isinstance(site.target, ast.Name | ast.Attribute):
        return
    name, nodes = site.source(site.target), site.statement.unit.nodes
    references = [(ast.unparse(x), type(x.ctx)) for x in nodes if isinstance(x, ast.Name | ast.Attribute)]
    for other, use in dict.fromkeys(references) if (name, ast.Load) not in references else ():
        if (
            use is ast.Store
            and (other, ast.Load) in references
            and difflib.SequenceMatcher(None, name, other).ratio() > 0.6
        ):
            words = f"the result goes to `{name}`, which nothing here reads, and not to `{other}`"
            yield Edit(site.statement, site.text.replace(name, other, 1), 1.6, "wrong-operand", words)
