"""`jit` itself: find the entry that fits a call, or trace a new one."""

import functools
import importlib.util
import threading
import warnings
from collections.abc import Callable
from types import MethodType
from typing import Any

from tinygrad_mlp.autograd.errors import require
from tinygrad_mlp.autograd.mode import mode
from tinygrad_mlp.compiler.entry import EAGER, MISS
from tinygrad_mlp.compiler.variant import Variant, make_variant

CACHE_SIZE = 32
_TRACES_BEFORE_WARNING = 20
_tracing = threading.RLock()  # a trace borrows the Tensors that it writes to


class RetraceWarning(UserWarning):
    """A jitted function keeps being traced again, which is slower than not compiling it."""


class Jitted:
    """A function with its compiled variants. See `jit`."""

    __jitted__ = True
    __wrapped__: Callable[..., Any]

    def __init__(self, f: Callable[..., Any], backend: str) -> None:
        functools.update_wrapper(self, f, updated=())
        self.backend = backend
        self.traces = 0
        self._variants: list[Variant] = []  # the most recently used first

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if mode.trace is not None or mode.differentiating or mode.anomaly:
            return self.__wrapped__(*args, **kwargs)
        result = self._variants[0].call(args, kwargs, 1) if self._variants else MISS
        if result is MISS:
            result = self._find(args, kwargs).call(args, kwargs, 1)
        return self.__wrapped__(*args, **kwargs) if result is EAGER or result is MISS else result

    def repeat(self, n: int, /, *args: Any, **kwargs: Any) -> Any:
        """Call the function `n` times with the same arguments, and return the last result.

        The loop runs inside the compiled code, so Ctrl-C is not heard until it ends.
        """
        if n < 1:
            raise ValueError(f"repeat needs n of at least 1, not {n}.")
        for left in range(n, 0, -1):
            # The first calls may leave other state than they found, such as gradients where there were none.
            if (
                left > 1
                and n - left < 3
                and mode.trace is None
                and not mode.differentiating
                and not mode.anomaly
            ):
                result = self._find(args, kwargs).call(args, kwargs, left)
                if result is not MISS and result is not EAGER:
                    return result
            result = self(*args, **kwargs)
        return result

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return jit, (self.__wrapped__, self.backend)

    def _find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Variant:
        with _tracing:
            found = next((v for v in self._variants if v.call(args, kwargs, 0) is not MISS), None)
            if found is None:
                self.traces += 1
                if self.traces == _TRACES_BEFORE_WARNING and self._variants:
                    warnings.warn(
                        f"jit has traced this function {self.traces} times, this time because "
                        f"{self._variants[0].objection(args, kwargs)} changed. "
                        "Pass what changes as a float or an array of fixed shape, or keep it in a Tensor.",
                        RetraceWarning,
                        stacklevel=3,
                    )
                found = make_variant(self.__wrapped__, self.backend == "native", args, kwargs)
            self._variants = [found, *(v for v in self._variants if v is not found)][:CACHE_SIZE]
            return found


def jit(f: Callable[..., Any], backend: str | None = None) -> Jitted:
    """Compile `f`, with any `backward()` and `optimizer.step()` in it.

    The result gives what `f` would, to rounding, or raises a `TraceError` that names the line it cannot
    compile. `backend` is "native" (the default where llvmlite is installed) or "numpy".

    >>> import numpy as np, tinygrad_mlp as tm
    >>> slope = tm.jit(tm.grad(lambda x: np.sum(x**2)))
    >>> slope(np.array([1.0, 2.0]))
    array([2., 4.])
    """
    if not callable(f):
        raise TypeError(f"jit takes a function, not {type(f).__name__}.")
    if backend is None:
        backend = "native" if importlib.util.find_spec("llvmlite") else "numpy"
    if backend not in ("native", "numpy"):
        raise ValueError(f'backend must be "native" or "numpy", not {backend!r}.')
    if backend == "native":
        require("llvmlite", "fast")
    return Jitted(f, backend)
