"""The layers that models are made of."""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.array.random import RandomStream
from tinygrad_mlp.autograd.convert import as_tensor
from tinygrad_mlp.autograd.core.errors import ShapeError
from tinygrad_mlp.autograd.core.runner import Stacked, mode
from tinygrad_mlp.autograd.core.tensor import Tensor, apply
from tinygrad_mlp.autograd.transforms.custom import custom_op
from tinygrad_mlp.nn.activations import Activation, label, resolve
from tinygrad_mlp.nn.inputs import Array, finite, floats, is_sparse, numeric, place
from tinygrad_mlp.nn.module import Module, float_dtype, whole_number


class Linear(Module):
    """`x Wᵀ + b`, from (..., n_in) to (..., n_out). `weight` is (n_out, n_in) and `bias` is (n_out,).

    The bias starts at 0 and the weights uniform, with variance `gain² · 2 / (n_in + n_out)` for
    `init="glorot"` and `gain² · 2 / n_in` for `"he"`, which suits ReLU and its relatives.
    `x` may be a SciPy sparse matrix.

    >>> Linear(3, 2)(np.ones((5, 3))).shape
    (5, 2)
    """

    _parameter_names = frozenset({"weight", "bias"})
    # Where `fit` standardises an MLP's data, its first layer has the former pair and its last the latter.
    _scale_names = ("_input_mean", "_input_scale", "_output_mean", "_output_scale")
    _input_mean: Any = None
    _input_scale: Any = None
    _output_mean: Any = None
    _output_scale: Any = None

    def __init__(
        self,
        n_in: int,
        n_out: int,
        bias: bool = True,
        *,
        init: str = "glorot",
        gain: float = 1.0,
        dtype: DTypeLike = "float32",
        seed: Any = None,
    ) -> None:
        n_in, n_out, dtype = whole_number(n_in, "n_in"), whole_number(n_out, "n_out"), float_dtype(dtype)
        if init not in ("glorot", "he"):
            raise ValueError(f"init must be 'glorot' or 'he', not {init!r}.")
        bound = gain * math.sqrt(6 / (n_in if init == "he" else n_in + n_out))
        self.weight = Tensor(
            np.random.default_rng(seed).uniform(-bound, bound, (n_out, n_in)), True, dtype, "W"
        )
        self.bias = Tensor(np.zeros(n_out), True, dtype, "b") if bias else None

    def forward(self, x: Any) -> Tensor:
        weight = self.weight
        like = weight._value  # for its shape and dtype, which the Tensor gives more slowly
        if type(x) is not Tensor:
            if type(x) is not np.ndarray and is_sparse(x) and self._input_scale is None:
                x = fitting(finite(x.tocsr(copy=True), like.dtype, "X"), weight)
                return self._shifted(_sparse_product(x, weight))
            x = floats(x, like.dtype, "X")
        given = x._value if type(x) is Tensor else x
        if given.shape[-1:] != like.shape[-1:] or given.dtype != like.dtype:
            x = fitting(x, weight).astype(like.dtype)
        if self._input_scale is not None:
            x = ops.subtract(x, self._input_mean) / self._input_scale
        z = apply(ops.matmul_op, x, weight, transposed=True) if given.ndim <= 2 else ops.matmul(x, weight.T)
        return self._shifted(z)

    def _shifted(self, z: Tensor) -> Tensor:
        z = z if self.bias is None else apply(ops.add, z, self.bias)
        return z if self._output_scale is None else z * self._output_scale + self._output_mean

    def in_raw_units(self) -> tuple[Array, Array]:
        """The `W` and `b` for which the layer gives `x Wᵀ + b`, with any standardising folded in."""
        W = self.weight.numpy().astype(float)
        b = np.zeros(len(W)) if self.bias is None else self.bias.numpy().astype(float)
        if self._input_scale is not None:
            W = W / self._input_scale.numpy()
            b = b - W @ self._input_mean.numpy()
        if self._output_scale is not None:
            scale = self._output_scale.numpy()
            W, b = W * scale[:, None], b * scale + self._output_mean.numpy()
        return W.astype(self.weight.dtype), b.astype(self.weight.dtype)

    def settings(self) -> dict[str, Any]:
        n_out, n_in = self.weight.shape
        return {"n_in": n_in, "n_out": n_out, "bias": self.bias is not None, "dtype": self.weight.dtype.name}


