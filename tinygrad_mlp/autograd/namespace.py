"""The two values of the `xp` that rules take: every op by name, on arrays or on Tensors."""

from typing import TYPE_CHECKING, Any

from tinygrad_mlp.autograd import op, quick, tensor
from tinygrad_mlp.autograd.mode import mode

if TYPE_CHECKING:
    from tinygrad_mlp.autograd.tape import Node


class Arrays:
    """Ops as their NumPy forwards: the quick, first-order backward pass."""

    records = False
    sum = staticmethod(quick.total)
    broadcast_to = staticmethod(quick.broadcast_copy)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        forward = vars(self)[name] = op.named(name).forward
        return forward


class Tensors:
    """Ops as themselves: a backward pass that can be differentiated again, or compiled."""

    records = True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found = vars(self)[name] = op.named(name)
        return found

    @staticmethod
    def saved(node: "Node") -> tuple[Any, list[Any]]:
        """The output and the inputs of a record, as Tensors at their places on the tape."""
        assert node.inputs is not None
        return tensor.wrap(node.out, node), list(map(restore, node.inputs, node.parents))


def restore(value: Any, node: "Node | None") -> Any:
    """A saved input as a Tensor at its place on the tape. A Python number stays one."""
    if type(value) is not int and type(value) is not float:
        return tensor.wrap(value, node)
    return value if mode.trace is None else mode.trace.number(value)


ARRAYS = Arrays()
TENSORS = Tensors()
