"""From a traced program to a function that runs it: native kernels, and NumPy between them."""

import contextvars
import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.transforms.loops import loop_op
from tinygrad_mlp.compiler.emitter.blocks import count_uses, in_blocks
from tinygrad_mlp.compiler.emitter.calls import Calls
from tinygrad_mlp.compiler.emitter.neighbours import scale_together
from tinygrad_mlp.compiler.passes.general import optimise
from tinygrad_mlp.compiler.passes.liveness import drop_dead_values
from tinygrad_mlp.compiler.passes.shards import split_into_shards
from tinygrad_mlp.compiler.planning import memory
from tinygrad_mlp.compiler.planning.lower import lower
from tinygrad_mlp.compiler.planning.places import Task
from tinygrad_mlp.compiler.planning.schedule import Kind, Step, schedule
from tinygrad_mlp.compiler.routine import Repeat, Routine
from tinygrad_mlp.compiler.source import Source, indented

# `run(arrays, repeats)` returns something true if an op failed, which leaves the state as it was.
Run = Callable[[tuple[Any, ...], int], Any]


def compile_routine(routine: Routine, native: bool) -> Run:
    _prepare(routine, native, may_shard=native)
    return _built(routine, native)


def _prepare(routine: Routine, native: bool, may_shard: bool) -> None:
    optimise(routine, fusing=native)
    if may_shard:
        split_into_shards(routine)
        drop_dead_values(routine)
    for repeat in (value.params["repeat"] for value in routine.values if value.op is loop_op):
        _prepare(repeat.step, native, may_shard and not repeat.parallel)
        repeat.run = functools.partial(_in_python, repeat, native)
        if native:
            from tinygrad_mlp.compiler.native import kernels

            repeat.kernels = kernels.of_step(_planned(repeat.step, kernels.kind_of), repeat.parallel)


def _planned(routine: Routine, kind_of: Callable[[Task], Kind] | None) -> list[Step]:
    """Without `kind_of`, every task is a call of NumPy."""
    fresh = {i for i, var in enumerate(routine.arrays) if var in routine.fresh}
    tasks, stores = lower(routine, kind_of is not None)
    return memory.plan(schedule(tasks, stores, fresh, kind_of or (lambda task: "numpy")), fresh)


def _in_python(repeat: Repeat, native: bool) -> Callable[[tuple[Any, ...]], bool]:
    """A loop around the compiled step. It returns True if an op failed."""
    run, fixed = _built(repeat.step, native), repeat.first_moving
    order = range(repeat.length)[:: -1 if repeat.reverse else 1]
    return lambda arrays: any(run((*arrays[:fixed], *[x[i, ...] for x in arrays[fixed:]]), 1) for i in order)


def _built(routine: Routine, native: bool) -> Run:
    if native:
        from tinygrad_mlp.compiler.native import kernels

        steps = _planned(routine, kernels.kind_of)
        runs = [list(run) for _, run in itertools.groupby(steps, lambda step: step.kind == "numpy")]
        segments = kernels.build(steps, [run for run in runs if run[0].kind != "numpy"])
        if segments is not None:
            remaining = iter(segments)
            parts = [run if run[0].kind == "numpy" else next(remaining) for run in runs]
            run = segments[0] if len(parts) == len(segments) == 1 else _driver(routine, steps, parts)
            return _with_second_opinion(run, routine) if _has_linear_algebra(routine) else run
    steps = _planned(routine, None)
    return _driver(routine, steps, [steps])


def _has_linear_algebra(routine: Routine) -> bool:
    return any(
        _has_linear_algebra(x.params["repeat"].step) if x.op is loop_op else x.op and x.op.kind == "matrices"
        for x in routine.values
    )


def _with_second_opinion(run: Run, routine: Routine) -> Run:
    """Native code gives up on a nearly singular matrix, so that it is LAPACK that says whether to raise."""
    on_numpy = functools.cache(lambda: _built(routine, native=False))
    return lambda arrays, repeats: any(run(arrays, 1) and on_numpy()(arrays, 1) for _ in range(repeats))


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
