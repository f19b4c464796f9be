"""Slight steps share a kernel: a function of their own would cost more, to compile and to call."""

import bisect
import itertools
import math
import zlib
from collections.abc import Iterator

from tinygrad_mlp.autograd.transforms.loops import loop_op
from tinygrad_mlp.compiler.native.scalars import is_scalar
from tinygrad_mlp.compiler.passes.axes import PRODUCTS
from tinygrad_mlp.compiler.planning.schedule import Step

_SLIGHT = 512  # entries
_LOOP_WEIGHT, _MOST_WEIGHT = 50, 800  # roughly, instructions
_CONTEXT = 4


def is_sharded(step: Step) -> bool:
    return step.head is not None and step.head.op is loop_op and step.head.params["repeat"].parallel


def _is_slight(step: Step) -> bool:
    if is_sharded(step) or (step.head and step.head.op.kind == "matrices"):
        return False
    depth = step.head.args[0].shape[-1] if step.head and step.head.op in PRODUCTS else 1
    return is_scalar(step) or (math.prod(step.shape) * depth <= _SLIGHT and len(step.tasks) <= 24)


def grouped(steps: list[Step]) -> Iterator[list[Step]]:
    for slight, run in itertools.groupby(steps, _is_slight):
        members = list(run)
        yield from _pieces(members) if slight else ([step] for step in members)


def _pieces(steps: list[Step]) -> Iterator[list[Step]]:
    """A long run is cut by what its steps are, not by their count. An unrolled loop is then cut at the same
    places each time round, and its pieces share their code."""
    weights = (math.prod(x.shape) * len(x.tasks) if is_scalar(x) else _LOOP_WEIGHT for x in steps)
    before = [0, *itertools.accumulate(weights)]
    names = [" ".join(task.op.name for task in step.tasks) for step in steps]
    start = 0
    while before[-1] - before[start] > _MOST_WEIGHT:
        first, last = (bisect.bisect(before, before[start] + n) for n in (_MOST_WEIGHT // 4, _MOST_WEIGHT))
        ends = range(first, max(last, first + 1))
        end = min(ends, key=lambda i: zlib.crc32(str(names[max(i - _CONTEXT, 0) : i + _CONTEXT]).encode()))
        yield steps[start:end]
        start = end
    if start < len(steps):
        yield steps[start:]
