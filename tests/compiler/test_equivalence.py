"""Compiled code gives what eager code gives."""

import dataclasses

import numpy as np
import pytest
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st

import tinygrad_mlp as tm
from tests.compiler.programs import SIDES, pick, random_inputs, random_program
from tinygrad_mlp.autograd import tree
from tinygrad_mlp.compiler.native import kernels, machine

SEEDS = st.integers(0, 2**32)
DTYPES = st.sampled_from([np.float32, np.float64])
FEWER = settings(max_examples=settings().max_examples // 2)

pytestmark = pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")


def assert_same(compiled, eager):
    (ours, structure), (theirs, expected) = tree.flatten(compiled), tree.flatten(eager)
    assert structure == expected
    for a, b in zip(ours, theirs, strict=True):
        assert type(a) is type(b)
        a, b = (x.numpy() if isinstance(x, tm.Tensor) else np.asarray(x) for x in (a, b))
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        rounding = 500 * np.finfo(b.dtype).eps if b.dtype.kind == "f" else 0
        np.testing.assert_allclose(a, b, rounding, rounding * np.abs(b[np.isfinite(b)]).max(initial=1))


def check_program(jit, seed, length, dtype):
    f = tm.value_and_grad(random_program(seed, length), has_aux=True)
    compiled = jit(f)
    for call in range(2):
        inputs = random_inputs(np.random.default_rng(seed), dtype)
        inputs = [np.asarray(x + dtype(call / 4)) for x in inputs]
        assert_same(compiled(inputs), f(inputs))
    assert compiled.traces == 1


@given(SEEDS, st.integers(1, 12), DTYPES)
def test_random_programs_and_their_gradients(jit, seed, length, dtype):
    check_program(jit, seed, length, dtype)


@pytest.mark.parametrize("vector_bytes", [16, 32])
@FEWER
@given(SEEDS, DTYPES)
def test_narrower_vectors_than_the_hosts(vector_bytes, seed, dtype):
    target = dataclasses.replace(machine.host(), vector_bytes=vector_bytes, registers=16)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine, "host", lambda: target)
        check_program(tm.jit, seed, 6, dtype)


@given(
    st.lists(st.sampled_from([*SIDES, 100, 257]), min_size=3, max_size=3),
    st.booleans(),
    st.booleans(),
    DTYPES,
)
def test_products_of_every_shape_and_order_update_in_place(jit, sides, flip_a, flip_b, dtype):
    m, k, n = sides
    rng = np.random.default_rng(0)
    a = rng.normal(size=(k, m) if flip_a else (m, k)).astype(dtype)
    b = rng.normal(size=(n, k) if flip_b else (k, n)).astype(dtype)
    total = tm.Tensor(np.ones((m, n), dtype))

    def accumulate(a, b):
        total[...] += (a.T if flip_a else a) @ (b.T if flip_b else b)

    jit(accumulate).repeat(2, a, b)
    assert_same(total.numpy(), 1 + 2 * (a.T if flip_a else a) @ (b.T if flip_b else b))


@FEWER
@given(
    st.lists(st.sampled_from([*SIDES[1:], 130]), min_size=2, max_size=4),
    st.sampled_from(SIDES),
    st.sampled_from(["relu", "tanh", "sigmoid"]),
    st.sampled_from(["softmax", "sigmoid", "linear"]),
    st.sampled_from(
        [
            lambda p: tm.optim.SGD(p, 0.1),
            lambda p: tm.optim.SGD(p, 0.1, momentum=0.9, nesterov=True, clip_norm=0.5),
            lambda p: tm.optim.Adam(p, 0.01, eps=1e-3, weight_decay=0.1),
            lambda p: tm.optim.AdamW(p, 0.01, eps=1e-3),
        ]
    ),
)
def test_training_steps(jit, sizes, batch, activation, head, optimizer):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(batch, sizes[0]))
    y = rng.integers(sizes[-1], size=batch) if head == "softmax" else rng.random((batch, sizes[-1]))

    def train(wrap):
        model = tm.MLP(sizes, activation, head, dropout=0.25, dtype="float64", seed=0)
        opt = optimizer(model.parameters())

        @wrap
        def step(X, y):
            opt.zero_grad()
            loss = model.loss(X, y)
            loss.backward()
            opt.step()
            return loss

        return [step(X, y) for _ in range(3)], [(p.data, p.grad) for p in model.parameters()]

    assert_same(train(jit), train(lambda f: f))


