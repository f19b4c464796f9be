"""PyTensor, with JAX's transforms spelled as graph building."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import pytensor
import pytensor.tensor as pt
from pytensor.graph.replace import vectorize_graph

from benchmarks import models
from benchmarks.worker import Trial


def _leaves(x: Any) -> list[Any]:
    return [leaf for part in x for leaf in _leaves(part)] if isinstance(x, list) else [x]


def _each(f: Callable[[Any], Any], x: Any) -> Any:
    return [_each(f, part) for part in x] if isinstance(x, list) else f(x)


def _grad(f: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, *others: pytensor.grad(f(x, *others), x, disconnected_inputs="ignore")


def _vmap(f: Callable[..., Any]) -> Callable[..., Any]:
    def mapped(*batches: Any) -> Any:
        members = _each(lambda x: pt.tensor(dtype=x.dtype, shape=x.type.shape[1:]), list(batches))
        return vectorize_graph(f(*members), dict(zip(_leaves(members), _leaves(list(batches)), strict=True)))

    return mapped


def _scan(f: Callable[..., Any], init: Any, xs: Any, length: int | None = None) -> tuple[Any, Any]:
    """The carry is an array or a list of them; `xs`, and what is stacked, are an array or None."""
    sequences, starts = [] if xs is None else [xs], _each(pt.as_tensor, _leaves(init))

    def step(*given: Any) -> list[Any]:
        carry = list(given[len(sequences) :]) if isinstance(init, list) else given[-1]
        carry, y = f(carry, given[0] if sequences else None)
        return [*_leaves(carry), pt.zeros(()) if y is None else y.copy()]

    *carries, ys = pytensor.scan(step, sequences, [*starts, None], n_steps=length, return_updates=False)
    return [x[-1] for x in carries] if isinstance(init, list) else carries[0][-1], ys


def program(name: str, seed: int, large: bool) -> Trial:
    lower = partial(pt.linalg.solve_triangular, lower=True)
    library = models.Library(pt, _grad, _vmap, _scan, pt.special.softmax, lower)
    (f, args), _ = models.problem(library, name, seed, large)
    values = _leaves(args)

    @cache
    def compiled() -> Callable[..., Any]:
        with pytensor.config.change_flags(floatX=values[0].dtype.name):
            symbols = _each(lambda x: pt.tensor(dtype=x.dtype.name, shape=x.shape), args)
            return pytensor.function(
                _leaves(symbols), f(*symbols), trust_input=True, on_unused_input="ignore"
            )

    return Trial(lambda: compiled()(*values), lambda: models.joined(compiled()(*values)))
