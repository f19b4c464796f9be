"""Whose a piece of code is, which decides how far it is trusted."""

import enum
import inspect
import io
import os
import pickle
import re
import sys
import types
from collections.abc import Mapping
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any


class Owner(enum.Enum):
    USER = "followed, and all that it names is watched"  # any package that is not listed here, too
    OURS = "followed, but its globals never change"  # layers, optimisers and the training loop
    PURE = "not followed: it computes from its arguments, and its objects are watched whole"
    SYSTEM = "not to be watched"  # the rest of the standard library, and unknown compiled code


OUTSIDE = "which reads or changes the world outside"
_ENGINE = ("tinygrad_mlp.autograd.", "tinygrad_mlp.graph.", "tinygrad_mlp.compiler.")
_PURE_PACKAGES = ("numpy", "scipy", "pandas", "sklearn")
_PURE_STANDARD = frozenset(
    """abc array bisect builtins cmath collections collections_abc configparser contextlib
    contextvars copy copyreg dataclasses datetime decimal enum fractions functools heapq inspect itertools
    json logging math numbers operator pickle py_warnings random re reprlib statistics string struct
    textwrap types typing warnings weakref weakrefset""".split()  # noqa: SIM905
)
# What pure packages have that reads a clock, a file, a frame or a setting of the process.
_IMPURE = re.compile(
    r"print|input|open|breakpoint|globals|eval|exec|__import__|currentframe|copy_context"
    r"|now|today|utcnow|load(txt)?|genfromtxt|fromfile|fromregex|tofile|(open_)?memmap|read_\w+"
    r"|[gs]et(err|_printoptions|_option|_config|context)"
)
FRAME_READERS = (globals, eval, exec, sys._getframe, inspect.currentframe)  # a wire would change their frame
_COMPILED_FUNCTIONS = (
    types.BuiltinFunctionType,
    types.MethodWrapperType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
)
_FOREIGN_FUNCTIONS = (
    "cython_function_or_method",
    "fused_cython_function",
    "_ArrayFunctionDispatcher",
    "fortran",
)
ANY_VARIABLE = "a way to any variable"
_STANDARD = os.path.dirname(os.__file__) + os.sep
_HEAP_TYPE, _SEALED_TYPE = 1 << 9, 1 << 7 | 1 << 8  # bits of `type.__flags__`


def owner_of_scope(scope: Mapping[str, Any]) -> Owner:
    """Judge a module by its globals. A file of the user's may have the name of a standard module."""
    name = str(scope.get("__name__"))
    package = name.partition(".")[0]
    if package in _PURE_PACKAGES or f"{name}.".startswith(_ENGINE):
        return Owner.PURE
    if package == "tinygrad_mlp":
        return Owner.OURS
    origin = str(getattr(scope.get("__spec__"), "origin", None))
    is_standard = origin in ("built-in", "frozen") or origin.startswith(_STANDARD)
    if not (is_standard and package in sys.stdlib_module_names) or package == "argparse":  # for its Namespace
        return Owner.USER
    return Owner.PURE if package.lstrip("_") in _PURE_STANDARD else Owner.SYSTEM


def owner_of(thing: Any) -> Owner:
    """Of a module, a class or a function, compiled or not."""
    if type(thing) is FunctionType:
        return Owner.PURE if thing is os.getenv else owner_of_scope(thing.__globals__)
    if isinstance(thing, ModuleType):
        return owner_of_scope(vars(thing))
    # The environment keeps its variables in a dict, and SciPy's BLAS and LAPACK functions name no module.
    if thing is type(os.environ) or type(thing).__name__ == "fortran":
        return Owner.PURE
    home = sys.modules.get(module_of(thing))
    owner = Owner.USER if home is None else owner_of(home)
    if isinstance(thing, type) and not is_compiled(thing):
        made_at_run_time = owner is not Owner.OURS and not is_published(thing)
        return Owner.USER if made_at_run_time else owner
    return Owner.SYSTEM if owner is Owner.USER else owner


def module_of(thing: Any) -> str:
    if isinstance(thing, ModuleType):
        return thing.__name__
    holder = getattr(thing, "__objclass__", None) or getattr(thing, "__self__", None)
    module = getattr(thing, "__module__", None)
    return str(module if module or holder is None else module_of(holder))


def is_compiled(kind: type) -> bool:
    """Whether the class is not written in Python, so that its objects may hold state out of sight."""
    if kind.__flags__ & (_HEAP_TYPE | _SEALED_TYPE) != _HEAP_TYPE:
        return True
    return isinstance(vars(kind).get("__new__"), BuiltinFunctionType) and kind.__new__.__self__ is kind  # type: ignore[attr-defined]


def is_published(thing: Any) -> bool:
    """Whether its module has it under its own name, unlike a wrapper that has borrowed that name."""
    found: Any = sys.modules.get(module_of(thing))
    for name in getattr(thing, "__qualname__", "?").split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found is thing


def is_impure(name: str) -> bool:
    return _IMPURE.fullmatch(name) is not None


def is_compiled_function(value: Any) -> bool:
    kind = type(value)
    return issubclass(kind, _COMPILED_FUNCTIONS) or (
        kind.__name__ in _FOREIGN_FUNCTIONS and is_compiled(kind)
    )


def is_users(member: Any) -> bool:
    return type(member) is FunctionType and owner_of(member) is Owner.USER


def is_forbidden(thing: Any) -> bool:
    owner = owner_of(thing)
    if owner is Owner.PURE:  # a pickle may name any class
        return thing is pickle.loads or is_impure(getattr(thing, "__name__", ""))
    return owner is Owner.SYSTEM


def is_worth_a_wire(value: Any) -> bool:
    """Whether it cannot be watched, but the code may well not use it, as in `if verbose: print(...)`."""
    if issubclass(type(value), io.IOBase):
        return True
    if type(value) is not FunctionType and not is_compiled_function(value):
        return False
    is_bound = not isinstance(getattr(value, "__self__", None), ModuleType | None)
    return not is_bound and is_forbidden(value) and not any(value is x for x in FRAME_READERS)
