"""The faulty step as it should be, printed from the rules of the ops on the tape."""

import re
from collections.abc import Callable, Iterator
from functools import partial

from tinygrad_mlp.autograd.core.tape import Node
from tinygrad_mlp.autograd.errors import UnsupportedError
from tinygrad_mlp.autograd.records import value_of
from tinygrad_mlp.check.backward import is_view, op_name
from tinygrad_mlp.check.claims import Claim
from tinygrad_mlp.check.diagnosis.names import Names
from tinygrad_mlp.check.diagnosis.search import Change
from tinygrad_mlp.explain.printer import gradient_text

_LONGEST_LINE, _LONGEST_TAPE, _MOST_PATHS = 150, 400, 3


def right_line(names: Names, first: Claim, change: Change) -> str | None:
    """The most complete formula that fits on a line, for the input of the faulty step or else for `first`."""
    site = change.site
    factor = change.kind in ("scale", "sign")
    focus, step = names.backward.node_of[first.name], None
    in_the_total = site is not None and not site.x.shape and op_name(site.parent) == "add"
    if site and not site.is_penalty and not in_the_total and not (factor and first.intermediate):
        focus, step = names.here(site.parent), None if is_view(site.node) else names.here(site.node)
    for attempt in _Formula(names, focus).attempts(step, factor):
        try:
            line = attempt()
        except UnsupportedError:  # a custom op's rule is code that the tape cannot read
            continue
        if 0 < len(line) <= _LONGEST_LINE:
            return f"{line}  # {legend}" if (legend := names.legend(line)) else line
    return None


class _Formula:
    def __init__(self, names: Names, focus: Node) -> None:
        self.names, self.backward, self.focus = names, names.backward, focus
        self.users = self.backward.users(focus)
        label = names.of(focus)
        # Constants that the forward made from named values read better as it spelled them.
        spelled = {f"(1 - {name})": 1 - x for name, x in names.arrays.items() if x.dtype.kind in "fi"}
        spelled |= (
            {f"({label} > 0)": value_of(focus) > 0, f"({label} <= 0)": value_of(focus) <= 0}
            if focus.shape
            else {}
        )
        self.arrays = spelled | names.arrays

    def attempts(self, step: Node | None, factor: bool) -> Iterator[Callable[[], str]]:
        backward, users, root = self.backward, self.users, self.backward.run.root
        if step is not None and step not in users:  # an activation spelled in several records
            self.names.of(step)
            yield partial(self._line, self.focus, step)
        if (
            root
            and not backward.outputs
            and len(backward.nodes) <= _LONGEST_TAPE
            and len(users) <= _MOST_PATHS
        ):
            for user in users:
                self._name_operands(user)
            yield partial(self._from_the_loss if factor else self._from_given_names, root)
            for user in users:
                if user.shape and (user in backward.after_product or len(users) == 1):
                    layered = self.focus.op is None or op_name(user) == "matmul"
                    self.names.of(backward.end_of_layer(user) if layered else user)
            yield partial(self._line, self.focus, root)
        if users:
            yield partial(self._one_share, step if step in users and step else users[-1])

    def _name_operands(self, user: Node) -> None:
        for operand in user.parents if op_name(user) in ("matmul", "multiply") else ():
            if operand is not None and operand.shape:
                self.names.of(operand)

    def _line(self, node: Node, start: Node) -> str:
        return gradient_text(node, start, self.names.letters | self.names.given, self.arrays)

    def _from_given_names(self, root: Node) -> str:
        line = self._line(self.focus, root)
        return line if ", where" not in line and len(line) <= _LONGEST_LINE / 2 else ""

    def _from_the_loss(self, root: Node) -> str:
        """A factor sits in some earlier step, so this also shows those that the person skipped."""
        line, claimed = self._line(self.focus, root), self.backward.node_of.values()
        used = [n for n, name in self.names.given.items() if re.search(rf"= .*\bd{re.escape(name)}\b", line)]
        return "; ".join([*(self._line(node, root) for node in used if node not in claimed), line])

    def _one_share(self, user: Node) -> str:
        """One step alone, cut from the tape so that no other path to the focus is walked."""
        labels: dict[Node, str] = {}
        leaves: dict[Node, Node] = {}

        def cut(node: Node | None) -> Node | None:
            if node is None:
                return None
            if node is user or (is_view(node) and node not in self.names.given):
                return Node(node.op, node.inputs, node.params, [*map(cut, node.parents)], node.out)
            leaf = leaves.setdefault(node, Node(None, (), {}, (), node.out))
            leaf.out, labels[leaf] = node.out, self.names.of(node)
            return leaf

        step = cut(user)
        if step is None or self.focus not in leaves:  # a named view stands between them
            return ""
        line = gradient_text(leaves[self.focus], step, labels | {step: self.names.of(user)}, self.arrays)
        return line.replace(" = ", " += ", 1) if len(self.users) > 1 else line
