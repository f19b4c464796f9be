"""Code written for arrays, run unchanged on Tensors."""

import operator

import numpy as np
import pandas as pd
import pytest

import tinygrad_mlp as tm
from tests.autograd.calls import assert_close, finite_jacobian

X = np.random.default_rng(0).normal(size=(6, 4))
y = np.array([0, 3, 1, 1, 2, 0])


def softmax_classifier(W):
    hidden = np.maximum(0, np.dot(X, W))
    hidden[hidden > 2] *= 0.5
    scores = hidden.dot(W.T)
    scores -= np.max(scores, axis=1, keepdims=True)
    probabilities = np.exp(scores)
    probabilities /= probabilities.sum(axis=1)[:, np.newaxis]
    loss = -np.log(probabilities[range(len(X)), y]).mean()
    loss += 0.5e-3 * np.sum(W * W)
    return np.squeeze(loss)


def hinge(W):
    scores = X @ W
    margins = np.maximum(0, scores - scores[np.arange(6), y].reshape(-1, 1) + 1)
    margins[np.arange(6), y] = 0
    return margins.sum() / X.shape[0]


def attention(W):
    normalised = (X @ W - (X @ W).mean(0)) / np.sqrt((X @ W).var(0) + 1e-5)
    heads = normalised.reshape(6, 2, 2).transpose(1, 0, 2)
    scores = np.where(np.tril(np.ones((6, 6))) == 0, -np.inf, heads @ heads.swapaxes(-1, -2) / np.sqrt(2))
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    mixed = np.einsum("hqk,hkd->qhd", weights / weights.sum(-1, keepdims=True), heads, optimize=True)
    return np.abs(mixed.reshape(6, -1)).mean()


def recurrent(W):
    states = np.zeros_like(W, shape=(7, 2))
    for t, x in enumerate(X):
        gate, candidate = np.split(W @ np.hstack([states[t], x[:2]]), 2)
        gate = 1 / (1 + np.exp(-gate))
        states[t + 1] = gate * states[t] + (1 - gate) * np.tanh(candidate)
    return sum(np.linalg.norm(state) for state in states[1:])


def gaussian_process(W):
    points = X @ W
    K = np.exp(-0.5 * ((points[:, None] - points[None]) ** 2).sum(-1))
    K[np.diag_indices_from(K)] += 0.1
    L = np.linalg.cholesky(K)
    return 0.5 * y @ np.linalg.solve(L.T, np.linalg.solve(L, y)) + np.log(np.diag(L)).sum()


def particles(W):
    distances = np.sqrt(np.square(W[:, None, :] - W[None, :, :]).sum(axis=2))
    np.fill_diagonal(distances, np.inf)
    return np.sum(1 / distances) + distances[np.triu_indices(4, 1)].min()


def convolution(W):
    image = np.pad(X, 1, mode="constant")
    out = np.empty_like(W, shape=(5, 3))
    for i, j in np.ndindex(*out.shape):
        out[i, j] = np.sum(image[i : i + 4, j : j + 4] * W)
    return out[:4, :2].reshape(2, 2, 1, 2).max(axis=(1, 3)).std(ddof=1)


@pytest.mark.parametrize(
    "f", [softmax_classifier, hinge, attention, recurrent, gaussian_process, particles, convolution]
)
def test_models_as_people_write_them(f):
    W = np.random.default_rng(1).normal(size=(4, 4))
    value, gradient = tm.value_and_grad(f)(W)
    assert_close(value, f(W))
    assert_close(gradient.ravel(), finite_jacobian(lambda w: f(w.reshape(4, 4)), W.ravel())[0], 1e-7)


ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"]
BITWISE = ["and_", "or_", "xor", "rshift"]


@pytest.mark.parametrize("name", [*ARITHMETIC, *BITWISE, "lt", "le", "gt", "ge", "eq", "ne"])
def test_operators_from_either_side_and_in_place(name):
    a, b = np.array([[[1, 5], [3, 2]], [[2, 3], [3, 1]]], int if name in BITWISE else float)
    f = getattr(operator, name)
    in_place = getattr(operator, "i" + name.rstrip("_"), f)
    for ours in (
        f(tm.Tensor(a), b),
        f(a, tm.Tensor(b)),
        f(a.tolist(), tm.Tensor(b)),
        in_place(tm.Tensor(a), b),
    ):
        assert_close(ours, f(a, b))


def test_methods_are_the_functions_of_the_same_name():
    x = tm.Tensor([[0.5, 1.5], [2.0, 0.25]])
    for name in set(dir(tm.Tensor)) & set(tm.__all__) - set(dir(np.ndarray)) - {"grad"}:
        others = [x.T] * (
            name in ("add", "subtract", "multiply", "divide", "power", "matmul", "maximum", "minimum")
        )
        assert_close(getattr(x, name)(*others), getattr(tm, name)(x, *others))
    assert_close(x.mT, x.transpose(1, 0))
    assert_close(-x, 0 - (+x))


