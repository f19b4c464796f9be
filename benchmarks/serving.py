"""What small networks are used for: prediction, and many small fits."""

from argparse import Namespace
from dataclasses import replace
from statistics import geometric_mean

import numpy as np

from benchmarks.peak import CORES
from benchmarks.race import Contender, race, race_cold
from benchmarks.report import COLUMNS, Report, fastest, speedup, timing
from benchmarks.workloads import STANDARD, Workload

NETWORKS = ("digits", "tabular", "deep", "mnist", "drawn-1", "drawn-2", "drawn-3", "estimator", "varying")
SWEPT = {
    "narrow": Workload((30, 32, 2), 32, "relu", "adam", batches=14),
    "broad": Workload((30, 100, 2), 32, "relu", "adam", batches=14),
    "two-layer": Workload((64, 64, 64, 10), 32, "tanh", "adam", batches=14),
}
_ROWS = (1, 256, 20_000)


def _drawn(rng: np.random.Generator) -> tuple[Workload, list[int]]:
    def between(low: int, high: int) -> int:
        return round(np.exp(rng.uniform(np.log(low), np.log(high))))

    layers = between(4, 200), *(between(8, 200) for _ in range(rng.integers(1, 4))), between(2, 20)
    activation = str(rng.choice(["relu", "tanh", "sigmoid"]))
    return Workload(layers, 1, activation, "adam"), [1, between(2, 1000), between(1000, 50_000)]


def _predicting(interface: str, w: Workload, sizes: list[int], rounds: int) -> list[Contender]:
    field = [Contender(interface, f"predicting.{interface}", (w, sizes))]
    for threads in sorted({1, CORES}):
        name = f"ONNX Runtime, {threads} thread{'s' * (threads > 1)}"
        field.append(Contender(name, "predicting.onnx_runtime", (w, sizes, threads)))
    race(field, rounds, 1e-5)
    return field


def prediction(report: Report, options: Namespace) -> None:
    report.table(
        "Prediction",
        "`predict_proba` from a float32 array to a new array, against `InferenceSession.run` on the exported "
        "network. Both have been called often before. Ours also checks that the rows are finite.",
        *("network", "rows", *COLUMNS),
    )
    rng, ratios = np.random.default_rng(options.seed), []
    cases = {name: (STANDARD[name], _ROWS) if name in STANDARD else _drawn(rng) for name in NETWORKS[:-2]}
    cases["estimator"] = STANDARD["digits"], _ROWS
    for name, (w, counts) in cases.items():
        interface = "estimator" if name == "estimator" else "model"
        for rows in counts if not options.only or name in options.only else ():
            ours, *peers = field = _predicting(interface, w, [rows], options.rounds)
            label = f"{name}: {'-'.join(map(str, w.layers))}, {w.activation}"
            report.row(label, f"{rows:,}", *report.versus(field, 2 if rows == 1 else 1))
            ratios.append(speedup(ours, fastest(peers)))
    if not options.only or "varying" in options.only:
        field = _predicting("model", STANDARD["digits"], rng.integers(1, 500, 100).tolist(), options.rounds)
        report.row("varying: digits", "1 to 500", *report.versus(field, 1))
    if ratios:
        report.row("geometric mean of the fixed sizes", *[""] * 4, *report.judge(geometric_mean(ratios), 2))


def _swept(options: Namespace) -> dict[str, Workload]:
    return {name: w for name, w in SWEPT.items() if not options.only or name in options.only}


def refits(report: Report, options: Namespace) -> None:
    report.table(
        "A new model of a known shape",
        "Making a model and fitting it for 20 epochs of 448 rows, against its 280 compiled steps alone.\n\n"
        + "\n".join(f"- {name}: {w}" for name, w in _swept(options).items()),
        *("network", "interface", "whole fit", "the steps alone", "times the steps", "target", "verdict"),
    )
    for name, w in _swept(options).items():
        *fits, steps = (Contender(x, f"sweeping.one_{x}", (w,)) for x in ("fit", "estimator", "training"))
        race([*fits, steps], options.rounds, None)
        for fit in fits:
            verdict = report.judge(speedup(steps, fit), 3, at_most=True)
            report.row(name, fit.name, timing(fit), timing(steps), *verdict)


def sweeps(report: Report, options: Namespace) -> None:
    rounds = min(options.rounds, 3)
    report.table(
        "A sweep of 250 fits, cold",
        "10 rates, 5 penalties and 5 folds of 562 rows, each fitted for 20 epochs and scored on its held-out "
        f"rows, in each of {rounds} fresh processes. Compiling and starting workers count, and imports do "
        "not. JAX runs them all as one `vmap` of a `scan`. The verdict is on our quickest way.",
        *("network", "a plain loop", f"{CORES} threads", f"{CORES} processes", *COLUMNS[1:]),
    )
    for name, w in _swept(options).items():
        job = (replace(w, batches=17, ragged=18),)
        ours = [
            Contender(x, "sweeping.sweep", (*job, x)) for x in ("sequential", "threading", "multiprocessing")
        ]
        peers = [Contender("JAX", "sweeping_with_jax.sweep", (*job, x)) for x in (False, True)]
        race_cold([*ours, *peers], rounds, w.tolerance)
        report.row(name, *map(timing, ours), *report.versus([fastest(ours), *peers], 3)[1:])
