"""Updates such as Adam's and Adagrad's, which divide each step by a root and so hide the gradients.

With 1 in place of that root, their first step is one of plain descent.
"""

import ast
import re
from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np

from tinygrad_mlp.check.claims import Array, Claim
from tinygrad_mlp.check.rounding import largest
from tinygrad_mlp.usercode.effects import callee
from tinygrad_mlp.usercode.source import Program, Statement

ROOT = re.compile(r"sqrt\(|\*\* ?0?\.5")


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


def without_roots(
    program: Program, steps: Callable[[], list[Claim]]
) -> tuple[dict[Statement, str], frozenset[str]]:
    """The statements whose roots set the size of some steps, without them; and whose steps those are.

    Other roots can only turn the sign of an adaptive step.
    """
    before, found, names = steps(), {}, set[str]()
    for statement in [s for s in program.statements if ROOT.search(s.text)]:
        text = ast.unparse(_WithoutRoots().visit(statement.parsed()))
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
