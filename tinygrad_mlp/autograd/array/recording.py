"""`no_grad`."""

from collections.abc import Iterator
from contextlib import contextmanager

from tinygrad_mlp.autograd.core.runner import switched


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
