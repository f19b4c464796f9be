"""Updates such as Adam's and Adagrad's, which divide each step by a root and so hide the gradients.

With 1 in place of that root, their first step is one of plain descent. So is that of a running mean, but
it is not as long as the learning rate says.
"""

import ast
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

import numpy as np

from tinygrad_mlp.check.claims import Array, Claim
from tinygrad_mlp.check.diagnosis.factors import best_factor
from tinygrad_mlp.check.rounding import largest
from tinygrad_mlp.check.spelling import spelling
from tinygrad_mlp.usercode.effects import callee
from tinygrad_mlp.usercode.source import Program, Statement

ROOT = re.compile(r"sqrt\(|\*\* ?0?\.5")
_DECAY = re.compile(r"[\w.]*(beta|moment|decay|damp|rho|gamma|alpha|\bmu\b|\bb1\b)\w*", re.I)
Steps = Callable[[], list[Claim]]


def is_adaptive(program: Program, claims: list[Claim], updates: Iterable[Statement]) -> bool:
    """Whether a step is divided by a root, or moved the weights equally far."""
    if any(ROOT.search(program.text(statement).partition("/")[2]) for statement in updates):
        return True
    steps = [claim.hand[claim.hand != 0] for claim in claims]
    moved = np.concatenate(steps)
    is_even = [np.mean(np.abs(step) > 0.95 * largest(moved)) > 0.5 for step in steps if step.size]
    if any(ROOT.search(program.text(statement)) for statement in program.statements):
        # A gradient that is as small as the epsilon beside the root moves its weight less.
        steps = [step for step in steps if step.size >= 4 and step.min() < 0 < step.max()]
        is_even = [True] if any(np.mean(np.abs(x) > 0.95 * largest(moved)) > 0.75 for x in steps) else is_even
    return len(moved) >= 4 and all(is_even) and moved.min() < 0 < moved.max()


def without_roots(program: Program, steps: Steps) -> tuple[dict[Statement, str], frozenset[str]]:
    """The statements whose roots set the size of some steps, without them; and whose steps those are.

    Other roots can only turn the sign of an adaptive step.
    """
    rooted = [s for s in program.statements if ROOT.search(s.text)]
    return _resizing(program, steps, {s: ast.unparse(_WithoutRoots().visit(s.parsed())) for s in rooted})


def averaged(program: Program, steps: Steps, lr: float) -> tuple[dict[str, float], frozenset[str]]:
    """Of the weights whose steps follow a running mean, as `v = beta * v + (1 - beta) * dW`: the share of a
    plain step that their first is, and those for which that is not known."""
    decays = {s: decay for s in program.statements if (decay := _decay_of(s.node))}
    whole = {
        s: f"{ast.unparse(s.node.targets[0])} = ({ast.unparse(s.node.value)}) / (1 - {decay})"
        for s, decay in decays.items()
    }
    whole, names = _resizing(program, steps, whole) if decays else ({}, frozenset())
    others = [s.node for s in program.statements if s not in decays]
    # In `v = 0.9 * v - 0.1 * dW`, the 0.1 may be the learning rate itself.
    may_be_plain = any(str(round(1 - lr, 9)) == x and f"- {x}" not in s.text for s, x in decays.items())
    if not names or may_be_plain or any(_may_correct(node, decays.values()) for node in others):
        return {}, names
    before, shares = steps(), {}
    with program.editing(whole):
        for a, b in zip(before, steps(), strict=True):
            share = float(f"{best_factor(a.hand, b.hand):.4g}")
            if a.name in names and np.allclose(a.hand, share * b.hand, 1e-6, a.noise + b.noise):
                shares[a.name] = share
    return shares, names.difference(shares)


def _decay_of(node: ast.stmt) -> str | None:
    """The `beta` of a running mean, as it is written."""
    if not isinstance(node, ast.Assign) or not isinstance(getattr(node.value, "op", None), ast.Add | ast.Sub):
        return None
    parts = [x for x in ast.walk(node.value) if isinstance(x, ast.expr)]
    texts, target = set(map(ast.unparse, parts)), ast.unparse(node.targets[0])
    if target not in texts or spelling((re.sub(r"^\w+\.", "", target),)).is_just_a_weight:  # weight decay
        return None
    shares = {round(x.value, 9) for x in parts if isinstance(x, ast.Constant) and type(x.value) is float}
    decays = [x for x in [*filter(_DECAY.fullmatch, texts), *shares] if {f"1 - {x}", f"1.0 - {x}"} & texts]
    decays += [x for x in shares if x > 0.5 and round(1 - x, 9) in shares]
    return str(decays[0]) if decays else None


def _may_correct(node: ast.AST, decays: Collection[str]) -> bool:
    """Whether it has something like the `1 - beta**t` that makes up for a start from 0."""
    differences = [x for x in ast.walk(node) if isinstance(x, ast.BinOp) and isinstance(x.op, ast.Sub)]
    taken = [ast.unparse(x.right) for x in differences if getattr(x.left, "value", None) == 1]
    return any(_DECAY.search(text) or any(decay in text for decay in decays) for text in taken)


def _resizing(
    program: Program, steps: Steps, edits: dict[Statement, str]
) -> tuple[dict[Statement, str], frozenset[str]]:
    before, found, names = steps(), {}, set[str]()
    for statement, text in edits.items():
        with suppress(Exception), program.editing({statement: text}):
            pairs = zip(before, steps(), strict=True)
            if resized := {a.name for a, b in pairs if _differ_in_size(a.hand, b.hand)}:
                found[statement], names = text, names | resized
    return found, frozenset(names)


def _differ_in_size(a: Array, b: Array) -> bool:
    return bool(a.any() and np.mean(~np.isclose(np.abs(a), np.abs(b), 0.01, 0)[a != 0]) > 0.5)


class _WithoutRoots(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        return ast.Constant(1.0) if callee(node) == "sqrt" else self.generic_visit(node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        is_a_root = isinstance(node.op, ast.Pow) and getattr(node.right, "value", None) == 0.5
        return ast.Constant(1.0) if is_a_root else self.generic_visit(node)
