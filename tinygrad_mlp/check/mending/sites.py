"""The expressions of a program at which a mistake could be made, and how to watch them as they run."""

import ast
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tinygrad_mlp.check.claims import Array
from tinygrad_mlp.check.spelling import INCOMING, spelling
from tinygrad_mlp.usercode.effects import callee, only_computes
from tinygrad_mlp.usercode.source import Program, Statement, call

_COMPREHENSIONS = (ast.ListComp, ast.GeneratorExp, ast.DictComp)
SCOPES = (*_COMPREHENSIONS, ast.SetComp, ast.Lambda)  # what is inside them has variables of its own


@dataclass(eq=False)
class Site:
    """The expression `node` in `tree`, which was parsed from `text`: the statement as it now stands."""

    statement: Statement
    text: str
    tree: Any
    node: ast.expr
    number: int
    _spans: dict[ast.AST, tuple[int, int]] = field(default_factory=dict)

    def span(self, node: Any) -> tuple[int, int]:
        if node not in self._spans:
            self._spans[node] = (
                self._offset(node.lineno, node.col_offset),
                self._offset(node.end_lineno, node.end_col_offset),
            )
        return self._spans[node]

    def _offset(self, line: int, column: int) -> int:
        """The parser counts bytes."""
        lines = self.text.split("\n")
        return sum(len(earlier) + 1 for earlier in lines[: line - 1]) + len(
            lines[line - 1].encode()[:column].decode()
        )

    def source(self, node: Any) -> str:
        return self.text[slice(*self.span(node))]

    @property
    def target(self) -> Any:
        """What the statement assigns to, if anything."""
        return _targets(self.tree)[0]

    @cached_property
    def name(self) -> str:
        """What its value is stored as: `dW` for `self.dW = ...`, `grads["dW"] = ...` and `{"dW": ...}`."""
        value, target = getattr(self.tree, "value", None), self.target
        places = [
            (value, target),
            *zip(getattr(value, "elts", ()), getattr(target, "elts", ()), strict=False),
        ]
        places += [(value.elts[0], target)] if isinstance(value, ast.List) and len(value.elts) == 1 else []
        for table in (x for x in ast.walk(self.tree) if isinstance(x, ast.Dict)):
            places += zip(table.values, table.keys, strict=True)
        return next((last_word(place) for node, place in places if node is self.node and place), "")

    @property
    def adds_up_a_gradient(self) -> bool:
        """As `dW += ...` does, which is spelled like an update."""
        said = spelling((last_word(self.target),))
        return said.stems != said.words

    @cached_property
    def is_named_for_a_gradient(self) -> bool:
        return bool(INCOMING.fullmatch(self.name) or re.fullmatch(r"d[a-z]\d?", self.name))

    @cached_property
    def picks_entries(self) -> bool:
        """Whether its variable goes on to stand in a slice, as the `start` of `x[start:end]` does."""
        indices = [
            part for x in self.statement.unit.nodes if isinstance(x, ast.Slice) for part in ast.walk(x)
        ]
        return any(isinstance(part, ast.Name) and part.id == self.name for part in indices)

    def as_a_slope(self, x: Array) -> Array:
        """Its value; but the mask of `dZ[mask] = 0` says where the slope is not."""
        is_the_mask = isinstance(self.target, ast.Subscript) and self.node is _index_of(self.target)
        zeroes = is_the_mask and getattr(self.tree.value, "value", 1) == 0
        return ~x if zeroes and x.dtype == bool else x

    @property
    def is_written_into(self) -> bool:
        return self.node is getattr(self.target, "value", None)

    @property
    def is_value(self) -> bool:
        """Whether it is all that the statement assigns or returns."""
        return self.node is getattr(self.tree, "value", None) and not self.statement.is_header


