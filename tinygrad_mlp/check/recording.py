"""The person's loss on the tape."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.core.errors import TapeError
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.check.claims import Array
from tinygrad_mlp.check.pair import Pair, Point, named_by
from tinygrad_mlp.check.reading import Reading
from tinygrad_mlp.check.rounding import largest
from tinygrad_mlp.explain.recorded import Run, holds_floats, record
from tinygrad_mlp.usercode.origins import Taped
from tinygrad_mlp.usercode.taping import taping


def recorded(pair: Pair, reading: Reading, point: Point, value: Array) -> Run:
    """The loss, with only what leads to the person's gradients left as records. May raise anything."""
    values = {name: pair.start(name, point) for name in reading.quantities.parameters}
    claimed = frozenset(source.name for source in reading.sources)
    floats = claimed | {name for name, x in values.items() if holds_floats(x)}
    matrices = floats | {name for name, x in values.items() if np.ndim(x) > 1}
    attempt = partial(_attempt, pair, {**point, **values}, claimed, value)
    run = None
    # Data has to be on the tape too where an intermediate depends on it alone, or it is written into.
    for vary, buffers in dict.fromkeys([(claimed, False), (floats, True), (matrices, True)]):
        try:
            run = attempt(vary, buffers)
        except Exception:  # the user's code, on objects that it was not written for
            if run is None and buffers and vary == matrices:
                raise
            continue
        if buffers or claimed <= run.named.keys():
            break
    assert run is not None
    run = run.confined_to(node for name, node in run.named.items() if name in claimed)
    if np.shape(run.value) != value.shape or largest(run.value - value) > 1e-2 * largest(value) + 1e-5:
        raise TapeError("It gives another value on Tensors than on arrays.")
    used = set(run.nodes)
    if hidden := [name for name in claimed & pair.held.keys() if run.named[name] not in used]:
        raise TapeError(f"It reads {hidden[0]} through a view that was made earlier.")
    return run


def _attempt(
    pair: Pair, values: Point, claimed: frozenset[str], value: Array, vary: frozenset[str], buffers: bool
) -> Run:
    def loss(point: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if buffers:  # arrays that the forward fills, as in `self.z[:] = ...`
            spare = {name: pair.start(name) for name in pair.held if name not in point}
            point = point | {name: Tensor(x) for name, x in spare.items() if holds_floats(x) and np.ndim(x)}
        try:
            result, results = pair.forward(point)
        except Exception:
            if (result := _loss_so_far(pair, taped, value)) is None:
                raise
            results = ()
        named = {} if pair.is_joint else named_by(results)
        return result, {name: x for name, x in taped.variables.items() if name in claimed} | named

    with taping(pair.program) as taped:
        run = record(loss, [dict(values)], vary)
    return replace(run, origins=taped.origins)


def _loss_so_far(pair: Pair, taped: Taped, value: Array) -> Tensor | None:
    """The backward half of one function need not run on Tensors, once the loss has been computed."""
    scalars = [x for x in taped.variables.values() if x.size == 1 == value.size and pair.is_joint]
    equal = [x for x in scalars if np.allclose(x.detach().numpy(), value, 1e-12, 0)]
    return equal[-1] if equal else None
