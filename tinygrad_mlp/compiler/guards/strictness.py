"""Whether NumPy has been told to act on floating-point errors, which compiled code does not report."""

import contextvars

import numpy as np

from tinygrad_mlp.compiler.source import Source

_probe = contextvars.Context()
_probe.run(np.seterr, all="ignore")
(_SETTINGS,) = _probe  # where `np.errstate` keeps them: reading it is 30 times quicker than `np.geterr`
_DEFAULT = contextvars.Context().run(_SETTINGS.get)


def is_strict() -> bool:
    return _SETTINGS.get() is not _DEFAULT and not {"warn", "ignore"}.issuperset(np.geterr().values())


def check(source: Source) -> str:
    """An expression that is true while `is_strict()` gives what it does now."""
    name = source.name
    if is_strict():
        return f"{name(is_strict)}()"
    return f"({name(_SETTINGS)}.get() is {name(_DEFAULT)} or not {name(is_strict)}())"
