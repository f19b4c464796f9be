"""A large captured array is read in place only where that is the same as running the function again."""

import dataclasses
import operator

import numpy as np
import pytest

import tinygrad_mlp as tm

N = 100
GLOBAL = np.zeros((N, N))


@dataclasses.dataclass
class Problem:
    A: np.ndarray

    def loss(self, x):
        return np.sum(np.tanh(self.A @ x))


def read_in_place(A):
    scale = 0.5

    def product(v):
        return A @ v

    return {
        "on the left": lambda x: np.sum(np.tanh(A @ x)),
        "on the right": lambda x: np.sum(np.tanh(x @ A)),
        "transposed": lambda x: np.sum(np.tanh(A.T @ np.sin(A @ x)) * (x @ A.T)),
        "measured": lambda x: np.sum(np.tanh(A @ (x[::-1] * scale + 1))) / len(A) / A.shape[1],
        "elementwise": lambda x: np.sum(np.tanh(A * x - A / (x + 9))),
        "in a helper": lambda x: np.sum(np.tanh(product(product(x)))),
    }


def looked_at(A):
    problem, both, other_name, view = Problem(A), [A], A, A[0]
    get, fetch = operator.attrgetter("A"), getattr

    def product(v):
        return A @ v

    def in_a_loop(x):
        total = 0
        for v in x, np.ones(N):
            total = total + np.sum(x * (A @ v))
        return total

    def by_default(x, B=A):
        return np.sum(np.tanh(A @ x)) * B[0, 0]

    def assigned(x):
        return np.sum(np.tanh((B := A) @ x)) * B[0, 0]

    def by_locals(x):
        return np.sum(np.tanh(A @ x)) * locals()["A"][0, 0]

    def by_generator(x):
        return sum(np.sum(x * (A @ v)) for v in (x, np.ones(N)))

    return {
        "a method": lambda x: np.sum(np.tanh(A @ x)) * A.max(),
        "an entry": lambda x: np.sum(np.tanh(A @ x)) * A[0, 0],
        "a function": lambda x: np.sum(np.tanh(A @ x)) * np.trace(A),
        "with a number": lambda x: np.sum(np.tanh(A @ x + (A * 2) @ x)),
        "with itself": lambda x: np.sum(np.tanh(A @ x + A @ A @ x)),
        "negated": lambda x: np.sum(np.tanh(A @ x + x @ -A * 2)),
        "a helper on an array": lambda x: np.sum(np.tanh(product(x)) * product(np.ones(N))),
        "another name": lambda x: np.sum(np.tanh(A @ x)) * other_name[0, 0],
        "a list": lambda x: np.sum(np.tanh(A @ x)) * both[0][0, 0],
        "a view": lambda x: np.sum(np.tanh(A @ x)) * view[0],
        "an attribute": lambda x: np.sum(np.tanh(A @ x)) * problem.A[0, 0],
        "getattr": lambda x: problem.loss(x) * vars(problem)["A"][0, 0],
        "a condition": lambda x: np.sum(np.tanh(A @ x)) * (2 if (A * tm.Tensor(1.0)).sum() > 0 else 3),
        "attrgetter": lambda x: problem.loss(x) * get(problem)[0, 0],
        "an alias of getattr": lambda x: problem.loss(x) * fetch(problem, "A")[0, 0],
        "a loop": in_a_loop,
        "a default": by_default,
        "assigned": assigned,
        "locals": by_locals,
        "a generator": by_generator,
    }


def traces_while_overwritten(jit, f, A):
    rng, compiled = np.random.default_rng(0), jit(tm.value_and_grad(f))
    for offset in 0.01, -0.01, 0.01:
        A[...], x = rng.normal(offset, 0.1, A.shape), rng.normal(size=N)
        for found, expected in zip(compiled(x), tm.value_and_grad(f)(x), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-11)
    return compiled.traces


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("case", read_in_place(None))
def test_an_operand_is_read_in_place(jit, case, order):
    A = np.zeros((N, N), order=order)
    assert traces_while_overwritten(jit, read_in_place(A)[case], A) == 1


def test_a_global_is_read_in_place(jit):
    assert traces_while_overwritten(jit, lambda x: np.sum(np.tanh(GLOBAL @ x)), GLOBAL) == 1


@pytest.mark.parametrize("case", looked_at(GLOBAL))
def test_an_array_that_python_has_looked_at_is_compared(jit, case):
    A = np.zeros((N, N))
    assert traces_while_overwritten(jit, looked_at(A)[case], A) == 3


def test_a_rebound_or_reshaped_array_brings_a_new_trace(jit):
    A = np.ones((N, 2 * N))
    f = jit(lambda x: (A * x).sum(axis=0))
    assert f(np.array(1.0)).tolist() == [N] * 2 * N
    A.resize((2 * N, N), refcheck=False)
    assert f(np.array(1.0)).tolist() == [2 * N] * N
    A = np.zeros((2 * N, N))
    assert not f(np.array(1.0)).any()


def test_an_array_that_the_step_writes_through_a_tensor(jit):
    def run(wrap):
        w = tm.Tensor(np.ones((N, N)))
        A = w.data

        def step(x):
            w[...] = w * 2
            return (A * x).sum()

        step = wrap(step)
        return [float(step(np.array(1.0))) for _ in range(3)]

    with pytest.warns(tm.EagerWarning, match="that it writes to"):
        assert run(jit) == run(lambda f: f)


def test_python_may_look_at_its_product_with_a_float_argument(jit):
    A = np.ones((N, N))
    f = jit(lambda x, s: x * float((A * s).max()))
    assert [f(np.ones(1), s)[0] for s in (2.0, 3.0)] == [2, 3]
