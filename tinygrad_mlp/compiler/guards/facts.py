"""Things that were true when a function was traced. Each can be checked quickly, and most put back."""

import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass, fields, is_dataclass
from types import MethodType
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.convert import snapshot
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.compiler.guards.bytecode import ITEM_STORE
from tinygrad_mlp.compiler.guards.places import ABSENT, Place
from tinygrad_mlp.compiler.source import Source

Compile = Callable[..., Any] | None  # `jit` on the native back end, where that is in use

ATOMS: frozenset[Any] = frozenset(
    {bool, int, float, complex, str, bytes, range, type(None), type(...), *np.sctypeDict.values()} - {np.void}
)
_COMPARED_NATIVELY_FROM = 1 << 20  # bytes
_SPELLED_OUT = 40  # a longer container is compared in one call
_MADE_ANEW = ("Timestamp", "Timedelta", "Period", "Interval")  # by pandas, at each look
_MUTATORS = "append add update setdefault extend insert pop popleft remove clear sort fill"
_WRITES = (ITEM_STORE, *(f"{name}()" for name in _MUTATORS.split()))


@dataclass
class Fact:
    label: str  # the user's words for it, such as `config.scale`
    check: str  # an expression that is true for as long as the fact is
    undo: Callable[[], object] | None = None
    changed_by: Collection[str] = ()  # the words of code that would end it
    place: Place | None = None  # for a fact about what a variable or attribute holds
    each_call: bool = True  # False where it only matters that the function itself leaves it alone


def holds(check: str, namespace: dict[str, Any]) -> bool:
    try:
        return bool(eval(check, namespace))
    except Exception:  # what it was about is gone
        return False


def same_atom(a: Any, b: Any) -> bool:
    return type(a) is type(b) and (repr(a) == repr(b) if type(a) is not int else a == b)


def _is_plain(value: Any) -> bool:
    """Whether its repr says all there is to know about it, now and later."""
    if is_dataclass(type(value)) and value.__dataclass_params__.frozen and value.__dataclass_params__.repr:
        names = {field.name for field in fields(value) if field.repr}
        is_whole = len(names) == len(fields(value)) and names.issuperset(getattr(value, "__dict__", ()))
        is_generated = hasattr(type(value).__repr__, "__wrapped__")
        return is_whole and is_generated and all(_is_plain(getattr(value, name)) for name in names)
    if type(value) is slice:
        return all(map(_is_plain, (value.start, value.stop, value.step)))
    return type(value) in ATOMS


def identical(source: Source, expression: str, value: Any) -> str:
    name = source.name(value)
    if _is_plain(value) and not (value is None or isinstance(value, bool)):
        return f"({expression} is {name} or {source.name(same_atom)}({expression}, {name}))"
    if type(value) is MethodType:  # a new object at each look-up
        return f"{expression} == {name}"
    return f"{expression} is {name}"


def holding(source: Source, label: str, place: Place, value: Any) -> Fact:
    """That the place holds this value."""
    expression = place.quick if place.quick and value is not ABSENT else f"{source.name(place.read)}()"
    check = identical(source, expression, value)
    return Fact(label, check, lambda: place.assign(value), [f"{place.name}="], place)


def answer(source: Source, label: str, ask: Callable[[], Any]) -> Fact:
    """That `ask()` gives what it does now."""
    return Fact(label, f"{source.name(ask)}() == {source.name(ask())}")


def on_tape(source: Source, label: str, x: Tensor) -> Fact:
    """Whether a Tensor is a constant, a leaf or a recorded result."""
    node = f"{source.name(x)}._node"
    check = (
        f"{node} is None" if x._node is None else f"{node}.op is {'' if x._node.op is None else 'not '}None"
    )
    return Fact(f"{label}.requires_grad", check)


def listed(base: Any, container: Any) -> list[Any]:
    """The items, or the keys and then the values, as the built-in class `base` has them."""
    return [*base.__iter__(container), *(base.values(container) if issubclass(base, dict) else ())]


