"""A script or a training function: run it to its first update, and take that turn of its loop for `hand`."""

import ast
import io
import linecache
import math
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from functools import cache
from pathlib import Path
from types import CellType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from tinygrad_mlp.check import notes
from tinygrad_mlp.check.calls import Function, parameters_of, settings
from tinygrad_mlp.check.choosing import on_a_likely_loss
from tinygrad_mlp.check.comparison import SEARCH_SECONDS, checked_rate, examine
from tinygrad_mlp.check.examples import later_examples
from tinygrad_mlp.check.pair import AS_GIVEN
from tinygrad_mlp.check.report import Report
from tinygrad_mlp.check.spelling import spelling
from tinygrad_mlp.check.truth import unjudged
from tinygrad_mlp.check.turn import Backprop, CannotTell, Turn
from tinygrad_mlp.usercode.effects import is_output
from tinygrad_mlp.usercode.source import TURN, Clock, Program, Stop, Unit, copied
from tinygrad_mlp.usercode.state import State, is_own_file

Blocks = list[tuple[str, list[Any]]]  # lists of statements, each with its file

_PATIENCE = 3.0  # seconds for such a loop to end, in case it only prepares the data
_NO_UPDATE = (
    "The code ended, and nothing in it updated weights that a loss depends on, or set a variable such as dW."
)


def compare_training(
    train: Function, /, *args: Any, loss: str | None = None, lr: float | None = None, **named: Any
) -> Report:
    """`compare` for a function that does it all: the forward, the backprop and the update, perhaps in a loop.

    It runs up to its first update. The loss is a variable named like one, or the expression `loss`, in the
    function's own variables.

    >>> def train(x, y):
    ...     w = np.zeros(2)
    ...     for _ in range(1000):
    ...         loss = np.sum((x * w - y) ** 2)
    ...         w -= 0.1 * (x * w - y) * x
    >>> compare_training(train, np.array([1.0, 2.0]), np.array([3.0, 1.0]), lr=0.1).cause.kind
    'scale'
    """
    if not callable(train) or not isinstance(loss, str | None):
        raise TypeError('Write compare_training(train, X, y), with loss="..." as text if it needs one.')
    compile(loss or "0", "loss", "eval")
    named = _settings_for(train, len(args), checked_rate(lr)) | named
    state = State({"train": train, "args": args, "named": named})
    units = Program(state.functions).functions
    if not units:
        raise TypeError("compare_training needs the source of your function, in a file or a notebook cell.")
    own = getattr(train, "__func__", train)
    bodies = [(unit.file, _body(unit)) for unit, functions in units.items() if own in functions]

    def start() -> None:
        state.restore()
        train(*args, **named)

    try:
        report = _first_update(start, bodies or [(unit.file, _body(unit)) for unit in units], loss, lr)
    except CannotTell as obstacle:
        report = unjudged([], str(obstacle))
    finally:
        state.restore()
    report.notes = [note.replace("--loss ", "loss=") for note in report.notes]
    return report


def _settings_for(train: Function, given: int, lr: float | None) -> dict[str, Any]:
    """For the parameters that are left and need one; and `lr=` cannot reach the function in another way."""
    rest = [p for p in (parameters_of(train) or [])[given:] if p.default is p.empty or p.name == "lr"]
    return settings(rest, lr)


def _body(unit: Unit) -> list[Any]:
    """As the person wrote it."""
    nodes = ast.walk(ast.parse("".join(unit.lines)))
    own = (x for x in nodes if isinstance(x, ast.FunctionDef) and x.lineno == unit.function.lineno)
    return next((x.body for x in own), [])


def check_script(path: str, arguments: Sequence[str], loss: str | None, lr: float | None) -> Report:
    """Raises CannotTell, or whatever the script raises."""
    file = str(Path(path).resolve())
    source = Path(file).read_bytes()
    code = compile(_Quiet().visit(ast.parse(source, file)), file, "exec", dont_inherit=True)
    linecache.checkcache()
    top = ast.parse(source).body
    methods = [x for kind in top if isinstance(kind, ast.ClassDef) for x in kind.body]
    inner = [vars(x)["body"] for x in [*top, *methods] if isinstance(x, ast.If | ast.FunctionDef)]

    def start() -> None:
        with _as_main(file, arguments) as main:
            exec(code, vars(main))

    return _first_update(start, [(file, block) for block in [top, *inner]], loss, lr)


