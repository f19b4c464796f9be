"""Fresh workloads from a seed, against JAX, so that no tuning can key on the standard sizes."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.race import Contender, agree, race
from benchmarks.report import COLUMNS, Report, fastest, figure, speedup
from benchmarks.steps import contenders
from benchmarks.workloads import Workload

SMOOTH = ("tanh", "sigmoid", "gelu", "silu", "softplus")
ACTIVATIONS = (*SMOOTH, "relu", "leaky_relu", "elu", "identity")
OPTIMIZERS = ("sgd", "momentum", "nesterov", "adam", "adamw")
HEADS = ("softmax", "sigmoid", "linear")
BATCHES = (1, 7, 100, 1000, 13, 32, 50, 255)
# Kinds take turns, so that any dozen workloads in a row hold them all.
KINDS = ("mlp", "residual", "dropout", "shuffle", "custom", "physics")
KINDS += ("ragged", "rosenbrock", "mlp", "shuffle", "residual", "mlp")
SMALL_FLOPS = 5e6


def draw(seed: int, number: int) -> tuple[str, Workload]:
    """The interface and the workload at this place of the seed's list."""
    rng, kind = np.random.default_rng([seed, number]), KINDS[number % len(KINDS)]

    def in_turn(choices: tuple[Any, ...]) -> Any:
        """Goes through all the choices, in a fresh order each time round."""
        lap, place = divmod(number, len(choices))
        return choices[np.random.default_rng([seed, lap, len(choices)]).permutation(len(choices))[place]]

    def size(low: int, high: int) -> int:
        return round(np.exp(rng.uniform(np.log(low), np.log(high))))

    batch, loss = in_turn(BATCHES), in_turn(HEADS)
    n_in, hidden, n_out = size(2, 500), [size(3, 400) for _ in range(rng.integers(1, 5))], size(1, 30)
    w = Workload(
        (n_in, *hidden, n_out + (loss == "softmax")),
        batch,
        in_turn(ACTIVATIONS),
        in_turn(OPTIMIZERS),
        loss,
        dtype="float64" if rng.random() < 0.3 else "float32",
    )
    changes = {
        "residual": {
            "model": "residual",
            "layers": (n_in, *[size(8, 200)] * (len(hidden) + 1), w.layers[-1]),
        },
        "physics": {
            "model": "physics",
            "layers": (size(1, 4), *hidden, 1),
            "loss": "linear",
            "activation": str(rng.choice(SMOOTH)),
        },
        "custom": {"loss": "custom"},
        "dropout": {"dropout": round(rng.uniform(0.1, 0.5), 2)},
        "shuffle": {"shuffle": True},
        "ragged": {"batch": max(batch, 7), "ragged": int(rng.integers(1, max(batch, 7)))},
    }
    interface = "fit" if kind == "shuffle" or rng.random() < 0.6 else "jit"
    return interface, replace(w, **changes.get(kind, {}))


def _race_training(interface: str, w: Workload, rounds: int) -> list[Contender]:
    field, plain = contenders(interface, w), replace(w, dropout=0.0, shuffle=False)
    if plain != w:  # the two random streams differ, so agreement is checked without them
        twins = contenders(interface, plain)
        agree([twins[0], twins[-1]], w.tolerance)
        field[0].failure = twins[0].failure
    race(field, rounds, w.tolerance if plain == w else None)
    return field


def _race_rosenbrock(n: int, rounds: int) -> list[Contender]:
    pair = [
        Contender("jit", "ours.scipy_gradient", (n,)),
        Contender("jax.jit", "with_jax.scipy_gradient", (n,)),
    ]
    race(pair, rounds, 1e-6)
    return pair


def run(report: Report, options: Namespace) -> None:
    report.table(
        f"Drawn workloads, seed {options.seed}",
        "Time per step, or per gradient that SciPy's L-BFGS asks for. With dropout or shuffling, results are "
        "compared with both switched off. JAX's async setting draws its masks by RBG, the other by "
        "Threefry.",
        *("number", "interface", "workload", "MFLOP", *COLUMNS),
    )
    ratios, small = [], []
    for number in range(options.count):
        if options.only and str(number) not in options.only:
            continue
        interface, w = draw(options.seed, number)
        if KINDS[number % len(KINDS)] == "rosenbrock":
            n = w.layers[0] * w.layers[1]
            interface, label, flops = "jit", f"Rosenbrock in {n} variables, float64, from SciPy", 16 * n
            field = _race_rosenbrock(n, options.rounds)
        else:
            label, flops, field = str(w), w.flops, _race_training(interface, w, options.rounds)
        report.row(number, interface, label, figure(flops / 1e6), *report.versus(field, 0.9))
        ratios.append(speedup(field[0], fastest(field[1:])))
        small += ratios[-1:] * (flops < SMALL_FLOPS)
    if small:
        mean = report.judge(np.exp(np.mean(np.log(small))), 2)
        report.row("", "", f"**geometric mean of the {len(small)} under 5 MFLOP**", "", "", "", "", *mean)
    if ratios:
        report.row(
            "", "", f"**worst of all {len(ratios)}**", "", "", "", "", *report.judge(np.min(ratios), 0.9)
        )
