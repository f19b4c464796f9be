"""A step of a compiled `scan` means what it does eagerly, or is refused."""

import functools
import types

import numpy as np
import pytest

import tinygrad_mlp as tm

XS = np.arange(40.0)
LARGE = np.eye(100)


@pytest.mark.parametrize(
    ("make", "late"),
    [
        (list, lambda state: state.append(0) or len(state) > 9),
        (lambda: np.zeros(1), lambda state: np.add(state, 1, out=state)[0] > 9),
        (types.SimpleNamespace, lambda state: setattr(state, "n", getattr(state, "n", 0) + 1) or state.n > 9),
        (lambda: {"first": 1}, lambda state: state.pop("first", 0)),
        (lambda: np.random.default_rng(0), lambda state: state.random() > 0.9),
    ],
)
@pytest.mark.parametrize("around", [lambda f: f, lambda f: lambda xs: tm.vmap(f)(xs[None])])
def test_a_change_to_a_local_object_is_refused_even_if_it_shows_late(make, late, around):
    def f(xs):
        state = make()
        return tm.scan(lambda total, x: (total + x * bool(late(state)), None), 0.0, xs)[0]

    with pytest.raises(tm.TraceError, match=r"(?s)A step of scan changes.*state.*test_steps"):
        tm.jit(around(f), "numpy")(XS)


def test_a_step_that_takes_from_an_iterator_runs_eagerly():
    def f(xs):
        weights = iter([1] * 39 + [0])
        return tm.scan(lambda total, x: (total + x * next(weights), None), 0.0, xs)[0]

    with pytest.warns(tm.EagerWarning, match="weights, an iterator"):
        assert tm.jit(f, "numpy")(XS) == XS[:-1].sum()


def test_a_step_may_fill_a_cache_and_hold_a_large_array():
    ones = functools.cache(np.ones)

    def f(xs):
        matrix = LARGE
        return tm.scan(lambda h, x: (matrix @ h + x * ones(100), None), np.zeros(100), xs)[0]

    jitted = tm.jit(f, "numpy")
    assert [jitted(XS)[0] for _ in range(3)] == [XS.sum()] * 3 and jitted.traces == 1


def test_a_step_gets_numpys_scalars_which_never_change(jit):
    def step(total, x):
        before = total
        total += x * (not isinstance(x, tm.Tensor))
        return total, before

    found = jit(lambda xs: tm.scan(step, np.float64(0), xs)[1])(XS)
    np.testing.assert_array_equal(found, np.cumsum(XS) - XS)


def test_a_scan_in_a_stored_partial_runs_eagerly():
    loop = functools.partial(tm.scan, length=4)

    def f(x):
        count = [0]

        def step(carry, _):
            count[0] = min(count[0] + 1, 2)
            return carry + count[0], None

        return loop(step, x)[0]

    with pytest.warns(tm.EagerWarning, match="calls it by name"):
        assert tm.jit(f)(np.zeros(2)).tolist() == [7, 7]
