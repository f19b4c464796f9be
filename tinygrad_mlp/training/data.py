"""The user's data, taken in once: matched with the model, converted, checked and split."""

from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.autograd.array.recording import no_grad
from tinygrad_mlp.autograd.core.errors import ShapeError
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.nn.columns import by_name
from tinygrad_mlp.nn.inputs import Array
from tinygrad_mlp.nn.mlp import MLP
from tinygrad_mlp.nn.module import Module, columns_of
from tinygrad_mlp.nn.table import Table
from tinygrad_mlp.training.examples import Examples, as_inputs
from tinygrad_mlp.training.objective import Loss, forward_of, head_of, required_arguments
from tinygrad_mlp.training.targets import Task


class Split(NamedTuple):
    """A `validation` that also gives the training rows, and so their order."""

    training: Array
    held_out: Array


class Data(NamedTuple):
    task: Task
    training: Examples
    held_out: Examples | None


def take_in(
    model: Module,
    loss: Loss | None,
    dtype: np.dtype[Any],
    X: Any,
    y: Any,
    sample_weight: Any = None,
    class_weight: Any = None,
    validation: Any = None,
    dense: bool = False,
) -> Data:
    """The examples as the loss will get them. The model learns their column names and labels."""
    inputs = _inputs(model, X, y)
    takes_sparse = type(model) is MLP and model._takes_sparse and not dense
    tables = _tables(model, inputs, dtype, "X", takes_sparse)
    _remember_columns(model, tables)
    task = Task(model, head_of(model, loss), _output_shape(model, loss, tables), dtype, class_weight)
    examples = task.examples(tables, y, sample_weight)
    if validation is None:
        return Data(task, examples, None)
    if not isinstance(validation, Split):
        if isinstance(validation, tuple | list) and len(validation) in (2, 3) and np.iterable(validation[0]):
            return Data(task, examples, _validation_examples(task, tables, *validation))
        validation = _split(task, examples.y, validation)
    return Data(task, *map(examples.subset, validation, ("training", "validation")))


def _inputs(model: Module, X: Any, y: Any) -> tuple[Any, ...]:
    """A tuple holds several inputs, unless it has an entry for each target, which makes it a table's rows."""
    if not (isinstance(X, tuple) and X):
        return (X,)
    if np.shape(y)[:1] == (len(X),) and required_arguments(model.forward) <= 1 and np.ndim(X[0]) < 2:
        return (X,)
    if len(X) > 1 and type(model) is MLP:
        raise ValueError(
            f"X is a tuple of {len(X)} inputs, and an MLP takes one table, with a row for each target. "
            "Join them with np.column_stack, or write a Module whose forward takes each."
        )
    return X


def _tables(
    model: Module, inputs: tuple[Any, ...], dtype: np.dtype[Any], name: str, takes_sparse: bool
) -> tuple[Table, ...]:
    tables, several = [], len(inputs) > 1
    for position, (X, columns) in enumerate(zip(inputs, columns_of(model, len(inputs)), strict=True)):
        own_name = f"{name}[{position}]" if several else name
        X = np.empty((0, 0)) if isinstance(X, list | tuple) and not X else by_name(X, columns, own_name)
        table = Table(X, dtype, own_name, takes_sparse, may_be_column=several)
        if not len(table):
            raise ValueError(f"{own_name} has no rows.")
        if several or table.rounds_integers():  # one of several inputs may well be codes
            table.keep_integers()
        tables.append(table)
    return tuple(tables)


def _remember_columns(model: Module, tables: tuple[Table, ...]) -> None:
    known = columns_of(model, len(tables))
    if model.columns is not None and not any(known):  # the user's module has that name for something else
        return
    names = [
        table.columns if not old or (old.are_positions and table.columns) else old
        for old, table in zip(known, tables, strict=True)
    ]
    if names != list(known):
        model.columns = names[0] if len(names) == 1 else tuple(names)


def _output_shape(model: Module, loss: Loss | None, tables: tuple[Table, ...]) -> tuple[int, ...] | None:
    """The shape of one row's outputs. Finding it also shows whether the model takes these features."""
    if loss is None and type(model) is not MLP:  # a model with its own `loss` need not offer `model(X)`
        needs = required_arguments(model.forward)
        if type(model).forward is Module.forward or needs not in (0, 1, len(tables)):
            return None
    try:
        with no_grad():
            outputs = forward_of(model)(as_inputs([next(table.blocks(2)).copy() for table in tables]))
    except (IndexError, TypeError):
        if not tables[0].keep_integers():  # which a model that indexes with its features needs
            raise
        return _output_shape(model, loss, tables)
    return outputs.shape[1:] if isinstance(outputs, Tensor | np.ndarray) else None


def _validation_examples(
    task: Task, like: tuple[Table, ...], X: Any, y: Any, weights: Any = None
) -> Examples:
    inputs = _inputs(task.model, X, y)
    if len(inputs) != len(like):
        raise ShapeError(f"X has {len(like)} inputs, and the validation X has {len(inputs)}.")
    tables = _tables(task.model, inputs, task.dtype, "The validation X", like[0].takes_sparse)
    for table, other in zip(tables, like, strict=True):
        if other.dtype != task.dtype:
            table.keep_integers()
        if table.shape[1:] != other.shape[1:]:
            raise ShapeError(f"{table.name} has shape {table.shape}, and {other.name} has {other.shape}.")
    return task.examples(tables, y, weights, "The validation y")


def _split(task: Task, y: Array, validation: Any) -> Split:
    held = np.zeros(len(y), bool)
    validation = np.asarray(validation) if getattr(validation, "shape", ()) else validation
    if isinstance(validation, float | np.floating) and 0 < validation < 1:
        held[_evenly_chosen(y, float(validation), by_class=task.class_count is not None)] = True
    elif isinstance(validation, np.ndarray) and validation.ndim == 1 and validation.dtype.kind in "iub":
        held[_row_numbers(validation, len(held))] = True
    else:
        raise ValueError(
            "validation is a fraction between 0 and 1, an array of row numbers, or (X, y) "
            f"with optional weights. Got {validation!r:.80}."
        )
    return Split(np.flatnonzero(~held), np.flatnonzero(held))


def _evenly_chosen(y: Array, fraction: float, by_class: bool) -> Array:
    # The seed is fixed so that no later call trains on rows that an earlier one validated on.
    order = np.random.default_rng(0).permutation(len(y))
    if by_class and y.size == len(y):  # evenly spaced picks then keep each class's share
        order = order[np.argsort(y.reshape(-1)[order], kind="stable")]
    count = max(1, round(fraction * len(y)))
    return order.take((2 * np.arange(count) + 1) * len(y) // (2 * count))


def _row_numbers(validation: Array, rows: int) -> Array:
    if validation.dtype.kind == "b":
        if len(validation) != rows:
            raise ShapeError(f"validation is a mask of {len(validation)} entries, and X has {rows} rows.")
    elif (outside := validation[(validation < -rows) | (validation >= rows)]).size:
        raise ValueError(f"validation names row {outside[0]}, and X has rows 0 to {rows - 1}.")
    return validation
