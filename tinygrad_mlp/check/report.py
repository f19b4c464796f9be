"""What `compare` found, as data, as text and as HTML."""

import difflib
import html
import math
import re
import textwrap
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from tinygrad_mlp.check.claims import Array
from tinygrad_mlp.check.heatmaps import heat_maps

Verdict = Literal["pass", "fail", "inconclusive"]

_WORDS = {"pass": "ok", "fail": "WRONG", "inconclusive": "unsure"}
_COLOURS = {"pass": "#1a7f37", "fail": "#d1242f", "inconclusive": "#b07800"}
_SHOWN_ROWS, _SHOWN_ENTRIES, _LISTED_ENTRIES = 60, 6, 100


@dataclass(eq=False)
class Row:
    """One gradient. `error` is the largest difference over the largest entry, and `wrong` marks the entries
    that differ by more than rounding explains. `tolerance` is the most that any entry was allowed."""

    name: str
    verdict: Verdict
    error: float
    hand: Array = field(repr=False)
    auto: Array = field(repr=False)
    wrong: Array = field(repr=False)
    remark: str = ""
    tolerance: float = 0.0
    follows: str | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.auto.shape

    @property
    def wrong_entries(self) -> list[tuple[int, ...]]:
        """The indices of the first hundred wrong entries."""
        found: Any = np.argwhere(self.wrong)[:_LISTED_ENTRIES] if self.hand.shape == self.shape else []
        return [tuple(map(int, index)) for index in found]

    def cells(self) -> list[str]:
        error = f"{self.error:.0e}" if math.isfinite(self.error) else ""
        remarks = filter(None, [self.remark, self.follows and f"follows from {self.follows}"])
        return [
            self.name,
            str(self.shape),
            _WORDS[self.verdict],
            error if self.error else "0",
            "; ".join(remarks),
        ]


@dataclass(frozen=True)
class Cause:
    """Why a gradient is wrong. `kind` is a word such as "scale" or "sign"."""

    kind: str
    text: str


@dataclass(frozen=True)
class Location:
    """A statement of the person's. `source` is its text, which starts at `column` of `line`."""

    file: str
    line: int
    source: str
    column: int = 0

    def __str__(self) -> str:
        is_file = self.file.endswith(".py") and "ipykernel" not in self.file
        return f"{Path(self.file).name if is_file else 'your code'}, line {self.line}"


@dataclass(frozen=True)
class Mistake:
    """`fix` takes the place of `location.source`. With all of a report's fixes, the code passed.

    It is None if another mistake is left that no edit mends. The change is then in `partial_fix`.
    """

    location: Location
    fix: str | None
    cause: Cause | None
    partial_fix: str | None = None

    def difference(self) -> list[str]:
        """The person's lines and the mended ones, with their numbers."""
        first, indent = self.location.line, " " * self.location.column
        # Both lose the same margin, as a fix may be to the indentation.
        source = self.location.source.splitlines()
        fix = self.fix or self.partial_fix
        both = textwrap.dedent(f"{indent}{self.location.source}\n{indent}{fix}").splitlines()
        old, new = both[: len(source)], both[len(source) :]
        lines = []
        for tag, i, j, k, l in difflib.SequenceMatcher(None, old, new).get_opcodes():
            lines += [f"  {first + n} {' ' if tag == 'equal' else '-'}    {old[n]}" for n in range(i, j)]
            lines += [f"  {first + n} +    {new[n]}" for n in range(k, l) if tag != "equal"]
        return lines


