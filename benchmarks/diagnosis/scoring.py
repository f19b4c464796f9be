"""What a report should say, worked out from the hand-written code alone."""

import numpy as np

from tinygrad_mlp.check.comparison import SEARCH_SECONDS, examine
from tinygrad_mlp.check.pair import Pair

SCALES = (1.0, 0.01)
_NOTICEABLE = 1e-12  # of a gradient's largest entry


def by_numbers(loss, hand, *args):
    """`compare` as it is without source. These mistakes are behind switches, so there is no line to find."""
    return examine(Pair(loss, hand, args), SEARCH_SECONDS, mending=False)


def first_changed(network, mistake, named, args):
    """The first gradient, in the order in which the code computes them, that the mistake changes."""
    right, wrong = (network.functions(which, named)[1](*args) for which in (None, mistake))
    for name, g in right.items():
        if (
            np.shape(wrong[name]) != g.shape
            or not np.abs(wrong[name] - g).max() <= _NOTICEABLE * np.abs(g).max()
        ):
            return name
    return None


def score(network, mistake, named, args):
    """Which of the questions that apply `compare` got right, and its report."""
    first = first_changed(network, mistake, named, args)
    if first is None:
        return {}, None
    report = by_numbers(*network.functions(mistake, named), *args)
    expected, found = network.kinds[mistake], report.cause and report.cause.kind
    marks = {"mistake caught": report.verdict == "fail", "no other cause given": found in (None, expected)}
    if named and network.loss(*args)[1]:
        marks["first wrong step right"] = report.first_wrong == first
    if expected is not None:
        marks[f"cause right, {'with' if named else 'without'} intermediates"] = found == expected
    return marks, report
