"""A person's functions as statements, and copies of them that are compiled with some statements changed.

Files are only read. A copy lives in memory, and stands in for a function's code inside a `with` block.
"""

import ast
import dis
import itertools
import linecache
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from types import CodeType, FunctionType
from typing import Any

from tinygrad_mlp.usercode.effects import STRIDED, callee, is_output, within_bounds

Rewrite = Callable[["Statement", Any], ast.stmt]  # from a statement and its tree to another tree

TURN = "__turn__"  # the name of a function that is made of some statements of a script

_SIMPLE = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Return, ast.Expr, ast.Assert)
_HEADERS = {ast.For: "iter", ast.If: "test"}
_ARITHMETIC = {dis.opmap["BINARY_OP"], dis.opmap["COMPARE_OP"], dis.opmap["UNARY_NEGATIVE"]}
_TELLING = {*dis.hasname, *dis.haslocal, *dis.hasfree, *dis.hasconst, *_ARITHMETIC} - {
    dis.opmap[name] for name in ("MAKE_CELL", "LOAD_CLOSURE") if name in dis.opmap
}


class Stop(BaseException):
    """Ends a run of the person's code early. Their `except Exception` does not catch it."""


class _Box:
    def __init__(self, value: Any) -> None:
        self.value = value


_boxes: "weakref.WeakValueDictionary[str, _Box]" = weakref.WeakValueDictionary()
_numbers = itertools.count()
_ONE_AT_A_TIME = threading.RLock()


def embedded(value: Any) -> ast.expr:
    """An expression that gives any object, with no name added to the person's module."""
    token = ast.Constant(name := f"<embedded {next(_numbers)}>")
    vars(token)["box"] = _boxes[name] = _Box(value)
    return ast.Attribute(token, "value", ast.Load())


def call(function: Callable[..., Any], *arguments: ast.expr) -> ast.expr:
    return ast.Call(embedded(function), list(arguments), [])


def block(*statements: ast.stmt) -> ast.stmt:
    """Several statements in the place of one."""
    return ast.If(ast.Constant(True), list(statements), [])


def unboxed(code: CodeType) -> CodeType:
    def const(x: Any) -> Any:
        return unboxed(x) if isinstance(x, CodeType) else _boxes.get(x, x) if isinstance(x, str) else x

    return code.replace(co_consts=tuple(map(const, code.co_consts)))


class Clock:
    """Every loop of a copy looks at it, so that no try runs for ever."""

    deadline = float("inf")
    on_turn: Callable[[], None] | None = None

    @classmethod
    def look(cls) -> None:
        if time.perf_counter() > cls.deadline:
            raise Stop
        if cls.on_turn:
            cls.on_turn()

    @classmethod
    @contextmanager
    def calling(cls, on_turn: Callable[[], None] | None) -> Iterator[None]:
        """Call `on_turn` at the start of each turn of each loop."""
        before, cls.on_turn = cls.on_turn, on_turn or cls.on_turn
        try:
            yield
        finally:
            cls.on_turn = before

    @classmethod
    @contextmanager
    def limited(cls, seconds: float) -> Iterator[None]:
        before, cls.deadline = cls.deadline, min(cls.deadline, time.perf_counter() + seconds)
        try:
            yield
        finally:
            cls.deadline = before


@dataclass(eq=False)
class Statement:
    """A simple statement, or the expression that heads a `for`, an `if` or a lambda."""

    unit: "Unit"
    holder: Any  # a list of statements, or the attributes of a node
    key: Any
    node: Any

    @property
    def line(self) -> int:
        return int(self.node.lineno)

    @property
    def is_header(self) -> bool:
        return isinstance(self.node, ast.expr)

    def _around(self) -> tuple[str, str, str]:
        node = self.node
        lines = [line.encode() for line in self.unit.lines[node.lineno - 1 : node.end_lineno]]
        whole, end = b"".join(lines), sum(map(len, lines[:-1])) + node.end_col_offset
        return whole[: node.col_offset].decode(), whole[node.col_offset : end].decode(), whole[end:].decode()

    @cached_property
    def text(self) -> str:
        return self._around()[1]

    def shown(self, text: str | None = None) -> str:
        """Its whole lines, with `text` in its place, without the first indentation or a last comment."""
        before, own, after = self._around()
        after = "" if after.lstrip().startswith("#") else after.rstrip()
        return before.lstrip() + (own if text is None else text) + after

    def parsed(self, text: str | None = None) -> Any:
        """A new tree of it, or of `text` in its place. A header is an expression statement."""
        return ast.parse(self.text if text is None else text).body[0]

    def later(self) -> list["Statement"]:
        """The free places down its block, its own first. Each has the lines of the statement before it."""
        keys = () if self.is_header else range(self.key + 1, len(self.holder), 2)
        return [Statement(self.unit, self.holder, key, self.holder[key]) for key in keys]


