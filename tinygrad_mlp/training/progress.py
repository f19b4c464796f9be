"""A progress bar for people who are watching, and silence for logs."""

import math
import sys
import time
from typing import Any

from tinygrad_mlp.training.history import History

_QUIET_SECONDS = 1.0


class Progress:
    """With `wanted=None`, a bar appears once a run in a terminal or notebook has taken a second."""

    def __init__(self, wanted: bool | None, epochs: int, rows: int, history: History) -> None:
        self._epochs, self._rows, self._history = epochs, rows, history
        self._done = 0
        self._bar: Any = None
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self._shown = watched if wanted is None else wanted
        self._from = 0.0 if wanted else time.monotonic() + _QUIET_SECONDS

    def advance(self, rows: int) -> None:
        self._done += rows
        if not self._shown or time.monotonic() < self._from:
            return
        epoch, latest = f"epoch {math.ceil(self._done / self._rows)}/{self._epochs}", self._history.latest()
        if self._bar is None:
            from tqdm import tqdm

            layout, total = "{desc} |{bar}| {elapsed}<{remaining}{postfix}", self._epochs * self._rows
            self._bar = tqdm(desc=epoch, postfix=latest, total=total, initial=self._done, bar_format=layout)
        self._bar.desc, self._bar.postfix = epoch, latest
        self._bar.update(self._done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self.advance(0)
            self._bar.close()
