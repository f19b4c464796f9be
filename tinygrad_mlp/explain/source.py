"""A derivation's lines as a Python file that stands alone."""

import ast
import inspect
import keyword
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import tree
from tinygrad_mlp.autograd.errors import UnsupportedError
from tinygrad_mlp.explain.lines import Line, Working
from tinygrad_mlp.explain.printer import HELPERS, NumpyPrinter
from tinygrad_mlp.explain.recorded import Entry
from tinygrad_mlp.graph.program import Var

MAX_CONSTANT_ENTRIES = 100_000
_COMMENT_COLUMN = 72  # at most
_SHOWN_ENTRIES = 8  # of a captured array, in the summary


@dataclass(frozen=True)
class Input:
    """An argument or an entry of one, with the names that it and its gradient have in the source."""

    entry: Entry
    variable: Var | None
    name: str
    gradient_name: str | None


def identifier(name: str) -> str:
    """`name` as Python would accept it: `layers[0].W` becomes `layers_0_W`."""
    letters = (c if f"_{c}".isidentifier() else " " for c in unicodedata.normalize("NFKC", name))
    text = unicodedata.normalize("NFKC", re.sub(" +", "_", "".join(letters).strip()))
    text = text if text.isidentifier() else f"v{text}"
    return f"{text}_" if keyword.iskeyword(text) or text in (*HELPERS, "np", "__debug__") else text


class Source:
    """The working's lines as Python. `originals` are users' names that had to change."""

    def __init__(
        self,
        working: Working,
        arguments: Mapping[str, tree.Structure],
        inputs: list[Input],
        originals: Mapping[str, str],
    ) -> None:
        lines = working.forward + working.backward
        if sum(np.size(line.expr.constant) for line in lines if line.expr.op is None) > MAX_CONSTANT_ENTRIES:
            raise UnsupportedError(
                "Arrays that the function captures are written into the source, up to "
                f"{MAX_CONSTANT_ENTRIES:,} entries in all. Pass the large ones as arguments."
            )
        self._arguments, self._inputs = arguments, inputs
        self._returned = {x.gradient_name for x in inputs if x.gradient_name}
        self._printer = NumpyPrinter(working.names)
        self._lines, self._originals, self._forward = lines, originals, len(working.forward)
        self._statements = [self._statement(line) for line in lines]

    def summary(self) -> str:
        """The steps alone, without the entries of captured arrays."""
        texts = [
            f"{line.name} = np.array(...)"
            if text.startswith(f"{line.name} = np.array(") and np.size(line.expr.constant) > _SHOWN_ENTRIES
            else text
            for text, line in zip(self._statements, self._lines, strict=True)
        ]
        return "\n".join(self._commented(texts)).strip()

    def _commented(self, texts: list[str]) -> list[str]:
        width = max((len(text) for text in texts if len(text) <= _COMMENT_COLUMN), default=0)
        steps = []
        for text, line in zip(texts, self._lines, strict=True):
            original = (
                f" {self._originals[line.name]!r}" if line.name and line.name in self._originals else ""
            )
            steps.append(f"{text:{width}}  # {line.expr.shape}{original}" if line.name else text)
        return [*steps[: self._forward], "", *steps[self._forward :]]

    def text(self) -> str:
        opening = list(self._opening())
        body = [*opening, "", *self._commented(self._statements), f"return {self._results()}"]
        helpers = self._printer.helpers | {"given"} | {"expect" for s in opening if s.startswith("expect(")}
        # What is not selected may well be NaN, and is no cause for a warning.
        quiet = ['@np.errstate(all="ignore")'] if helpers & {"keep_zero", "sparing_matmul"} else []
        header = [*quiet, f"def backward({', '.join(self._arguments)}):"]
        function = "\n".join(header + [f"    {line}".rstrip() for line in body])
        copies = [inspect.getsource(HELPERS[name]).rstrip() for name in sorted(helpers)]
        return "\n\n\n".join(["import numpy as np", function, *copies]) + "\n"

    def _statement(self, line: Line) -> str:
        text = self._printer.line(line)
        if line.name in self._returned and (line.repeats or self._is_view(line.expr)):
            return f"{text}.copy()"  # so that scaling one gradient in place leaves the others alone
        if line.expr.is_number and not line.repeats:
            return f"{line.name} = np.{line.expr.dtype}({text.partition(' = ')[2]})"
        return text

    def _is_view(self, e: Var) -> bool:
        """Whether `e` shares memory with something that has a name."""
        if e.kind not in ("transpose", "reshape", "getitem"):
            return False
        return e.args[0] in self._printer.names or self._is_view(e.args[0])

    def _opening(self) -> Iterator[str]:
        """Lines that take the arguments apart and check them."""
        places = [text for name, parts in self._arguments.items() for text in _accessors(parts, name)]
        for x, place in zip(self._inputs, places, strict=True):
            if x.variable is not None:
                dtype = {"f": "", "b": ", np.bool"}.get(x.variable.dtype.kind, ", None")
                yield f"{x.name} = given({place}, {x.variable.shape}{dtype})"
            elif (value := _literal(x.entry.value)) is not None:
                yield f"expect({place}, {value}, {f'The argument {x.entry.name}'!r})"

    def _results(self) -> str:
        inputs = iter(self._inputs)
        results = []
        for structure in self._arguments.values():
            names = [next(inputs).gradient_name for _ in _accessors(structure, "")]
            if any(names):
                results.append(_container(structure, map(str, names)))
        return ", ".join(results) if len(results) > 1 else f"({results[0]},)"


def _literal(value: Any) -> str | None:
    """Source for a plain value, or None if it has none."""
    value = value.item() if isinstance(value, np.generic) else value
    plain = type(value) in (str, bytes, int, float, bool, tuple, type(None))
    try:
        return repr(value) if plain and ast.literal_eval(repr(value)) == value else None
    except (ValueError, SyntaxError):
        return None


def _keys(structure: tree.Structure) -> list[str]:
    _, keys, parts = structure
    texts = [_literal(key) for key in keys or range(len(parts))]
    if None in texts:
        raise UnsupportedError(f"The keys {keys!r:.80} cannot be written as source. Use strings or integers.")
    return list(filter(None, texts))


def _accessors(structure: tree.Structure, base: str) -> Iterator[str]:
    if structure is None:
        yield base
    else:
        for key, part in zip(_keys(structure), structure[2], strict=True):
            yield from _accessors(part, f"{base}[{key}]")


def _container(structure: tree.Structure, leaves: Iterator[str]) -> str:
    if structure is None:
        return next(leaves)
    kind, keys, parts = structure
    items = [_container(part, leaves) for part in parts]
    if keys is not None:
        return "{" + ", ".join(map("{}: {}".format, _keys(structure), items)) + "}"
    return f"[{', '.join(items)}]" if kind is list else f"({', '.join(items)}{',' * (len(items) == 1)})"
