"""A place on the tape where a mistake could be made, and the form in which the catalogue proposes one."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.core.op import Shape
from tinygrad_mlp.autograd.core.tape import Node
from tinygrad_mlp.autograd.records import operands, value_of
from tinygrad_mlp.check.backward import Backward, Edge, Edits, Share, inputs_of, is_view, op_name, own_rule
from tinygrad_mlp.check.claims import Array
from tinygrad_mlp.check.kinks import slope_below_zero

ACTIVATIONS = ("sigmoid", "tanh", "relu", "softplus")
_ARITHMETIC = ("add", "subtract", "negative", "multiply", "divide", "copy", "astype", "where", "gate")
_NEIGHBOURS = 3  # look-alike values tried on each side of a site, for each op that makes them

Rules = Share | Mapping[Edge, Share]  # for the site's own edge, or for several


@dataclass(frozen=True)
class Slip:
    """A wrong rule, and its description.

    `text` may use {step}, {out}, {x} and {other} for the op, its result and its inputs, {dx} for the
    gradient that leaves it, and {used} for the record or array `used`. Slips with the same `text` and `key`
    count as the same mistake made at several sites.
    """

    kind: str
    text: str
    rules: Rules
    _: KW_ONLY
    key: Hashable = None
    used: Any = None


@dataclass(frozen=True)
class Fitted:
    """A wrong rule with one number to be fitted, in which it is linear.

    `words(t)` gives the kind and text, or None if that number tells no story. With `simple`, only simple
    fractions are tried.
    """

    key: str
    rules: Callable[[float], Rules]
    words: Callable[[float], tuple[str, str] | None]
    simple: bool = True


class Scene:
    """A backward pass with the `edits` found so far, and what the catalogue needs to know about its tape."""

    def __init__(self, backward: Backward, edits: Edits) -> None:
        self.backward, self.edits = backward, edits
        self.before_product, self.after_product = backward.before_product, backward.after_product
        self.arrived: dict[Node, Array] = {}  # gradients that one wrong rule keeps for another, during a walk

    @cached_property
    def gradients(self) -> dict[Node, Array]:
        """Of every record. A vector result has no single gradient, so this is then empty."""
        return {} if self.backward.outputs else self.backward.pull(self.edits, self.backward.nodes)

    @cached_property
    def maxima(self) -> set[Node]:
        """The maxima along an axis, and their reshapes."""
        maxima = {node for node in self.backward.nodes if op_name(node) == "max"}
        return maxima | {
            user
            for node in maxima
            for user, _ in self.backward.consumers[node]
            if user.op and user.op.kind == "view"
        }

    @cached_property
    def landmarks(self) -> dict[Node, tuple[int, Hashable]]:
        """The nearest argument or slice behind each record, which tells an unrolled loop's gates apart."""
        found: dict[Node, tuple[int, Hashable]] = {}
        for node in self.backward.nodes:
            behind = [found[parent] for parent in node.parents if parent is not None]
            distance, mark = min(behind, key=lambda pair: pair[0], default=(-1, node.name))
            found[node] = (0, str(node.params["key"])) if op_name(node) == "getitem" else (distance + 1, mark)
        return found

    @cached_property
    def _by_shape(self) -> dict[Shape, dict[str, list[tuple[int, Any]]]]:
        table: dict[Shape, dict[str, list[tuple[int, Any]]]] = defaultdict(lambda: defaultdict(list))
        for node in self.backward.nodes:
            for x, parent in zip(inputs_of(node), node.parents, strict=True):
                if parent is None and np.ndim(x):
                    table[x.shape]["constant"].append((node.seq, x))
            table[node.shape][op_name(node)].append((node.seq, node))
        return table

    def look_alikes(self, shape: Shape, near: Node) -> Iterator[tuple[Hashable, Any]]:
        """Records and constants of this shape around `near`, each with its place: ("tanh", -1)."""
        classes = self._by_shape[shape]
        for name, members in classes.items():
            split = bisect.bisect_left(members, near.seq, key=lambda member: member[0])
            reach = len(members) if name == "argument" else _NEIGHBOURS
            # Before the first step of a loop stands its initial state, which is a constant.
            earlier = members[max(0, split - reach) : split][::-1] or classes.get("constant", [])[:1]
            later = [member for member in members[split : split + reach + 1] if member[1] is not near]
            yield from (((name, -i), x) for i, (_, x) in enumerate(earlier, 1))
            yield from (((name, i), x) for i, (_, x) in enumerate(later[:reach], 1))


