"""A whole script: run it to its first update, and take that turn of its training loop for `hand`."""

import ast
import io
import linecache
import math
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from tinygrad_mlp.check.comparison import SEARCH_SECONDS, examine
from tinygrad_mlp.check.report import Report
from tinygrad_mlp.check.turn import CannotTell, Turn
from tinygrad_mlp.usercode.effects import is_output
from tinygrad_mlp.usercode.source import Clock, Stop, Unit, copied
from tinygrad_mlp.usercode.state import State, is_own_file

_PATIENCE = 3.0  # seconds for such a loop to end, in case it only prepares the data
_NO_UPDATE = "The script ended, and nothing in it updated weights that a loss depends on."


def check_script(path: str, arguments: Sequence[str], loss: str | None, lr: float | None) -> Report:
    """Raises CannotTell, or whatever the script raises."""
    file = str(Path(path).resolve())
    code = compile(_Quiet().visit(ast.parse(Path(file).read_bytes(), file)), file, "exec", dont_inherit=True)
    linecache.checkcache()
    loops = _Watcher(loss, lr)
    _run(code, arguments, loops.on_call)
    if loops.report is not None:
        return loops.report
    stretches = _Stretches(file, loss, lr)
    if not loops.has_given_up:
        _run(code, arguments, stretches.on_call)
    if stretches.best is None:
        raise loops.obstacle or stretches.obstacle or CannotTell(_NO_UPDATE)
    begun, turn = stretches.best
    begun.state.restore()
    return _report(turn, f"the script from line {begun.line}")


def _run(code: CodeType, arguments: Sequence[str], tracer: Any) -> None:
    quietly, tracing = redirect_stdout(io.StringIO()), sys.gettrace()
    with (
        _as_main(code.co_filename, arguments) as main,
        suppress(Stop, SystemExit),
        quietly,
        np.errstate(all="ignore"),
    ):
        sys.settrace(tracer)
        try:
            exec(code, vars(main))
        finally:
            sys.settrace(tracing)


def _report(turn: Turn, taken: str) -> Report:
    report = examine(turn, SEARCH_SECONDS)
    report.notes.insert(0, f"This is {taken}, with `{turn.expression}` as the loss.")
    return report


@contextmanager
def _as_main(file: str, arguments: Sequence[str]) -> Iterator[ModuleType]:
    main = ModuleType("__main__")
    main.__file__ = file
    before = sys.modules["__main__"], sys.argv, sys.path
    sys.modules["__main__"], sys.argv, sys.path = (
        main,
        [file, *arguments],
        [str(Path(file).parent), *sys.path],
    )
    try:
        yield main
    finally:
        sys.modules["__main__"], sys.argv, sys.path = before


class _Quiet(ast.NodeTransformer):
    def visit(self, node: Any) -> Any:
        return ast.copy_location(ast.Pass(), node) if is_output(node) else self.generic_visit(node)


def _loops(file: str) -> dict[int, Any]:
    """By the first line of their bodies."""
    tree = ast.parse("".join(linecache.getlines(file)))
    loops = [node for node in ast.walk(tree) if isinstance(node, ast.For | ast.While)]
    return {_first_line(loop): loop for loop in loops}


def _first_line(loop: Any) -> int:
    running = [
        node
        for node in loop.body
        if not isinstance(getattr(node, "value", None), ast.Constant) or hasattr(node, "targets")
    ]
    return int((running or loop.body)[0].lineno)


@dataclass
class _Begun:
    """Some statements as a function, and the state in which they began."""

    line: int
    step: FunctionType
    unit: Unit
    state: State

    def turn(self, loss: str | None, lr: float | None) -> Turn:
        return Turn(self.step, self.unit, self.line, loss, lr)


