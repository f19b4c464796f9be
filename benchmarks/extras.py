"""Everything else with a target: cost per op, the estimator, the checker, the import, and vectorising."""

import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from benchmarks.race import Contender, race, race_cold
from benchmarks.report import COLUMNS, Report, figure, speedup, timing
from benchmarks.steps import contenders
from benchmarks.workloads import STANDARD, Workload

Rows = Iterator[tuple[str, list[Contender], float]]  # a label, contenders that have run, and the target


def per_op(options: Namespace) -> Rows:
    pair = [Contender("eager", "ours.chain", (200, 16)), Contender("PyTorch", "with_torch.chain", (200, 16))]
    race(pair, options.rounds, 1e-9)
    yield "eager forward and backward, per op on 16 elements", pair, 1.1


def long_run(options: Namespace) -> Rows:
    """Adam's moments of dead ReLU units decay into subnormal numbers, which some processors are slow on."""
    w = STANDARD["mnist"]
    pair = [replace(contender, args=(w, 30)) for contender in contenders("fit", w)[::2]]
    race(pair, min(options.rounds, 3), w.tolerance)
    yield f"`fit` on mnist, per step of {30 * w.steps_per_epoch:,} with Adam", pair, 1.4


def _estimators(builder: str, *args: Any) -> list[Contender]:
    modules = {"estimator": "tinygrad_mlp.sklearn", "scikit-learn": "sklearn.neural_network"}
    return [Contender(name, f"estimators.{builder}", (module, *args)) for name, module in modules.items()]


def estimator(options: Namespace) -> Rows:
    race_cold(pair := _estimators("fit_digits"), min(options.rounds, 3), 0.1)
    yield "estimator `fit`, cold: digits, float64, 100 hidden units, 200 epochs", pair, 2


def fashion(options: Namespace) -> Rows:
    race_cold(pair := _estimators("fit_fashion", options.fashion_mnist), 1, 0.1)
    yield "estimator `fit`, cold, once: Fashion-MNIST, float32, 256-128-100, 15 epochs", pair, 2


def predict(options: Namespace) -> Rows:
    for rows in 1, 100_000:
        race(pair := _estimators("predict_proba", rows), options.rounds, 1e-9)
        yield f"estimator `predict_proba`, 64-100-10, float64, {rows:,} × 64", pair, 2


def compare(options: Namespace) -> Rows:
    w = Workload((89, 100, 10), 32, "sigmoid", "sgd", dtype="float64", batches=1)
    for mistaken, case in (False, "right gradients"), (True, "a mistake and its diagnosis"):
        ours = Contender("compare", "ours.compare", (w, mistaken))
        race(pair := [ours, Contender("gradcheck", "with_torch.gradcheck", (w,))], min(options.rounds, 3), 0)
        yield f"`compare` on 10,010 parameters: {case}", pair, 100


def importing(options: Namespace) -> Rows:
    pair = [Contender(name, builder="") for name in ("tinygrad_mlp", "numpy")]
    for _ in range(3 * options.rounds):
        for contender in pair:
            code = (
                f"from time import perf_counter as now; t = now(); import {contender.name}; print(now() - t)"
            )
            done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
            if done.returncode:
                contender.failure = "the import raised an error"
            else:
                contender.times.append(float(done.stdout))
    yield "`import`, in at most 1.3 times NumPy's time", pair, 1 / 1.3


PARTS = {
    "op": per_op,
    "long": long_run,
    "estimator": estimator,
    "fashion": fashion,
    "predict": predict,
    "compare": compare,
    "import": importing,
}


def run(report: Report, options: Namespace) -> None:
    note = "Cold rows run in fresh processes, compilation included, and their loss curves must agree to 10%."
    report.table("Other targets", note, "what", *COLUMNS)
    for name, part in PARTS.items():
        if not options.only or name in options.only:
            for label, field, target in part(options):
                report.row(label, *report.versus(field, target))


def loops(report: Report, options: Namespace) -> None:
    w = replace(STANDARD["digits"], batches=1)
    note = f"The same forward pass in plain NumPy, through a 64-32-10 sigmoid network on {w.batch} examples."
    report.table("Loops against vectorised code", note, "at a time", "time", "times the batch's")
    units = ("neuron", "example", "batch")
    field = [Contender(f"NumPy, by {unit}", "with_numpy.forward", (w, unit)) for unit in units]
    race(field, options.rounds, 1e-5)
    for unit, contender in zip(units, field, strict=True):
        report.row(f"one {unit}", timing(contender), f"{figure(speedup(field[-1], contender))}×")
