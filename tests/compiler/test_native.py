"""The native back end's own mathematics, threads and portability."""

import dataclasses
import os
import subprocess
import sys
import textwrap
import threading
import time

import llvmlite.binding as llvm
import mpmath
import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import tinygrad_mlp as tm
from tinygrad_mlp.autograd import ops
from tinygrad_mlp.compiler import blas
from tinygrad_mlp.compiler.native import machine, pacing, threads

FUNCTIONS = ["exp", "log", "tanh", "expm1", "log1p", "sin", "cos", "tan", "arcsin", "arccos", "arctan"]


def points(dtype, count):
    """Every binade of both signs, the ordinary range, the edges of exp and sin, and the special values."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    patterns = np.frombuffer(rng.bytes(count * info.bits // 8), dtype)
    edges = np.log([float(info.max), float(info.tiny), float(info.smallest_subnormal), 1, np.e])
    near = edges + rng.normal(size=(count // 5, 5)) * [1, 5, 1, 1, 0.1]
    special = [
        0,
        -0.0,
        1,
        -1,
        np.inf,
        -np.inf,
        np.nan,
        info.max,
        info.tiny,
        info.smallest_subnormal,
        info.tiny / 7,
    ]
    # Multiples of π/2 cancel most digits: the first ones, and any up to where the C library takes over.
    turns = np.concatenate([np.arange(count // 50), 2 ** rng.uniform(0, 21, count // 5) // 1]) * (np.pi / 2)
    return np.concatenate([patterns, near, turns, rng.uniform(-1, 1, count // 2), special], None, dtype=dtype)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(("dtype", "count"), [(np.float32, 200_000), (np.float64, 1000)])
@np.errstate(all="ignore")
def test_within_four_ulp(name, dtype, count):
    x, function = points(dtype, count), getattr(np, name)
    ours, rounded = tm.jit(function, "native")(x), function(x)
    usual = np.isfinite(rounded) & (rounded != 0)
    np.testing.assert_array_equal(ours[~np.isfinite(rounded)], rounded[~np.isfinite(rounded)])
    assert (np.abs(ours[rounded == 0]) <= np.finfo(dtype).smallest_subnormal).all()
    assert (np.signbit(ours) == np.signbit(rounded))[rounded == rounded].all()
    if dtype is np.float32:
        error = np.abs(ours - function(x.astype(float)))[usual]
        spacing = np.spacing(np.abs(rounded[usual]))
        assert (error <= 4 * spacing).all()
    else:
        with mpmath.workprec(120):
            for point, value in zip(x[usual].tolist(), ours[usual].tolist(), strict=True):
                assert abs(value - getattr(mpmath, name.replace("arc", "a"))(point)) <= 4 * float(
                    np.spacing(abs(value))
                )


@pytest.mark.parametrize("name", ["arctan2", "logaddexp", "remainder", "power", "hypot"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@np.errstate(all="ignore")
def test_functions_of_two_numbers(name, dtype):
    info, function = np.finfo(dtype), getattr(np, name)
    sizes = np.array([0, info.smallest_subnormal, 0.3, 1, 2.5, info.max, np.inf], dtype)
    x = np.concatenate([sizes, -sizes, [dtype(np.nan)]])
    ours, expected = tm.jit(function, "native")(x[:, None], x), function(x[:, None], x)
    np.testing.assert_allclose(ours, expected, rtol=4 * info.eps, atol=info.smallest_subnormal)
    assert (np.signbit(ours) == np.signbit(expected))[expected == expected].all()


def test_extremes_pass_nan_on():
    x = np.arange(40.0).reshape(2, 20)
    x[0, 17] = np.nan

    def f(x):
        return np.maximum(x, 1), np.minimum(1, x), x.max(1), x.min(0), tm.relu(x).data, np.sign(x)

    for ours, expected in zip(tm.jit(f, "native")(x), f(x), strict=True):
        np.testing.assert_array_equal(ours, expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_nearly_subnormal_numbers_are_flushed_only_when_due(dtype):
    tiny = np.finfo(dtype).tiny
    x = np.array([tiny, -tiny * 2**23, tiny * 2**24, -1, np.nan], dtype)
    flush = tm.jit(lambda x, due: ops.flush(x, due).detach(), "native")
    np.testing.assert_array_equal(flush(x, np.array(False)).numpy(), x)
    np.testing.assert_array_equal(flush(x, np.array(True)).numpy(), [0, 0, *x[2:]])


def test_the_same_program_compiles_for_arm(monkeypatch):
    functions, load = [], machine.load
    monkeypatch.setattr(machine, "load", lambda given: load(functions.extend(given) or given))
    target = machine.host()
    monkeypatch.setattr(machine, "host", lambda: dataclasses.replace(target, vector_bytes=16, registers=32))
    tm.jit(tm.grad(lambda w, x: tm.log_softmax(np.tanh(x @ w.T)).sum()))(
        np.ones((19, 21), "f"), np.ones((7, 21), "f")
    )
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        arm = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine()
    except RuntimeError:
        pytest.skip("this llvmlite has no Arm code generator")
    assert "fmla" in arm.emit_assembly(llvm.parse_assembly(machine.module_text(functions)))


def run(script, **environment):
    start = """
        import os, time, numpy as np, tinygrad_mlp as tm
        from threadpoolctl import threadpool_limits
        x = np.random.default_rng(0).normal(size=(300, 300))
        f = tm.jit(lambda x: np.tanh(x @ x), "native")
        count = lambda: len(os.listdir("/proc/self/task"))
        before = count()
    """
    code = textwrap.dedent(start) + textwrap.dedent(script)
    subprocess.run([sys.executable, "-c", code], env=environment, check=True, timeout=60)


linux = pytest.mark.skipif(
    sys.platform != "linux" or threads.pool().most < 2, reason="needs /proc and two cores"
)


@linux
def test_threads_obey_limits_sleep_when_idle_and_survive_fork():
    run("""
        with threadpool_limits(1):
            alone = f(x)
        assert count() == before
        old = set(os.listdir("/proc/self/task"))
        assert (f(x) == alone).all()
        workers = set(os.listdir("/proc/self/task")) - old
        assert workers
        while not all(") S " in open(f"/proc/self/task/{t}/stat").read() for t in workers):
            time.sleep(0.01)
        if os.fork() == 0:
            os._exit(0 if (f(x) == alone).all() and count() > 1 else 1)
        assert os.wait()[1] == 0
        assert np.float32(1e-38) / np.float32(16) > 0  # subnormals are still on
    """)


@linux
def test_a_worker_keeps_off_one_of_the_callers_cores():
    allowed, deadline = os.sched_getaffinity(0), time.monotonic() + 30
    while time.monotonic() < deadline and threads.pool().threads() > 1 and threads.pool()._avoided is None:
        time.sleep(0.001)
    worker = int(threads.pool()._words[threads._SEATS + threads._SEAT + threads._ID])
    assert worker != threading.get_native_id() and os.sched_getaffinity(0) == allowed
    assert len(allowed - os.sched_getaffinity(worker)) == 1


@linux
def test_omp_num_threads():
    run("f(x); assert count() == before", OMP_NUM_THREADS="1")


@pytest.mark.parametrize("quicker", [1, 4])
def test_pacing_settles_on_the_quicker_number_of_threads(monkeypatch, quicker):
    setting, steps, clock = np.zeros(1, int), {1: 0, 4: 0}, [0.0]

    def run(arrays, repeats):
        steps[setting[0]] += repeats
        clock[0] += repeats * (1 if setting[0] == quicker else 2)

    monkeypatch.setattr(pacing, "perf_counter", lambda: clock[0])
    pacing.Paced(run, setting, lambda: 4)((), 10_000)
    assert sum(steps.values()) == 10_000
    assert steps[quicker] > 9800


def test_a_burst_of_interruptions_does_not_turn_the_threads_off(monkeypatch):
    setting, steps, clock = np.zeros(1, int), {1: 0, 4: 0}, [0.0]

    def run(arrays, repeats):
        steps[setting[0]] += repeats
        interrupted = setting[0] == 4 and 28 < steps[4] < 40  # around the first trial
        clock[0] += repeats * (1 if setting[0] == 4 else 2) + 3 * interrupted

    monkeypatch.setattr(pacing, "perf_counter", lambda: clock[0])
    paced = pacing.Paced(run, setting, lambda: 4)
    for _ in range(200):
        paced((), 1)
    assert steps[1] < 20  # trials only


@pytest.mark.parametrize(("backend", "while_scoring"), [("native", 1), ("numpy", 2)])
def test_fit_scores_on_one_blas_thread_and_gives_the_others_back(backend, while_scoring):
    X, y, seen = np.ones((40, 200)), np.arange(40) % 2, []

    def blas_threads():
        return max(found["num_threads"] for found in blas.controller().info())

    def metric(outputs, y):
        seen.append(blas_threads())
        return 1 / (3 - len(seen))

    with threadpool_limits(2):
        with pytest.raises(ZeroDivisionError):
            settings = {"metrics": [metric], "callback": lambda *_: seen.append(blas_threads())}
            tm.fit(tm.MLP([200, 100, 2]), X, y, epochs=2, backend=backend, **settings)
        assert [*seen, blas_threads()] == [while_scoring, 2, while_scoring, 2]


@pytest.mark.parametrize("activation", tm.nn.ACTIVATIONS)
@pytest.mark.parametrize("method", [tm.optim.SGD, tm.optim.AdamW])
def test_a_training_step_never_leaves_native_code(monkeypatch, activation, method):
    monkeypatch.delattr("tinygrad_mlp.compiler.backend._driver")
    model = tm.MLP([3, 20, 2], activation, dropout=0.1, seed=0)
    X, y = np.random.default_rng(0).normal(size=(8, 3)), np.arange(8) % 2
    history = tm.fit(model, X, y, epochs=2, optimizer=method(model.parameters()), progress=False)
    assert np.isfinite(history.loss).all()
