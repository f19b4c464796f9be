"""A drawn call of one function, and the numerical witnesses that it is held against."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import tinygrad_mlp as tm
from tinygrad_mlp.autograd import tree
from tinygrad_mlp.autograd.array.eager import EAGER
from tinygrad_mlp.autograd.core.op import REALS
from tinygrad_mlp.autograd.core.runner import mode
from tinygrad_mlp.testing import strategies


def fewer(times):
    """Settings for a heavy property, which still scale with the profile."""
    return settings(max_examples=max(1, settings().max_examples // times))


def values(x):
    return x.detach().numpy() if isinstance(x, tm.Tensor) else np.asarray(x)


def joined(result):
    """Any nest of results as one vector."""
    return np.concatenate([np.ravel(x) for x in tree.flatten(result)[0]] or [[]])


def assert_close(actual, expected, tolerance=1e-12):
    actual, expected = values(actual), values(expected)
    assert actual.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=1)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def slope(f, x, direction, step=1e-6):
    return (f(x + step * direction) - f(x - step * direction)) / (2 * step)


def finite_jacobian(f, x):
    """Central differences of a function from vectors to vectors."""
    return np.array([slope(f, x, e) for e in np.eye(x.size)]).reshape(x.size, np.size(f(x))).T


def _is_input(x):
    return isinstance(x, np.ndarray) and x.dtype.kind == "f"


@dataclass(frozen=True)
class Call:
    """`function(*args, **kwargs)`, whose float arrays are its inputs. `reference` does the same on arrays."""

    function: Any
    args: tuple
    kwargs: dict
    reference: Any = None

    def against(self, reference):
        return replace(self, reference=reference)

    @property
    def inputs(self):
        return [x for x in tree.flatten((self.args, self.kwargs))[0] if _is_input(x)]

    @property
    def point(self):
        return joined(self.inputs)

    def on(self, inputs, function=None):
        leaves, structure = tree.flatten((self.args, self.kwargs))
        remaining = iter(inputs)
        args, kwargs = tree.unflatten(structure, [next(remaining) if _is_input(x) else x for x in leaves])
        return (function or self.function)(*args, **kwargs)

    def expected(self, inputs):
        return self.on(inputs, self.reference)

    def packed(self, vector):
        """The call as a function from one vector to one vector, of Tensors or of arrays."""
        pieces = np.split(vector, np.cumsum([x.size for x in self.inputs])[:-1])
        inputs = [piece.reshape(x.shape).copy() for piece, x in zip(pieces, self.inputs, strict=True)]
        is_ours = isinstance(vector, tm.Tensor) or mode.runner is not EAGER  # a stand-in passes for an array
        return joined(self.on(inputs) if is_ours else self.expected(inputs)) * 1.0


def call(function, *args, **kwargs):
    return Call(function, args, kwargs)


class Draw:
    """Short words for the arguments of a case. Values are in general position, away from kinks."""

    def __init__(self, draw, hollow=False):
        self.draw = draw
        self.hollow = hollow  # whether every shape is empty, even where a case does not expect it
        self.rng = np.random.default_rng(draw(st.integers(0, 2**16)))

    def pick(self, *options):
        return options[self.draw(st.integers(0, len(options) - 1))]

    def flag(self):
        return self.draw(st.booleans())

    def int(self, low, high):
        return self.draw(st.integers(low, high))

    def shape(self, dims=0, most=3, empty=True):
        """Often with equal sides, where a mix-up of axes still gives the right shape."""
        ndim, kind = self.int(dims, most), self.pick("equal", "any", "any", "equal", "empty")
        if self.hollow:
            return tuple(self.draw(st.permutations([0, *(self.int(1, 2) for _ in range(ndim - 1))])))
        if kind == "equal":
            return (self.pick(2, 3),) * ndim
        return tuple(self.int(0 if empty and kind == "empty" else 1, 3) for _ in range(ndim))

    def of(self, shape, domain=REALS):
        """An array of this shape, in C or Fortran order."""
        return np.array(self.rng.uniform(*domain, shape), order=self.pick("C", "C", "F"))

    def array(self, dims=0, most=3, empty=True, domain=REALS):
        return self.of(self.shape(dims, most, empty), domain)

    def filled(self, dims=0, most=3):
        return self.array(dims, most, empty=False)

    def broadcast(self, count, domain=REALS):
        return [self.of(shape, domain) for shape in self.draw(strategies.broadcastable_shapes(count, 3, 3))]

    def operands(self, count, domain=REALS):
        """Arrays that broadcast, of which one may be a Python number."""
        if count == 1:
            return [self.array(domain=domain)]
        operands, number = self.broadcast(count, domain), self.pick(None, None, 0, 1)
        if number is not None:
            operands[number] = self.pick(2, float(self.rng.uniform(*domain)))
        return operands

    def signature(self, signature, batch=0):
        return [self.of(shape) for shape in self.draw(strategies.signature_shapes(signature, batch, 3))]

    def mask(self, shape):
        return np.asarray(self.rng.random(shape) < 0.5)

    def integers(self, shape, low, high):
        return np.asarray(self.rng.integers(low, high, shape))

    def axis(self, x):
        return self.int(-x.ndim, x.ndim - 1)

    def axis_or_none(self, x):
        return self.axis(x) if x.ndim and self.flag() else None

    def order(self, ndim):
        """A permutation of the axes, some of them counted from the end."""
        return tuple(i - ndim * self.flag() for i in self.draw(st.permutations(range(ndim))))

    def axes(self, x):
        return self.order(x.ndim)[: self.int(0, x.ndim)] if self.flag() else self.axis_or_none(x)

    def matrix(self):
        """Well-conditioned square matrices with determinants of both signs, perhaps in a batch."""
        n, batch = self.int(1, 3), self.pick((), (2,), (2, 1))
        return self.of((*batch, n, n), (-1, 1)) + np.diag(self.rng.choice([-4, 4], n))

    def index(self, shape):
        """Basic, integer-array, boolean or mixed indexing."""
        kind = self.pick("basic", "arrays", "mask", "mixed") if shape and math.prod(shape) else "basic"
        if kind == "basic":
            return self.draw(hnp.basic_indices(shape, allow_newaxis=True, max_dims=4))
        if kind == "arrays":
            return tuple(self.integers(self.pick((4,), (2, 1), ()), -n, n) for n in shape)
        if kind == "mask":
            return self.mask(shape[: self.int(1, len(shape))])
        parts = [self.pick([0, -1, 0], slice(None, None, -1), -1, np.int64(0), slice(1, None)) for _ in shape]
        at = self.int(0, len(shape) - 1)
        parts[at : at + 1] = self.pick([...], [None, parts[at]], [parts[at]], [True, parts[at]])
        return tuple(parts)


@st.composite
def calls(draw, case, hollow=False):
    return case(Draw(draw, hollow))
