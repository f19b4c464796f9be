"""What the current thread does with an op: record it, check it, trace it."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any


class Mode(threading.local):
    recording = True
    anomaly = False
    differentiating = False  # inside a function given to `grad` or its family
    looked_at: Any = None  # a list, while the checker wants the records of Tensors that became numbers
    trace: Any = None  # set by `jit` while it watches a function run


mode = Mode()


@contextmanager
def switched(**settings: Any) -> Iterator[None]:
    before = {name: getattr(mode, name) for name in settings}
    vars(mode).update(settings)
    try:
        yield
    finally:
        vars(mode).update(before)


def no_grad() -> AbstractContextManager[None]:
    """Stop recording in this thread. Also works as a decorator.

    >>> import tinygrad_mlp as tm
    >>> w = tm.Tensor([1.0], requires_grad=True)
    >>> with tm.no_grad():
    ...     (2 * w).requires_grad
    False
    """
    return switched(recording=False)


def detect_anomaly() -> AbstractContextManager[None]:
    """Raise `AnomalyError` at the first NaN or infinity, in a value or in a gradient.

    The error names the op, your line, the input behind it and the usual fix. `jit` runs eagerly meanwhile.
    """
    return switched(anomaly=True)
