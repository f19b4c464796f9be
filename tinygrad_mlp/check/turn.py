"""One turn of a training loop as a pair: all of it is `hand`, and its way to the loss is `loss`."""

import ast
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property, partial
from types import FrameType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.check.claims import Array, is_numeric
from tinygrad_mlp.check.diagnosis.factors import best_factor
from tinygrad_mlp.check.losses import ERROR, errors_in, is_a_loss, likely_losses, targets_of, variable_of
from tinygrad_mlp.check.pair import AS_GIVEN, Pair, Point, as_numbers, as_numbers_at
from tinygrad_mlp.check.spelling import DATA, LOSS, beside, is_an_output, spelling
from tinygrad_mlp.check.updates import hear, is_a_step, renamed_by_a_step, stepped
from tinygrad_mlp.explain.recorded import Path, holds_floats
from tinygrad_mlp.usercode.effects import only_computes
from tinygrad_mlp.usercode.names import Assignment, listening
from tinygrad_mlp.usercode.source import TURN, Program, Statement, Stop, Unit, block, call
from tinygrad_mlp.usercode.state import State, at, put_at
from tinygrad_mlp.usercode.taping import taped_expression

_STEPPING = re.compile(r"(update|step|descen|optim|sgd)[\w.]*\(", re.I)
_SEED = 7_919_301  # with a usual one, a shift could be a multiple of their own first example
_MOST_ERRORS = 6  # differences that are tried for that of the outputs and the targets
_NEARBY = 4  # places in a block, of which each statement has two
_NO_LOSS = (
    "The code from line {} updates weights, but no variable in it looks like their loss. Say what that "
    'is, as in --loss "np.mean((out - y)**2)".'
)
_BAD_LOSS = "In the code from line {}, `{}` never gives a number that depends on the weights that it updates."


class CannotTell(Exception):
    """With no message: this is no training loop."""


class _Moment(NamedTuple):
    """Just after the `number`th run of a statement."""

    statement: Statement
    number: int


class _Measured(Stop):
    pass


