"""Search for arguments on which a gradient is wrong, and shrink them."""

import inspect
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from random import Random
from typing import Any

import numpy as np
from hypothesis import HealthCheck, find, settings
from hypothesis import strategies as st
from hypothesis.errors import NoSuchExample

from tinygrad_mlp.autograd import tree
from tinygrad_mlp.autograd.core.op import REALS
from tinygrad_mlp.check.comparison import compare, examine
from tinygrad_mlp.check.pair import Function, copied
from tinygrad_mlp.check.report import Cause, Report
from tinygrad_mlp.check.rounding import HARMLESS_ERROR, largest
from tinygrad_mlp.explain.recorded import argument_names, entries_of_call, split_result, with_arrays
from tinygrad_mlp.testing.regression import regression_test
from tinygrad_mlp.testing.strategies import arrays, broadcastable_shapes, signature_shapes

Domain = tuple[float, float]
Case = tuple[Function, Function, Sequence[Any]]  # a loss, its hand gradients and their arguments

_WIDE = (-1000.0, 1000.0)  # past where exp overflows
_TINY = 1e-30  # below this, right formulas such as -a / b**2 underflow
_FEWEST_TELLING = 5


def check_vjp(
    forward: Function,
    vjp: Function,
    signature: str | None = None,
    domain: Domain | None = None,
    *,
    examples: int = 200,
) -> None:
    """Search for inputs on which `vjp(g, out, *inputs)` is not the derivative of `forward(*inputs)`.

    The two are as for `custom_op`. Without a `signature` such as `"(m,n),(n,p)->(m,p)"` the op is
    elementwise and its inputs broadcast. Inputs lie in `domain`, by default (-1000, 1000); those on which
    `forward` is not finite are passed over. A failure raises AssertionError with the diagnosis and a
    regression test.

    >>> check_vjp(np.sin, lambda g, out, x: g * np.cos(x), examples=20)
    """
    __tracebackhide__ = True
    shapes = (
        broadcastable_shapes(_count_inputs(forward, vjp))
        if signature is None
        else signature_shapes(signature)
    )
    inputs = shapes.flatmap(lambda drawn: st.tuples(*(_values(shape, domain or _WIDE) for shape in drawn)))
    source = partial(regression_test, "tm.testing.compare_vjp", {"forward": forward, "vjp": vjp})
    _Search(partial(_as_loss, forward, vjp), partial(compare_vjp, forward, vjp), source).run(inputs, examples)


def compare_vjp(forward: Function, vjp: Function, *inputs: Any) -> Report:
    """`compare` for a `forward` and its `vjp` at one point, with a `g` whose entries all differ.

    >>> compare_vjp(np.exp, lambda g, out, x: -g * out, [0.0, 1.0]).cause.kind
    'sign'
    """
    loss, hand, args = _as_loss(forward, vjp, inputs)
    report = compare(loss, hand, *args)
    report.unchecked = []  # only `g` and `out`
    if report.cause and report.cause.kind == "missing-path" and report.right == "dout = g":
        report.cause, report.right = Cause("missing-path", "the derivative was not multiplied by g."), None
    return report


def check_gradients(
    loss: Function,
    hand: Function,
    *args: Any,
    signature: str | None = None,
    domain: Domain | None = None,
    examples: int = 100,
) -> None:
    """Search for arguments on which `compare(loss, hand, *args)` fails. A failure raises as in `check_vjp`.

    Give the arguments in one of three ways: as an example, whose arrays are drawn afresh from `domain` (by
    default (-3, 3)) if `hand` has a gradient for them; as strategies, one each or one for the whole tuple; or
    as a `signature` such as `"(m,n),(n)"`, which also searches the shapes.

    >>> check_gradients(np.dot, lambda u, v: (v, u), signature="(n),(n)", examples=20)
    """
    __tracebackhide__ = True
    if (signature is None) == (not args):
        raise TypeError("Give either the arguments, as an example or as strategies, or their signature.")
    values = partial(_values, domain=domain or REALS)
    if signature is not None:
        shapes = signature_shapes(signature if "->" in signature else f"{signature}->()")
        drawn = shapes.flatmap(lambda drawn: st.tuples(*map(values, drawn)))
    elif len(args) == 1 and isinstance(args[0], st.SearchStrategy):
        drawn = args[0].map(lambda x: x if isinstance(x, tuple) else (x,))
    else:
        leaves, structure = tree.flatten(args := with_arrays(args))
        if not any(isinstance(leaf, st.SearchStrategy) for leaf in leaves):
            checked = {row.name for row in examine(loss, hand, args, seconds=0).rows}
            leaves = [
                values(np.shape(e.value)) if f"d{e.name}" in checked else e.value
                for e in entries_of_call(loss, args)
            ]
        parts = [leaf if isinstance(leaf, st.SearchStrategy) else st.just(leaf) for leaf in leaves]
        drawn = st.tuples(*parts).map(partial(tree.unflatten, structure))
    source = partial(regression_test, "tm.compare", {"loss": loss, "hand": hand})
    _Search(lambda args: (loss, hand, args), partial(compare, loss, hand), source).run(drawn, examples)


def _values(shape: tuple[int, ...], domain: Domain) -> st.SearchStrategy[Any]:
    def rounded(x: Any) -> Any:
        return np.where(np.abs(x) < _TINY, np.clip(0.0, *domain), x)

    return arrays(shape, domain=domain).map(rounded)


