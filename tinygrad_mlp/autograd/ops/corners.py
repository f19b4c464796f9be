"""`abs` and `hypot`, and what becomes of second derivatives at their corner and at that of `norm`.

The slope at the corner is 0 by convention, so the chain rule would find no curvature there, although
`cos(abs(x))` has some. That is right only if the corner stands still as the variables move, or if the
function does not feel it, as `abs(x) ** 3` does not. Any other second derivative is refused.

To tell, a recorded backward pass gives the corner a slope that is not 0, and zeroes the gradient there with
the op `corner`. The next pass then reaches that op with the speed at which the corner moves.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.core.errors import TapeError
from tinygrad_mlp.autograd.core.op import POSITIVE, Op, Rules, Value
from tinygrad_mlp.autograd.core.runner import mode
from tinygrad_mlp.autograd.core.tape import Node, Pull, Shares
from tinygrad_mlp.autograd.errors import user_line
from tinygrad_mlp.autograd.ops.selection import checked, gate
from tinygrad_mlp.autograd.ops.shapes import reshape_op


def _no_second_derivative() -> TapeError:
    return TapeError(
        "This second derivative passes through abs, hypot, norm or std at exactly 0, where the chain rule "
        f"would give a wrong number.\n  {user_line()}\n"
        "Write a square as n ** 2, and maximum(z, 0) + log1p(exp(-abs(z))) as logaddexp(0, z). "
        "Otherwise round the corner off, as in sqrt(x ** 2 + 1e-12), or start from another point."
    )


def _moving(xp: Any, speed: Value, out: Value, g: Value, length: Value) -> Value:
    """Not a gradient, but a mark on the corners that move. `minding_corners` takes it off the walk."""
    moves = (length == 0) & (speed != 0)
    return xp.checked(xp.astype(moves, dtype=length.dtype), ~moves | (g == 0), error=_no_second_derivative)


corner = Op(
    "corner",
    lambda g, length: gate.forward(length != 0, g),
    [lambda xp, speed, out, g, length: xp.gate((length != 0) | (g == 0), speed), _moving],
    selects=True,
    keeps_zeros=True,
    expand=lambda g, length: np.where(length != 0, g, 0),
    doc="The gradient `g` of a `length`, with 0 where that is 0.",
)


def minding_corners(pull: Pull) -> Pull:
    """Wrap `pull` for one walk: a corner that moves must not get a gradient."""
    marks: dict[Node, Value] = {}

    def minding(node: Node, g: Value, rules: Rules | None = None) -> Shares:
        if node in marks:
            checked(g, (marks.pop(node) == 0) | (g == 0), error=_no_second_derivative)
        shares = pull(node, g, rules)
        if node.op is corner and shares and shares[-1][0] is node.parents[1]:
            length, mark = shares.pop()
            while length.op is reshape_op:  # a reduction's result was given back its axes
                ((length, mark),) = pull(length, mark)
            marks[length] = marks.get(length, 0) + mark
        return shares

    return minding


def share_of_length(
    xp: Any, g: Value, length: Value, slope: Value, heading: Callable[[], Value] = lambda: 1.0
) -> Value:
    """`g * slope`, for a slope that is 0 where `length` is. `heading()` is some way out of that corner."""
    if not (mode.recording and mode.runner.possibly(np.any(length == 0))):
        return g * slope
    return xp.corner(g, length) * xp.where(length == 0, heading(), slope)


def any_heading(x: Value) -> Value:
    """A direction that no likely movement of `x` is at right angles to."""
    return np.sqrt(np.arange(2, x.size + 2, dtype=x.dtype)).reshape(x.shape)


absolute = Op(
    "absolute",
    np.absolute,
    [lambda xp, g, out, x: share_of_length(xp, g, out, xp.sign(x))],
    doc="`|x|`, entry by entry. Its slope at 0 is 0.",
)
abs = absolute
hypot = Op(
    "hypot",
    np.hypot,
    [
        lambda xp, g, out, a, b: share_of_length(xp, g, out, a / (out + (out == 0))),
        lambda xp, g, out, a, b: share_of_length(xp, g, out, b / (out + (out == 0)), lambda: math.e),
    ],
    domain=POSITIVE,
    doc="`√(a² + b²)`, entry by entry. Its gradient at 0 is 0.",
)
