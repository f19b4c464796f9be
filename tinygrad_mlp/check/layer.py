"""`compare_layer`: a layer's backward pass against its forward pass."""

from typing import Any

import numpy as np

from tinygrad_mlp.check.calls import Function, needed, parameters_of
from tinygrad_mlp.check.claims import is_numeric
from tinygrad_mlp.check.comparison import SEARCH_SECONDS, checked_rate, examine
from tinygrad_mlp.check.pair import Pair
from tinygrad_mlp.check.report import Report
from tinygrad_mlp.check.spelling import CACHE, INCOMING, RATE
from tinygrad_mlp.check.steps import Values
from tinygrad_mlp.check.wiring import Offer


def compare_layer(
    forward: Function, backward: Function, *inputs: Any, lr: float | None = None, **named: Any
) -> Report:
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
    return examine(Layer(forward, backward, inputs, checked_rate(lr), named), SEARCH_SECONDS)


class Layer(Pair):
    """The loss is `Σ dout · out`, whose gradients are what the backward pass should give."""

    is_layer = True

    _douts: list[Any] | None = None

    def _value_and_the_rest(self, result: Any) -> tuple[Any, Any]:
        result = self._values[-1]  # or what it stored
        items = list(result) if isinstance(result, tuple) else [result]
        if self._douts is None:
            self._choose_outputs(items)
        outs = [np.stack(items[i]) if isinstance(items[i], list) else items[i] for i in self._outputs]
        if self._douts is None:
            self._douts = [_drawn_like(out, i) if self._incoming else 1.0 for i, out in enumerate(outs)]
        self._values.append(outs)
        return sum(np.sum(dout * out) for dout, out in zip(self._douts, outs, strict=True)), ()

    def _choose_outputs(self, items: list[Any]) -> None:
        """One for each incoming gradient: `h` for `dh`, or else the first ones."""
        offers, names = (
            self.steps.offers,
            needed(self.hand) if parameters_of(self.hand) is not None else ["dout"],
        )
        others = [n for n in names if not (n in self.names or CACHE.fullmatch(n) or RATE.fullmatch(n))]
        # An `eta` beside an `lr` is no second rate.
        is_first = len(names) == 1 == len(items) or sum(map(bool, map(RATE.fullmatch, names))) > 1
        others = others or [name for name in names if name not in self.names][:1] * is_first
        self._incoming = ([name for name in others if INCOMING.fullmatch(name)] or others[:1])[: len(items)]
        said = {x.names[0]: x.paths[0][-1] for x in offers.results[1] if len(items) > 1 and not x.is_inside}
        by_name = [said.get(name[1:].lstrip("_")) for name in self._incoming]
        self._outputs: list[Any] = by_name if None not in by_name else list(range(len(by_name)))
        self._outputs = self._outputs or [0]
        if not all(isinstance(items[i], list) or is_numeric(items[i]) for i in self._outputs):
            raise TypeError("forward must return its output, or (output, cache). Is a return missing?")
        if not self._incoming and np.size(items[0]) > 1:
            raise TypeError("backward takes no gradient of the output. Write it as backward(dout, cache).")
        # Not by any name that sounds like one: a `pool_out` is more likely what this layer was given.
        if any(name.lower() in ("out", "output", "y", "a") for name in names):
            offers.output = Offer([(1, self._outputs[0])[: 1 + isinstance(self._values[1], tuple)]], ["out"])
        offers.results[1] = [
            x for x in offers.results[1] if len(items) > 1 and x.paths[0][1] not in self._outputs
        ]
        offers.results[2] = offers.incoming = [
            Offer([(2, i)], [name]) for i, name in enumerate(self._incoming)
        ]

    def _backward(self, values: Values) -> Any:
        pairs = zip(self._douts or (), values[2], strict=True)
        values[2] = [np.array(dout, np.result_type(out, 1.0))[()] for dout, out in pairs]
        return super()._backward(values)


def _drawn_like(out: Any, seed: int) -> Any:
    """Numbers that float32 holds exactly, so that both precisions see the same."""
    rng, out = np.random.default_rng(seed), np.asarray(out)
    draw = rng.uniform(0.5, 1.5, out.shape) * rng.choice([-1, 1], out.shape)
    return np.float32(draw).astype(np.result_type(out, np.float32) if out.dtype.kind == "f" else float)