class Unit:
    """One function. `free` are the variables of its closure, and `owner` is the class that it stands in."""

    def __init__(
        self, file: str, lines: list[str], function: Any, free: Iterable[str] = (), owner: str = "_"
    ) -> None:
        self.file, self.lines, self.function, self.owner = file, lines, function, owner
        self.name = getattr(function, "name", "<lambda>")
        body = [ast.Return(function.body)] if isinstance(function, ast.Lambda) else function.body
        self._module = _module_around(function, body, list(free), owner)
        self._strided: list[Statement] = []
        self.as_written = self.compiled({})
        self.statements: list[Statement] = []
        self.outputs: list[ast.stmt] = []  # the statements that its copies leave out
        self.unchecked_lines: set[int] = set()
        self.ends_of_loops: list[tuple[Statement, Statement]] = []  # the last place inside each, and the next
        if isinstance(function, ast.Lambda):
            self._add_header(body[0], "value")
        else:
            self._gather(body)
        self._strided = [statement for statement in self.statements if STRIDED in statement.text]
        self.code = self.compiled({})

    @cached_property
    def nodes(self) -> list[Any]:
        """All that its statements are made of."""
        return [node for statement in self.statements for node in ast.walk(statement.node)]

    def _add_header(self, node: Any, name: str) -> None:
        expression = getattr(node, name)
        if expression.lineno == expression.end_lineno:
            self.statements.append(Statement(self, vars(node), name, expression))

    def _gather(self, body: list[Any]) -> None:
        """List the statements, take out those that only print or save, and have loops look at the clock."""
        nodes, body[:] = list(body), []
        for node in nodes:
            # The place after each statement is kept free, for one that is moved there.
            body += [ast.copy_location(ast.Pass(), node) if is_output(node) else node]
            body += [ast.copy_location(ast.Pass(), node)]
            self.outputs += [node] * is_output(node)
            if is_output(node) or isinstance(node, ast.Assert):  # pytest rewrites those
                self.unchecked_lines.update(range(node.lineno, node.end_lineno + 1))
            if is_output(node) or isinstance(node, ast.ClassDef):
                continue
            if isinstance(node, _SIMPLE):
                if getattr(node, "value", node) and not _is_comment(node):
                    self.statements.append(Statement(self, body, len(body) - 2, node))
                continue
            if type(node) in _HEADERS:
                self._add_header(node, _HEADERS[type(node)])
            for part in [node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())]:
                for name in ("body", "orelse", "finalbody"):
                    self._gather(getattr(part, name, []))
            if isinstance(node, ast.For | ast.While):
                end, after = (Statement(self, x, len(x) - 1, x[-1]) for x in (node.body, body))
                self.ends_of_loops += [(end, after)] * (not node.orelse)
                node.body = [_located(ast.Expr(call(Clock.look)), node), _around(node.body)]

    def compiled(self, changes: Mapping[Statement, ast.stmt]) -> CodeType:
        changes = {s: s.parsed() for s in self._strided} | dict(changes)
        try:
            for statement, new in changes.items():
                new = _Bounded().visit(new) if self._strided else new
                _located(new, statement.node)
                statement.holder[statement.key] = vars(new)["value"] if statement.is_header else new
            code = compile(self._module, self.file, "exec", dont_inherit=True)
        finally:
            for statement in changes:
                statement.holder[statement.key] = statement.node
        for _ in ("enclosing function", "class", "function"):
            code = [const for const in code.co_consts if isinstance(const, CodeType)][-1]
        return unboxed(code).replace(co_name=self.name)

    @lru_cache(maxsize=256)  # noqa: B019  (units are cached for as long)
    def rewritten(self, rewrite: Rewrite) -> CodeType:
        return self.compiled(
            {statement: rewrite(statement, statement.parsed()) for statement in self.statements}
        )


