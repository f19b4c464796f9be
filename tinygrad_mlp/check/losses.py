"""Which variable or expression of a training loop may be its loss, by how it is called and written."""

import ast
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tinygrad_mlp.check.spelling import LOSS, as_a_target
from tinygrad_mlp.usercode.effects import callee
from tinygrad_mlp.usercode.source import Statement

_PLAINLY = re.compile(r"loss|cost|J|L|mse|objective|nll", re.I)
ERROR = re.compile(r"(?!d_?e|.*(grad|delta|hidden)).*err.*|(?-i:E)(_?tot.*)?|sse", re.I)
_A_PENALTY = re.compile(r"\*\*|square|pow|log|abs|norm|loss|cost|mse")
_SQUARED_ERROR = re.compile(r"err\w*(\[\w+\])* \*\* 2")
_ANOTHER = re.compile(r"val(?!ue)|test|smooth|best|prev|old|min_|last", re.I)
_OF_OTHER_DATA = re.compile(r"(?<![a-z])(val|valid\w*|test|dev)(?![a-z])|[xy](val|test)", re.I)
_OF_A_GRADIENT = re.compile(r"deriv|prime", re.I)  # a function whose `loss` is the slope of one
_SMOOTH = re.compile(
    r"\*\*|square|pow|log\w{0,6}\(|norm\(|maximum|max\(0|softplus|entr|mse|nll"
    r"|(?<![\w.])([\w.]+|\([^()]*\))(\.T)? *(\*|@|\.dot\(|,) *\1(?!\w)"  # a product with itself
)
_DEPTH = 4  # of variables and functions that a loss is followed through
_SHOWING = ("print", "str", "format", "round")


def likely_losses(runs: Mapping[Statement, int], statements: list[Statement]) -> Iterator[str]:
    """Variables that are named like a loss; then what such a one would be given, had its line run.

    `runs` counts how often each statement ran, in the order of their last runs.
    """
    ran = [s.node for s in runs if not _OF_A_GRADIENT.search(s.unit.name) and not _is_signed(s.node)]
    units = {s.unit for s in runs}
    idle = [s.node for s in statements if s.unit in units and s not in runs]
    printed = [node for unit in units for node in unit.outputs]
    repeated = [s.node for s, count in runs.items() if count > 1]
    totals = [node for node in repeated if isinstance(node, ast.AugAssign)]
    for pattern in (_PLAINLY, LOSS, ERROR):
        assigned = [(name, node) for node in ran[::-1] if (name := _loss_assigned(node, pattern))]
        if pattern is ERROR:  # `error = y - out` is none, and nor is the one that is passed back
            assigned.sort(key=lambda pair: not _A_PENALTY.search(ast.unparse(pair[1])))
        # `total = loss + penalty` is the loss, however plain the name of its first term.
        # So is `total += loss`, where `loss` is only that of one example of the batch.
        for name, own in assigned:
            wider = [node for node in ran[::-1] if _adds_to(node, name)]
            wider += totals[::-1] if own in repeated else []
            yield from [*filter(None, (_loss_assigned(node, LOSS) for node in wider)), name]
        for node in [*ran[::-1], *idle, *printed]:
            yield from (text for text in _losses_given(node, pattern) if not _OF_OTHER_DATA.search(text))
    squares = [node for node in ran[::-1] if _SQUARED_ERROR.search(ast.unparse(node))]
    yield from (ast.unparse(target) for node in squares for target in targets_of(node))


def is_a_loss(text: str, statements: list[Statement]) -> bool:
    """Whether it is worked out as one is, and not as a sum of errors or their mean size."""
    texts = {text}
    for _ in range(_DEPTH):
        whole = " ".join(texts)
        words = set(re.findall(r"\w+", whole))
        names = {x for x in words if x == text or LOSS.fullmatch(x) or ERROR.fullmatch(x) or f"{x}(" in whole}
        texts |= {s.text for s in statements if names & {s.unit.name, *map(variable_of, targets_of(s.node))}}
    return any(map(_SMOOTH.search, texts)) or (is_plainly_a_loss(text) and "abs(" not in " ".join(texts))


def is_plainly_a_loss(text: str) -> bool:
    return bool(_PLAINLY.fullmatch(text.removeprefix("self.")))


def variable_of(target: ast.expr) -> str:
    """`W` for `self.W[i]`."""
    return ["", *re.findall(r"\w+", ast.unparse(target).partition("[")[0])][-1]


class Error(NamedTuple):
    """A difference in the code, which may be that of the outputs and the targets."""

    out: str
    y: str
    function: str  # in whose variables it is written; "" for any

    @property
    def losses(self) -> list[str]:
        """The usual ones, whose gradients start from it."""
        out, y, _ = self
        return [
            f"np.sum(({out} - {y})**2) / 2",
            f"-np.sum({y} * np.log({out}))",
            f"-np.sum({y} * np.log({out}) + (1 - {y}) * np.log(1 - {out}))",
        ]


