"""What the compiled classes that we know keep in their objects. One that is not here cannot be watched."""

import array
import builtins
import collections
import contextvars
import datetime
import decimal
import functools
import gc
import itertools
import operator
import pickle
import random
import re
import threading
import types
import weakref
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.autograd import tree
from tinygrad_mlp.compiler.guards import facts
from tinygrad_mlp.compiler.guards.facts import ATOMS, Compile, Fact
from tinygrad_mlp.compiler.guards.owners import Owner, is_compiled, module_of, owner_of
from tinygrad_mlp.compiler.guards.places import inherited
from tinygrad_mlp.compiler.source import Source

MAX_CAPTURED_BYTES = 1 << 28

# Nothing in them changes a result, but for their attributes.
_BARE: tuple[Any, ...] = (
    *ATOMS, type, types.ModuleType, types.SimpleNamespace, threading.local, BaseException, np.dtype,
    types.CodeType, types.GenericAlias, types.UnionType, types.MemberDescriptorType,
    types.GetSetDescriptorType, type(NotImplemented), type(threading.Lock()), type(threading.RLock()),
    type(vars(collections.namedtuple("_", "field"))["field"]),
    re.Pattern, decimal.Decimal, datetime.date, datetime.time, datetime.timedelta, datetime.timezone,
)  # fmt: skip
# They hold other objects, and always the same ones.
_WRAPPERS: tuple[Any, ...] = (
    tuple, frozenset, slice, getattr(builtins, "frozendict", tuple), functools.partial, property, np.ufunc,
    staticmethod, classmethod, types.MappingProxyType, operator.itemgetter, operator.attrgetter,
    operator.methodcaller, type({}.keys()), type({}.values()), type({}.items()),
)  # fmt: skip
_CONTAINERS: tuple[Any, ...] = (collections.OrderedDict, dict, list, set, collections.deque)
_DESCRIPTIONS = ("__name__", "__qualname__", "__doc__", "args", "attrs", "flags", "names")
_LABELS = ("name", "index", "index.name", "columns", "columns.name")  # of pandas' arrays
_GETTERS = (types.GetSetDescriptorType, types.MemberDescriptorType)


class Unwatchable(Exception):
    """Says what the object is, in words that follow its name."""


class Inside(NamedTuple):
    facts: list[Fact]
    parts: list[tuple[str, Any]]  # the objects that it leads to, with their labels


def is_frame(value: Any) -> bool:
    """Whether it is one of pandas' arrays, which are compared by their values and not by their insides."""
    kinds = type(value).__mro__
    return any(module_of(kind).startswith("pandas") and "__array__" in vars(kind) for kind in kinds)


def inside(source: Source, label: str, value: Any, compile_: Compile) -> Inside:
    """The state of `value` that is not in its attributes."""
    kind = type(value)
    if issubclass(kind, _CONTAINERS):
        base = next(base for base in _CONTAINERS if issubclass(kind, base))
        pairs = base.items(value) if issubclass(base, dict) else enumerate(base.__iter__(value))
        return Inside([facts.items(source, label, base, value)], _labelled(label, pairs))
    if kind is tuple:
        return Inside([], _labelled(label, tree.entries(value)))
    if issubclass(kind, np.ndarray | np.void) or is_frame(value):
        return _array(source, label, value, compile_)
    if issubclass(kind, _WRAPPERS):
        return Inside([], [(label, part) for part in gc.get_referents(value) if part is not kind])
    if issubclass(kind, weakref.ref):
        return Inside([], [(label, weakref.ref.__call__(value))])
    if kind in weakref.ProxyTypes:
        return Inside([], [(label, value.__init__.__self__)])
    if kind is functools._lru_cache_wrapper:
        return _cache(source, label, value)
    if kind is contextvars.ContextVar:
        check = facts.identical(source, f"{source.name(value)}.get(None)", held := value.get(None))
        return Inside([Fact(label, check)], [(label, held), *((label, x) for x in gc.get_referents(value))])
    if issubclass(kind, bytearray | array.array | memoryview):
        return Inside([facts.answer(source, label, lambda: bytes(value))], [])
    base = next(base for base in kind.__mro__ if is_compiled(base))
    if base is object or issubclass(kind, _BARE) or module_of(base).lstrip("_") == "typing":
        return Inside([], [])
    return _generator(source, label, value) or _pickled(source, label, value, base)


def descriptions(source: Source, objects: Collection[Any], words: set[str]) -> Iterator[Fact]:
    """What compiled classes tell about their objects, such as a function's name, where the code asks."""
    for name in words.intersection(_DESCRIPTIONS):
        for x in objects:
            if type(inherited(type(x), name)) in _GETTERS or (is_frame(x) and hasattr(type(x), name)):
                yield facts.answer(source, name, lambda x=x, name=name: repr(getattr(x, name, None)))  # type: ignore[misc]


