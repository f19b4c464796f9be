"""What a function's signature asks for."""

import dis
import inspect
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

from tinygrad_mlp.check.spelling import EPOCHS, RATE
from tinygrad_mlp.usercode.state import parts

Function = Callable[..., Any]

_SOME_RATE = 0.1  # for a function that needs one, when the step is going to be fitted


def parameters_of(f: Function) -> list[inspect.Parameter] | None:
    """None if it takes `*args` and may read them, or does not say."""
    try:
        found = list(inspect.signature(f).parameters.values())
    except ValueError:  # written in C
        return None
    if any(p.kind is p.VAR_POSITIONAL and _may_read(f, p.name) for p in found):
        return _of_the_wrapped(f) if found[0].kind is found[0].VAR_POSITIONAL else None
    return [p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def _of_the_wrapped(f: Function) -> list[inspect.Parameter] | None:
    """A decorator that does without `functools.wraps` has just the function in its closure."""
    wrapper = getattr(f, "__func__", f)
    closure = wrapper.__code__.co_freevars if inspect.isfunction(wrapper) else ()
    inner = [x for name, x in parts(wrapper).items() if name in closure and inspect.isfunction(x)]
    if len(inner) != 1 or inner[0] is wrapper or not wrapper.__code__.co_flags & inspect.CO_VARKEYWORDS:
        return None
    return parameters_of(MethodType(inner[0], f.__self__) if inspect.ismethod(f) else inner[0])


def _may_read(f: Function, name: str) -> bool:
    code = getattr(inspect.unwrap(f), "__code__", None)
    return code is None or any(name in x.argrepr.split(", ") for x in dis.get_instructions(code))


def needed(f: Function) -> list[str]:
    return [p.name for p in parameters_of(f) or () if p.default is p.empty]


def takes(f: Function, count: int) -> bool:
    parameters = parameters_of(f)
    return parameters is None or sum(p.kind is not p.KEYWORD_ONLY for p in parameters) >= count


def settings(parameters: list[inspect.Parameter], lr: float | None) -> dict[str, Any]:
    """Values for a learning rate and a number of epochs, as one step of training needs them."""
    found: dict[str, Any] = {}
    for p in parameters:
        is_needed = p.default is p.empty
        if RATE.fullmatch(p.name) and (is_needed or (lr is not None and p.name != "alpha")):
            found[p.name] = _SOME_RATE if lr is None else lr
        elif EPOCHS.fullmatch(p.name):
            found[p.name] = 1
    return found


def by_keyword(f: Function, parameters: list[inspect.Parameter], given: Mapping[str, Any]) -> Any:
    """As many as may be by position, since a wrapper or a ufunc may not know the names."""
    rest, args = dict(given), []
    for p in parameters:
        if p.kind is p.KEYWORD_ONLY or p.name not in rest:
            break
        args.append(rest.pop(p.name))
    return f(*args, **rest)