def _count_inputs(forward: Function, vjp: Function) -> int:
    if isinstance(forward, np.ufunc):
        return forward.nin
    for function, others in ((vjp, 2), (forward, 0)):
        parameters = inspect.signature(function).parameters.values()
        if all(p.kind is not p.VAR_POSITIONAL for p in parameters):
            count = sum(p.default is p.empty and p.kind is not p.VAR_KEYWORD for p in parameters) - others
            if count < 1:
                raise TypeError("Expected forward(*inputs) and vjp(g, out, *inputs), with an input or more.")
            return count
    raise TypeError('Both functions take *args. Count their inputs with a signature, such as "(n),(n)->(n)".')


def _as_loss(forward: Function, vjp: Function, inputs: Sequence[Any]) -> Case:
    """`Σ g forward(*inputs)`, whose gradients are what `vjp` should return."""
    inputs = [
        np.array(x, x.dtype if isinstance(x, np.ndarray) and x.dtype.kind == "f" else float) for x in inputs
    ]
    names = argument_names(vjp, len(inputs) + 2)[2:]
    with np.errstate(all="ignore"):
        out = np.array(forward(*map(np.copy, inputs)))
    steps = np.arange(out.size).reshape(out.shape)
    weights = np.array((1.5 + steps / 4) * (-1) ** steps, out.dtype if out.dtype.kind == "f" else float)

    def loss(*args: Any) -> Any:
        out = forward(*args[:-1])
        return np.sum(args[-1] * out), {"out": out}

    def hand(*args: Any) -> Any:
        *inputs, g = args
        grads = vjp(g, np.array(forward(*map(np.copy, inputs))), *inputs)
        grads = grads if isinstance(grads, tuple | list) else (grads,)
        if len(grads) != len(inputs):
            raise ValueError(f"The vjp gave {len(grads)} gradients for {len(inputs)} inputs.")
        return (*(np.zeros_like(x) if dx is None else dx for x, dx in zip(inputs, grads, strict=True)), None)

    named = [*names, "g"] if "g" not in names else [*names, "g_"]
    vars(loss)["__signature__"] = inspect.Signature(
        [inspect.Parameter(n, inspect.Parameter.POSITIONAL_ONLY) for n in named]
    )
    return loss, hand, (*inputs, weights)


class _Search:
    """From drawn arguments, `case` makes what is to be compared, `compare` the report and `source` a test."""

    def __init__(
        self,
        case: Callable[[Any], Case],
        compare: Callable[..., Report],
        source: Callable[[Sequence[Any]], str],
    ) -> None:
        self.case, self.compare, self.source = case, compare, source
        self.seen: Counter[str] = Counter()
        self.obstacle = "the forward was not finite"
        self.richest: tuple[tuple[bool, int], Any] = ((False, -1), None)

    def run(self, arguments: st.SearchStrategy[Any], examples: int) -> None:
        __tracebackhide__ = True
        quiet = settings(
            max_examples=examples, database=None, deadline=None, suppress_health_check=list(HealthCheck)
        )
        smallest = None
        for outcome in ("fail", "raised"):  # wrong numbers first, as only they can be diagnosed
            if smallest is None and (outcome == "fail" or outcome in self.seen):
                with suppress(NoSuchExample), np.errstate(all="ignore"):
                    smallest = find(
                        arguments, partial(self._ends_in, outcome), settings=quiet, random=Random(0)
                    )
        if smallest is not None:
            raise AssertionError(self._message(smallest))
        if self.seen["pass"] < min(_FEWEST_TELLING, examples):
            raise AssertionError(
                f"Only {self.seen['pass']} of the drawn inputs could be checked. On others, {self.obstacle}. "
                "Give a domain or a signature that suits the function."
            )

    def _ends_in(self, wanted: str, drawn: Any) -> bool:
        outcome = self._outcome(drawn)
        self.seen[outcome] += 1
        return outcome == wanted

    def _outcome(self, drawn: Any) -> str:
        try:
            loss, hand, args = self.case(drawn)
            if not np.isfinite(with_arrays(split_result(loss(*copied(args)))[0])).all():
                return "skipped"
        except Exception as error:  # outside the forward's domain, as a singular matrix is
            self.obstacle = f"the forward raised {error!r}"
            return "skipped"
        try:
            report = examine(loss, hand, args, seconds=0)
            if report.verdict == "fail" and max(row.error for row in report.rows) <= HARMLESS_ERROR:
                report = self.compare(*drawn)  # only the diagnosis can tell whether so little is harmless
        except Exception:  # shown in the message, once the inputs have shrunk
            return "raised"
        if report.verdict == "inconclusive":
            self.obstacle = " ".join(["the verdict was inconclusive.", *report.notes]).rstrip(".")
        if report.verdict == "fail":
            row = next(row for row in report.rows if row.verdict == "fail")
            ordinary = bool(np.isfinite(row.hand).all()) and largest(row.auto) < 1e6
            self.richest = max(
                self.richest, ((ordinary, len(np.unique(row.auto))), drawn), key=lambda pair: pair[0]
            )
        return report.verdict

    def _message(self, smallest: Any) -> str:
        try:
            report = self.compare(*smallest)
            cause, finding = report.cause, str(report)
        except Exception as error:
            cause, finding = None, "".join(traceback.format_exception(error, limit=-1)).rstrip()
        parts = ["A gradient is wrong. On the smallest inputs found:", finding]
        # A few round numbers fit many stories, so a more varied failure may know better.
        varied = self.richest[1] and self.compare(*self.richest[1])
        if varied and varied.cause and varied.cause != cause:
            table = "\n\n".join(finding.split("\n\n")[:2])
            parts[1:] = [table, "On more varied inputs, which tell mistakes apart better:", str(varied)]
        return "\n\n".join([*parts, "Regression test:", self.source(smallest)])
