"""Edits that put in something that is not there. They are many more than the repairs."""

import ast
import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from tinygrad_mlp.check.mending.holes import Change, Changes, Hole
from tinygrad_mlp.check.mending.parentheses import held
from tinygrad_mlp.check.mending.scope import ACTIVATION, Scope, once_for_a_scope
from tinygrad_mlp.check.spelling import OUTPUT, as_a_target, spelling
from tinygrad_mlp.check.updates import is_a_step

_SIDES = [(0, 1), (1, 2), (2, 3), (0,), (1,), (2,), (3,)]  # where a kernel's rows and columns may be
_DERIVATIVE = re.compile(r"^d|prime|deriv|grad|back|slope|_d$|_$", re.IGNORECASE)


def missing_scale(h: Hole) -> Changes:
    if not h.is_product or isinstance(h.node, ast.Constant) or h.value.dtype == bool:  # type: ignore[union-attr]
        return
    # A sum or a product of the whole is the same number, and people write the factor outside.
    depth = 0 if h.above is None and not isinstance(h.node, ast.Subscript) else 0.15
    text, lacks = h.as_factor, "`{old}` lacks "
    yield Change(f"-{text}", 1.1 + depth, "sign", "`{old}` has the wrong sign")
    yield Change(f"2 * {text}", 1.25 + depth, "scale", lacks + "a factor 2")
    yield Change(f"{text} / 2", 1.3 + depth, "scale", lacks + "a factor 1/2")
    if h.is_in_an_exponent:
        return
    for name, count in h.scope.counts.items():
        cost = depth + 0.1 * (count == 2) + 0.1 * ("shape" in name or ".size" in name)
        yield Change(f"{text} / {name}", 1.2 + cost, "scale", lacks + f"the division by `{name}`")
        yield Change(f"{text} * {name}", 1.75 + cost, "scale", lacks + f"the factor `{name}`")
        yield Change(f"2 * {text} / {name}", 1.7 + cost, "scale", lacks + f"the factor `2 / {name}`")
    rates = [*h.scope.written, h.scope.known.rate if is_a_step(h.site.tree) and not h.scope.rates else None]
    for rate in filter(None, dict.fromkeys(rates)) if h.above is None or h.above.above is None else ():
        yield Change(f"{rate} * {text}", 1.5 + depth, "scale", lacks + f"the factor `{rate}`")
    for name, x in h.scope.scalars.items():
        kind = "missing-path" if h.scope.known.gradients.match(np.asarray(x)) else "scale"  # it came in
        cost = 1.55 - 0.45 * _is_the_rate(h, name) + depth
        yield Change(f"{name} * {text}", cost, kind, lacks + f"the factor `{name}`")
        yield Change(f"{text} / {name}", 1.6 + depth, "scale", lacks + f"the division by `{name}`")


def _is_the_rate(h: Hole, name: str) -> bool:
    tree, target = h.site.tree, h.site.target
    reads_its_target = target is not None and h.site.source(target) in h.site.source(tree.value)
    return name in h.scope.rates and (is_a_step(tree) or reads_its_target)


def missing_scales(h: Hole) -> Changes:
    if h.is_product and not isinstance(h.node, ast.Constant) and (h.above is None or h.above.above is None):
        for name in h.scope.scalars:
            yield Change(f"-{name} * {h.as_factor}", 2, "scale", f"`{{old}}` lacks the factor `-{name}`")
        for factor, sign in itertools.product(h.scope.factors, "/*"):
            yield Change(f"{h.as_factor} {sign} {factor}", 1.8, "scale", f"`{{old}}` lacks `{sign} {factor}`")
        numbers = dict.fromkeys(["2", *h.scope.scalars, *h.scope.counts])
        for (a, b), sign in itertools.product(itertools.permutations(list(numbers)[:10], 2), "*/"):
            yield Change(
                f"{a} {sign} {b} * {h.as_factor}",
                2.4,
                "scale",
                f"`{{old}}` lacks the factor `{a} {sign} {b}`",
            )


