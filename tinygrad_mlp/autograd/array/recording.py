"""`no_grad`."""

import functools
import inspect
import types
from collections.abc import Callable, Generator
from typing import Any, TypeVar, cast

from tinygrad_mlp.autograd.core.runner import mode, switched

F = TypeVar("F", bound=Callable[..., Any])


class no_grad:
    """Stop recording in this thread. As a decorator it holds in the function's body, and not while that is
    suspended at a `yield` or an `await`.

    >>> import tinygrad_mlp as tm
    >>> w = tm.Tensor([1.0], requires_grad=True)
    >>> with tm.no_grad():
    ...     (2 * w).requires_grad
    False
    """

    def __init__(self) -> None:
        self._before: list[bool] = []

    def __enter__(self) -> None:
        self._before.append(mode.recording)
        mode.recording = False

    def __exit__(self, *error: object) -> None:
        mode.recording = self._before.pop()

    def __call__(self, f: F) -> F:
        def plain(*args: Any, **kwargs: Any) -> Any:
            with switched(recording=False):
                return f(*args, **kwargs)

        def generator(*args: Any, **kwargs: Any) -> Any:
            return (yield from _unrecorded(f(*args, **kwargs)))

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            return await _unrecorded(f(*args, **kwargs))

        async def async_generator(*args: Any, **kwargs: Any) -> Any:
            body = f(*args, **kwargs)
            resume, given = body.asend, None
            while True:
                try:
                    item = await _unrecorded(resume(given))
                except StopAsyncIteration:
                    return
                try:
                    resume, given = body.asend, (yield item)
                except BaseException as error:
                    resume, given = body.athrow, error

        wrappers = {
            inspect.isgeneratorfunction: generator,
            inspect.iscoroutinefunction: coroutine,
            inspect.isasyncgenfunction: async_generator,
        }
        wrapper = next((wrapper for fits, wrapper in wrappers.items() if fits(f)), plain)
        return cast(F, functools.wraps(f)(wrapper))


@types.coroutine
def _unrecorded(body: Any) -> Generator[Any, Any, Any]:
    """`yield from body`, which records nothing each time that it is resumed."""
    resume, given = body.send, None
    while True:
        try:
            with switched(recording=False):
                item = resume(given)
        except StopIteration as stop:
            return stop.value
        try:
            resume, given = body.send, (yield item)
        except BaseException as error:
            resume, given = body.throw, error
