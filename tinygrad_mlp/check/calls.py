"""Which of the values at hand a function is called with, judged by its parameters' names."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tinygrad_mlp.check.spelling import CACHE, EPOCHS, OUTPUT, RATE, TARGET

Function = Callable[..., Any]
Call = Callable[[Sequence[Any], Sequence[Any]], Any]  # takes the arguments, and the forward's other results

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


def planned(f: Function, names: Sequence[str], lr: float | None = None, left: Sequence[str] = ()) -> Call:
    """How to call `f`, given arguments of these names: in their order, unless its own names say otherwise.

    `left` names what the forward returned besides the loss.
    """
    parameters = parameters_of(f)
    if parameters is None:
        return lambda args, results: f(*args)
    position = {name.lower(): i for i, name in enumerate(names)} | {name: i for i, name in enumerate(names)}
    by_name = {
        p.name: position[key] for p in parameters for key in (p.name.lower(), p.name) if key in position
    }
    others = [p for p in parameters if p.name not in by_name]
    fixed = settings(others, lr)
    open_ = [p.name for p in others if p.default is p.empty and p.name not in fixed]
    unused = [i for i in range(len(names)) if i not in by_name.values()]
    from_forward = _from_the_forward(open_, len(unused), left)
    open_ = [name for name in open_ if name not in from_forward]
    in_order = sum(p.default is p.empty for p in parameters) <= len(names) and takes(f, len(names))
    if in_order and not from_forward and (unused or len(by_name) > len(names)) and (open_ or not fixed):
        by_name = {p.name: i for i, p in enumerate(parameters[: len(names)])}
        fixed = settings(parameters[len(names) :], lr)
    elif len(open_) > len(unused):
        raise TypeError(
            f"{getattr(f, '__name__', 'The function')} needs {', '.join(open_[len(unused) :])}, and "
            "nothing was given for that. Pass it after the two functions, or wrap this one in a lambda."
        )
    else:  # if it takes only some, a target is known by its name
        is_for_targets = len(open_) < len(unused) and all(map(TARGET.fullmatch, open_))
        targets = [i for i in unused if TARGET.fullmatch(names[i]) and is_for_targets]
        by_name |= dict(zip(open_, [*targets, *(i for i in unused if i not in targets)], strict=False))

    def call(args: Sequence[Any], results: Sequence[Any]) -> Any:
        given = {name: args[i] for name, i in by_name.items()} | fixed
        given |= {name: results[i] if i is not None else tuple(results) for name, i in from_forward.items()}
        return by_keyword(f, parameters, given)

    return call


def _from_the_forward(open_: list[str], spare: int, left: Sequence[str]) -> dict[str, int | None]:
    """Which of the forward's results each parameter gets; None for all of them, as one cache."""
    found: dict[str, int | None] = {name: left.index(name) for name in open_ if name in left}
    for pattern in (OUTPUT, CACHE):
        like = [i for i, name in enumerate(left) if pattern.fullmatch(name) and i not in found.values()]
        found |= dict(zip([n for n in open_ if pattern.fullmatch(n) and n not in found], like, strict=False))
    rest = [name for name in open_ if name not in found]
    free = [i for i in range(len(left)) if i not in found.values()]
    wanted = [name for name in rest if CACHE.fullmatch(name)] or rest[spare:]
    if len(wanted) == 1 and len(free) > 1:
        return found | {wanted[0]: None}
    return found | dict(zip(wanted[::-1], free[::-1], strict=False))


def by_keyword(f: Function, parameters: list[inspect.Parameter], given: Mapping[str, Any]) -> Any:
    """As many as may be by position, since a wrapper or a ufunc may not know the names."""
    rest, args = dict(given), []
    for p in parameters:
        if p.kind is p.KEYWORD_ONLY or p.name not in rest:
            break
        args.append(rest.pop(p.name))
    return f(*args, **rest)
