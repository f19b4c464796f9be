"""Known mistakes. Each function looks at one site and yields the wrong rules that a person might use there.

To add one, write such a function and list it in `MISTAKES`. Where two explain the same numbers, the earlier
wins.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.array.backward import ARRAYS
from tinygrad_mlp.autograd.core.op import named
from tinygrad_mlp.autograd.core.tape import Node
from tinygrad_mlp.autograd.records import value_of
from tinygrad_mlp.check.backward import Edge, Share, op_name
from tinygrad_mlp.check.claims import Array
from tinygrad_mlp.check.diagnosis.factors import factor_in_words
from tinygrad_mlp.check.diagnosis.sites import ACTIVATIONS, Fitted, Site, Slip, nothing, unchanged

Slips = Iterator[Slip | Fitted]

_OTHER_GRADIENT = "the gradient of {used} was used in place of that of {out} for d{x}"


def _rule_of(name: str, out: Array | None, z: Array, **params: Any) -> Share:
    """The rule of another op, at `z` and with `out` taken for its result."""
    op = named(name)
    assert op.rules is not None
    rule, result = op.rules[0], op.forward(z, **params) if out is None else out
    return lambda g: rule(ARRAYS, g, result, z, **params)


def _times(factor: Any, rule: Share = unchanged) -> Share:
    return lambda g: factor * rule(g)


def _factor(s: Site, simple: bool) -> Slips:
    def words(t: float, whole: bool) -> tuple[str, str] | None:
        if abs(t - 1) < 1e-9:
            return None
        subject = "{dx}" if whole or len(s.paths) == 1 else "the share of d{x} that comes through the {step}"
        if not whole and s.is_penalty:
            subject = "the regulariser's gradient"
            if t in (2, 0.5):
                return "missing-path", f"{subject} was {'doubled' if t == 2 else 'halved'}"
        if t == 0 and subject == "{dx}" and not s.x.shape and op_name(s.parent) == "add":
            return (
                "missing-path",
                "the earlier terms of the loss were lost, as when = stands for += in a loop",
            )
        if t == 0:
            return "missing-path", f"{subject} was {'lost, or set to 0' if subject == '{dx}' else 'left out'}"
        return factor_in_words(subject, t, s.scene.backward.divisors)

    # Any error in a single number is some factor, so an odd one means something only on many numbers.
    if simple or np.count_nonzero(s.scene.gradients[s.parent] if s.scene.gradients else s.x) > 2:
        if s.leads and len(s.paths) > 1:
            yield Fitted("whole", lambda t: s.on_arrival(_times(t)), partial(words, whole=True), simple)
        yield Fitted("factor", lambda t: _times(t, s.right), partial(words, whole=False), simple)


def simple_factor(s: Site) -> Slips:
    """A path dropped, a sign lost, 1/m missing or doubled: a factor that is a simple fraction."""
    return _factor(s, simple=True)


def any_factor(s: Site) -> Slips:
    return _factor(s, simple=False)


def constant_forgotten(s: Site) -> Slips:
    if s.step in ("multiply", "divide") and s.node.parents[s.other_position] is None and not np.ndim(s.other):
        step = f"the {'multiplication' if s.step == 'multiply' else 'division'} by {{other}}"
        yield Slip("scale", f"{step} was left out going backward", unchanged)
        yield Slip("scale", f"{step} was made twice going backward", lambda g: s.right(s.right(g)))
        yield Slip("scale", f"{step} was inverted going backward", lambda g: g / s.right(np.ones(g.shape)))


def overwritten(s: Site) -> Slips:
    if len(s.paths) > 1:
        text = "{x} has several uses and only one was followed back, as when = stands for +="
        others = {path.edge: nothing for path in s.paths if path.edge != s.edge}
        place = [path.edge for path in s.paths].index(s.edge)
        if place < 2 or place >= len(s.paths) - 2:
            yield Slip("missing-path", text, others, key="last" if place == len(s.paths) - 1 else place)
    if s.step == "getitem" and len(s.inputs) > 1:
        write = partial(ARRAYS.setitem, np.zeros(s.x.shape))
        text = "an index that occurs twice got only one share: d{x}[i] += g does not add up, np.add.at does"
        yield Slip("missing-path", text, lambda g: write(g, *s.inputs[1:], **s.node.params))


def wrong_slope(s: Site) -> Slips:
    if not s.is_curve or s.out.shape != s.x.shape:
        return
    slip = partial(Slip, "activation" if s.is_activation else "derivative")

    def at(z: Array) -> Share:
        return s.rule_at(s.applied_to(z), {s.position: z})

    yield slip("the {step}'s derivative was left out", unchanged)
    yield slip(
        "the {step}'s derivative was taken at its output, {prime}({out}), instead of at {x}", at(s.out)
    )
    yield slip(
        "the {step}'s derivative was written with its input {x} where its output {out} belongs",
        s.rule_at(s.x),
    )
    yield slip("the {step}'s derivative was applied twice", lambda g: s.right(s.right(g)))
    yield slip("the {step} itself was used in place of its derivative", _times(s.out))
    yield slip("the gradient was multiplied by {x} in place of the {step}'s derivative", _times(s.x))
    yield slip("the gradient was divided by the {step}'s derivative", lambda g: g / s.right(np.ones(g.shape)))
    yield slip(
        "the {step}'s derivative was turned round, as 1 - slope or a reversed mask", lambda g: g - s.right(g)
    )
    if len(slopes := np.unique(s.right(np.ones(s.out.shape)))) == 2:
        yield slip("the {step}'s two slopes were exchanged", lambda g: slopes.sum() * g - s.right(g))
    yield slip("the {step}'s derivative was taken at the gradient instead of at {x}", lambda g: at(g)(g))
    yield slip("the {step} was applied to the gradient", s.applied_to)
    yield slip(
        "the {step}'s derivative was added to the gradient, not multiplied",
        lambda g: g + s.right(np.ones(g.shape)),
    )


def another_function(s: Site) -> Slips:
    is_clip = s.step in ("maximum", "minimum") and not s.is_activation
    if not s.is_curve or s.out.shape != s.x.shape or is_clip:
        return
    slip = partial(Slip, "activation" if s.is_activation else "derivative")
    readings = [
        ("", None, s.x),
        (", written with {out},", s.out, s.x),
        (", at {out},", None, s.out),
        (", written with {x},", s.x, s.x),
    ]
    for (how, out, z), name in itertools.product(readings, ACTIVATIONS):
        if name != s.step:
            yield slip(f"the derivative of a {name}{how} was used for the {{step}}", _rule_of(name, out, z))
    if s.step == "power" and s.position == 0:
        yield slip("the exponent was not lowered by 1", _times(s.other * s.out))
        yield slip("the power was differentiated as a square", _times(s.other * s.x))
    if s.is_activation or s.step == "absolute":
        yield slip("the sign of {x} was used as the {step}'s derivative", _times(np.sign(s.x)))


def garbled_formula(s: Site) -> Slips:
    """`a (1 + a)`, `1 - a`, `(1 - a)²` and their like, for a slope that is a quadratic in the output."""
    if s.step not in ("sigmoid", "tanh"):
        return
    for c in [*itertools.product((0, 1, -1), repeat=3), (1, -2, 1)]:
        for name, a in (("{out}", s.out), ("{x}", s.x)) if any(c[1:]) else ():
            signs = {1: " + ", -1: " - ", -2: " - 2 "}
            terms = "".join(
                signs[k] + power for k, power in zip(c, ("1", name, f"{name}²"), strict=True) if k
            )
            text = f"the {{step}}'s derivative was taken to be {terms.lstrip(' +')}"
            yield Slip("activation", text, _times(c[0] + c[1] * a + c[2] * a * a))


def _softmax_slips(P: Array, axis: tuple[int, ...]) -> Iterator[tuple[str, Share]]:
    """Wrong ways from the gradient of the probabilities to that of the scores."""
    right, diagonal = _rule_of("softmax", P, P, axis=axis), _rule_of("sigmoid", P, P)
    yield "only the diagonal of the softmax's Jacobian, P (1 - P), was used", diagonal
    yield (
        "the softmax's Jacobian was applied again, to P - Y, which already holds it",
        lambda g: right(right(g)),
    )
    yield (
        "P - Y, which already holds the softmax's Jacobian, was multiplied by P (1 - P)",
        lambda g: diagonal(right(g)),
    )
    yield "the softmax's Jacobian was left out", unchanged
    yield (
        "the diagonal of the softmax's Jacobian has the wrong sign, -P (1 - P)",
        lambda g: right(g) - 2 * diagonal(g),
    )
    yield (
        "the diagonal of the softmax's Jacobian is P + P² in place of P - P²",
        lambda g: right(g) + 2 * g * P * P,
    )
    yield "the softmax's Jacobian has +P_i P_j off its diagonal", lambda g: 2 * diagonal(g) - right(g)
    yield "the softmax's Jacobian lacks its term -P Pᵀ", _times(P)
    yield (
        "the softmax's Jacobian lacks its term diag(P), as when P stands for P - Y",
        lambda g: right(g) - g * P,
    )
    yield (
        "the softmax's Jacobian is diag(P) + P Pᵀ in place of diag(P) - P Pᵀ",
        lambda g: 2 * g * P - right(g),
    )
    yield "the diagonal of the softmax's Jacobian is P in place of P (1 - P)", lambda g: right(g) + g * P * P
    yield (
        "the softmax's Jacobian has -P Pᵀ subtracted from diag(P (1 - P)), so P² counts twice",
        lambda g: right(g) - g * P * P,
    )
    yield "the sum in the softmax's rule lacks its weights P", lambda g: P * (g - g.sum(axis, keepdims=True))
    for other in {*((i,) for i in range(P.ndim)), tuple(range(P.ndim))} - {axis}:
        yield (
            f"the sum in the softmax's rule runs over axis {other} in place of {axis}",
            _rule_of("softmax", P, P, axis=other),
        )

    def flipped(entries: list[tuple[int, int]], g: Array) -> Any:
        share, p, upstream = (np.moveaxis(x, axis[0], 0) for x in (np.array(right(g)), P, g))
        for i, j in entries:
            share[i] += 2 * p[i] * p[j] * upstream[j]
        return np.moveaxis(share, 0, axis[0])

    pairs = list(itertools.permutations(range(min(P.shape[axis[0]], 6)), 2))
    for entries in [[pair] for pair in pairs] + [[(i, j), (j, i)] for i, j in pairs if i < j]:
        which = "in one entry" if len(entries) == 1 else "in both entries"
        classes = "classes {} and {}, counted from 0".format(*sorted(entries[0]))
        yield f"the softmax's Jacobian has +P_i P_j {which} for {classes}", partial(flipped, entries)


def wrong_softmax(s: Site) -> Slips:
    """Also where the tape never holds P: in a log_softmax, a logsumexp, or a bare sum of exponentials."""
    spelled = s.step == "sum" and op_name(s.parent) == "exp"
    if not (
        s.step in ("softmax", "log_softmax") or ((spelled or s.step == "logsumexp") and s.scene.gradients)
    ):
        return
    axis, scores = s.node.params["axis"], s.parent.parents[0] if spelled else s.parent
    P = ARRAYS.softmax(value_of(scores), axis=axis)
    # A person sends no gradient to the maximum that was subtracted, as the right one would be 0.
    shifted = scores and op_name(scores) == "subtract" and scores.parents[1] in s.scene.maxima
    shift: dict[Edge, Share] = {(scores, 1): nothing} if scores and shifted else {}

    def share(rule: Share, g: Array) -> Any:
        if s.step == "softmax":
            return rule(g)
        if s.step == "log_softmax":  # the gradient of P is that of log P, over P
            return rule(np.where(g == 0, 0, g / P))
        # What reaches the scores by other paths is the gradient of log P.
        direct, slope = s.scene.gradients[s.parent] - s.right(g), s.x if spelled else 1
        return rule(np.where(np.abs(direct) < 1e-14 * np.abs(g), 0, direct * slope / P)) / slope - direct

    for number, (text, rule) in enumerate(_softmax_slips(P, axis) if axis else ()):
        yield Slip("softmax", text, {s.edge: partial(share, rule)} | shift, key=number)


def _forgetting(s: Site) -> str | None:
    """Words for ignoring the step, if it is a dropout mask, a gate, a weight or a clip."""
    if s.step in ("maximum", "minimum"):
        return "the clipping of {x} was ignored going backward"
    if s.step not in ("where", "gate", "multiply", "divide") or not np.ndim(s.other) or s.is_curve:
        return None
    if len(np.unique(s.other)) <= 2:
        return "{x} was masked by {other} going forward, as in dropout, but its gradient was not"
    return "{x} went through the {step} with {other} going forward, but its gradient did not"


def factor_forgotten(s: Site) -> Slips:
    if text := _forgetting(s):
        yield Slip("missing-path", text, unchanged)
        if s.step == "multiply":
            yield Slip("missing-path", text, _times(np.max(s.other)), key="scale kept")


def forgotten_with_its_neighbour(s: Site) -> Slips:
    """Both steps of `a * mask / keep`, or of a clip."""
    if text := _forgetting(s):
        behind = [(s.parent, i) for i, parent in enumerate(s.parent.parents) if parent is not None]
        for side, edges in enumerate((behind, s.scene.backward.consumers[s.node])):
            if len(edges) == 1 and op_name(edges[0][0]) in (
                "multiply",
                "divide",
                "maximum",
                "minimum",
                "relu",
            ):
                yield Slip("missing-path", text, {s.edge: unchanged, edges[0]: unchanged}, key=side)


def factor_inverted(s: Site) -> Slips:
    if s.step == "multiply" and np.ndim(s.other) and len(np.unique(s.other)) == 2:
        yield Slip(
            "missing-path",
            "the mask, {other}, was reversed going backward",
            _times(np.max(s.other) * 1.0 - s.other),
        )
    if s.step == "divide" and s.position == 0 and np.ndim(s.other):
        yield Slip("derivative", "the gradient was multiplied by {other}, not divided", _times(s.other))


def wrong_transpose(s: Site) -> Slips:
    slip = partial(Slip, "transpose")
    if s.step == "matmul" and s.other.ndim > 1:
        other = s.other
        if other.shape == other.mT.shape:
            yield slip(
                "{other} was not transposed on the way back to {x}",
                s.rule_at(None, {1 - s.position: other.mT}),
            )
        for key, scrambled in enumerate((other.reshape(other.mT.shape).mT, other.mT.reshape(other.shape))):
            rule = s.rule_at(None, {1 - s.position: scrambled})
            yield slip("{other} was reshaped where it had to be transposed", rule, key=key)
        if s.x.ndim > 1:
            for key, (swap, flip_g, flip_other) in enumerate(itertools.product((False, True), repeat=3)):
                rule = partial(_product, other.mT if flip_other else other, swap, flip_g, s.x.shape)
                yield slip(
                    "the product that gives d{x} has its operands transposed or in the wrong order",
                    rule,
                    key=key,
                )
    if s.step == "matmul" and s.x.ndim > 1 and s.x.shape == s.x.mT.shape:
        yield slip("the product that gives d{x} is transposed", lambda g: s.right(g).mT)
    if s.step in ("transpose", "getitem", "cumsum") and s.out.shape == s.x.shape:
        yield slip("the {step} was applied again going backward, where it had to be undone", s.applied_to)
    if s.step in ("transpose", "getitem", "cumsum") and s.out.size == s.x.size:
        yield slip("the {step} was not undone going backward", lambda g: g.reshape(s.x.shape))
    if s.step == "reshape" and s.out.ndim + s.x.ndim > 2:
        yield slip("the gradient was reshaped in Fortran order", lambda g: g.reshape(s.x.shape, order="F"))
        yield slip("the gradient was transposed before it was reshaped", lambda g: g.T.reshape(s.x.shape))
    if s.step == "concatenate":
        axis, size = s.node.params["axis"], s.x.shape[s.node.params["axis"]]
        start = s.out.shape[axis] - s.node.params["ends"][s.position + 1]
        yield Slip(
            "wrong-operand",
            "{x} got the wrong slice of the joined gradient",
            lambda g: g.take(range(start, start + size), axis),
        )


def _product(other: Array, swap: bool, flip: bool, shape: tuple[int, ...], g: Array) -> Array:
    g = g.mT if flip else g
    product: Array = other @ g if swap else g @ other
    if product.shape != shape:
        raise ValueError("This product does not have the shape of the input.")
    return product


def tie_counted_twice(s: Site) -> Slips:
    text = "every tied entry of the {step} got the whole gradient, so a tie counts more than once"
    if s.step in ("max", "min"):
        yield Slip("tie", text, _times(s.x == s.op.forward(s.x, axis=s.node.params["axis"], keepdims=True)))
    if s.step in ("maximum", "minimum") and None not in s.node.parents:
        yield Slip("tie", text, {(s.node, i): _times(x == s.out) for i, x in enumerate(s.inputs)})


def wrong_reduction(s: Site) -> Slips:
    if s.step in ("max", "min"):
        slip = partial(Slip, "derivative")
        yield slip("all but the chosen entry got the {step}'s gradient", lambda g: g - s.right(g))
        yield slip("every entry got the {step}'s gradient, not only the chosen one", unchanged)
        yield slip("the {step}'s gradient was spread evenly, as for a mean", _times(s.out.size / s.x.size))
    if (
        s.op.kind == "reduce"
        and s.x.ndim == 2
        and len(s.node.params["axis"]) == 1
        and len(set(s.x.shape)) == 1
    ):
        yield Slip(
            "axis", "the gradient of the {step} was spread along the wrong axis", lambda g: s.right(g.T)
        )
    if s.is_elementwise and s.x.size < s.out.size and s.out.ndim == 2 and s.parent.op is not None:
        text = "the gradient of {x} was summed over the wrong axis"
        if len(set(s.out.shape)) == 1:
            yield Slip("axis", text, lambda g: (s.right(g) + np.zeros(g.shape)).T)
        yield Slip(
            "axis",
            "the gradient of {x} was summed over everything",
            lambda g: np.full(s.x.shape, s.right(g).sum()),
        )


def one_example(s: Site) -> Slips:
    """A loop over the batch that overwrites where it should add."""
    if s.step == "matmul" or (s.is_elementwise and s.x.size < s.out.size):
        for axis, (index, which) in itertools.product(range(s.out.ndim), ((-1, "last"), (0, "first"))):
            if s.out.shape[axis] > 1:
                only = np.zeros(s.out.shape)
                only.swapaxes(0, axis)[index] = 1
                text = f"d{{x}} holds only the {which} example's share, not the sum over the batch"
                yield Slip("missing-path", text, partial(lambda only, g: s.right(g * only), only), key=axis)


def updated_too_early(s: Site) -> Slips:
    weight, viewed = s.other_before_views() if s.step in ("matmul", "multiply") else (None, unchanged)
    if isinstance(weight, Node) and weight.op is None and s.scene.gradients:
        step = viewed(s.scene.gradients[weight])
        yield Fitted(
            "update",
            lambda rate: s.rule_at(None, {s.other_position: s.other - rate * step}),
            lambda rate: (
                "wrong-operand",
                f"{{other}} was updated, with a step of {rate:.4g}, before backprop had used it",
            ),
            simple=False,
        )


def wrong_value(s: Site) -> Slips:
    """The right rule, reading another layer's or another time step's value."""
    slip = partial(Slip, "wrong-operand")
    if s.is_curve or s.step in ("softmax", "log_softmax"):
        text = "the {step}'s derivative was computed from {used} in place of {x} or {out}"
        for place, used in s.scene.look_alikes(s.x.shape, s.node):
            z = value_of(used) * 1.0
            own = s.is_activation and s.node in getattr(used, "parents", ())  # its own output, after dropout
            for reading, out in enumerate((z, s.applied_to(z))):
                rule = s.rule_at(out, {s.position: z})
                yield Slip(
                    "activation" if own else "wrong-operand", text, rule, key=(place, reading), used=used
                )
    if s.step in ("matmul", "multiply", "divide", "where") and np.ndim(s.other):
        due, viewed = s.other_before_views()
        text = "{used} was used in place of {other} for d{x}"
        for flip in (False, True)[: len(due.shape)]:
            for place, used in s.scene.look_alikes(due.shape[::-1] if flip else due.shape, s.node):
                value = viewed(value_of(used).T if flip else value_of(used))
                if not np.array_equal(value, s.other) and (s.step != "where" or value.dtype == bool):
                    yield slip(text, s.rule_at(None, {s.other_position: value}), key=(place, flip), used=used)


def wrong_gradient(s: Site) -> Slips:
    """The right rule, fed something other than the gradient of its own result."""
    if s.op.kind == "reduce" or not s.out.shape:
        return

    def fed(value: Array) -> Share:
        return lambda g: s.right(value)

    for place, used in s.scene.look_alikes(s.out.shape, s.node):
        if not isinstance(used, np.ndarray) and used in s.scene.gradients:
            yield Slip("wrong-operand", _OTHER_GRADIENT, fed(s.scene.gradients[used]), key=place, used=used)
    yield Slip("wrong-operand", "{out} itself was used in place of its gradient", fed(s.out))
    if s.is_curve:
        yield Slip(
            "missing-path",
            "the {step}'s derivative was not multiplied by the gradient from above",
            fed(np.ones(s.out.shape)),
        )


def slope_bypassed(s: Site) -> Slips:
    """`W.T @ dA` for `W.T @ dZ` in a recurrence, where each dA already holds the later steps' error."""
    edges = s.scene.backward.consumers[s.scene.backward.end_of_layer(s.node)] if s.step == "matmul" else []
    if len(edges) == 1 and (curve := Site(s.scene, edges[0])).is_curve:

        def noting(g: Array) -> Any:
            s.scene.arrived[curve.node] = g
            return curve.right(g)

        rules = {curve.edge: noting, s.edge: lambda g: s.right(s.scene.arrived[curve.node])}
        yield Slip("wrong-operand", _OTHER_GRADIENT, rules, used=curve.node)