def _labelled(label: str, pairs: Any) -> list[tuple[str, Any]]:
    return [
        (f"{label}[{key!r:.30}]" if type(key) in ATOMS else label, x)
        for key, item in pairs
        for x in (key, item)
        if type(x) not in ATOMS
    ]


def _array(source: Source, label: str, value: Any, compile_: Compile) -> Inside:
    values = np.asarray(value)
    if values.nbytes > MAX_CAPTURED_BYTES:
        raise Unwatchable(f"an array of {values.nbytes >> 20} MiB, too large to compare at every call")
    found = [facts.contents(source, label, value, compile_)]
    if is_frame(value):
        paths = [path for path in _LABELS if hasattr(type(value), path.partition(".")[0])]
        for path, held in ((path, operator.attrgetter(path)(value)) for path in paths):
            found.append(Fact(label, facts.identical(source, f"{source.name(value)}.{path}", held)))
        found.append(_columns(source, label, value))
    return Inside(found, _labelled(label, enumerate(values.flat)) if values.dtype.kind == "O" else [])


def _columns(source: Source, label: str, frame: Any) -> Fact:
    """What is lost when pandas' columns become one array: their dtypes, and digits of large integers."""

    def dtypes() -> list[Any]:
        return list(frame.dtypes) if frame.ndim == 2 else [frame.dtype]

    saved = dtypes()
    wide = [i for i, dtype in enumerate(saved) if dtype in (np.int64, np.uint64) and len(set(saved)) > 1]
    fact = facts.answer(source, label, lambda: [frame.iloc[:, i].to_numpy().tobytes() for i in wide])
    fact.check += f" and {source.name(facts.same_items)}({source.name(dtypes)}(), {source.name(saved)})"
    return fact


def _cache(source: Source, label: str, value: Any) -> Inside:
    """A `functools.cache` must still have the results that it has now. Only others may add to them."""
    held = [part for part in gc.get_referents(value) if part is not vars(value) and part is not type(value)]
    # The collector meets a bounded cache's keys and results in pairs, and then the table of any cache.
    table = next(part for part in reversed(held) if type(part) is dict)
    held = [part for part in held if part is not table]
    if value.cache_parameters()["maxsize"] is None:
        keys, results = list(table), list(table.values())
        kept = facts.answer(source, label, lambda: all(map(operator.is_, map(table.get, keys), results)))
        held += results
    else:
        ids = set(map(id, table))
        entries = {pair for pair in _neighbours(held) if pair[0] in ids}
        kept = facts.answer(source, label, lambda: entries <= _neighbours(gc.get_referents(value)))
        source.name(held)  # so that no other object comes to have one of those ids
    filled = facts.answer(source, label, lambda: value.cache_info().misses)
    filled.each_call = False
    return Inside([kept, filled], [(label, part) for part in held])


def _neighbours(objects: list[Any]) -> set[tuple[int, int]]:
    return set(itertools.pairwise(map(id, objects)))


def _generator(source: Source, label: str, value: Any) -> Inside | None:
    access: tuple[Any, Any]
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        access = value.getstate, value.setstate
    elif not any(module_of(kind).startswith("numpy.random") for kind in type(value).__mro__):
        return None
    elif isinstance(value, np.random.Generator):
        return Inside([], [(label, value.bit_generator), (label, value.bit_generator.seed_seq)])
    elif isinstance(value, np.random.RandomState):
        access = lambda: value.get_state(False), value.set_state
    elif isinstance(value, np.random.SeedSequence):
        access = lambda: value.n_children_spawned, lambda count: None  # a count that cannot be set back
    elif isinstance(value, np.random.BitGenerator):
        access = lambda: value.state, lambda state: setattr(value, "state", state)
    else:
        return None
    return Inside([facts.random_state(source, label, *access)], [])


def _pickled(source: Source, label: str, value: Any, base: type) -> Inside:
    """A pure package's compiled object, such as a k-d tree, shows its state by pickling."""
    if isinstance(value, Iterator):
        raise Unwatchable("an iterator")
    try:
        if owner_of(base) is Owner.PURE:
            return Inside([facts.answer(source, label, lambda: pickle.dumps(value))], [])
    except Exception:  # each class refuses in its own way
        pass
    raise Unwatchable(f"a {type(value).__name__}, whose state is kept by compiled code")


def decimal_settings() -> tuple[int, str]:
    context = decimal.getcontext()
    return context.prec, context.rounding
