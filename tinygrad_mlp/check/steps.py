"""A person's functions, run one after another.

A run's values stand in a list: first the arguments, and then what each step gave. What a step is given is
settled in its first run, and kept.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import tree
from tinygrad_mlp.check.calls import Function
from tinygrad_mlp.check.claims import is_numeric
from tinygrad_mlp.check.spelling import (
    CACHE,
    DATA,
    INCOMING,
    LOSS,
    PLAINLY_AN_OUTPUT,
    as_a_target,
    is_an_output,
)
from tinygrad_mlp.check.standard import StandardLoss
from tinygrad_mlp.check.wiring import Offer, Offers, Plan, Role, Wiring, Worked
from tinygrad_mlp.usercode.names import last_lines, returned_names
from tinygrad_mlp.usercode.source import Program
from tinygrad_mlp.usercode.state import parts

Values = list[Any]

_MOST_TRIALS = 100


class Steps:
    def __init__(self, program: Program, offers: Offers, lr: float | None) -> None:
        self.program, self.offers, self.lr = program, offers, lr
        self.error: Exception | None = None  # that a step raised on what its names asked for
        self._guessed: list[tuple[Wiring, str]] = []  # the parameters that got a value of another name
        self._wirings: dict[int, Wiring] = {}
        self._stores: dict[int, str] = {}  # where a step that returns nothing leaves its output

    def run(self, f: Function, values: Values, role: Role) -> Any:
        """Call `f`, and add what it gives to `values`."""
        step, offers = len(values), self.offers
        result = (
            self._wirings[step].call(values) if step in self._wirings else self._first_run(f, values, role)
        )
        is_stored = result is None and role in ("first", "middle")
        values.append(self._stored_output(f, step) if is_stored else result)
        if step not in offers.results:
            offers.results[step] = given = self._offers_of(f, values[-1], step)
            # A criterion may return its gradient beside the loss.
            beside = [x for x in given if x.is_named(INCOMING.fullmatch) and role == "criterion"]
            offers.incoming = given if role == "backward" else beside
            if role == "criterion":
                offers.of_the_loss = [
                    x for x in given if not x.names[0] and getattr(x.of(values), "ndim", 0) > 0
                ]
            if isinstance(f, StandardLoss):
                paths = [self._wirings[step].plan[name].paths[0] for name in ("output", "targets")]
                offers.of_the_loss = [
                    Worked(paths, ["the loss's gradient"], function=f.gradient),
                    Worked(paths, ["the output less the targets"], function=f.error),
                ]
        return result

    def note_the_loss(self, values: Values, loss: Any) -> None:
        """It is given only to a parameter of its own name."""
        for offer in self.offers.results[len(values) - 1] if len(self._wirings) < len(values) else ():
            offer.names += ["loss"] * (offer.of(values) is loss and "loss" not in offer.names)

    @property
    def guesses(self) -> list[str]:
        def what(offer: Offer) -> str:
            return (
                "the output" if offer is self.offers.output else offer.names[0] or "an earlier step's result"
            )

        return [
            f"{getattr(w.f, '__name__', 'a function')} got {what(w.plan[x])} as {x}" for w, x in self._guessed
        ]

    def other_guesses(self) -> Iterator[tuple[Plan, str, Offer]]:
        """For a parameter of the backprop: the targets for the output, or another gradient of the loss."""
        offers = self.offers
        pairs: list[Sequence[Offer | None]] = [offers.of_the_loss, [offers.target, offers.output]]
        for wiring, name in self._guessed:
            for pair in pairs:
                is_open = wiring.role == "backward" and wiring.plan[name] in pair
                others = [offer for offer in pair if offer and offer not in wiring.plan.values()]
                yield from ((wiring.plan, name, offer) for offer in others if is_open)

    def are_apart(self, count: int) -> bool:
        """Whether none of the last steps took what another gave, as with one function for each gradient."""
        results = self.offers.results
        return all(self.offers.used.isdisjoint(results[step]) for step in sorted(results)[-count:])

    def refuse_idle_keywords(self) -> None:
        for offer in self.offers.arguments[self.offers.positional :]:
            if offer not in self.offers.used:
                raise TypeError(f"None of your functions takes {offer.names[0]}. Is it misspelled?")

    def _first_run(self, f: Function, values: Values, role: Role) -> Any:
        """With the first wiring that `f` can run on."""
        errors = []
        for wiring in self._wirings_to_try(f, values, role):
            failure = None
            try:
                return wiring.call(values)
            except Exception as error:
                errors.append(failure := error)
            finally:  # also if it was stopped, as an endless loop is
                if failure is None:
                    self._wirings[len(values)] = wiring
                    self.error = self.error or (errors[0] if wiring.is_a_trial else None)
                    self._keep(wiring)
        raise errors[0]

    def _wirings_to_try(self, f: Function, values: Values, role: Role) -> Iterator[Wiring]:
        """By names and roles, for each value that may be the output. Then with any other value at hand."""
        tried = []
        for output in self._outputs(values, role) or [None]:  # type: ignore[list-item]
            tried.append(Wiring(f, role, self.offers, output, self.lr))
            yield tried[-1]
            if output not in tried[-1].plan.values():
                break
        yield from itertools.islice(tried[0].trials(), _MOST_TRIALS * (role == "backward"))

    def _outputs(self, values: Values, role: Role) -> list[Offer]:
        """What may be the output of the latest step that has one, the likeliest first."""
        offers = self.offers
        if role == "backward" and offers.output:
            return [offers.output]
        latest = [x for x in offers.latest_first if role != "backward" or not x.is_named(LOSS.fullmatch)]
        latest = [x for x in latest if x.paths[0][0] == latest[0].paths[0][0]]
        target = offers.target.of(values) if offers.target else ()

        def doubt(offer: Offer) -> tuple[bool, ...]:
            x = offer.of(values)
            fits = is_numeric(x) and is_numeric(target) and np.size(target) in (np.size(x), *np.shape(x))
            return (
                offer.is_named(CACHE.fullmatch),
                offer.is_inside,
                not fits,
                not offer.is_named(is_an_output),
            )

        return sorted((x for x in latest if role != "backward" or x.is_named(is_an_output)), key=doubt)

    def _keep(self, wiring: Wiring) -> None:
        offers, output, f = self.offers, wiring.output, wiring.f
        offers.used |= set(wiring.plan.values())
        if wiring.role != "backward" and hasattr(f, "__self__"):
            offers.plans[id(f.__self__)] = wiring.plan
        if wiring.follows or output in wiring.plan.values():
            offers.output = output
        for name, offer in wiring.plan.items():
            if name.lower() not in map(str.lower, offer.names) and not name.isdigit():
                are_data = bool(DATA.fullmatch(name) and DATA.fullmatch(offer.names[0]))
                are_data |= offer is offers.target and as_a_target(name) > 3
                is_plain = PLAINLY_AN_OUTPUT.fullmatch(name) if offer is output else are_data
                self._guessed += [(wiring, name)] * (not is_plain)
                offer.names.append(name)

    def _stored_output(self, f: Function, step: int) -> Any:
        """The array that a method leaves under a name like `output`, or else assigns last."""
        held = {name: x for name, x in parts(getattr(f, "__self__", None)).items() if getattr(x, "ndim", 0)}
        if step not in self._stores:
            lines = last_lines(self.program, f)
            names = [name for name in held if name in lines or is_an_output(name) or name == "y"]
            order = {name: (name.startswith("out"), is_an_output(name), lines.get(name, 0)) for name in names}
            self._stores[step] = max(names[::-1], key=order.__getitem__, default="")
        return held.get(self._stores[step])

    def _offers_of(self, f: Function, result: Any, step: int) -> list[Offer]:
        """The last computed first. One that has no variable is computed in the `return`."""
        items = list(result) if isinstance(result, tuple) else [result]
        names = returned_names(self.program, f, len(items)) or [""] * len(items)
        found = []
        for i, (name, x) in enumerate(zip(names, items, strict=True)):
            path = (step, i) if isinstance(result, tuple) else (step,)
            found += [Offer([path], [name])] * (x is not None)
            inside = list(tree.entries(x)) if isinstance(x, dict | list) else []
            found += [Offer([(*path, key)], [str(key)], is_inside=True) for key, _ in inside[::-1]]
        if isinstance(result, tuple) and not any(names):  # it was made a tuple before the `return`
            found += [Offer([(step,)], [name], is_inside=True) for name in returned_names(self.program, f, 1)]
        lines = last_lines(self.program, f) | {"": math.inf}
        return sorted(found, key=lambda offer: (offer.is_inside, -lines.get(offer.names[0], 0)))