def test_float32_stays_float32_with_python_numbers():
    x = tm.Tensor(np.ones(2, np.float32), True)
    loss = (2 ** (1 - x / 3) * 0.5 + tm.xlogy(x, 2) + np.where(x > 0, x, 0.5)).mean()
    loss.backward()
    assert loss.dtype == x.grad.dtype == np.float32
    x.grad = None
    (x * np.ones(2)).sum().backward()
    assert x.grad.dtype == np.float32


@pytest.mark.parametrize(
    "data",
    [
        [[1, 2], [3, 4]],
        np.array([[1, 2], [3, 4]], ">f8"),
        np.array([[1, 3], [2, 4]], np.uint8).T,
        np.array([[1, 2], [3, 4]], np.float16),
        pd.DataFrame({"a": [True, 3], "b": [2.0, 4.0]}),
    ],
)
def test_data_as_users_hold_it(data):
    assert tm.grad(lambda w: (data * w).sum() + tm.matmul(data, w).sum())(np.ones(2)).tolist() == [8, 12]
    assert tm.grad(lambda x: (x * x).sum())(data if type(data) is not list else np.array(data)).sum() == 20
    assert tm.Tensor(data, requires_grad=True).tolist() == [[1, 2], [3, 4]]


def test_looking_at_a_recorded_tensor_simply_works():
    x = tm.Tensor([1.0, 3.0, 2.0], True, np.float32, "x")
    assert (len(x), int(x[1]), f"{x[0]:.2f}", 3 in x, 4 in x, x == None) == (3, 3, "1.00", True, False, False)  # noqa: E711
    assert type(x > 1) is np.ndarray and "abc"[x.argmax()] == "b" == "abc"[tm.argmax(x)]
    assert np.allclose(x, [1, 3, 2]) and np.result_type(x, 1.0) == np.float32
    assert np.where(x - 1)[0].tolist() == [1, 2] and x[[]].shape == (0,)
    assert not np.floor(x).requires_grad and not x.astype(int).requires_grad
    assert np.quantile(x.detach(), 0.5) == 2
    assert f"{x}" == "Tensor([1., 3., 2.], dtype=float32, requires_grad=True, name='x')"
    assert repr(x.astype(float).sum()) == "Tensor(6., op=sum)"
    total = np.ones(3)
    total += x.detach()
    assert total.tolist() == [2, 4, 3]


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.clip(x, max=0.5) + x.clip(min=-0.5),
        lambda x: np.add(x, 1, dtype=np.float32),
        lambda x: np.inner(x[0], x[1]) + np.inner(2, x),
        lambda x: np.prod(x[:0], 0),
        lambda x: np.dot(x, x.T, np.zeros_like(x, shape=(6, 6))),
        lambda x: x.clip(0, 1, np.zeros_like(x)) + x.max(0, None, True),
        lambda x: np.stack(divmod(x.real, 0.7)) + x.conj() * x.nbytes,
        lambda x: round(x[0, 0], 1) + round(x[1, 2] * 9),
        lambda x: np.linalg.norm(x, 1, (1, 0)),
        lambda x: np.diff(np.floor(x).astype(bool), 2),
        lambda x: np.nan_to_num(x.astype(int)),
        lambda x: np.trapezoid(x, x[:, 0], axis=0) + np.trapezoid(x[:4], x[0], axis=1),
        lambda x: (
            np.einsum(x, [0, 1], x, [0, 2], x, [3, 2], [3, 1]) + np.einsum(x, [0, 1], x[0], [1])[:, None]
        ),
        lambda x: np.einsum(x, [1, 0]) + np.einsum(x, [0, 1], [1, 0]),
        lambda x: np.einsum("ij,ij->i", x, x[::-1]),
        lambda x: np.einsum("iii->i", x.reshape(2, 2, 6)[..., :2]),
        lambda x: np.linalg.norm(x, 0, axis=1),
        lambda x: np.einsum("ijk,ijk->i", x[None], x[None]),
        lambda x: np.var(x, ddof=24) + np.cov(x, ddof=4),
        lambda x: np.stack([np.convolve(x[:, 0], x[0, :n], "same") for n in (1, 2, 3, 4)]),
        lambda x: np.linalg.matrix_power(x[:4], 7),
        lambda x: np.std(x[x > 9]) + np.std(x[:1], 0, ddof=1),
        lambda x: np.std(x, 0, where=x > 1),
        lambda x: np.interp(x.astype(int), [-1, 0, 1, 1], np.where([0, 0, 1, 0], np.nan, x[0])),
        lambda x: np.interp(np.where(x > 1, np.nan, x), [0, 1], x[0, :2]),
        lambda x: np.median(np.where(x > 0, np.inf, x), 1),
        lambda x: np.linspace(x[0], 9, 4, dtype=int),
        lambda x: np.bincount((x[0] > 0) * 2) + np.bincount(abs(x[0]).astype(int), minlength=3),
        lambda x: x * np.size(x, axis=-1),
        lambda x: np.add(x[0], 1, out=np.zeros_like(x)) + np.clip(x[0], 0, 1, out=np.zeros_like(x)),
        lambda x: np.add(x, 1, where=True, casting="same_kind"),
        lambda x: np.multiply(x, 9, out=np.zeros_like(x, int), casting="unsafe"),
        lambda x: x.astype(np.float32, order="F", casting="same_kind") + x.item(3),
        lambda x: (x > 0).sum(dtype=np.int8) + (x * 50).astype(np.int8).cumsum(dtype=np.int8),
        lambda x: np.clip(abs(x * 50).astype(np.uint8), -1, 300),
        lambda x: np.convolve(x[0], np.array([np.inf, 1])),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_rarer_spellings(f):
    assert_close(f(tm.Tensor(X, True)), f(X))
    assert f(tm.Tensor(X, True)).dtype == f(X).dtype


