"""How time and memory grow with ten times the rows, the width, the depth, and the ops to compile."""

from argparse import Namespace
from dataclasses import replace
from statistics import median

import numpy as np

from benchmarks.race import Contender, race, race_cold
from benchmarks.report import Report, timing
from benchmarks.workloads import Workload

BASE = Workload((64, 64, 64, 10), 64, "tanh", "adam", batches=1500)
GROWN = {
    "rows": replace(BASE, batches=15_000),
    "width": replace(BASE, layers=(64, 640, 640, 10)),
    "depth": replace(BASE, layers=(64, *[64] * 20, 10)),
}
SLACK = 1.5  # growth counts as linear up to this multiple of the growth in work


def _cold(contender: Contender) -> Contender:
    race_cold([contender], 1, None)
    return contender


def _peak(contender: Contender) -> float:
    return np.nan if contender.failure else contender.starts[0].peak / 1e6


def _time(contender: Contender) -> float:
    return np.nan if contender.failure else median(contender.times)


def _epoch(w: Workload, rounds: int) -> Contender:
    contender = Contender("fit", "ours.fit", (w, 1))
    race([contender], rounds, None)
    contender.times = [step * w.steps_per_epoch for step in contender.times]
    return contender


def run(report: Report, options: Namespace) -> None:
    report.table(
        "Growth",
        f"One epoch of `fit` on {BASE.rows:,} rows ({BASE}), then ten times as much. Memory is the peak of a "
        f"fresh process, less that of one training on a single batch. The target is {SLACK} times the "
        "growth in arithmetic.",
        *("ten times the", "measure", "before", "after", "ratio", "target", "verdict"),
    )
    if grown := {name: w for name, w in GROWN.items() if not options.only or name in options.only}:
        _training(report, grown, options.rounds)
    if not options.only or "ops" in options.only:
        before, after = (_cold(Contender("jit", "ours.compiled_chain", (n, 16))) for n in (1000, 10_000))
        cells = timing(before), timing(after), *report.judge(_time(after) / _time(before), 10 * SLACK, True)
        report.row("ops, from 1,000", "first call of `jit`", *cells)


def _training(report: Report, grown: dict[str, Workload], rounds: int) -> None:
    floor = _peak(_cold(Contender("fit", "ours.fit", (replace(BASE, batches=1), 1))))
    base_cold, base_warm = _cold(Contender("fit", "ours.fit", (BASE, 1))), _epoch(BASE, rounds)
    for name, w in grown.items():
        cold, warm = _cold(Contender("fit", "ours.fit", (w, 1))), _epoch(w, rounds)
        work = w.flops * w.rows / (BASE.flops * BASE.rows)
        for measure, before, after in ("epoch", base_warm, warm), ("first epoch, compiling", base_cold, cold):
            verdict = report.judge(_time(after) / _time(before), SLACK * work, at_most=True)
            report.row(name, measure, timing(before), timing(after), *verdict)
        sizes = _peak(base_cold) - floor, _peak(cold) - floor
        verdict = report.judge(sizes[1] / sizes[0], SLACK * work, at_most=True)
        report.row(name, "memory", *("" if np.isnan(size) else f"{size:.0f} MB" for size in sizes), *verdict)
