"""Which value each parameter of a step gets: by its name, by what its name sounds like, or in order."""

import copy
import difflib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from tinygrad_mlp.check.calls import Function, by_keyword, needed, parameters_of, settings, takes
from tinygrad_mlp.check.spelling import CACHE, DATA, INCOMING, LOSS, PREDICTION, as_a_target, is_an_output
from tinygrad_mlp.explain.recorded import Path
from tinygrad_mlp.usercode.state import at

Role = Literal["first", "middle", "criterion", "backward"]


@dataclass(eq=False)
class Offer:
    """A value of a run, with the names that it has gone by. Several `paths` make a tuple."""

    paths: list[Path]
    names: list[str]
    is_inside: bool = False  # of a dict or a list that was returned
    is_single: bool = False  # an argument that is one number, as settings are

    def of(self, values: list[Any]) -> Any:
        found = tuple(at(values, path) for path in self.paths)
        return found if len(found) > 1 else found[0]

    def is_named(self, test: Callable[[str], Any]) -> bool:
        return any(map(test, self.names))


@dataclass(eq=False)
class Worked(Offer):
    """What `function` makes of the values at the `paths`."""

    function: Callable[..., Any] = field(kw_only=True)

    def of(self, values: list[Any]) -> Any:
        return self.function(*super().of(values))


Plan = dict[str, Offer]  # by parameter


@dataclass
class Offers:
    """All that is at hand. The first `positional` arguments came without a keyword."""

    arguments: list[Offer]
    positional: int
    in_steps: bool  # whether the loss is several functions
    results: dict[int, list[Offer]] = field(default_factory=dict)  # by step, the last computed first
    incoming: list[Offer] = field(default_factory=list)  # gradients, for the next step of the backprop
    of_the_loss: list[Offer] = field(default_factory=list)  # its gradients, if no step gives one
    output: Offer | None = None  # the forward's
    used: set[Offer] = field(default_factory=set)
    plans: dict[int, Plan] = field(default_factory=dict)  # of the forward of each object, by its id

    @property
    def target(self) -> Offer | None:
        targets = [x for x in self.arguments[::-1] if as_a_target(x.names[0]) > 0]
        return max(targets, key=lambda x: (not x.is_single, as_a_target(x.names[0])), default=None)

    @property
    def latest_first(self) -> list[Offer]:
        return [offer for step in sorted(self.results, reverse=True) for offer in self.results[step]]


