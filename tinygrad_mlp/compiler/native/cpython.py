"""Where native code meets CPython: reading its objects, calling its C API, and being called as a built-in."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_mlp.compiler.native.ir import I64, Function, Index, Pointer
from tinygrad_mlp.compiler.planning.places import address

# In words: where a tuple's items begin, and where an ndarray keeps its data pointer.
_ITEMS, _DATA = tuple.__basicsize__ // 8, object.__basicsize__ // 8
_METH_FASTCALL = 0x80
_NAME = np.frombuffer(b"run\0", np.uint8)


def function_named(caller: Function, name: str) -> Pointer:
    location = ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value
    return Pointer(caller, caller.assign(f"inttoptr i64 {location} to ptr"), I64)


def data_of_item(arrays: Pointer, position: Index) -> Pointer:
    """Where the array at `position` in a tuple keeps the address of its data."""
    return arrays.at(_ITEMS).at(position).follow().at(_DATA)


@functools.cache
def entry_point(work: Function) -> Function:
    """Makes `work(table, arrays, repeats)` the C function of a `builtin`. It runs without the GIL."""
    function = Function(I64, I64, None, cold=True)
    owned, args, _ = function.args

    def api(name: str, *given: Any) -> Any:
        return function.call(function_named(function, name), given)

    repeats = api("PyLong_AsLongLong", args.at(1).follow())
    thread = api("PyEval_SaveThread")
    status = function.call(work, [data_of_item(owned, 0).follow(), args.follow(), repeats])
    api("PyEval_RestoreThread", thread)
    return function.finish(api("PyLong_FromLongLong", status))


def builtin(entry: int, owned: tuple[Any, ...]) -> Callable[[tuple[Any, ...], int], int]:
    """`run(arrays, repeats)`, several times quicker to call than ctypes. `owned` starts with the table."""
    # A PyMethodDef. Unlike a ctypes structure, an array is not emptied by the collector while still needed.
    definition = np.array([address(_NAME), entry, _METH_FASTCALL, 0], I64)
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    make = signature(("PyCFunction_NewEx", ctypes.pythonapi))
    run: Callable[..., int] = make(address(definition), (*owned, definition), None)
    return run
