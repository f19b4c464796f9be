"""Whose a piece of Python code is, and what it can read, judged from its bytecode."""

import dis
import functools
import os
import sys
import sysconfig
from dataclasses import dataclass, field
from types import CodeType

from tinygrad_mlp.autograd.errors import describe_line

# Their state is taken not to change what a step computes, so their code is not followed.
_LIBRARIES = ("numpy", "scipy", "pandas", "sklearn", "tinygrad_mlp.autograd", "tinygrad_mlp.compiler")
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_MEASURES = {"shape", "size", "ndim", "dtype"}
_ANY_ATTRIBUTE = {"getattr", "vars", "__dict__", "asdict", "astuple", "attrgetter"}


@functools.lru_cache(maxsize=4096)
def is_library(module: str, filename: str = "") -> bool:
    if filename:
        standard = filename.startswith((_STANDARD, "<frozen")) and "site-packages" not in filename
    else:
        standard = module.partition(".")[0] in sys.stdlib_module_names
    return standard or any(f"{module}.".startswith(f"{name}.") for name in _LIBRARIES)


def is_users(module: str, filename: str = "") -> bool:
    """Our layers and optimisers are followed like a user's, but their globals and methods never change."""
    return not is_library(module, filename) and module.partition(".")[0] != "tinygrad_mlp"


@dataclass
class Reads:
    globals: set[str] = field(default_factory=set)
    contents: set[str] = field(default_factory=set)  # variables used for more than their length or shape
    imports: set[str] = field(default_factory=set)  # a relative one starts with dots
    attributes: set[str] = field(default_factory=set)  # of any object
    methods: set[str] = field(default_factory=set)  # of any object, but only to call them
    own: set[str] = field(default_factory=set)  # attributes of `self`
    stores: set[str] = field(default_factory=set)
    spelled: set[str] = field(default_factory=set)  # attributes that it sets, or may ask for by a string
    anything: bool = False  # it reads attributes by computed names


@functools.lru_cache(maxsize=1024)
def reads(code: CodeType) -> Reads:
    found = Reads()
    if not {"getattr", "hasattr", "setattr"}.isdisjoint(code.co_names):
        found.spelled.update(c for c in code.co_consts if isinstance(c, str) and c.isidentifier())
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for i, step in enumerate(steps[1:-1], start=1):
        before, kind, name, after = steps[i - 1], step.opname, step.argval, steps[i + 1]
        if kind.startswith(("STORE", "DELETE")) and isinstance(name, str):
            found.stores.add(name)
        if kind == "STORE_ATTR":
            found.spelled.add(name)
        if step.opcode in dis.hasname and name in _ANY_ATTRIBUTE:
            found.anything |= after.argval not in ("np", "numpy", "tm")  # getattr(np, name) reads no state
        if kind == "IMPORT_NAME":
            found.imports.update("." * steps[i - 2].argval + part for part in (name, name.partition(".")[0]))
        elif kind == "MATCH_CLASS":
            found.anything = True
        elif kind.endswith(("_GLOBAL", "_NAME", "_DEREF")):
            if not kind.endswith("_DEREF"):
                found.globals.add(name)
            measured = after.opname == "LOAD_ATTR" and after.argval in _MEASURES
            if not (measured or (before.argval == "len" and after.opname.endswith("CALL"))):
                found.contents.add(name)
        elif step.opcode in dis.hasname:
            on_self = before.argval == "self" and before.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))
            called = kind == "LOAD_METHOD" or "self" in step.argrepr.replace(name, "")
            if on_self and not step.is_jump_target:
                found.own.add(name)
            else:
                (found.methods if called else found.attributes).add(name)
    if "globals" in found.globals:
        found.globals.update(c for c in code.co_consts if isinstance(c, str))
        found.contents.update(found.globals)
    return found


def line_that_uses(name: str, codes: list[CodeType]) -> str | None:
    """The first line that assigns to `name` or, failing that, mentions it."""
    found = [
        (not step.opname.startswith("STORE"), code.co_filename, step.positions.lineno)
        for code in codes
        for step in dis.get_instructions(code)
        if isinstance(step.argval, str) and step.argval == name and step.positions and step.positions.lineno
    ]
    return describe_line(*min(found, key=lambda use: use[0])[1:]) if found else None