@once_for_a_scope
def slopes_at(scope: Scope, name: str) -> list[tuple[str, float]]:
    """Derivatives of an activation, written with the variable `name`: those that the forward has, if it is
    known, and the person's own."""
    can_tell = scope.values[name].size in scope.known.slopes.rows if name in scope.values else False

    def may_be_one(text: str) -> bool:
        x = scope.numbers(text)
        return x is not None and (scope.known.is_a_slope(x) or x.min() == x.max())

    return [
        (text, cost)
        for text, cost in _usual_slopes(scope, name)
        if not can_tell
        or text == f"(1 - {name})"
        or _DERIVATIVE.search(text.partition("(")[0])
        or may_be_one(text)
    ]


def _usual_slopes(scope: Scope, name: str) -> Iterator[tuple[str, float]]:
    derivatives = [
        function for function in scope.functions if _DERIVATIVE.search(function.rpartition(".")[2])
    ]
    for function, parameters in scope.functions.items():
        if sum(p.default is p.empty for p in parameters) == 1:
            yield f"{function}({name})", 0 if function in derivatives else 0.4
            if re.search("sig|logistic", function) and function not in derivatives:
                dearer = 1.5 if OUTPUT.fullmatch(name) or name == "y" else 0.1 if derivatives else -0.5
                yield f"{function}({name}) * (1 - {function}({name}))", dearer
            yield from ((f"{function}({name}, {p.name}=True)", 0) for p in parameters if p.default is False)
        elif function in derivatives and sum(p.default is p.empty for p in parameters) == 2:
            yield from ((f"{function}({name}, {setting})", 0) for setting in scope.settings)
            yield from ((f"{function}({setting}, {name})", 0) for setting in scope.settings)
    yield f"({name} > 0)", 0.05
    yield scope.times(name, f"(1 - {name})"), 0.1
    yield f"(1 - {scope.squared(name)})", 0.1
    yield f"(1 - {name})", 0.15
    for leak in scope.leaks:
        yield f"{scope.np}where({name} > 0, 1, {leak})", 0.3
    yield f"(1 - {name} ** 2) / 2", 0.3  # of a bipolar sigmoid
    yield f"{scope.np}where({name} > 0, 1, {scope.np}exp({name}))", 0.4
    yield f"{scope.np}where({name} > 0, 1, {name} + 1)", 0.4
    yield f"(1 - {scope.np}tanh({name}) ** 2)", 0.2
    for function in ("exp", "cos", "sign"):
        yield f"{scope.np}{function}({name})", 0.5


def missing_factor(h: Hole) -> Changes:
    if not (h.is_product or h.is_only_turned):
        return
    depth = 0 if h.above is None else 0.15
    for name, x in h.scope.arrays.items() if len(h.room) == 2 else ():
        if x.shape == h.room[:1]:
            yield Change(
                f"{h.as_factor} * {name}[:, None]",
                2.3 + depth,
                "missing-path",
                f"`{{old}}` lacks the factor `{name}`",
            )
    for name, x in h.fitting().items():
        cost, lacks = 2 + depth + 0.1 * (x.shape != h.room), "`{old}` lacks the factor `%s`"
        is_a_path = len(np.unique(x)) <= 2 < x.size or h.scope.known.gradients.match(
            x
        )  # a mask, or what came in
        yield Change(
            h.scope.times(h.as_factor, name),
            cost + 0.1,
            "missing-path" if is_a_path else "derivative",
            lacks % name,
        )
        yield Change(
            f"{h.as_factor} / {name}", cost + 0.3, "derivative", f"`{{old}}` is not divided by `{name}`"
        )
        for power in (
            (f"{name} ** 2", f"{name} ** 3", f"{h.scope.np}sqrt({name})") if x.dtype.kind == "f" else ()
        ):
            yield Change(
                f"{h.as_factor} / {power}", cost + 0.6, "derivative", f"`{{old}}` is not divided by `{power}`"
            )
        for slope, dearer in slopes_at(h.scope, name) if x.dtype.kind == "f" else ():
            words = f"the activation's derivative, `{slope}`, was left out"
            yield Change(h.scope.times(h.as_factor, slope), cost + dearer, "activation", words)


