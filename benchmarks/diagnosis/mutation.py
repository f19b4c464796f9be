"""Mechanical mistakes in the lines between `# backward` and `# end`, made with no thought for the checker."""

import ast
import copy
from typing import NamedTuple

_OTHER = {ast.Add: [ast.Sub], ast.Sub: [ast.Add], ast.Mult: [ast.Div, ast.Add], ast.Div: [ast.Mult]}
_TESTS = {ast.Gt: ast.Lt, ast.Lt: ast.Gt, ast.LtE: ast.GtE, ast.GtE: ast.LtE, ast.Eq: ast.NotEq}


class Mutant(NamedTuple):
    source: str
    line: int
    how: str
    kinds: tuple = ()  # of causes that would be right. A mechanical mistake has none of its own


def _backward_lines(source):
    inside = False
    for number, line in enumerate(source.splitlines(), 1):
        inside = {"# backward": True, "# end": False}.get(line.strip(), inside)
        if inside:
            yield number


def _variants(node, variables):
    """What could stand in the place of one node."""
    if isinstance(node, ast.BinOp):
        for other in _OTHER.get(type(node.op), ()):
            yield "operator", ast.BinOp(node.left, other(), node.right)
        yield "operand dropped", node.left
        yield "operand dropped", node.right
        if isinstance(node.op, ast.Sub | ast.Div):
            yield "operands swapped", ast.BinOp(node.right, node.op, node.left)
    elif isinstance(node, ast.AugAssign):
        yield "operator", ast.AugAssign(node.target, _OTHER[type(node.op)][0](), node.value)
        yield "operator", ast.Assign([node.target], node.value, lineno=0)
    elif isinstance(node, ast.Compare) and type(node.ops[0]) in _TESTS:
        yield "operator", ast.Compare(node.left, [_TESTS[type(node.ops[0])]()], node.comparators)
    elif isinstance(node, ast.UnaryOp):
        yield "operand dropped", node.operand
    elif isinstance(node, ast.Constant) and type(node.value) in (int, float):
        yield from (("constant", ast.Constant(node.value + k)) for k in (1, -1))
    elif isinstance(node, ast.Attribute) and node.attr == "T":
        yield "transpose dropped", node.value
    elif isinstance(node, ast.Attribute) and node.attr in ("sum", "mean"):
        yield "function", ast.Attribute(node.value, "mean" if node.attr == "sum" else "sum")
    elif isinstance(node, ast.Call) and len(node.args) == 1:
        yield "call dropped", node.args[0]
    elif isinstance(getattr(node, "ctx", None), ast.Load) and ast.unparse(node) in variables:
        yield from (("variable", other) for other in variables.values())


class _Replacing(ast.NodeTransformer):
    def __init__(self, old, new):
        self.old, self.new = old, new

    def visit(self, node):
        return self.new if node is self.old else self.generic_visit(node)


def _variables(statements):
    nodes = [node for statement in statements for node in ast.walk(statement)]
    holders = {id(x.func if isinstance(x, ast.Call) else x.value) for x in nodes if isinstance(x, ast.Call)}
    own = [x for x in nodes if isinstance(x, ast.Attribute) and getattr(x.value, "id", "") == "self"]
    names = [x for x in nodes if isinstance(x, ast.Name) and x.id not in ("np", "self", "math", "signal")]
    return {ast.unparse(x): x for x in [*names, *own] if id(x) not in holders}


def mutants(source):
    """Every program that differs from `source` in one node of one backward statement."""
    lines, backward = source.splitlines(keepends=True), set(_backward_lines(source))
    simple = (ast.Assign, ast.AugAssign, ast.Return, ast.Expr)
    statements = [x for x in ast.walk(ast.parse(source)) if isinstance(x, simple) and x.lineno in backward]
    variables, seen = _variables(statements), set(map(ast.unparse, statements))
    for statement in statements:
        for number, node in enumerate(ast.walk(statement)):
            for how, new in _variants(node, variables):
                twin = copy.deepcopy(statement)
                text = ast.unparse(_Replacing(list(ast.walk(twin))[number], new).visit(twin))
                if text not in seen:
                    seen.add(text)
                    start = lines[statement.lineno - 1][: statement.col_offset]
                    changed = [
                        *lines[: statement.lineno - 1],
                        f"{start}{text}\n",
                        *lines[statement.end_lineno :],
                    ]
                    yield Mutant("".join(changed), statement.lineno, how)
