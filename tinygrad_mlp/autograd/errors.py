"""Errors above the core: their kinds, their words, and the way they find the user's line."""

import importlib
import linecache
import os
import sys
from types import FrameType, ModuleType

import numpy as np

from tinygrad_mlp.autograd.core.op import Shape

_LIBRARIES = tuple(path + os.sep for path in (os.path.dirname(os.path.dirname(__file__)), *np.__path__))
LOG_DOMAIN = (
    "A logarithm needs positive input. For probabilities use log_softmax; otherwise add a small epsilon."
)
ALL_MASKED = "A softmax needs at least one finite score along its axis, and none that is +inf."


class UnsupportedError(TypeError):
    """A function, argument or kind of data that the tape cannot record."""


class TraceError(RuntimeError):
    """Code that `jit` cannot compile without changing what it does."""


class AnomalyError(FloatingPointError):
    """The first NaN or infinity under `detect_anomaly`."""


def matmul_mismatch(a: Shape, b: Shape, transposed: bool = False) -> str:
    b = (*b[:-2], b[-1], b[-2]) if transposed else b
    start = f"matmul cannot multiply {a} by {b}"
    if not a or not b:
        return f"{start}: a scalar is no matrix. Use * to scale."
    rows = b[-2] if len(b) > 1 else b[0]
    if a[-1] == rows:
        return f"{start}: the batch axes {a[:-2]} and {b[:-2]} do not broadcast."
    message = f"{start}: {a[-1]} columns against {rows} rows."
    if a[-1] == b[-1]:
        return f"{message}\nThe second operand fits if transposed: x @ w.T"
    if len(a) > 1 and a[-2] == rows:
        return f"{message}\nThe first operand fits if transposed: x.T @ w"
    return f"{message}\nThe last axis of the first operand must match the rows of the second."


def describe_line(filename: str, number: int) -> str:
    return f"{filename}:{number}: {linecache.getline(filename, number).strip()}".rstrip(": ")


def user_line() -> str:
    """The innermost running line that is neither ours nor NumPy's, as `file:number: source`."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return describe_line(frame.f_code.co_filename, frame.f_lineno)


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f'This needs {module}. In a checkout of tinygrad_mlp, run: pip install ".[{extra}]"'
        ) from error
