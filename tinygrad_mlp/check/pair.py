"""A person's two functions, run from the same state again and again, which is put back at the end."""

import ast
import copy
import io
import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from functools import partial
from types import CodeType
from typing import Any, Self

import numpy as np

from tinygrad_mlp.autograd import tree
from tinygrad_mlp.autograd.convert import as_array, same_bytes
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.check.calls import Function, takes
from tinygrad_mlp.check.claims import Array, is_numeric
from tinygrad_mlp.check.spelling import LOSS, spelling
from tinygrad_mlp.check.standard import StandardLoss
from tinygrad_mlp.check.steps import Steps, Values
from tinygrad_mlp.check.verdicts import Precision
from tinygrad_mlp.check.wiring import Offer, Offers, Role, names_of_arguments
from tinygrad_mlp.explain.recorded import (
    Entry,
    Path,
    argument_names,
    endings,
    entries_of,
    holds_floats,
    with_arrays,
)
from tinygrad_mlp.usercode.names import returned_names
from tinygrad_mlp.usercode.source import Clock, Program, Statement, Stop, Unit, block, call
from tinygrad_mlp.usercode.state import Held, State, at, is_number, is_own, is_set, parts
from tinygrad_mlp.usercode.taping import as_a_list

Point = Mapping[str, Any]  # other values for some entries, by name
AS_GIVEN: Point = {}

_FAR = 10.0
_A_GLANCE = 0.5  # seconds to see whether `hand` runs at all


def in_float64(value: Any) -> Any:
    return value.astype(np.float64) if hasattr(value, "astype") and holds_floats(value) else value


def precision_of(values: Iterable[Any]) -> Precision:
    """That of the coarsest floats among `values`."""
    dtypes = [np.asarray(value).dtype for value in values if holds_floats(value)]
    return np.finfo(min([np.dtype(np.float64), *dtypes], key=lambda dtype: dtype.itemsize))


def as_numbers(value: Any) -> Array:
    return np.array(as_array(with_arrays(value)))


def as_numbers_at(outcome: dict[str, Any], path: Path) -> Any:
    """None if something else is there."""
    with suppress(Exception):
        return as_numbers(at(outcome, path))
    return None


def _is_the_persons(x: Any) -> bool:
    """Whether an argument is an object or a function of theirs. It is then saved and put back, not copied."""
    return not is_number(x) and (callable(x) or is_own(type(x)) or bool(parts(x)))


def named_by(results: Sequence[Any]) -> dict[Any, Any]:
    """The intermediates that a loss names by returning a dict of them."""
    return results[-1] if results and isinstance(results[-1], dict) else {}


def _are_close(a: Array, b: Array) -> bool:
    return a.shape == b.shape and np.allclose(a, b, 1e-9, 0, equal_nan=True)


def _size(x: Any) -> int:
    return np.size(x) if is_numeric(x) else 0


class _Live:
    """An argument that the object holds too, as in `compare(net.loss, net.backward, net.params)`.

    A copy of it would be other weights.
    """

    def __init__(self, container: Any) -> None:
        self.container = container


