"""Draw cases until one fails, shrink it, and tell of it."""

import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from random import Random
from typing import Any

import numpy as np
from hypothesis import HealthCheck, Phase, find, settings
from hypothesis import strategies as st
from hypothesis.errors import NoSuchExample

from tinygrad_mlp.check.comparison import examine
from tinygrad_mlp.check.pair import Pair
from tinygrad_mlp.check.rounding import HARMLESS_ERROR, largest

_FEWEST_TELLING = 5
_SECONDS = 2.0  # for a cause and a fix, as the inputs are small


class Search:
    """From what was drawn, `pair` makes what is to be compared, and `source` a regression test."""

    def __init__(self, pair: Callable[[Any], Pair], source: Callable[[Any], str]) -> None:
        self.pair, self.source = pair, source
        self.seen: Counter[str] = Counter()
        self.obstacle = "the forward was not finite"
        self.richest: tuple[tuple[bool, int], Any] = ((False, -1), None)

    def run(self, arguments: st.SearchStrategy[Any], examples: int) -> None:
        __tracebackhide__ = True
        quiet = settings(
            max_examples=examples,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
            phases=[Phase.generate, Phase.shrink],
        )
        smallest = None
        for outcome in ("fail", "raised"):  # wrong numbers first, as only they can be diagnosed
            if smallest is None and (outcome == "fail" or outcome in self.seen):
                with suppress(NoSuchExample), np.errstate(all="ignore"):
                    smallest = find(
                        arguments, partial(self._ends_in, outcome), settings=quiet, random=Random(0)
                    )
        if smallest is not None:
            raise AssertionError(self._message(smallest))
        if self.seen["pass"] < min(_FEWEST_TELLING, examples):
            raise AssertionError(
                f"Only {self.seen['pass']} of the drawn inputs could be checked. On others, {self.obstacle}. "
                "Give a domain or a signature that suits the function."
            )

    def _ends_in(self, wanted: str, drawn: Any) -> bool:
        outcome = self._outcome(drawn)
        self.seen[outcome] += 1
        return outcome == wanted

    def _outcome(self, drawn: Any) -> str:
        try:
            with self.pair(drawn).borrowed() as pair:
                if not np.isfinite(pair.value()).all():
                    return "skipped"
        except Exception as error:  # outside the forward's domain, as a singular matrix is
            self.obstacle = f"the forward raised {error!r}"
            return "skipped"
        try:
            report = examine(pair, seconds=0)
            if report.verdict == "fail" and max(row.error for row in report.rows) <= HARMLESS_ERROR:
                report = examine(
                    pair, _SECONDS, mending=False
                )  # only the diagnosis can tell whether so little is harmless
        except Exception:  # shown in the message, once the inputs have shrunk
            return "raised"
        if report.verdict == "inconclusive":
            self.obstacle = " ".join(["the verdict was inconclusive.", *report.notes]).rstrip(".")
        if report.verdict == "fail":
            row = next(row for row in report.rows if row.verdict == "fail")
            ordinary = bool(np.isfinite(row.hand).all()) and largest(row.auto) < 1e6
            self.richest = max(
                self.richest, ((ordinary, len(np.unique(row.auto))), drawn), key=lambda pair: pair[0]
            )
        return report.verdict

    def _message(self, smallest: Any) -> str:
        parts = ["A gradient is wrong. On the smallest inputs found:"]
        try:
            parts.append(examine(self.pair(smallest), seconds=0).table())
        except Exception as error:
            parts.append("".join(traceback.format_exception(error, limit=-1)).rstrip())
        # A few round numbers fit many stories and many edits, so the most varied failure is the one to tell.
        if self.richest[1] is not None:
            report = examine(self.pair(self.richest[1]), _SECONDS)
            parts += ["On the most varied ones, which tell mistakes apart better:", str(report)]
        return "\n\n".join([*parts, "Regression test:", self.source(smallest)])
