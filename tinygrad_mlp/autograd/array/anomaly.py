"""Words for what went wrong in an op: shapes that do not fit, and the first NaN or infinity."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.core.errors import ShapeError
from tinygrad_mlp.autograd.core.op import Op, Rules, Value
from tinygrad_mlp.autograd.core.runner import Stacked
from tinygrad_mlp.autograd.core.tape import Node, Parents, Pull, Shares, Walk
from tinygrad_mlp.autograd.errors import AnomalyError, user_line

_OVERFLOW = "Scale the inputs down, lower the learning rate, or use float64."


def explain_shapes(op: Op, inputs: Sequence[Any], params: Mapping[str, Any], error: ValueError) -> None:
    """Raise a ShapeError in place of NumPy's `error` if the inputs' shapes are its cause."""
    shapes = [np.shape(x) for x in inputs]
    if op.explain is not None:
        raise ShapeError(op.explain(*shapes, **params)) from error
    if op.kind == "elementwise" and op.name != "checked":  # whose error is its own
        try:
            np.broadcast_shapes(*shapes)
        except ValueError:
            raise ShapeError(
                f"{op.name} cannot broadcast {' with '.join(map(str, shapes))}: counted from the right, "
                "sizes must be equal or 1. Transpose an operand, or give it an axis with x[:, None]."
            ) from None


@contextmanager
def detect_anomaly() -> Iterator[None]:
    """Raise `AnomalyError` at the first NaN or infinity, in a value or in a gradient.

    The error names the op, your line, the input behind it and the usual fix. `jit` runs eagerly meanwhile.
    """
    with Anomalies():
        yield


class Anomalies(Stacked):
    """The runner that looks at every result and every share of a gradient."""

    def run(self, op: Op, values: Sequence[Any], params: Mapping[str, Any], parents: Parents) -> Any:
        with np.errstate(all="ignore"):
            out = self.inner.run(op, values, params, parents)
        for result, *inputs in self.inner.suspects([out, *values]):
            _check_result(op, inputs, result)
        return out

    def record(self, *fields: Any) -> Node:
        node: Node = self.inner.record(*fields)
        node.line = user_line()
        return node

    def walk(self, seeds: Mapping[Node, Value], pull: Pull) -> Walk:
        def checked(node: Node, g: Value, rules: Rules | None = None) -> Shares:
            shares = pull(node, g, rules)
            for parent, share in shares:
                values = [getattr(share, "_value", share), *(node.inputs or ())]
                for gradient, *inputs in self.inner.suspects(values):
                    _check_gradient(node, node.parents.index(parent), gradient, inputs)
            return shares

        return self.inner.walk(seeds, checked)  # type: ignore[no-any-return]


def _check_result(op: Op, inputs: Sequence[Any], out: Any) -> None:
    # An infinity that was put in on purpose, such as a mask, may pass through. A NaN never does.
    tainted = [i for i, x in enumerate(inputs) if not np.isfinite(x).all()]
    bad = np.isnan(out) if tainted else ~np.isfinite(out)
    if not bad.any():
        return
    at = _first(bad)
    fix = op.hint or _OVERFLOW
    if tainted:
        x = np.asarray(inputs[tainted[0]])
        there = _first(~np.isfinite(x))
        fix = f"Input {tainted[0]} already held {x[there]} at {list(there)}: clean the data or the weights."
    raise AnomalyError(
        f"{op.name} gave {np.asarray(out)[at]} at {list(at)}, from {_inputs_at(op, inputs, at, bad.shape)}.\n"
        f"  {user_line()}\n{fix}"
    )


def _check_gradient(node: Node, position: int, gradient: Any, inputs: Sequence[Any]) -> None:
    values = np.asarray(gradient)
    bad = ~np.isfinite(values)
    if not bad.any():
        return
    assert node.op is not None
    at = _first(bad)
    line = node.line or "(run the forward pass under detect_anomaly too, to see the line)"
    raise AnomalyError(
        f"The gradient of {node.op.name} for input {position} is {values[at]} at {list(at)}, "
        f"from {_inputs_at(node.op, inputs, at, bad.shape)}.\n  {line}\n{node.op.hint or _OVERFLOW}"
    )


def _first(mask: Any) -> tuple[int, ...]:
    return tuple(int(i) for i in np.unravel_index(np.argmax(mask), np.shape(mask)))


def _inputs_at(op: Op, inputs: Sequence[Any], at: tuple[int, ...], shape: tuple[int, ...]) -> str:
    def describe(x: Any) -> str:
        if op.kind == "elementwise" and np.broadcast_shapes(np.shape(x), shape) == shape:
            return f"= {np.broadcast_to(x, shape)[at]}"
        span = f" in [{np.min(x)}, {np.max(x)}]" if np.size(x) else ""
        return f"of shape {np.shape(x)}{span}"

    return " and ".join(f"input {i} {describe(x)}" for i, x in enumerate(inputs))