class _Watcher:
    """Follows the script line by line. Of each loop it tries the first turn, as soon as that is over."""

    def __init__(self, loss: str | None, lr: float | None) -> None:
        self.loss, self.lr = loss, lr
        self.report: Report | None = None
        self.obstacle: CannotTell | None = None
        self._loops = cache(_loops)
        self._seen: set[Any] = set()
        self._deadlines: dict[Any, float] = {}  # for loops that update something, and have no loss
        self.has_given_up = False

    def on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        code = frame.f_code
        if not is_own_file(code.co_filename) or code.co_name in ("<listcomp>", "<genexpr>", "<dictcomp>"):
            return None
        if self.report is not None or self.has_given_up:  # the script has caught the request to stop
            raise Stop
        loops = self._loops(code.co_filename)
        begun: list[tuple[Any, _Begun]] = []
        waiting: set[Any] = set()

        def on_line(frame: FrameType, event: str, _: Any) -> Callable[..., Any]:
            line = frame.f_lineno
            while begun and event != "exception" and (event == "return" or _is_over(begun[-1][0], line)):
                self._try(*begun.pop())
            if time.perf_counter() > self._deadlines.get(loops.get(line), math.inf):
                self.has_given_up = True
                raise Stop
            if event == "line" and (loop := loops.get(line)) and loop not in self._seen:
                if loop.lineno == line and loop not in waiting:  # on one line: its variable is not yet set
                    waiting.add(loop)
                else:
                    self._seen.add(loop)
                    begun.append((loop, _begin(loop.lineno, loop.body, frame)))
            return on_line

        return on_line

    def _try(self, loop: Any, begun: _Begun) -> None:
        now = State(begun.state.roots)
        begun.state.restore()
        try:
            self.report = _report(
                begun.turn(self.loss, self.lr), f"the first turn of the loop at line {begun.line}"
            )
        except CannotTell as obstacle:
            if obstacle.args:
                self.obstacle, self._deadlines[loop] = obstacle, time.perf_counter() + _PATIENCE
        finally:
            now.restore()
        if self.report is not None:
            raise Stop


class _Stretches:
    """For a script that makes one step and has no loop for it: tries the rest of it from each statement.

    The best start is the first from which the most weights are updated.
    """

    def __init__(self, file: str, loss: str | None, lr: float | None) -> None:
        self.file, self.loss, self.lr = file, loss, lr
        self.best: tuple[_Begun, Turn] | None = None
        self.obstacle: CannotTell | None = None
        top = ast.parse("".join(linecache.getlines(file))).body
        inner = [vars(x)["body"] for x in top if isinstance(x, ast.If) or getattr(x, "name", "") == "main"]
        self._rests = {
            x.lineno: block[i:]
            for block in [top, *inner]
            for i, x in enumerate(block)
            if isinstance(x, ast.Assign)
        }

    def on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        return self._on_line if frame.f_code.co_filename == self.file else None

    def _on_line(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "line" and (rest := self._rests.pop(frame.f_lineno, None)):
            try:
                begun = _begin(frame.f_lineno, rest, frame)
                with Clock.limited(_PATIENCE / 6):
                    turn = begun.turn(self.loss, self.lr)
                if self.best is None or len(turn.updates) > len(self.best[1].updates):
                    self.best = begun, turn
            except CannotTell as obstacle:
                self.obstacle = obstacle if obstacle.args else self.obstacle
            except (SyntaxError, Stop):  # an `import *`, which no function may hold; or a long loop
                pass
        return self._on_line


def _is_over(loop: Any, line: int) -> bool:
    return not loop.body[0].lineno <= line <= loop.body[-1].end_lineno or line == loop.lineno


def _begin(line: int, statements: list[Any], frame: FrameType) -> _Begun:
    """The statements as a function whose globals are the frame's variables."""
    body = copied(statements)
    nodes = [node for statement in body for node in ast.walk(statement)]
    stored = {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
    for node in nodes:
        if isinstance(node, ast.AnnAssign):
            node.simple = 0  # or it could not be a global
    function: Any = ast.parse(f"def turn():\n global {', '.join(stored | {'_'})}\n for _ in [0]: pass").body[
        0
    ]
    once = function.body[1]
    once.target.id, once.body = "once", body
    once.iter.end_lineno += 1  # so that it is not taken for a header of the person's
    file, owner = frame.f_code.co_filename, re.search(r"(\w+)\.\w+$", frame.f_code.co_qualname)
    unit = Unit(file, linecache.getlines(file), function, owner=owner[1] if owner else "_")
    at_top = frame.f_locals is frame.f_globals
    step = FunctionType(unit.code, frame.f_globals if at_top else {**frame.f_globals, **frame.f_locals})
    return _Begun(line, step, unit, State({"turn": step}))