class Pair:
    """`entries` are the numbers that could have a gradient: the `arguments`, and then what is `held`."""

    is_layer = False
    is_a_loop = False  # whether `hand` is all of a loop's turn, so that the next starts where it ends
    expression = ""  # the loss, if it was given as text

    def __init__(
        self,
        loss: Any,
        hand: Any,
        args: Sequence[Any],
        lr: float | None = None,
        keywords: Mapping[str, Any] = {},
        known: Mapping[CodeType, Unit] = {},
    ) -> None:
        """`loss` and `hand` are each a function, or a tuple of them."""
        self.losses, self.hands = (list(x) if isinstance(x, tuple) else [x] for x in (loss, hand))
        self.loss, self.hand, self.lr = self.losses[-1], self.hands[-1], lr
        self.is_joint = loss == hand  # one function gives the loss and the gradients
        self.has_no_scale = isinstance(self.loss, StandardLoss)
        self.rescaled = frozenset[str](), ""  # the entries whose steps have a scale of their own, and why
        self.shares: dict[str, float] = {}  # of `lr`, in the first step along a running mean
        self.names = [*self._argument_names(len(args), keywords), *keywords]
        steps = {f"step{i}()": f for i, f in enumerate([*self.losses, *self.hands])}
        owners = _owners(steps.values())
        held = [x for owner in owners.values() for x in parts(owner).values() if isinstance(x, dict | list)]
        given = [_Live(x) if any(x is own for own in held) else x for x in (*args, *keywords.values())]
        positional, args = len(args), with_arrays(tuple(given))
        self._structure = tree.flatten(args)[1]
        self.arguments = entries_of(dict(zip(self.names, args, strict=True)))
        as_given = dict(zip(self.names, given, strict=True))
        arrays = [e for e in self.arguments if isinstance(e.value, np.ndarray)]
        self._tables = {e.name for e in arrays if type(at(as_given, e.path)) is list}
        self._lists: Container[str] = ()  # those of them that the code gets as lists, and not as arrays
        objects = {e.name: e.value for e in self.arguments if _is_the_persons(e.value)}
        self._roots = {**owners, **objects, **steps}
        self._as_found = State(self._roots)
        self.program = Program(self._as_found.functions, known)
        offers = [Offer([(0, i)], [n], is_single=np.isscalar(as_given[n])) for i, n in enumerate(self.names)]
        self.steps = Steps(self.program, Offers(offers, positional, in_steps=len(self.losses) > 1), lr)
        self._shared = {*objects, *(e.name for e in self.arguments if isinstance(e.value, _Live))}
        self._start_from(self._as_found)
        self.base: dict[str, Any] = {}  # other values that every run starts from
        self.chosen: Container[str] = ()  # those of them that are meant as they are
        self.examples: list[Point] = []  # other data of the person's own, on which the code has to pass too
        self.outcome: dict[str, Any] = {}
        self._values: Values = []  # of the latest run of the loss

    def _start_from(self, state: State) -> None:
        self.state = state
        self._matters: dict[str, bool] = {}
        self.held = _named(self.state.held, {e.name for e in self.arguments})
        self.entries = {e.name: e for e in self.arguments if is_numeric(e.value)} | {
            name: Entry(name, _readable(held.paths[0]), held.saved) for name, held in self.held.items()
        }

    def choose_lists_or_arrays(self) -> None:
        """Lists of floats stay lists for code that needs them, as `x + [1.0]` and `x.append(1.0)` do."""
        if self._tables:
            on_lists, on_arrays = self._loss_if_both_run(self._tables), self._loss_if_both_run(())
            if on_lists is not None and (on_arrays is None or not _are_close(on_arrays, on_lists)):
                self._lists = self._tables

    def _loss_if_both_run(self, lists: Container[str]) -> Array | None:
        self._lists = lists
        with suppress(Exception):  # it was written for the other form
            value = self.value()
            with suppress(Stop), Clock.limited(_A_GLANCE):
                self.run()
            return value
        return None

    def let_it_build(self) -> None:
        """Start from after a first forward, if that makes weights which a second one keeps and reads."""
        before, known = self.state, {id(held.value) for held in self.state.held}
        self.forward()
        after = State(self._roots)
        made = [held for held in after.held if id(held.value) not in known and np.ndim(held.saved)]
        if made:
            self._run_the_loss(AS_GIVEN)
            kept = {id(held.value): held.paths for held in State(self._roots).held}
            made = [x for x in made if set(x.paths) <= {*kept.get(id(x.value), ())} and holds_floats(x.saved)]
        if made:
            self._start_from(after)
            if not any(self.matters(name) for name, held in self.held.items() if held in made):
                self._start_from(before)

    def _argument_names(self, count: int, keywords: Iterable[str]) -> list[str]:
        if len(self.losses) > 1:
            return names_of_arguments(self.losses, count, keywords)
        names = argument_names(self.loss if takes(self.loss, count) else self.hands[0], count)
        if twice := set(names) & set(keywords):
            raise TypeError(f"{twice.pop()} was given both by position and by name.")
        return names

    @contextmanager
    def borrowed(self) -> Iterator[Self]:
        """Inside this block the person's state is ours, and what their code prints goes nowhere."""
        try:
            quiet = warnings.catch_warnings(action="ignore")  # most would be about our edits and trial values
            with self.program.installed(), redirect_stdout(io.StringIO()), np.errstate(all="ignore"), quiet:
                yield self
        finally:
            try:
                self._as_found.restore()
            except KeyboardInterrupt:
                self._as_found.restore()
                raise

    @contextmanager
    def starting_from(self, point: Point) -> Iterator[None]:
        """If the point has another example, the first is one of the `examples` meanwhile."""
        before, self.chosen = (self.base, self.examples, self.chosen), point
        first = {name: self.start(name) for example in self.examples for name in example if name in point}
        self.base, self.examples = {**self.base, **point}, [*filter(None, [first]), *self.examples]
        try:
            yield
        finally:
            self.base, self.examples, self.chosen = before

    def start(self, name: str, point: Point = AS_GIVEN) -> Any:
        """What an entry holds at the start of a run."""
        return point.get(name, self.base.get(name, self.entries[name].value))

    def reset(self, point: Point) -> None:
        self.state.restore()
        self.state.replace({self.held[n]: x for n, x in {**self.base, **point}.items() if n in self.held})

    def _copied_arguments(self, point: Point) -> list[Any]:
        """Leaf by leaf, so that an array given twice becomes two arrays, as it is two quantities."""
        values = [
            (e.name, self.start(e.name, point) if e.name in self.entries else e.value) for e in self.arguments
        ]
        values = [(name, as_a_list(x) if name in self._lists else x) for name, x in values]
        keep = [(x, name in self._shared or isinstance(point.get(name), Tensor)) for name, x in values]
        args = tree.unflatten(self._structure, [x if kept else copy.deepcopy(x) for x, kept in keep])
        return [x.container if isinstance(x, _Live) else x for x in args]

    def forward(self, point: Point = AS_GIVEN) -> tuple[Any, Any]:
        """The loss, and what else it returned. The point may hold Tensors."""
        self.reset(point)
        return self._run_the_loss(point)

    def _run_the_loss(self, point: Point) -> tuple[Any, Any]:
        self._values = [self._copied_arguments(point)]
        for i, f in enumerate(self.losses):
            role: Role = "first" if i == 0 else "middle" if i + 1 < len(self.losses) else "criterion"
            result = self.steps.run(f, self._values, role)
        value, rest = self._value_and_the_rest(result)
        self.steps.note_the_loss(self._values, value)
        return value, rest

    def _value_and_the_rest(self, result: Any) -> tuple[Any, Any]:
        if isinstance(result, list) and any(isinstance(x, dict) or self.is_joint for x in result):
            result = tuple(result)
        if result is None:
            result = self._stored_loss()
        if not isinstance(result, tuple | dict):
            return result, ()
        items = dict(tree.entries(result))
        scalars = [key for key, x in items.items() if _size(x) == 1]
        said = dict(
            enumerate(returned_names(self.program, self.loss, len(items)) if len(scalars) > 1 else ())
        )
        named = [
            key
            for key in scalars
            if LOSS.fullmatch(str(said.get(key, key) if isinstance(result, tuple) else key))
        ]
        with_names = len(result) == 2 and isinstance(items.get(1), dict) and not self.is_joint
        if not (keys := [0] if with_names else named if isinstance(result, dict) else named or scalars):
            raise TypeError(
                f"The loss returned a {type(result).__name__} with no single number in it. Return the loss, "
                'or (loss, cache), or (loss, {"Z1": Z1, ...}) to name intermediates.'
            )
        value = items.pop(keys[0])
        return value, (items,) if isinstance(result, dict) else tuple(items.values())

    def _stored_loss(self) -> Any:
        for name, x in parts(getattr(self.loss, "__self__", self.state.roots.get("self"))).items():
            if LOSS.fullmatch(name) and _size(x) == 1:
                return x
        raise TypeError("The loss returned None. Is a return missing?")

    def value(self, point: Point = AS_GIVEN) -> Array:
        return np.array(as_numbers(self.forward(point)[0]), np.float64)

    def run(
        self, point: Point = AS_GIVEN, alone: bool = False, on_turn: Callable[[], None] | None = None
    ) -> dict[str, Any]:
        """All that `hand` leaves behind, for `at` to read before the next run.

        It runs straight after the loss, whose caches it may read, unless `alone`. `on_turn` is called at each
        turn of its loops.
        """
        if alone or self.is_joint:
            self.reset(point)
            values = [None] * (1 if self.is_joint else len(self._values))
        else:
            self.forward(point)
            values = list(self._values)
        # Steps hand one set of arguments on, as the person's own loop would.
        args = values[0] if len(self.losses) > 1 and values[0] else self._copied_arguments(point)
        arguments = dict(zip(self.names, args, strict=True))
        self.outcome = {"held": self.state.roots, "arguments": arguments, "returned": None}
        with Clock.calling(on_turn):
            self.outcome["returned"] = self._backward([args, *values[1:]])
        return self.outcome

    def run_for(self, turns: int | None, point: Point = AS_GIVEN, alone: bool = False) -> dict[str, Any]:
        """`run`, stopped once the loops of `hand` have made so many turns."""
        if turns is None:
            return self.run(point, alone)
        count = itertools.count()

        def stop() -> None:
            if next(count) >= turns:
                raise Stop

        with suppress(Stop):
            self.run(point, alone, stop)
        return self.outcome

    def executed(self, turns: int | None) -> list[Statement]:
        """The statements that a run passes."""
        seen: dict[Statement, None] = {}
        statements = [s for s in self.program.statements if not s.is_header]
        notes = {s: ast.Expr(call(partial(seen.setdefault, s))) for s in statements}
        with self.program.changed({s: block(notes[s], self.program.parsed(s)) for s in statements}):
            self.run_for(turns)
        return list(seen)

    def is_trained(self, name: str) -> bool:
        """Whether a change of this entry by `hand` is an update, rather than state that it carries on."""
        return True

    def _backward(self, values: Values) -> Any:
        results = [self.steps.run(f, values, "first" if self.is_joint else "backward") for f in self.hands]
        if len(results) > 1 and all(map(is_numeric, results)) and self.steps.are_apart(len(results)):
            named = {getattr(f, "__name__", ""): x for f, x in zip(self.hands, results, strict=True)}
            return named if len(named) == len(results) else tuple(results)
        return results[-1]

    def paths(self, name: str) -> list[Path]:
        """Where an entry is in what `run` gives."""
        if name in self.held:
            paths = [("held", *path) for path in self.held[name].paths]
            # `self.W = self.W - step` leaves a weight of the class alone, and gives the object its own.
            own = [(*path[:-2], path[-1]) for path in paths if isinstance(path[-2], type)]
            return paths + [p for p in own if not any(p[1:] in x.paths for x in self.held.values())]
        return [("arguments", *self.entries[name].path)]

    def changed_at(self, name: str, outcome: dict[str, Any], point: Point = AS_GIVEN) -> Path | None:
        """Where the entry now has other numbers than at the start, if anywhere."""
        for path in self.paths(name):
            with suppress(LookupError, TypeError, ValueError):
                if is_set(now := at(outcome, path)) and not np.array_equal(
                    now, self.start(name, point), equal_nan=True
                ):
                    return path
        return None

    def views_among(self, names: Collection[str]) -> set[str]:
        """The held arrays that are views of another of these, and the lists that are rows of one."""
        arrays = {name: self.held[name].value for name in names if name in self.held}
        wholes = set(map(id, arrays.values()))
        rows = {id(row) for x in arrays.values() if type(x) is list for row in x if type(row) is list}
        return {name for name, x in arrays.items() if id(getattr(x, "base", None)) in wholes or id(x) in rows}

    def matters(self, name: str) -> bool:
        """Whether the loss reads the entry. A NaN shows even through a weight of 0; but a relu that is
        written with a test takes it for a unit that is off, so a weight is also moved far each way."""
        if name not in self._matters:
            value, start = self.value(), self.start(name)
            is_a_weight = spelling(self.entries[name].path[-2:]).is_a_weight
            try:
                others = (start + shift for shift in [np.nan, *(_FAR, -_FAR) * is_a_weight])
                self._matters[name] = any(not same_bytes(self.value({name: x}), value) for x in others)
            except Exception:
                self._matters[name] = True
        return self._matters[name]


