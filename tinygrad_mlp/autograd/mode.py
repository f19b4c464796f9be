"""What the current thread does with an op: record it, check it, trace it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Mode(threading.local):
    recording = True
    anomaly = False
    differentiating = False  # inside a function given to `grad` or its family
    looked_at: Any = None  # a list, while the checker wants the records of Tensors that became numbers
    trace: Any = None  # set by `jit` while it watches a function run


mode = Mode()


class switched:  # a class is quicker than a generator, and each call of `grad` enters two
    """Change settings of `mode` for the length of a `with` block."""

    def __init__(self, **settings: Any) -> None:
        self._settings = settings

    def __enter__(self) -> None:
        self._before = {}
        for name, value in self._settings.items():
            self._before[name] = getattr(mode, name)
            setattr(mode, name, value)

    def __exit__(self, *error: object) -> None:
        mode.__dict__.update(self._before)


@contextmanager
def no_grad() -> Iterator[None]:
    """Stop recording in this thread. Also works as a decorator.

    >>> import tinygrad_mlp as tm
    >>> w = tm.Tensor([1.0], requires_grad=True)
    >>> with tm.no_grad():
    ...     (2 * w).requires_grad
    False
    """
    with switched(recording=False):
        yield


@contextmanager
def detect_anomaly() -> Iterator[None]:
    """Raise `AnomalyError` at the first NaN or infinity, in a value or in a gradient.

    The error names the op, your line, the input behind it and the usual fix. `jit` runs eagerly meanwhile.
    """
    with switched(anomaly=True):
        yield
