import functools
import math

import numpy as np
import pytest

import tinygrad_mlp as tm
from benchmarks.diagnosis.scoring import by_numbers

x = np.array([0.3, -1.2, 2.0, 0.0])
foreign = functools.partial(np.asarray)  # as inside a library, where no stand-in reaches


def sines(x):
    return np.sin(foreign(x)).sum()


@pytest.mark.parametrize(
    ("loss", "hand"),
    [
        (sines, np.cos),
        (lambda x: sum(-math.erfc(v) for v in x), lambda x: 2 / math.sqrt(math.pi) * np.exp(-x * x)),
        (lambda x: 1e6 + sines(x), np.cos),
        (lambda x: 1e-7 * sines(x), lambda x: 1e-7 * np.cos(x)),
        (lambda x: sines(1e4 * x), lambda x: 1e4 * np.cos(1e4 * x)),
        (lambda x: sines(1e-4 * x), lambda x: 1e-4 * np.cos(1e-4 * x)),
        (lambda x: np.sin(foreign(x, np.float32)).sum(), np.cos),
        (lambda x: np.log(foreign(x) + 1.2001).sum(), lambda x: 1 / (x + 1.2001)),
    ],
)
def test_a_forward_that_cannot_be_recorded(loss, hand):
    report = tm.compare(loss, hand, x)
    assert (report.verdict, report.method) == ("pass", "finite differences")
    assert "finite differences" in report.notes[0]
    assert by_numbers(loss, lambda x: hand(x) * [1, 1.02, 1, 1], x).rows[0].wrong_entries == [(1,)]
    assert by_numbers(loss, lambda x: -hand(x), x).cause.kind == "sign"


def test_the_note_shows_the_line_at_fault():
    assert "np.sin(foreign(x)).sum()" in tm.compare(sines, np.cos, x).notes[0]


def test_intermediates_are_listed_as_not_checked():
    def loss(x):
        a = np.sin(foreign(x))
        return a.sum(), {"a": a}

    report = tm.compare(loss, lambda x: {"da": np.ones(4), "dx": np.cos(x)}, x)
    assert (report.verdict, report.unchecked) == ("pass", ["a"])


def test_one_wrong_entry_in_a_large_array_is_caught():
    large = np.linspace(-1, 1, 3100)
    report = by_numbers(
        lambda x: np.vdot(foreign(x), x), lambda x: 2 * x + 1e-3 * (np.arange(3100) == 7), large
    )
    assert report.rows[0].wrong_entries == [(i,) for i in range(16)]
    assert "groups" in report.notes[-1]


@pytest.mark.parametrize(
    ("epsilon", "slope", "first_wrong"),
    [
        (1e-12, lambda a: 1 - a**2, None),
        (1e-9, lambda a: 1 - a**2, None),
        (1e-7, lambda a: 1 - a**2, None),
        (1e-9, lambda a: 1 - a, "dW1"),
        (0, lambda a: 1 - np.tanh(a) ** 2, "dW1"),  # off by about a millionth
    ],
)
def test_an_epsilon_is_harmless_off_the_tape_too(epsilon, slope, first_wrong):
    x = np.array([0.5, -1.0, 2.0])

    def loss(W1, W2):
        return -np.log(1 / (1 + np.exp(-W2 @ np.tanh(foreign(W1) @ x))) + epsilon)

    def hand(W1, W2):
        a = np.tanh(W1 @ x)
        dz = 1 / (1 + np.exp(-W2 @ a)) - 1
        return np.outer(dz * W2 * slope(a), x), dz * a

    rng = np.random.default_rng(0)
    report = tm.compare(loss, hand, 0.02 * rng.normal(size=(4, 3)), rng.normal(size=4))
    assert (report.method, report.first_wrong) == ("finite differences", first_wrong)
    assert report.verdict != "inconclusive"


def test_the_common_functions_of_scipy_stay_on_the_tape():
    special = pytest.importorskip("scipy.special")

    def loss(x):
        spread = special.logsumexp(x) + special.log_softmax(x)[0] + special.softmax(x)[1]
        return spread + np.sum(special.erf(x)) + math.erf(x[2])

    def hand(x):
        p, at = np.exp(x) / np.exp(x).sum(), np.eye(3)
        return at[0] + p[1] * (at[1] - p) + (1 + at[2]) * 2 / math.sqrt(math.pi) * np.exp(-x * x)

    report = tm.compare(loss, hand, np.array([0.3, -1.2, 0.7]))
    assert report and report.method == "tape", report
