"""An optimiser's state, kept in flat arrays so that one update serves many small parameters.

An update is written once, with operators. It gets arrays when it runs eagerly and Tensors while `jit` traces.
"""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import quick, writes
from tinygrad_mlp.autograd.mode import mode
from tinygrad_mlp.autograd.op import Value
from tinygrad_mlp.autograd.tensor import Tensor

# A larger parameter is updated alone: joining it to others would cost more in copying than it saves in calls.
_SMALL = 4096


def current(x: Tensor) -> Value:
    return x._read() if mode.trace is None else x.detach()


def writable(x: Tensor) -> Value:
    """The values, to be changed in place and then given to `replace`."""
    return writes.open_up(x) if mode.trace is None else x.detach()


def spent(temporary: Value) -> Value:
    """The `out=` that overwrites an array of ours. The compiler plans its own memory."""
    return temporary if type(temporary) is np.ndarray else None


def replace(x: Tensor, value: Value) -> None:
    if value is not x._value:
        writes.store(x, value if mode.trace is None else value._read())


def descend(params: Sequence[Tensor], moves: Sequence[Value], rate: Value = None) -> None:
    """Subtract from each parameter its move, if it has one, times `rate`, if there is one."""
    eager = mode.trace is None
    for i, move in enumerate(moves):
        if move is None:
            continue
        x = params[i]
        if rate is not None:
            move = move * rate
        if not eager or x._link is not None:
            replace(x, current(x) - move)
        elif (rate is not None or move.size > _SMALL) and move.strides == x._value.strides != ():
            # The move is an array of its own, and unlike the weight it is in no other core's cache.
            x._value = np.subtract(x._value, move, move)
        elif move.size > _SMALL and x._value.flags.c_contiguous:
            np.subtract(writes.open_up(x), move, x._value)
        else:
            w = x._value.copy("K")
            w -= move
            x._value = w


def as_float(count: Value) -> Value:
    """A Python float or its stand-in, either of which leaves float32 arrays as they are."""
    return float(count) if mode.trace is None else mode.trace.as_float(count)


def number(value: Value, like: Value) -> Value:
    """A float, or its stand-in, in the form that is quickest to combine with the array `like`."""
    return quick.constant(value, (), like.dtype) if mode.trace is None else value


class Pack:
    """Parameters that have taken the same number of steps, and their running averages."""

    def __init__(self, params: Sequence[Tensor], positions: Sequence[int], names: Sequence[str]) -> None:
        members = [params[i] for i in positions]
        ends = itertools.pairwise(itertools.accumulate((p.size for p in members), initial=0))
        self.places = tuple((i, a, b, p.shape) for i, p, (a, b) in zip(positions, members, ends, strict=True))
        shape = members[0].shape if len(members) == 1 else sum(p.size for p in members)
        self.steps = Tensor(np.int64(0))
        self.state = {name: Tensor(np.zeros(shape, members[0].dtype)) for name in names}

    @property
    def positions(self) -> list[int]:
        return [place[0] for place in self.places]

    def count(self) -> Value:
        """Count a step, and give its number."""
        if mode.trace is None:
            steps = writes.open_up(self.steps)
            steps[()] = count = int(steps) + 1
            return count
        replace(self.steps, current(self.steps) + 1)
        return current(self.steps)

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