def last_word(node: Any) -> str:
    """`W` for `W`, `self.W`, `W[l]` and `params["W" + str(l)]`; nothing for what is not a reference."""
    if isinstance(node, ast.Subscript):
        keys = [x.value for x in ast.walk(node.slice) if isinstance(getattr(x, "value", None), str)]  # type: ignore[attr-defined]
        return keys[0] if keys else last_word(node.value)
    word = getattr(node, "id", None) or getattr(node, "attr", None) or getattr(node, "value", None)
    return word if isinstance(word, str) and word != "T" else ""


def sites_of(program: Program, statement: Statement) -> list[Site]:
    """None is an argument of a call that is not known only to compute."""
    text, tree = program.text(statement), program.parsed(statement)
    nodes, own = _expressions(statement, tree), {unit.name for unit in program.functions}
    calls = [
        x for x in ast.walk(tree) if isinstance(x, ast.Call) and not only_computes(x) and callee(x) not in own
    ]
    unknown = {part for x in calls for argument in [*x.args, *x.keywords] for part in ast.walk(argument)}
    return [Site(statement, text, tree, node, i) for i, node in enumerate(nodes) if node not in unknown]


def _targets(tree: Any) -> list[Any]:
    return getattr(tree, "targets", None) or [getattr(tree, "target", None)]


def _expressions(statement: Statement, tree: Any) -> list[ast.expr]:
    if getattr(tree, "value", None) is None:
        return []
    targets = _targets(tree)
    unpacked = isinstance(targets[0], ast.Tuple) or (isinstance(tree, ast.Expr) and not statement.is_header)
    if unpacked and isinstance(tree.value, ast.Call):
        roots = [
            *tree.value.args,
            *(keyword.value for keyword in tree.value.keywords if keyword.arg != "out"),
        ]
        has_a_result = isinstance(targets[0], ast.Tuple) or any(x.arg == "out" for x in tree.value.keywords)
        roots += [tree.value] * has_a_result  # for edits of the call itself
    else:
        roots = [tree.value]
    for target in filter(None, targets):
        roots += [_index_of(node) for node in ast.walk(target) if isinstance(node, ast.Subscript)]
        roots += [target.value] if isinstance(target, ast.Subscript) else []
    for node in ast.walk(tree):
        if isinstance(node, _COMPREHENSIONS):
            roots += [node.value if isinstance(node, ast.DictComp) else node.elt, node.generators[0].iter]
        elif isinstance(node, ast.Lambda):
            roots.append(node.body)
    return list(dict.fromkeys(part for root in roots for part in _single_values(root)))


def _index_of(node: ast.Subscript) -> ast.expr:
    """The mask of `x[np.where(mask)]` says as much, and is an array."""
    index = node.slice
    if isinstance(index, ast.Call) and callee(index) in ("where", "nonzero") and len(index.args) == 1:
        return index.args[0]
    return index


def _single_values(node: Any) -> Iterator[ast.expr]:
    if isinstance(node, ast.Tuple | ast.List | ast.Dict | ast.Slice):
        for part in node.values if isinstance(node, ast.Dict) else ast.iter_child_nodes(node):
            yield from _single_values(part) if isinstance(part, ast.expr) else ()
    elif not isinstance(node, (*SCOPES, ast.Starred, ast.Yield)):
        yield node


class _Wrapper(ast.NodeTransformer):
    def __init__(self, hooks: dict[ast.AST, Callable[[Any], Any]]) -> None:
        self.hooks = hooks

    def visit(self, node: Any) -> Any:
        self.generic_visit(node)
        return call(self.hooks[node], node) if node in self.hooks else node


def watched(hooks: dict[Site, Callable[[Any], Any]]) -> dict[Statement, ast.stmt]:
    """The statements of these sites, with each site's value passed through its hook."""
    by_statement: dict[Statement, list[Site]] = {}
    for site in hooks:
        by_statement.setdefault(site.statement, []).append(site)
    trees = {}
    for statement, sites in by_statement.items():
        tree = statement.parsed(sites[0].text)
        nodes = _expressions(statement, tree)
        trees[statement] = _Wrapper({nodes[site.number]: hooks[site] for site in sites}).visit(tree)
    return trees