class Wiring:
    """The `plan` for calling `f`, if `output` is the forward's; and the settings that are `fixed` besides."""

    def __init__(
        self, f: Function, role: Role, offers: Offers, output: Offer | None, lr: float | None
    ) -> None:
        self.f, self.role, self.offers, self.output = f, role, offers, output
        self.follows = role in ("middle", "criterion")
        self.plan: Plan = {}
        self.is_a_trial = False
        self.fixed: dict[str, Any] = {}
        self._parameters = parameters = parameters_of(f)
        if parameters is None:
            self.plan = {str(i): offer for i, offer in enumerate(self._as_usual()) if offer}
            return
        for p in parameters:
            self._by_name(p.name, is_needed=p.default is p.empty)
            if p.default is None and role == "backward":  # as for a cache that only some activations need
                self._give([p.name], (x for x in offers.latest_first if x.names[0] == p.name))
        self.fixed = settings([p for p in parameters if p.name not in self.plan], lr)
        self.wanted = [name for name in needed(f) if name not in self.fixed]
        if role == "backward" and offers.in_steps and not (self.wanted or self.plan or offers.incoming):
            self._give([p.name for p in parameters[:1] if as_a_target(p.name) > 0], [offers.target])
        self._hand_the_output_on()
        named = dict(self.plan)
        self._by_role()
        self._hand_the_output_on()
        if self._takes_just_the_arguments(named):
            self.plan = dict(zip((p.name for p in parameters), offers.arguments, strict=False))
            self.fixed = settings(parameters[offers.positional :], lr)
        else:
            self._in_order()

    def call(self, values: list[Any]) -> Any:
        given = {name: offer.of(values) for name, offer in self.plan.items()}
        if self._parameters is None:
            return self.f(*given.values())
        return by_keyword(self.f, self._parameters, given | self.fixed)

    def trials(self) -> Iterator["Wiring"]:
        """With other values for one parameter, then for two. An argument stays with that of its name."""
        offers = self.offers
        unsure = [name for name, x in self.plan.items() if not (x in offers.arguments and name == x.names[0])]
        steps = [_whole(offers.results[step]) for step in sorted(offers.results, reverse=True)]
        results = [x for given in steps for x in dict.fromkeys([*_as_one(given), *given])]
        at_hand = [offers.target, *offers.of_the_loss, *results]
        for names in [*zip(unsure), *itertools.combinations(unsure, 2)] if offers.in_steps else ():
            kept = [x for name, x in self.plan.items() if name not in names]
            free = [
                x for x in dict.fromkeys(at_hand) if x and x not in kept and not x.is_named(LOSS.fullmatch)
            ]
            for others in itertools.permutations(free, len(names)):
                if all(map(self._may_take, names, others)):
                    trial = copy.copy(self)
                    trial.plan, trial.is_a_trial = self.plan | dict(zip(names, others, strict=True)), True
                    yield trial

    def _may_take(self, name: str, offer: Offer) -> bool:
        """Instead of what it has. Nothing but a gradient is tried for a gradient."""
        offers = self.offers
        is_a_gradient = offer in offers.of_the_loss or any(x.paths[0] in offer.paths for x in offers.incoming)
        return offer is not self.plan[name] and (is_a_gradient or not INCOMING.fullmatch(name))

    @property
    def _open(self) -> list[str]:
        return [name for name in self.wanted if name not in self.plan]

    def _free(self, offers: Iterable[Offer | None]) -> list[Offer]:
        return [offer for offer in offers if offer and offer not in self.plan.values()]

    def _give(self, names: Iterable[str], offers: Iterable[Offer | None]) -> None:
        self.plan.update(
            zip([name for name in names if name not in self.plan], self._free(offers), strict=False)
        )

    def _as_usual(self) -> Sequence[Offer | None]:
        """For a function whose parameters have no names."""
        offers = self.offers
        if self.follows:
            return [self.output, offers.target if self.role == "criterion" else None]
        if not offers.incoming:
            return offers.arguments[: offers.positional]
        return [*_whole(offers.incoming), *([] if offers.in_steps else _whole(offers.results[1]))]

    def _by_name(self, name: str, is_needed: bool) -> None:
        """What its object's forward got under that name; else the value of that name, in that case first."""
        offers = self.offers
        forward = (
            offers.plans.get(id(getattr(self.f, "__self__", None)), {}) if self.role == "backward" else {}
        )
        earlier = offers.incoming if offers.incoming and INCOMING.fullmatch(name) else offers.latest_first
        # A forward may return its output in its input's variable, which its `backward(x, y)` does not mean.
        is_an_input = forward and DATA.fullmatch(name) and as_a_target(name) <= 0
        earlier = [x for x in earlier if not (is_an_input and x is offers.output)]
        every = [*offers.arguments, *(earlier if is_needed else ())]
        # An output may be called `y` too, which does not make it what `backward(y_pred, y)` means by that.
        others = [other for other in needed(self.f) if other != name]
        is_for_the_targets = (
            is_needed
            and as_a_target(name) > max([0, *map(as_a_target, others)])
            and any(map(is_an_output, others))
        )
        found = [
            forward.get(name),
            offers.target
            if is_for_the_targets and not any(name == x.names[0] for x in offers.arguments)
            else None,
            *(x for x in every if name == x.names[0]),
            *(x for x in every if name in x.names),
            *(
                x
                for x in self._free(every)
                if name.lower() in map(str.lower, x.names) and name.swapcase() not in others
            ),
        ]
        if offer := next(filter(None, found), None):
            self.plan[name] = offer

    def _hand_the_output_on(self) -> None:
        """`layer2.forward(x)` wants what the first layer made of x."""
        offers = self.offers
        if (
            not self.follows
            or not self.output
            or set(offers.results[max(offers.results)]) & {*self.plan.values()}
        ):
            return
        inputs = [name for name, x in self.plan.items() if x in offers.used and x is not offers.target]
        if inputs and all(as_a_target(name) > 0 for name in self._open):
            self.plan[inputs[0]] = self.output

    def _by_role(self) -> None:
        offers, give = self.offers, self._give
        give(filter(INCOMING.fullmatch, self._open), _whole(offers.incoming))
        rest = [name for name in self._open if not (self.role == "backward" and INCOMING.fullmatch(name))]
        give(self._for_the_targets(rest), [offers.target])
        results = [x for x in offers.latest_first if not x.is_inside and not x.is_named(LOSS.fullmatch)]
        give(filter(CACHE.fullmatch, rest), (x for x in results if x.is_named(CACHE.fullmatch)))
        give(filter(is_an_output, rest), [self.output])
        give((name for name in rest if self.follows and not self._free(self._alike(name))), [self.output])
        caches = self._free(x for x in results if x is not self.output or len(results) == 1)
        of_the_forward = [x for x in caches if x.paths[0][0] == 1 and x not in offers.used]
        give(filter(CACHE.fullmatch, rest), _as_one(of_the_forward or caches))
        for name in rest:
            give([name], self._alike(name))
        give((name for name in self._open if not DATA.fullmatch(name)), _whole(offers.incoming))

    def _for_the_targets(self, names: list[str]) -> list[str]:
        """Those that may want them, the likeliest first."""
        offers, likeliest = self.offers, sorted(names, key=as_a_target)[::-1]
        if (
            self.role == "criterion"
            and offers.target not in offers.used
            and not all(map(is_an_output, names))
        ):
            return likeliest
        is_alone = self.wanted == names[:1] and not (offers.incoming or any(map(is_an_output, names)))
        if self.role == "backward" and offers.in_steps and is_alone:
            # The forward has kept its inputs, so what a backprop still lacks is the targets.
            return [n for n in names if not (CACHE.fullmatch(n) or set(self._alike(n)) - {offers.target})]
        # In `train(inputs, outputs)` they are the outputs that are wanted.
        is_a_pair = (
            self.role == "backward"
            and len(names) <= 2
            and any(DATA.fullmatch(n) or "input" in n for n in self.wanted)
        )
        outputs = [name for name in likeliest if is_an_output(name) and not PREDICTION.search(name)]
        return [name for name in likeliest if as_a_target(name) > 0] + outputs * is_a_pair

    def _alike(self, name: str) -> list[Offer]:
        """The arguments with a name like this one: `params` for `parameters`, or `X` for `inputs`."""

        def is_alike(other: str) -> bool:
            are_inputs = all(DATA.fullmatch(x) and as_a_target(x) <= 0 for x in (name, other))
            return are_inputs or difflib.SequenceMatcher(None, name.lower(), other.lower()).ratio() >= 0.75

        return [offer for offer in self.offers.arguments if offer.is_named(is_alike)]

    def _takes_just_the_arguments(self, named: Plan) -> bool:
        """Then it gets them in order, unless its names are theirs in another order."""
        offers, count = self.offers, self.offers.positional
        fits = len(self.wanted) == count or (
            len(self.wanted) < count and takes(self.f, count) and not offers.in_steps
        )
        unnamed = [name for name in self.wanted if name not in named]
        wants_more = self.follows or (offers.output and any(map(INCOMING.fullmatch, unnamed)))
        if (
            wants_more
            or count < len(offers.arguments)
            or not set(self.plan.values()) <= set(offers.arguments)
        ):
            return False
        return fits and len(named) != count and bool(unnamed or not self.fixed)

    def _in_order(self) -> None:
        """The arguments that are left, and after them the forward's results."""
        offers, what = self.offers, getattr(self.f, "__name__", "The function")
        self._give(filter(INCOMING.fullmatch, self._open), offers.of_the_loss[:1])
        if (gradients := list(filter(INCOMING.fullmatch, self._open))) and offers.in_steps:
            raise TypeError(
                f"{what} needs the incoming gradient, {gradients[0]}. Put the step that gives it first, "
                f'as in (loss_gradient, {what}), or end the loss with a name such as "mse".'
            )
        results = self._free(x for x in _whole(offers.latest_first) if not x.is_named(LOSS.fullmatch))
        is_given_its_cache = self.follows or (offers.incoming and not offers.in_steps and results)
        spare = [
            x for x in offers.arguments[: offers.positional] if not (is_given_its_cache and x in offers.used)
        ]
        self._give(self._open, spare if self.follows or len(self._open) > 1 or not is_given_its_cache else [])
        unused = [x for x in results if x not in offers.used]
        left = _as_one(unused or results) if len(self._open) == 1 else results
        if len(self._open) > len(left):
            raise TypeError(
                f"{what} needs {', '.join(self._open)}, and nothing was given for that. Pass it by name, as "
                f"{self._open[0]}=..., after the other arguments."
            )
        self._give(self._open[::-1], left[::-1])


def _whole(offers: list[Offer]) -> list[Offer]:
    """In the order in which they were returned, without what is inside them."""
    return sorted((offer for offer in offers if not offer.is_inside), key=lambda offer: offer.paths)


def _as_one(offers: list[Offer]) -> list[Offer]:
    return offers if len(offers) < 2 else [Offer([offer.paths[0] for offer in _whole(offers)], [""])]


def names_of_arguments(steps: Sequence[Function], count: int, keywords: Iterable[str]) -> list[str]:
    """For a loss in steps. The first names those that it takes, and the last of any others is the targets."""
    taken, parameters = set(keywords), parameters_of(steps[0])
    has_targets = any(as_a_target(name) > 0 for name in [*taken, *needed(steps[0])])
    own = count if has_targets else max(count - 1, min(count, len(set(needed(steps[0])) - taken)))
    names = [p.name for p in parameters or () if p.name not in taken][:own]
    later = [name for f in steps[1:] for name in needed(f) if as_a_target(name) > 0]
    target = max((name for name in later if name not in [*taken, *names]), key=as_a_target, default="y")
    return [*names, *(f"arg{i}" for i in range(len(names), count - 1)), target][:count]