@dataclass(eq=False, repr=False)
class Report:
    """The result of `compare`. Print it, or leave it as a notebook cell's value.

    It is true if the verdict is pass. `rows` are in backward order, and `mistakes` in the order in which they
    were mended. Each of the `alternatives` is another list of mistakes, at other lines, whose fixes pass too.
    `method` is "tape" or "finite differences". Where no fix was found, `match` is the error to which `cause`
    reproduces the hand's numbers, and `right` is the faulty step as it should be.
    """

    rows: list[Row]
    method: str
    jacobian: bool = False
    cause: Cause | None = None
    match: float | None = None
    changes: int = 0
    right: str | None = None
    notes: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    mistakes: list[Mistake] = field(default_factory=list)
    alternatives: list[list[Mistake]] = field(default_factory=list)
    mended: list[str] = field(default_factory=list)  # the failing rows that pass with the partial fixes

    def __bool__(self) -> bool:
        return self.verdict == "pass"

    @property
    def location(self) -> Location | None:
        """Where the first wrong step is in the person's code."""
        return self.mistakes[0].location if self.mistakes else None

    @property
    def fix(self) -> str | None:
        """That statement mended. It was run and passed, together with the fixes of any further `mistakes`."""
        return self.mistakes[0].fix if self.mistakes else None

    @property
    def verdict(self) -> Verdict:
        verdicts = {row.verdict for row in self.rows}
        return "fail" if "fail" in verdicts else "pass" if verdicts == {"pass"} else "inconclusive"

    @property
    def first_wrong(self) -> str | None:
        """The name of the earliest wrong gradient in backward order."""
        return next((row.name for row in self.rows if row.verdict == "fail"), None)

    def assert_ok(self) -> None:
        """Raise AssertionError, with this report as its message, unless the verdict is pass."""
        __tracebackhide__ = True
        if self.verdict != "pass":
            raise AssertionError(f"\n{self}")

    def to_dict(self) -> dict[str, Any]:
        """Everything but the arrays, as strict JSON: an error that is not finite becomes None."""
        rows = [
            {
                "name": row.name,
                "shape": list(row.shape),
                "verdict": row.verdict,
                "error": row.error if math.isfinite(row.error) else None,
                "remark": row.remark,
                "follows": row.follows,
                "wrong_entries": [list(index) for index in row.wrong_entries],
            }
            for row in self.rows
        ]
        summary = (
            "verdict",
            "first_wrong",
            "method",
            "match",
            "right",
            "fix",
            "mended",
            "notes",
            "unchecked",
        )
        found = {key: (x := getattr(self, key)) and asdict(x) for key in ("cause", "location")}
        mistakes, *others = (list(map(asdict, told)) for told in [self.mistakes, *self.alternatives])
        listed = {"mistakes": mistakes, "alternatives": others, "rows": rows}
        return {key: getattr(self, key) for key in summary} | found | listed

    def plot(self, *names: str) -> Any:
        """A Matplotlib figure of hand, auto and their difference: for `names`, or the first wrong rows."""
        by_name = {row.name: row for row in self.rows}
        if unknown := [name for name in names if name not in by_name]:
            raise ValueError(f"No row is called {unknown[0]!r}. The rows are {', '.join(by_name)}.")
        notable = [row for row in self.rows if row.verdict != "pass"] or self.rows
        rows = [by_name[name] for name in names] or notable[:6]
        return heat_maps([(row.name, row.hand, row.auto) for row in rows])

    def _headline(self) -> str:
        total, count = len(self.rows), sum(row.verdict == self.verdict for row in self.rows)
        one = "Jacobian" if self.jacobian else "gradient"
        some = f"The {one}" if total == 1 else f"{count} of {total} {one}s"
        if self.first_wrong == "loss":
            return "The loss differs."
        if self.verdict == "fail":
            first = f" The first wrong one is {self.first_wrong}." * (total > 1)
            if self.location:
                step = "The first wrong step" if self.fix else "One wrong step"
                first = f" {step} is {'most likely ' * bool(self.alternatives)}in {self.location}:"
            return f"{some} differ{'s' * (count == 1)}.{first}"
        if self.verdict == "pass":
            source = "the tape" if self.method == "tape" else self.method
            return f"{some} agree{'s' * (count == 1)} with {source}."
        return f"{some} could not be judged." if total else "No gradient could be checked."

    def _shown(self) -> list[Row]:
        if len(self.rows) <= _SHOWN_ROWS:
            return self.rows
        return ([row for row in self.rows if row.verdict != "pass"] or self.rows)[:_SHOWN_ROWS]

    def _findings(self) -> list[str]:
        lines = []
        if hidden := len(self.rows) - len(self._shown()):
            lines.append(f"{hidden} more rows are in report.rows.")
        if self.first_wrong and (self.jacobian or self.cause is None):
            lines += _entries(next(row for row in self.rows if row.verdict == "fail"))
        lines += [] if self.mistakes else self._cause()
        lines += [f"Note: {note}" for note in self.notes]
        if self.unchecked:
            lines.append(f"Not checked: {listed(self.unchecked)}")
        return lines

    def _mistakes(self) -> list[str]:
        lines: list[str] = []
        for mistake in self.mistakes:
            heading = f"The next is in {mistake.location}:" if mistake.cause else "It needs a new line too:"
            lines += [*["", heading, ""] * bool(lines), *mistake.difference(), ""]
            lines += [f"Cause: {mistake.cause.text}"] if mistake.cause else []
        changes = "that one change" if len(self.mistakes) == 1 else f"those {len(self.mistakes)} changes"
        if self.fix:
            lines.append(f"With {changes} your code passes.")
        elif self.mistakes:
            lines += [f"With {changes} these pass: {listed(self.mended)}."] * bool(self.mended)
            lines.append("There is a further mistake, which no edit mended.")
        for i, others in enumerate(self.alternatives):
            opening = "Or" if i else "The numbers cannot tell which line you meant. It also passes"
            places = " and ".join(dict.fromkeys(str(mistake.location) for mistake in others))
            lines += ["", f"{opening} with a change in {places} instead:", ""]
            lines += [line for mistake in others for line in mistake.difference()]
        return lines

    def _cause(self) -> list[str]:
        lines = []
        if self.cause is not None:
            lines.append(f"Cause: {self.cause.text}")
        elif self.first_wrong:
            lines.append("Cause: none found. Your numbers do not point to one known mistake.")
        if self.match is not None:
            changes = "that one change" if self.changes == 1 else "those changes"
            source = "the tape reproduces" if self.method == "tape" else "the reference reproduces"
            lines.append(
                f"With {changes} {source} your numbers "
                + (f"to {self.match:.0e}." if self.match else "exactly.")
            )
        if self.right is not None:
            lines.append(f"Right: {self.right}")
        return lines

    def table(self) -> str:
        """The rows as text."""
        table = [row.cells() for row in self._shown()]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return "\n".join("  " + "  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table)

    def __repr__(self) -> str:
        headline = f"{self.verdict.upper()}  {self._headline()}"
        parts = [headline, "\n".join(self._mistakes()), self.table(), "\n".join(self._findings())]
        return "\n\n".join(filter(None, parts))

    def _repr_html_(self) -> str:
        def tag(name: str, text: str, style: str) -> str:
            return f'<{name} style="{style}">{html.escape(text)}</{name}>'

        def table_row(row: Row) -> str:
            cell = "text-align:left;padding:0.1em 0.8em;font-family:monospace;"
            styles = [cell, cell, f"{cell}font-weight:bold;color:{_COLOURS[row.verdict]}", cell, cell]
            shade = ' style="background:#d1242f22"' if row.name == self.first_wrong else ""
            return f"<tr{shade}>{''.join(map(tag, ['td'] * 5, row.cells(), styles))}</tr>"

        def paragraph(line: str) -> str:
            font = "monospace" if line.startswith(("Right", " ")) else "inherit"
            sign = re.match(r" +\d+ ([-+]) ", line)
            shade = f";background:{_COLOURS['pass' if sign[1] == '+' else 'fail']}22" if sign else ""
            return tag("div", line, f"white-space:pre-wrap;min-height:0.5em;font-family:{font}{shade}")

        verdict = tag("b", self.verdict.upper(), f"color:{_COLOURS[self.verdict]}")
        table = "".join(map(table_row, self._shown()))
        mistakes, findings = (
            "".join(map(paragraph, lines)) for lines in (self._mistakes(), self._findings())
        )
        return (
            f"<div><p>{verdict} {html.escape(self._headline())}</p>{mistakes}"
            f'<table style="border-collapse:collapse;margin:0.8em 0">{table}</table>{findings}</div>'
        )


def listed(names: list[str]) -> str:
    return ", ".join(names[:12]) + (f" and {len(names) - 12} more" if len(names) > 12 else "")


def _entries(row: Row) -> list[str]:
    shown = row.wrong_entries[:_SHOWN_ENTRIES]
    lines = [
        f"  {row.name}{list(i) or ''}  hand {row.hand[i]:< 16.9g} auto {row.auto[i]: .9g}" for i in shown
    ]
    return [f"Wrong entries: {row.wrong.sum()} of {row.wrong.size}", *lines] if shown else []
