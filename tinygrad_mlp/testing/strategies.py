"""Hypothesis strategies for the inputs of gradient code."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.typing import DTypeLike, NDArray

from tinygrad_mlp import hand
from tinygrad_mlp.autograd.core.op import REALS, Shape
from tinygrad_mlp.autograd.core.tensor import Tensor

Array = NDArray[Any]
Shapes = int | Shape | st.SearchStrategy[Shape] | None


def shapes(min_dims: int = 0, max_dims: int = 3, max_side: int = 4) -> st.SearchStrategy[Shape]:
    """Shapes with at least one entry."""
    return hnp.array_shapes(min_dims=min_dims, max_dims=max_dims, max_side=max_side)


def broadcastable_shapes(
    count: int = 2, max_dims: int = 3, max_side: int = 4
) -> st.SearchStrategy[tuple[Shape, ...]]:
    """`count` shapes that broadcast together."""
    drawn = hnp.mutually_broadcastable_shapes(num_shapes=count, max_dims=max_dims, max_side=max_side)
    return drawn.map(lambda shapes: shapes.input_shapes)


def matmul_shapes(max_batch_dims: int = 2, max_side: int = 4) -> st.SearchStrategy[tuple[Shape, ...]]:
    """Two shapes that fit `a @ b`: vectors, matrices, and batches of matrices that broadcast."""
    return signature_shapes("(m?,k),(k,n?)->(m?,n?)", max_batch_dims, max_side)


def signature_shapes(
    signature: str, max_batch_dims: int = 0, max_side: int = 4
) -> st.SearchStrategy[tuple[Shape, ...]]:
    """The input shapes of a signature such as `"(m,n),(n,p)->(m,p)"`."""
    drawn = hnp.mutually_broadcastable_shapes(
        signature=signature.replace(" ", ""), max_dims=max_batch_dims, max_side=max_side
    )
    return drawn.map(lambda shapes: shapes.input_shapes)


@st.composite
def arrays(
    draw: st.DrawFn, shape: Shapes = None, dtype: DTypeLike = np.float64, domain: tuple[float, float] = REALS
) -> Array:
    """Float arrays with entries in `domain`, ends included.

    A third are small whole numbers, rich in ties and zeros; a third are in general position; a third are
    any floats, from the tiniest to the ends of the domain. They shrink towards the first kind.
    """
    shape = shapes() if shape is None else shape
    size = draw(shape) if isinstance(shape, st.SearchStrategy) else shape
    low, high = _representable(domain, np.dtype(dtype))
    kind = draw(st.sampled_from(["whole", "general", "any"]))
    if kind == "general":
        centre = min(max(0.0, low), high)
        rng = np.random.default_rng(draw(st.integers(0, 2**16)))
        values = rng.uniform(max(low, centre - 3), min(high, centre + 3), size)
        decimals = draw(st.integers(0, 15))  # so that a failing example can shrink to round numbers
        return np.array(np.clip(np.round(values, decimals), low, high) if decimals < 2 else values, dtype)
    elements = st.floats(low, high, allow_subnormal=False)
    if kind == "whole":
        elements = st.sampled_from([min(max(x, low), high) for x in (0.0, 1.0, -1.0, 2.0, -2.0)])
    return draw(hnp.arrays(np.float64, size, elements=elements)).astype(dtype)


def _representable(domain: tuple[float, float], dtype: np.dtype[Any]) -> tuple[float, float]:
    """The ends of `domain`, moved inward to finite numbers of `dtype`."""
    if dtype.kind != "f" or not domain[0] <= domain[1]:
        raise ValueError(f"Expected a float dtype and a domain (low, high), and got {dtype} and {domain}.")
    largest = float(np.finfo(dtype).max)
    low, high = np.clip(domain, -largest, largest).astype(dtype)
    low = np.nextafter(low, high) if float(low) < domain[0] else low
    high = np.nextafter(high, low) if float(high) > domain[1] else high
    return float(low), float(high)


def tensors(
    shape: Shapes = None,
    dtype: DTypeLike = np.float64,
    domain: tuple[float, float] = REALS,
    requires_grad: bool = True,
) -> st.SearchStrategy[Tensor]:
    """`arrays`, as leaves of a tape."""
    return arrays(shape, dtype, domain).map(lambda data: Tensor(data, requires_grad))


def probabilities(shape: Shapes = None, axis: int = -1) -> st.SearchStrategy[Array]:
    """Arrays that are positive and sum to 1 along `axis`; by default, vectors."""

    def normalised(scores: Array) -> Array:
        weights = np.exp(scores)
        return np.asarray(weights / weights.sum(axis, keepdims=True))

    return arrays(shapes(1, 1, 6) if shape is None else shape, domain=(-10.0, 10.0)).map(normalised)


@dataclass(frozen=True)
class MLPProblem:
    """A network and a batch, in the layout of `tinygrad_mlp.hand`: examples are columns."""

    params: dict[str, Array]
    X: Array
    Y: Array
    head: str
    squash: bool
    activation: str

    @property
    def sizes(self) -> list[int]:
        return [len(self.X), *(len(W) for name, W in self.params.items() if name.startswith("W"))]

    def forward(self) -> hand.Cache:
        """`hand.forward` on this problem."""
        return hand.forward(self.params, self.X, self.head, self.squash, self.activation)

    def model(self) -> Any:
        """A float64 `MLP` with these weights. It takes rows: `model.loss(X.T, Y.T)`."""
        from tinygrad_mlp.nn import MLP

        model: Any = MLP(self.sizes, self.activation, self.head, self.squash, dtype="float64")
        for l, layer in enumerate(model.layers, 1):
            layer.weight.data, layer.bias.data = self.params[f"W{l}"], self.params[f"b{l}"][:, 0]
        return model


@st.composite
def mlp_problems(
    draw: st.DrawFn,
    *,
    max_depth: int = 4,
    max_width: int = 5,
    max_batch: int = 6,
    activations: Sequence[str] = ("sigmoid", "tanh", "relu"),
    heads: Sequence[str] = ("softmax", "sigmoid", "linear"),
    squash: bool | None = None,
    scales: Sequence[float] = (1.0, 0.01, 10.0),
) -> MLPProblem:
    """Whole problems: any depth, widths and batch size, hard or soft targets, weights of any of `scales`.

    A softmax head is squashed or not as `squash` says, and either way if it is None.
    """
    head = "softmax" if squash else draw(st.sampled_from(heads))
    squash = head == "softmax" and (draw(st.booleans()) if squash is None else squash)
    sizes = draw(st.lists(st.integers(1, max_width), min_size=1, max_size=max_depth))
    sizes.append(draw(st.integers(2 if head == "softmax" else 1, max(max_width, 2))))
    m, scale = draw(st.integers(1, max_batch)), draw(st.sampled_from(scales))
    params = {}
    for l in range(1, len(sizes)):
        params[f"W{l}"] = scale * draw(arrays((sizes[l], sizes[l - 1]))) / 2
        params[f"b{l}"] = scale * draw(arrays((sizes[l], 1))) / 2
    X, Y = draw(arrays((sizes[0], m))), draw(_targets(head, sizes[-1], m))
    return MLPProblem(params, X, Y, head, squash, draw(st.sampled_from(activations)))


def _targets(head: str, K: int, m: int) -> st.SearchStrategy[Array]:
    if head == "softmax":
        labels = st.lists(st.integers(0, K - 1), min_size=m, max_size=m)
        return labels.map(lambda y: np.eye(K)[:, y]) | probabilities((K, m), axis=0)
    return arrays((K, m), domain=(0.0, 1.0) if head == "sigmoid" else REALS)
