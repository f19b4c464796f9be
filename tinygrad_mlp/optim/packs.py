"""An optimiser's state, kept in flat arrays so that one update serves many small parameters.

A method sees none of this: it gets one gradient and its averages, and changes those in place.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.core.op import Value
from tinygrad_mlp.autograd.core.runner import mode
from tinygrad_mlp.autograd.core.tensor import Tensor

# A larger parameter is updated alone: joining it to others would cost more in copying than it saves in calls.
_SMALL = 4096


class Pack:
    """Parameters that have taken the same number of steps, and their running averages."""

    def __init__(self, params: Sequence[Tensor], positions: Sequence[int], names: Sequence[str]) -> None:
        members = [params[i] for i in positions]
        ends = itertools.pairwise(itertools.accumulate((p.size for p in members), initial=0))
        self.places = tuple((i, a, b, p.shape) for i, p, (a, b) in zip(positions, members, ends, strict=True))
        shape = members[0].shape if len(members) == 1 else sum(p.size for p in members)
        self.positions = tuple(positions)
        self.steps = Tensor(np.int64(0))
        self.state = {name: Tensor(np.zeros(shape, members[0].dtype)) for name in names}

    def moves(self, method: Callable[..., Value], grads: Sequence[Value], lr: Value) -> list[Value]:
        """Take a step of `method(g, lr, t, **averages)`, and give each member's part of its result."""
        runner = mode.runner
        steps = runner.expose(self.steps)
        steps += 1
        # Behind a dead unit, an average would sink into subnormal numbers and stay there.
        if runner.possibly(due := steps[()] & 63 == 0):
            for x in self.state.values():
                x.data = runner.xp.flush(runner.expose(x), due)
        averages = {name: runner.expose(x) for name, x in self.state.items()}
        return self.split(method(self.join(grads), lr, runner.as_float(self.steps), **averages))

    def join(self, values: Sequence[Value]) -> Value:
        return values[0] if len(values) == 1 else np.concatenate(values, axis=None)

    def split(self, joined: Value) -> list[Value]:
        if len(self.places) == 1:
            return [joined]
        return [joined[a:b].reshape(shape) for _, a, b, shape in self.places]

    def export(self) -> dict[str, Any]:
        state = {f"{i}.steps": self.steps.numpy() for i in self.positions}
        for name, joined in self.state.items():
            for i, part in zip(self.positions, self.split(joined.numpy()), strict=True):
                state[f"{i}.{name}"] = part
        return state

    def restore(self, state: dict[str, Any]) -> None:
        self.steps.data = state[f"{self.positions[0]}.steps"]
        for name, joined in self.state.items():
            joined.data = self.join([state[f"{i}.{name}"] for i in self.positions])


def make_packs(params: Sequence[Tensor], names: Sequence[str], kinds: Sequence[Hashable]) -> list[Pack]:
    """Pack the small parameters that agree in dtype and in `kinds`."""
    groups: dict[Hashable, list[int]] = {}
    for i, (p, kind) in enumerate(zip(params, kinds, strict=True)):
        groups.setdefault((p.dtype, kind) if p.size <= _SMALL else i, []).append(i)
    return [Pack(params, positions, names) for positions in groups.values()]
