"""`draw`: the tape as a Graphviz picture, coloured by the size of each gradient."""

import html
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.array.backward import gradients
from tinygrad_mlp.autograd.core.errors import TapeError
from tinygrad_mlp.autograd.core.tape import Node
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.errors import UnsupportedError, require
from tinygrad_mlp.autograd.records import ancestors
from tinygrad_mlp.explain.recorded import record, with_their_names
from tinygrad_mlp.explain.steps import in_steps
from tinygrad_mlp.usercode.origins import naming

MAX_BOXES = 200
MAX_RECORDS = 100_000
_LONGEST_NAME = 40
_FEWEST_DECADES = 3  # so that gradients of about one size have about one colour
_RAMP = np.array([(247, 251, 255), (158, 202, 225), (66, 146, 198), (8, 48, 107)])
_ZERO, _NOT_FINITE, _UNKNOWN = "#d9d9d9", "#d7301f", "#ffffff"


def draw(loss: Tensor | Callable[..., Any], *args: Any) -> "Picture":
    """Picture the tape behind `loss`: ops, names, shapes, and each gradient's root mean square as a colour.

    Given a function and its arguments, it draws that call, under the function's own variables' names.
    Dark is large and pale is small; grey is exactly zero, and red is NaN or infinite. `.grad` and the tape
    are left as they are. After `backward()`, only Tensors with a `.grad` are coloured. Of a tape with more
    than 200 records, the middle is folded into one box.

    >>> import tinygrad_mlp as tm
    >>> w = tm.Tensor([0.5, -1.0], requires_grad=True, name="w")
    >>> picture = tm.draw(tm.sigmoid(w).sum())
    >>> "sigmoid" in picture.dot
    True
    """
    if not (callable(loss) or (isinstance(loss, Tensor) and not args)):
        raise TypeError(f"draw() takes a Tensor, or a function and its arguments, not {type(loss).__name__}.")
    root = loss._recorded_node("draw()") if isinstance(loss, Tensor) else _of_a_call(loss, args)
    nodes = _records(root)
    shown = _unfolded(nodes)
    return Picture("\n".join(_dot(nodes, shown, _gradient_sizes(root, shown))) + "\n")


def _of_a_call(f: Callable[..., Any], args: Sequence[Any]) -> Node:
    with naming(f) as taped:
        run = in_steps(replace(record(f, args), origins=taped.origins))
    if run.root is None:
        raise ValueError("The result does not depend on any float argument, so there is nothing to draw.")
    for node, name in with_their_names(run).items():
        node.name = name
    return run.root


