"""The true gradients at one point: by the tape if the forward can be recorded, by differences if not."""

import dataclasses
import re
import traceback
from contextlib import suppress
from functools import cached_property

import numpy as np

from tinygrad_mlp.autograd.convert import same_bytes
from tinygrad_mlp.check import notes, rounding, updates
from tinygrad_mlp.check.backward import Backward
from tinygrad_mlp.check.by_differences import by_differences, by_layer
from tinygrad_mlp.check.by_tape import ByTape
from tinygrad_mlp.check.claims import Array, Claim, Gradients
from tinygrad_mlp.check.diagnosis import diagnose
from tinygrad_mlp.check.differences import Differences
from tinygrad_mlp.check.pair import AS_GIVEN, Pair, Point, in_float64, precision_of
from tinygrad_mlp.check.reading import Reading
from tinygrad_mlp.check.recording import recorded
from tinygrad_mlp.check.report import Cause, Report, Row
from tinygrad_mlp.check.verdicts import Reference
from tinygrad_mlp.explain.recorded import Run
from tinygrad_mlp.usercode.state import is_own_file

_MOST_ENTRIES_FOR_A_WITNESS = 200
_MAY_BE_NOISE = 1e-3  # a relative error
_TINY = re.compile(r"(?<![\w.])(\d\.?\d*[eE]-0?([6-9]|\d\d)|0?\.0{5}\d+)\b")
_NUDGE = 1e-6  # large enough to change how a result is rounded, and small enough that its square is nothing


