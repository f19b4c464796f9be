"""A training step on the six standard workloads, through each interface and in the other libraries."""

from argparse import Namespace
from statistics import median

from benchmarks import chart
from benchmarks.peak import peak_flops
from benchmarks.race import Contender, race
from benchmarks.report import COLUMNS, Report, duration, fastest, speedup, timing
from benchmarks.workloads import STANDARD, Workload, chosen

# Each interface's title, and its targets in the order of STANDARD.
INTERFACES = {
    "fit": ("fit, native, against a lax.scan epoch", (12, 3, 3, 3, 1.4, 1.1)),
    "jit": ("jit step, native, against jax.jit", (4, 3, 2.5, 3.5, 1.7, 1.1)),
    "numpy": ("jit step, NumPy only, against hand-written NumPy", (2, 2, 1.5, 2, 1.2, 1)),
    "eager": ("eager step, against PyTorch eager", (2, 1.8, 1.3, 1.5, 0.9, 0.8)),
}


def contenders(interface: str, w: Workload) -> list[Contender]:
    """Ours, then the peer in each setting that is its fastest somewhere."""
    job = w, w.epochs_lasting(0.1 if interface == "fit" else 0.01)
    return {
        "fit": [
            Contender("fit", "ours.fit", job),
            Contender("lax.scan, unroll 4, async", "with_jax.scan", (*job, 4, True, "unsafe_rbg")),
            Contender("lax.scan", "with_jax.scan", job),
        ],
        "jit": [
            Contender("jit", "ours.loop", (*job, "native")),
            Contender("jax.jit, async", "with_jax.jit_step", (*job, True, "unsafe_rbg")),
            Contender("jax.jit", "with_jax.jit_step", job),
        ],
        "numpy": [
            Contender("jit on NumPy", "ours.loop", (*job, "numpy")),
            Contender("NumPy", "with_numpy.by_hand", job),
        ],
        "eager": [
            Contender("eager", "ours.loop", job),
            Contender("PyTorch, 1 thread", "with_torch.eager", (*job, 1)),
            Contender("PyTorch", "with_torch.eager", job),
        ],
    }[interface]


def run(report: Report, options: Namespace) -> None:
    report.table(
        "Training step",
        "Time per step. Every round trains for the same number of steps from the same weights, and `fit` is "
        "one whole call, input checks included. Share of peak counts the matrix products alone.\n\n"
        + "\n".join(f"- {name}: {w}" for name, w in chosen(options.only).items()),
        *("interface", "workload", *COLUMNS, "our share of peak"),
    )
    panels: dict[str, dict[str, float]] = {}
    for interface in options.interface or INTERFACES:
        title, targets = INTERFACES[interface]
        for name, w in chosen(options.only).items():
            target = targets[list(STANDARD).index(name)]
            ours, *peers = field = contenders(interface, w)
            race(field, options.rounds, w.tolerance)
            share = "" if ours.failure else f"{w.flops / median(ours.times) / peak_flops():.1%}"
            report.row(title.split(", against")[0], name, *report.versus(field, target), share)
            panels.setdefault(title, {})[name] = speedup(ours, fastest(peers))
    if panels:
        chart.draw(panels, options.out / "steps.png")


def others(report: Report, options: Namespace) -> None:
    report.table(
        "The same step elsewhere",
        "No targets here. scikit-learn starts from its own weights and has one output for two classes, so "
        "it is timed without the check of its result. The limit is the step's products at the measured peak.",
        *("workload", "torch.compile (loss only)", "HIPS autograd", "MyGrad", "scikit-learn"),
        *("products alone in NumPy", "limit"),
    )
    for name, w in chosen(options.only).items():
        checked = [
            Contender("torch.compile", "with_torch.eager", (w, 1, None, True)),
            Contender("HIPS autograd", "with_autograd.eager", (w, 1)),
            Contender("MyGrad", "with_mygrad.eager", (w, 1)),
        ]
        unchecked = [
            Contender("scikit-learn", "estimators.steps", ("sklearn.neural_network", w, 1)),
            Contender("NumPy", "with_numpy.products", (w,)),
        ]
        race(checked, options.rounds, w.tolerance)
        race(unchecked, options.rounds, tolerance=None)
        report.row(name, *map(timing, checked + unchecked), duration(w.flops / peak_flops()))
