"""`derive`: the tape, written out as the derivation that a careful person would write."""

import ast
import inspect
import keyword
import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import tree
from tinygrad_mlp.autograd.errors import UnsupportedError
from tinygrad_mlp.explain.expression import constant
from tinygrad_mlp.explain.latex import LatexPrinter
from tinygrad_mlp.explain.lines import Line, Names, Quantity, Working
from tinygrad_mlp.explain.printer import HELPERS, NumpyPrinter
from tinygrad_mlp.explain.recorded import argument_names, with_arrays
from tinygrad_mlp.explain.tracing import Traced, trace

MAX_CONSTANT_ENTRIES = 100_000
_COMMENT_COLUMN = 72  # at most


def derive(f: Callable[..., Any], *args: Any) -> "Derivation":
    """The backward pass of the scalar `f(*args)`, as NumPy source and as LaTeX, from the ops' own rules.

    `f` may return `(loss, {"Z1": Z1, ...})` to name intermediates, as for `compare`. The result holds for any
    arguments of the same shapes, in float64. Where it would not, because Python looked at a value (`if`,
    `np.eye(3)[labels]`), the source checks that value and raises. What `f` captures or draws is a constant.

    >>> import tinygrad_mlp as tm
    >>> def loss(W, X):
    ...     Z = W @ X
    ...     A = 1 / (1 + np.exp(-Z))
    ...     return np.sum(A**2), {"Z": Z, "A": A}
    >>> tm.derive(loss, np.ones((2, 3)), np.ones((3, 4)))
    Z = W @ X              # (2, 4)
    A = sigmoid(Z)         # (2, 4)
    loss = np.sum(A ** 2)  # ()
    <BLANKLINE>
    dA = 2 * A             # (2, 4)
    dZ = dA * A * (1 - A)  # (2, 4)
    dW = dZ @ X.T          # (2, 3)
    dX = W.T @ dZ          # (3, 4)
    """
    structures = [tree.flatten(arg)[1] for arg in with_arrays(args)]
    return Derivation(trace(f, args), dict(zip(argument_names(f, len(args)), structures, strict=True)))


def identifier(name: str) -> str:
    """`name` as Python would accept it: `layers[0].W` becomes `layers_0_W`."""
    letters = (c if f"_{c}".isidentifier() else " " for c in unicodedata.normalize("NFKC", name))
    text = unicodedata.normalize("NFKC", re.sub(" +", "_", "".join(letters).strip()))
    text = text if text.isidentifier() else f"v{text}"
    return f"{text}_" if keyword.iskeyword(text) or text in (*HELPERS, "np", "__debug__") else text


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


