"""What to call the values on a tape."""

import re
from collections import deque
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.core.tape import Node
from tinygrad_mlp.check.backward import Backward, is_view, op_name
from tinygrad_mlp.check.diagnosis.sites import ACTIVATIONS

_STEPS = {
    "nll": "cross-entropy", "add": "sum", "subtract": "difference", "multiply": "product",
    "divide": "quotient", "matmul": "matrix product", "getitem": "indexing",
}  # fmt: skip
_LETTERS = {"softmax": "p", "log_softmax": "logp", "add": "z", "matmul": "z"} | dict.fromkeys(
    ACTIVATIONS, "a"
)


def step_name(node: Node) -> str:
    return _STEPS.get(op_name(node), op_name(node))


class Names:
    """The person's names for records and arrays, and letters for the records that they did not name."""

    def __init__(self, backward: Backward) -> None:
        self.backward, run = backward, backward.run
        self.given = {node: name for name, node in reversed(run.named.items())}
        self.arrays = {e.name: np.asarray(e.value) for e in run.entries if getattr(e.value, "shape", ())}
        self.letters: dict[Node, str] = {}  # or the variables that held them
        self._taken = {*run.named, *(entry.name for entry in run.entries)}
        self._taken |= {origin.name for origin in run.origins.values()}
        self._explained: set[Node] = set()
        self._by_value = {id(node.out): node for node in backward.nodes}

    def here(self, node: Node) -> Node:
        """The record on this tape for one on any form of it, past unnamed transposes and reshapes."""
        node = self.backward.run.named.get(node.name or "") or self._by_value.get(id(node.out), node)
        known = self.given.keys() | self.backward.run.origins.keys()
        while node not in known and is_view(node) and node.parents[0] is not None:
            node = node.parents[0]
        return node

    def of(self, x: Any) -> str:
        if not isinstance(x, Node):
            same = (name for name, a in self.arrays.items() if np.array_equal(a, x) or np.array_equal(a.T, x))
            return next(same, f"an array of shape {np.shape(x)}" if np.ndim(x) else f"{x:.6g}")
        node = self.here(x)
        origin = self.backward.run.origins.get(node)
        if (
            node not in self.given
            and origin
            and origin.name not in [*self.given.values(), *self.letters.values()]
        ):
            self.letters[node] = origin.name
            self._explained.add(node)
        if node not in self.given and node not in self.letters:
            letter = _LETTERS.get(op_name(node), "u")
            while letter in self._taken:
                letter += "_"
            self._taken.add(letter)
            self.letters[node] = letter
        return self.given.get(node) or self.letters[node]

    def line_of(self, node: Node) -> str:
        """The person's statement that computes a record, if that is known."""
        origins = self.backward.run.origins
        later = [self.here(node), *(user for user in self.backward.users(self.here(node)))]
        statement = next((origins[x].statement for x in later if x in origins), None)
        return "" if statement is None else f"line {statement.line}: {' '.join(statement.text.split()):.80}"

    def legend(self, text: str) -> str:
        """What the letters in `text` stand for, leaving out those explained before."""
        words = set(re.findall(r"\w+", text))
        used = [
            n
            for n, letter in self.letters.items()
            if {letter, f"d{letter}"} & words and n not in self._explained
        ]
        self._explained.update(used)
        places = {node: self._place(node) for node in sorted(used, key=lambda node: node.seq)}
        meanings = [
            f"{self.letters[node]} is {'a later one' if place in list(places.values())[:i] else place}"
            for i, (node, place) in enumerate(places.items())
        ]
        constants = sorted(word for word in words - self._taken if re.fullmatch(r"c\d+", word))
        meanings += [f"{', '.join(constants)}: constant in the forward"] if constants else []
        return "; ".join(meanings)

    def _place(self, node: Node) -> str:
        queue, seen = deque([node]), {node}
        while queue and queue[0] not in self.given:
            behind = [parent for parent in queue.popleft().parents if parent and parent not in seen]
            seen.update(behind)
            queue += behind
        link = "with" if queue and queue[0] in node.parents and len(node.parents) > 1 else "after"
        return f"the {step_name(node)}" + (f" {link} {self.given[queue[0]]}" if queue else "")