def extra_slope(s: Site) -> Slips:
    """A derivative of a step that is not there, as when a loop treats the last layer like the rest."""
    if not (s.leads and op_name(s.parent) in ("add", "matmul") and s.x.shape):
        return
    for name, out in itertools.product(ACTIVATIONS[:3], (None, s.x)):
        text = f"the gradient of {{x}} was multiplied by a {name}'s derivative that does not belong there"
        yield Slip("activation", text, s.on_arrival(_rule_of(name, out, s.x)), key=out is None)


def another_loss(s: Site) -> Slips:
    """The textbook derivative of a loss that the forward does not use, given to the network's output."""
    if not s.leads or s.parent in s.scene.before_product or s.parent not in s.scene.after_product:
        return
    z = s.x
    for _, Y in s.scene.look_alikes(z.shape, s.node):
        if not isinstance(Y, np.ndarray):
            continue
        slopes = {
            ("activation", "{x} - Y was used for d{x}, with no sigmoid or softmax applied to {x}"): z - Y
        }
        if op_name(s.parent) in ("sigmoid", "softmax"):
            likelihood = (Y * z).sum(s.parent.params.get("axis", ()), keepdims=True)
            losses = {
                "a squared error": z - Y,
                "-Σ y log P": -(Y / z),
                "-log Σ y P": -(Y / likelihood),
                "a binary cross-entropy": (z - Y) / (z * (1 - z)),
            }
            slopes = {
                ("loss", f"the derivative of {name} was used, and that is not this loss"): slope
                for name, slope in losses.items()
            }
        else:
            outputs = [ARRAYS.sigmoid(z), *(ARRAYS.softmax(z, axis=(axis,)) for axis in range(z.ndim))]
            for number, P in enumerate(outputs):
                how = f"a softmax along axis {number - 1}" if number else "a sigmoid"
                slopes[
                    "loss", f"P - Y, with P {how}, was used for d{{x}}, and that is not this loss's gradient"
                ] = P - Y
        for words, slope in slopes.items():
            yield Fitted(words[1], partial(s.arriving, 0, slope), partial(_if_positive, words))


