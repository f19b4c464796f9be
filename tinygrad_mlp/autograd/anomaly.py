"""Words for what went wrong in an op: shapes that do not fit, and the first NaN or infinity."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tinygrad_mlp.autograd.errors import AnomalyError, ShapeError, user_line

if TYPE_CHECKING:
    from tinygrad_mlp.autograd.op import Op
    from tinygrad_mlp.autograd.tape import Node

_OVERFLOW = "Scale the inputs down, lower the learning rate, or use float64."


def explain_shapes(op: "Op", inputs: Sequence[Any], params: Mapping[str, Any], error: ValueError) -> None:
    """Raise a ShapeError in place of NumPy's `error` if the inputs' shapes are its cause."""
    shapes = [np.shape(x) for x in inputs]
    if op.explain is not None:
        raise ShapeError(op.explain(*shapes, **params)) from error
    if op.kind == "elementwise":
        try:
            np.broadcast_shapes(*shapes)
        except ValueError:
            raise ShapeError(
                f"{op.name} cannot broadcast {' with '.join(map(str, shapes))}: counted from the right, "
                "sizes must be equal or 1. Transpose an operand, or give it an axis with x[:, None]."
            ) from None


def checked_forward(op: "Op", inputs: Sequence[Any], params: Mapping[str, Any]) -> Any:
    with np.errstate(all="ignore"):
        out = op.forward(*inputs, **params)
    # An infinity that was put in on purpose, such as a mask, may pass through. A NaN never does.
    tainted = [i for i, x in enumerate(inputs) if not np.isfinite(x).all()]
    bad = np.isnan(out) if tainted else ~np.isfinite(out)
    if not bad.any():
        return out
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


def check_gradient(node: "Node", position: int, gradient: Any) -> None:
    values = np.asarray(getattr(gradient, "_value", gradient))
    bad = ~np.isfinite(values)
    if not bad.any():
        return
    assert node.op is not None and node.inputs is not None
    at = _first(bad)
    line = node.line or "(run the forward pass under detect_anomaly too, to see the line)"
    raise AnomalyError(
        f"The gradient of {node.op.name} for input {position} is {values[at]} at {list(at)}, "
        f"from {_inputs_at(node.op, node.inputs, at, bad.shape)}.\n  {line}\n{node.op.hint or _OVERFLOW}"
    )


def _first(mask: Any) -> tuple[int, ...]:
    return tuple(int(i) for i in np.unravel_index(np.argmax(mask), np.shape(mask)))


def _inputs_at(op: "Op", inputs: Sequence[Any], at: tuple[int, ...], shape: tuple[int, ...]) -> str:
    def describe(x: Any) -> str:
        if op.kind == "elementwise" and np.broadcast_shapes(np.shape(x), shape) == shape:
            return f"= {np.broadcast_to(x, shape)[at]}"
        span = f" in [{np.min(x)}, {np.max(x)}]" if np.size(x) else ""
        return f"of shape {np.shape(x)}{span}"

    return " and ".join(f"input {i} {describe(x)}" for i, x in enumerate(inputs))
