"""Things that were true when a function was traced. Each can be checked quickly, and put back."""

import operator
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from types import CellType, MethodType
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.convert import snapshot
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.errors import TraceError
from tinygrad_mlp.compiler.source import Source

Compile = Callable[..., Any] | None  # `jit` on the native back end, where that is in use

ABSENT = object()
ATOMS = (bool, int, float, complex, str, bytes, range, slice, np.generic, type(None))
MAX_CAPTURED_BYTES = 1 << 28
_COMPARED_NATIVELY_FROM = 1 << 20  # bytes
_SPELLED_OUT = 40  # a longer container is compared in one call


@dataclass
class Variable:
    name: str
    read: Callable[[], Any]
    assign: Callable[[Any], object]


@dataclass
class Fact:
    label: str  # the user's words for it, such as `config.scale`
    check: str  # an expression that is true for as long as the fact is
    undo: Callable[[], object] | None = None
    variable: Variable | None = None
    each_call: bool = True  # False where it only matters that the function itself leaves it alone
    of_tensor: bool = False
    contents_of: Any = None  # the array, for a fact about its bytes


def holds(fact: Fact, namespace: dict[str, Any]) -> bool:
    try:
        return bool(eval(fact.check, namespace))
    except (AttributeError, LookupError, NameError, TypeError, ValueError):  # what it was about is gone
        return False


def same_atom(a: Any, b: Any) -> bool:
    return type(a) is type(b) and repr(a) == repr(b)


def _is_plain(value: Any) -> bool:
    """Whether its repr says all there is to know about it, now and later."""
    if is_dataclass(type(value)) and value.__dataclass_params__.frozen and value.__dataclass_params__.repr:
        return all(field.repr and _is_plain(getattr(value, field.name)) for field in fields(value))
    return isinstance(value, ATOMS)


def identical(source: Source, expression: str, value: Any) -> str:
    name = source.name(value)
    if _is_plain(value) and not (value is None or isinstance(value, bool)):
        return f"({expression} is {name} or {source.name(same_atom)}({expression}, {name}))"
    if isinstance(value, MethodType):  # a new object at each look-up
        return f"{expression} == {name}"
    return f"{expression} is {name}"


def _unchanged(source: Source, label: str, expression: str, variable: Variable) -> Fact:
    value = variable.read()
    return Fact(label, identical(source, expression, value), lambda: variable.assign(value), variable)


def entry(source: Source, label: str, mapping: dict[str, Any], key: str) -> Fact:
    """A global, or an attribute in an object's dict."""

    def assign(value: Any) -> None:
        if value is ABSENT:
            mapping.pop(key, None)
        else:
            mapping[key] = value

    holder, name = source.name(mapping), source.name(key)
    variable = Variable(key, lambda: mapping.get(key, ABSENT), assign)
    if key not in mapping:
        return Fact(label, f"{name} not in {holder}", lambda: assign(ABSENT), variable)
    return _unchanged(source, label, f"{holder}[{name}]", variable)


def _set(holder: Any, name: str, value: Any) -> None:
    if value is ABSENT:
        delattr(holder, name)
    else:
        setattr(holder, name, value)


def slot(source: Source, label: str, holder: Any, name: str) -> Fact:
    expression = f"getattr({source.name(holder)}, {source.name(name)}, {source.name(ABSENT)})"
    if name == "__code__":
        expression = f"{source.name(holder)}.__code__"
    variable = Variable(name, lambda: getattr(holder, name, ABSENT), partial(_set, holder, name))
    return _unchanged(source, label, expression, variable)


def class_attribute(source: Source, label: str, kind: type, name: str) -> Fact:
    variable = Variable(name, lambda: vars(kind).get(name, ABSENT), partial(_set, kind, name))
    return _unchanged(source, label, f"{source.name(vars(kind))}[{source.name(name)}]", variable)


def cell(source: Source, name: str, holder: CellType) -> Fact:
    variable = Variable(name, lambda: holder.cell_contents, partial(_set, holder, "cell_contents"))
    return _unchanged(source, name, f"{source.name(holder)}.cell_contents", variable)


