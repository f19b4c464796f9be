"""Layers that bring their inputs to mean 0 and variance 1."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.convert import as_tensor
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.nn.inputs import floats
from tinygrad_mlp.nn.layers import Linear, fitting, is_training
from tinygrad_mlp.nn.module import Module, float_dtype, whole_number


class LayerNorm(Module):
    """`(x - mean) / sqrt(variance + eps) · weight + bias`, over the last axis, which has `size` entries.

    >>> LayerNorm(2, eps=0.0)([[1.0, 3.0]]).numpy()
    array([[-1.,  1.]], dtype=float32)
    """

    _parameter_names = Linear._parameter_names

    def __init__(self, size: int, eps: float = 1e-5, *, dtype: DTypeLike = "float32") -> None:
        if not eps >= 0:
            raise ValueError(f"eps cannot be negative, and is {eps}.")
        self.weight = Tensor(np.ones(whole_number(size, "size")), True, float_dtype(dtype), "gain")
        self.bias = Tensor(np.zeros(size), True, dtype, "shift")
        self.eps = float(eps)

    def forward(self, x: Any) -> Tensor:
        x = as_tensor(fitting(floats(x, self.weight.dtype, "X"), self.weight))
        centred = x - ops.mean(x, -1, keepdims=True)
        spread = ops.sqrt(ops.mean(ops.square(centred), -1, keepdims=True) + self.eps)
        return ops.add(centred / spread * self.weight, self.bias)

    def settings(self) -> dict[str, Any]:
        return {"size": self.weight.size, "eps": self.eps, "dtype": self.weight.dtype.name}


class BatchNorm(Module):
    """`(x - mean) / sqrt(variance + eps) · weight + bias`, for each of the `size` entries of the last axis.

    Training uses the batch's mean and variance, and moves `running_mean` and `running_var` that way by
    `momentum`. After `eval()`, and for a batch of one row, which has no variance, those are used.

    >>> BatchNorm(1, eps=0.0)([[1.0], [3.0]]).numpy().ravel()
    array([-1.,  1.], dtype=float32)
    """

    _parameter_names = Linear._parameter_names

    def __init__(
        self, size: int, eps: float = 1e-5, momentum: float = 0.1, *, dtype: DTypeLike = "float32"
    ) -> None:
        if not (eps >= 0 and 0 <= momentum <= 1):
            raise ValueError(
                f"eps cannot be negative, and momentum is from 0 to 1. Got {eps} and {momentum}."
            )
        self.weight = Tensor(np.ones(whole_number(size, "size")), True, float_dtype(dtype), "gain")
        self.bias = Tensor(np.zeros(size), True, dtype, "shift")
        self.running_mean, self.running_var = Tensor(np.zeros(size, dtype)), Tensor(np.ones(size, dtype))
        self.eps, self.momentum = float(eps), float(momentum)

    def forward(self, x: Any) -> Tensor:
        x = as_tensor(fitting(floats(x, self.weight.dtype, "X"), self.weight))
        axes, rows = tuple(range(x.ndim - 1)), math.prod(x.shape[:-1])
        if rows > 1 and is_training(self):
            mean = ops.mean(x, axes)
            centred = x - mean
            variance = ops.mean(ops.square(centred), axes)
            self._track(self.running_mean, mean.detach())
            self._track(self.running_var, variance.detach() * (rows / (rows - 1)))
        else:
            centred, variance = x - self.running_mean, self.running_var
        return ops.add(centred * (self.weight / ops.sqrt(variance + self.eps)), self.bias)

    def _track(self, running: Tensor, now: Tensor) -> None:
        running.data = running * (1 - self.momentum) + now * self.momentum

    def settings(self) -> dict[str, Any]:
        return {
            "size": self.weight.size,
            "eps": self.eps,
            "momentum": self.momentum,
            "dtype": self.weight.dtype.name,
        }
