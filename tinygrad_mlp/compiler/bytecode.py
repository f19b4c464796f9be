"""What a piece of Python code can read, judged from its bytecode."""

import dis
import functools
import os
import sysconfig
from dataclasses import dataclass
from types import CodeType

from tinygrad_mlp.autograd.errors import describe_line

# Their state is taken not to change what a step computes, so their code is not followed.
_LIBRARIES = ("numpy", "scipy", "pandas", "sklearn", "tinygrad_mlp.autograd", "tinygrad_mlp.compiler")
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_MEASURES = {"shape", "size", "ndim", "dtype"}


@functools.lru_cache(maxsize=4096)
def is_library(module: str, filename: str) -> bool:
    standard = filename.startswith((_STANDARD, "<frozen")) and "site-packages" not in filename
    return standard or any(module == name or module.startswith(name + ".") for name in _LIBRARIES)


@dataclass(frozen=True)
class Reads:
    globals: frozenset[str]
    imports: frozenset[str]
    contents: frozenset[str]  # variables used for more than their length or shape


@functools.lru_cache(maxsize=1024)
def reads(code: CodeType) -> Reads:
    names, imports, contents = set(), set(), set()
    steps = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
    for before, step, after in zip([steps[0], *steps], steps, [*steps[1:], steps[-1]], strict=False):
        if step.opname == "IMPORT_NAME":
            imports.update({step.argval, step.argval.partition(".")[0]})
        elif step.opname.endswith(("_GLOBAL", "_NAME", "_DEREF")):
            if not step.opname.endswith("_DEREF"):
                names.add(step.argval)
            measured = after.opname == "LOAD_ATTR" and after.argval in _MEASURES
            if not (measured or (before.argval == "len" and after.opname.endswith("CALL"))):
                contents.add(step.argval)
    if "globals" in names:
        names.update(c for c in code.co_consts if isinstance(c, str))
        contents.update(names)
    return Reads(frozenset(names), frozenset(imports), frozenset(contents))


def line_that_uses(names: set[str], codes: list[CodeType]) -> str | None:
    """The first line that assigns to one of `names` or, failing that, mentions one."""
    found = [
        (not step.opname.startswith("STORE"), code.co_filename, step.positions.lineno)
        for code in codes
        for step in dis.get_instructions(code)
        if isinstance(step.argval, str) and step.argval in names and step.positions and step.positions.lineno
    ]
    return describe_line(*min(found, key=lambda use: use[0])[1:]) if found else None
