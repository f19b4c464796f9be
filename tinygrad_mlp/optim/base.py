"""What every optimiser shares: parameters, rate, clipping, weight decay and saved state."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygrad_mlp.autograd.core.op import Value
from tinygrad_mlp.autograd.core.runner import mode
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.optim.packs import Pack, make_packs

Parameters = Iterable[Tensor | Mapping[str, Any]]
Group = tuple[float, float | None]  # the ratio of its rate to the optimiser's, and any decay of its own


class Optimizer:
    """Moves `params` against their `.grad`. A parameter that is frozen, or has no gradient, is left alone.

    `weight_decay` adds `weight_decay * w` to each gradient. Before that, `clip_norm` scales all gradients
    down together so that their joint norm does not pass it; `.grad` itself is not changed.

    Among `params` may be groups with a rate or decay of their own: `{"params": [...], "lr": ...,
    "weight_decay": ...}`. When `lr` changes, as under a schedule, a group's rate keeps its ratio to it.

    `epoch` and `seed` are `fit`'s place in the run, by which a later call carries it on.
    """

    _decoupled = False
    # `(g, lr, t, **averages)` gives what step number `t` subtracts, and updates the averages in place.
    _move: Callable[..., Value]

    def __init__(
        self,
        params: Parameters,
        lr: float,
        weight_decay: float,
        clip_norm: float | None,
        state: Sequence[str],
    ) -> None:
        require_range(clip_norm=clip_norm or 0)
        groups = _groups(params, lr)
        self.params, self._groups = tuple(groups), tuple(groups.values())
        self._groups_decay = any(own for _, own in self._groups)
        self.clip_norm = None if clip_norm is None else float(clip_norm)
        self._lr, self._decay = Tensor(0.0), Tensor(0.0)  # Tensors, so that compiled steps read them afresh
        self.lr, self.weight_decay = lr, weight_decay
        self.epoch = 0
        self.seed: int | None = None
        self._names = tuple(state)
        frozen = [not p.requires_grad for p in self.params]
        self._packs = make_packs(self.params, state, frozen) if state else []

    @property
    def lr(self) -> float:
        """The learning rate. It can be set at any time, also between compiled steps."""
        return mode.runner.as_float(self._lr)  # type: ignore[no-any-return]

    @lr.setter
    def lr(self, lr: float) -> None:
        if not isinstance(lr, Tensor):
            require_range(lr=lr)
        self._lr.data = lr

    @property
    def weight_decay(self) -> float:
        return mode.runner.as_float(self._decay)  # type: ignore[no-any-return]

    @weight_decay.setter
    def weight_decay(self, weight_decay: float) -> None:
        require_range(weight_decay=weight_decay)
        self._decay.data = weight_decay
        self._decays = bool(weight_decay)

    def zero_grad(self) -> None:
        """Forget the gradients."""
        set_grad = mode.runner.set_grad
        for p in self.params:
            set_grad(p, None)

    def step(self) -> None:
        """Update every parameter once."""
        runner, lr = mode.runner, self.lr
        grads = [None if p._node is None else runner.grad(p) for p in self.params]
        if self.clip_norm is not None:
            grads = _clipped(grads, self.clip_norm)
        if self._decays or self._groups_decay:
            self._apply_decay(grads, lr)
        for i, move in self._moves(grads, lr):
            w, ratio = runner.expose(self.params[i]), self._groups[i][0]
            w -= move if ratio == 1 else ratio * move

    def _apply_decay(self, grads: list[Value], lr: Value) -> None:
        usual = self.weight_decay
        for i, (ratio, own) in enumerate(self._groups):
            if grads[i] is not None and (self._decays if own is None else own):
                w, decay = mode.runner.expose(self.params[i]), usual if own is None else own
                if self._decoupled:
                    w *= 1 - lr * (ratio * decay)
                else:
                    grads[i] = grads[i] + decay * w

    def _moves(self, grads: Sequence[Value], lr: Value) -> Iterator[tuple[int, Value]]:
        """By position, and one pack at a time, so that each move is used while it is in the cache."""
        if not self._packs:
            for i, g in enumerate(grads):
                if g is not None:
                    yield i, lr * g
            return
        absent = [g is None for g in grads]
        if True in absent and any(len({absent[i] for i in pack.positions}) > 1 for pack in self._packs):
            # Some of a pack are sitting this step out, so their counts of steps part ways.
            mode.runner.aside(lambda: self._repack(self.state_dict(), absent))
        for pack in self._packs:
            positions = pack.positions
            if not absent[positions[0]]:
                yield from zip(
                    positions, pack.moves(self._move, [grads[i] for i in positions], lr), strict=True
                )

    def _repack(self, state: dict[str, Any], absent: Sequence[bool]) -> None:
        pack_of = {i: n for n, pack in enumerate(self._packs) for i in pack.positions}
        kinds = [(pack_of[i], int(state[f"{i}.steps"]), out) for i, out in enumerate(absent)]
        packs: list[Pack] = make_packs(self.params, self._names, kinds)
        for pack in packs:
            pack.restore(state)
        self._packs = packs

    def reset(self) -> None:
        """Forget the running averages and the counts of steps."""
        self.load_state_dict({key: np.zeros_like(value) for key, value in self.state_dict().items()})

    def settings(self) -> dict[str, Any]:
        """The keywords that would build this optimiser again."""
        return {
            name: getattr(self, name) for name in inspect.signature(type(self)).parameters if name != "params"
        }

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """Copies of the running state, keyed by the parameter's position: `0.steps`, `0.mean`, ..."""
        return {key: np.array(value) for pack in self._packs for key, value in pack.export().items()}

    def load_state_dict(self, state: dict[str, NDArray[Any]]) -> None:
        """Take up the state that `state_dict` gave for the same parameters."""
        wanted = {key: value.shape for key, value in self.state_dict().items()}
        given = {key: np.shape(value) for key, value in state.items()}
        if given != wanted:
            key = next(key for key in (*wanted, *given) if wanted.get(key) != given.get(key))
            raise ValueError(
                f"This state is of another optimiser or model: {key!r} has shape {given.get(key)}, "
                f"where this one has {wanted.get(key)}."
            )
        if all(len({int(state[f"{i}.steps"]) for i in pack.positions}) == 1 for pack in self._packs):
            for pack in self._packs:
                pack.restore(state)
        else:
            self._repack(state, [False] * len(self.params))

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({', '.join(f'{key}={value}' for key, value in self.settings().items())})"
        )


