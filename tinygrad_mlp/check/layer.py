"""`compare_layer`: a layer's backward pass against its forward pass."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.check.calls import Function, by_keyword, parameters_of, settings
from tinygrad_mlp.check.claims import is_numeric
from tinygrad_mlp.check.comparison import SEARCH_SECONDS, checked_rate, examine
from tinygrad_mlp.check.pair import Pair
from tinygrad_mlp.check.report import Report
from tinygrad_mlp.check.spelling import CACHE, UPSTREAM
from tinygrad_mlp.usercode.state import parts

_UNNAMED = ("dout", "cache")


def compare_layer(forward: Function, backward: Function, *inputs: Any, lr: float | None = None) -> Report:
    """`compare` for one layer: `out, cache = forward(*inputs)` and `backward(dout, cache)`, or two methods.

    `dout` is random. The gradients of the inputs and of the layer's own parameters are checked, whether
    `backward` returns them, stores them or applies them.

    >>> def forward(x, w):
    ...     return x @ w, (x, w)
    >>> def backward(dout, cache):
    ...     x, w = cache
    ...     return dout @ w, x.T @ dout
    >>> compare_layer(forward, backward, np.ones((4, 2)), np.array([[1.0, 2.0], [3.0, 4.0]])).fix
    'return dout @ w.T, x.T @ dout'
    """
    if not (callable(forward) and callable(backward)):
        raise TypeError("compare_layer takes two functions and then the inputs: compare_layer(f, b, x, w).")
    return examine(Layer(forward, backward, inputs, checked_rate(lr)), SEARCH_SECONDS)


class Layer(Pair):
    """The loss is `Σ dout · out`, whose gradients are what the backward pass should give."""

    is_layer = True

    def __init__(self, forward: Function, backward: Function, inputs: Sequence[Any], lr: float | None = None):
        super().__init__(forward, backward, inputs, lr)
        self._parameters = parameters_of(backward)
        self._fixed = settings([p for p in self._parameters or () if p.name not in self.names], lr)
        needed = [
            p.name for p in self._parameters or () if p.default is p.empty and p.name not in self._fixed
        ]
        self._needed = list(_UNNAMED) if self._parameters is None else needed
        others = [name for name in self._needed if name not in self.names and not CACHE.fullmatch(name)]
        self._upstream = [name for name in others if UPSTREAM.fullmatch(name)] or others[:1]
        self._douts: list[Any] = []

    def _forward(self, args: list[Any]) -> tuple[Any, Any]:
        result = self._call_loss(args, ())
        if result is None:
            owner = parts(self.state.roots["self"])
            result = next((owner[name] for name in ("output", "out", "y", "a") if name in owner), None)
        items = list(result) if isinstance(result, tuple) else [result]
        count = min(max(1, len(self._upstream)), len(items))
        if not all(isinstance(out, Tensor | list) or is_numeric(out) for out in items[:count]):
            raise TypeError("forward must return its output, or (output, cache). Is a return missing?")
        outs = [np.stack(out) if isinstance(out, list) else out for out in items[:count]]
        if not self._upstream and np.size(outs[0]) > 1:
            raise TypeError("backward takes no gradient of the output. Write it as backward(dout, cache).")
        if not self._douts:
            rng = np.random.default_rng(0)
            like = [
                np.result_type(out, np.float32) if np.asarray(out).dtype.kind == "f" else float
                for out in outs
            ]
            draws = [rng.uniform(0.5, 1.5, np.shape(x)) * rng.choice([-1, 1], np.shape(x)) for x in outs]
            # Numbers that float32 holds exactly, so that both precisions see the same.
            self._douts = [
                np.float32(d).astype(t) if self._upstream else 1.0 for d, t in zip(draws, like, strict=True)
            ]
        return sum(np.sum(dout * out) for dout, out in zip(self._douts, outs, strict=True)), (
            outs,
            items[count:],
        )

    def _backward(self, args: list[Any], cache: Any) -> Any:
        outs, rest = cache
        douts = [
            np.array(dout, np.result_type(out, 1.0))[()] for dout, out in zip(self._douts, outs, strict=True)
        ]
        if self._parameters is None:
            return self.hand(*douts, *rest)
        given = dict(zip(self._upstream, douts, strict=False)) | self._fixed
        given |= {name: x for name, x in zip(self.names, args, strict=True) if name in self._needed}
        open_ = [name for name in self._needed if name not in given]
        spare = [x for name, x in zip(self.names, args, strict=True) if name not in given]
        is_output = [name for name in open_ if name.lower() in ("out", "output", "y", "a")]
        if len(rest) > 1 and len(open_) == 1:
            rest = [tuple(rest)]
        for name in open_:
            offered = rest or (outs if name in is_output else spare)
            if not offered:
                raise TypeError(f"backward needs {name}, which forward neither takes nor returns.")
            given[name] = offered.pop(0)
        return by_keyword(self.hand, self._parameters, given)
