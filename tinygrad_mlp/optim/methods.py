"""SGD, Adam and AdamW, with PyTorch's formulas."""

import numpy as np

from tinygrad_mlp.autograd.core.op import Value
from tinygrad_mlp.optim.base import Optimizer, Parameters, require_range


class SGD(Optimizer):
    """`v = momentum v + g`, then `w -= lr v`; with `nesterov`, `w -= lr (g + momentum v)`.

    >>> from tinygrad_mlp import Tensor
    >>> w = Tensor([1.0], requires_grad=True)
    >>> optimizer = SGD([w], lr=0.25)
    >>> (w * w).sum().backward()
    >>> optimizer.step()
    >>> w.data
    array([0.5])
    """

    def __init__(
        self,
        params: Parameters,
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

    def _move(self, g: Value, lr: Value, t: Value, velocity: Value) -> Value:
        velocity *= self._momentum
        velocity += g
        return lr * (g + self._momentum * velocity if self.nesterov else velocity)


class Adam(Optimizer):
    """`m = β₁ m + (1 - β₁) g`, `v = β₂ v + (1 - β₂) g²`, then `w -= lr m̂ / (√v̂ + eps)`.

    The hats divide by `1 - βᵗ`. With `correct_eps`, eps is added to `√v` before that, as in scikit-learn.
    """

    def __init__(
        self,
        params: Parameters,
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

    def _move(self, g: Value, lr: Value, t: Value, mean: Value, square: Value) -> Value:
        beta1, beta2 = self.betas
        mean *= beta1
        mean += (1 - beta1) * g
        square *= beta2
        square += (1 - beta2) * g * g
        # The hats are moved onto the two scalars, which saves two passes over the arrays.
        root = (1 - beta2**t) ** 0.5
        eps = self.eps if self.correct_eps else self.eps * root
        return mean / (np.sqrt(square) + eps) * (lr * root / (1 - beta1**t))


class AdamW(Adam):
    """Adam whose weight decay is apart from the gradient: first `w *= 1 - lr weight_decay`."""

    _decoupled = True

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        clip_norm: float | None = None,
        correct_eps: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, clip_norm, correct_eps)