def _owners(steps: Iterable[Function]) -> dict[str, Any]:
    """The objects whose methods they are: `self`, or `Dense1`, `Dense2` and so on."""
    owners = {id(x): x for f in steps if _is_the_persons(x := getattr(f, "__self__", None))}.values()
    kinds = [type(x).__name__ for x in owners]
    names = [f"{kind}{kinds[: i + 1].count(kind)}" for i, kind in enumerate(kinds)]
    return dict(zip(["self"] if len(names) == 1 else names, owners, strict=True))


def _readable(path: Path) -> Path:
    """Without classes, and the steps through a bound method or a function's defaults."""
    return tuple(key for key in path if not isinstance(key, type) and not str(key).startswith("__"))


def _named(every: list[Held], taken: set[str]) -> dict[str, Held]:
    """Each by the shortest ending of its path that no other has."""
    numeric = [held for held in every if is_numeric(held.saved)]
    choices = [endings(_readable(held.paths[0])) for held in numeric]
    uses = Counter([*taken, *(name for names in choices for name in names)])
    named: dict[str, Held] = {}
    for held, names in zip(numeric, choices, strict=True):
        name = next((name for name in names if uses[name] == 1), names[-1])
        # A variable of the function's own scope needs no prefix, though an attribute is called the same.
        name = name.rpartition("().")[2]
        while name in named or name in taken:
            name += "'"
        named[name] = held
    return named
