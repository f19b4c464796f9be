import queue

import numpy as np
import pytest
from hypothesis import strategies as st

from tinygrad_mlp import hand, testing


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def summed_to(g, x):
    g = np.sum(g, tuple(range(np.ndim(g) - x.ndim)))
    return np.sum(g, tuple(i for i, n in enumerate(x.shape) if n == 1), keepdims=True)


@pytest.mark.parametrize(
    "case",
    [
        (sigmoid, lambda g, out, x: g * out * (1 - out)),
        (np.log, lambda g, out, x: g / x),
        (np.divide, lambda g, out, a, b: (summed_to(g / b, a), summed_to(-g * a / b**2, b))),
        (np.maximum, lambda g, out, a, b: (summed_to(g * (a >= b), a), summed_to(g * (a < b), b))),
        (lambda x: np.where(x > 0, x, np.exp(x) - 1), lambda g, out, x: g * np.where(x > 0, 1, out + 1)),
        (lambda x, _: x, lambda g, out, x, _: (g, None), "(n),(m)->(n)"),
        (lambda a, b: a @ b, lambda g, out, a, b: (g @ b.T, a.T @ g), "(m,n),(n,p)->(m,p)"),
        (lambda x: np.sqrt(np.asarray(x)), lambda g, out, x: g / (2 * out), None, (0.1, 10)),
    ],
)
def test_right_rules_pass(case):
    assert testing.check_vjp(*case, examples=50) is None


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ((sigmoid, lambda g, out, x: g * x * (1 - x)), "its input x where its output out belongs"),
        ((np.sin, lambda g, out, x: np.cos(x)), "not multiplied by g"),
        ((np.multiply, lambda g, out, a, b: (g * b, g * a)), "has shape"),
        ((lambda x: x.max(), lambda g, out, x: g * (x == out), "(n)->()"), "a tie counts more than once"),
        ((np.prod, lambda g, out, x: g * out / x, "(n)->()"), r"NaN[\s\S]*np.array\(\[0.0\]\)"),
        ((sigmoid, lambda g, out, x: g * np.exp(-x) / (1 + np.exp(-x)) ** 2), r"np.array\(-7\d\d.0\)"),
        (
            (lambda a, b: a @ b, lambda g, out, a, b: (g @ b, a.T @ g), "(m,n),(n,p)->(m,p)"),
            "`b` was not transposed",
        ),
        ((np.add, lambda g, out, a, b: g), "1 gradients for 2 inputs"),
    ],
)
def test_wrong_rules_fail_with_a_diagnosis_and_a_test_that_fails_too(case, words):
    with pytest.raises(AssertionError, match=words) as caught:
        testing.check_vjp(*case)
    scope = {"forward": case[0], "vjp": case[1], "sigmoid": sigmoid}
    exec(str(caught.value).split("Regression test:")[1], scope)
    with pytest.raises((AssertionError, ValueError), match=r"FAIL|gradients for"):
        scope["test_vjp_regression"]()


def test_the_domain_is_kept_to():
    sink = queue.SimpleQueue()  # a list would be put back as it was
    testing.check_vjp(np.exp, lambda g, out, x: sink.put(x) or g * out, domain=(2, 5), examples=20)
    seen = np.concatenate([sink.get().ravel() for _ in range(sink.qsize())])
    assert 2 <= min(seen) < max(seen) <= 5


def test_a_search_that_checked_nothing_does_not_pass():
    with pytest.raises(AssertionError, match="Give a domain"):
        testing.check_vjp(lambda x: np.log(-1 - x * x), lambda g, out, x: g, examples=20)


def hinge(w, X, y):
    return np.sum(np.maximum(0, 1 - y * (X @ w)))


def hinge_gradient(w, X, y):
    return -X.T @ (y * (y * (X @ w) < 1))


def hinge_slip(w, X, y):
    return -X.T @ (y * (y * (X @ w) < 0))


@pytest.mark.parametrize(
    ("args", "options"),
    [
        ((np.zeros(2), np.array([[1.0, 0.5], [0.2, -1.0]]), np.array([1.0, -1.0])), {}),
        ((testing.arrays(2), testing.arrays((3, 2)), np.ones(3)), {}),
        ((st.tuples(testing.arrays(1), testing.arrays((2, 1)), testing.arrays(2)),), {}),
        ((), {"signature": "(n),(m,n),(m)"}),
    ],
    ids=["example", "strategies", "one strategy", "signature"],
)
def test_a_whole_loss(args, options):
    testing.check_gradients(hinge, hinge_gradient, *args, **options, examples=20)
    with pytest.raises(AssertionError, match=r"tm.compare\(hinge, hinge_slip, \*args\).assert_ok\(\)"):
        testing.check_gradients(hinge, hinge_slip, *args, **options)


def test_whole_mlp_problems():
    def loss(params, X, Y):
        for l in range(1, len(params) // 2 + 1):
            X = sigmoid(params[f"W{l}"] @ X + params[f"b{l}"])
        return -np.mean(np.log(np.sum(Y * np.exp(X), axis=0) / np.exp(X).sum(axis=0)))

    def by_hand(params, X, Y):
        grads = hand.backward(params, hand.forward(params, X, squash=True), Y)
        return {name: grads[f"d{name}"] for name in params}

    problems = testing.mlp_problems(squash=True).map(lambda p: (p.params, p.X, p.Y))
    assert testing.check_gradients(loss, by_hand, problems, examples=20) is None


def test_a_sort_may_break_ties_its_own_way():
    def vjp(g, out, x):
        last_first = len(x) - 1 - np.argsort(x[::-1], stable=True)
        return g[np.argsort(last_first)]

    testing.check_vjp(np.sort, vjp, "(n)->(n)", examples=60)