def missing_term(h: Hole) -> Changes:
    if not h.is_number or isinstance(h.parent, ast.Attribute):
        return
    text, lacks = held(h.text), "`{old}` lacks the term `%s`"
    depth = 0 if h.above is None else 0.1 if h.is_product else 0.25
    yield Change(f"1 - {text}", 2, "derivative")
    yield Change(f"{text} ** 2", 2, "derivative")
    for new in (f"{text} - 1", f"{text} + 1", f"1 / {text}", f"-1 / {text}", f"{text} > 0"):
        yield Change(new, 2.3, "derivative")
    for name in () if np.ndim(h.value) or h.is_in_an_exponent else h.scope.scalars:  # type: ignore[arg-type]
        yield Change(f"{name} / {text}", 2.1, "scale", f"`{{old}}` was written for `{name} / {{old}}`")
    for name in h.fitting():
        for new in (f"{text} - {name}", f"{text} + {name}", f"{name} - {text}"):
            yield Change(
                new,
                2.15 + depth + 0.1 * new.startswith(name) + 0.4 * (name in h.text),
                "missing-path",
                lacks % name,
            )
    for name, x in h.fitting().items() if h.is_product else ():
        for axis, kind in itertools.product(range(x.ndim), ("mean", "sum")) if x.ndim > 1 else ():
            term = f"{name}.{kind}(axis={axis}{', keepdims=True' * bool(axis)})"
            yield Change(f"{text} - {term}", 2.8, "missing-path", lacks % term)
    for epsilon in h.scope.epsilons if h.above is not None else ():
        yield Change(
            f"{text} + {epsilon}", 2, "epsilon", f"`{{old}}` lacks the forward's epsilon, `{epsilon}`"
        )
    for term, cost in _penalties(h) if h.is_product or h.value.ndim else ():  # type: ignore[union-attr]
        yield Change(
            f"{text} + {term}", cost + 2 * depth + 0.4 * (not h.is_product), "missing-path", lacks % term
        )


def _penalties(h: Hole) -> Iterator[tuple[str, float]]:
    rates = [
        name
        for name, x in h.scope.scalars.items()
        if x and (isinstance(x, float) or re.search("la|reg|beta", name))
    ]
    alike = [name for name, x in h.fitting().items() if x.shape == h.room]
    for rate, name in itertools.product(rates, alike):
        likely = 2.1 if re.search("reg|lam|lmb|l2|decay|alpha", rate, re.IGNORECASE) else 2.9
        yield f"{rate} * {name}", likely
        yield f"2 * {rate} * {name}", likely + 0.05
        yield f"{rate} * {h.scope.np}sign({name})", likely + 0.3
        for count in list(h.scope.counts)[:3]:
            yield f"{rate} / {count} * {name}", likely + 0.1
            yield f"2 * {rate} / {count} * {name}", likely + 0.3


def missing_step(h: Hole) -> Changes:
    """Of a weight that is only handed on."""
    alike = [name for name, x in h.fitting().items() if x.shape == h.room] if h.above is None else []
    for rate, name, sign in itertools.product(h.scope.rates, alike if h.is_number else (), "-+"):
        words = f"`{{old}}` lacks its step, `{rate} * {name}`"
        yield Change(f"{held(h.text)} {sign} {rate} * {name}", 2.2, "missing-path", words)


def bias_left_out(h: Hole) -> Changes:
    """A penalty spares the biases, which many keep as the weights' first column or row."""
    is_scaled = h.above is not None and h.above.operator is ast.Mult
    if not is_scaled or h.operator or h.value is None or h.is_index:
        return
    text, numpy = held(h.text), h.scope.np
    spared = {
        "entry": (1, f"{numpy}r_[0, {text}[1:]]"),
        "column": (2, f"{numpy}c_[{numpy}zeros(len({text})), {text}[:, 1:]]"),
        "row": (2, f"{numpy}vstack([0 * {text}[0], {text}[1:]])"),
    }
    for part, (ndim, new) in spared.items():
        if h.value.ndim == ndim:
            yield Change(
                new, 2, "missing-path", f"the first {part} of `{{old}}` does not belong in this term"
            )