def items(source: Source, label: str, base: Any, container: Any) -> Fact:
    """What a list, deque, set or dict holds."""
    name, saved = source.name(container), listed(base, container)
    pairs = list(base.items(container)) if issubclass(base, dict) else []
    if type(container) is list and len(saved) <= _SPELLED_OUT:
        checks = [f"len({name}) == {len(saved)}"]
        checks += [identical(source, f"{name}[{i}]", value) for i, value in enumerate(saved)]
    elif type(container) is dict and len(pairs) <= _SPELLED_OUT:
        checks = [f"[*{name}] == {source.name(list(container))}"]
        checks += [identical(source, f"{name}[{source.name(key)}]", value) for key, value in pairs]
    else:
        checks = [f"{source.name(lambda: same_items(listed(base, container), saved))}()"]

    def undo() -> None:
        base.clear(container)
        for key, value in pairs:
            base.__setitem__(container, key, value)
        if not issubclass(base, dict):
            (base.update if base is set else base.extend)(container, saved)

    return Fact(label, " and ".join(checks), undo, _WRITES)


def same_items(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(_same_item, a, b)))


def _same_item(a: Any, b: Any) -> bool:
    kind = type(a)
    is_value = kind in ATOMS or (kind.__name__ in _MADE_ANEW and kind.__module__.startswith("pandas"))
    return a is b or (is_value and same_atom(a, b))


def contents(source: Source, label: str, holder: Any, compile_: Compile) -> Fact:
    """The bytes of an array, or of anything that NumPy can read as one."""
    array, label = np.asarray(holder), f"the contents of {label}"
    name = source.name(holder) if holder is array else f"{source.name(np.asarray)}({source.name(holder)})"
    if array.dtype.kind in "OT":  # their bytes only point to the values
        saved = array.copy()
        same = f"{source.name(same_items)}(list({name}.flat), {source.name(list(array.flat))})"
    else:
        saved = snapshot(array)  # the very copy that the program gets, if it uses the array as it is
        if holder is not array or not array.flags.forc or array.dtype.kind not in "fiub":
            same = f"{name}.tobytes() == {source.name(saved.tobytes())}"
        elif compile_ and array.nbytes >= _COMPARED_NATIVELY_FROM:
            same = f"{source.name(_native_comparison(compile_, array, saved))}()"
        else:  # a bytearray compares itself with an array's memory in place
            same = f"{source.name(bytearray(_memory(saved).data))} == {source.name(_memory(array))}"
    check = f"{name}.shape == {array.shape} and {name}.dtype == {source.name(array.dtype)} and {same}"
    return Fact(label, check, (lambda: np.copyto(array, saved)) if array.flags.writeable else None, _WRITES)


def layout(source: Source, array: Any) -> Fact:
    name = source.name(array)
    check = f"{name}.shape == {array.shape} and {name}.strides == {array.strides}"
    return Fact("the shape of a captured array", f"{check} and {name}.dtype is {source.name(array.dtype)}")


def _memory(array: Any) -> Any:
    return array.ravel("K").view(np.uint8)


def _native_comparison(compile_: Callable[..., Any], *arrays: Any) -> Callable[[], bool]:
    """Compares two contiguous arrays on all cores, by a program of our own."""
    rows, (a, b) = 16, map(_memory, arrays)
    end = a.size - a.size % (8 * rows)
    words = [x[:end].view(np.uint64).reshape(rows, -1) for x in (a, b)]
    differences = compile_(lambda x, y: (x ^ y).max(axis=1))
    return lambda: not np.count_nonzero(differences(*words)) and a[end:].data == b[end:].data


def random_state(source: Source, label: str, get: Callable[[], Any], put: Callable[[Any], object]) -> Fact:
    state = get()

    def frozen(state: Any) -> Any:
        if isinstance(state, dict):
            return [frozen(part) for part in state.values()]
        return state.tobytes() if isinstance(state, np.ndarray) else state

    check = answer(source, label, lambda: frozen(get())).check
    seeding = "seed", "seed()", "set_state", "set_state()", "setstate", "setstate()", "state="
    return Fact(f"the random state of {label}", check, lambda: put(state), seeding, each_call=False)
