"""Which calls only compute, and which reach outside the program or an array."""

import ast
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

STRIDED = "as_strided"

# Not `save_for_backward` or `save_cache`, which the arithmetic needs.
_SAVING = r"save(z|z_compressed|txt|fig|_(model|weights|params|parameters|checkpoint|to_\w+))?|dump|tofile"
_OUTPUT = re.compile(
    rf"{_SAVING}|write(lines|rows?|_text|_bytes)|to_(csv|pickle|json)|flush|show|imshow|plot|pause|sleep|"
    r"debug|info|warning|set_description|set_postfix"
)
_WRITING = re.compile(r"(f|fh|fp|sys\.std\w+|tqdm|[\w.]*(file|log)\w*)\.write")
_OUTSIDE = re.compile(
    r"(os(?!\.path)|subprocess|shutil|socket|requests|urllib|multiprocessing)\..*|"
    rf"(.*\.)?(system|Popen|unlink|mkdir|touch|{_SAVING}|write)|input|exec|eval"
)
_PLOTTING = {"plt", "pyplot", "pylab", "sns"}
_FORMATTING = {"print", "str", "repr", "format", "round", "float", "int", "len", "abs", "sum", "item"}
_COMPUTING = {
    *_FORMATTING - {"print"},
    *("range", "reversed", "zip", "enumerate", "min", "max", "pow", "list", "tuple", "append", "insert"),
    *("at", "mm", "t", "clone", "clamp", "unsqueeze", "view", "sigmoid", "expit", "softmax", "logsumexp"),
    *(name for space in (np, np.ndarray, np.linalg) for name in dir(space) if not name.startswith("_")),
} - {"load", "loadtxt", "genfromtxt", "fromfile", "fromregex", "memmap", "test", "info", "dumps"}


def callee(node: ast.Call) -> str:
    """The last name of what is called: `dot` for `np.dot` and for `X.T.dot`."""
    return str(getattr(node.func, "attr", None) or getattr(node.func, "id", ""))


def only_computes(node: ast.Call) -> bool:
    return callee(node) in _COMPUTING and not _OUTPUT.fullmatch(callee(node))


def within_bounds(as_strided: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy's checks nothing, so an edited shape could end the process."""

    def checked(x: Any, *args: Any, **options: Any) -> Any:
        view, whole = as_strided(x, *args, **options), x
        while isinstance(getattr(whole, "base", None), np.ndarray):
            whole = whole.base
        if isinstance(whole, np.ndarray) and view.size:
            (low, high), (first, last) = byte_bounds(whole), byte_bounds(view)
            if first < low or last > high:
                raise ValueError("This as_strided reaches past the end of its array.")
        return view

    return checked


def _opens_to_write(node: Any) -> bool:
    if not isinstance(node, ast.Call) or callee(node) != "open":
        return False
    texts = [getattr(x, "value", "") for x in [*node.args, *(keyword.value for keyword in node.keywords)]]
    return any(isinstance(text, str) and re.fullmatch(r"[wax][bt+]*", text) for text in texts)


def is_output(statement: ast.AST) -> bool:
    """Whether the statement only prints, plots, waits or writes a file. Copies leave those out."""
    if isinstance(statement, ast.With):
        return any(_opens_to_write(item.context_expr) for item in statement.items)
    if not (isinstance(statement, ast.Expr) and isinstance(node := statement.value, ast.Call)):
        return False
    if callee(node) == "print":  # but not print(net.train(X, y)), which does the work
        return all(only_computes(x) for x in ast.walk(node) if isinstance(x, ast.Call) and x is not node)
    if callee(node) == "flush" and (node.args or node.keywords):  # no file's
        return False
    name = ast.unparse(node.func)
    return (
        bool(_OUTPUT.fullmatch(callee(node)) or _WRITING.fullmatch(name)) or name.split(".")[0] in _PLOTTING
    )


def reaches_outside(statement: ast.AST) -> bool:
    """Whether the statement may start a program, or change a file, in a way that a copy cannot leave out."""
    return any(
        _opens_to_write(node) or _OUTSIDE.fullmatch(ast.unparse(node.func))
        for node in ast.walk(statement)
        if isinstance(node, ast.Call)
    )