def missing_call(h: Hole) -> Changes:
    if h.is_number and not isinstance(h.node, ast.Constant):
        single = [f for f, ps in h.scope.functions.items() if sum(p.default is p.empty for p in ps) == 1]
        library = [h.scope.np + name for name in ("tanh", "exp", "sqrt", "sign", "abs", "log")]
        if h.above is None and h.site.is_value:  # what a sum starts from
            yield Change(f"{h.scope.np}zeros_like({held(h.text)})", 1.9, "wrong-operand")
        for function in [*single, *library]:
            kind = "activation" if ACTIVATION.search(function) else "derivative"
            words = f"`{{old}}` was used where `{function}({{old}})` belongs"
            yield Change(f"{function}({held(h.text)})", 2 if function in single else 2.3, kind, words)


def variable_for_a_formula(h: Hole) -> Changes:
    for name, x in h.scope.arrays.items() if h.is_number and isinstance(h.node, ast.BinOp | ast.Call) else ():
        if x.shape == np.shape(h.value) and name not in h.text:  # type: ignore[arg-type]
            yield Change(name, 2.3, "wrong-operand", is_anew=True)


def variable_for_a_number(h: Hole) -> Changes:
    """An array where a constant stands, as `l2` for `12`; or the whole sum, where a number does."""
    if not h.is_number or np.ndim(h.value):  # type: ignore[arg-type]
        return
    for name, x in h.scope.arrays.items():
        if isinstance(h.node, ast.Constant) and h.above is not None and x.shape == h.room:
            yield Change(name, 2.1, "wrong-operand")
        if isinstance(h.node, ast.Name) and x.ndim == 1 and x.dtype.kind == "f":
            yield Change(f"{h.scope.np}sum({name})", 2.2, "wrong-operand")


def formula_from_elsewhere(h: Hole) -> Changes:
    """Backprop often works a value of the forward out again."""
    for text in h.scope.formulas if h.above is None and h.is_number else ():
        yield Change(text, 2.4, "derivative")


def missing_start(h: Hole) -> Changes:
    """At t = 0, `h[t - 1]` is the last state, and not the zeros before the first."""
    if isinstance(h.node, ast.Subscript) and h.is_number and (step := re.search(r"\[(\w+) ?- ?1\]$", h.text)):
        words = f"at {step[1]} = 0, `{{old}}` wraps round to the last one"
        yield Change(f"{h.text} * ({step[1]} > 0)", 1.9, "wrong-operand", words)


def missing_flip(h: Hole) -> Changes:
    """Of a convolution's kernel."""
    for axes in _SIDES if h.is_number and h.scope.convolves else ():
        if h.value is not None and h.value.ndim > max(1, *axes):
            new = f"{h.scope.np}flip({held(h.text)}, {axes if axes[1:] else axes[0]})"
            yield Change(new, 1.9 - 0.1 * len(axes), "transpose", "`{old}` was not flipped")


def other_slope(h: Hole) -> Changes:
    """Another activation's derivative in place of a whole factor, or of the last two of a product."""
    is_returned = h.above is None and isinstance(h.site.tree, ast.Return)
    is_a_factor = h.above is not None and h.above.operator is ast.Mult and isinstance(h.node, ast.Name)
    is_bare = isinstance(h.node, ast.Constant | ast.Name) and not (is_returned or h.text == "1")
    if not h.is_number or (is_bare and not (is_a_factor and h.scope.known.is_a_value(h.value))):  # type: ignore[arg-type]
        return
    if is_returned and isinstance(h.node, ast.Name) and h.in_a_slope:
        yield Change(f"{h.scope.np}ones_like({h.text})", 1.6, "activation")  # of a linear layer
    kept = [""]
    if h.operator is ast.Mult and isinstance(h.node.left, ast.BinOp) and isinstance(h.node.left.op, ast.Mult):
        kept.append(f"{h.part(h.node.left.left)} * ")
    for name, x in h.fitting().items():
        named = re.search(rf"(?<![\w.]){re.escape(name)}(?!\w)", h.text)
        for (slope, dearer), start in (
            itertools.product(slopes_at(h.scope, name), kept) if x.dtype.kind == "f" else ()
        ):
            yield Change(
                start + slope,
                2 + dearer + (0 if named else 0.4) + (0 if h.in_a_slope or start else 0.2),
                "activation",
            )


