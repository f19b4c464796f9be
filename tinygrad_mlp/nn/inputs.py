"""Features and targets as users hold them, turned into numbers or refused with the cell at fault."""

import functools
import math
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.convert import as_array
from tinygrad_mlp.autograd.core.errors import ShapeError
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.errors import UnsupportedError
from tinygrad_mlp.autograd.quick import flat_dot
from tinygrad_mlp.nn.columns import Names, names_of

Array = NDArray[Any]
_ONE_BLAS_THREAD = 10_000  # a longer dot product wakes threads, which then spin against compiled code
_FINITE = "Fill in or drop missing values, and scale very large ones."


def is_sparse(data: Any) -> bool:
    return hasattr(data, "tocsr")


def place(index: Any, first_row: int = 0, columns: Names | None = None) -> str:
    """An index into a table, in words."""
    row, *rest = map(int, index) if len(index) else [0]
    column = ", ".join(repr(columns[i] if columns else i) for i in rest)
    return f"row {first_row + row}" + (f", column {column}" if rest else "")


def numeric(data: Any, name: str) -> Array:
    """`data` as an array of any real dtype, copied only if it has to be."""
    if is_sparse(data):
        return as_array(data.toarray())
    if type(data) is not np.ndarray and (columns := names_of(data)):
        return _frame_values(data, name, columns)
    try:
        return as_array(data)
    except (UnsupportedError, ValueError) as error:
        if hasattr(data, "mask") and isinstance(data, np.ndarray):
            raise
        raise ValueError(_why_not_numeric(data, name)) from error


def _frame_values(frame: Any, name: str, columns: Names) -> Array:
    """Asked for as a whole, columns of several types would come as a Python object for each cell."""
    is_pandas = hasattr(type(frame), "iloc")
    if is_pandas and all(isinstance(t, np.dtype) and t.kind in "fiub" for t in set(frame.dtypes)):
        return as_array(frame.to_numpy(np.result_type(*set(frame.dtypes))))
    parts = []
    for position, column in enumerate(columns):
        values = frame.iloc[:, position] if is_pandas else frame[column]
        values = np.asarray(values)
        if values.dtype == object and set(map(type, values)) == {Decimal}:  # as databases give them
            values = values.astype(float)
        try:
            parts.append(as_array(values))
        except UnsupportedError as error:
            cells = values.astype(object)[:, None]
            raise ValueError(_why_not_numeric(cells, name, Names([column]))) from error
    return np.column_stack(parts)


def _why_not_numeric(data: Any, name: str, columns: Names | None = None) -> str:
    cells = np.asarray(data, dtype=object)
    for index, cell in np.ndenumerate(cells):
        if np.ndim(cell) and np.shape(cell) != np.shape(cells.flat[0]):
            sizes = f"row 0 has {np.size(cells.flat[0])} values and {place(index)} has {np.size(cell)}"
            return f"The rows of {name} differ in length: {sizes}."
        if not np.ndim(cell) and np.asarray(cell).dtype.kind not in "fiub":
            where = place(index, columns=columns)
            return f"{name} holds {cell!r} in {where}, which is not a real number. Encode or drop it."
    if columns:
        return f"Column {columns[0]!r} of {name} does not hold real numbers. Encode or drop it."
    return f"{name} is not a table of real numbers. Convert it with np.array({name}.tolist(), float)."


def is_finite(values: Array) -> bool:
    """A sum is the quickest pass that notices NaN and infinity. It may also just overflow."""
    small = values.size <= _ONE_BLAS_THREAD
    total = flat_dot(values, values) if small else np.einsum(values, list(range(values.ndim)), [])
    return math.isfinite(total) or bool(np.isfinite(values).all())


def finite(
    array: Any, dtype: np.dtype[Any], name: str, first_row: int = 0, columns: Names | None = None
) -> Any:
    """A dense or CSR `array` in `dtype`, provided that every value is finite there."""
    cast, dense = array, isinstance(array, np.ndarray)
    if array.dtype != dtype:
        with np.errstate(over="ignore"):
            cast = array.astype(dtype, order="C") if dense else array.astype(dtype)
    values = cast if dense else cast.data
    if array.dtype.kind == "f" and not is_finite(values):
        for index in np.argwhere(~np.isfinite(values))[:1]:
            index = tuple(index) if dense else tuple(axis[index[0]] for axis in cast.tocoo().coords)
            value = array[index]
            what = (
                "NaN" if np.isnan(value) else value if np.isinf(value) else f"{value}, too large for {dtype},"
            )
            raise ValueError(f"{name} holds {what} in {place(index, first_row, columns)}. {_FINITE}")
    return cast


def floats(data: Any, dtype: np.dtype[Any], name: str) -> Any:
    """`data` in `dtype`. Arrays must be finite; a Tensor is a computed value, and passes as it is."""
    if type(data) is np.ndarray and data.dtype is dtype and math.isfinite(flat_dot(data, data)):
        return data
    if not isinstance(data, Tensor):
        return finite(numeric(data, name), dtype, name, columns=names_of(data))
    cast = data if data.dtype == dtype else data.astype(dtype)
    if type(data) is Tensor or data.dtype.kind != "f":
        return cast
    # A subclass stands for a plain array, so it gets the same check, as an op.
    error = functools.partial(ValueError, f"{name} holds NaN or infinity. {_FINITE}")
    return ops.checked(cast, np.isfinite(cast), error=error)


def within(values: Any, high: float, name: str, rule: str) -> Any:
    """`values`, provided that all lie between 0 and `high`."""
    if not isinstance(values, Tensor):
        if values.size and not 0 <= values.min() <= values.max() <= high:
            index = np.argwhere(~((values >= 0) & (values <= high)))[0]
            raise ValueError(f"{name} holds {values[tuple(index)]:g} in {place(index)}. {rule}")
    elif not values.requires_grad:  # a Tensor that is being learned may stray
        error = functools.partial(ValueError, f"{name} is out of range. {rule}")
        return ops.checked(values, (values >= 0) & (values <= high), error=error)
    return values


def binary(y: Any, name: str) -> Any:
    rule = "A binary label is 0 or 1, or a probability. For regression, use head='linear' or the mse loss."
    return within(y, 1, name, rule)


def counts(y: Any, name: str) -> Any:
    return within(y, math.inf, name, "The Poisson loss needs targets of at least 0.")


def weights_of(given: Any, count: int, dtype: np.dtype[Any], name: str) -> Any:
    """`given` as `count` weights."""
    weights = floats(given, dtype, name)
    if weights.shape not in ((count,), (count, 1)):
        raise ShapeError(f"{name} needs {count} numbers, and has shape {weights.shape}.")
    return within(weights.reshape(count), math.inf, name, "A weight cannot be negative.")