@pytest.mark.parametrize(
    "transform",
    [tm.jacobian, tm.hessian, lambda f: lambda x: tm.hvp(f, x, x), lambda f: lambda x: tm.jvp(f, (x,), (x,))],
)
def test_higher_derivatives(jit, transform):
    A = np.random.default_rng(0).normal(size=(9, 9))
    f = transform(
        lambda x: np.sum(np.tanh(A @ x)[1:] * x[:-1] ** 2) + np.linalg.slogdet(A + np.outer(x, x))[1]
    )
    compiled = jit(f)
    for x in np.linspace(-1, 1, 18).reshape(2, 9):
        assert_same(compiled(x), f(x))


def test_what_is_not_selected_contributes_zero(jit):
    X = np.random.default_rng(0).normal(size=(40, 20))
    X[3], X[7, 2] = np.nan, np.inf
    valid = np.isfinite(X).all(axis=1)

    def loss(W, X, valid):
        return np.where(valid[:, None], np.tanh(X @ W), 0).sum()

    for W in np.full((20, 1), 0.1), np.full((20, 33), 0.1):
        expected = X[valid].T @ (1 - np.tanh(X[valid] @ W) ** 2)
        assert_same(jit(tm.grad(loss))(W, X, valid), expected)
    slope = jit(tm.grad(lambda x: np.where(x > 0, np.sqrt(x), x).sum()))
    assert slope(np.array([-4.0, 4.0])).tolist() == [1, 0.25]


def test_log_of_an_underflowed_probability_after_tracing_an_ordinary_one(jit):
    f = jit(tm.value_and_grad(lambda z: tm.softmax(z).log()[1] + tm.sigmoid(z).log()[1]))
    f(np.array([1.0, -1.0]))
    value, grad = f(np.array([1000.0, -1000.0]))
    assert (value, grad.tolist()) == (-3000, [-1, 2])


def test_long_float32_sums_keep_their_digits(jit):
    x = np.full(3_000_000, 0.1, np.float32)
    assert jit(lambda x: x.sum())(x) == pytest.approx(x.sum(dtype=np.float64), rel=1e-6)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int16, np.int64, np.uint64, np.float16])
def test_other_dtypes(jit, dtype):
    def f(x):
        return (
            x + x,
            x * 2.5,
            x > 1,
            x < -1,
            x.sum(),
            x.max(),
            x[::-1] == x,
            np.argmax(x),
            x.astype(np.float32),
        )

    x = (np.arange(37) * 7).astype(dtype)
    assert_same(jit(f)(x), f(x))


def test_empty_arrays(jit):
    f = tm.value_and_grad(lambda w, X: np.sum(np.tanh(X @ w)) + w.sum())
    args = np.ones(3), np.empty((0, 3))
    assert_same(jit(f)(*args), f(*args))


def test_a_program_too_long_to_compile_runs_on_numpy(monkeypatch):
    monkeypatch.setattr(kernels, "MOST_LINES", 5)
    monkeypatch.setattr(machine, "load", None)
    check_program(tm.jit, 3, 8, np.float64)


def check_updates(jit, seed, length, sides=SIDES):
    program = tm.value_and_grad(random_program(seed, length), has_aux=True)

    def run(wrap):
        state = [tm.Tensor(x) for x in random_inputs(np.random.default_rng(seed), np.float64, sides)]

        @wrap
        def step():
            rng = np.random.default_rng(seed)
            (_, values), grads = program(state)
            offers = [*values, *grads, *(x.copy() for x in state), *(x.T.copy() for x in state)]
            for x in state:
                new = pick(rng, [offer for offer in offers if offer.shape == x.shape])
                x[...] = pick(rng, [new, x - 0.1 * new, np.tanh(new), x * 0.9 + new.mean()])

        step()
        step()
        return state

    assert_same(run(jit), run(lambda f: f))