class Turn(Pair):
    """`expression` is the loss. It is taken at one of its `_moments`, with any earlier update undone."""

    def __init__(self, step: FunctionType, unit: Unit, lr: float | None) -> None:
        super().__init__(step, step, (), lr, known={step.__code__: unit})
        self._point: Point | None = None  # that of the run, while the loss is being measured
        self._counts: Counter[Statement] = Counter()
        self._taken: dict[str, tuple[str, _Moment | None]] = {}  # where each loss was found
        self._statements = [
            s for s in self.program.statements if not s.is_header and not isinstance(s.node, ast.Return)
        ]
        self._successors = _successors(unit)
        with self.borrowed():
            self.updates = self._find_updates()
        if not self.updates:
            raise CannotTell

    def find_the_loss(self, loss: str | None, line: int) -> None:
        variables = self.hand.__globals__ | {
            name: at(self.hand, (name,)) for name in self.hand.__code__.co_freevars
        }
        expression = FunctionType(compile(loss or "0", "<loss>", "eval"), variables)
        self.program.functions = (
            Program(State({"loss": expression}).functions).functions | self.program.functions
        )
        self.is_given_its_loss = bool(loss)
        named = [loss] if loss else list(dict.fromkeys(likely_losses(self._ran, self._statements)))
        own = [text for text in named if loss or is_a_loss(text, self.program.statements)]
        self.has_its_own_loss = any(map(self.take, own))
        if self.has_its_own_loss or any(self.take(text) for text in named if text not in own):
            return
        if not loss and any(map(self.take, self.usual_losses)):
            return
        if any(np.size(self.start(name)) > 1 for name in self.updates) or loss:
            raise CannotTell(_BAD_LOSS.format(line, loss) if loss else _NO_LOSS.format(line))
        raise CannotTell

    def take(self, loss: str, function: str = "") -> bool:
        """Make this the `expression`, and say whether the weights bear on it.

        It is read in the variables of `function`, if one was ever given for it.
        """
        self.expression, self._code = loss, taped_expression(loss)
        self.updates.pop(loss, None)  # a running total of the loss looks like a weight
        self._function, known = self._taken.get(loss, (function, None))
        with self.borrowed():
            if found := any(map(self._measures_at, [known] if known else self._moments())):
                self._taken[loss] = self._function, self._moment
        return found

    @cached_property
    def usual_losses(self) -> list[str]:
        """Of the first difference between what the weights bear on and what they do not.

        Code with a variable for each output has several, as `o1 - y1` and `o2 - y2`.
        """
        runs = {s: 1 for s in self.program.statements if isinstance(s.node, ast.Return)} | self._ran
        errors = errors_in(runs)
        for error in errors[:_MOST_ERRORS]:
            _, y, function = error
            if not self.take(f"np.sum(np.square({y}))", function) and self.take(error.losses[0], function):
                alike = [x for x in errors if re.sub(r"\d", "", str(x)) == re.sub(r"\d", "", str(error))]
                sums = map(" + ".join, zip(*(x.losses for x in alike), strict=True))
                return [loss for loss in sums if self.take(loss, function)]
        return []

    def paths(self, name: str) -> list[Path]:
        own = super().paths(name)
        return own + [(*path[:-1], new) for path in own for new in self._successors.get(path[-1], ())]

    def _after_each(self, listener: Callable[[Statement, FrameType], None], point: Point = AS_GIVEN) -> None:
        def heard(statement: Statement) -> None:
            listener(statement, sys._getframe(1))

        trees = {s: block(s.parsed(), ast.Expr(call(partial(heard, s)))) for s in self._statements}
        with self.program.changed(trees):
            self.run(point)

    def _find_updates(self) -> dict[str, list[Statement]]:
        """The entries that the turn moves by a step, each with the statements that do it."""
        heard: dict[int, Assignment] = {}
        with listening(self.program, partial(hear, {}, heard)):
            self.run()
        idle = {n: [s] for n, (_, s) in stepped(self, heard).items() if not self.changed_at(n, self.outcome)}
        moved = [
            name for name in self.held if self.changed_at(name, self.outcome) and not LOSS.fullmatch(name)
        ]
        last = {name: np.array(self.start(name)) for name in moved}
        changes: dict[Statement, list[tuple[str, Any, Any]]] = {}
        self._ran: dict[Statement, int] = {}  # how often, in the order of their last runs
        self._lines: dict[str, int] = {}  # of the turn itself, where each entry last changed

        def listener(statement: Statement, frame: FrameType) -> None:
            self._ran[statement] = self._ran.pop(statement, 0) + 1
            for name in moved:
                if (path := self.changed_at(name, self.outcome, last)) and is_numeric(
                    now := as_numbers_at(self.outcome, path)
                ):
                    changes.setdefault(statement, []).append((name, last[name], now))
                    last[name], self._lines[name] = now, _line_of_the_turn(frame)

        self._after_each(listener)
        firsts = {name: s for s, made in reversed(changes.items()) for name, *_ in made}
        floats = {s: [name for name, _, new in made if holds_floats(new)] for s, made in changes.items()}
        names = dict.fromkeys(name for own in floats.values() for name in own)
        stepping = [name for name in names if self._is_a_step(name, firsts[name], changes[firsts[name]])]
        steps = [s for s, own in floats.items() if own and is_a_step(s.node)]
        steps += [
            firsts[name] for name in stepping if np.ndim(self.start(name)) or len(floats[firsts[name]]) > 1
        ]
        others = [name for name in names if not (DATA.fullmatch(name) or ERROR.fullmatch(name))]
        stepping += [name for name in others if _has_steps_beside(firsts[name], steps)]
        found = {name: [s for s in floats if name in floats[s]] for name in names if name in stepping} | idle
        return {name: x for name, x in found.items() if not self._is_a_sum_for(name, found)}

    def _is_a_sum_for(self, name: str, others: Iterable[str]) -> bool:
        """`dW += ...` is spelled like an update too."""
        paths = [(self.entries[name].path, self.entries[other].path) for other in others]
        said = [beside(*pair) for pair in paths]
        return any(own.stems not in (own.words, set()) and own.is_gradient_of(other) for own, other in said)

    def _is_a_step(self, name: str, statement: Statement, changes: list[tuple[str, Any, Any]]) -> bool:
        """Whether it adds to what was there. An activation that is worked out again forgets what it was."""
        old, new = next((old, new) for changed, old, new in changes if changed == name)
        is_recast = (old.shape, old.dtype) != (new.shape, new.dtype) and old.size == new.size
        is_extended = old.ndim == 1 == new.ndim and 0 < old.size < new.size  # as by `x += [1]`
        if (is_recast or is_extended) and np.allclose(old.ravel(), new.ravel()[: old.size], 1e-6, 0):
            return False
        is_said = is_a_step(statement.node) or bool(_STEPPING.search(statement.text))
        is_said |= spelling(self.entries[name].path[-2:]).is_a_weight and (old.size == new.size)
        is_small = old.shape == new.shape and np.linalg.norm(new - old) < 0.5 * np.linalg.norm(old)
        # What a forward hands from block to block may keep most of what it was, too.
        is_handed_on = (
            bool(DATA.fullmatch(name)) or is_an_output(name) or name == "h" or old.dtype.kind != "f"
        )
        if not (is_said or ((is_small or new.size == 1) and not is_handed_on)):
            return False
        with suppress(Exception):
            point = self.shifted([name])
            moved = self._after([name], point) - self._after([name], AS_GIVEN)
            kept = best_factor(moved, np.ravel(point[name] - self.start(name)))
            return bool(moved.any()) if is_said else 0.5 < kept < 1.5
        return is_said

    def written(self) -> list[str]:
        """The entries whose update is spelled as a step."""
        return [
            name for name, statements in self.updates.items() if any(is_a_step(s.node) for s in statements)
        ]

    @property
    def _updating(self) -> list[Statement]:
        return [statement for statements in self.updates.values() for statement in statements]

    @property
    def last_update(self) -> int:
        """Its line in the turn."""
        return max(self._lines.get(name, 0) for name in self.written() or self.updates)

    def is_whole(self, example: Point) -> bool:
        """Whether its step follows the weights. Not so in a loop that only adds up, or hands out updates."""
        with self.borrowed(), suppress(Exception):
            names = [name for name in self.updates if self.matters(name)]
            point = self.shifted(names)
            moved = self._after(names, {**example, **point}) - self._after(names, example)
            shift = np.concatenate([np.ravel(point[name] - self.start(name)) for name in names])
            decay = best_factor(moved, shift) if shift.size > 1 else 1
            return not np.allclose(moved, decay * shift, 0, 1e-12)
        return True

    def is_fresher_than(self, other: "Turn") -> bool:
        """Whether it makes the other's step, but not by using what was worked out for earlier weights."""
        with suppress(Exception):
            names = other.written() or list(other.updates)
            point, ends = self.shifted(names), []
            for turn in (self, other):
                with turn.borrowed():
                    ends.append((turn._after(names, AS_GIVEN), turn._after(names, point)))
            return [np.array_equal(a, b) for a, b in zip(*ends, strict=True)] == [True, False]
        return False

    def shifted(self, names: list[str]) -> Point:
        rng, starts = np.random.default_rng(_SEED), {name: self.start(name) for name in names}
        return {name: x + 0.01 * rng.normal(size=np.shape(x)) for name, x in starts.items()}

    def _after(self, names: list[str], point: Point) -> Array:
        """These entries in one row, after a turn."""
        outcome = self.run(point)
        paths = [self.changed_at(name, outcome, point) or self.paths(name)[0] for name in names]
        return np.concatenate([as_numbers(at(outcome, path)).ravel() for path in paths])

    def let_it_build(self) -> None:
        """A turn is taken as it stands."""

    def is_trained(self, name: str) -> bool:
        return name in self.updates

    def _measures_at(self, moment: _Moment) -> bool:
        self._moment, self._matters = moment, {}
        places = {s: s.later()[0] for s in [*self._updating, self._moment.statement]}
        self.program.added = {place: ast.Expr(call(partial(self._passed, s))) for s, place in places.items()}
        with suppress(Exception), self.program.changed(self.program.added):
            value = self.value()
            if np.isfinite(value) and value == self.value():
                views = self.views_among(self.updates)
                written, every = (
                    sum(map(self.matters, {*x} - views)) for x in (self.written(), self.updates)
                )
                self.weights_updated = written, every  # that the loss reads: by a plain step, and at all
                is_plain = any(np.size(self.start(name)) > 1 for name in self.written())  # and no total
                return bool(written or (every and not is_plain))
        return False

    def _evaluated(self, frame: FrameType) -> Any:
        """In the frame, or in the nearest of its callers that has the variables."""
        while True:
            try:
                if self._function not in ("", frame.f_code.co_name):
                    raise NameError
                return eval(self._code, {"np": np, **frame.f_globals, **frame.f_locals})
            except NameError:
                if frame.f_back is None or frame.f_code.co_name == TURN:
                    raise
                frame = frame.f_back

    def _moments(self) -> list[_Moment]:
        """The last at which the loss changes before the update, as data may be shuffled after; and of all."""
        updating, before = self._updating, list[int]()
        counts: Counter[Statement] = Counter()
        moments: list[tuple[_Moment, Any]] = []
        busy: list[bool] = []

        def listener(statement: Statement, frame: FrameType) -> None:
            if busy:  # the expression calls the person's functions
                return
            counts[statement] += 1
            before.extend([len(moments)] * (statement in updating))
            busy.append(True)
            with suppress(Exception):
                value = as_numbers(self._evaluated(frame))
                is_new = not moments or not np.array_equal(value, moments[-1][1])
                # A last layer's `a[-1] = z` may only happen to equal the relu that it replaces.
                is_new |= not before and _sets_an_entry_of(statement.node, self.expression)
                if is_new and np.isfinite(value).all() and (value.size == 1 or (value >= 0).all()):
                    moments.append((_Moment(statement, counts[statement]), value))
            busy.clear()

        self.program.added = {}
        # With other weights, or a forward that was already run for these would seem to do nothing.
        self._after_each(listener, self.shifted(self.written()))
        # A function may fill the output under its own name for it, so the very last is worth a try too.
        found, latest = [], [moment for moment, _ in moments[: min(before, default=0)][-1:]]
        for some in (moments[: min(before, default=0)], moments):
            while len(some) > 1 and _is_about_another(some[-1][0].statement.node, self.expression):
                some.pop()
            found += [moment for moment, _ in some[-1:]]
        return list(dict.fromkeys([*found, *latest]))

    def forward(self, point: Point = AS_GIVEN) -> tuple[Any, Any]:
        self.reset(point)
        self._counts.clear()
        self._point = {name: x.copy() if isinstance(x, Tensor) else x for name, x in point.items()}
        try:
            self.hand()
        except _Measured as measured:
            return measured.args[0], ()
        finally:
            self._point = None
        raise RuntimeError(f"`{self.expression}` was not reached this time.")

    def _passed(self, statement: Statement) -> None:
        if (point := self._point) is None:
            return
        outcome = {"held": self.state.roots}
        for name, statements in self.updates.items():
            for path in self.paths(name) if statement in statements else ():
                start = self.start(name, point)
                with suppress(LookupError, AttributeError):
                    put_at(outcome, path, start.copy() if hasattr(start, "copy") else start)
        self._counts[statement] += 1
        if _Moment(statement, self._counts[statement]) == self._moment:
            self._point = None
            value = self._evaluated(sys._getframe(1))
            raise _Measured(np.sum(value) if np.ndim(value) else value)


