"""NumPy's BLAS threads. After a product they spin for about 0.1 s, on the cores that native kernels need."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tinygrad_mlp.autograd.errors import require
from tinygrad_mlp.compiler import installed

# Less arithmetic than this wakes no thread, and more gains as much from the threads as their spinning costs.
_LEAST_FLOPS, _MOST_FLOPS = 2e5, 4e9
_limiting = threading.Lock()  # the limit holds for the whole process, so one thread at a time sets it


@functools.cache
def controller() -> Any:
    return require("threadpoolctl", "fast").ThreadpoolController().select(user_api="blas")


@contextmanager
def asleep(flops: float, backend: str | None) -> Iterator[None]:
    """Keep BLAS to one thread for this much eager work, if it comes between runs of native code."""
    wanted = backend in (None, "native") and _LEAST_FLOPS < flops < _MOST_FLOPS
    wanted = wanted and installed.has_native() and installed.has_thread_control()
    if not (wanted and _limiting.acquire(blocking=False)):
        yield
        return
    try:
        with controller().limit(limits=1):
            yield
    finally:
        _limiting.release()
