"""`jit` itself: find the entry that fits a call, or trace a new one."""

import functools
import operator
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from tinygrad_mlp.autograd.array.eager import EAGER
from tinygrad_mlp.autograd.core.runner import mode
from tinygrad_mlp.autograd.transforms.wrapping import own_name
from tinygrad_mlp.compiler import installed
from tinygrad_mlp.compiler.entry import MISS, UNCOMPILED
from tinygrad_mlp.compiler.guards.watch import Watch
from tinygrad_mlp.compiler.turns import Turn, take_turn
from tinygrad_mlp.compiler.variant import Variant, make_variant

CACHE_SIZE = 32
_TRACES_BEFORE_WARNING = 20
_CALLS_PER_LATER_TRACE = 200  # a trace costs about as much as this many small eager calls
_everyone: "weakref.WeakSet[Jitted]" = weakref.WeakSet()


class RetraceWarning(UserWarning):
    """A jitted function keeps being traced again, which is slower than not compiling it."""


class EagerWarning(UserWarning):
    """A jitted function uses something that cannot be watched, so it is right but not compiled."""


class Jitted:
    """A function with its compiled variants. See `jit`."""

    __jitted__ = True
    __wrapped__: Callable[..., Any]

    def __init__(self, f: Callable[..., Any], backend: str) -> None:
        functools.update_wrapper(self, f, updated=())
        self.backend = backend
        self.traces = 0
        self._attempts = 0  # the traces, and those that led to no variant
        self._unserved = 0  # calls since the last trace that no variant fitted
        self._variants: list[Variant] = []  # the most recently used first
        self._first: Callable[..., Any] = lambda args, kwargs, calls: MISS  # that one's `call`
        self._warned = False
        self._lock = threading.RLock()  # its variants share their state, so calls take turns
        _everyone.add(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if mode.runner is not EAGER:  # whatever is stacked on it must see each op
            return self.__wrapped__(*args, **kwargs)
        with self._lock:
            result = self._first(args, kwargs, 1)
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
                with self._lock:
                    result = self._first(args, kwargs, left)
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
        return own_name(self) or (jit, (self.__wrapped__, self.backend))

    def _find(self, args: tuple[Any, ...], kwargs: dict[str, Any], calls: int) -> Any:
        """The result of `calls` calls by the variant that fits, which is traced if need be and worth it."""
        with self._lock:
            if (found := self._fitting(args, kwargs)) is not None:
                return found.call(args, kwargs, calls)
            self._unserved += calls
            if self._attempts >= _TRACES_BEFORE_WARNING and self._unserved < _CALLS_PER_LATER_TRACE:
                return UNCOMPILED
        if Watch.running_in == threading.get_ident():  # in a custom op, among the wires of another trace
            return UNCOMPILED
        # A trace takes its turn first and the lock second, since it may call other compiled functions.
        found = take_turn(functools.partial(self._trace, args, kwargs))
        with self._lock:
            return UNCOMPILED if found is None else found.call(args, kwargs, calls)

    def _fitting(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Variant | None:
        found = next((v for v in self._variants if v.call(args, kwargs, 0) is not MISS), None)
        return found and self._put_first(found)

    def _put_first(self, variant: Variant) -> Variant:
        self._variants = [variant, *(v for v in self._variants if v is not variant)][:CACHE_SIZE]
        self._first = variant.call
        return variant

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any], turn: Turn) -> Variant | None:
        with self._lock:
            if (found := self._fitting(args, kwargs)) is not None:  # another thread was first
                return found
            self._attempts, self._unserved = self._attempts + 1, 0
            if self._attempts == _TRACES_BEFORE_WARNING and not self._warned:
                _warn(self._why_retraced(args, kwargs), RetraceWarning)
            native = functools.partial(jit, backend="native") if self.backend == "native" else None
            found = make_variant(self.__wrapped__, native, args, kwargs, turn)
            if found is None or turn.is_interrupted:
                return None
            self.traces += 1
            self._put_first(found)
            if found.warning and not self._warned:
                self._warned = True
                _warn(f"jit runs this function eagerly, as {found.warning}", EagerWarning)
            return found

    def _why_retraced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        # The nearest miss among the traces for these very arguments, if there are any.
        found = [variant.objections(args, kwargs) for variant in self._variants] or [["what it sets up"]]
        causes = min(found, key=lambda labels: (any("argument" in label for label in labels), len(labels)))
        return (
            f"jit has traced this function {self._attempts} times, this time because "
            f"{' and '.join(causes[:2])} changed, and will now run most such calls eagerly. Pass what "
            "changes as a float or an array of fixed shape, or keep it in a Tensor."
        )


def _warn(message: str, category: type[Warning]) -> None:
    """Warn at the first line outside the package."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and str(frame.f_globals.get("__name__")).startswith("tinygrad_mlp."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def _unlock_all() -> None:
    for jitted in _everyone:
        jitted._lock = threading.RLock()


if hasattr(os, "register_at_fork"):  # the threads that hold locks do not come along
    os.register_at_fork(after_in_child=_unlock_all)


def jit(f: Callable[..., Any], backend: str | None = None) -> Jitted:
    """Compile `f`, with any `backward()` and `optimizer.step()` in it.

    The result gives what `f` would, to rounding, or raises a `TraceError` that names the line it cannot
    compile. What it cannot watch for changes, it runs eagerly, with an `EagerWarning`. `backend`
    is "native" (the default where llvmlite is installed) or "numpy".

    >>> import numpy as np, tinygrad_mlp as tm
    >>> slope = tm.jit(tm.grad(lambda x: np.sum(x**2)))
    >>> slope(np.array([1.0, 2.0]))
    array([2., 4.])
    """
    if not callable(f):
        raise TypeError(f"jit takes a function, not {type(f).__name__}.")
    if backend is None:
        backend = "native" if installed.has_native() else "numpy"
    if backend not in ("native", "numpy"):
        raise ValueError(f'backend must be "native" or "numpy", not {backend!r}.')
    if backend == "native":
        installed.require_native()
    return Jitted(f, backend)
