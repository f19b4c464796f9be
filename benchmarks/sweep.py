"""The sweep that every contender runs: its settings, folds and orders of rows."""

import itertools

import numpy as np

EPOCHS, FOLDS = 20, 5
SETTINGS = list(itertools.product(np.geomspace(1e-4, 3e-3, 10).tolist(), np.geomspace(1e-5, 0.1, 5).tolist()))


def folds(rows: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """The training rows and the held-out rows of each."""
    everything = np.arange(rows)
    return [(np.setdiff1d(everything, held), held) for held in np.array_split(everything, FOLDS)]


def order(rows: np.ndarray, epoch: int) -> np.ndarray:
    """As `fit` shuffles with `seed=0`, so that the results can be compared."""
    return np.random.default_rng([0, epoch]).permutation(rows)
