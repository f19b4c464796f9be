"""Search for arguments on which a gradient is wrong, and shrink them."""

import inspect
import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st

from tinygrad_mlp.autograd import tree
from tinygrad_mlp.autograd.core.op import REALS
from tinygrad_mlp.check.calls import Function, parameters_of
from tinygrad_mlp.check.comparison import SEARCH_SECONDS, checked_rate, examine
from tinygrad_mlp.check.layer import Layer
from tinygrad_mlp.check.pair import Pair
from tinygrad_mlp.check.report import Report
from tinygrad_mlp.explain.recorded import argument_names, with_arrays
from tinygrad_mlp.testing.regression import assignments, reference, regression_test
from tinygrad_mlp.testing.shrinking import Search
from tinygrad_mlp.testing.strategies import arrays, broadcastable_shapes, signature_shapes
from tinygrad_mlp.usercode.state import State

Domain = tuple[float, float]
Values = Callable[[tuple[int, ...]], st.SearchStrategy[Any]]

_WIDE = (-1000.0, 1000.0)  # past where exp overflows
_TINY = 1e-30  # below this, right formulas such as -a / b**2 underflow
_LONGEST_SIDE = 4


class _Case(NamedTuple):
    """Two functions, their arguments, and values for the parameters that they hold."""

    kind: type[Pair]
    functions: tuple[Function, Function]
    args: Sequence[Any]
    lr: float | None
    held: dict[str, Any]
    made_by: str = ""  # the call that made the object whose methods they are

    def pair(self) -> Pair:
        pair = self.kind(*self.functions, self.args, self.lr)
        pair.base |= self.held
        return pair

    def source(self) -> str:
        roles = ("forward", "backward") if self.kind is Layer else ("loss", "hand")
        setup = [f"model = {self.made_by}"] * bool(self.made_by) + assignments(self.pair(), self.held)
        call = "tm.compare_layer" if self.kind is Layer else "tm.compare"
        return regression_test(call, dict(zip(roles, self.functions, strict=True)), self.args, setup, self.lr)

    def checked(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the parameters that the person has gradients for."""
        pair = self.pair()
        rows = {row.name for row in examine(pair, seconds=0).rows}
        return {name: np.shape(e.value) for name, e in pair.entries.items() if f"d{name}" in rows}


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
    Search(partial(_as_loss, forward, vjp), source).run(inputs, examples)


def compare_vjp(forward: Function, vjp: Function, *inputs: Any) -> Report:
    """`compare` for a `forward` and its `vjp` at one point, with a `g` whose entries all differ.

    >>> compare_vjp(np.exp, lambda g, out, x: -g * out, [0.0, 1.0]).cause.kind
    'sign'
    """
    report = examine(_as_loss(forward, vjp, inputs), SEARCH_SECONDS)
    report.unchecked = []  # only `g` and `out`
    return report


def check_gradients(
    loss: Function,
    hand: Function,
    *args: Any,
    signature: str | None = None,
    domain: Domain | None = None,
    lr: float | None = None,
    examples: int = 100,
) -> None:
    """Search for arguments on which `compare(loss, hand, *args)` fails. A failure raises as in `check_vjp`.

    Give the arguments in one of three ways: as an example, whose arrays are drawn afresh from `domain` (by
    default (-3, 3)) if `hand` has a gradient for them; as strategies, one each or one for the whole tuple; or
    as a `signature` such as `"(m,n),(n)"`, which also searches the shapes. Parameters that the
    functions hold are drawn afresh too.

    >>> check_gradients(np.dot, lambda u, v: (v, u), signature="(n),(n)", examples=20)
    """
    __tracebackhide__ = True
    cases = _cases(_Case(Pair, (loss, hand), args, checked_rate(lr), {}), signature, _within(domain))
    Search(_Case.pair, _Case.source).run(cases, examples)


def check_layer(
    forward: Function,
    backward: Function | None = None,
    *inputs: Any,
    signature: str | None = None,
    domain: Domain | None = None,
    lr: float | None = None,
    examples: int = 100,
) -> None:
    """Search for inputs and parameters on which `compare_layer` fails. The rest is as for `check_gradients`.

    In place of the two functions, give a class with `forward` and `backward`, and a `signature`.
    Sizes that its constructor takes are searched too, and the signature may use their names.

    >>> class Scale:
    ...     def __init__(self, n):
    ...         self.w = np.ones(n)
    ...     def forward(self, x):
    ...         self.x = x
    ...         return x * self.w
    ...     def backward(self, dout):
    ...         self.dw = np.sum(dout * self.x, axis=0)
    ...         return dout * self.w
    >>> check_layer(Scale, signature="(m,n)", examples=10)
    """
    __tracebackhide__ = True
    if backward is not None:
        cases = _cases(
            _Case(Layer, (forward, backward), inputs, checked_rate(lr), {}), signature, _within(domain)
        )
    elif signature is None:
        raise TypeError('With a class, give the shapes of its inputs as a signature, such as "(m,n_in)".')
    else:
        cases = _layers(forward, signature, checked_rate(lr), _within(domain))
    Search(_Case.pair, _Case.source).run(cases, examples)


def _within(domain: Domain | None) -> Values:
    return partial(_values, domain=domain or REALS)


def _shapes(signature: str) -> st.SearchStrategy[tuple[tuple[int, ...], ...]]:
    return signature_shapes(signature if "->" in signature else f"{signature}->()", max_side=_LONGEST_SIDE)


def _cases(example: _Case, signature: str | None, values: Values) -> st.SearchStrategy[_Case]:
    args = with_arrays(tuple(example.args))
    leaves, structure = tree.flatten(args)
    if signature is not None and args:
        raise TypeError("Give either the arguments, as an example or as strategies, or their signature.")
    if signature is not None:
        drawn = _shapes(signature).flatmap(lambda shapes: st.tuples(*map(values, shapes)))
    elif len(args) == 1 and isinstance(args[0], st.SearchStrategy):
        drawn = args[0].map(lambda x: x if isinstance(x, tuple) else (x,))
    else:
        if not any(isinstance(leaf, st.SearchStrategy) for leaf in leaves):
            checked, entries = example.checked(), example.pair().arguments
            leaves = [values(checked[e.name]) if e.name in checked else e.value for e in entries]
        parts = [leaf if isinstance(leaf, st.SearchStrategy) else st.just(leaf) for leaf in leaves]
        drawn = st.tuples(*parts).map(partial(tree.unflatten, structure))
    return drawn.map(lambda args: example._replace(args=args)).flatmap(_with_held(values))


def _with_held(values: Values) -> Callable[[_Case], st.SearchStrategy[_Case]]:
    """Also draw the parameters that the functions hold. The first case that runs shows which those are."""
    known: dict[Any, dict[str, tuple[int, ...]]] = {}

    def draw(case: _Case) -> st.SearchStrategy[_Case]:
        if (key := tuple(map(id, case.functions))) not in known:
            try:
                known[key] = {
                    name: shape for name, shape in case.checked().items() if name in case.pair().held
                }
            except Exception:  # the search will come upon it, and tell
                return st.just(case)
        held = st.fixed_dictionaries({name: values(shape) for name, shape in known[key].items()})
        return held.map(lambda drawn: case._replace(held={name: x[()] for name, x in drawn.items()}))

    return draw


def _layers(make: Function, signature: str, lr: float | None, values: Values) -> st.SearchStrategy[_Case]:
    needed = [p.name for p in parameters_of(make) or () if p.default is p.empty]
    names = re.findall(r"\w+", signature.partition("->")[0])

    @cache
    def made(*sizes: int) -> tuple[Function, Function]:
        state = State({})  # drawing its weights must not move the person's generators
        try:
            layer = make(*sizes)
        finally:
            state.restore()
        return layer.forward if hasattr(layer, "forward") else layer, layer.backward

    @st.composite
    def case(draw: st.DrawFn) -> _Case:
        shapes = draw(_shapes(signature))
        known = dict(zip(names, (side for shape in shapes for side in shape), strict=True))
        sizes = [known.get(name) or draw(st.integers(1, _LONGEST_SIDE)) for name in needed]
        call = f"{reference(make, 'make')}({', '.join(map(str, sizes))})"
        return _Case(Layer, made(*sizes), [draw(values(shape)) for shape in shapes], lr, {}, call)

    return case().flatmap(_with_held(values))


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


def _as_loss(forward: Function, vjp: Function, inputs: Sequence[Any]) -> Pair:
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
    return Pair(loss, hand, (*inputs, weights))
