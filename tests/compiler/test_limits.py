"""The back ends at their limits: of stack, memory, threads, float32, and an incomplete `fast` extra."""

import gc
import sys
import types
import weakref

import numpy as np
import pytest

import tinygrad_mlp as tm
from tinygrad_mlp.compiler import installed
from tinygrad_mlp.compiler.native import limits, machine


def test_a_chain_longer_than_the_stack_is_deep(jit):
    steps, state = sys.getrecursionlimit() + 100, tm.Tensor(np.zeros(3))

    def chain(x):
        for _ in range(steps):
            x = x * 1.001
        return x

    def in_place():
        state.data = chain(state.data + 1)

    np.testing.assert_allclose(jit(chain)(np.ones(3)), 1.001**steps)
    np.testing.assert_allclose(jit(tm.grad(lambda x: chain(x)[1]))(np.ones(3)), [0, 1.001**steps, 0])
    jit(in_place)()
    np.testing.assert_allclose(state.numpy(), 1.001**steps)


def test_unused_code_is_dropped_past_its_bound_and_code_in_use_is_not(monkeypatch):
    monkeypatch.setattr(machine, "KEPT_BYTES", 1 << 19)
    held = tm.jit(lambda x: np.tanh(x) * 7, "native")
    held(np.ones(11))
    libraries = weakref.WeakSet()
    for n in range(12):
        tm.jit(lambda x: np.tanh(x) * 11, "native")(np.ones(n + 1))
        libraries.add(next(reversed(machine._kept)))
    gc.collect()
    assert 0 < sum(library.bytes for library in libraries) <= 1 << 20
    np.testing.assert_allclose(held(np.ones(11)), np.tanh(1) * 7)


@pytest.fixture
def pretend(monkeypatch):
    def install(name, version):
        monkeypatch.setitem(sys.modules, name, version and types.SimpleNamespace(__version__=version))

    monkeypatch.setattr(installed, "_is_at_least", installed._is_at_least.__wrapped__)
    return install


@pytest.mark.parametrize(
    ("version", "usable"), [(None, False), ("0.44.0", False), ("0.45.0rc1", True), ("1.0", True)]
)
def test_which_llvmlite_is_usable(pretend, version, usable):
    pretend("llvmlite", version)
    assert installed.has_native() is usable
    if not usable:
        with pytest.raises(ImportError, match="llvmlite"):
            installed.require_native()


@pytest.mark.parametrize("version", [None, "3.4.0"])
def test_without_a_view_of_the_thread_limits_native_code_keeps_to_one(pretend, version):
    pretend("threadpoolctl", version)
    assert (limits.standing(), limits.changing()) == (1, [])
    X, y = np.random.default_rng(0).normal(size=(40, 200)), np.arange(40) % 2
    history = tm.fit(tm.MLP([200, 100, 2], seed=0), X, y, epochs=3, progress=False)
    assert history.loss[-1] < history.loss[0]


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, [2]),
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/a/b", {"a/b/cpu.max": "400000 100000", "a/cpu.max": "50000 100000"}, [4, 0]),
        ("3:memory:/\n2:cpu,cpuacct:/docker/x", {"cpu,cpuacct/cpu.cfs_quota_us": "300000"}, [3]),
        ("2:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, []),
    ],
)
def test_cgroup_quotas(tmp_path, groups, files, expected):
    files = {**files, "cpu,cpuacct/cpu.cfs_period_us": "100000"}
    for name, text in [("proc/self/cgroup", groups), *((f"sys/fs/cgroup/{n}", t) for n, t in files.items())]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(limits.quotas(tmp_path)) == expected


@pytest.mark.parametrize(("quota", "threads"), [(0, 1), (3, 3), (9, 5)])
def test_the_least_limit_holds(monkeypatch, quota, threads):
    monkeypatch.setattr(limits.os, "environ", {"OPENBLAS_NUM_THREADS": "5", "OMP_NUM_THREADS": "6,2"})
    monkeypatch.setattr(limits, "cores", lambda: 8)
    monkeypatch.setattr(limits, "quotas", lambda root: [quota])
    assert limits.standing() == threads


@pytest.mark.parametrize("columns", [1, 2, 17])
def test_a_million_float32_rows_add_up(jit, columns):
    x = np.full((10**6, columns), 0.1, np.float32)

    def f(x):
        return x.sum(0) / len(x), x.mean(0), x.mean(), x.T.copy().mean(1), (x * 1.5).T.mean(1) / 1.5

    for mean in jit(f)(x):
        np.testing.assert_allclose(mean, 0.1, rtol=1e-5)


def test_a_million_float32_gradients_add_up(jit):
    rows, picks, b = np.ones((10**6, 4), np.float32), np.arange(10**6) % 4, np.ones(4, np.float32)
    slope = jit(tm.grad(lambda b, rows, picks: ((rows + b).mean() + b[picks].mean()) * 2 + (rows @ b).mean()))
    np.testing.assert_allclose(slope(b, rows, picks), 2, rtol=1e-4)


@pytest.mark.parametrize("by_rows", [True, False])
def test_a_native_product_a_million_deep_adds_up(by_rows):
    x = np.full((10**6, 3) if by_rows else (3, 10**6), 0.1, np.float32)
    product = tm.jit(lambda x: x.T @ x if by_rows else x @ x.T, "native")(x)
    np.testing.assert_allclose(product, 1e4, rtol=1e-4)
