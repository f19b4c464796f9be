"""`jit` itself: find the entry that fits a call, or trace a new one."""

import functools
import importlib.util
import operator
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any

from tinygrad_mlp.autograd.array.eager import EAGER
from tinygrad_mlp.autograd.core.runner import mode
from tinygrad_mlp.autograd.errors import require
from tinygrad_mlp.compiler.entry import MISS, UNCOMPILED
from tinygrad_mlp.compiler.variant import Variant, make_variant

CACHE_SIZE = 32
_TRACES_BEFORE_WARNING = 20
_CALLS_PER_LATER_TRACE = 200  # a trace costs about as much as this many small eager calls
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
        self._unserved = 0  # calls since the last trace that no variant fitted
        self._variants: list[Variant] = []  # the most recently used first

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if mode.runner is not EAGER:  # whatever is stacked on it must see each op
            return self.__wrapped__(*args, **kwargs)
        result = self._variants[0].call(args, kwargs, 1) if self._variants else MISS
        if result is MISS:
            result = self._find(args, kwargs, 1)
        return self.__wrapped__(*args, **kwargs) if result is UNCOMPILED or result is MISS else result

    def repeat(self, n: int, /, *args: Any, **kwargs: Any) -> Any:
        """Call the function `n` times with the same arguments, and return the last result.

        The loop runs inside the compiled code, so Ctrl-C is not heard until it ends.
        """
        n = operator.index(n)
        if n < 1:
            raise ValueError(f"repeat needs n of at least 1, not {n}.")
        for left in range(n, 0, -1):
            # The first calls may leave other state than they found, such as gradients where there were none.
            if left > 1 and n - left < 3 and mode.runner is EAGER:
                result = self._variants[0].call(args, kwargs, left) if self._variants else MISS
                if result is MISS:
                    result = self._find(args, kwargs, left)
                if result is not MISS and result is not UNCOMPILED:
                    return result
            result = self(*args, **kwargs)
        return result

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        method = functools.partial(self, instance)
        vars(method)["repeat"] = lambda n, /, *args, **kwargs: self.repeat(n, instance, *args, **kwargs)
        return method

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:  # a decorated function goes by name
            return name
        return jit, (self.__wrapped__, self.backend)

    def _find(self, args: tuple[Any, ...], kwargs: dict[str, Any], calls: int) -> Any:
        """The result of `calls` calls by the variant that fits, which is traced if need be and worth it."""
        with _tracing:
            found = next((v for v in self._variants if v.call(args, kwargs, 0) is not MISS), None)
            if found is None:
                self._unserved += calls
                if self.traces >= _TRACES_BEFORE_WARNING and self._unserved < _CALLS_PER_LATER_TRACE:
                    return UNCOMPILED
                self.traces, self._unserved = self.traces + 1, 0
                if self.traces == _TRACES_BEFORE_WARNING and self._variants:
                    self._warn(args, kwargs)
                native = functools.partial(jit, backend="native") if self.backend == "native" else None
                found = make_variant(self.__wrapped__, native, args, kwargs)
            self._variants = [found, *(v for v in self._variants if v is not found)][:CACHE_SIZE]
        return found.call(args, kwargs, calls)

    def _warn(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # The nearest miss among the traces for these very arguments, if there are any.
        found = [variant.objections(args, kwargs) for variant in self._variants]
        causes = min(found, key=lambda labels: (any("argument" in label for label in labels), len(labels)))
        warnings.warn(
            f"jit has traced this function {self.traces} times, this time because {' and '.join(causes[:2])} "
            "changed, and will now run most such calls eagerly. Pass what changes as a float or an array of "
            "fixed shape, or keep it in a Tensor.",
            RetraceWarning,
            stacklevel=4,
        )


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
