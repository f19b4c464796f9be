"""The parts from which other backward passes are put together: values of `xp`, and wrappers around `pull`."""

from collections.abc import Callable, Container, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.autograd import ops, quick
from tinygrad_mlp.autograd.core.op import EachInput, Rules, Shape, Value, named
from tinygrad_mlp.autograd.core.runner import mode
from tinygrad_mlp.autograd.core.tape import Arrays, Node, Pull, Shares, pull
from tinygrad_mlp.autograd.core.tensor import wrap


class Quick(Arrays):
    sum = staticmethod(quick.total)
    broadcast_to = staticmethod(quick.broadcast_copy)


class Sparse(NamedTuple):
    """A share that is zero but for `g` at an index. Indexing in a loop would else make many whole arrays."""

    g: Any
    arrays: tuple[Any, ...]
    key: ops.Key
    shape: Shape
    dtype: np.dtype[Any]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return ops.scatter.forward(self.g, *self.arrays, key=self.key, shape=self.shape)


class Sparsely(Quick):
    @staticmethod
    def scatter(g: Any, *arrays: Any, key: ops.Key, shape: Shape) -> Any:
        share = Sparse(g, arrays, key, shape, g.dtype)
        return share if shape else share.__array__()


def sparse_adder() -> Callable[[Node, Value, Value], Value]:
    """The `add` for one walk, which knows sparse shares."""
    private: set[Node] = set()  # whose total nothing else refers to

    def add(node: Node, total: Value, share: Value) -> Value:
        if type(share) is not Sparse:
            return share if total is None else total + share
        if node not in private:
            private.add(node)
            return share.__array__() if total is None else total + share.__array__()
        ops.add_at(total, share.g, *share.arrays, key=share.key)
        return total

    return add


class Tensors:
    """Ops as themselves: a backward pass that can be differentiated again, or that another runner sees."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found = vars(self)[name] = named(name)
        return found

    @staticmethod
    def operand(value: Any, node: Node | None = None) -> Value:
        """A saved value as a Tensor at its place on the tape. A Python number stays one."""
        return mode.runner.plain(value) if type(value) is int or type(value) is float else wrap(value, node)

    def saved(self, node: Node) -> tuple[Value, Any]:
        assert node.inputs is not None
        return wrap(node.out, node), list(map(self.operand, node.inputs, node.parents))


ARRAYS, SPARSELY, TENSORS = Quick(), Sparsely(), Tensors()


def confined(pull: Pull, within: Container[Node | None]) -> Pull:
    """Work out no share for a record outside `within`."""

    def inside(node: Node, rules: Rules, position: int, *values: Any, **params: Any) -> Value:
        return rules[position](*values, **params) if node.parents[position] in within else None

    def step(node: Any, g: Value, rules: Rules | None = None) -> Shares:
        for parent in node.parents:
            if parent is not None and parent not in within:
                return pull(node, g, EachInput(partial(inside, node, rules or node.op.rules)))
        return pull(node, g, rules)

    return step


def replacing(pull: Pull, replaced: Mapping[Node, Rules]) -> Pull:
    """Give some records other rules."""
    return lambda node, g, rules=None: pull(node, g, replaced.get(node, rules))


PLAIN: Pull = partial(pull, ARRAYS)


def gradients(seeds: Mapping[Node, Value], keep: Container[Node], pull: Pull = PLAIN) -> dict[Node, Value]:
    """The gradients of the records in `keep` that the walk reaches. The tape is left as it is."""
    return {node: g for node, g in mode.runner.walk(seeds, pull) if node in keep}
