"""Time tinygrad_mlp against its peers, and write report.md and steps.png."""

import argparse
import compileall
import importlib.resources
from pathlib import Path

from benchmarks import cold, derivatives, drawn, extras, fashion, growth, models, programs, serving, steps
from benchmarks.race import stop_all
from benchmarks.report import Report
from benchmarks.workloads import STANDARD

# Each section, and the names that `--only` picks its rows by.
SECTIONS = {
    "steps": (steps.run, STANDARD),
    "others": (steps.others, STANDARD),
    "first-call": (cold.first_call, STANDARD),
    "memory": (cold.memory, STANDARD),
    "drawn": (drawn.run, []),
    "programs": (programs.run, models.MODELS),
    "programs-cold": (programs.first_call, models.MODELS),
    "pytensor": (programs.pytensor, models.MODELS),
    "derivatives": (derivatives.run, dict.fromkeys(name for row in derivatives.PROBLEMS for name in row[:2])),
    "prediction": (serving.prediction, serving.NETWORKS),
    "refits": (serving.refits, serving.SWEPT),
    "sweeps": (serving.sweeps, serving.SWEPT),
    "extras": (extras.run, extras.PARTS),
    "loops": (extras.loops, []),
    "growth": (growth.run, [*growth.GROWN, "ops"]),
}


def parse() -> argparse.Namespace:
    listing = "\n".join(f"  {name:14} {' '.join(rows)}" for name, (_, rows) in SECTIONS.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=f"sections, and their rows for --only (drawn rows go by number):\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("sections", nargs="*", metavar="section", help="default: all")
    add("--only", nargs="+", metavar="ROW", help="run these rows only")
    add("--interface", nargs="+", choices=steps.INTERFACES, help="in steps, run these interfaces only")
    add("--rounds", type=int, default=5, help="timed rounds for each contender (default: 5)")
    add("--seed", type=int, default=0, help="of the drawn workloads and programs (default: 0)")
    add("--count", type=int, default=24, help="of the drawn workloads (default: 24)")
    add("--out", type=Path, default="build/benchmarks", help="folder for the results (default: %(default)s)")
    add(
        "--fashion-mnist",
        type=Path,
        default=fashion.FOLDER,
        metavar="FOLDER",
        help="holds its .gz files (default: where Debian's dataset-fashion-mnist puts them)",
    )
    options = parser.parse_args()
    options.sections = options.sections or list(SECTIONS)
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no section is called {min(unknown)}. Choose from: {', '.join(SECTIONS)}")
    rows = {row for name in options.sections for row in SECTIONS[name][1]}
    rows |= set(map(str, range(options.count if "drawn" in options.sections else 0)))
    if unknown := set(options.only or []) - rows:
        parser.error(f"these sections have no row called {min(unknown)}. --help lists the rows")
    if options.rounds < 1 or options.seed < 0:
        parser.error("--rounds must be at least 1, and --seed at least 0")
    return options


def main() -> None:
    options, report = parse(), Report()
    options.out.mkdir(parents=True, exist_ok=True)
    # The installer gave the peers bytecode. A checkout may have none, which would count in the cold rows.
    compileall.compile_dir(str(importlib.resources.files("tinygrad_mlp")), quiet=1)
    report.open(options.rounds)
    try:
        for name in options.sections:
            SECTIONS[name][0](report, options)
        report.close()
    finally:
        (options.out / "report.md").write_text("\n".join(report.lines) + "\n", encoding="utf-8")
        stop_all()


if __name__ == "__main__":
    main()
