"""A loss that is given in two parts: the network's forward pass, and a function of its output and targets."""

from collections.abc import Sequence
from typing import Any

from tinygrad_mlp.check.calls import Function, parameters_of
from tinygrad_mlp.check.pair import Pair
from tinygrad_mlp.check.spelling import OUTPUT, TARGET
from tinygrad_mlp.explain.recorded import argument_names
from tinygrad_mlp.usercode.names import returned_names


class Chain(Pair):
    """The forward takes the first arguments, and the last is the targets."""

    def __init__(
        self, parts: Sequence[Function], hand: Function, args: Sequence[Any], lr: float | None
    ) -> None:
        if len(parts) != 2 or not args:
            raise TypeError("A loss in parts is (forward, loss), and needs the targets as the last argument.")
        network, criterion = parts
        self._criterion = criterion
        needed = [p.name for p in parameters_of(criterion) or () if p.default is p.empty]
        if len(needed) > 2:
            raise TypeError(f"The second part takes the output and the targets, not {', '.join(needed)}.")
        says_so = [bool(TARGET.fullmatch(name)) - bool(OUTPUT.fullmatch(name)) for name in needed]
        self._targets_first = len(needed) == 2 and says_so[0] > says_so[1]

        self._takes_the_output = len(needed) != 1  # or it reads what the forward stored
        super().__init__(network, hand, args, lr, also=criterion)

    def _argument_names(self, count: int) -> list[str]:
        inputs = argument_names(self.loss, count - 1)
        return [*inputs, "targets" if "y" in inputs else "y"]

    def _forward(self, args: list[Any]) -> tuple[Any, Any]:
        result = self.loss(*args[:-1])
        results = result if isinstance(result, tuple) else (result,)
        outputs = [
            x for x, name in zip(results, self._names_of(results), strict=True) if OUTPUT.fullmatch(name)
        ]
        given = [*outputs[-1:] * self._takes_the_output, args[-1]]
        value = self._criterion(*given[:: -1 if self._targets_first else 1])
        return value[0] if isinstance(value, tuple) else value, results

    def _names_of(self, results: Sequence[Any]) -> list[str]:
        """The output is the last result that is named like one, or else the first."""
        names = returned_names(self.program, self.loss, len(results)) or [""] * len(results)
        return names if any(map(OUTPUT.fullmatch, names)) else ["output", *names[1:]]