def context(source: Source, label: str, variable: ContextVar[Any]) -> Fact:
    return Fact(label, identical(source, f"{source.name(variable)}.get(None)", variable.get(None)))


def no_new_attributes(source: Source, label: str, holder: Any) -> Fact:
    names = set(vars(holder))

    def undo() -> None:
        for name in set(vars(holder)) - names:
            delattr(holder, name)

    check = f"{source.name(vars(holder).keys())} == {source.name(names)}"
    if str(type(holder).__module__).startswith(
        "tinygrad_mlp."
    ):  # ours lose no attributes, and counting is quicker
        check = f"len({source.name(vars(holder))}) == {len(names)}"
    return Fact(f"the attributes of {label}", check, undo)


def on_tape(source: Source, label: str, x: Tensor) -> Fact:
    """Whether a Tensor is a constant, a leaf or a recorded result."""
    node = f"{source.name(x)}._node"
    check = (
        f"{node} is None" if x._node is None else f"{node}.op is {'' if x._node.op is None else 'not '}None"
    )
    return Fact(f"{label}.requires_grad", check, of_tensor=True)


def items(source: Source, label: str, container: Any) -> Fact:
    """What a list, deque, set or dict holds."""
    name, saved = source.name(container), container.copy()
    is_dict = isinstance(container, dict)
    values = list(container.values() if is_dict else container)
    checks = [f"len({name}) == {len(values)}"]
    if isinstance(container, set):
        checks = [f"{name} == {source.name(saved)}"]
    elif type(container) is list and len(values) <= _SPELLED_OUT:
        checks += [identical(source, f"{name}[{i}]", value) for i, value in enumerate(values)]
    elif type(container) is dict and len(values) <= _SPELLED_OUT:
        checks = [f"[*{name}] == {source.name(list(container))}"]
        checks += [identical(source, f"{name}[{source.name(key)}]", value) for key, value in saved.items()]
    else:
        each = f"{name}.values()" if is_dict else name
        checks.append(
            f"(all(map({source.name(operator.is_)}, {each}, {source.name(values)}))"
            f" or all(map({source.name(_same_item)}, {each}, {source.name(values)})))"
        )
        if is_dict:
            checks.append(f"list({name}) == {source.name(list(container))}")

    def undo() -> None:
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(saved)

    return Fact(label, " and ".join(checks), undo)


def _same_item(a: Any, b: Any) -> bool:
    return a is b or (isinstance(a, ATOMS) and same_atom(a, b))


def contents(source: Source, label: str, holder: Any, compile_: Compile) -> Fact:
    """The bytes of an array, or of anything that NumPy can read as one."""
    array = np.asarray(holder)
    if array.nbytes > MAX_CAPTURED_BYTES:
        raise TraceError(
            f"The function reads {label}, an array of {array.nbytes >> 20} MiB, which jit would have to "
            f"compare at every call. The limit is {MAX_CAPTURED_BYTES >> 20} MiB: pass it as an argument."
        )
    name = source.name(holder) if holder is array else f"{source.name(np.asarray)}({source.name(holder)})"
    if array.dtype.kind == "O":
        same = f"all(map({source.name(_same_item)}, {name}.flat, {source.name(list(array.flat))}))"
        return Fact(label, f"{name}.shape == {array.shape} and {same}")
    saved = snapshot(array)  # the very copy that the program gets, if it uses the array as it is
    if holder is not array or not array.flags.forc or array.dtype.kind not in "fiub":
        same = f"{name}.tobytes() == {source.name(saved.tobytes())}"
    elif compile_ and array.nbytes >= _COMPARED_NATIVELY_FROM:
        same = f"{source.name(_native_comparison(compile_, array, saved))}()"
    else:  # a bytearray compares itself with an array's memory in place
        same = f"{source.name(bytearray(_memory(saved).data))} == {source.name(_memory(array))}"
    check = f"{name}.shape == {array.shape} and {same}"
    return Fact(f"the contents of {label}", check, lambda: np.copyto(array, saved), contents_of=holder)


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

    check = f"{source.name(frozen)}({source.name(get)}()) == {source.name(frozen(state))}"
    return Fact(f"the random state of {label}", check, lambda: put(state), each_call=False)