class Site:
    """One edge: `out = step(..., x, ...)`, whose rule `right(g)` gives the share of `x`."""

    def __init__(self, scene: Scene, edge: Edge) -> None:
        self.scene, self.edge = scene, edge
        self.node, self.position = edge
        parent = self.node.parents[self.position]
        assert parent is not None and self.node.op is not None
        self.parent, self.op = parent, self.node.op
        self.step, self.inputs = self.op.name, inputs_of(self.node)
        self.out, self.x = value_of(self.node), value_of(parent)
        self.right: Share = scene.edits.get(edge) or partial(own_rule, edge)

    def rule_at(self, out: Any = None, operands: Mapping[int, Any] | None = None) -> Share:
        """The op's own rule, reading other values."""
        inputs = [(operands or {}).get(i, x) for i, x in enumerate(self.inputs)]
        return partial(own_rule, self.edge, out=out, inputs=inputs)

    def applied_to(self, x: Any) -> Any:
        return self.op.forward(
            *self.inputs[: self.position], x, *self.inputs[self.position + 1 :], **self.node.params
        )

    @property
    def other_position(self) -> int:
        """That of the second operand, or of the mask."""
        return 0 if self.step == "where" else 1 - self.position

    @property
    def other(self) -> Any:
        return self.inputs[self.other_position]

    def other_before_views(self) -> tuple[Any, Callable[[Array], Array]]:
        """The other operand before any transposes and reshapes, and a function that applies those."""
        operand, views = operands(self.node)[self.other_position], []
        while isinstance(operand, Node) and is_view(operand) and operand.parents[0] is not None:
            views.append(Site(self.scene, (operand, 0)))
            operand = operand.parents[0]
        return operand, lambda x: reduce(lambda x, view: view.applied_to(x), reversed(views), x)

    @cached_property
    def paths(self) -> list["Site"]:
        """Every site that sends a share to `x`, this one among them."""
        return [Site(self.scene, edge) for edge in self.scene.backward.consumers[self.parent]]

    @property
    def leads(self) -> bool:
        """True for one of the `paths`, which speaks for all."""
        return self.scene.backward.consumers[self.parent][0] == self.edge

    def on_arrival(self, change: Share) -> dict[Edge, Share]:
        """Rules by which the whole gradient of `x` goes through the linear function `change`."""

        def changed(site: Site, g: Array) -> Any:
            return change(site.right(g) + np.zeros(self.x.shape))

        return {site.edge: partial(changed, site) for site in self.paths}

    def arriving(self, base: Any, slope: Array, t: float) -> dict[Edge, Share]:
        """Rules by which the whole gradient of `x` is `base + t * slope`."""
        return {site.edge: nothing for site in self.paths} | {self.edge: lambda g: base + t * slope}

    @property
    def is_elementwise(self) -> bool:
        return self.op.kind == "elementwise" or "region" in self.node.params

    @cached_property
    def is_curve(self) -> bool:
        """Whether the step is a nonlinear function, entry by entry."""
        return self.is_elementwise and (
            self.step not in _ARITHMETIC or slope_below_zero(self.node) is not None
        )

    @property
    def is_activation(self) -> bool:
        hidden = self.node in self.scene.before_product and self.node in self.scene.after_product
        return self.step in ACTIVATIONS or (self.is_curve and hidden)

    @property
    def is_penalty(self) -> bool:
        """Whether the path joins a weight of the network to the loss without passing through the network."""
        backward, network = self.scene.backward, self.scene.after_product
        if (
            self.parent in network
            or self.node in self.scene.before_product
            or (self.x.size > 1 and self.node in network)
        ):
            return False
        users = [user for node in backward.before([self.parent]) for user, _ in backward.consumers[node]]
        return any(
            op_name(user) == "matmul" or (user.shape and user in self.scene.before_product) for user in users
        )


def nothing(g: Array) -> None:
    """The rule of a path that was forgotten."""


def unchanged(g: Array) -> Array:
    return g
