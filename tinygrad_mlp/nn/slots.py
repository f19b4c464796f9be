"""The places in a model that hold something, found by walking its attributes."""

import sys
from collections import deque
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.autograd import tree
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.transforms.recording import is_variable

# Their objects, such as loggers, optimisers and compiled functions, hold no part of a model.
_NOT_SEARCHED = {*sys.stdlib_module_names, "tinygrad_mlp", "numpy", "pandas"} - {"__main__"}
_PLAIN = (int, float, bool, str, type(None))


class Owner:
    """What the walk needs of a `Module`."""

    _parameter_names: frozenset[str] = frozenset()  # a frozen parameter is known by its name
    _scale_names: tuple[str, ...] = ()  # buffers that never train, and that a state brings or takes away

    def _members(self) -> Iterable[tuple[Any, Any]]:
        return vars(self).items()


class Slot(NamedTuple):
    """`item` is `holder`'s attribute or entry `key`. `name` is its path from `owner`, the nearest module."""

    path: str
    item: Any
    holder: Any
    key: Any
    owner: Owner
    name: str

    @property
    def is_parameter(self) -> bool:
        x = self.item
        return (
            isinstance(x, Tensor)
            and (x.is_leaf or is_variable(x))
            and (x.requires_grad or self.name in self.owner._parameter_names)
        )

    @property
    def is_state(self) -> bool:
        """Whether it holds numbers, other than a recorded result or the model's class labels."""
        if isinstance(self.item, Tensor):
            return self.item.is_leaf
        is_array = isinstance(self.item, np.ndarray) and self.item.dtype.kind in "fiub"
        return is_array and self.path != "classes"

    def remember(self) -> None:
        if self.name not in self.owner._parameter_names:
            self.owner._parameter_names |= {self.name}

    def read(self) -> Any:
        return self.item.numpy() if isinstance(self.item, Tensor) else np.array(self.item)

    def write(self, values: Any) -> None:
        """A Tensor takes the values. An array may be the user's own data, so a copy takes its place."""
        item = self.item
        if isinstance(item, Tensor):
            if item.shape == values.shape and np.can_cast(values.dtype, item.dtype, "same_kind"):
                item.data = values
            else:
                put(self.holder, self.key, Tensor(values))
        elif isinstance(self.holder, tuple):
            if not np.array_equal(item, values):
                item[...] = values
        elif item.dtype != values.dtype or not np.array_equal(item, values):
            put(self.holder, self.key, np.array(values))


def slots_of(model: Owner) -> list[Slot]:
    return list(_walk(model, model, {id(model)}))


def state_of(model: Owner) -> dict[str, Slot]:
    return {slot.path: slot for slot in slots_of(model) if slot.is_state}


def buffers_of(model: Owner) -> list[Slot]:
    """The buffers that training may change."""
    state = [slot for slot in slots_of(model) if slot.is_state and not slot.is_parameter]
    return [slot for slot in state if slot.name not in slot.owner._scale_names]


def put(holder: Any, key: Any, item: Any) -> None:
    if isinstance(holder, list | deque) and key >= len(holder):
        holder.append(item)
    elif isinstance(holder, list | deque | dict):
        holder[key] = item
    else:
        object.__setattr__(holder, key, item)


def _walk(holder: Any, owner: Owner, seen: set[int], path: str = "", name: str = "") -> Iterator[Slot]:
    """Every slot under `holder`. What is held twice is shared and comes once, except for arrays."""
    for key, item in _members(holder):
        if type(item) in _PLAIN or isinstance(item, np.generic) or id(item) in seen:
            continue
        slot = Slot(f"{path}{key}", item, holder, key, owner, f"{name}{key}")
        yield slot
        if isinstance(item, np.ndarray):
            continue
        seen.add(id(item))
        if isinstance(item, Owner):
            yield from _walk(item, item, seen, f"{slot.path}.")
        elif not isinstance(item, Tensor):
            yield from _walk(item, owner, seen, f"{slot.path}.", f"{slot.name}.")


def _members(holder: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(holder, Owner):
        return holder._members()
    if isinstance(holder, dict | list | tuple | deque):
        return tree.entries(holder)
    package = type(holder).__module__.partition(".")[0]
    if isinstance(holder, type) or (package in _NOT_SEARCHED and type(holder) is not SimpleNamespace):
        return ()
    state: Any = object.__getstate__(holder)  # None, the attributes, or those and the ones in `__slots__`
    parts = state if isinstance(state, tuple) else (state,)
    return [pair for part in parts if part for pair in part.items()]
