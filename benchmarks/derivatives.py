"""`grad`, `jacobian`, `hessian` and `hvp` of NumPy code: against HIPS autograd and JAX."""

from argparse import Namespace

from benchmarks.race import Contender, race
from benchmarks.report import COLUMNS, Report

# Transform, function, and a small and a large number of variables.
PROBLEMS = [
    ("grad", "rosenbrock", 10, 100_000),
    ("grad", "logistic", 10, 500),
    ("jacobian", "layers", 10, 300),
    ("hessian", "rosenbrock", 10, 300),
    ("hessian", "logistic", 10, 200),
    ("hvp", "rosenbrock", 10, 100_000),
    ("hvp", "logistic", 10, 500),
]
# Eager code copies a captured array, to be safe from writes. With a large one, only `jit` has a target.
CAPTURING = {"logistic", "layers"}


def run(report: Report, options: Namespace) -> None:
    note = "Time per call in float64. The functions are in `benchmarks/functions.py`."
    report.table("Derivatives of NumPy code", note, "transform", "function", "variables", "mode", *COLUMNS)
    for transform, function, small, large in PROBLEMS:
        if options.only and not {transform, function} & set(options.only):
            continue
        for n in small, large:
            problem = transform, function, n
            field = [
                Contender("eager", "ours.derivative", (*problem, False)),
                Contender("HIPS autograd", "with_autograd.derivative", problem),
                Contender("jit", "ours.derivative", (*problem, True)),
                Contender("jax.jit", "with_jax.derivative", problem),
            ]
            race(field, options.rounds, 1e-9)
            eager = None if n == large and function in CAPTURING else 1.6
            report.row(transform, function, f"{n:,}", "eager", *report.versus(field[:2], eager))
            report.row(
                transform, function, f"{n:,}", "compiled", *report.versus(field[2:], 2 if n == small else 1)
            )
