"""The compiled programs of `models.py` at drawn sizes, against JAX and PyTensor."""

from argparse import Namespace

import numpy as np

from benchmarks import models
from benchmarks.race import Contender, race, race_cold
from benchmarks.report import COLUMNS, Report, duration, fastest, figure, speedup, timing

LEAST, MEAN = 1.5, 5
TOLERANCE = 1e-3  # half of the programs are in float32
# Only the sizes are wanted from this library, and nothing is run.
_NO_LIBRARY = models.Library(np, *[lambda f: f] * 5)


def _rows(options: Namespace) -> list[tuple[str, str, tuple[str, int, bool]]]:
    """Each program's name, its sizes in words, and what a contender needs to draw it."""
    jobs = [(name, options.seed, large) for name in models.MODELS for large in (False, True)]
    return [
        (job[0], ", ".join(f"{word} {n}" for word, n in models.problem(_NO_LIBRARY, *job)[1].items()), job)
        for job in jobs
        if not options.only or job[0] in options.only
    ]


def run(report: Report, options: Namespace) -> None:
    report.table(
        f"Programs beyond the MLP step, seed {options.seed}",
        "Time per call of the compiled programs in `benchmarks/models.py`, each at a small and a large drawn "
        "size. Both libraries run the same source, with their own `vmap` and `scan`.",
        *("program", "sizes", *COLUMNS),
    )
    ratios = []
    for name, sizes, job in _rows(options):
        field = [Contender("jit", "ours.program", job)]
        for setting in ("one core", "unroll 4", "whole loops")[: 3 if name in models.LOOPED else 1]:
            field.append(Contender(f"jax.jit, {setting}", "with_jax.program", (*job, setting)))
        field.append(Contender("jax.jit", "with_jax.program", job))
        race(field, options.rounds, TOLERANCE)
        report.row(name, sizes, *report.versus(field, LEAST))
        ratios.append(speedup(field[0], fastest(field[1:])))
    mean = np.exp(np.mean(np.log(ratios))) if ratios else np.nan
    report.row(f"**geometric mean of {len(ratios)}**", "", "", "", "", *report.judge(mean, MEAN))


def first_call(report: Report, options: Namespace) -> None:
    rounds = min(options.rounds, 3)
    report.table(
        f"First calls of those programs, seed {options.seed}",
        f"With the trace and compilation, in each of {rounds} fresh processes. Ours loads LLVM inside this "
        "call; JAX has loaded XLA before it.",
        *("program", "sizes", *COLUMNS),
    )
    for name, sizes, job in _rows(options):
        pair = [Contender("jit", "ours.program", job), Contender("jax.jit", "with_jax.program", job)]
        race_cold(pair, rounds, TOLERANCE)
        report.row(name, sizes, *report.versus(pair, 1))


def pytensor(report: Report, options: Namespace) -> None:
    report.table(
        f"The same programs in PyTensor, seed {options.seed}",
        "No targets here. PyTensor runs on its default back end, Numba, and keeps compiled code on disk, so "
        "its first call is quicker when the benchmark has run before.",
        *("program", "sizes", "ours", "PyTensor", "ratio", "PyTensor's first call"),
    )
    for name, sizes, job in _rows(options):
        peer = Contender("PyTensor", "with_pytensor.program", job)
        race([peer, ours := Contender("jit", "ours.program", job)], options.rounds, TOLERANCE)
        if peer.failure or ours.failure:
            report.row(name, sizes, timing(ours), timing(peer), "", "")
        else:
            first = duration(peer.starts[0].first_call)
            report.row(name, sizes, timing(ours), timing(peer), f"{figure(speedup(ours, peer))}×", first)
