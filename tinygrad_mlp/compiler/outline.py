"""All that decides what built-in code does, apart from the values in its Tensors.

Guards must follow whatever the user's code may read. The package's own code reads nothing but the attributes
and closures of its objects, so two of them that agree in all of those have one and the same program.
"""

import functools
from collections.abc import Callable, Container, Iterable
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.array import writes
from tinygrad_mlp.autograd.core.op import Op
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.compiler.source import Source, as_tuple

_PACKAGE = "tinygrad_mlp."
_SETTINGS = frozenset({bool, int, float, str, type(None), frozenset, np.float32, np.float64, np.int64})
_VALUES = """
def values(root):
    try:
        return {} if {} else None
    except KeyError:
        return None
"""


class _Foreign(Exception):
    """The walk has met something of the user's."""


class Outline:
    """`key` holds no object but functions and classes of the package. `tensors` are in the order met.

    `values(root)` gives their arrays, in C order, or None once anything in the outline has been replaced.
    """

    def __init__(self, root: Any, ignored: Container[str]) -> None:
        self.root = root
        self.tensors: list[Tensor] = []
        self._ignored, self._source = ignored, Source()
        self._numbers: dict[int, int] = {}
        self._words: list[Any] = []
        self._checks = [f"root is {self._source.name(root)}"]
        self._visit(root)
        self.key = tuple(self._words)
        name = self._source.name
        values = as_tuple(f"{name(np.asarray)}({name(x)}._value, None, 'C')" for x in self.tensors)
        exec(_compiled(_VALUES.format(values, " and ".join(self._checks))), self._source.namespace)
        self.values: Callable[[Any], tuple[Any, ...] | None] = self._source.namespace.pop("values")

    def _visit(self, x: Any) -> None:
        kind = type(x)
        if kind in _SETTINGS or (kind is Op and x.kind != "opaque"):
            self._words += kind, x
        elif kind is tuple:
            self._words += kind, len(x)
            for item in x:
                self._visit(item)
        elif self._is_new(x):
            self._object(x)

    def _is_new(self, x: Any) -> bool:
        """What is shared counts: tied weights have another program than equal ones."""
        count = len(self._numbers)
        self._words.append(number := self._numbers.setdefault(id(x), count))
        self._source.name(x)  # which keeps it alive, and its id its own
        return number == count

    def _object(self, x: Any) -> None:
        kind, name = type(x), self._source.name
        if kind is Tensor and x._link in (None, writes.OPEN, writes.OWNED) and x.is_leaf:
            self.tensors.append(x)
            self._words += x.shape, x.dtype, x._node is None
            self._checks.append(f"{name(x)}._node is {name(x._node)}")
        elif kind is list or kind is dict:
            self._entries(x, enumerate(x) if kind is list else x.items())
        elif kind is MethodType:
            self._visit((x.__func__, x.__self__))
        elif kind is functools.partial:
            self._visit((x.func, x.args, x.keywords))
        elif kind is FunctionType and _is_ours(x):
            self._words.append(x.__code__)
            self._visit(tuple(cell.cell_contents for cell in x.__closure__ or ()))
        elif kind.__module__.startswith(_PACKAGE) and kind.__dictoffset__ and not isinstance(x, Op | Tensor):
            self._checks.append(f"type({name(x)}) is {name(kind)}")
            if self._is_new(kind):
                self._class(kind)
            self._entries(vars(x), (pair for pair in vars(x).items() if pair[0] not in self._ignored))
        else:
            raise _Foreign

    def _entries(self, holder: Any, entries: Iterable[tuple[Any, Any]]) -> None:
        name = self._source.name
        self._checks.append(f"len({name(holder)}) == {len(holder)}")
        for key, item in entries:
            if type(key) not in (str, int):
                raise _Foreign
            self._words.append(key)
            self._checks.append(f"{name(holder)}[{name(key)}] is {name(item)}")
            self._visit(item)
        self._words.append(type(holder))

    def _class(self, kind: type) -> None:
        """A method may have been patched, as tests do."""
        methods = tuple(x for base in kind.__mro__[:-1] for x in filter(callable, vars(base).values()))
        if not all(type(x) is FunctionType and _is_ours(x) for x in methods):
            raise _Foreign
        self._words += kind, methods
        if (forward := getattr(kind, "forward", None)) is not None:
            self._checks.append(f"{self._source.name(kind)}.forward is {self._source.name(forward)}")


def outline_of(root: Any, ignored: Container[str]) -> Outline | None:
    """None unless `root` is built-in throughout. The caller vouches that no `ignored` attribute is read."""
    try:
        return Outline(root, ignored)
    except _Foreign:
        return None


def _is_ours(function: FunctionType) -> bool:
    return str(function.__globals__.get("__name__")).startswith(_PACKAGE)


@functools.lru_cache(maxsize=64)
def _compiled(text: str) -> CodeType:
    return compile(text, "<outline>", "exec")
