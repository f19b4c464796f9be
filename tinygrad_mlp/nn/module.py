"""`Module`: an object whose attributes hold parameters and other modules."""

import copy
from collections.abc import Mapping
from typing import Any, Self, TypeVar

import numpy as np

from tinygrad_mlp.autograd.array.random import RandomStream
from tinygrad_mlp.autograd.core.runner import mode
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.nn.columns import Names, as_names, by_name, names_of
from tinygrad_mlp.nn.inputs import Array, finite, numeric
from tinygrad_mlp.nn.slots import Owner, Slot, slots_of
from tinygrad_mlp.nn.state import read_state, write_state

T = TypeVar("T")

# What a model keeps about its data and its past. No built-in layer or loss reads it while computing.
NO_PART_OF_A_PROGRAM = frozenset(
    {"columns", "target_columns", "classes", "_numbered", "_start", "_loaded", "_cached", "_predictor"}
)


class Cache:
    """Holds, as attributes, what can be made again. A copy or a pickle of it starts empty."""

    __jitted__, __wrapped__ = (
        True,
        None,
    )  # as in a compiled function, there is nothing in it for `jit` to watch

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


class Module(Owner):
    """A model or a part of one. Subclass it, keep Tensors and modules in attributes, and write `forward`.

    They are also found in lists, tuples, dicts and plain objects. One that is held twice is shared, and
    counts once. Tensors that require a gradient are parameters; other Tensors and arrays are buffers.

    >>> class Scale(Module):
    ...     def __init__(self):
    ...         self.factor = Tensor([2.0], requires_grad=True)
    ...     def forward(self, x):
    ...         return x * self.factor
    >>> dict(Scale().state_dict())
    {'factor': array([2.])}
    """

    training = True
    # What `fit` met in the data.
    columns: Any = None  # the features' names; for several inputs, a tuple with those of each
    target_columns: Any = None
    classes: Any = None  # the labels in the order of the outputs, unless they were class numbers
    _numbered = False  # whether they were

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} needs a forward method.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.columns is not None and args:
            args = self._matched(args)
        return self.forward(*args, **kwargs)

    def _matched(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """The inputs, with each that has named columns as an array in the order of training."""
        count = input_count(self)
        if count > 1 and isinstance(inputs[0], tuple):
            return self._matched(inputs[0]), *inputs[1:]
        if isinstance(inputs[0], Tensor | np.ndarray) and count == 1:
            return inputs
        # Names that the user's module keeps for itself may be read by a `forward` that wants the DataFrame.
        put_in_order = _as_ordered_array if count > 1 or type(self.columns) is Names else by_name
        return *map(put_in_order, inputs, columns_of(self, count)), *inputs[count:]

    def _labels(self) -> Array | None:
        """`classes`, unless the user's module has that name for something else, such as their number."""
        return self.classes if isinstance(self.classes, np.ndarray) else None

    def _cache(self) -> dict[str, Any]:
        holder: Cache = vars(self).setdefault("_cached", Cache())
        return vars(holder)

    def find(self, kind: type[T]) -> dict[str, T]:
        """Every Tensor, RandomStream or Module of this kind inside, by its dotted path."""
        return {slot.path: slot.item for slot in slots_of(self) if isinstance(slot.item, kind)}

    def named_parameters(self) -> list[tuple[str, Tensor]]:
        slots = [slot for slot in slots_of(self) if slot.is_parameter]
        # The caller may be about to freeze some by hand.
        if unknown := [slot for slot in slots if slot.name not in slot.owner._parameter_names]:
            mode.runner.aside(lambda: list(map(Slot.remember, unknown)))
        return [(slot.path, slot.item) for slot in slots]

    def parameters(self) -> list[Tensor]:
        """Every Tensor inside that requires a gradient, or did until it was frozen."""
        return [x for _, x in self.named_parameters()]

    def with_parameters(self, values: Mapping[str, Tensor]) -> Self:
        """A twin that has these Tensors, by name, as its parameters, and shares buffers and streams."""
        slots = slots_of(self)
        shared = {id(x.item): x.item for x in slots if isinstance(x.item, Tensor | np.ndarray | RandomStream)}
        return copy.deepcopy(self, shared | {id(x.item): values[x.path] for x in slots if x.is_parameter})

    def zero_grad(self) -> None:
        for x in self.parameters():
            x.grad = None

    def freeze(self, frozen: bool = True) -> Self:
        """Keep the parameters as they are in training; `freeze(False)` releases them."""
        for slot in slots_of(self):
            if slot.is_parameter:
                slot.remember()
                slot.item.requires_grad, slot.item.grad = not frozen, None
        return self

    def train(self, training: bool = True) -> Self:
        """Switch dropout and batch statistics on, here and in every module inside."""
        self.training = training
        for module in self.find(Module).values():
            module.training = training
        return self

    def eval(self) -> Self:
        """Switch dropout and batch statistics off."""
        return self.train(False)

    def state_dict(self) -> dict[str, Array]:
        """A copy of every parameter and buffer, by its path."""
        return read_state(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the values of a `state_dict`, or none if its parameters do not match. Buffers may differ."""
        write_state(self, state)

    def summary(self) -> str:
        """The model, a table of its parameters, and their count."""
        named = self.named_parameters()
        rows = [("parameter", "shape", "dtype", "count", "")]
        rows += [
            (path, str(x.shape), str(x.dtype), f"{x.size:,}", "" if x.requires_grad else "frozen")
            for path, x in named
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        total, trainable = sum(x.size for _, x in named), sum(x.size for _, x in named if x.requires_grad)
        return "\n".join([repr(self), *table, f"{total:,} parameters, {trainable:,} trainable"])

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments, as `repr` shows them and model files keep them."""
        return {path: module for path, module in self.find(Module).items() if "." not in path}

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.settings().items())
        return f"{type(self).__name__}({arguments})"


def columns_of(model: Module, inputs: int) -> list[Names | None]:
    """`model.columns` for each of so many inputs, unless the module has that name for something else."""
    names = model.columns
    if _is_several(names):
        return list(names) if len(names) == inputs else [None] * inputs
    if isinstance(names, Names | None):
        return [names if inputs == 1 else None] * inputs
    by_hand = inputs == 1 and np.iterable(names) and set(map(type, names)) <= {str, np.str_}
    return [as_names(names) if by_hand and not isinstance(names, str) else None] * inputs


def target_columns_of(model: Module) -> Names | None:
    return model.target_columns if type(model.target_columns) is Names else None


def input_count(model: Module) -> int:
    """How many inputs `model.columns` speaks of."""
    return len(model.columns) if _is_several(model.columns) else 1


def _is_several(columns: Any) -> bool:
    return type(columns) is tuple and any(type(names) is Names for names in columns)


def _as_ordered_array(X: Any, columns: Names | None) -> Any:
    X = by_name(X, columns)
    if not columns or (names := names_of(X)) is None:
        return X
    values = numeric(X, "X")
    return finite(values, values.dtype, "X", columns=names)


def float_dtype(dtype: Any) -> np.dtype[Any]:
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64, not {np.dtype(dtype)}.")
    return np.dtype(dtype)  # type: ignore[no-any-return]


def whole_number(value: Any, name: str, least: int = 1) -> int:
    """`value` as a Python integer of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)
