"""From a traced program to a function that runs it: native kernels, and NumPy between them."""

import contextvars
import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_mlp.compiler.emitter.blocks import count_uses, in_blocks
from tinygrad_mlp.compiler.emitter.calls import Calls
from tinygrad_mlp.compiler.emitter.neighbours import scale_together
from tinygrad_mlp.compiler.passes.general import optimise
from tinygrad_mlp.compiler.planning import memory
from tinygrad_mlp.compiler.planning.lower import lower
from tinygrad_mlp.compiler.planning.schedule import Step, schedule
from tinygrad_mlp.compiler.routine import Routine
from tinygrad_mlp.compiler.source import Source, indented

# `run(arrays, repeats)` returns something true if an op failed, which leaves the state as it was.
Run = Callable[[tuple[Any, ...], int], Any]


def compile_routine(routine: Routine, native: bool) -> Run:
    optimise(routine, fusing=native)
    fresh = {i for i, var in enumerate(routine.arrays) if var in routine.fresh}
    if native:
        from tinygrad_mlp.compiler.native import kernels

        steps = memory.plan(schedule(*lower(routine, True), fresh, kernels.kind_of), fresh)
        runs = [list(run) for _, run in itertools.groupby(steps, lambda step: step.kind == "numpy")]
        segments = kernels.build(steps, [run for run in runs if run[0].kind != "numpy"])
        if segments is not None:
            if len(runs) == 1 and segments:
                return segments[0]
            remaining = iter(segments)
            return _driver(
                routine, steps, [run if run[0].kind == "numpy" else next(remaining) for run in runs]
            )
    steps = memory.plan(schedule(*lower(routine, False), fresh, lambda task: "numpy"), fresh)
    return _driver(routine, steps, [steps])


def _driver(routine: Routine, steps: list[Step], parts: list[list[Step] | Run]) -> Run:
    uses = count_uses(task for step in steps for task in step.tasks)
    source = Source()
    calls = Calls(source, [var.shape for var in routine.arrays])
    body = []
    for part in parts:
        if isinstance(part, list):
            tasks = [step.tasks[0] for step in part]
            for task in in_blocks(scale_together(tasks, routine.fixed) if len(parts) == 1 else tasks, uses):
                body += calls.lines(task)
        else:
            body.append(f"if {source.name(part)}(arrays, 1): return True")
    unpack = "[" + ", ".join(f"x{i}" for i in range(len(routine.arrays))) + "] = arrays"
    loop = ["for _ in range(repeats):", *indented(body or ["pass"])]
    run = source.function("run(arrays, repeats)", [unpack, *calls.prelude, *loop])
    # Compiled code computes both sides of every choice, and cannot tell which warnings eager code would give.
    if any(value.op and value.op.kind == "opaque" for value in routine.values):
        return np.errstate(all="ignore")(run)
    # With none of the user's code to see it, a context that stays quiet is quicker. Calls take turns in it.
    quiet = contextvars.Context()
    quiet.run(np.seterr, all="ignore")
    return functools.partial(quiet.run, run)