def _if_positive(words: tuple[str, str], t: float) -> tuple[str, str] | None:
    return words if t > 0 else None


def extra_penalty(s: Site) -> Slips:
    """Weight decay in the gradient but not in the loss, or L1's gradient for L2's."""

    def words(name: str, t: float) -> tuple[str, str]:
        return "missing-path", f"d{{x}} has a term {t:.4g} * {name} that the loss does not have"

    if s.leads and s.parent.op is None and s.scene.gradients:
        for name, term in (("{x}", s.x), ("sign({x})", np.sign(s.x))):
            rules = partial(s.arriving, s.scene.gradients[s.parent], term)
            yield Fitted(name, rules, partial(words, name), simple=False)
    if s.is_penalty and s.is_curve:
        for name, slope in (("L1", np.sign(s.x)), ("L2", s.x)):
            yield Slip(
                "derivative", f"the regulariser was differentiated as an {name} penalty", _times(slope)
            )


def added_guard(s: Site) -> Slips:
    if s.step == "log":
        for guard in (*(10.0**-k for k in range(3, 13)), float(np.finfo(np.float32).eps)):
            text = (
                f"the logarithm's derivative divides by {{x}} + {guard:.0e}, and the loss has no such epsilon"
            )
            yield Slip("epsilon", text, s.rule_at(None, {0: s.x + guard}))


MISTAKES: list[Callable[[Site], Slips]] = [
    tie_counted_twice,
    factor_forgotten,
    simple_factor,
    constant_forgotten,
    wrong_softmax,
    wrong_slope,
    forgotten_with_its_neighbour,
    overwritten,
    wrong_transpose,
    wrong_reduction,
    another_function,
    updated_too_early,
    extra_slope,
    wrong_value,
    wrong_gradient,
    slope_bypassed,
    factor_inverted,
    one_example,
    another_loss,
    garbled_formula,
    added_guard,
    extra_penalty,
    any_factor,
]