def _groups(params: Any, lr: float) -> dict[Tensor, Group]:
    """Each parameter with its group. A shared one comes once, so that it moves once."""
    if isinstance(params, Tensor) or not isinstance(params, Iterable):
        raise TypeError("An optimiser takes a list of Tensors, such as model.parameters().")
    found: dict[Tensor, Group] = {}
    for entry in params.values() if isinstance(params, dict) else params:
        members, group = _group(entry, lr) if isinstance(entry, Mapping) else ([entry], (1.0, None))
        for p in [members] if isinstance(members, Tensor) else members:
            if not (isinstance(p, Tensor) and p.is_leaf):
                raise ValueError(f"A parameter is a Tensor that no op produced, not {p!r:.80}.")
            if found.setdefault(p, group) != group:
                raise ValueError(f"A parameter of shape {p.shape} is in two groups. Keep it in one.")
    if not found:
        raise ValueError("An optimiser needs at least one parameter.")
    return found


def _group(entry: Mapping[str, Any], lr: float) -> tuple[Any, Group]:
    if "params" not in entry or not entry.keys() <= {"params", "lr", "weight_decay"}:
        raise ValueError(f"A group has 'params', and may have 'lr' and 'weight_decay'. Got {list(entry)}.")
    require_range(**{name: value for name, value in entry.items() if name != "params"})
    if "lr" in entry and not lr:
        raise ValueError("A group's rate keeps its ratio to the optimiser's lr, so that cannot be 0.")
    ratio = float(entry["lr"] / lr) if "lr" in entry else 1.0
    return entry["params"], (ratio, float(entry["weight_decay"]) if "weight_decay" in entry else None)


def _clipped(grads: Sequence[Value], limit: float) -> list[Value]:
    # In float64, as the squares of exploding float32 gradients overflow.
    norm = np.sqrt(sum(np.square(g, dtype=np.float64).sum() for g in grads if g is not None))
    factor = np.minimum(limit / (norm + 1e-6), 1.0)
    return [g if g is None else g * factor.astype(g.dtype) for g in grads]


def require_range(below: float = math.inf, **settings: float) -> None:
    for name, value in settings.items():
        if not 0 <= value < below:
            raise ValueError(f"{name} must be at least 0 and below {below}, not {value}.")
