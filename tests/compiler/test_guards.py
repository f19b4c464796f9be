"""No way of changing state leaves a compiled function stale: it is watched, or the call runs eagerly."""

import contextlib
import sys
import types
import warnings

import numpy as np
import pytest

import tinygrad_mlp as tm
from tests.compiler import ways

X = np.arange(1.0, 4.0)


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs source in a new module, and gives its function `f`."""
    module = types.ModuleType("ways_module")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    with contextlib.ExitStack() as stack:
        vars(module).update(patch=monkeypatch, folder=tmp_path, stack=stack)
        yield lambda *lines: exec("\n".join(lines), vars(module)) or module.f


def assert_compiled(jitted, *args):
    plain, jitted.__wrapped__ = jitted.__wrapped__, None
    jitted(*args)
    jitted.__wrapped__ = plain


def follow(run, setup, read, change):
    f = run(ways.PRELUDE, setup, f"def f(x): return x * ({read})")
    jitted, seen = tm.jit(f, "numpy"), []
    for step in "", change:
        run(step)
        found = [jitted(X) for _ in range(3)]
        seen.append(np.asarray(f(X)))
        np.testing.assert_allclose(found, [seen[-1]] * 3, rtol=1e-6)
    assert not np.allclose(*seen)
    return jitted


@pytest.mark.parametrize(("setup", "read", "change"), ways.WATCHED, ids=[way[1] for way in ways.WATCHED])
def test_watched_state_is_compiled_and_never_stale(run, setup, read, change):
    with warnings.catch_warnings():
        warnings.simplefilter("error", tm.EagerWarning)
        assert_compiled(follow(run, setup, read, change), X)


@pytest.mark.parametrize("way", ways.UNWATCHED, ids=[way[1] for way in ways.UNWATCHED])
def test_other_state_runs_eagerly_with_one_warning(run, way):
    with pytest.warns(tm.EagerWarning, match=rf"it uses [\w.]*({way[3]})\b") as caught:
        follow(run, *way[:3])
    assert [w.filename for w in caught if w.category is tm.EagerWarning] == [__file__]


@pytest.mark.parametrize(
    ("setup", "read"),
    [
        ("", "time.monotonic_ns()"),
        ("from time import process_time_ns as clock", "clock()"),
        ("def g(clock=time.perf_counter_ns): return clock()", "g()"),
        ("def g():\n from time import perf_counter_ns\n return perf_counter_ns()", "g()"),
        ("", "datetime.datetime.now().microsecond"),
        ("", "same(datetime.datetime).now().microsecond"),
        ("", "np.datetime64('now').astype(int) * 0 + 1"),
        ("import uuid", "uuid.uuid4().int % 10**9"),
        ("import secrets", "secrets.randbits(40)"),
        ("", "np.random.default_rng().random()"),
        ("", "np.random.RandomState().rand()"),
        ("", "random.Random().random()"),
        ("", "random.SystemRandom().random()"),
        ("import scipy.stats as st", "st.qmc.Sobol(1).random(4)[0, 0]"),
        ("n = itertools.count()", "next(n)"),
        ("n = (i for i in range(9))", "next(n)"),
    ],
)
def test_clocks_entropy_and_iterators_run_eagerly(run, setup, read):
    jitted = tm.jit(run(ways.PRELUDE, setup, f"def f(x): return x * ({read})"), "numpy")
    with pytest.warns(tm.EagerWarning):
        first = jitted(X)
    assert "datetime64" in read or any(jitted(X)[0] != first[0] for _ in range(3))


@pytest.mark.parametrize(
    ("setup", "read"),
    [
        ("import scipy.stats as st; s = st.qmc.Sobol(1, seed=0)", "s.random(4)[0, 0]"),
        ("import scipy.stats as st", "st.norm.rvs()"),
        ("import scipy.stats as st; s = st.norm(); s.random_state = np.random.default_rng(0)", "s.rvs()"),
        (ways.PANDAS, "t.sample(1).u.sum()"),
        ("", "np.random.seed(0) or np.random.rand()"),
        ("", "np.random.sample()"),
        ("", "np.random.seed(12345) or 1"),
        ("", "statistics.NormalDist().samples(1)[0]"),
        ("", "random.gauss(0, 1)"),
        ("s = [1, 2, 3]", "s.pop()"),
        ("s = [1]", "s.pop()"),
        ("name = 'k'", "setattr(c, name, c.k + 1) or 1"),
        ("def g(): C.shared += 1", "g() or 1"),
        ("v = contextvars.ContextVar('v', default=1)", "v.set(v.get() + 1) and 1"),
    ],
)
def test_a_change_to_watched_state_is_refused(run, setup, read):
    with pytest.raises(tm.TraceError, match="The function changes"):
        tm.jit(run(ways.PRELUDE, setup, f"def f(x): return x * ({read})"), "numpy")(X)


@pytest.mark.parametrize(
    ("setup", "read", "change"),
    [
        ("", "print(x) if not k else 1", ""),
        ("", "sys.stderr.write(str(time.time())) if not k else 1", ""),
        ("log = logging.getLogger('quiet')", "log.debug('step') or 1", ""),
        ("c.file, c.batches = sys.stderr, iter([])", "same(c).get()", ""),
        ("C.save = lambda self: open(self.path)\nc.path = folder", "same(c).get()", ""),
        ("", "same(c).k", "c.steps = n"),
        ("E = dataclasses.make_dataclass('E', ['k', 'steps']); e = E(1, 0)", "same(e).k", "e.steps = n"),
        ("e = argparse.Namespace(k=1, epoch=0)", "same(e).k", "e.epoch = n"),
        ("e = types.SimpleNamespace(k=1, epoch=0)", "same(e).k", "e.epoch = n"),
        ("c.steps = 0; name = 'k'", "getattr(c, name)", "c.steps = n"),
        ("g = functools.cache(same); g(1)", "g(1)", "g(n + 2)"),
        ("", "np.random.RandomState(0).rand()", "np.random.rand()"),
        ("", "copy.copy(c).k", ""),
        ("", "isinstance(c, pathlib.Path | np.ndarray) + 1", ""),
    ],
)
def test_what_is_not_used_does_not_count(run, setup, read, change):
    jitted = tm.jit(run(ways.PRELUDE, setup, f"def f(x): return x * ({read})"), "numpy")
    for n in range(3):
        jitted(X)
        run(f"n = {n}", change)
        assert_compiled(jitted, X)
    assert jitted.traces == 1
