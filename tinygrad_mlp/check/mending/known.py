"""The values that a right backprop passes through, to recognise the person's by."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tinygrad_mlp.autograd.core.tape import Node
from tinygrad_mlp.check.backward import Backward, inputs_of, op_name, own_rule
from tinygrad_mlp.check.claims import Array
from tinygrad_mlp.check.diagnosis.curves import with_curves
from tinygrad_mlp.check.diagnosis.sites import ACTIVATIONS
from tinygrad_mlp.check.truth import Truth
from tinygrad_mlp.explain.recorded import Run
from tinygrad_mlp.explain.steps import in_steps

ERROR, DELTA = "err", "delta"
_SHARE = "a share"  # in place of a name
_LONGEST_TAPE = 2000  # records whose shares, values and slopes are kept as well


class Match(NamedTuple):
    """A value is `factor` times the known one of this number, which belongs to the variables `names`."""

    number: int
    factor: float
    names: frozenset[str]
    is_a_share: bool  # and no whole gradient
    is_transposed: bool

    @property
    def is_scaled(self) -> bool:
        """Other than by a sign."""
        return abs(abs(self.factor) - 1) > 1e-6


class Table:
    """Arrays, to be found again at any scale, and also transposed. Single numbers, only at `scales`."""

    def __init__(self, named: list[tuple[Array, str]], scales: Sequence[float] = (1,)) -> None:
        by_size: dict[int, list[tuple[Array, str, bool]]] = defaultdict(list)
        for x, name in named:
            if x.size > 1 and np.isfinite(x).all() and np.ptp(x * 1.0) > 0:
                layouts = [x, x.T] if sum(side > 1 for side in x.shape) > 1 else [x]
                by_size[x.size] += [(layout.ravel() * 1.0, name, layout is not x) for layout in layouts]
        singles = [(x.item(), name) for x, name in named if x.size == 1 and x.item() % 0.5]
        self._singles = [(k, name) for k in scales for _, name in singles]
        values = np.array([x for x, _ in singles], float)
        telling = np.where(np.round(2 / values, 9) % 1, values, np.nan)  # a multiple of 1/m is just a number
        self._scaled = np.concatenate([values if k == 1 else k * telling for k in scales])
        self._entries, self._count = by_size, len(singles)
        self._lengths = {
            size: np.linalg.norm([x for x, *_ in rows], axis=1) for size, rows in by_size.items()
        }
        self.rows = {
            size: np.nan_to_num(np.array([x for x, *_ in rows]) / self._lengths[size][:, None])
            for size, rows in by_size.items()
        }

    def match(self, x: Array) -> Match | None:
        if x.size == 1:
            return self._match_of_a_number(x.item())
        if x.size not in self.rows:
            return None
        x = x.ravel() * 1.0
        along = self.rows[x.size] @ x
        found = np.flatnonzero(np.abs(along) > (1 - 1e-9) * np.sqrt(x @ x))
        if not found.size:
            return None
        factors = along[found] / self._lengths[x.size][found]
        _, labels, transposed = zip(*(self._entries[x.size][i] for i in found), strict=True)
        names = frozenset(labels)
        return Match(
            int(found[0]),
            float(factors[np.abs(factors - 1).argmin()]),
            names - {"", _SHARE},
            names == {_SHARE},
            all(transposed),
        )

    def _match_of_a_number(self, x: float) -> Match | None:
        equal = np.flatnonzero(np.abs(self._scaled - x) < 1e-9 * abs(x))
        if not equal.size:
            return None
        factor = self._singles[equal[0]][0]
        names = frozenset(name for k, name in (self._singles[i] for i in equal) if k == factor)
        return Match(int(equal[0]) % self._count, factor, names - {"", _SHARE}, False, False)


class Known:
    """The true `gradients` of every step and its shares of them, the forward's `values`, and the `slopes` of
    its activations. Without a tape, only the parameters' gradients are known."""

    def __init__(self, truth: Truth) -> None:
        run = truth.run if truth.value.size == 1 else None
        self.rate = truth.pair.lr
        self.is_complete = run is not None and len(run.nodes) <= _LONGEST_TAPE
        found = [(g, name) for name, g in truth.gradients(truth.claims)[0].items()]
        whole = run if self.is_complete else None
        steps = whole and in_steps(whole)
        found += _gradients(run, self.is_complete) if run else []
        self.steps = Backward(steps, []) if steps else None
        # People turn the sign, and leave a 2 or a 1/m out or put it in.
        counts = [1, *sorted(self.steps.divisors if self.steps else ())[:4]]
        self._scales = list(dict.fromkeys(k * m for m in counts for k in (1, -1, 0.5, -0.5, 2, -2)))
        self.gradients = Table(found + (_around_activations(steps) if steps else []), self._scales)
        operands = {id(x): x for node in (whole.nodes if whole else ()) for x in [node.out, *inputs_of(node)]}
        self.values = Table(
            [(np.asarray(x), "") for x in operands.values() if isinstance(x, np.ndarray | np.floating)]
        )
        self.slopes = Table(_slopes(steps) if steps else [])

    @cached_property
    def with_curves(self) -> Backward | None:
        """`steps`, in which a function such as a leaky relu is one step too."""
        return Backward(with_curves(self.steps.run) or self.steps.run, []) if self.steps else None

    @cached_property
    def _numbered(self) -> tuple[list[Node], Table]:
        nodes = self.with_curves.nodes if self.with_curves else []
        pulled = self.with_curves.pull({}, nodes) if self.with_curves else {}
        return nodes, Table([(pulled[node], str(i)) for i, node in enumerate(nodes)], self._scales)

    def records_with(self, gradient: Array) -> list[Node]:
        """Those of `with_curves` whose gradient it is, at any scale, in forward order."""
        nodes, table = self._numbered
        match = table.match(gradient)
        return [nodes[i] for i in sorted(map(int, match.names if match else ()))]

    def is_a_slope(self, x: Array) -> bool:
        return is_exact(self.slopes.match(x))

    def is_a_value(self, x: Array) -> bool:
        return is_exact(self.values.match(x))