class Truth:
    """`claims` are those of the person's code as it stood when this was made."""

    def __init__(self, pair: Pair, reading: Reading, point: Point = AS_GIVEN) -> None:
        self.pair, self.reading, self.point = pair, reading, point
        self.value = pair.value(point)
        self.claims = reading.claims(pair, point)
        self.run: Run | None = None
        self.obstacle = ""
        self.reference: Reference | None = None  # the last that a report was made against
        try:
            self.run = recorded(pair, reading, point, self.value)
        except Exception as error:  # it ran on arrays, so whatever it raises is about Tensors
            self.obstacle = _briefly(error)
        values = [pair.start(name) for name in reading.quantities.parameters]
        self.precision = precision_of([*values, *(claim.hand for claim in self.claims)])

    @cached_property
    def _judged(self) -> list[str]:
        """The names that have a reference, in backward order."""
        if self.run is None:
            return [claim.name for claim in by_layer(self.claims) if not claim.intermediate]
        used = set(self.run.nodes)
        claims = [c for c in self.claims if not c.intermediate or self.run.named.get(c.name) in used]
        return [claim.name for claim in Backward(self.run, claims).in_order(claims)]

    def _in_order(self, claims: list[Claim]) -> list[Claim]:
        by_name = {claim.name: claim for claim in claims}
        return [by_name[name] for name in self._judged]

    @cached_property
    def _unguarded(self) -> Run | None:
        return self.run and rounding.without_guards(
            self.run, rounding.HARMLESS_GUARD, rounding.GUARD_OF_A_LOG
        )

    @cached_property
    def _on_the_tape(self) -> list[Gradients]:
        claims = self._in_order(self.claims)
        return [Backward(run, claims).gradients({}) for run in (self.run, self._unguarded) if run]

    @cached_property
    def _differences(self) -> Differences:
        pair, names = self.pair, [claim.name for claim in self.claims if not claim.intermediate]
        values = {name: pair.start(name, self.point) for name in self.reading.quantities.parameters}
        rest = {**self.point, **{n: in_float64(x) for n, x in values.items() if precision_of([x]).bits < 64}}

        def value_at(point: Gradients) -> Array:
            value = pair.value(rest | {name: x[()] for name, x in point.items()})
            return value if value.size > 1 else value.reshape(())

        return Differences(value_at, {name: np.array(pair.start(name, self.point), float) for name in names})

    def gradients(self, claims: list[Claim]) -> list[Gradients]:
        """The true ones, and then those of the loss without its epsilons, if it has any."""
        if self.run is not None:
            return self._on_the_tape
        return [{c.name: self._differences.gradient(c.name, c.hand)[0] for c in claims if not c.intermediate}]

    def prepared(self, claims: list[Claim]) -> list[Claim]:
        """Those that can be judged, in backward order, and with an unknown step divided out."""
        claims = self._in_order(claims)
        for names in self._free_scales:
            step, error = self.fitted_step(claims, names)
            claims = [updates.per_step(c, step, error) if c.name in names else c for c in claims]
        return claims

    def fitted_step(self, claims: list[Claim], names: frozenset[str] | None = None) -> tuple[float, float]:
        steps = [claim for claim in self._in_order(claims) if claim.name in (names or self._free_scales[0])]
        if self.run is None:
            pairs = [self._differences.probed(claim.name, claim.hand) for claim in steps]
        else:
            pairs = [(claim.hand, self._on_the_tape[0][claim.name]) for claim in steps]
        return updates.fitted_step(steps, pairs, self.rates)

    @cached_property
    def _free_scales(self) -> list[frozenset[str]]:
        return self.reading.free_scales(self.pair)

    @cached_property
    def rates(self) -> list[float]:
        """The likely sizes of a fitted step."""
        is_step = self.pair.lr is None and any(source.is_update for source in self.reading.sources)
        rates = updates.rates_in(self.pair) if is_step else [1.0]
        return [rate * factor for rate in rates for factor in getattr(self.pair.loss, "factors", [1])]

    def has_the_same_loss(self) -> bool:
        return same_bytes(self.pair.value(self.point), self.value)

    def report(self, claims: list[Claim], seconds: float) -> Report:
        """The verdict on `claims`, with about `seconds` of work allowed in the search for a cause."""
        report = self._report(claims, 0)
        if any(row.verdict == "fail" and row.error < _MAY_BE_NOISE for row in report.rows):
            claims = self._with_their_noise(claims)
        elif report.verdict == "pass" or not seconds:
            return report
        return self._report(claims, seconds)

    def _report(self, claims: list[Claim], seconds: float) -> Report:
        judged = self.prepared(claims)
        if self.run is None:
            report = self._by_differences(judged, seconds)
            report.notes.insert(0, notes.NOT_RECORDED.format(self.obstacle))
            return report
        report = self._by_tape(self.run, judged, seconds)
        report.notes += notes.on_aside([claim for claim in claims if claim.name not in self._judged])
        return report

    def _with_their_noise(self, claims: list[Claim]) -> list[Claim]:
        """Code such as `(W - W_new) / lr` rounds its result. That shows as roughness between close points."""
        pair, rng = self.pair, np.random.default_rng(0)
        centre = {c.name: np.array(pair.start(c.name, self.point)) for c in claims if not c.intermediate}
        rough = [0.0] * len(claims)
        for _ in range(2 if self.precision.bits == 64 else 0):
            steps = {name: _NUDGE * x * rng.uniform(-1, 1, x.shape) for name, x in centre.items()}
            points = [
                {**self.point, **{n: (x + k * steps[n])[()] for n, x in centre.items()}} for k in (1, -1)
            ]
            for i, (c, *sides) in enumerate(
                zip(claims, *(self.reading.claims(pair, p) for p in points), strict=True)
            ):
                rough[i] = max(rough[i], rounding.largest(sides[0].hand + sides[1].hand - 2 * c.hand))
        sizes = [rounding.largest(claim.hand) for claim in claims]
        if self._holds_float32:
            rough = [
                max(x, 8 * float(np.finfo(np.float32).eps) * size)
                for x, size in zip(rough, sizes, strict=True)
            ]
        for i, (c, other) in enumerate(zip(claims, self._with_larger_epsilons(), strict=False)):
            moved = rounding.largest(other.hand - c.hand)
            rough[i] = max(rough[i], moved / 2) if moved <= rounding.HARMLESS_ERROR * sizes[i] else rough[i]
        return [
            dataclasses.replace(c, noise=max(c.noise, 4 * x)) if x < _MAY_BE_NOISE * size else c
            for c, x, size in zip(claims, rough, sizes, strict=True)
        ]

    @cached_property
    def _holds_float32(self) -> bool:
        """Whatever the weights are: in a cast of the code's, or in targets that sum to 1 only that nearly."""
        targets = [np.asarray(e.value) for e in self.pair.entries.values() if e.name not in self._judged]
        are_shares = [
            x.dtype == np.float32
            and x.ndim
            and x.min(initial=0) >= 0
            and (x % 1).any()
            and np.allclose(x.sum(-1), 1)
            for x in targets
        ]
        return any(are_shares) or any("float32" in s.text for s in self.pair.program.statements)

    def _with_larger_epsilons(self) -> list[Claim]:
        """The claims with the code's tiny numbers doubled, which moves them as far as those had."""
        pair, program = self.pair, self.pair.program
        held = {name: 2 * x for name in pair.entries if isinstance(x := pair.start(name, self.point), float)}
        point = {**self.point, **{n: x for n, x in held.items() if 0 < x < 2e-6 and n not in self._judged}}
        texts = {s: _TINY.sub(r"(2 * \g<0>)", program.text(s)) for s in program.statements}
        with suppress(Exception), program.editing({s: x for s, x in texts.items() if x != program.text(s)}):
            return self.reading.claims(pair, point)
        return []

    def _by_tape(self, run: Run, claims: list[Claim], seconds: float) -> Report:
        tape, said = ByTape(run, claims, self.precision), []
        if tape.failing() and self._unguarded:
            bare = ByTape(self._unguarded, claims, self.precision)
            if len(bare.failing()) < len(tape.failing()):
                tape, said = bare, [notes.WITHOUT_EPSILON]
        self.reference = tape.reference
        report = Report(list(map(tape.reference.judge, tape.claims)), "tape", notes=said)
        diagnose(report, tape.claims, tape.reference, tape, seconds)
        if not self.point and _needs_a_witness(report, claims, tape):  # a random point has no special values
            witness, self.reference = self._by_differences(by_layer(claims), 0), tape.reference
            overruled = (
                notes.BETWEEN_SIDES in witness.notes and tape.kinks.count
            )  # the tape judges those better
            if witness.verdict not in ("fail", report.verdict) and not overruled:
                witness.notes.append(notes.NOT_SETTLED)
                return witness
        report.notes += notes.on_tape(tape)
        return report

    def _by_differences(self, claims: list[Claim], seconds: float) -> Report:
        self.reference = reference = by_differences(self._differences, claims, self.precision)
        report = Report(list(map(reference.judge, claims)), "finite differences")
        diagnose(report, claims, reference, None, seconds)
        if reference.tie_counted_twice and report.verdict == "fail":
            text = "the shares of tied entries do not add up to the slope that they have together."
            report.cause, report.match = Cause("tie", text), None
        report.notes += notes.on_differences(reference, report.rows)
        return report


