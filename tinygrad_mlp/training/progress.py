"""A progress bar for people who are watching, and silence for logs."""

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
        if self._bar is None:
            from tqdm import tqdm

            layout = "epoch {n:.1f}/{total} |{bar}| {elapsed}<{remaining}{postfix}"
            self._bar = tqdm(
                total=self._epochs, initial=self._done / self._rows, bar_format=layout, miniters=0
            )
        self._bar.set_postfix_str(self._history.latest(), refresh=False)
        self._bar.n = self._done / self._rows
        self._bar.update(0)

    def close(self) -> None:
        if self._bar is not None:
            self.advance(0)
            self._bar.close()
