"""How values leave a Tensor, guarded so that no gradient or traced value is lost unseen."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygrad_mlp.autograd import tensor
from tinygrad_mlp.autograd.errors import TapeError
from tinygrad_mlp.autograd.methods import ArrayMethods
from tinygrad_mlp.autograd.mode import mode


class Exits(ArrayMethods):
    __slots__ = ()

    def numpy(self) -> NDArray[Any]:
        """A copy of the values."""
        self._refuse_inside_grad(".numpy()")
        return tensor.plain(self._tensor)

    def item(self) -> Any:
        """The only value, as a Python number."""
        if mode.looked_at is None:
            self._refuse_inside_grad(".item() or float()")
        else:
            mode.looked_at.append(self._tensor._current_node())
        return self._concrete(".item() or float()").item()

    def _concrete(self, use: str) -> NDArray[Any]:
        """The values for Python to look at, which a compiled program could not follow."""
        value = self._tensor._read()
        if mode.trace is not None:
            mode.trace.require_constant(value, use)
        return np.asarray(value)

    def _refuse_inside_grad(self, use: str) -> None:
        if mode.differentiating:
            self._refuse_if_recorded(f"Inside grad, {use}")

    def _refuse_if_recorded(self, use: str, instead: str = "") -> None:
        if mode.recording and self._tensor.requires_grad:
            raise TapeError(
                f"{use} would take a recorded Tensor off the tape and lose its gradient. {instead}"
                "To treat it as a constant, call detach() first."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        if not self._tensor.is_leaf:
            raise TapeError(
                "A recorded result cannot be copied or pickled with its tape. Use copy() or detach()."
            )
        return tensor.Tensor, (
            self._concrete("Copying"),
            self._tensor.requires_grad,
            None,
            self._tensor._name,
        )
