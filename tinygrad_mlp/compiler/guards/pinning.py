"""`jit`'s trace. Where an input is more than its values, it is pinned, and the trace restarts."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.array.anomaly import Anomalies
from tinygrad_mlp.autograd.array.eager import EAGER
from tinygrad_mlp.autograd.core.op import Op, Value
from tinygrad_mlp.autograd.core.runner import mode
from tinygrad_mlp.autograd.core.tape import Node, Parents, Pull, Shares, Walk
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.errors import user_line
from tinygrad_mlp.compiler.guards.captured import Captured
from tinygrad_mlp.compiler.guards.strictness import is_strict
from tinygrad_mlp.graph.program import Var, ordered, variable
from tinygrad_mlp.graph.trace import Restart, RunEagerly, Trace

_CONSTANTS = "captured arrays are constants"


class Unwatched(RunEagerly):
    """The function uses something that cannot be watched. Unlike its base class, it is worth a warning."""


class InPlace(NamedTuple):
    array: NDArray[Any]
    memory: NDArray[Any]  # the array or its transpose, whichever lies by rows
    var: Var


class Pinning(Trace):
    """`pinned` holds the positions of the fixed arguments, and whatever else restarts have learned."""

    def __init__(self, pinned: set[Any]) -> None:
        super().__init__()
        self.in_place: dict[int, InPlace] = {}  # see `captured`
        self.reshaped: list[Var] = []  # constants too, for `aliasing`
        self.on_recorded_vjp: Callable[[Any], None] = lambda vjp: None
        self.on_failure: Callable[[], None] = lambda: None
        self._pinned = pinned
        self._tensors: dict[int, set[int]] = {}  # the positions of each Tensor that is seen through a proxy
        self._floats: dict[Var, int] = {}
        self._live: set[Var] = set()  # captured arrays that are read in place, and views of them

    def proxy(self, position: int, x: Any) -> Any:
        if position in self._pinned:
            return x
        proxy = super().proxy(position, x)
        if isinstance(x, Tensor):
            self._tensors.setdefault(id(x), set()).add(position)
        elif isinstance(x, float | np.floating):
            self._floats[self.var(proxy._value)] = position
        return proxy

    def __exit__(self, *error: object) -> None:
        super().__exit__()
        if error[0] is not None:
            self.on_failure()

    def _restart(self, *pins: Any) -> NoReturn:
        restart = Restart(lambda: self._pinned.update(pins))
        self.object_to(restart)
        raise restart

    @property
    def reads_in_place(self) -> bool:
        return _CONSTANTS not in self._pinned

    def make_constants(self) -> NoReturn:
        self._restart(_CONSTANTS)

    def pin_tensors(self, among: Container[int] | None = None) -> None:
        """The function can tell Tensor arguments by their identity, so it must get them and not proxies."""
        if found := [
            at for key, places in self._tensors.items() if among is None or key in among for at in places
        ]:
            self._restart(*found)

    def give_up(self, culprit: str, line: str) -> NoReturn:
        objection = Unwatched(
            f"it uses {culprit}.\n  {line}\n"
            "To have it compiled, do that outside the function, and pass in any values as arguments."
        )
        self.object_to(objection)
        raise objection

    def run(self, op: Op, values: Sequence[Any], params: Mapping[str, Any], parents: Parents) -> Any:
        if is_strict():
            self.give_up("np.errstate, to act on floating-point errors", user_line())
        runner = mode.runner
        while runner is not self and runner is not EAGER:
            if isinstance(runner, Anomalies):
                self.give_up("detect_anomaly, which looks at every value", user_line())
            runner = runner.inner
        return super().run(op, values, params, parents)

    def walk(self, seeds: Mapping[Node, Value], pull: Pull) -> Walk:
        def watched(node: Node, *rest: Any) -> Shares:
            # For a higher derivative, a custom op's vjp runs on Tensors, and is traced like any other code.
            if node.op is not None and node.op.kind == "opaque" and node.op.name.endswith("_vjp"):
                self.on_recorded_vjp(node.op.forward)
            return pull(node, *rest)

        return super().walk(seeds, watched)

    def borrow(self, x: Tensor) -> Any:
        if id(x) in self._tensors:  # an argument that is also captured: it must be one state, not two
            self._restart(*self._tensors[id(x)])
        return super().borrow(x)

    def new(self, data: Any, dtype: Any, requires_grad: bool = False) -> Any:
        if type(data) is Captured and dtype is None:
            return self.constant(data, True)
        return super().new(data, dtype, requires_grad)

    def constant(self, data: Any, kept: bool) -> Any:
        if type(data) is not Captured:
            return super().constant(data, kept)
        array, data = data._whole, data._target
        memory = array if array.flags.c_contiguous else array.T
        var = self.in_place.setdefault(id(array), InPlace(array, memory, variable(memory))).var
        self._live.add(var)
        if (data.shape, data.strides) != (memory.shape, memory.strides):
            var = self.note(ops.transpose_op, [var], {"axes": tuple(range(data.ndim))[::-1]}, data)
        return self.bind(data, var)

    def note(self, op: Op, args: Sequence[Var], params: Mapping[str, Any], out: Any) -> Var:
        var = super().note(op, args, params, out)
        if op is ops.reshape_op:
            self.reshaped.append(var)
        if (
            self._live
            and var.constant is None
            and all(x in self._live or x.constant is not None for x in args)
        ):
            if op.kind != "view" and op is not ops.copy_op:  # as a constant, it needs working out only once
                self.make_constants()
            self._live.add(var)
        return var

    def look(self, value: Any, use: str) -> None:
        var = self.var(value)
        if var.constant is None:
            sources = [
                x for x in ordered([var]) if x.constant is None and (not x.op or x.op.kind == "opaque")
            ]
            if all(x in self._floats for x in sources):
                self._restart(*(self._floats[x] for x in sources))
            if self._live:  # it may come from nothing but those arrays and floats
                self.make_constants()
        super().look(value, use)
