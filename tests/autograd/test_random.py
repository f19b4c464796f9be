"""`RandomStream`: its distributions, and the very numbers that a seed gives."""

import numpy as np
import pytest
import scipy.stats

import tinygrad_mlp as tm


def test_the_random_stream_is_seeded_fresh_and_uniform():
    stream = tm.RandomStream(0)
    first, second = stream.uniform(20_000).numpy(), stream.uniform((100, 200)).numpy().ravel()
    assert np.array_equal(tm.RandomStream(0).uniform(20_000).numpy(), first)
    assert not np.array_equal(tm.RandomStream(1).uniform(20_000).numpy(), first)
    assert first.dtype == np.float32 and first.min() >= 0 and first.max() < 1
    assert scipy.stats.kstest(first, "uniform").pvalue > 0.001
    assert np.abs(np.corrcoef([first[1:], first[:-1], second[1:]]) - np.eye(3)).max() < 0.03
    assert scipy.stats.kstest(stream.normal(20_000).numpy(), "norm").pvalue > 0.001
    assert scipy.stats.kstest([stream.uniform(()).item() for _ in range(300)], "uniform").pvalue > 0.001
    with pytest.raises(ValueError, match=r"2\*\*32"):
        stream.uniform((2**16, 2**16 + 1))


def test_the_random_stream_is_the_hash_that_it_says():
    def mix(x, bits, *steps):
        for shift, factor in steps:
            x = (x ^ x >> shift) * factor % 2**bits
        return x

    state = int(np.random.default_rng(7).integers(2**64, dtype=np.uint64)) + 0x9E3779B97F4A7C15
    key = mix(state % 2**64, 64, (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
    counters = [(i * (key >> 32 | 1) + key) % 2**32 for i in range(5)]
    expected = [(mix(c, 32, (16, 0x7FEB352D), (15, 0x846CA68B), (16, 1)) >> 8) / 2**24 for c in counters]
    assert tm.RandomStream(7).uniform(5).tolist() == expected


def test_float64_numbers_have_all_their_bits():
    stream = tm.RandomStream(0)
    first, second = (stream.uniform(20_000, np.float64).numpy() for _ in "ab")
    assert first.dtype == np.float64 and first.min() >= 0 and first.max() < 1
    assert scipy.stats.kstest(first, "uniform").pvalue > 0.001
    assert scipy.stats.kstest(first * 2**40 % 1, "uniform").pvalue > 0.001
    assert np.abs(np.corrcoef([first[1:], first[:-1], second[1:]]) - np.eye(3)).max() < 0.03
    normal = stream.normal((100, 200), float).numpy().ravel()
    assert normal.dtype == np.float64 and scipy.stats.kstest(normal, "norm").pvalue > 0.001


@pytest.mark.parametrize(("low", "high"), [(-3, 4), (0, 8)])
def test_integers_are_even_over_their_range(low, high):
    found, counts = np.unique(tm.RandomStream(0).integers(low, high, 20_000).numpy(), return_counts=True)
    assert found.tolist() == list(range(low, high)) and scipy.stats.chisquare(counts).pvalue > 0.001


def test_every_permutation_is_as_likely():
    stream = tm.RandomStream(0)
    orders = tm.vmap(lambda _: stream.permutation(3))(np.zeros(6000))
    found, counts = np.unique(orders, axis=0, return_counts=True)
    assert np.sort(found).tolist() == [[0, 1, 2]] * 6 and scipy.stats.chisquare(counts).pvalue > 0.001
    assert sorted(stream.permutation(np.eye(3)).tolist()) == np.eye(3)[::-1].tolist()


@pytest.mark.parametrize("backend", ["numpy", None])
def test_compiled_code_draws_the_same_numbers(backend):
    def draws(stream):
        wide = stream.integers(-(2**63), 2**63)
        return stream.uniform((), float), stream.integers(7, shape=(2, 3)), wide, stream.permutation(9)

    eager, traced = tm.RandomStream(3), tm.RandomStream(3)
    compiled = tm.jit(lambda: draws(traced), backend=backend)
    for _ in range(3):
        assert [x.tolist() for x in compiled()] == [x.tolist() for x in draws(eager)]
    assert compiled.traces == 1


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda stream: stream.integers(0), "low < high"),
        (lambda stream: stream.integers(3 * 2**61), "power of two"),
        (lambda stream: stream.permutation(-1), "shape -1"),
        (lambda stream: stream.uniform(3, int), "float32 or float64"),
    ],
)
def test_a_refused_draw_leaves_the_stream_as_it_was(mistake, message):
    stream = tm.RandomStream(0)
    with pytest.raises((ValueError, TypeError), match=message):
        mistake(stream)
    assert stream.state.tolist() == tm.RandomStream(0).state.tolist()