class _Bounded(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        node.func = call(within_bounds, node.func) if callee(node) == STRIDED else node.func
        return node


def _is_comment(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _around(body: list[Any]) -> ast.stmt:
    """A block of this very list, so that the places of its statements hold."""
    around = _located(block(), body[0])
    around.body = body
    return around  # type: ignore[no-any-return]


def _located(new: Any, old: Any) -> Any:
    """So that a traceback through a copy shows the person's line."""
    place = {"lineno": old.lineno, "end_lineno": old.lineno, "col_offset": 0, "end_col_offset": 0}
    for node in ast.walk(new):
        vars(node).update(place if node._attributes else {})  # operators are shared by all trees
    return new


def _module_around(function: Any, body: list[Any], free: list[str], owner: str) -> ast.Module:
    """The function in a class in a function: it then has the same closure, and the same private names.

    Those are made without the class's first underscores, which here keep it from hiding the real one.
    """
    declared = f"nonlocal {', '.join(free)}" if free else "pass"
    module = ast.parse(
        f"def _({', '.join(free)}):\n class _____{owner}:\n  def _():\n   {declared}\n   if 1: pass"
    )
    inner = vars(vars(module.body[0])["body"][0])["body"][0]
    inner.args, inner.body[1].body = function.args, body
    inner.args.defaults, inner.args.kw_defaults = [], [None] * len(inner.args.kwonlyargs)
    for node in ast.walk(inner.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    if isinstance(function, ast.Lambda):
        ast.copy_location(body[0], function.body)
    return module


def _steps(code: CodeType, ignored: set[int]) -> list[Any]:
    """The names, numbers and operators of compiled code, to tell whether a file still says what was run."""
    steps: list[Any] = []
    # Python may compile a function's last statement once for each way into it.
    for i in {(i.positions, i.opcode, i.arg): i for i in dis.get_instructions(code)}.values():
        if (
            i.opcode in _TELLING
            and i.argval is not None
            and i.positions
            and i.positions.lineno not in ignored
        ):
            steps += _steps(i.argval, ignored) if isinstance(i.argval, CodeType) else [repr(i.argval)]
    return steps


def _definitions(node: ast.AST, owner: str = "_") -> Iterator[tuple[Any, str]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.Lambda):
            yield child, owner
        yield from _definitions(child, child.name if isinstance(child, ast.ClassDef) else owner)


@lru_cache(maxsize=16)
def _by_first_line(text: str) -> dict[int, list[tuple[Any, str]]]:
    found: dict[int, list[tuple[Any, str]]] = {}
    for node, owner in _definitions(ast.parse(text)):
        first = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
        found.setdefault(first, []).append((node, owner))
    return found


def copied(node: Any) -> Any:
    """A tree's copy. `copy.deepcopy` takes many times as long."""
    if isinstance(node, ast.AST):
        return type(node)(**{name: copied(value) for name, value in vars(node).items()})
    return list(map(copied, node)) if isinstance(node, list) else node


@lru_cache(maxsize=512)
def _unit(code: CodeType, file: str, text: str) -> Unit | None:
    try:
        for node, owner in _by_first_line(text).get(code.co_firstlineno, ()):
            unit = Unit(file, linecache.getlines(file), copied(node), code.co_freevars, owner)
            ignored = unit.unchecked_lines
            same_closure = unit.code.co_freevars == code.co_freevars
            if same_closure and _steps(unit.as_written, ignored) == _steps(code, ignored):
                return unit
    except SyntaxError:  # the file is being edited
        pass
    return None


class Program:
    """Those of `functions` whose source can be read and is what Python compiled."""

    def __init__(self, functions: Iterable[FunctionType], known: Mapping[CodeType, Unit] = {}) -> None:
        self.functions: dict[Unit, list[FunctionType]] = {}
        self.edited: dict[Statement, str] = {}  # statements that stand changed in every copy
        self.added: dict[Statement, ast.stmt] = {}  # and free places that stand filled
        texts: dict[str, str] = {}
        for f in functions:
            code, file = f.__code__, f.__code__.co_filename
            if file not in texts:
                linecache.checkcache(file)
                texts[file] = "".join(linecache.getlines(file, f.__globals__))
            if unit := known.get(code) or _unit(code, file, texts[file]):
                self.functions.setdefault(unit, []).append(f)

    @property
    def statements(self) -> list[Statement]:
        return [statement for unit in self.functions for statement in unit.statements]

    def text(self, statement: Statement) -> str:
        return self.edited.get(statement) or statement.text

    def parsed(self, statement: Statement) -> Any:
        return statement.parsed(self.text(statement))

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Run the copies in place of the functions. A function is shared, so one thread does at a time."""
        with (
            _ONE_AT_A_TIME,
            self._running({unit: unit.code for unit in self.functions}),
            self.changed(self.added),
        ):
            yield

    @contextmanager
    def _running(self, codes: Mapping[Unit, CodeType]) -> Iterator[None]:
        before = {f: f.__code__ for unit in codes for f in self.functions[unit]}
        try:
            for unit, code in codes.items():
                for f in self.functions[unit]:
                    f.__code__ = code
            yield
        finally:
            for f, code in before.items():
                f.__code__ = code

    @contextmanager
    def changed(self, changes: Mapping[Statement, ast.stmt]) -> Iterator[None]:
        """Run with these trees in place of their statements."""
        units = {statement.unit for statement in changes}
        standing = self.added | {s: self.parsed(s) for s in self.edited if s.unit in units}
        every = [*standing.items(), *changes.items()]
        with self._running({u: u.compiled({s: new for s, new in every if s.unit is u}) for u in units}):
            yield

    @contextmanager
    def editing(self, texts: Mapping[Statement, str]) -> Iterator[None]:
        """Run with these texts in place of their statements, also under further changes."""
        before, self.edited = self.edited, {**self.edited, **texts}
        try:
            with self.changed({statement: self.parsed(statement) for statement in texts}):
                yield
        finally:
            self.edited = before

    @contextmanager
    def rewritten(self, rewrite: Rewrite) -> Iterator[None]:
        """Run with every statement passed through `rewrite`, whose work is kept for the next time."""
        changing = {statement.unit for statement in [*self.edited, *self.added]}
        fresh = {s: rewrite(s, self.parsed(s)) for unit in changing for s in unit.statements}
        with self._running({unit: unit.rewritten(rewrite) for unit in self.functions}), self.changed(fresh):
            yield