def _first_update(start: Callable[[], None], blocks: Blocks, loss: str | None, lr: float | None) -> Report:
    """`blocks` are where to look if no loop makes the step."""
    loops = _Watcher(loss, lr)
    _run(start, loops.on_call)
    if (report := loops.best_report()) is not None:
        return report
    stretches, backprops = (_Stretches(blocks, kind, loss, lr) for kind in (Turn, Backprop))
    if not loops.has_given_up:
        _run(start, stretches.on_call)
    if not (stretches.best or loops.fragment or loops.obstacle or stretches.obstacle):
        _run(start, backprops.on_call)
    if (best := stretches.best or loops.fragment or backprops.best) is None:
        raise loops.obstacle or stretches.obstacle or CannotTell(_NO_UPDATE)
    begun, turn = best
    begun.state.restore()
    return begun.report(turn, "the code from line")


def _run(start: Callable[[], None], tracer: Any) -> None:
    tracing = sys.gettrace()
    with suppress(Stop, SystemExit), redirect_stdout(io.StringIO()), np.errstate(all="ignore"):
        sys.settrace(tracer)
        try:
            start()
        finally:
            sys.settrace(tracing)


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
    running = [x for x in loop.body if not (isinstance(x, ast.Expr) and isinstance(x.value, ast.Constant))]
    return int((running or loop.body)[0].lineno)


class _Begun:
    """Some statements, and the variables of the frame as they were when those began."""

    def __init__(self, line: int, statements: list[Any], frame: FrameType, target: Any = None) -> None:
        """The variables in `target`, that of their loop, are held even if only the loss reads them."""
        self.line, self._statements, self._code = line, statements, frame.f_code
        self._own = [x.id for x in (ast.walk(target) if target else ()) if isinstance(x, ast.Name)]
        self._globals, self._cells = frame.f_globals, _cells_of(frame)
        self.variables = {**frame.f_globals, **frame.f_locals}
        self._step = self._function(statements)
        self.state = State({"turn": self._step[0]})

    def turn(self, loss: str | None, lr: float | None, kind: type[Turn] = Turn) -> Turn:
        """A loop that ends with the forward for its next turn is begun there."""
        turn = kind(*self._step, lr)
        cut = sum(x.lineno <= turn.last_update for x in self._statements)
        if 0 < cut < len(self._statements):
            with suppress(Exception):  # its end needs what its start makes
                rotated = Turn(*self._function(self._statements[cut:] + self._statements[:cut]), lr)
                turn = rotated if rotated.is_fresher_than(turn) else turn
        turn.find_the_loss(loss, self.line)
        return turn

    def report(self, turn: Turn, taken: str) -> Report:
        report = examine(turn, SEARCH_SECONDS) if turn.is_given_its_loss else on_a_likely_loss(turn)
        report.notes.insert(0, f"This is {taken} {self.line}, with `{turn.expression}` as the loss.")
        return report

    def _function(self, statements: list[Any]) -> tuple[FunctionType, Unit]:
        """The statements as a function with the frame's globals, and its locals for a closure."""
        body = copied(statements)
        nodes = [node for statement in body for node in ast.walk(statement)]
        stored = {x.id for x in nodes if isinstance(x, ast.Name) and not isinstance(x.ctx, ast.Load)}
        for node in nodes:
            if isinstance(node, ast.AnnAssign):
                node.simple = 0  # or it could not be a global
        declared = ", ".join(stored - set(self._cells) | {"__"})
        header = f"for __once__ in [({', '.join(self._own)})]"
        function: Any = ast.parse(f"def {TURN}():\n global {declared}\n {header}: pass").body[0]
        once = function.body[1]
        once.body = body
        once.iter.end_lineno += 1  # so that it is not taken for a header of the person's
        file, owner = self._code.co_filename, re.search(r"(\w+)\.\w+$", self._code.co_qualname)
        unit = Unit(file, linecache.getlines(file), function, self._cells, owner[1] if owner else "_")
        closure = tuple(self._cells[name] for name in unit.code.co_freevars)
        return FunctionType(unit.code, self._globals, closure=closure), unit


def _cells_of(frame: FrameType) -> dict[str, CellType]:
    """One for each local variable: its own, if a function that was defined there shares it."""
    code, values = frame.f_code, frame.f_locals
    names = (*code.co_varnames, *code.co_cellvars, *code.co_freevars) if values is not frame.f_globals else ()
    cells = {name: CellType(values[name]) if name in values else CellType() for name in names}
    for f in [values[name] for name in names if name in values]:
        if isinstance(f, FunctionType) and any(f.__code__ is const for const in code.co_consts):
            cells |= dict(zip(f.__code__.co_freevars, f.__closure__ or (), strict=True))
    return {name: cell for name, cell in cells.items() if name.isidentifier()}


