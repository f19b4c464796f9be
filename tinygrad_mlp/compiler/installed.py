"""What the `fast` extra has brought. Other packages bring its libraries too, in older versions or singly."""

import functools
import importlib
import re

from tinygrad_mlp.autograd.errors import require


def has_native() -> bool:
    """Whether native code can be built. Before llvmlite 0.45, LLVM cannot read the IR that we write."""
    return _is_at_least("llvmlite", (0, 45))


def require_native() -> None:
    if not has_native():
        version = require("llvmlite", "fast").__version__
        raise ImportError(
            f"The native back end needs llvmlite 0.45 or later, not {version}. Upgrade it, and Numba if that "
            'brought it, or pass backend="numpy".'
        )


def has_thread_control() -> bool:
    """Whether BLAS's thread limit can be read. threadpoolctl before 3.5 does not find NumPy's BLAS."""
    return _is_at_least("threadpoolctl", (3, 5))


@functools.cache
def _is_at_least(name: str, oldest: tuple[int, int]) -> bool:
    try:
        version = importlib.import_module(name).__version__
    except ImportError:
        return False
    return tuple(map(int, re.findall(r"\d+", version)[:2])) >= oldest
