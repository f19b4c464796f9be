"""A recorded run's backward pass, which can be walked again and again with some of its rules changed."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.array.backward import ARRAYS, PLAIN, confined, gradients, replacing
from tinygrad_mlp.autograd.core.op import EachInput
from tinygrad_mlp.autograd.core.tape import Node
from tinygrad_mlp.autograd.records import ancestors, descendants
from tinygrad_mlp.check.claims import Array, Claim, Gradients
from tinygrad_mlp.explain.recorded import Run

Edge = tuple[Node, int]  # a record, and the position of one of its inputs
Share = Callable[[Array], Any]  # from the gradient of the record to that input's share of it
Edits = Mapping[Edge, Share]


def op_name(node: Node | None) -> str:
    return "constant" if node is None else "argument" if node.op is None else node.op.name


def inputs_of(node: Node) -> list[Any]:
    return list(node.inputs or ())


def is_view(node: Node) -> bool:
    return op_name(node) in ("transpose", "reshape", "copy", "astype")


def own_rule(edge: Edge, g: Array, out: Any = None, inputs: Sequence[Any] | None = None) -> Any:
    """The op's own rule on this edge, at the recorded values unless others are given."""
    node, position = edge
    assert node.op is not None and node.op.rules is not None
    out, inputs = node.out if out is None else out, inputs or inputs_of(node)
    share = node.op.rules[position](ARRAYS, g, np.reshape(out, g.shape), *inputs, **node.params)
    if op_name(node) == "log":  # the term 0 · log 0 of a cross-entropy is not in the loss
        return ARRAYS.keep_zero(g, share)
    return np.zeros(np.shape(inputs[position])) if share is None else share


class Backward:
    """The gradients of `claims` on the tape of `run`. For a vector result they are Jacobians."""

    def __init__(self, run: Run, claims: Iterable[Claim]) -> None:
        self.run = run
        self.nodes = run.nodes
        self.node_of = {claim.name: run.named[claim.name] for claim in claims}
        self.outputs = np.shape(run.value) if np.size(run.value) != 1 else ()
        self._logs_of_zero = [n for n in self.nodes if op_name(n) == "log" and not np.all(inputs_of(n)[0])]
        self.consumers: dict[Node, list[Edge]] = defaultdict(list)
        for node in self.nodes:
            for position, parent in enumerate(node.parents):
                if parent is not None:
                    self.consumers[parent].append((node, position))

    def pull(
        self, edits: Edits, keep: Collection[Node], within: set[Node] | None = None
    ) -> dict[Node, Array]:
        """The gradients of `keep`, with `edits` in place of the rules on their edges."""

        def rule(node: Node, position: int, xp: Any, g: Array, *values: Any, **params: Any) -> Any:
            edge = (node, position)
            return edits[edge](g) if edge in edits else own_rule(edge, g)

        replace = {
            node: EachInput(partial(rule, node))
            for node in [*self._logs_of_zero, *(node for node, _ in edits)]
        }
        keep, root = set(keep), self.run.root
        found = {node: np.zeros(self.outputs + node.shape) for node in keep}
        if root is None or (within is not None and root not in within):
            return found
        step = replacing(PLAIN if within is None else confined(PLAIN, within), replace)
        for index in np.ndindex(self.outputs):
            seed = np.zeros(root.shape, root.dtype)
            seed[index] = 1
            for node, g in gradients({root: seed}, keep, step).items():
                found[node][index] = g
        return found

    def gradients(self, edits: Edits) -> Gradients:
        found = self.pull(edits, self.node_of.values())
        return {name: found[node] for name, node in self.node_of.items()}

    def after(self, nodes: Iterable[Node]) -> set[Node]:
        """These records, and all that were computed from them."""
        return descendants(nodes, self.nodes)

    def before(self, nodes: Iterable[Node]) -> set[Node]:
        """These records, and all that they were computed from."""
        return set(ancestors(nodes))

    @cached_property
    def before_product(self) -> set[Node]:
        return self.before(node for node in self.nodes if op_name(node) == "matmul")

    @cached_property
    def after_product(self) -> set[Node]:
        return self.after(node for node in self.nodes if op_name(node) == "matmul")

    def users(self, node: Node) -> list[Node]:
        """The records that use `node`, looking through transposes and reshapes that have no name."""
        direct = dict.fromkeys(user for user, _ in self.consumers[node])
        return [
            end
            for user in direct
            for end in (self.users(user) if is_view(user) and not user.name else [user])
        ]

    def in_order(self, claims: Iterable[Claim]) -> list[Claim]:
        """As a person derives them: from the loss back, with a layer's parameters after its dZ."""
        depth: dict[Node, int] = {}
        for node in reversed(self.nodes):
            depth[node] = max((depth[user] + 1 for user, _ in self.consumers[node]), default=0)

        position = {name: i for i, name in enumerate(self.run.named)}

        def place(claim: Claim) -> tuple[float, bool, int]:
            node = self.node_of[claim.name]
            if node.op is not None:
                return -node.seq, False, -position[claim.name]
            if users := [user for user, _ in self.consumers[node]]:
                node = self.end_of_layer(max(users, key=depth.__getitem__))
            return -node.seq, True, position[claim.name]

        return sorted(claims, key=place)

    def end_of_layer(self, node: Node) -> Node:
        """From a use of a parameter, forward to the end of the `W @ x + b` that it is part of."""
        while node.name is None and len(self.consumers[node]) == 1:
            user = self.consumers[node][0][0]
            if not (is_view(node) or op_name(user) in ("add", "subtract")):
                break
            node = user
        return node

    @cached_property
    def divisors(self) -> set[int]:
        """The whole numbers that the forward divides by, in a mean or otherwise."""
        found = []
        for node in self.nodes:
            name, inputs = op_name(node), inputs_of(node)
            if name in ("mean", "nll") and 0 not in node.shape:
                found.append(node.params.get("count") or inputs[0].size / math.prod(node.shape))
            elif name in ("divide", "multiply") and None in node.parents:
                number = inputs[node.parents.index(None)]
                if not np.ndim(number) and number:
                    found.append(abs(number) if name == "divide" else abs(1 / number))
        return {round(x) for x in found if 1.5 < x < 1e12 and abs(x - round(x)) < 1e-6 * x}

    @cached_property
    def counts(self) -> set[int]:
        """The numbers that could be the `m` of a 1/m."""
        return self.divisors | {side for node in self.nodes for side in node.shape if side > 1}

    @cached_property
    def seconds(self) -> float:
        """About how long one walk takes. Not a clock, so that reports do not vary with the machine."""
        sizes = [
            math.prod(node.shape)
            * (1 + inputs_of(node)[0].shape[-1] / 40 if op_name(node) == "matmul" else 1)
            for node in self.nodes
        ]
        return float(math.prod(self.outputs) * (2e-5 + sum(5e-6 + 2e-9 * size for size in sizes)))
