"""A loop's step as a program of its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

from tinygrad_mlp.autograd.convert import as_tensor
from tinygrad_mlp.autograd.ops.zeros import needs_uses
from tinygrad_mlp.autograd.transforms.loops import Loop, loop_op, result_op
from tinygrad_mlp.graph.program import Var


@dataclass(eq=False)
class Body(Loop):
    inputs: list[Var]
    values: list[Var]
    results: list[Var]
    stops: set[Var]  # copies through which no gradient passes
    examples: list[Any]  # the results of the step that was traced

    def step(self, operands: list[Any]) -> list[Any]:
        """Run the ops again, on Tensors."""
        known = dict(zip(self.inputs, operands, strict=True))
        for var in self.values:
            args = [known[x] if x.constant is None else x.constant for x in var.args]
            if var.op is loop_op:
                known[var] = var.params["loop"](list(map(as_tensor, args)))
            elif var.op is result_op:
                known[var] = args[0][var.params["index"]]
            elif var in self.stops:
                known[var] = args[0].detach()
            elif var.op is not None:
                known[var] = var.op(*args, **var.params)
        return [known[x] if x.constant is None else as_tensor(x.constant) for x in self.results]

    def affected(self, marked: Sequence[bool]) -> list[bool]:
        reached = set(compress(self.inputs, marked))
        while True:
            inner: dict[Var, list[bool]] = {}
            for var in self.values:
                flags = [x in reached for x in var.args]
                if var.op is loop_op:
                    inner[var] = var.params["loop"].affected(flags)
                # A loop has one record, which ties all of its float results to all of its operands.
                if inner[var.args[0]][var.params["index"]] if _is_untied(var) else any(flags):
                    reached.add(var)
            found = [x in reached for x in self.results]
            carries = set(compress(self.inputs, found[: self.carry_count]))
            if carries <= reached:
                return found
            reached |= carries

    def needs_uses(self) -> bool:
        return any(
            var.params["loop"].needs_uses()
            if var.op is loop_op
            else needs_uses(var.op, [x.constant for x in var.args[1:]])
            for var in self.values
            if var.op is not None
        )

    def outline(self) -> Iterator[Any]:
        """What two traces of one step have in common."""
        for var in self.values:
            yield var.kind, var.shape, [repr(x.constant) for x in var.args if x.is_number]
            yield [repr(x) for x in var.params.values() if isinstance(x, int | float | tuple)]
            if var.op is loop_op:
                yield from var.params["loop"].outline()


def _is_untied(var: Var) -> bool:
    return var.op is result_op and var.dtype.kind != "f"