def other_loss(h: Hole) -> Changes:
    """The derivative of a cross-entropy where that of the squared error stands, or the other way round."""
    if not (h.is_product and isinstance(h.node, ast.BinOp | ast.UnaryOp)) or h.value is None:
        return
    alike = {name: x for name, x in h.scope.arrays.items() if x.shape == h.value.shape}
    used = [name for name in alike if re.search(rf"(?<![\w.]){re.escape(name)}(?![\w.])", h.text)]
    targets = [name for name in used if as_a_target(name.rpartition(".")[2]) > 0]
    outputs = [name for name in used if name not in targets and np.all(np.abs(alike[name] - 0.5) <= 0.5)]
    # A `dZ = A - Y` may be meant to hold the last activation's slope, and a `dA` is not.
    is_of_the_output = h.above is None and any(map(OUTPUT.fullmatch, spelling((h.site.name,)).stems))
    is_of_the_output |= h.above is None and isinstance(h.site.tree, ast.Return)  # of a loss's own method
    for y, p in itertools.product(targets, outputs):
        usual = [f"({p} - {y}) / ({p} * (1 - {p}))", f"-({y} / {p})", f"{p} - {y}"]
        is_one = any(np.allclose(np.abs(h.scope.value(text)), np.abs(h.value)) for text in usual)
        yield from (Change(new, 1.2 if is_one and is_of_the_output else 2.2, "loss") for new in usual)


def softmax_rule(h: Hole) -> Changes:
    """The whole Jacobian of a softmax, where its diagonal or nothing stood."""
    if not h.is_product or h.value is None or not h.value.ndim:
        return
    alike = [name for name, x in h.scope.arrays.items() if x.shape == h.value.shape and x.dtype.kind == "f"]
    for p, axis in itertools.product(alike, range(h.value.ndim)):
        if np.allclose(h.scope.arrays[p].sum(axis), 1) and h.value.shape[axis] > 1:
            diagonal = p in h.text
            words = "only the diagonal of the softmax's Jacobian was used, in `{old}`"
            for g in [*(name for name in alike if name in h.text), *map(h.part, _first_factors(h.node))]:
                new = f"{p} * ({g} - {h.scope.np}sum({g} * {p}, axis={axis}, keepdims=True))"
                yield Change(
                    new, 2.2, "softmax", words if diagonal else "the softmax's Jacobian was left out"
                )
                if diagonal:  # and the factor `p` comes in a later step
                    yield Change(new.removeprefix(f"{p} * (")[:-1], 2.2, "softmax", words)


def _first_factors(node: Any) -> list[Any]:
    return [node, *_first_factors(node.left)] if isinstance(getattr(node, "op", None), ast.Mult) else [node]


def missing_product(h: Hole) -> Changes:
    """Of two values, entry by entry."""
    if h.value is None or not h.is_product:
        return
    alike = [name for name, x in h.fitting().items() if x.ndim][-12:]
    for (a, b), sign in itertools.product(itertools.combinations(alike, 2), "+-"):
        yield Change(
            f"{held(h.text)} {sign} {a} * {b}", 3.1, "missing-path", f"`{{old}}` lacks the term `{a} * {b}`"
        )
    for (a, b), sign in itertools.product(itertools.permutations(alike, 2), "-*/"):
        yield Change(f"{a} {sign} {b}", 3.1, "derivative")
        yield Change(f"{h.as_factor} * ({a} {sign} {b})", 3.3, "missing-path")


def missing_matrix(h: Hole) -> Changes:
    if h.value is None or not (h.value.ndim and h.is_product and h.may_reshape):
        return
    matrices = [(name, x) for name, x in (h.scope.arrays | h.scope.differences).items() if x.ndim == 2]
    for name, x in [*matrices, *((f"{name}.T", x.T) for name, x in matrices)]:
        words, cost = f"`{{old}}` lacks the product with `{name}`", 2.5 + 0.2 * (not name.endswith(".T"))
        if h.value.shape[-1] == len(x):
            yield Change(f"{held(h.text)} @ {name}", cost, "missing-path", words)
        if len(h.value) == x.shape[1]:
            yield Change(f"{name} @ {held(h.text)}", cost, "missing-path", words)
