"""A whole script: run it to its first update, and take that turn of its training loop for `hand`."""

import ast
import io
import linecache
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from tinygrad_mlp.check.comparison import SEARCH_SECONDS, examine
from tinygrad_mlp.check.report import Report
from tinygrad_mlp.check.turn import CannotTell, Turn
from tinygrad_mlp.usercode.effects import is_output
from tinygrad_mlp.usercode.source import Stop, Unit, copied
from tinygrad_mlp.usercode.state import State, is_own_file

_TAKEN = "This is the first turn of the loop at line {}, with `{}` as the loss."
_NO_LOOP = "The script ended, and no turn of a loop in it updated weights that a loss depends on."


def check_script(path: str, arguments: Sequence[str], loss: str | None, lr: float | None) -> Report:
    """Raises CannotTell, or whatever the script raises."""
    file = str(Path(path).resolve())
    code = compile(_Quiet().visit(ast.parse(Path(file).read_bytes(), file)), file, "exec", dont_inherit=True)
    watcher = _Watcher(loss, lr)
    quietly = redirect_stdout(io.StringIO())
    with _as_main(file, arguments) as main, suppress(Stop, SystemExit), quietly, np.errstate(all="ignore"):
        tracing = sys.gettrace()
        sys.settrace(watcher.on_call)
        try:
            exec(code, vars(main))
        finally:
            sys.settrace(tracing)
    if watcher.report is None:
        raise watcher.obstacle
    return watcher.report


@contextmanager
def _as_main(file: str, arguments: Sequence[str]) -> Iterator[ModuleType]:
    main = ModuleType("__main__")
    main.__file__ = file
    before = sys.modules["__main__"], sys.argv, sys.path
    sys.modules["__main__"], sys.argv, sys.path = main, [file, *arguments], [str(Path(file).parent), *sys.path]
    try:
        yield main
    finally:
        sys.modules["__main__"], sys.argv, sys.path = before


class _Quiet(ast.NodeTransformer):
    def visit(self, node: Any) -> Any:
        return ast.copy_location(ast.Pass(), node) if is_output(node) else self.generic_visit(node)


@cache
def _loops(file: str) -> dict[int, Any]:
    """By the first line of their bodies."""
    tree = ast.parse("".join(linecache.getlines(file)))
    loops = [node for node in ast.walk(tree) if isinstance(node, ast.For | ast.While)]
    return {_first_line(loop): loop for loop in loops}


def _first_line(loop: Any) -> int:
    running = [node for node in loop.body if not isinstance(getattr(node, "value", None), ast.Constant) or hasattr(node, "targets")]
    return int((running or loop.body)[0].lineno)


@dataclass
class _Begun:
    """The first turn of a loop, as a function, and the state in which it began."""

    loop: Any
    step: FunctionType
    unit: Unit
    state: State


class _Watcher:
    """Follows the script line by line. Of each loop it tries the first turn, as soon as that is over."""

    def __init__(self, loss: str | None, lr: float | None) -> None:
        self.loss, self.lr = loss, lr
        self.report: Report | None = None
        self.obstacle: Exception = CannotTell(_NO_LOOP)
        self._seen: set[Any] = set()

    def on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        code = frame.f_code
        if not is_own_file(code.co_filename) or code.co_name in ("<listcomp>", "<genexpr>", "<dictcomp>"):
            return None
        if self.report is not None:  # the script has caught the request to stop
            raise Stop
        loops = _loops(code.co_filename)
        begun: list[_Begun] = []
        waiting: set[Any] = set()

        def on_line(frame: FrameType, event: str, _: Any) -> Callable[..., Any]:
            line = frame.f_lineno
            while begun and event != "exception" and (event == "return" or _is_over(begun[-1].loop, line)):
                self._try(begun.pop())
            if event == "line" and (loop := loops.get(line)) and loop not in self._seen:
                if loop.lineno == line and loop not in waiting:  # on one line: its variable is not yet set
                    waiting.add(loop)
                else:
                    self._seen.add(loop)
                    begun.append(_begin(loop, frame))
            return on_line

        return on_line

    def _try(self, begun: _Begun) -> None:
        now = State(begun.state.roots)
        begun.state.restore()
        try:
            turn = Turn(begun.step, begun.unit, begun.loop.lineno, self.loss, self.lr)
            self.report = examine(turn, SEARCH_SECONDS)
            self.report.notes.insert(0, _TAKEN.format(begun.loop.lineno, turn.expression))
        except CannotTell as obstacle:
            self.obstacle = obstacle if obstacle.args else self.obstacle
        finally:
            now.restore()
        if self.report is not None:
            raise Stop


def _is_over(loop: Any, line: int) -> bool:
    return not loop.body[0].lineno <= line <= loop.body[-1].end_lineno or line == loop.lineno


def _begin(loop: Any, frame: FrameType) -> _Begun:
    """The loop's body as a function whose globals are the frame's variables."""
    body = copied(loop.body)
    nodes = [node for statement in body for node in ast.walk(statement)]
    stored = {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
    for node in nodes:
        if isinstance(node, ast.AnnAssign):
            node.simple = 0  # or it could not be a global
    function: Any = ast.parse(f"def turn():\n global {', '.join(stored | {'_'})}\n for _ in [0]: pass").body[0]
    once = function.body[1]
    once.target.id, once.body = "once", body
    once.iter.end_lineno += 1  # so that it is not taken for a header of the person's
    file, owner = frame.f_code.co_filename, re.search(r"(\w+)\.\w+$", frame.f_code.co_qualname)
    unit = Unit(file, linecache.getlines(file), function, owner=owner[1] if owner else "_")
    at_top = frame.f_locals is frame.f_globals
    step = FunctionType(unit.code, frame.f_globals if at_top else {**frame.f_globals, **frame.f_locals})
    return _Begun(loop, step, unit, State({"turn": step}))
