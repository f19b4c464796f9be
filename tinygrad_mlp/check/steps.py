"""A person's functions, run one after another. Each parameter gets the value that its name asks for.

A run's values stand in a list: first the arguments, and then what each step gave. What a step is given is
settled in its first run, and kept.
"""

import difflib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np

from tinygrad_mlp.autograd import tree
from tinygrad_mlp.check.calls import Function, by_keyword, needed, parameters_of, settings, takes
from tinygrad_mlp.check.claims import is_numeric
from tinygrad_mlp.check.spelling import CACHE, DATA, INCOMING, LOSS, OUTPUT, PREDICTION, as_a_target
from tinygrad_mlp.explain.recorded import Path
from tinygrad_mlp.usercode.names import last_lines, returned_names
from tinygrad_mlp.usercode.source import Program
from tinygrad_mlp.usercode.state import at, parts

Values = list[Any]
Role = Literal["first", "middle", "criterion", "backward"]


@dataclass(eq=False)
class Offer:
    """A value of a run, with the names that it has gone by. Several `paths` make a tuple."""

    paths: list[Path]
    names: list[str]
    is_inside: bool = False  # of a dict or a list that was returned

    def of(self, values: Values) -> Any:
        found = tuple(at(values, path) for path in self.paths)
        return found if len(found) > 1 else found[0]

    def is_named(self, test: Callable[[str], Any]) -> bool:
        return any(map(test, self.names))


Plan = dict[str, Offer]  # by parameter


