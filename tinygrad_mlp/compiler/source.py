"""Python functions written at run time. Objects enter by generated names, so no user's text becomes code."""

import builtins
from collections.abc import Callable, Iterable
from typing import Any


class Source:
    def __init__(self) -> None:
        self.namespace: dict[str, Any] = {"__builtins__": builtins, "__name__": __name__}
        self._names: dict[int, str] = {}

    def name(self, value: Any) -> str:
        """The name under which generated code finds `value`."""
        if value is None or value is True or value is False:
            return repr(value)
        if id(value) not in self._names:
            self._names[id(value)] = f"k{len(self._names)}"
            self.namespace[self._names[id(value)]] = value
        return self._names[id(value)]

    def function(self, header: str, body: Iterable[str]) -> Callable[..., Any]:
        text = "\n    ".join([f"def {header}:", *body, "return None"])
        exec(compile(text, "<jit>", "exec"), self.namespace)
        return self.namespace.pop(header.partition("(")[0])  # type: ignore[no-any-return]


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def as_tuple(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"