@pytest.mark.parametrize("total", [np.zeros(1), np.zeros(1, np.int16), np.zeros(1, np.uint8)])
@pytest.mark.parametrize("terms", [np.ones(3, bool), np.full(3, 200, np.uint8), 100])
def test_add_at_adds_in_the_dtype_of_the_total(total, terms):
    ours, theirs = tm.Tensor(total), total.copy()
    np.add.at(ours, [0, 0, 0], terms)
    np.add.at(theirs, [0, 0, 0], terms)
    assert ours.tolist() == theirs.tolist()


def test_reshape_copies_when_told_to():
    x = tm.Tensor(np.zeros((2, 3)))
    x.reshape(6, copy=True)[0] = 1
    np.reshape(x, 6, copy=False)[1] = 2
    assert x[0].tolist() == [0, 2, 0]
    with pytest.raises(ValueError, match=r"reshape|copy"):
        x.T.reshape(6, copy=False)


class Plain:
    def __radd__(self, other):
        return "theirs"

    __rmul__ = __rpow__ = __rmatmul__ = __gt__ = __eq__ = __radd__


class OptedOut(Plain):
    __array_ufunc__ = None

    def __array__(self, dtype=None, copy=None):
        return np.ones(2)


class Overriding:
    def __array_ufunc__(self, *args, **kwargs):
        return "theirs"

    __array_function__ = __array_ufunc__


@pytest.mark.parametrize("other", [Plain(), OptedOut(), Overriding()])
def test_a_foreign_operand_gets_its_turn(other):
    x = tm.Tensor([1.0, 2.0], True)
    assert [x + other, x * other, x**other, x @ other, x < other, x == other] == ["theirs"] * 6
    if isinstance(other, Overriding):
        assert np.add(x, other) == np.concatenate([x, other]) == "theirs"
    else:
        with pytest.raises(TypeError):
            x += other


def test_a_compiled_bincount_has_a_fixed_length():
    count = tm.jit(lambda bins, weights: np.bincount(bins, weights, minlength=3))
    for bins in ([0, 0, 1], [2, 1, 2]):
        assert_close(count(np.array(bins), X[0, :3]), np.bincount(bins, X[0, :3], 3))
    with pytest.raises(tm.UnsupportedError, match="minlength"):
        tm.jit(lambda bins: np.bincount(bins, minlength=3))(np.array([3]))


def test_positions_to_delete_or_insert_at_may_be_a_tensor():
    x, at = tm.Tensor([1.0, 2, 3]), tm.Tensor(1)
    assert (np.delete(x, at).tolist(), np.insert(x, at, 0).tolist()) == ([1, 3], [1, 0, 2, 3])


@pytest.mark.parametrize("f", [lambda m: m**2, lambda m: np.power(m, 2), lambda m: m**3, lambda m: m[0] ** 2])
def test_powers_of_a_mask_have_numpys_dtype(f):
    mask = np.array([True, False])
    assert f(tm.Tensor(mask)).dtype == f(mask).dtype


@pytest.mark.parametrize("like", [np.zeros_like, np.ones_like, lambda x: np.full_like(x, 2, np.float32)])
def test_a_new_array_like_another_has_its_order_in_memory(like):
    def written(x):
        new = like(x.transpose(1, 2, 0))
        new.transpose(2, 0, 1).reshape(-1)[1] = 7  # a view only in that order
        return new.tolist()

    assert written(tm.Tensor(np.ones((2, 2, 2)))) == written(np.ones((2, 2, 2)))


@pytest.mark.parametrize("f", [lambda x: np.median(x[0, 0, 0, ...], keepdims=True), lambda x: x.diagonal(1)])
def test_results_that_are_contiguous_arrays_by_a_hair(f):
    value = f(tm.Tensor(np.ones((2, 2, 2))))._read()
    assert isinstance(value, np.ndarray) and value.flags.c_contiguous
