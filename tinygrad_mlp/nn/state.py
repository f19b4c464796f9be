"""A model's parameters and buffers as arrays by path, and back."""

import warnings
from collections import OrderedDict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.core.errors import ShapeError
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.nn.inputs import Array, numeric
from tinygrad_mlp.nn.slots import Owner, Slot, put, slots_of, state_of

# Older model files hold NumPy scalars too.
_KINDS: dict[str, Any] = {"tensor": Tensor, "array": np.array, "scalar": lambda array: array[()]}


def as_state(arrays: Mapping[str, Array], buffers: Mapping[str, Any]) -> dict[str, Array]:
    """`arrays` with an attribute that describes the buffers among them, for a model that lacks some."""
    state = OrderedDict(arrays)  # unlike a dict it takes attributes, and unlike a subclass `grad` opens it
    vars(state)["buffers"] = buffers
    return state


def buffers_in(state: Mapping[str, Any]) -> Mapping[str, Any]:
    return getattr(state, "buffers", {})


def read_state(model: Owner) -> dict[str, Array]:
    slots = state_of(model)
    buffers = {path: _describe(slot) for path, slot in slots.items() if not slot.is_parameter}
    return as_state({path: slot.read() for path, slot in slots.items()}, buffers)


def _describe(buffer: Slot) -> dict[str, Any]:
    return {
        "kind": "tensor" if isinstance(buffer.item, Tensor) else "array",
        "key": buffer.key if isinstance(buffer.key, str | int | np.integer) else None,
    }


def write_state(model: Owner, state: Mapping[str, Any]) -> None:
    """Fill `model` from `state`, provided that both have the same parameters."""
    scales, buffers = scale_places(model), buffers_in(state)
    own = {path: slot for path, slot in state_of(model).items() if path not in scales}
    new = [path for path in state if path not in own and path not in scales]
    missing = [path for path, slot in own.items() if slot.is_parameter and path not in state]
    extra = [path for path in new if path not in buffers]
    if missing or extra:
        raise ValueError(f"The state is for another architecture: it lacks {missing} and adds {extra}.")
    values = {path: x if isinstance(x, Tensor) else numeric(x, path) for path, x in state.items()}
    filled = [slot for path, slot in own.items() if path in values]
    for slot in filled:
        shape, given = slot.item.shape, values[slot.path].shape
        if given != shape and (slot.is_parameter or isinstance(slot.holder, tuple)):
            raise ShapeError(f"{slot.path} has shape {shape} here and {given} in the state.")
    made = {p: (entry["key"], _KINDS[entry["kind"]](values[p])) for p, entry in buffers.items() if p in new}
    for slot in filled:
        slot.write(values[slot.path])
    for path, (owner, name) in scales.items():  # weights mean nothing without their own scales
        if path in values and getattr(owner, name) is not None:
            getattr(owner, name).data = values[path]
        elif path in values or getattr(owner, name) is not None:
            setattr(owner, name, Tensor(values[path], dtype=owner.weight.dtype) if path in values else None)
    _add_buffers(model, made)


def scale_places(model: Owner) -> dict[str, tuple[Any, str]]:
    """By path, each layer and attribute that holds a scale or could."""
    owners = {"": model} | {
        f"{slot.path}.": slot.item for slot in slots_of(model) if isinstance(slot.item, Owner)
    }
    return {path + name: (owner, name) for path, owner in owners.items() for name in owner._scale_names}


def _add_buffers(model: Owner, made: Mapping[str, tuple[Any, Any]]) -> None:
    """Give the model the buffers that it would get only as it is used."""
    holders = {"": model} | {f"{slot.path}.": slot.item for slot in slots_of(model)}
    homeless = []
    for path, (key, item) in made.items():
        holder = holders.get(path.removesuffix(str(key)))
        if holder is not None and _has_room(holder, key):
            put(holder, key, item)
        else:
            homeless.append(path)
    if homeless:
        warnings.warn(
            f"The model has no place for the saved buffers {homeless!s:.200}. "
            "To load them, first give it the objects that held them.",
            stacklevel=4,
        )


def _has_room(holder: Any, key: Any) -> bool:
    """Whether a buffer can go here without replacing a method or a part of the model."""
    if isinstance(holder, list | deque | dict):
        return key is not None
    replaceable = Tensor | np.generic | int | float | None
    return isinstance(key, str) and isinstance(getattr(holder, key, None), replaceable)
