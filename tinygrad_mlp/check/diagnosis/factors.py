"""Fitting one number, and saying what it means."""

import math
from collections.abc import Container

import numpy as np

from tinygrad_mlp.check.claims import Array
from tinygrad_mlp.check.rounding import largest

_DENOMINATORS = np.arange(1.0, 33)


def best_factor(wanted: Array, unit: Array) -> float:
    """The `t` that brings `t * unit` nearest to `wanted`; NaN if there is none."""
    scaled = unit / np.float64(largest(unit))  # so that its square neither overflows nor underflows
    return float(np.vdot(wanted, scaled) / np.vdot(unit, scaled))


def simple_fraction(t: float) -> float | None:
    """The simple fraction that `t` is close to, such as 0, -1, 8 or 3/32."""
    if not math.isfinite(t):
        return None
    if abs(t) < 1e-7:
        return 0.0
    size = max(abs(t), 1 / abs(t))
    nearest = np.rint(size * _DENOMINATORS) / _DENOMINATORS
    size = float(nearest[np.abs(nearest - size).argmin()])
    simple = math.copysign(size if abs(t) >= 1 else 1 / size, t)
    return simple if abs(simple - t) <= 1e-4 * abs(t) else None


def factor_in_words(subject: str, t: float, counts: Container[int]) -> tuple[str, str]:
    """The kind and text for a gradient that is `t` times the right one."""
    if t == -1:
        return "sign", f"{subject} has the wrong sign" + ", as with Y - P for P - Y" * (subject == "{dx}")
    size = round(max(abs(t), 1 / abs(t)), 9)
    text = f"{size:.6g} times too {'large' if abs(t) > 1 else 'small'}"
    if t < 0:
        return "sign", f"{subject} has the wrong sign and is {text}"
    hints = ["a 1/2 is missing" if t > 1 else "the 2 from a square is missing"] * (size == 2)
    if size in counts:
        hints.append("a 1/m is missing" if t > 1 else "1/m is applied twice, or a mean stands for a sum")
    return "scale", f"{subject} is {text}" + (": " + ", or ".join(hints) if hints else "")