def unjudged(claims: list[Claim], why: str) -> Report:
    def row(claim: Claim) -> Row:
        unknown, none = np.full(claim.hand.shape, np.nan), np.zeros(claim.hand.shape, bool)
        return Row(claim.label, "inconclusive", np.nan, claim.hand, unknown, none)

    return Report(list(map(row, claims)), "none", notes=[why])


def _briefly(error: Exception) -> str:
    """The error's first sentence, and the user's line that raised it."""
    lines = [f.line for f in traceback.extract_tb(error.__traceback__) if f.line and is_own_file(f.filename)]
    sentence = str(error).split(". ")[0].rstrip(".") or repr(error)
    return f"{sentence}, at `{lines[-1]:.100}`" if lines else sentence


def _needs_a_witness(report: Report, claims: list[Claim], tape: ByTape) -> bool:
    """Whether the chain rule itself may mislead here.

    At 0, `sign(x) * log1p(|x|)` has a slope that its steps do not give, and a kink made by a constant
    mask or by sorting does not show on the tape.
    """
    if any(c.intermediate for c in claims) or sum(c.hand.size for c in claims) > _MOST_ENTRIES_FOR_A_WITNESS:
        return False
    if report.verdict != "fail":
        return any(np.isnan(row.auto).any() for row in report.rows)
    large = max(row.error for row in report.rows) > 1e-6
    return large and (tape.kinks.count > 0 or tape.kinks.may_be_hidden())