@given(SEEDS, st.integers(1, 6))
def test_random_programs_that_overwrite_their_inputs(jit, seed, length):
    check_updates(jit, seed, length)


@FEWER
@given(SEEDS, st.integers(1, 6))
def test_arrays_large_enough_for_threads_and_blocks(jit, seed, length):
    check_updates(jit, seed, length, [3, 257, 300])


@FEWER
@given(
    st.sampled_from([(20_011,), (150, 131)]), st.lists(st.integers(0, 3), min_size=3, max_size=3), st.data()
)
def test_derivatives_of_shifted_slices(jit, shape, shifts, data):
    axis = data.draw(st.integers(0, len(shape) - 1))

    def f(x):
        a, b, c = (x[(slice(None),) * axis + (slice(i, shape[axis] - 3 + i),)] for i in shifts)
        return np.sum((a - b**2) ** 2 * c) + np.sum(np.tanh(x) * x)

    def derivatives(x):
        return tm.grad(f)(x), tm.hvp(f, x, x)

    x = np.random.default_rng(0).normal(size=shape)
    assert_same(jit(derivatives)(x), derivatives(x))


@pytest.mark.parametrize("shapes", [((1, 1), (1, 5)), ((5, 1), (1, 1)), ((1, 1), (1, 1)), ((4, 1), (1, 5))])
def test_zero_times_nan_in_a_product_is_nan(jit, shapes):
    for fills in (0.0, np.nan), (np.nan, 0.0):
        a, b = map(np.full, shapes, fills)
        assert np.isnan(jit(np.matmul)(a, b)).all()


def test_adding_zero_clears_the_sign_of_zero(jit):
    for f in lambda x: 1 / (x + 0), lambda x: 1 / (0 + x):
        with np.errstate(divide="ignore"):
            assert jit(f)(np.array([-0.0, 2.0])).tolist() == [np.inf, 0.5]


def test_a_tensor_is_overwritten_only_after_its_last_reader(jit):
    old, x = np.random.default_rng(0).normal(size=(2, 40, 40))
    w = tm.Tensor(old)

    @jit
    def step(x):
        new = np.tanh(x @ x)  # ready before the product that still needs the old values
        result = w @ new
        w.data = new
        return result

    assert_same(step(x).numpy(), old @ np.tanh(x @ x))
    assert_same(w.numpy(), np.tanh(x @ x))


@pytest.mark.parametrize("rows, classes", [(1, 2), (40, 3), (3, 16), (40, 17), (5, 300), (2, 1100)])
@pytest.mark.parametrize("scale", [1, 100])
def test_a_cross_entropy_and_its_gradient(jit, rows, classes, scale):
    rng = np.random.default_rng(0)
    z, y = rng.normal(size=(rows, classes)), rng.integers(classes, size=rows)
    f = jit(tm.value_and_grad(lambda z, y: tm.nn.cross_entropy(z * 1.5, y)))
    f(z, y)
    log_p = scipy.special.log_softmax(z * scale * 1.5, axis=1)
    loss, gradient = f(z * scale, y)
    np.testing.assert_allclose(loss, -log_p[np.arange(rows), y].mean(), rtol=1e-12, atol=1e-15)
    np.testing.assert_allclose(gradient, 1.5 * (np.exp(log_p) - np.eye(classes)[y]) / rows, atol=1e-13)
    for bad in -1, classes:
        with pytest.raises(ValueError, match=f"Label {bad} in row 0"):
            f(z, np.full(rows, bad))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("classes", [3, 9, 13, 16, 21])
def test_equal_scores_get_equal_probabilities(jit, dtype, classes):
    def both(z):
        return tm.softmax(z), np.exp(tm.log_softmax(z)), tm.log_softmax(z)

    z = np.random.default_rng(0).normal(size=(50, classes)).astype(dtype)
    z[:, -1] = z[:, 0]
    for found, expected in zip((*both(z), *jit(both)(z)), both(z) * 2, strict=True):
        np.testing.assert_array_equal(found.numpy()[:, 0], found.numpy()[:, -1])
        np.testing.assert_allclose(found.numpy(), expected.numpy(), rtol=1e-5)
