"""The library's errors, and the way they find the user's line."""

import importlib
import linecache
import os
import sys
from types import FrameType, ModuleType

import numpy as np

_LIBRARIES = tuple(path + os.sep for path in (os.path.dirname(os.path.dirname(__file__)), *np.__path__))


class ShapeError(ValueError):
    """Shapes that do not fit."""


class TapeError(RuntimeError):
    """A use of the tape that would lose a gradient or give a wrong one."""


class UnsupportedError(TypeError):
    """A function, argument or kind of data that the tape cannot record."""


class TraceError(RuntimeError):
    """Code that `jit` cannot compile without changing what it does."""


class AnomalyError(FloatingPointError):
    """The first NaN or infinity under `detect_anomaly`."""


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
