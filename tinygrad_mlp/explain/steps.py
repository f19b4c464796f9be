"""A tape in the steps that its author had in mind: `1 / (1 + exp(-z))` is one sigmoid, not four ops.

No spelling is listed anywhere. A part of the tape that depends on a single record is taken for a known
function if it gives that function's values, both as recorded and when replayed on other numbers.
"""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.core.op import Op, Value, named
from tinygrad_mlp.autograd.core.tape import Node
from tinygrad_mlp.autograd.records import ancestors, new_record, operands, replay, value_of
from tinygrad_mlp.explain.recorded import Run

_LONGEST_SPELLING = 24  # records
_ELEMENTWISE = [named(name) for name in ("sigmoid", "tanh", "relu", "softplus")]
_ALONG_AN_AXIS = [named("softmax"), named("log_softmax")]
_LOGSUMEXP, _NEGATIVE, _NLL, _LOG, _GETITEM = map(named, ("logsumexp", "negative", "nll", "log", "getitem"))

_EXP, _MULTIPLY, _SUBTRACT = map(named, ("exp", "multiply", "subtract"))

Screen = Callable[[Node, Node], bool]  # whether the region from one record to another may be a step
Step = Callable[[Callable[[Node], Node]], Node]  # builds its records, given each old record's new self


@dataclasses.dataclass(frozen=True)
class Region:
    """The records `inner`, which depend on `source` alone. The last of them is the region's result."""

    source: Node
    inner: list[Node]

    def replay(self, value: Value) -> list[Node]:
        """The same records, made again from a new leaf that holds `value`. The leaf comes first."""
        leaf = Node(None, (), {}, (), value)
        leaf.out = value

        def step(node: Any, made_from: list[Any]) -> Node:
            moved = [x if isinstance(x, Node) else self._moved(x, value) for x in made_from]
            return new_record(node.op, *moved, **node.params)

        return list(replay(self.inner, {self.source: leaf}, step).values())

    def _moved(self, constant: Any, value: Value) -> Any:
        """A mask such as `z > 0` is a constant on the tape, but has to follow `z`."""
        if getattr(constant, "shape", None) == value.shape and (constant.dtype == bool or np.ptp(constant)):
            for test in (np.greater, np.greater_equal, np.less, np.less_equal):
                if np.array_equal(constant, test(value_of(self.source), 0)):
                    return test(value, 0).astype(constant.dtype)
        return constant

    def computes(self, function: Callable[[Value], Value]) -> bool:
        """Whether the region is `function` of its source."""
        if not _same(function(self.source.out), self.inner[-1].out):
            return False
        shape = self.source.shape
        probe = np.random.default_rng(0).uniform(0.5, 2.5, shape) * np.resize([-1.0, 1.0], shape)
        try:
            return all(_same(function(k * probe), self.replay(k * probe)[-1].out) for k in (1, -1, 12, -12))
        except (ValueError, IndexError):  # its shapes depend on its values
            return False


def _same(a: Value, b: Value) -> bool:
    if a.shape != b.shape or not a.size or abs(a.flat[0] - b.flat[0]) > 1e-10 * (1 + abs(a.flat[0])):
        return False
    return bool(((np.abs(a - b) <= 1e-13 + 1e-11 * np.abs(a)) | (a == b)).all())