class Picture:
    """A drawing of a tape. `dot` is its Graphviz source; notebooks show it inline."""

    def __init__(self, dot: str) -> None:
        self.dot = dot

    def svg(self) -> str:
        return self._render("svg").decode()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.svg`, `.png` or `.pdf` file, or a `.dot` file, which needs no Graphviz."""
        kind = Path(path).suffix.lower().removeprefix(".")
        if kind not in ("svg", "png", "pdf", "dot"):
            raise ValueError(
                f"Cannot tell a format from {os.fspath(path)!r}. End it in .svg, .png, .pdf or .dot."
            )
        Path(path).write_bytes(self.dot.encode() if kind == "dot" else self._render(kind))

    def _render(self, kind: str) -> bytes:
        graphviz = require("graphviz", "plot")
        try:
            return bytes(graphviz.pipe("dot", kind, self.dot.encode(), quiet=True))
        except graphviz.ExecutableNotFound as error:
            raise FileNotFoundError(
                "Rendering needs Graphviz's dot program: `apt install graphviz` or `brew install graphviz`. "
                "Without it, use the picture's .dot text."
            ) from error

    def _repr_svg_(self) -> str | None:
        try:
            return self.svg()
        except (ImportError, FileNotFoundError):
            return None  # the notebook then shows the DOT text

    def __repr__(self) -> str:
        return self.dot


def _records(root: Node) -> list[Node]:
    nodes = ancestors([root])
    if len(nodes) > MAX_RECORDS:
        raise UnsupportedError(
            f"draw() is limited to {MAX_RECORDS:,} records, and this tape has {len(nodes):,}. "
            "Draw one step of the loop, with its input detached."
        )
    return nodes


def _unfolded(nodes: Sequence[Node]) -> list[Node]:
    """The records that get a box: all, or both ends. A leaf counts as being where it is first used."""
    if len(nodes) <= MAX_BOXES:
        return list(nodes)
    order: dict[Node, None] = {}
    for node in nodes:
        if node.op is not None:
            order |= dict.fromkeys([*filter(None, node.parents), node])
    return [*list(order)[: MAX_BOXES // 2], *list(order)[-MAX_BOXES // 2 :]]


def _gradient_sizes(root: Node, shown: Sequence[Node]) -> dict[Node, float]:
    """For the sum of `root`. After `backward` has released the values, only `.grad` is known."""
    with np.errstate(all="ignore"):
        try:
            grads = gradients({root: np.ones(root.shape, root.dtype)}, set(shown))
        except TapeError:
            owners = {node: node.owner() for node in shown if node.owner is not None}
            return {node: _rms(x.grad) for node, x in owners.items() if x is not None and x.grad is not None}
        return {node: _rms(grads.get(node, 0.0)) for node in shown}


def _rms(g: Any) -> float:
    # hypot neither overflows nor underflows where squaring would.
    return float(np.hypot.reduce(np.ravel(g), dtype=float, initial=0)) / math.sqrt(np.size(g) or 1)


class Scale:
    """Colours for sizes, evenly spaced in their logarithm."""

    def __init__(self, sizes: Mapping[Node, float]) -> None:
        logs = [math.log10(size) for size in sizes.values() if 0 < size < math.inf] or [0]
        self.high = math.ceil(max(logs))
        self.low = min(math.floor(min(logs)), self.high - _FEWEST_DECADES)

    def at(self, exponent: float) -> str:
        place = (exponent - self.low) / (self.high - self.low) * (len(_RAMP) - 1)
        return "#" + "".join(f"{round(np.interp(place, range(len(_RAMP)), c)):02x}" for c in _RAMP.T)

    def colour(self, size: float | None) -> str:
        if size is None:
            return _UNKNOWN
        if not math.isfinite(size):
            return _NOT_FINITE
        return self.at(math.log10(size)) if size else _ZERO

    def legend(self, note: str) -> str:
        exponents = sorted({round(x) for x in np.linspace(self.low, self.high, 5)})
        marks = [(f"1e{x}", self.at(x)) for x in exponents]
        cells = "".join(f'<td bgcolor="{c}"><font color="{_ink(c)}">{text}</font></td>' for text, c in marks)
        row = f"<tr><td>gradient (rms)</td>{cells}<td>{note}</td></tr>"
        return f'<table border="0" cellpadding="4">{row}</table>'


def _ink(fill: str) -> str:
    return "white" if int(fill[3:5], 16) < 150 else "black"


def _as_text(name: Any) -> str:
    """A user's name for an HTML-like label, where Graphviz would still expand a backslash."""
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(name))
    text = text if len(text) <= _LONGEST_NAME else text[: _LONGEST_NAME - 1] + "…"
    return html.escape(text).replace("\\", "\\\\").replace("]", "&#93;")


def _box(node: Node, size: float | None, fill: str) -> str:
    title = [f"<b>{_as_text(node.name)}</b>"] if node.name else []
    title += [_as_text(node.op.name)] if node.op else []
    details = str(node.shape) + ("" if size is None else f"  grad {size:.1e}" if size else "  grad 0")
    label = f'{" = ".join(title) or "leaf"}<br/><font point-size="9">{details}</font>'
    # One group keeps the ops in a column, with the leaves beside it.
    style = 'style="filled,rounded" group=ops' if node.op else "style=filled"
    return f'label=<{label}> {style} fillcolor="{fill}" fontcolor={_ink(fill)}'


def _dot(nodes: Sequence[Node], shown: Sequence[Node], sizes: Mapping[Node, float]) -> Iterator[str]:
    scale = Scale(sizes)
    ids = {node: f"n{i}" for i, node in enumerate(shown)}
    caption = scale.legend("" if len(sizes) == len(shown) else "Draw before backward() to see them all.")
    yield "digraph tape {"
    yield "  nslimit=2"  # or a weight shared by many steps takes seconds to place
    yield f"  graph [fontname=Helvetica fontsize=10 ranksep=0.25 labelloc=t label=<{caption}>]"
    yield '  node [shape=box fontname=Helvetica fontsize=11 color="#666666" height=0.4]'
    yield '  edge [color="#666666" arrowsize=0.6]'
    for node in shown:
        yield f"  {ids[node]} [{_box(node, sizes.get(node), scale.colour(sizes.get(node)))}]"
    if len(shown) < len(nodes):
        label = f"{len(nodes) - len(shown):,} more records\\n(the limit is {MAX_BOXES} boxes)"
        yield f'  folded [label="{label}" style=dashed]'
    edges = [(ids.get(p, "folded"), ids.get(n, "folded")) for n in nodes for p in n.parents if p is not None]
    yield from (f"  {start} -> {end}" for start, end in dict.fromkeys(edges) if start != end)
    yield "}"
