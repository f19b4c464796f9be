"""Which tasks have a native form, and the building of their kernels."""

from collections.abc import Callable
from typing import Any

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.compiler.native import indexed, machine, products, runtime, tiling
from tinygrad_mlp.compiler.native.body import Kernel
from tinygrad_mlp.compiler.native.elementwise import form_of, has_dtype
from tinygrad_mlp.compiler.native.loops import loop_kernel
from tinygrad_mlp.compiler.places import Task
from tinygrad_mlp.compiler.schedule import Kind, Step

# Lines of distinct IR, about two seconds of compiling. A larger program runs on the NumPy back end.
MOST_LINES = 60_000
_PRODUCTS = (ops.matmul_op, ops.sparing_matmul)


def kind_of(task: Task) -> Kind:
    op = task.op
    if op.kind == "opaque" or not all(
        has_dtype(place.dtype) and place.size for place in (task.out, *task.args)
    ):
        return "numpy"
    if op in _PRODUCTS:
        if len(task.out.shape) > 2 or task.out.dtype.kind != "f" or tiling.suits_blas(task):
            return "numpy"
        return "kernel" if tiling.prefers_dot(task, machine.host()) else "product"
    if op in (ops.getitem_op, ops.scatter):
        return "kernel" if indexed.is_supported(task) else "numpy"
    return "loop" if op.kind in ("elementwise", "reduce") and form_of(task) else "numpy"


def _kernel(step: Step) -> Kernel:
    target = machine.host()
    if step.head is None:
        return loop_kernel(step, target)
    if step.kind == "product":
        return products.outer_kernel(step, target)
    return (products.dot_kernel if step.head.op in _PRODUCTS else indexed.indexed_kernel)(step.head, target)


def build(steps: list[Step], runs: list[list[Step]]) -> list[Callable[..., Any]] | None:
    """A function for each of `runs`, the native stretches of `steps`; None if too much to compile."""
    kernels: dict[Step, Kernel] = {}
    functions, lines = {runtime.interpreter().name: runtime.interpreter()}, 0
    for step in (step for run in runs for step in run):
        function = kernels.setdefault(step, _kernel(step)).function
        if function.name not in functions:
            functions[function.name] = function
            lines += function.definitions()[-1].count("\n")
            if lines > MOST_LINES:
                return None
    code = machine.load(functions.values())
    # BLAS's threads spin after a large product, and ours would only compete with them.
    threaded = not any(step.kind == "numpy" and step.tasks[0].op in _PRODUCTS for step in steps)
    return [runtime.segment([kernels[step] for step in run], code, threaded) for run in runs]
