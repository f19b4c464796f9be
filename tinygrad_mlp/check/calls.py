"""Which of the values at hand a function is called with, judged by its parameters' names."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tinygrad_mlp.check.spelling import CACHE, EPOCHS, RATE

Function = Callable[..., Any]
Call = Callable[[Sequence[Any], Any], Any]  # takes the arguments, and the cache that the forward left

_SOME_RATE = 0.1  # for a function that needs one, when the step is going to be fitted


def parameters_of(f: Function) -> list[inspect.Parameter] | None:
    """None if it takes `*args`, or does not say."""
    try:
        found = list(inspect.signature(f).parameters.values())
    except ValueError:  # written in C
        return None
    variadic = any(p.kind is p.VAR_POSITIONAL for p in found)
    return None if variadic else [p for p in found if p.kind is not p.VAR_KEYWORD]


def takes(f: Function, count: int) -> bool:
    parameters = parameters_of(f)
    return parameters is None or sum(p.kind is not p.KEYWORD_ONLY for p in parameters) >= count


def settings(parameters: list[inspect.Parameter], lr: float | None) -> dict[str, Any]:
    """Values for a learning rate and a number of epochs, as one step of training needs them."""
    found: dict[str, Any] = {}
    for p in parameters:
        needed = p.default is p.empty
        if RATE.fullmatch(p.name) and (needed or (lr is not None and p.name != "alpha")):
            found[p.name] = _SOME_RATE if lr is None else lr
        elif EPOCHS.fullmatch(p.name):
            found[p.name] = 1
    return found


def planned(f: Function, names: Sequence[str], lr: float | None = None, cached: bool = False) -> Call:
    """How to call `f`, given arguments of these names: in their order, unless its own names say otherwise."""
    parameters = parameters_of(f)
    if parameters is None:
        return lambda args, cache: f(*args)
    position = {name.lower(): i for i, name in enumerate(names)} | {name: i for i, name in enumerate(names)}
    by_name = {p.name: position[key] for p in parameters for key in (p.name.lower(), p.name) if key in position}
    others = [p for p in parameters if p.name not in by_name]
    fixed = settings(others, lr)
    open_ = [p.name for p in others if p.default is p.empty and p.name not in fixed]
    unused = [i for i in range(len(names)) if i not in by_name.values()]
    caches = [name for name in open_ if CACHE.fullmatch(name)] or (open_[-1:] if len(open_) > len(unused) else [])
    cache_name = caches[0] if cached and caches else None
    open_ = [name for name in open_ if name != cache_name]
    needed = sum(p.default is p.empty for p in parameters)
    in_order = needed <= len(names) and takes(f, len(names)) and cache_name is None
    if in_order and (unused or len(by_name) > len(names)) and (open_ or not fixed):
        by_name = {p.name: i for i, p in enumerate(parameters[: len(names)])}
        fixed = settings(parameters[len(names) :], lr)
    elif len(open_) > len(unused):
        raise TypeError(
            f"{getattr(f, '__name__', 'The function')} needs {', '.join(open_[len(unused) :])}, and nothing was "
            "given for that. Pass it after the two functions, or wrap the function in a lambda that does."
        )
    else:
        by_name |= dict(zip(open_, unused, strict=False))

    def call(args: Sequence[Any], cache: Any) -> Any:
        given = {name: args[i] for name, i in by_name.items()} | fixed
        return by_keyword(f, parameters, given | ({cache_name: cache} if cache_name else {}))

    return call


def by_keyword(f: Function, parameters: list[inspect.Parameter], given: Mapping[str, Any]) -> Any:
    """As many as may be by position, since a wrapper or a ufunc may not know the names."""
    rest, args = dict(given), []
    for p in parameters:
        if p.kind is p.KEYWORD_ONLY or p.name not in rest:
            break
        args.append(rest.pop(p.name))
    return f(*args, **rest)
