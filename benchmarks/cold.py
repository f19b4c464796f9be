"""What a fresh process pays: the first compiled call, and peak memory."""

from argparse import Namespace
from dataclasses import replace
from statistics import median

import numpy as np

from benchmarks.race import Contender, race_cold
from benchmarks.report import COLUMNS, Report, duration, timing
from benchmarks.workloads import chosen


def first_call(report: Report, options: Namespace) -> None:
    rounds = min(options.rounds, 3)
    report.table(
        "First compiled call",
        f"One step with its trace and compilation, in each of {rounds} fresh processes. Ours loads LLVM "
        "inside this call; JAX has loaded XLA before it. The last columns add imports and set-up.",
        *("workload", *COLUMNS, "ours from the start", "JAX from the start"),
    )
    for name, w in chosen(options.only).items():
        job = replace(w, batches=1), 1
        pair = [
            Contender("jit", "ours.loop", (*job, "native")),
            Contender("jax.jit", "with_jax.jit_step", job),
        ]
        race_cold(pair, rounds, w.tolerance)
        totals = [
            "" if c.failure else duration(median(s.setup + s.first_call for s in c.starts)) for c in pair
        ]
        report.row(name, *report.versus(pair, 2), *totals)


def memory(report: Report, options: Namespace) -> None:
    report.table(
        "Peak memory",
        "The most resident memory of a fresh process that makes the data and trains one epoch. The ratio is "
        "the smaller peer's over ours.",
        *("workload", "fit", "lax.scan", "PyTorch", "ratio", "target", "verdict"),
    )
    for name, w in chosen(options.only).items():
        builders = {"fit": "ours.fit", "lax.scan": "with_jax.scan", "PyTorch": "with_torch.eager"}
        field = [Contender(label, builder, (w, 1)) for label, builder in builders.items()]
        race_cold(field, 1, w.tolerance)
        peaks = [np.nan if c.failure else c.starts[0].peak / 1e6 for c in field]
        cells = [timing(c) if c.failure else f"{peak:.0f} MB" for c, peak in zip(field, peaks, strict=True)]
        report.row(name, *cells, *report.judge(np.min(peaks[1:]) / peaks[0], 2))
