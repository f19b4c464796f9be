"""A network in plain NumPy, with a right backward pass and mistakes that can be switched into it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np


@dataclass
class Network:
    """`draw(normal, weights, rng)` makes the arguments, and `loss` names its intermediates.

    `backward(step, *args)` returns its gradients in the order in which it computes them. It passes each
    formula through `step(right, name=lambda: wrong, ...)`. `kinds` gives the kind of cause to be expected
    for each name, or None where the catalogue has nothing and no cause must be given.
    """

    name: str
    draw: Callable
    loss: Callable
    backward: Callable
    kinds: dict

    def arguments(self, seed, scale):
        rng = np.random.default_rng(seed)
        return self.draw(
            lambda *shape: rng.normal(size=shape), lambda *shape: scale * rng.normal(size=shape), rng
        )

    def functions(self, mistake=None, named=True):
        """The loss and the hand gradients, with or without intermediates."""
        hand = partial(self.backward, lambda right, **wrong: wrong[mistake]() if mistake in wrong else right)
        if named:
            return self.loss, hand

        def bare_loss(*args):
            return self.loss(*args)[0]

        def bare_hand(*args):
            intermediates = {f"d{name}" for name in self.loss(*args)[1]}
            return {name: g for name, g in hand(*args).items() if name not in intermediates}

        bare_loss.__wrapped__ = self.loss  # so that its arguments keep their names
        return bare_loss, bare_hand


def by_kind(**names):
    """`by_kind(scale="a b", unknown="c")` is `{"a": "scale", "b": "scale", "c": None}`."""
    kinds = {kind: None if kind == "unknown" else kind.replace("_", "-") for kind in names}
    return {name: kinds[kind] for kind, listed in names.items() for name in listed.split()}
