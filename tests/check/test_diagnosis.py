"""The benchmark's networks, whose mistakes and their kinds are known from their own code."""

import numpy as np
import pytest

import tinygrad_mlp as tm
from benchmarks.diagnosis import networks, other_networks
from benchmarks.diagnosis.hard import HARD, hard_case
from benchmarks.diagnosis.scoring import SCALES, by_numbers, score
from tests.depth import slow

ALL = networks.NETWORKS + other_networks.NETWORKS
# Two are not in the catalogue, and the reversed mask gives zeros, as a lost path does.
BEYOND = {"norm_wrong_axis", "no_epsilon", "mask_reversed"}
KNOWN = [(n, m) for n in ALL for m in n.kinds if m not in BEYOND]
MISTAKES = [pytest.param(n, m, id=f"{n.name}: {m}", marks=[slow] * (i % 2)) for i, (n, m) in enumerate(KNOWN)]


@pytest.mark.parametrize(("network", "mistake"), MISTAKES)
def test_mistakes_are_found_placed_and_explained(network, mistake):
    for scale, named in ((0.01, True), (1.0, False)):
        marks, report = score(network, mistake, named, network.arguments(7, scale))
        assert marks and all(marks.values()), report


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize(("network", "changes"), HARD + [(network, []) for network in ALL])
def test_right_gradients_pass(network, changes, scale):
    loss, hand, args = hard_case(network, changes, 7, scale)
    by_numbers(loss, hand, *args).assert_ok()


def report_on(mistake, change=lambda grads: grads, network=networks.SQUASHED, dtype=float):
    loss, hand = network.functions(mistake)
    params, X, Y = network.arguments(0, 1.0)
    params = {name: x.astype(dtype) for name, x in params.items()}
    return by_numbers(loss, lambda *args: change(hand(*args)), params, X.astype(dtype), Y.astype(dtype))


def test_the_report_in_full():
    lines = [" ".join(line.split()) for line in str(report_on("not_transposed")).splitlines()]
    assert lines[0] == "FAIL 4 of 13 gradients differ. The first wrong one is dA1."
    assert [line.split()[0] for line in lines[2:15]] == ["dP"] + [f"d{x}{l}" for l in "321" for x in "AZWb"]
    assert lines[14].startswith("db1 (4, 1) WRONG") and lines[14].endswith("follows from dA1")
    assert lines[16].startswith("Cause: W2 was not transposed on the way back to A1 (line 27: Z = ")
    assert lines[17].startswith("With that one change the tape reproduces your numbers")
    assert lines[18:] == ["Right: dA1 = W2.T @ dZ2", "Not checked: X, Y"]


@pytest.mark.parametrize("mistake", networks.SQUASHED.kinds)
def test_the_right_line_computes_the_right_gradient(mistake):
    report, args = report_on(mistake), networks.SQUASHED.arguments(0, 1.0)
    loss, hand = networks.SQUASHED.functions()
    scope = {"np": np, "X": args[1], "Y": args[2], **args[0], **loss(*args)[1], **hand(*args)}
    expected = scope.pop(report.first_wrong)
    if report.match is None:  # with no cause, no step is known to be the faulty one
        assert report.right is None and mistake in ("dW_vector", "cosine")
        return
    exec(report.right, scope)
    np.testing.assert_allclose(scope[report.first_wrong], expected, atol=1e-14)


def test_two_mistakes_are_both_told():
    report = report_on("slope_at_output", lambda grads: grads | {"db1": grads["db1"].ravel()})
    assert report.cause.kind == "activation" and "db1 has shape (4,)" in report.cause.text


def test_a_cause_that_explains_only_part_is_not_given():
    report = report_on("no_minus", lambda grads: grads | {"dW1": grads["dW1"] + np.arange(5) ** 2})
    assert report.cause is None and "but not dW1" in report.notes[0]


@pytest.mark.parametrize("row", ["dP", "dZ2", "dW3", "db1"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_noise_has_no_cause(row, dtype):
    def noisy(grads):
        return grads | {
            row: grads[row] * np.random.default_rng(0).uniform(0.9, 1.1, grads[row].shape).astype(dtype)
        }

    report = report_on(None, noisy, dtype=dtype)
    assert (report.first_wrong, report.cause) == (row, None)


def test_a_custom_op_on_the_tape():
    cube = tm.custom_op(lambda x: x**3, lambda g, out, x: 3 * g * x**2)
    report = by_numbers(lambda x: cube(x).sum(), lambda x: x**2, np.array([1.0, 2.0, 3.0]))
    assert (report.cause.kind, report.right) == ("scale", None)


def test_zeros_that_several_mistakes_give_have_no_cause():
    def loss(z):
        return np.maximum(z, 0).max(axis=1).sum()

    def hand(z):
        return (z == z.max(axis=1, keepdims=True)) * (z <= 0) * 1.0

    report = by_numbers(loss, hand, np.array([[1.0, -2.0, 0.5], [-1.0, 3.0, 2.0]]))
    assert (report.verdict, report.cause) == ("fail", None)
    assert "all zeros" in report.notes[0] and "reversed mask" in report.notes[0]


def test_zeros_that_only_a_lost_path_gives():
    report = by_numbers(lambda x: np.sum(np.sin(x)), np.zeros_like, np.array([0.3, -1.0, 2.0]))
    assert report.cause.kind == "missing-path"


def test_a_single_number_gets_the_other_readings_too():
    report = by_numbers(np.abs, np.ones_like, np.array(-1.5))
    assert report.cause.kind == "sign" and "derivative was left out" in report.notes[0]


def test_exchanged_slopes_of_a_leaky_relu():
    z, c = np.random.default_rng(0).normal(size=(2, 6))
    report = by_numbers(
        lambda z: np.sum(c * np.where(z > 0, z, 0.01 * z)), lambda z: c * np.where(z > 0, 0.01, 1), z
    )
    assert "two slopes were exchanged" in report.cause.text


def test_a_clip_that_does_nothing_stays_out_of_the_story():
    y = np.array([1.0, 0.0, 1.0, 1.0])

    def loss(p):
        return -np.sum(y * np.log(np.clip(p, 1e-12, 1 - 1e-12)))

    report = by_numbers(loss, lambda p: y / p, np.array([0.2, 0.5, 0.7, 0.9]))
    assert report.cause.kind == "sign" and "where(" not in report.right


def test_a_loop_over_examples_that_overwrites():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4, 3))

    def loss(W, b):
        return sum(np.sum(np.tanh(W @ x + b)) for x in X)

    def hand(W, b):
        dz = 1 - np.tanh(W @ X[-1] + b) ** 2
        return np.outer(dz, X[-1]), dz

    report = by_numbers(loss, hand, rng.normal(size=(2, 3)), rng.normal(size=2))
    assert "= stands for +=" in report.cause.text and report.right.startswith("dW +=")


def test_a_recurrence_that_sends_back_the_gradient_of_its_state():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(5, 3))

    def states(W):
        hs = [X[0]]
        for x in X[1:]:
            hs.append(np.tanh(W @ hs[-1] + x))
        return hs

    def hand(W):
        hs, dW, dh = states(W), 0, 0
        for t in (4, 3, 2, 1):
            dh = dh + 2 * hs[t]
            dW, dh = dW + np.outer(dh * (1 - hs[t] ** 2), hs[t - 1]), W.T @ dh
        return dW

    report = by_numbers(lambda W: sum(np.sum(h**2) for h in states(W)), hand, rng.normal(size=(3, 3)))
    assert report.cause.kind == "wrong-operand"
