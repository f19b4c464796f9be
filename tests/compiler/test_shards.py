"""Programs that run in shards of rows give what they would whole, with any number of threads."""

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import tinygrad_mlp as tm
from tinygrad_mlp.compiler.passes import shards

RNG = np.random.default_rng(0)


@pytest.fixture
def counts(monkeypatch):
    """Even small programs are split. Gives the numbers of shards that were made."""
    made, rewrite = [], shards._Sharding.rewrite
    monkeypatch.setattr(shards, "_LEAST_CYCLES", 1)
    monkeypatch.setattr(shards, "_LEAST_SHARE", 0)
    monkeypatch.setattr(shards, "_MOST_WASTE", 100)
    monkeypatch.setattr(shards, "_CYCLES_PER_SHARED_BYTE", 0)
    monkeypatch.setattr(
        shards._Sharding, "rewrite", lambda self, r: made.append(self.count) or rewrite(self, r)
    )
    return made


def layers(w, x, picks):
    def loss(w):
        h = np.tanh(x[picks] @ w + np.linspace(0, 1, len(x))[:, None])
        return tm.nn.cross_entropy(h @ w.T, picks % 6)

    return tm.value_and_grad(loss)(w)


def rows_and_extremes(w, x, picks):
    h = np.exp(np.concatenate([x, x[:, ::-1]], 1).cumsum(1)[..., 2:8] @ w / 9)
    return h, h.T[1:], np.broadcast_to(h[:, None], (len(x), 2, 4)), h.max(0), (-h).min(), (h > 1).sum(0)


def rows_that_meet(w, x, picks):
    h = np.sin(np.tanh(x @ w) * 3)
    return h - h.mean(0), h[::-1] * h, h.cumsum(0), h @ h.T, h[picks], h[1:], h.reshape(4, -1) * 2


def members(w, x, picks):
    def loss(x):
        q = (x.reshape(len(x), 3, 2) * 2).reshape(-1, 2) @ w[:2]
        q = q.reshape(len(x), 3, 4).swapaxes(0, 1).copy().swapaxes(0, 1)
        return np.sum(tm.softmax(q @ q.mT)[..., 0] ** 2)

    return tm.value_and_grad(loss)(x)


def inside_a_loop(w, x, picks):
    return tm.scan(lambda w, _: (w - layers(w, x, picks)[1], w.sum()), w, length=3)


@pytest.mark.parametrize("f", [layers, rows_and_extremes, rows_that_meet, members, inside_a_loop])
@pytest.mark.parametrize("rows", [48, 61])  # one with padding
def test_shards_give_the_whole_result(counts, f, rows):
    args = RNG.normal(size=(6, 4)), RNG.normal(size=(rows, 6)), RNG.integers(rows, size=rows)
    for found, expected in zip(tm.jit(f, "native")(*args), f(*args), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-10, atol=1e-12)
    assert counts


@np.errstate(all="ignore")
def test_padding_adds_nothing_even_to_an_infinity(counts):
    x = np.ones((61, 3))
    x[0, 0] = np.inf

    def f(x):
        y = x * x.sum(1, keepdims=True)
        return y.T @ (y + 1), y.sum(0)

    for found, expected in zip(tm.jit(f, "native")(x), f(x), strict=True):
        np.testing.assert_array_equal(found, expected)
    assert 61 % counts[0]


def test_a_failure_in_one_shard_changes_nothing(counts):
    total, table, picks = tm.Tensor(np.zeros(3)), np.ones((5, 3)), np.zeros(64, int)

    def add(table, picks):
        total.data = total.data + (table[picks] * table[picks].sum(1, keepdims=True)).sum(0)

    compiled = tm.jit(add, "native")
    compiled(table, picks)
    picks[50] = 5
    with pytest.raises(IndexError):
        compiled(table, picks)
    assert counts and total.numpy().tolist() == [192] * 3


def test_threads_change_no_bit():
    w, x = RNG.normal(size=(20, 30)).astype("f"), RNG.normal(size=(2003, 20)).astype("f")
    slope = tm.jit(tm.grad(lambda w, x: np.sum(np.tanh(x @ w) ** 2)), "native")
    with threadpool_limits(1):
        alone = slope(w, x)
    assert all((slope(w, x) == alone).all() for _ in range(100))
    np.testing.assert_allclose(alone, slope.__wrapped__(w, x), atol=2e-3)
