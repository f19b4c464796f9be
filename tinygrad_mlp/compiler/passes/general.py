"""Passes over a whole program. `optimise` runs them, in this order."""

from collections import Counter

import numpy as np

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.core.op import named
from tinygrad_mlp.compiler.passes.axes import PRODUCTS
from tinygrad_mlp.compiler.passes.liveness import drop_dead_values
from tinygrad_mlp.compiler.passes.padding import split_at_padding
from tinygrad_mlp.compiler.routine import Routine
from tinygrad_mlp.graph.program import Var


def optimise(routine: Routine, fusing: bool) -> None:
    drop_dead_values(routine)
    transpose_products(routine)
    drop_dead_values(routine)
    if fusing:
        split_at_padding(routine)
        multiply_out(routine)
    else:
        check_values_directly(routine)
    drop_dead_values(routine)
    hoist_scalars(routine)


def transpose_products(routine: Routine) -> None:
    """`(a b)ᵀ` becomes `bᵀ aᵀ`, so that a transposed weight's gradient comes out in the weight's order."""
    uses = Counter(arg for value in routine.values for arg in value.args)
    uses.update(value for _, value in routine.stores)
    flips = {
        value.args[0]: value
        for value in routine.values
        if value.op is ops.transpose_op
        and len(value.shape) == 2
        and value.args[0].op in PRODUCTS
        and uses[value.args[0]] == 1
    }
    moved = set(flips.values())
    values = []
    for value in routine.values:
        if value in flips:
            flipped = flips[value]
            swapped = [
                Var(x.shape[::-1], x.dtype, flipped.op, (x,), flipped.params) for x in value.args[::-1]
            ]
            flipped.op, flipped.args, flipped.params = value.op, tuple(swapped), {}
            values += [*swapped, flipped]
        elif value not in moved:
            values.append(value)
    routine.values = values


def multiply_out(routine: Routine) -> None:
    """A column times a row, as in a batch of one, becomes elementwise: one loop is quicker than tiles."""
    values: list[Var] = []
    for value in routine.values:
        is_product = value.op in PRODUCTS and value.dtype.kind == "f"
        if is_product and value.args[0].shape[-1] == 1:
            values += _elementwise_product(value)
        values.append(value)
    routine.values = values


def _elementwise_product(out: Var) -> list[Var]:
    """Makes `out` the last of these ops, and gives those before it."""
    shape, dtype, zero = out.shape, out.dtype, Var((), out.dtype, constant=np.zeros((), out.dtype))
    made = [Var(shape, dtype, ops.broadcast_op, (x,), {"shape": shape}) for x in out.args]
    made.append(Var(shape, dtype, ops.multiply, tuple(made)))
    for factor in made[:2] if out.op is ops.sparing_matmul else ():  # 0 · inf and 0 · NaN are 0
        is_zero = Var(shape, np.dtype(bool), named("equal"), (factor, zero))
        made += [is_zero, Var(shape, dtype, ops.where_op, (is_zero, zero, made[-1]))]
    out.op, out.args, out.params = ops.add, (made[-1], zero), {}  # a sum starts from 0, so it is never -0
    return made


def check_values_directly(routine: Routine) -> None:
    """A check that all values are finite reads them, as NumPy can do that quicker than it makes a mask."""
    isfinite = named("isfinite")
    for value in routine.values:
        ok = value.args[1] if value.op is ops.checked else None
        if ok is not None and ok.op is isfinite and ok.args[0].dtype.char in "fd":
            value.args, value.params = (value.args[0], ok.args[0]), {**value.params, "finite": True}


def hoist_scalars(routine: Routine) -> None:
    """Work on single numbers goes first, so that it never stands between two loops that could be one."""
    early: dict[Var, None] = {}
    for value in routine.values:
        assert value.op is not None
        ready = all(arg in early or (arg.op is None and arg.size == 1) for arg in value.args)
        if value.size == 1 and ready and value.op.kind != "opaque":
            early[value] = None
    routine.values = [*early, *(value for value in routine.values if value not in early)]
