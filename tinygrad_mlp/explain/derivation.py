"""`derive`: the tape, written out as the derivation that a careful person would write."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import tree
from tinygrad_mlp.autograd.core.tape import Node
from tinygrad_mlp.explain.latex import LatexPrinter
from tinygrad_mlp.explain.lines import Names, Quantity, Working
from tinygrad_mlp.explain.recorded import argument_names, with_arrays, with_their_names
from tinygrad_mlp.explain.simplify import constant
from tinygrad_mlp.explain.source import Input, Source, identifier
from tinygrad_mlp.explain.tracing import Traced, formulas_of


def derive(f: Callable[..., Any], *args: Any, shortcut: bool = False) -> "Derivation":
    """The backward pass of the scalar `f(*args)`, as NumPy source and as LaTeX, from the ops' own rules.

    Each of its variables gets a line under its own name; or it returns `(loss, {"Z1": Z1, ...})` to choose
    which do. With `shortcut`, a cross-entropy behind a softmax is `P - Y`. The result holds for any
    arguments of the same shapes, in float64. Where it would not, because Python looked at a value (`if`,
    `np.eye(3)[labels]`), the source checks that value and raises. What `f` captures or draws is a constant.

    >>> import tinygrad_mlp as tm
    >>> def loss(W, X):
    ...     Z = W @ X
    ...     A = 1 / (1 + np.exp(-Z))
    ...     return np.sum(A**2)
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
    return Derivation(
        formulas_of(f, args, shortcut), dict(zip(argument_names(f, len(args)), structures, strict=True))
    )


class Derivation:
    """The forward and backward pass, line by line. It prints as those lines, and notebooks typeset it."""

    def __init__(self, traced: Traced, arguments: Mapping[str, tree.Structure]) -> None:
        run, fresh = traced.run, Names((), identifier).fresh
        hints = with_their_names(run)
        for node in hints if all(node.op is None for node in run.named.values()) else ():
            node.name = hints[node]
        parameters = {name: fresh(name) for name in arguments}
        # From the user's names to identifiers. Theirs are handed out first, and so stay as they are.
        ours = {e.name: parameters[e.path[0]] if len(e.path) == 1 else fresh(e.name) for e in run.entries}
        nodes = {node.name: node for node in traced.values if node.name and node.name not in ours} | run.named
        ours |= {name: fresh(name) for name in nodes if name not in ours}
        gradients = {name: fresh(f"d{ours[name]}") for name in nodes}

        named = defaultdict(list)
        for name, node in nodes.items():
            named[node].append(
                (
                    ours[name],
                    None if (node is run.root and node.op) or node in traced.bypassed else gradients[name],
                )
            )
        if run.root is not None and run.root not in named:
            named[run.root].append((fresh("loss"), None))
        pairs = zip(run.entries, traced.inputs, strict=True)
        inputs = [Input(e, x, ours[e.name], gradients.get(e.name) if x else None) for e, x in pairs]
        given = {x.variable: x.name for x in inputs if x.variable}
        self._working = Working(list(_quantities(traced, named, hints)), given, fresh, traced.guards)
        structures = {parameters[name]: structure for name, structure in arguments.items()}
        self._source = Source(self._working, structures, inputs, {v: k for k, v in ours.items() if k != v})

    def numpy(self) -> str:
        """Source that imports only NumPy and defines `backward(*args)`.

        That returns a tuple: the gradient of each argument that holds floats, in order and in its structure.
        """
        return self._source.text()

    def latex(self) -> str:
        r"""The same lines as an `aligned` environment, to go between `\[` and `\]`. It needs amsmath."""
        return LatexPrinter(self._working.names).aligned(self._working.forward, self._working.backward)

    def _repr_latex_(self) -> str:
        return f"$$\n{self.latex()}\n$$"

    def __repr__(self) -> str:
        return self._source.summary()


def _quantities(
    traced: Traced, named: Mapping[Node, list[tuple[str, str | None]]], hints: Mapping[Node, str]
) -> Iterator[Quantity]:
    for node in _reading_order(traced):
        value, gradient = traced.values[node], traced.gradients.get(node)
        if node not in named:
            yield Quantity(None, value, gradient, hint=hints.get(node))
        for name, gradient_name in named.get(node, ()):
            yield Quantity(name, value, gradient or constant(np.zeros(node.shape)), gradient_name)


def _reading_order(traced: Traced) -> list[Node]:
    """The records, with each argument in the layer that first uses it. Backward, dW then precedes db."""
    layer = 0
    place: dict[Node, tuple[int, float]] = {}
    for node in traced.values:
        for parent in filter(None, node.parents):
            place.setdefault(parent, (layer, -parent.seq))
        if node.op is not None:
            place[node] = layer, node.seq
            layer += node.name is not None
    return sorted(traced.values, key=lambda node: place.get(node, (0, -node.seq)))
