"""What a traced function gets in place of an array or a float."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import tree
from tinygrad_mlp.autograd.array.methods import ArrayMethods
from tinygrad_mlp.autograd.core.runner import mode
from tinygrad_mlp.autograd.core.tensor import Tensor, wrap

_OPERATORS = {
    f"__{prefix}{name}__"
    for prefix in ("", "r", "i")
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "pos", "abs")
}


class StandIn(Tensor):
    """A Tensor where eager code would have a plain value, so that `jit` can return a plain one too.

    What NumPy or Python would compute from stand-ins alone is a stand-in. Its value may be a Python float,
    which then adapts to the dtype of the other operand as the real one would.
    """

    __slots__ = ()

    shape = property(lambda self: np.shape(self._value))
    ndim = property(lambda self: np.ndim(self._value))
    size = property(lambda self: np.size(self._value))
    dtype = property(lambda self: np.result_type(self._value))

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """`isinstance` in the user's code sees the type that eager code would have."""
        ours = sys._getframe(1).f_globals.get("__name__", "").startswith("tinygrad_mlp.")
        return StandIn if ours else type(self._value)

    def __hash__(self) -> int:
        return hash(self.item() if type(self._value) is float else self._value)

    def __repr__(self) -> str:
        return repr(self.item() if type(self._value) is float else self._concrete("Making text of it"))

    def detach(self) -> Tensor:
        value = self._read()
        return wrap(mode.runner.as_array(value) if type(value) is float else value)


def stand_in(value: Any) -> StandIn:
    tensor: Any = wrap(value)
    tensor.__class__ = StandIn
    return tensor  # type: ignore[no-any-return]


def _is_float(x: Any) -> bool:
    return type(x) is StandIn and type(x._value) is float


def _staying_plain(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        if name == "__array_function__" and args[1] not in (np.where, np.clip):
            args = tree.map_leaves(lambda x: stand_in(x.detach()._value) if _is_float(x) else x, args)
        result = method(*args, **kwargs)
        given = tree.flatten((args, kwargs))[0]
        if any(type(x) is Tensor for x in given):
            return result
        if name in _OPERATORS and all(_is_float(x) or type(x) in (int, float) for x in given):
            return mode.runner.as_float(result)
        for x in tree.flatten(result)[0]:
            if type(x) is Tensor:
                x.__class__ = StandIn
        return result

    return call


for _name, _member in vars(ArrayMethods).items():
    if _name in ("T", "mT"):
        setattr(StandIn, _name, property(_staying_plain(_name, _member.fget)))
    elif callable(_member) and _name not in ("__hash__", "__len__"):
        setattr(StandIn, _name, _staying_plain(_name, _member))
