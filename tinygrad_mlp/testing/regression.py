"""A failing example as a test that can be pasted beside the functions it calls."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import tree
from tinygrad_mlp.check.pair import Pair
from tinygrad_mlp.explain.printer import array_literal, number
from tinygrad_mlp.usercode.state import at


@dataclass
class _Source:
    text: str

    def __repr__(self) -> str:
        return self.text


def _literal(x: Any) -> Any:
    if isinstance(x, np.ndarray):
        return _Source(array_literal(x))
    return _Source(number(x)) if isinstance(x, float | np.number) else x


def reference(function: Callable[..., Any], role: str) -> str:
    """Its own name, or its role if it has none, as a lambda has not. A method's object is called `model`."""
    name = getattr(function, "__name__", "")
    if not name.isidentifier():
        return role
    if isinstance(function, MethodType):
        return f"model.{name}"
    return f"np.{name}" if getattr(np, name, None) is function else name


def assignments(pair: Pair, values: Mapping[str, Any]) -> list[str]:
    """Statements that give these values to what the functions hold."""
    lines = []
    for name, value in values.items():
        root, *keys = pair.held[name].paths[0]
        holder, target = pair.state.roots[root], "model" if root == "self" else root * root.isidentifier()
        for key in keys:
            target += f"[{key!r}]" if isinstance(holder, dict | list | tuple) else f".{key}"
            holder = at(holder, (key,))
        lines.append(f"{target.lstrip('.')}{'[:]' * bool(np.ndim(value))} = {_literal(value)!r}")
    return lines


def regression_test(
    comparison: str,
    functions: Mapping[str, Callable[..., Any]],
    args: Sequence[Any],
    setup: Sequence[str] = (),
    lr: float | None = None,
) -> str:
    """Source of a test that calls `comparison` on `functions` and `args`, exact to the last bit."""
    names = [reference(function, role) for role, function in functions.items()]
    lines = [
        "import numpy as np",
        "import tinygrad_mlp as tm",
        "",
        f"def test_{names[-1].rpartition('.')[2]}_regression():",
        *(f"    {line}" for line in setup),
        "    args = [",
        *(f"        {tree.map_leaves(_literal, arg)!r}," for arg in args),
        "    ]",
        f"    {comparison}({', '.join(names)}, *args{'' if lr is None else f', lr={lr}'}).assert_ok()",
    ]
    return "\n".join(lines) + "\n"