@dataclass
class Steps:
    """`names` are those of the arguments, of which the first `positional` came without a keyword."""

    program: Program
    names: Sequence[str]
    positional: int
    lr: float | None
    has_targets: bool  # whether the loss comes in steps, of which the first need not take all arguments
    guesses: list[str] = field(default_factory=list)  # in words, what was given under another name

    def __post_init__(self) -> None:
        self.arguments = [Offer([(0, i)], [name]) for i, name in enumerate(self.names)]
        self.target = max(self.arguments[::-1], key=lambda x: as_a_target(x.names[0]), default=None)
        self.target = self.target if self.target and as_a_target(self.target.names[0]) > 0 else None
        self.results: dict[int, list[Offer]] = {}  # of each step, the last computed first
        self.incoming: list[Offer] = []  # gradients, for the next step of the backprop
        self.output: Offer | None = None
        self.used: set[Offer] = set()
        self._given: dict[int, Plan] = {}  # to each object's forward, whose backward may ask for the same
        self._stores: dict[Function, str] = {}
        self._calls: dict[int, Callable[[Values], Any]] = {}

    def run(self, f: Function, values: Values, role: Role) -> Any:
        """Call `f`, and add what it gives to `values`."""
        number = len(values)
        result = self._calls[number](values) if number in self._calls else self._first_run(f, values, role)
        values.append(self._stored_output(f) if result is None and role in ("first", "middle") else result)
        if number not in self.results:
            self.results[number] = self._offers(f, values[-1], number)
            # A criterion may return its gradient beside the loss.
            gradients = [
                x for x in self.results[number] if x.is_named(INCOMING.fullmatch) and role == "criterion"
            ]
            self.incoming = self.results[number] if role == "backward" else gradients
        return result

    def note_the_loss(self, values: Values, loss: Any) -> None:
        """It is given only to a parameter of its own name."""
        for offer in self.results[len(values) - 1] if len(self._calls) < len(values) else ():
            offer.names += ["loss"] * (offer.of(values) is loss and "loss" not in offer.names)

    def refuse_idle_keywords(self) -> None:
        for offer in self.arguments[self.positional :]:
            if offer not in self.used:
                raise TypeError(f"None of your functions takes {offer.names[0]}. Is it misspelled?")

    def _first_run(self, f: Function, values: Values, role: Role) -> Any:
        """Where the output could be one of several values, it is the first that `f` can run on."""
        number, errors = len(values), []
        outputs = self._outputs(values)
        if role == "backward":
            outputs = [self.output] if self.output else [x for x in outputs if x.is_named(_is_output)]
        for output in outputs or [None]:
            plan, fixed = self._plan(f, role, output, values)
            call = partial(_call, f, parameters_of(f), plan, fixed)
            try:
                result = call(values)
            except Exception as error:
                errors.append(error)
                if output in plan.values():
                    continue
                raise
            self._calls[number] = call
            self._keep(f, plan, output, role != "backward")
            return result
        raise errors[0]

    def _keep(self, f: Function, plan: Plan, output: Offer | None, is_loss: bool) -> None:
        self.used |= set(plan.values())
        if is_loss and hasattr(f, "__self__"):
            self._given[id(f.__self__)] = plan
        self.output = output if output and (is_loss or output in plan.values()) else self.output
        for name, offer in plan.items():
            if name.lower() not in map(str.lower, offer.names) and not name.isdigit():
                what = "the output" if offer is output else offer.names[0] or "an earlier step's result"
                guess = f"{getattr(f, '__name__', 'a function')} got {what} as {name}"
                self.guesses += [guess] * (offer is not output or not _is_output(name))
                offer.names.append(name)

    def _stored_output(self, f: Function) -> Any:
        """The array that a method leaves under a name like `output`, or else assigns last."""
        held = {name: x for name, x in parts(getattr(f, "__self__", None)).items() if getattr(x, "ndim", 0)}
        if f not in self._stores:
            lines = last_lines(self.program, f)
            names = [name for name in held if name in lines or _is_output(name) or name == "y"]
            order = {name: (name.startswith("out"), _is_output(name), lines.get(name, 0)) for name in names}
            self._stores[f] = max(names[::-1], key=order.__getitem__, default="")
        return held.get(self._stores[f])

    def _offers(self, f: Function, result: Any, number: int) -> list[Offer]:
        items = list(result) if isinstance(result, tuple) else [result]
        names = returned_names(self.program, f, len(items)) or [""] * len(items)
        found = []
        for i, (name, x) in enumerate(zip(names, items, strict=True)):
            path = (number, i) if isinstance(result, tuple) else (number,)
            found += [Offer([path], [name])] * (x is not None)
            inside = list(tree.entries(x)) if isinstance(x, dict | list) else []
            found += [Offer([(*path, key)], [str(key)], True) for key, _ in inside[::-1]]
        lines = last_lines(self.program, f)
        return sorted(
            found, key=lambda x: (x.is_inside, -lines.get(x.names[0], np.inf if x.names[0] == "" else 0))
        )

    def _outputs(self, values: Values) -> list[Offer]:
        """What may be the output of the latest step that has one, the likeliest first."""
        every = ([x for x in self.results[n] if not x.is_named(LOSS.fullmatch)] for n in sorted(self.results))
        offers = next(filter(None, reversed(list(every))), [])
        target = self.target.of(values) if self.target else None

        def doubt(offer: Offer) -> tuple[bool, ...]:
            x = offer.of(values)
            fits = is_numeric(x) and is_numeric(target) and np.size(target) in (np.size(x), *np.shape(x))
            return offer.is_named(CACHE.fullmatch), offer.is_inside, not fits, not offer.is_named(_is_output)

        return sorted(offers, key=doubt)

    def _plan(
        self, f: Function, role: Role, output: Offer | None, values: Values
    ) -> tuple[Plan, dict[str, Any]]:
        parameters, follows = parameters_of(f), role in ("middle", "criterion")
        if parameters is None:
            usual = [output, self.target if role == "criterion" else None] if follows else []
            earlier = [x for x in self.results.get(1, ()) if len(self.results) == 2 and not x.is_inside]
            usual = usual or (self.incoming and [*self.incoming, *sorted(earlier, key=lambda x: x.paths)])
            usual = usual or self.arguments[: self.positional]
            return {str(i): offer for i, offer in enumerate(usual) if offer}, {}
        results = [offer for number in sorted(self.results, reverse=True) for offer in self.results[number]]
        plan, same = {}, self._given.get(id(getattr(f, "__self__", None)), {}) if role == "backward" else {}
        for p in parameters:
            is_handed_on = self.incoming and INCOMING.fullmatch(p.name)
            earlier = self.incoming if is_handed_on else results
            offered = [*self.arguments, *(earlier if p.default is p.empty else ())]
            plan |= {p.name: x} if (x := same.get(p.name) or _called(p.name, offered)) else {}
        fixed = settings([p for p in parameters if p.name not in plan], self.lr)
        wanted = [name for name in needed(f) if name not in fixed]
        if follows and output and not any(x in self.results[len(values) - 1] for x in plan.values()):
            # `layer2.forward(x)` wants what the first layer made of x.
            inputs = [name for name in wanted if plan.get(name) in self.used - {self.target}]
            if inputs and all(name in plan or as_a_target(name) > 0 for name in wanted):
                plan[inputs[0]] = output
        by_role = self._by_role([name for name in wanted if name not in plan], plan, role, output, results)
        is_like_the_first = (
            not follows
            and not any(offer not in self.arguments for offer in [*plan.values(), *by_role.values()])
            and len(wanted) <= self.positional == len(self.names)
            and (len(wanted) == self.positional if self.has_targets else takes(f, self.positional))
            and not (self.output and any(map(INCOMING.fullmatch, set(wanted) - plan.keys())))
            and (len(plan) != len(self.names) and (not fixed or not set(wanted) <= plan.keys()))
        )
        if is_like_the_first:
            first = [p.name for p in parameters[: self.positional]]
            return dict(zip(first, self.arguments, strict=True)), settings(parameters[len(first) :], self.lr)
        plan |= by_role
        return plan | self._in_order(f, [name for name in wanted if name not in plan], plan, results), fixed

    def _by_role(
        self, open_: list[str], named: Plan, role: Role, output: Offer | None, results: list[Offer]
    ) -> Plan:
        plan: Plan = {}

        def give(names: Iterable[str], offers: Iterable[Offer | None]) -> None:
            free = [x for x in offers if x and x not in [*named.values(), *plan.values()]]
            plan.update(zip([name for name in names if name not in plan], free, strict=False))

        incoming = sorted((x for x in self.incoming if not x.is_inside), key=lambda x: x.paths)
        give([name for name in open_ if INCOMING.fullmatch(name)], incoming)
        rest = [name for name in open_ if not (role == "backward" and INCOMING.fullmatch(name))]
        likeliest = sorted(rest, key=as_a_target)[::-1]
        is_due = role == "criterion" and self.target not in self.used and not all(map(_is_output, rest))
        # In `train(inputs, outputs)` they are the outputs that are wanted.
        is_paired = role == "backward" and any(map(DATA.fullmatch, [*open_, *named])) and len(open_) <= 2
        give((n for n in likeliest if as_a_target(n) > 0 or is_due), [self.target])
        give(
            (n for n in likeliest if is_paired and _is_output(n) and not PREDICTION.search(n)), [self.target]
        )
        whole = [x for x in results if not x.is_inside and not x.is_named(LOSS.fullmatch)]
        give(filter(CACHE.fullmatch, rest), (x for x in whole if x.is_named(CACHE.fullmatch)))
        give(filter(_is_output, rest), [output])
        if role in ("middle", "criterion"):
            give((name for name in rest if not self._alike(name)), [output])
        caches = [x for x in whole if x is not output or len(whole) == 1]
        give(
            filter(CACHE.fullmatch, rest),
            _as_one([x for x in caches if x not in [*named.values(), *plan.values()]]),
        )
        for name in rest:
            give([name], self._alike(name))
        give((n for n in open_ if not DATA.fullmatch(n)), incoming)
        return plan

    def _alike(self, name: str) -> list[Offer]:
        """The arguments with a name like this one: `params` for `parameters`, or `X` for `inputs`."""

        def is_alike(other: str) -> bool:
            are_inputs = all(DATA.fullmatch(x) and as_a_target(x) <= 0 for x in (name, other))
            return are_inputs or difflib.SequenceMatcher(None, name.lower(), other.lower()).ratio() >= 0.75

        return [offer for offer in self.arguments if offer.is_named(is_alike)]

    def _in_order(self, f: Function, open_: list[str], plan: Plan, results: list[Offer]) -> Plan:
        """The arguments that are left, and after them the forward's results."""
        what = getattr(f, "__name__", "The function")
        spare = [x for x in self.arguments[: self.positional] if x not in plan.values()]
        left = [x for x in results if not (x.is_inside or x in plan.values() or x.is_named(LOSS.fullmatch))]
        left.sort(key=lambda x: x.paths)
        if (gradients := [name for name in open_ if INCOMING.fullmatch(name)]) and len(self.results) > 1:
            raise TypeError(
                f"{what} needs the incoming gradient, {gradients[0]}. Put the step that gives it first, "
                f"as in (loss_gradient, {what}), or check the network alone with compare_layer."
            )
        surplus = open_[len(spare) :]
        left = list(_as_one(left)) if len(surplus) == 1 else left
        if len(surplus) > len(left):
            raise TypeError(
                f"{what} needs {', '.join(surplus)}, and nothing was given for that. Pass it by name, as "
                f"{surplus[0]}=..., after the other arguments."
            )
        return dict(zip(open_, [*spare, *left[len(left) - len(surplus) :]], strict=False))


