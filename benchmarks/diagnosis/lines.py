"""Score the line, the fix and the cause, on whole programs in the styles that people write."""

import argparse
import itertools
import random
import runpy
import statistics
import tempfile
import time
import traceback
from collections import defaultdict
from pathlib import Path

import numpy as np

import tinygrad_mlp as tm
from benchmarks.diagnosis.chosen import planted
from benchmarks.diagnosis.mutation import mutants
from tinygrad_mlp.check.script import check_script
from tinygrad_mlp.check.turn import CannotTell

PROGRAMS = Path(__file__).with_name("programs")
_numbers = itertools.count()


def checked(source, folder):
    """The report on a program: from its own `check`, or as a script if it has none."""
    path = Path(folder, f"program{next(_numbers)}.py")
    path.write_text(source)
    if "def check(" not in source:
        return check_script(str(path), [], None, None)
    return runpy.run_path(str(path))["check"](tm, np.random.default_rng(0))


def same_gradients(report, right):
    hands = {row.name: row.hand for row in report.rows}
    return all(
        row.name in hands
        and hands[row.name].shape == row.hand.shape
        and np.abs(hands[row.name] - row.hand).max() <= 1e-7 * np.abs(row.hand).max()
        for row in right.rows
    )


def mended(source, report):
    for mistake in report.mistakes:
        lines = source.splitlines(keepends=True)
        before, rest = (
            "".join(lines[: mistake.location.line - 1]),
            "".join(lines[mistake.location.line - 1 :]),
        )
        source = before + rest.replace(mistake.location.source, mistake.fix, 1)
    return source


def score(mutant, right, folder):
    """Marks for the questions that apply, and the report. None if the mutant cannot run or does no harm."""
    began = time.perf_counter()
    try:
        report = checked(mutant.source, folder)
    except Exception as error:
        in_the_program = any(folder in frame.filename for frame in traceback.extract_tb(error.__traceback__))
        if not (in_the_program or isinstance(error, CannotTell)):
            raise
        return None
    seconds = time.perf_counter() - began
    if same_gradients(report, right) or len(report.rows) < len(right.rows):
        return None
    line = report.location and report.location.line
    works = report.fix is not None and same_gradients(checked(mended(mutant.source, report), folder), right)
    marks = {
        "verdict right": report.verdict == "fail",
        "the faulty line named": line == mutant.line,
        "a fix that gives the right gradients": works,
        "no other line named": line in (None, mutant.line),
        "no fix that fails": works or report.fix is None,
    }
    if mutant.kinds:
        marks["cause right"] = report.cause is not None and report.cause.kind in mutant.kinds
        marks["no other cause given"] = report.cause is None or marks["cause right"]
    return marks, seconds, report


def sampled(source, seed):
    """All mutants, in an order that takes from each way of mutating in turn."""
    by_way = defaultdict(list)
    for mutant in mutants(source):
        by_way[mutant.how].append(mutant)
    rng = random.Random(seed)
    ways = rng.sample(list(by_way.values()), len(by_way))
    return filter(None, itertools.chain(*itertools.zip_longest(*(rng.sample(x, len(x)) for x in ways))))


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.diagnosis.lines", description=__doc__)
    parser.add_argument("programs", nargs="*", type=Path, default=sorted(PROGRAMS.glob("*.py")))
    parser.add_argument("--mutants", type=int, default=10, help="for each program; default: 10")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-chosen", action="store_true")
    options = parser.parse_args()
    tally, times = defaultdict(lambda: defaultdict(list)), []
    with tempfile.TemporaryDirectory() as folder:
        for path in options.programs:
            right = checked(source := path.read_text(), folder)
            right.assert_ok()
            chosen = () if options.no_chosen else planted(path.stem, source)
            for group, some in (("chosen", chosen), ("mechanical", sampled(source, options.seed))):
                scored = ((m, found) for m in some if (found := score(m, right, folder)))
                for mutant, (marks, seconds, report) in itertools.islice(
                    scored, None if group == "chosen" else options.mutants
                ):
                    times.append(seconds)
                    for question, mark in marks.items():
                        tally[question][group].append(mark)
                    if not all(marks.values()):
                        text = mutant.source.splitlines()[mutant.line - 1].strip()
                        found = [(m.location.line, m.fix) for m in report.mistakes]
                        print(f"missed: {path.stem}:{mutant.line} `{text}`: {found} {report.cause}")
    print("\n| | chosen | mechanical |\n|---|---|---|")
    for question, groups in tally.items():
        cells = [
            f"{sum(groups[g])} of {len(groups[g])}" if groups[g] else "" for g in ("chosen", "mechanical")
        ]
        print(f"| {question} | {' | '.join(cells)} |")
    print(f"\nSeconds: median {statistics.median(times):.2f}, at most {max(times):.1f}")


if __name__ == "__main__":
    main()
