"""A failing example as a test that can be pasted beside the functions it calls."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import tree
from tinygrad_mlp.explain.printer import array_literal, number


@dataclass
class _Source:
    text: str

    def __repr__(self) -> str:
        return self.text


def _literal(x: Any) -> Any:
    if isinstance(x, np.ndarray):
        return _Source(array_literal(x))
    return _Source(number(x)) if isinstance(x, float | np.number) else x


def _reference(function: Callable[..., Any], role: str) -> str:
    """Its own name, or its role if it has none, as a lambda has not."""
    name = getattr(function, "__name__", "")
    if not name.isidentifier():
        return role
    return f"np.{name}" if getattr(np, name, None) is function else name


def regression_test(comparison: str, functions: Mapping[str, Callable[..., Any]], args: Sequence[Any]) -> str:
    """Source of a test that calls `comparison` on `functions` and `args`, exact to the last bit."""
    names = [_reference(function, role) for role, function in functions.items()]
    lines = [
        "import numpy as np",
        "import tinygrad_mlp as tm",
        "",
        f"def test_{names[-1].removeprefix('np.')}_regression():",
        "    args = [",
        *(f"        {tree.map_leaves(_literal, arg)!r}," for arg in args),
        "    ]",
        f"    {comparison}({', '.join(names)}, *args).assert_ok()",
    ]
    return "\n".join(lines) + "\n"