class Backprop(Turn):
    """Code that makes no update, and leaves the gradients in variables such as `dW`."""

    def _find_updates(self) -> dict[str, list[Statement]]:
        super()._find_updates()
        names = [x for s in self._ran for x in ast.walk(s.node) if isinstance(x, ast.Name)]
        said = [spelling((x.id,)) for x in names if isinstance(x.ctx, ast.Store)]
        own = {x.id: spelling((x.id,)) for x in names if x.id in self.held and holds_floats(self.start(x.id))}
        return {name: [] for name in own if any(x.stems and x.is_gradient_of(own[name]) for x in said)}


def _line_of_the_turn(frame: FrameType) -> int:
    return (
        frame.f_lineno
        if frame.f_code.co_name == TURN or not frame.f_back
        else _line_of_the_turn(frame.f_back)
    )


def _successors(unit: Unit) -> dict[str, list[str]]:
    """The variables that take the weights after their step, as in `w1_new = w1 - lr * dw1`."""
    found: dict[str, list[str]] = {}
    for statement in unit.statements:
        if names := renamed_by_a_step(statement.node):
            found.setdefault(names[0], []).append(names[1])
    return found


def _has_steps_beside(statement: Statement, steps: list[Statement]) -> bool:
    """Among updates, `W = lr * dW` is one that went wrong; and `a, b = new_a, new_b` updates both or none."""
    value = getattr(statement.node, "value", None)
    if isinstance(value, ast.Tuple):
        return statement in steps
    near = [s for s in steps if s.holder is statement.holder and abs(s.key - statement.key) <= _NEARBY]
    is_of_itself = isinstance(value, ast.Call) and [*map(ast.unparse, value.args)] == [
        *map(ast.unparse, targets_of(statement.node))
    ]
    return isinstance(value, ast.BinOp | ast.Call) and bool(near) and not is_of_itself


def _is_about_another(node: Any, loss: str) -> bool:
    """Whether the statement sets nothing that the loss names, though that changed.

    `dscores = probs; dscores[rows, y] -= 1` changes `probs`, and a later loop may take the `i` of `y[i]`.
    """
    targets = targets_of(node)
    in_place = isinstance(node, ast.AugAssign) or any(isinstance(x, ast.Subscript) for x in targets)
    calls = [x for tree in (node, ast.parse(loss)) for x in ast.walk(tree) if isinstance(x, ast.Call)]
    is_plain = bool(targets) and all(map(only_computes, calls))
    return (in_place or is_plain) and set(map(variable_of, targets)).isdisjoint(re.findall(r"\w+", loss))


def _sets_an_entry_of(node: Any, loss: str) -> bool:
    entries = [x for x in targets_of(node) if isinstance(x, ast.Subscript)]
    return any(re.search(rf"\b{variable_of(x)}\[", loss) for x in entries)