class Regions:
    """Finds the regions that end at a record, from each record's dominator: where all its paths back meet."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.dominator: dict[Node, Node | None] = {}
        for node in nodes:
            sources: set[Node | None] = {parent for parent in node.parents if parent is not None}
            for _ in range(_LONGEST_SPELLING):
                if len(sources) < 2 or None in sources:
                    break
                newest = max(filter(None, sources), key=lambda source: source.seq)
                sources = sources - {newest} | {self.dominator[newest]}
            plain = node.op is not None and node.op.kind != "opaque" and node.op.name != "matmul"
            self.dominator[node] = sources.pop() if len(sources) == 1 and plain else None

    def ending_at(self, node: Node, is_worth_a_look: Screen) -> list[Region]:
        """Largest first. None has a named record inside it, as that would lose its gradient."""
        regions = []
        source = self.dominator[node]
        for _ in range(_LONGEST_SPELLING):
            if source is None:
                break
            if is_worth_a_look(source, node):
                inner = _between(source, node)
                if len(inner) > _LONGEST_SPELLING or any(part.name for part in inner[:-1]):
                    break
                regions.append(Region(source, inner))
            source = self.dominator[source]
        return regions[::-1]


def _between(source: Node, result: Node) -> list[Node]:
    """The records after `source` up to `result`, in order. It stops once they are too many for a spelling."""
    found, stack = {result}, [result]
    while stack and len(found) <= _LONGEST_SPELLING:
        fresh = {parent for parent in stack.pop().parents if parent and parent is not source} - found
        found |= fresh
        stack += fresh
    return sorted(found, key=lambda node: node.seq)


def _axes(z: Node) -> list[tuple[int, ...]]:
    axes: list[tuple[int, ...]] = [(axis,) for axis in range(len(z.shape))]
    axes += [tuple(range(len(z.shape)))] if len(axes) > 1 else []
    return [axis for axis in axes if any(z.shape[i] > 1 for i in axis)]


def _known_functions(z: Node, result: Node) -> Iterator[tuple[Op, dict[str, Any]]]:
    if result.shape == z.shape:
        yield from ((op, {}) for op in _ELEMENTWISE)
        # The log of a softmax stays two steps, as it is on paper.
        along = _ALONG_AN_AXIS[:1] if result.op is _LOG else _ALONG_AN_AXIS
        yield from ((op, {"axis": axis}) for op in along for axis in _axes(z))
    else:
        keepdims = len(result.shape) == len(z.shape)
        yield from ((_LOGSUMEXP, {"axis": axis, "keepdims": keepdims}) for axis in _axes(z))


def _first_entries(z: Node) -> list[float]:
    """What the first entry of each known function of `z` is."""
    results = [op.forward(z.out) for op in _ELEMENTWISE] + [_ELEMENTWISE[0].forward(-value_of(z))]
    results += [op.forward(z.out, axis=axis) for op in _ALONG_AN_AXIS for axis in _axes(z)]
    results += [_LOGSUMEXP.forward(z.out, axis=axis, keepdims=False) for axis in _axes(z)]
    return [float(x.flat[0]) for x in results]


def _screen() -> Screen:
    """A test on one number, which spares nearly all regions of a long tape from being built and replayed."""
    first_entries = functools.cache(_first_entries)

    def is_worth_a_look(source: Node, result: Node) -> bool:
        if 0 in source.shape or 0 in result.shape or source.dtype.kind != "f":
            return False
        if not result.shape and source.op is _MULTIPLY and any(map(_is_log, source.parents)):
            return True
        x = value_of(result).item(0)
        room = 1e-10 * (1 + abs(x))
        return any(abs(x - y) <= room or x == y for y in first_entries(source))

    return is_worth_a_look


def _function_step(region: Region) -> Step | None:
    z, result = region.source, region.inner[-1]
    if 0 in z.shape or (len(region.inner) == 1 and len(result.parents) == 1):
        return None
    for op, params in _known_functions(z, result):
        if region.computes(lambda x: op.forward(x, **params)):  # noqa: B023  (called at once)
            return lambda new: new_record(op, new(z), **params)
    return None


def _mirrored_sigmoid_step(region: Region) -> Step | None:
    """`1 / (1 + exp(u))`, where the minus went into `u`, as in `exp(-W @ x - b)`."""
    sigmoid = _ELEMENTWISE[0]
    spelled_out = any(node.op is _EXP for node in region.inner) and len(region.inner) <= 3
    if spelled_out and region.computes(lambda u: sigmoid.forward(-u)):
        return lambda new: new_record(sigmoid, new_record(_NEGATIVE, new(region.source)))
    return None


def _cross_entropy_step(region: Region) -> Step | None:
    """`-Σ target log p / count`, however the sign, the sums and the division are arranged."""
    terms, result = region.source, region.inner[-1]
    if result.shape or terms.op is not _MULTIPLY or terms.name or 0 in terms.shape:
        return None
    logs, target = sorted(operands(terms), key=_is_log, reverse=True)
    if not _is_log(logs) or not logs.shape == getattr(target, "shape", None) == terms.shape:
        return None
    count = float(f"{-value_of(terms).size / region.replay(np.ones(terms.shape))[-1].out:.14g}")
    if not (0 < count < np.inf and region.computes(lambda x: x.sum() / -count)):
        return None
    return lambda new: new_record(_NLL, new(logs), new(target), count=int(count) if count % 1 == 0 else count)


def _is_log(x: Any) -> bool:
    return isinstance(x, Node) and x.op is not None and x.op.name in ("log", "log_softmax")


def _known_step(regions: list[Region]) -> Step | None:
    for recognise in (_function_step, _mirrored_sigmoid_step, _cross_entropy_step):
        for region in regions:
            if (step := recognise(region)) is not None:
                return step
    return None


def rewritten(run: Run, step_for: Callable[[list[Region]], Step | None], screen: Screen) -> Run:
    """A new tape, with the step that `step_for` finds among a record's regions in place of that record."""
    nodes = ancestors(run.ends)
    regions = Regions(nodes)
    new: dict[Any, Node] = {}
    slices: dict[tuple[Node | None, str], Node] = {}
    steps = {node for node in nodes if node.op in (*_ELEMENTWISE, *_ALONG_AN_AXIS)}
    uses = Counter(parent for node in nodes for parent in node.parents)

    def splits_a_step(region: Region) -> bool:
        """A step that is used elsewhere stays whole, and `1 - σ(z)` is not taken for `σ(-z)`."""
        result = region.inner[-1]
        if result.op is _SUBTRACT and result.parents[0] is None and result.parents[1] in steps:
            return True
        inside = [parent for node in region.inner for parent in node.parents]
        return any(node in steps and inside.count(node) < uses[node] for node in region.inner[:-1])

    def renewed(x: Any) -> Any:
        return new[x] if isinstance(x, Node) else x

    with np.errstate(all="ignore"):
        for node in nodes:
            step = step_for(
                [region for region in regions.ending_at(node, screen) if not splits_a_step(region)]
            )
            if node.op is _GETITEM and len(node.parents) == 1 and not node.name:
                # `exp(Z[i]) / exp(Z[i]).sum()` is a function of one row only if both are one record.
                twin = slices.setdefault((node.parents[0], repr(node.params)), node)
                if step is None and twin is not node:
                    new[node] = new[twin]
                    continue
            if step is None:
                new[node] = Node(node.op, node.inputs, node.params, [*map(renewed, node.parents)], node.out)
            else:
                new[node] = step(renewed)
                steps.add(node)
            # Later records saw the old value. Where `1 - a` cancels, even its last bit must be the same.
            new[node].name, new[node].out = node.name, node.out
    return run.moved_to(new)


def in_steps(run: Run, allowed: Callable[[Region], bool] = lambda region: True) -> Run:
    """The same run, with each sigmoid, tanh, relu, softplus, softmax, log_softmax, logsumexp and
    cross-entropy as one record of that op. Only the `allowed` regions are considered.

    >>> from tinygrad_mlp.explain.recorded import record
    >>> run = record(lambda z: np.sum(1 / (1 + np.exp(-z))), [np.array([0.5, -1.0])])
    >>> [node.op.name for node in in_steps(run).nodes if node.op]
    ['sigmoid', 'sum']
    """

    def step_for(regions: list[Region]) -> Step | None:
        return _known_step([region for region in regions if allowed(region)])

    # The second pass finds a cross-entropy whose log_softmax the first one found.
    return rewritten(rewritten(run, step_for, _screen()), step_for, _screen())