def _is_output(name: str) -> bool:
    return bool(OUTPUT.fullmatch(name)) and as_a_target(name) <= 0


def _called(name: str, offers: list[Offer]) -> Offer | None:
    """Its own name counts before one that a value was given under, and the same case before another."""
    tests: list[Callable[[Offer], bool]] = [
        lambda x: name == x.names[0],
        lambda x: name in x.names,
        lambda x: name.lower() in map(str.lower, x.names),
    ]
    return next((offer for test in tests for offer in offers if test(offer)), None)


def _as_one(offers: list[Offer]) -> Iterator[Offer]:
    if offers:
        yield offers[0] if len(offers) == 1 else Offer(sorted(x.paths[0] for x in offers), [""])


def _call(f: Function, parameters: Any, plan: Plan, fixed: dict[str, Any], values: Values) -> Any:
    given = {name: offer.of(values) for name, offer in plan.items()}
    return f(*given.values()) if parameters is None else by_keyword(f, parameters, given | fixed)


def names_of_arguments(steps: Sequence[Function], count: int, keywords: Iterable[str]) -> list[str]:
    """The first step names those that it takes. The last of any others is the targets."""
    taken, parameters = set(keywords), parameters_of(steps[0])
    has_targets = any(as_a_target(name) > 0 for name in [*taken, *needed(steps[0])])
    own = count if has_targets else max(count - 1, min(count, len(set(needed(steps[0])) - taken)))
    names = [p.name for p in parameters or () if p.name not in taken][:own]
    later = [name for f in steps[1:] for name in needed(f) if as_a_target(name) > 0]
    target = max((name for name in later if name not in [*taken, *names]), key=as_a_target, default="y")
    return [*names, *(f"arg{i}" for i in range(len(names), count - 1)), target][:count]
