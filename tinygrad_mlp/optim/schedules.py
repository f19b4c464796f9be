"""Learning-rate schedules: functions from the epoch, counted from 0, to a factor on the rate."""

import math
from collections.abc import Callable

Schedule = Callable[[int], float]


def cosine(epochs: int, final: float = 0.0) -> Schedule:
    """Half a cosine wave from 1 down to `final`, reached after `epochs`.

    >>> [round(cosine(2)(epoch), 3) for epoch in range(4)]
    [1.0, 0.5, 0.0, 0.0]
    """
    _require_positive(epochs=epochs)
    return lambda epoch: final + (1 - final) * (1 + math.cos(math.pi * min(epoch / epochs, 1))) / 2


def step_decay(every: int, gamma: float = 0.1) -> Schedule:
    """`gamma ** (epoch // every)`."""
    _require_positive(every=every, gamma=gamma)
    return lambda epoch: gamma ** (epoch // every)


def exponential(gamma: float) -> Schedule:
    """`gamma ** epoch`."""
    return step_decay(1, gamma)


def warmup(epochs: int, then: Schedule | None = None) -> Schedule:
    """A straight rise to 1 over `epochs`, after which `then` starts from its own epoch 0.

    >>> [warmup(2, exponential(0.5))(epoch) for epoch in range(4)]
    [0.5, 1.0, 1.0, 0.5]
    """
    _require_positive(epochs=epochs)
    return lambda epoch: (epoch + 1) / epochs if epoch < epochs else then(epoch - epochs) if then else 1.0


def _require_positive(**settings: float) -> None:
    for name, value in settings.items():
        if not value > 0:
            raise ValueError(f"{name} must be positive, not {value}.")
