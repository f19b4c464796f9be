"""Which tasks have a native form, and the building of their kernels."""

import itertools
from collections.abc import Callable
from typing import Any

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.transforms.loops import loop_op
from tinygrad_mlp.compiler.native import indexed, linalg, machine, products, running, runtime, tiling
from tinygrad_mlp.compiler.native.body import Kernel
from tinygrad_mlp.compiler.native.elementwise import form_of, has_dtype
from tinygrad_mlp.compiler.native.grouping import grouped, is_sharded
from tinygrad_mlp.compiler.native.loops import write_loop
from tinygrad_mlp.compiler.native.repeats import write_repeat
from tinygrad_mlp.compiler.native.scalars import is_scalar, write_scalars
from tinygrad_mlp.compiler.passes.axes import PRODUCTS
from tinygrad_mlp.compiler.planning.places import Task
from tinygrad_mlp.compiler.planning.schedule import Kind, Step

# Lines of distinct IR, about two seconds of compiling. A larger program runs on the NumPy back end.
MOST_LINES = 60_000
_WORTH_PYTHON = 8  # chunks of a kernel, from which threads gain more than a loop in Python loses
_INDEXING = (ops.getitem_op, ops.scatter, ops.setitem_op)


def kind_of(task: Task) -> Kind:
    op = task.op
    if op is loop_op:
        return "numpy" if task.params["repeat"].kernels is None else "kernel"
    if op.kind == "opaque" or not all(
        has_dtype(place.dtype) and place.size for place in (task.out, *task.args)
    ):
        return "numpy"
    if op in PRODUCTS:
        if task.out.dtype.kind != "f" or tiling.suits_blas(task):
            return "numpy"
        return "kernel" if tiling.prefers_dot(task, machine.host()) else "product"
    if op in _INDEXING:
        return "kernel" if indexed.is_supported(task) else "numpy"
    if op is ops.cumsum_op or (op.kind == "matrices" and linalg.is_supported(task)):
        return "kernel"
    return "loop" if op.kind in ("elementwise", "reduce") and form_of(task) else "numpy"


def _kernel(steps: list[Step], splits: bool = True) -> Kernel:
    kernel = Kernel(splits and len(steps) == 1)
    for scalar, run in itertools.groupby(steps, is_scalar):
        if scalar:
            write_scalars(kernel, list(run))
        else:
            for step in run:
                _write(kernel, step, machine.host())
    kernel.function.finish()
    return kernel


def _write(kernel: Kernel, step: Step, target: machine.Target) -> None:
    if step.head is None:
        write_loop(kernel, step, target)
    elif step.kind == "product":
        products.write_outer(kernel, step, target)
    elif step.head.op is loop_op:
        write_repeat(kernel, step.head)
    elif step.head.op in PRODUCTS:
        products.write_dot(kernel, step.head, target)
    elif step.head.op in _INDEXING:
        indexed.write_indexed(kernel, step.head, target)
    elif step.head.op is ops.cumsum_op:
        running.write_cumsum(kernel, step.head, target)
    else:
        linalg.write_matrices(kernel, step.head, target)


def of_step(steps: list[Step], parallel: bool) -> list[Kernel] | None:
    """The kernels for a loop to call; None if its step leaves native code, or is worth threads."""
    if any(step.kind == "numpy" for step in steps):
        return None
    kernels = [_kernel(group, splits=not parallel) for group in grouped(steps)]
    threaded = any(map(is_sharded, steps)) or any(kernel.chunks >= _WORTH_PYTHON for kernel in kernels)
    return None if threaded else kernels


def build(steps: list[Step], runs: list[list[Step]]) -> list[Callable[..., Any]] | None:
    """A function for each of `runs`, the native stretches of `steps`; None if too much to compile."""
    segments: list[list[Kernel]] = [[] for _ in runs]
    functions, lines = {runtime.interpreter().name: runtime.interpreter()}, 0
    for kernels, run in zip(segments, runs, strict=True):
        for kernel in map(_kernel, grouped(run)):
            kernels.append(kernel)
            if functions.setdefault(kernel.function.name, kernel.function) is kernel.function:
                lines += sum(text.count("\n") for text in kernel.function.definitions())
            if lines > MOST_LINES:
                return None
    code = machine.load(functions.values())
    # BLAS's threads spin after a large product, and ours would only compete with them.
    threaded = not any(step.kind == "numpy" and step.tasks[0].op in PRODUCTS for step in steps)
    return [runtime.segment(kernels, code, threaded) for kernels in segments]