class _Watcher:
    """Follows the script line by line. Of each loop it tries the first turn, as soon as that is over."""

    def __init__(self, loss: str | None, lr: float | None) -> None:
        self.loss, self.lr = loss, lr
        self.report: Report | None = None
        self.obstacle: CannotTell | None = None
        self.fragment: tuple[_Begun, Turn] | None = None  # a turn that updates, and may not do the rest
        self.stand_in: tuple[_Begun, Turn, str] | None = None  # without the loss that an outer loop may have
        self._loops = cache(_loops)
        self._seen: set[Any] = set()
        self.in_part: Report | None = None  # of a turn that trains only some of the weights
        self._open = 0  # turns that have begun, and are yet to be tried
        self._built: set[Any] = set()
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
                    self._open += 1
                    begun.append((loop, _Begun(loop.lineno, loop.body, frame, getattr(loop, "target", None))))
            return on_line

        return on_line

    def best_report(self) -> Report | None:
        """An outer loop's loss is that of all its steps, so an inner loop's report may say more."""
        outer = self.report
        if self.in_part is not None:
            return outer or self.in_part
        is_cut = outer is not None and notes.FIRST_STEP in outer.notes
        if outer or (outer is not None and outer.verdict == "fail" and not is_cut):
            return outer
        if self.stand_in:
            begun, turn, which = self.stand_in
            begun.state.restore()
            if (inner := begun.report(turn, which)).verdict != "inconclusive" or outer is None:
                return inner
        return outer

    def _try(self, loop: Any, begun: _Begun) -> None:
        now, self._open = State(begun.state.roots), self._open - 1
        which = f"the {'second' if loop in self._built else 'first'} turn of the loop at line"
        begun.state.restore()
        try:
            turn = begun.turn(self.loss, self.lr)
            turn.is_a_loop, turn.examples = True, later_examples(turn, loop, begun.variables)
            if not any(map(turn.is_whole, [AS_GIVEN, *turn.examples])):
                self.fragment = self.fragment or (begun, turn)
            elif turn.has_its_own_loss:
                self.report = begun.report(turn, which)
                if any(note.startswith(notes.ONLY_SOME) for note in self.report.notes):
                    self.report, self.in_part = None, self.report  # an outer loop may train the rest
                    self._deadlines[loop] = time.perf_counter() + _PATIENCE
            else:
                self.stand_in = self.stand_in or (begun, turn, which)
                self._deadlines[loop] = time.perf_counter() + _PATIENCE
        except CannotTell as obstacle:
            if _weights_in(now) > _weights_in(begun.state) and loop not in self._built:
                self._built.add(loop)  # its layers make their weights on first use, so its next turn is tried
                self._seen.remove(loop)
            elif obstacle.args:
                self.obstacle, self._deadlines[loop] = obstacle, time.perf_counter() + _PATIENCE
        finally:
            now.restore()
        self.has_given_up |= bool((self.stand_in or self.in_part is not None) and not self._open)
        if self.report is not None or self.has_given_up:
            raise Stop


class _Stretches:
    """For code that makes one step and has no loop for it: tries the rest of it from each statement.

    The best start is the first from which the most weights are updated.
    """

    def __init__(self, blocks: Blocks, kind: type[Turn], loss: str | None, lr: float | None) -> None:
        self.kind, self.loss, self.lr = kind, loss, lr
        self.best: tuple[_Begun, Turn] | None = None
        self.obstacle: CannotTell | None = None
        self._files = {file for file, _ in blocks}
        self._rests = {
            (file, x.lineno): block[i:]
            for file, block in blocks
            for i, x in reversed(list(enumerate(block)))
            if isinstance(x, ast.Assign | ast.Expr | ast.For) and not is_output(x)
        }

    def on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        return self._on_line if frame.f_code.co_filename in self._files else None

    def _on_line(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "line" and (rest := self._rests.pop((frame.f_code.co_filename, frame.f_lineno), None)):
            try:
                begun = _Begun(frame.f_lineno, rest, frame)
                with Clock.limited(_PATIENCE / 6):
                    turn = begun.turn(self.loss, self.lr, self.kind)
                if self.best is None or _merit(turn) > _merit(self.best[1]):
                    self.best = begun, turn
            except CannotTell as obstacle:
                self.obstacle = obstacle if obstacle.args else self.obstacle
            except (SyntaxError, Stop):  # an `import *`, which no function may hold; or a long loop
                pass
        return self._on_line


def _merit(turn: Turn) -> tuple[int, ...]:
    return turn.has_its_own_loss, *turn.weights_updated


def _weights_in(state: State) -> int:
    own = [held.paths[0] for held in state.held if np.ndim(held.saved)]
    return sum(len(path) > 2 and spelling(path[-1:]).is_just_a_weight for path in own)


def _is_over(loop: Any, line: int) -> bool:
    return not loop.body[0].lineno <= line <= loop.body[-1].end_lineno or line == loop.lineno