def errors_in(runs: Mapping[Statement, int]) -> list[Error]:
    """Each plain difference, both ways round, the likeliest by its names first.

    One that is taken entry by entry, as `y[i] - out[i]`, stands for that of the wholes.
    """
    found = []
    for statement, count in sorted(runs.items(), key=lambda pair: _is_of_a_loss(pair[0])):
        function = "" if isinstance(statement.node, ast.Return) else statement.unit.name
        for sides in filter(None, map(_sides, ast.walk(statement.node))):
            a, b = map(ast.unparse, sides)
            while count > 1 and _have_one_index(*sides):
                sides = [x.value for x in sides]
                a, b = (f"np.array({ast.unparse(x)})" for x in sides)
            found += [Error(a, b, function), Error(b, a, function)] * (count == 1 or "np.array" in a)
    return sorted(dict.fromkeys(found), key=lambda error: _sound(error.out) - _sound(error.y))


def _is_of_a_loss(statement: Statement) -> bool:
    return bool(LOSS.fullmatch(statement.unit.name) or _loss_assigned(statement.node, LOSS))


def _sides(node: Any) -> list[Any]:
    is_a_call = isinstance(node, ast.Call) and callee(node) == "subtract"
    is_a_difference = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub)
    sides = node.args[:2] if is_a_call else [node.left, node.right] if is_a_difference else []
    return sides if all(map(_is_a_reference, sides)) else []


def _is_a_reference(node: Any) -> bool:
    if isinstance(node, ast.Call):
        return callee(node) in ("reshape", "array", "transpose", "flatten", "ravel")
    return isinstance(node, ast.Name | ast.Attribute | ast.Subscript)


def _sound(text: str) -> int:
    return sum(map(as_a_target, re.findall(r"[A-Za-z_]\w*", text.partition("[")[0])))


def _have_one_index(a: Any, b: Any) -> bool:
    return (
        isinstance(a, ast.Subscript)
        and isinstance(b, ast.Subscript)
        and ast.dump(a.slice) == ast.dump(b.slice)
    )


def targets_of(node: Any) -> list[Any]:
    whole = getattr(node, "targets", [node.target] if hasattr(node, "target") else [])
    return [part for target in whole for part in getattr(target, "elts", [target])]


def _is_signed(node: Any) -> bool:
    """Whether it gives an `error` a plain difference, a derivative or a list for them, which no loss is."""
    value = getattr(node, "value", None)
    is_a_difference = isinstance(getattr(value, "op", None), ast.Sub) and not _A_PENALTY.search(
        ast.unparse(node)
    )
    is_a_slope = isinstance(value, ast.Call) and bool(re.search("deriv|prime|grad|back", callee(value), re.I))
    is_no_loss = is_a_difference or is_a_slope or isinstance(value, ast.List)
    return is_no_loss and _loss_assigned(node, ERROR) is not None


def _is_named(node: Any, pattern: re.Pattern[str]) -> bool:
    while isinstance(node, ast.Subscript):
        node = node.slice if isinstance(getattr(node.slice, "value", None), str) else node.value
    name = getattr(node, "id", None) or getattr(node, "attr", None) or str(getattr(node, "value", ""))
    return bool(pattern.fullmatch(name)) and not _ANOTHER.search(name)


def _loss_assigned(node: Any, pattern: re.Pattern[str]) -> str | None:
    return next((ast.unparse(target) for target in targets_of(node) if _is_named(target, pattern)), None)


def _adds_to(node: Any, name: str) -> bool:
    value = node.value if isinstance(node, ast.Assign) else None
    is_sum = isinstance(value, ast.BinOp) and isinstance(value.op, ast.Add)
    terms = [ast.unparse(side) for side in (value.left, value.right)] if is_sum and value else []  # type: ignore[attr-defined]
    return name in terms and ast.unparse(node.targets[0]) not in terms


def _losses_given(node: Any, pattern: re.Pattern[str]) -> Iterator[str]:
    """What is assigned or appended to something named like a loss, or printed after such a word."""
    value = getattr(node, "value", None)
    if isinstance(node, ast.Assign) and _is_named(node.targets[0], pattern):
        yield ast.unparse(node.value)
    elif (
        isinstance(value, ast.Call)
        and callee(value) == "append"
        and _is_named(vars(value.func)["value"], pattern)
    ):
        yield ast.unparse(value.args[0])
    elif isinstance(value, ast.Call) and callee(value) == "print":
        texts = [x.value for x in ast.walk(value) if isinstance(x, ast.Constant) and isinstance(x.value, str)]
        if any(map(pattern.fullmatch, re.findall(r"[A-Za-z]{2,}", " ".join(texts)))):
            calls = [x for x in ast.walk(value) if isinstance(x, ast.Call) and callee(x) not in _SHOWING]
            # A mean absolute error is printed to be looked at, and seldom differentiated.
            yield from (text for text in map(ast.unparse, calls[:1]) if "abs(" not in text)