class Derivation:
    """The forward and backward pass, line by line. It prints as those lines, and notebooks typeset it."""

    def __init__(self, traced: Traced, arguments: dict[str, tree.Structure]) -> None:
        self._traced = traced
        names = Names((), identifier)
        self._arguments = {names.fresh(name): structure for name, structure in arguments.items()}
        plain = {name: ours for name, ours in zip(arguments, self._arguments, strict=True)}
        run = traced.run
        self._names = {
            e.name: plain[e.path[0]] if len(e.path) == 1 else names.fresh(e.name) for e in run.entries
        }
        own = {node.name: node for node in traced.values if node.name and node.name not in self._names}
        own |= {name: node for name, node in run.named.items() if node in traced.values}
        self._names |= {name: names.fresh(name) for name in own if name not in self._names}
        self._gradient_names = {name: names.fresh(f"d{self._names[name]}") for name in own}

        shown: dict[Any, list[Quantity]] = {}
        for name, node in own.items():
            is_result = node is run.root and node.op is not None
            gradient = traced.gradients.get(node) or constant(np.zeros(node.shape))
            gradient_name = None if is_result else self._gradient_names[name]
            quantity = Quantity(self._names[name], traced.values[node], gradient, gradient_name)
            shown.setdefault(node, []).append(quantity)
        quantities = []
        for node, value in traced.values.items():
            name = names.fresh("loss") if node is run.root and node not in shown else None
            quantities += shown.get(node) or [Quantity(name, value, traced.gradients.get(node))]
        given = {x: self._names[e.name] for e, x in zip(run.entries, traced.inputs, strict=True) if x}
        self._working = Working(quantities, given, names.fresh, traced.guards)
        self._printer = NumpyPrinter(self._working.names)
        self._body = self._write_body()

    def _write_body(self) -> list[str]:
        forward, backward = self._working.forward, self._working.backward
        arrays = [line.expr.value for line in forward + backward if line.expr.op is None and not line.repeats]
        if sum(map(np.size, arrays)) > MAX_CONSTANT_ENTRIES:
            raise UnsupportedError(
                f"Arrays that the function captures are written into the source, up to {MAX_CONSTANT_ENTRIES:,} "
                "entries in all. Pass the large ones as arguments."
            )
        texts = [self._statement(line) for line in forward + backward]
        width = max(len(text) for text in [*texts, ""] if len(text) <= _COMMENT_COLUMN)
        originals = {ours: name for name, ours in self._names.items() if ours != name}
        body = [
            f"{text:{width}}  # {line.expr.shape}"
            + (f" {originals[line.name]!r}" if line.name in originals else "")
            if line.name
            else text
            for text, line in zip(texts, forward + backward, strict=True)
        ]
        return [*body[: len(forward)], "", *body[len(forward) :]]

    def _statement(self, line: Line) -> str:
        text = self._printer.line(line)
        if line.repeats and line.name in self._gradient_names.values():
            return f"{text}.copy()"  # so that scaling one gradient in place leaves the other alone
        if line.expr.is_number and not line.repeats:
            return f"{line.name} = np.{line.expr.dtype}({text.partition(' = ')[2]})"
        return text

    def _opening(self) -> Iterator[str]:
        """Lines that take the arguments apart and check them."""
        sources = [
            text for name, structure in self._arguments.items() for text in _accessors(structure, name)
        ]
        for entry, x, source in zip(self._traced.run.entries, self._traced.inputs, sources, strict=True):
            if x is not None:
                dtype = {"f": "", "b": ", np.bool"}.get(x.dtype.kind, ", None")
                yield f"{self._names[entry.name]} = given({source}, {x.shape}{dtype})"
            elif (value := _literal(entry.value)) is not None:
                yield f"expect({source}, {value}, {f'The argument {entry.name}'!r})"

    def _results(self) -> str:
        entries = iter(self._traced.run.entries)
        results = []
        for structure in self._arguments.values():
            leaves = [self._gradient_names.get(next(entries).name, "None") for _ in _accessors(structure, "")]
            if set(leaves) - {"None"}:
                results.append(_container(structure, iter(leaves)))
        return ", ".join(results) if len(results) > 1 else f"({results[0]},)"

    def numpy(self) -> str:
        """Source that imports only NumPy and defines `backward(*args)`.

        That returns a tuple: the gradient of each argument that holds floats, in order and in its structure.
        """
        opening = list(self._opening())
        body = [*opening, "", *self._body, f"return {self._results()}"]
        helpers = (
            self._printer.helpers | {"given"} | {"expect" for line in opening if line.startswith("expect(")}
        )
        # What is not selected may well be NaN, and is no cause for a warning.
        quiet = ['@np.errstate(all="ignore")'] if helpers & {"keep_zero", "sparing_matmul"} else []
        header = [*quiet, f"def backward({', '.join(self._arguments)}):"]
        function = "\n".join(header + [f"    {line}".rstrip() for line in body])
        copies = [inspect.getsource(HELPERS[name]).rstrip() for name in sorted(helpers)]
        return "\n\n\n".join(["import numpy as np", function, *copies]) + "\n"

    def latex(self) -> str:
        """The same lines as an `aligned` environment, to go between `\\[` and `\\]`. It needs amsmath."""
        return LatexPrinter(self._working.names).aligned(self._working.forward, self._working.backward)

    def _repr_latex_(self) -> str:
        return f"$$\n{self.latex()}\n$$"

    def __repr__(self) -> str:
        return "\n".join(self._body).strip()