def is_exact(match: Match | None) -> bool:
    return match is not None and match.factor > 0 and not match.is_scaled


def _gradients(run: Run, with_shares: bool) -> list[tuple[Array, str]]:
    backward = Backward(run, [])
    pulled = backward.pull({}, run.nodes)
    found = [(g, run.origins[node].name if node in run.origins else "") for node, g in pulled.items()]
    for node, edges in backward.consumers.items() if with_shares else ():
        for edge in edges:
            kind = getattr(edge[0].op, "kind", "")
            if (len(edges) > 1 and kind != "reduce") or (
                kind == "elementwise" and node.shape != edge[0].shape
            ):
                share = own_rule(edge, pulled[edge[0]])
                found += [(share, _SHARE)] if isinstance(share, np.ndarray) else []
    return found


def _around_activations(run: Run) -> list[tuple[Array, str]]:
    """Its output's gradient is called an error, and its input's a delta or by the output's name."""
    edges = [(node, node.parents[0]) for node in run.nodes if op_name(node) in ACTIVATIONS]
    pulled = Backward(run, []).pull({}, [node for edge in edges for node in edge if node])
    kept = [(pulled[z], run.origins[a].name) for a, z in edges if z and a in run.origins]
    return kept + [(pulled[a], ERROR) for a, _ in edges] + [(pulled[z], DELTA) for _, z in edges if z]


def _slopes(run: Run) -> list[tuple[Array, str]]:
    nodes = [node for form in (run, with_curves(run)) if form for node in form.nodes]
    curves = [node for node in nodes if op_name(node) in (*ACTIVATIONS, "function", "maximum", "where")]
    edges = [(node, i) for node in curves for i, parent in enumerate(node.parents) if parent is not None]
    slopes = [
        (np.asarray(own_rule(edge, np.ones(edge[0].shape))), inputs_of(edge[0])[edge[1]]) for edge in edges
    ]
    return [(slope, "") for slope, x in slopes if not np.allclose(slope, 2 * x)]  # `W * W` is no activation
