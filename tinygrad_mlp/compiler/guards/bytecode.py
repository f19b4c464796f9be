"""The names that a piece of code mentions.

A *word* is a name and its use: `scale` is read, `step()` is only called, `last=` is only assigned. Every name
in the code becomes a word. Instructions only narrow down whose attribute it is, so one that a new Python
brings can make `jit` watch more, and never less.
"""

import dis
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType

from tinygrad_mlp.autograd.errors import describe_line

Path = tuple[str, ...]  # a variable, and the words for the attributes taken from it in turn

# Words for what has no name.
LENGTH, ITEM_STORE, COMPARISON, IDENTITY, IMPORT = "<len>", "<item>=", "<compare>", "<is>", "<import>"
ANY = "__dict__"  # of code that reads attributes without naming them
_SIGNS = {
    "STORE_SUBSCR": ITEM_STORE,
    "IMPORT_NAME": IMPORT,
    "MATCH_CLASS": ANY,
    "COMPARE_OP": COMPARISON,
    "CONTAINS_OP": COMPARISON,
}
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR")
_NAMED, _VARIABLES = frozenset(dis.hasname), frozenset(dis.haslocal + dis.hasfree)


@dataclass
class Mentions:
    globals: set[Path] = field(default_factory=set)
    locals: set[Path] = field(default_factory=set)  # closure variables too
    words: set[str] = field(default_factory=set)  # attributes of who knows what


def name_of(word: str) -> str:
    return word.rstrip("()=")


def words_for(name: str) -> tuple[str, str, str]:
    return name, f"{name}()", f"{name}="


def codes_in(code: CodeType) -> list[CodeType]:
    """The code itself, and that of its inner functions."""
    return [code, *(inner for x in code.co_consts if isinstance(x, CodeType) for inner in codes_in(x))]


@functools.lru_cache(maxsize=2048)
def mentions(code: CodeType, lambdas: bool = True) -> Mentions:
    found = Mentions()
    for kind, path in _paths(code):
        if kind == "attribute":
            found.words.update(path)
        else:
            (found.globals if kind == "global" else found.locals).add(path)
    _read_texts(code, found)
    for constant in code.co_consts:
        if isinstance(constant, CodeType) and (lambdas or constant.co_name != "<lambda>"):
            inner = mentions(constant)
            found.globals |= inner.globals
            found.words |= inner.words
            for path in inner.locals:
                if name_of(path[0]) in constant.co_freevars:
                    found.locals.add(path)
                else:
                    found.words.update(path[1:])
    return found


def _read_texts(code: CodeType, found: Mentions) -> None:
    """Names may also stand in strings: for `getattr`, as in "{0.scale}", and as in pandas' "@limit"."""
    texts = [constant for constant in code.co_consts if isinstance(constant, str)]
    joined = " ".join(texts)
    if not {"getattr", "hasattr"}.isdisjoint(code.co_names):
        found.words.update(texts)
    if not {"format", "format_map"}.isdisjoint(code.co_names):
        found.words.update(re.findall(r"\.(\w+)", joined) if "{" in joined else [ANY])
    if not {"query", "eval"}.isdisjoint(code.co_names):
        found.globals.update((name,) for name in re.findall(r"@(\w+)", joined))


def _paths(code: CodeType) -> Iterator[tuple[str, Path]]:
    """Each run such as `config.model.scale`, and whether it starts at a "global", "local" or "attribute"."""
    path: list[str] = []
    kind, measured, previous = "", False, ""
    for step in dis.get_instructions(code):
        operation, name = step.opname, step.argval
        if not step.is_jump_target:
            if operation == "EXTENDED_ARG":
                continue
            if path and operation in _ATTRIBUTES and name_of(path[-1]) == path[-1]:
                path.append(_word(step, name))
                continue
        if path:
            is_length = measured and operation in ("PRECALL", "CALL") and step.arg == 1
            yield kind, (*path, LENGTH) if is_length else tuple(path)
        measured, path = path == ["len"] and "FAST" not in operation, []
        if operation == "IS_OP" and (step.is_jump_target or "CONST" not in previous):  # not `is None`
            yield "attribute", (IDENTITY,)
        previous = operation
        if operation in _SIGNS:
            yield "attribute", (_SIGNS[operation],)
        elif step.opcode in _NAMED:
            is_attribute = operation.endswith(("ATTR", "METHOD", "_FROM"))
            kind, path = "attribute" if is_attribute else "global", [_word(step, name)]
            if not is_attribute and not operation.endswith(("_GLOBAL", "_NAME")):  # it could be either
                yield "attribute", tuple(path)
        elif step.opcode in _VARIABLES and operation not in ("MAKE_CELL", "LOAD_CLOSURE"):
            *others, last = name if isinstance(name, tuple) else (name,)
            use = "=" * operation.startswith(("STORE", "DELETE"))
            yield from (("local", (other + use,)) for other in others)
            kind, path = "local", [last if "LOAD" in operation else last + use]


def _word(step: dis.Instruction, name: str) -> str:
    if step.opname.startswith(("STORE", "DELETE")):
        return f"{name}="
    return f"{name}()" if step.opname == "LOAD_METHOD" or "NULL|self" in step.argrepr else name


def line_that_uses(name: str, codes: list[CodeType]) -> str | None:
    """The first line that assigns to `name` or, failing that, mentions it."""
    found = [
        (not step.opname.startswith("STORE"), code.co_filename, step.positions.lineno)
        for code in codes
        for step in dis.get_instructions(code)
        if isinstance(step.argval, str) and step.argval == name and step.positions and step.positions.lineno
    ]
    return describe_line(*min(found, key=lambda use: use[0])[1:]) if found else None
