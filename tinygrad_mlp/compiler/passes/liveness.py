"""Drops the values that nothing needs. Inside a loop, that goes for its carries and results too."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.core.op import Op, named
from tinygrad_mlp.autograd.transforms.loops import loop_op, result_op
from tinygrad_mlp.compiler.routine import Repeat, Routine
from tinygrad_mlp.graph.body import Body
from tinygrad_mlp.graph.program import Var

_CHECKING = {"checked", "one_hot"}
_INDEXING = {"getitem", "scatter", "setitem"}
# These fail only where eager code would not, or where another op has failed first.
_NEVER_RAISING = (named("logabsdet"), named("det_sign"), ops.scatter, result_op)


def can_fail(op: Op, params: Mapping[str, Any]) -> bool:
    """Whether the op may raise, or its kernel give up, for some values of the right shapes."""
    if op.kind in ("opaque", "matrices") or op.name in _CHECKING:
        return True
    return op.name in _INDEXING and any(part is ops.ARRAY for part in params["key"])


def drop_dead_values(routine: Routine) -> None:
    """Keep what is stored, and what eager code could have raised an error on. A loop becomes a `Repeat`."""
    live, repeats = _live(routine.values, [value for _, value in routine.stores])
    routine.values = [value for value in routine.values if value in live]
    for value, (repeat, operands) in repeats.items():
        value.args, value.params = operands, {"repeat": repeat}


def _must_run(value: Var) -> bool:
    assert value.op is not None
    if value.op is loop_op and "loop" in value.params:
        return any(map(_must_run, value.params["loop"].values))
    return can_fail(value.op, value.params) and value.op not in _NEVER_RAISING


def _live(
    values: Sequence[Var], roots: Iterable[Var]
) -> tuple[set[Var], dict[Var, tuple[Repeat, tuple[Var, ...]]]]:
    live, repeats = set(roots), {}
    wanted: dict[Var, set[int]] = defaultdict(set)
    for value in reversed(values):
        if value not in live and not _must_run(value):
            continue
        if value.op is result_op:
            wanted[value.args[0]].add(value.params["index"])
        if value.op is loop_op and "loop" in value.params:
            repeats[value] = _pruned(value.params["loop"], value.args, wanted[value])
        live.update((value, *(repeats[value][1] if value in repeats else value.args)))
    return live, repeats


def _pruned(body: Body, operands: Sequence[Var], wanted: Collection[int]) -> tuple[Repeat, tuple[Var, ...]]:
    """The loop that gives the `wanted` results, and the operands that it needs."""
    kept = set(wanted)
    while True:  # a carry that the step reads must be kept up to date, which may take other carries
        live = _live(body.values, [body.results[i] for i in kept])[0]
        read = {i for i in range(body.carry_count) if body.inputs[i] in live}
        if read <= kept:
            break
        kept |= read
    carries, slices, shared = body.parts(range(len(operands)))
    carried, stacked = [i for i in carries if i in kept], sorted(kept - set(carries))
    sliced, used = ([i for i in positions if body.inputs[i] in live] for positions in (slices, shared))
    rows = [Var(body.results[i].shape, body.results[i].dtype) for i in stacked]
    targets = [*(body.inputs[i] for i in carried), *rows]
    stores = [(x, body.results[i]) for x, i in zip(targets, (*carried, *stacked), strict=True)]
    taken = [*carried, *used, *sliced]
    step = Routine(
        [*(body.inputs[i] for i in taken), *rows],
        body.values,
        [(x, y) for x, y in stores if x is not y],
        set(rows),
    )
    repeat = Repeat(step, body.length, body.reverse, carried, stacked, len(carried) + len(used))
    return repeat, tuple(operands[i] for i in taken)
