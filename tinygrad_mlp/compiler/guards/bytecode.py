"""Whose a piece of Python code is, and what it can read, judged from its bytecode."""

import dis
import functools
import os
import sys
import sysconfig
from dataclasses import dataclass, field
from types import CodeType

from tinygrad_mlp.autograd.errors import describe_line

ENGINE = ("tinygrad_mlp.autograd", "tinygrad_mlp.graph", "tinygrad_mlp.compiler")
# Their state is taken not to change what a step computes, so their code is not followed.
_LIBRARIES = ("numpy", "scipy", "pandas", "sklearn", *ENGINE)
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_MEASURES = {"shape", "size", "ndim", "dtype"}
_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF")
_PUSHES = ("LOAD_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_GLOBAL", "LOAD_DEREF", "PUSH_NULL")
_OPERATORS = {"@", "*", "/", "+", "-"}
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
            if not _only_measured(before, after):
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


def _only_measured(before: dis.Instruction, after: dis.Instruction) -> bool:
    """Whether the value that is loaded between these two gives nothing but its shape."""
    is_attribute = after.opname == "LOAD_ATTR" and after.argval in _MEASURES
    return is_attribute or (before.argval == "len" and after.opname.endswith("CALL"))


@functools.lru_cache(maxsize=1024)
def consumers(code: CodeType, name: str) -> list[int | None]:
    """For each use of a global or closure variable, the offset of the operator that takes it.

    The operand may be its `.T`. Any other use of its contents gives None, as does a use inside a loop.
    """
    if name not in (*code.co_names, *code.co_freevars, *code.co_cellvars):
        return []
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    loops = [range(s.argval, s.offset) for s in steps if s.opcode in dis.hasjrel and s.argval <= s.offset]
    found: list[int | None] = []
    for i, step in enumerate(steps):
        if step.argval != name or not (step.opcode in dis.hasname or step.opname.endswith("_DEREF")):
            continue
        if step.opname not in _LOADS or any(step.offset in loop for loop in loops):
            found.append(None)
        elif not _only_measured(steps[i - 1], steps[i + 1]):
            transposed = steps[i + 1].opname == "LOAD_ATTR" and steps[i + 1].argval == "T"
            found.append(_operator_after(steps[i + 1 + transposed :]))
    return found


def _operator_after(steps: list[dis.Instruction]) -> int | None:
    """The offset of the operator that takes the top of the stack, if these steps lead straight to one."""
    above = 0  # values on top of ours
    for step in steps:
        if step.opname == "BINARY_OP" and above <= 1:
            return step.offset if step.argrepr in _OPERATORS else None
        pushes_only = step.opname.startswith(_PUSHES)
        if step.opcode in dis.hasjrel or step.opname in ("COPY", "SWAP") or not (above or pushes_only):
            return None
        above += dis.stack_effect(step.opcode, step.arg)
        if above <= 0:
            return None
    return None


def line_that_uses(name: str, codes: list[CodeType]) -> str | None:
    """The first line that assigns to `name` or, failing that, mentions it."""
    found = [
        (not step.opname.startswith("STORE"), code.co_filename, step.positions.lineno)
        for code in codes
        for step in dis.get_instructions(code)
        if isinstance(step.argval, str) and step.argval == name and step.positions and step.positions.lineno
    ]
    return describe_line(*min(found, key=lambda use: use[0])[1:]) if found else None
