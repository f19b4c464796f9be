"""The names that a person's code gives to its values, heard as it runs."""

import ast
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tinygrad_mlp.usercode.effects import callee
from tinygrad_mlp.usercode.source import Program, Rewrite, Statement, block, call, embedded


@dataclass(frozen=True, eq=False)
class Assignment:
    """`name` is `W` for `self.W = ...`, `Z1` for `cache["Z1"] = ...` and `a[2]` for `a[l] = ...`."""

    name: str
    value: Any
    statement: Statement
    depth: int  # of the call that made it


Listener = Callable[[Assignment], None]
_listening = threading.local()


def _assigned(statement: Statement, name: str, value: Any) -> None:
    frame, depth = sys._getframe(), 0
    while frame.f_back:
        frame, depth = frame.f_back, depth + 1
    if listener := getattr(_listening, "listener", None):
        listener(Assignment(name, value, statement, depth))


def _stored(statement: Statement, name: str, container: Any, key: Any) -> None:
    if isinstance(container, list | dict) and isinstance(key, int | str):
        _assigned(statement, key if isinstance(key, str) else f"{name}[{key}]", container[key])  # type: ignore[index]
    else:
        _assigned(statement, name, container)


def _loaded(node: ast.expr) -> Any:
    return ast.parse(ast.unparse(node), mode="eval").body


def _reports(statement: Statement, target: Any) -> Iterator[ast.expr]:
    if isinstance(target, ast.Tuple | ast.List):
        yield from (report for part in target.elts for report in _reports(statement, part))
        return
    if any(isinstance(x, ast.Call) and getattr(x.func, "id", "") != "str" for x in ast.walk(target)):
        return  # reading it back would make that call again
    holder = target.value if isinstance(target, ast.Subscript) else target
    if name := getattr(holder, "id", None) or getattr(holder, "attr", None):
        read = _loaded(target)
        where = [embedded(statement), ast.Constant(name)]
        yield (
            call(_assigned, *where, read)
            if holder is target
            else call(_stored, *where, read.value, read.slice)
        )


def telling_names(statement: Statement, tree: Any) -> ast.stmt:
    """The statement, and then a report of each value that it assigned."""
    targets = getattr(tree, "targets", [tree.target] if hasattr(tree, "target") else [])
    reports = [ast.Expr(report) for target in targets for report in _reports(statement, target)]
    return block(tree, *reports) if reports else tree


@contextmanager
def listening(program: Program, listener: Listener, rewrite: Rewrite = telling_names) -> Iterator[None]:
    before, _listening.listener = getattr(_listening, "listener", None), listener
    try:
        with program.rewritten(rewrite):
            yield
    finally:
        _listening.listener = before


def _statements(program: Program, f: Any) -> list[Any]:
    f = getattr(f, "__func__", f)
    return [s.node for unit, own in program.functions.items() if f in own for s in unit.statements]


def _name(node: Any) -> str:
    if isinstance(node, ast.Call) and callee(node) in ("array", "asarray", "stack") and node.args:
        return _name(node.args[0])
    return getattr(node, "id", None) or getattr(node, "attr", "")


def returned_names(program: Program, f: Any, count: int) -> list[str]:
    """The variables in the last `return a, b, c` of `f` with `count` items; "" for an item that is none."""
    values = [node.value for node in _statements(program, f) if isinstance(node, ast.Return)]
    returns = [getattr(value, "elts", [value]) for value in values]
    return list(map(_name, next((items for items in returns[::-1] if len(items) == count), ())))


def last_lines(program: Program, f: Any) -> dict[str, int]:
    """Where each variable of `f` is last assigned."""
    nodes: list[Any] = [node for statement in _statements(program, f) for node in ast.walk(statement)]
    return {_name(node): node.lineno for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)}