class Embedding(Module):
    """A learned vector for each of `count` categories: codes of shape (...) give (..., size).

    Codes are the whole numbers 0 to `count - 1`, in any dtype. The vectors start standard normal.

    >>> Embedding(10, 4)([[1, 9], [0, 0], [2, 5]]).shape
    (3, 2, 4)
    """

    _parameter_names = Linear._parameter_names

    def __init__(self, count: int, size: int, *, dtype: DTypeLike = "float32", seed: Any = None) -> None:
        shape = whole_number(count, "count"), whole_number(size, "size")
        self.weight = Tensor(
            np.random.default_rng(seed).standard_normal(shape), True, float_dtype(dtype), "E"
        )

    def forward(self, codes: Any) -> Tensor:
        codes, count = codes if isinstance(codes, Tensor) else numeric(codes, "X"), len(self.weight)
        known = (codes >= 0) & (codes < count)
        if codes.dtype.kind == "f":
            known = known & (codes == np.floor(codes))
        rule = f"An Embedding of {count} categories takes the codes 0 to {count - 1}."
        if isinstance(codes, Tensor):
            error = functools.partial(ValueError, f"X holds an unknown code. {rule}")
            return self.weight[
                ops.checked(np.where(known, codes.detach(), 0).astype(np.intp), known, error=error)
            ]
        for index in np.argwhere(~known)[:1]:
            raise ValueError(f"X holds {codes[tuple(index)]} in {place(index)}. {rule}")
        return self.weight[codes.astype(np.intp)]

    def settings(self) -> dict[str, Any]:
        return {"count": self.weight.shape[0], "size": self.weight.shape[1], "dtype": self.weight.dtype.name}


class Predicting(Stacked):
    """Acts as `eval()` in one thread, where the real one would change the model under the others."""

    predicting = True

    def __init__(self, inner: Any) -> None:
        self.inner = inner


def is_training(module: Module) -> bool:
    return module.training and not getattr(mode.runner, "predicting", False)


class Dropout(Module):
    """In training, zeroes each entry with probability `p` and divides the others by `1 - p`.

    >>> Dropout(0.5).eval()([1.0, 2.0])
    Tensor([1., 2.])
    """

    def __init__(self, p: float = 0.5, *, seed: Any = None) -> None:
        if not 0 <= p < 1:
            raise ValueError(f"The dropout probability must be at least 0 and below 1, not {p}.")
        self.p = float(p)
        self.stream = RandomStream(seed)

    def forward(self, x: Any) -> Tensor:
        x = as_tensor(x)
        if not (self.p and is_training(self)):
            return x  # type: ignore[no-any-return]
        kept = self.stream.uniform(x.shape) >= self.p
        return ops.multiply(x, kept.astype(x.dtype) * (1 / (1 - self.p)))

    def settings(self) -> dict[str, Any]:
        return {"p": self.p}


class Sequential(Module):
    """Modules, functions and activation names, applied in turn.

    >>> Sequential(Linear(3, 8, init="he"), "relu", Linear(8, 2))(np.ones((5, 3))).shape
    (5, 2)
    """

    def __init__(self, *layers: Activation | str) -> None:
        self.layers: list[Any] = [resolve(layer) for layer in layers]

    def forward(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x

    def _members(self) -> Iterable[tuple[Any, Any]]:
        return [*enumerate(self.layers), *super()._members()]

    def __getitem__(self, position: int) -> Any:
        return self.layers[position]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)

    def __repr__(self) -> str:
        lines = "".join(f"\n{label(layer)}," for layer in self.layers)
        return f"{type(self).__name__}({lines}".replace("\n", "\n    ") + "\n)"


def _sparse_product(x: Any, weight: Tensor) -> Tensor:
    return custom_op(lambda W: x @ W.T, lambda g, out, W: (x.T @ g).T)(weight)


def fitting(x: Any, weight: Tensor) -> Any:
    if x.shape[-1:] != weight.shape[-1:]:
        n_in = weight.shape[-1]
        fix = (
            "Examples are rows: pass X.T."
            if x.ndim == 2 and x.shape[0] == n_in
            else f"It must be (rows, {n_in})."
        )
        raise ShapeError(f"The layer takes {n_in} features, and its input has shape {x.shape}. {fix}")
    return x
