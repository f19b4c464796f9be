"""SGD, Adam and AdamW, with PyTorch's formulas."""

from collections.abc import Iterable

import numpy as np

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.mode import mode
from tinygrad_mlp.autograd.op import Value
from tinygrad_mlp.autograd.tensor import Tensor
from tinygrad_mlp.optim.base import Optimizer, require_range
from tinygrad_mlp.optim.packs import as_float, number, replace, spent, writable


def _keep(average: Tensor, value: Value, steps: Value) -> Value:
    """Store a decaying average. Behind a dead unit it would sink into subnormal numbers and stay there."""
    due = steps & 63 == 0
    if mode.trace is not None or due:
        value = (ops.flush.forward if mode.trace is None else ops.flush)(value, due)
    replace(average, value)
    return value


class SGD(Optimizer):
    """`v = momentum v + g`, then `w -= lr v`; with `nesterov`, `w -= lr (g + momentum v)`.

    >>> w = Tensor([1.0], requires_grad=True)
    >>> optimizer = SGD([w], lr=0.25)
    >>> (w * w).sum().backward()
    >>> optimizer.step()
    >>> w.data
    array([0.5])
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 1e-3,
        momentum: float = 0.0,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        clip_norm: float | None = None,
    ) -> None:
        require_range(momentum=momentum)
        if nesterov and not momentum:
            raise ValueError("nesterov=True needs a momentum above 0.")
        super().__init__(params, lr, weight_decay, clip_norm, ["velocity"] if momentum else [])
        self._momentum = float(momentum)
        self.nesterov = bool(nesterov)

    @property
    def momentum(self) -> float:
        return self._momentum

    def _move(self, g: Value, lr: Value, steps: Value, state: dict[str, Tensor]) -> Value:
        momentum, v = number(self._momentum, g), writable(state["velocity"])
        v *= momentum
        v += g
        v = _keep(state["velocity"], v, steps)
        return (v * momentum + g if self.nesterov else v) * number(lr, g)


class Adam(Optimizer):
    """`m = β₁ m + (1 - β₁) g`, `v = β₂ v + (1 - β₂) g²`, then `w -= lr m̂ / (√v̂ + eps)`.

    The hats divide by `1 - βᵗ`. With `correct_eps`, eps is added to `√v` before that, as in scikit-learn.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        clip_norm: float | None = None,
        correct_eps: bool = False,
    ) -> None:
        require_range(below=1, beta1=betas[0], beta2=betas[1])
        require_range(eps=eps)
        super().__init__(params, lr, weight_decay, clip_norm, ["mean", "square"])
        self.betas = float(betas[0]), float(betas[1])
        self.eps = float(eps)
        self.correct_eps = bool(correct_eps)

    def _move(self, g: Value, lr: Value, steps: Value, state: dict[str, Tensor]) -> Value:
        beta1, beta2 = self.betas
        # Arrays are updated in place, and one temporary serves for all the rest, so they stay in the cache.
        m = writable(state["mean"])
        m *= number(beta1 / (1 - beta1), g)
        m += g
        m *= number(1 - beta1, g)
        m = _keep(state["mean"], m, steps)
        v, t = writable(state["square"]), g * number(1 - beta2, g)
        t *= g
        v *= number(beta2, g)
        v += t
        v = _keep(state["square"], v, steps)
        # The corrections are moved onto the two scalars, which saves two passes over the arrays.
        power = as_float(steps)
        root = (1 - beta2**power) ** 0.5
        t = np.sqrt(v, out=spent(t))
        t += self.eps if self.correct_eps else self.eps * root
        t = np.divide(m, t, out=spent(t))
        t *= lr * root / (1 - beta1**power)
        return t


class AdamW(Adam):
    """Adam whose weight decay is apart from the gradient: first `w *= 1 - lr weight_decay`."""

    _decoupled = True

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        clip_norm: float | None = None,
        correct_eps: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, clip_norm, correct_eps)
