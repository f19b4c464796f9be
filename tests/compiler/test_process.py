"""Tracing among other things in the process: threads, forks, interrupts, debuggers, profilers and logs."""

import builtins
import gc
import io
import logging
import os
import pdb
import pickle
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tinygrad_mlp as tm
from tinygrad_mlp.autograd.array.eager import EAGER
from tinygrad_mlp.autograd.core.runner import mode
from tinygrad_mlp.compiler import variant

X = np.arange(3.0)
LARGE = np.ones((100, 100))
OPEN = builtins.open


class Scaler:
    def __init__(self):
        self.scale = 1.0

    def __call__(self, x):
        return x * self.scale


def test_threads_count_every_step_whatever_its_shape(jit):
    w = tm.Tensor(np.ones(2), True)
    optimizer = tm.optim.Adam([w])

    @jit
    def step(X):
        optimizer.zero_grad()
        np.tanh(X @ w).sum().backward()
        optimizer.step()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(step, [np.ones((1 + i % 4, 2)) for i in range(800)]))
    sys.setswitchinterval(interval)
    assert optimizer.state_dict()["0.steps"] == 800


class Paused:
    """Another thread is in the middle of a trace that has written to `w` and wired `LARGE`."""

    def __enter__(self):
        inside, self.go_on, self.w = threading.Event(), threading.Event(), tm.Tensor(np.ones(100))
        pause, w = tm.custom_op(lambda x: (inside.set(), self.go_on.wait(), x)[-1], None), self.w

        def f(x):
            w[...] = LARGE @ w * isinstance(x, type(X))
            return pause(x)

        self.f = tm.jit(f, "numpy")
        self.thread = threading.Thread(target=self.f, args=[X])
        self.thread.start()
        inside.wait()
        return self

    def __exit__(self, *error):
        self.go_on.set()
        self.thread.join()


def test_other_threads_go_on_through_the_wires(tmp_path):
    with Paused():
        assert type(LARGE) is np.ndarray and memoryview(LARGE).nbytes == 80_000
        assert builtins.open is not OPEN and pickle.loads(pickle.dumps(open)) == OPEN

        class Kind(type):
            pass

        assert type(Kind) is type and issubclass(Kind, type) and type[int].__args__ == (int,)
        (tmp_path / "file").write_text("text")
    assert type(LARGE) is np.ndarray and builtins.open is OPEN


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:")
def test_a_fork_while_another_thread_traces():
    with Paused() as paused:
        if not (child := os.fork()):
            try:
                signal.alarm(10)
                is_clean = gc.isenabled() and type(LARGE) is np.ndarray and paused.w.data[0] == 1
                paused.go_on = threading.Event()
                paused.go_on.set()
                os._exit(0 if is_clean and paused.f(X).data[1] == 1 else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:")
def test_a_fork_waits_for_the_locks_of_a_build(jit, monkeypatch):
    inside, held, build = threading.Event(), threading.Lock(), variant.compile_routine

    def slowly(*args):
        with held:  # as an import holds its module's lock
            inside.set()
            time.sleep(0.1)
            return build(*args)

    monkeypatch.setattr(variant, "compile_routine", slowly)
    thread = threading.Thread(target=jit(lambda x: np.tanh(x) * 17), args=[X])
    thread.start()
    inside.wait()
    if not (child := os.fork()):
        os._exit(held.locked())
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


def test_a_function_that_sets_something_up_keeps_no_wire():
    kept = {}
    f = tm.jit(lambda x: kept.setdefault("array", LARGE) @ x, "numpy")
    assert [f(np.ones(100))[0] for _ in range(3)] == [100] * 3 and kept["array"] is LARGE


@pytest.fixture
def interruptible(monkeypatch):
    """A process that is started in the background ignores Ctrl-C."""
    monkeypatch.setattr(sys, "unraisablehook", lambda dropped: None)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_an_interrupt_at_any_moment_is_raised_and_leaves_nothing(interruptible):
    def first_call(moment):
        """Interrupts at the given call or return of any function, and says how many it saw."""
        scaler, w, events, method = Scaler(), tm.Tensor(np.ones(100)), [0], vars(Scaler)["__call__"]

        def f(x):
            with tm.no_grad():
                w[...] += scaler(x) * (LARGE @ w)

        def count(frame, event, arg):
            events[0] += event in ("call", "return")
            if events[0] == moment:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)

        jitted, raised = tm.jit(f, "numpy"), False
        try:
            sys.setprofile(count)
            jitted(1.0)
            sys.setprofile(None)
        except KeyboardInterrupt:
            raised = True
        assert raised == (0 < moment <= events[0])
        assert (mode.runner, mode.recording, gc.isenabled()) == (EAGER, True, True)
        assert (type(LARGE), builtins.open, vars(Scaler)["__call__"]) == (np.ndarray, OPEN, method)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        before, scaler.scale = w.data[0], 2.0
        jitted(1.0)
        assert before in (1, 101) and w.data[0] == 201 * before
        return events[0]

    first_call(-1)
    total = first_call(-1)
    for moment in range(1, total, total // 120):
        first_call(moment)


def test_an_interrupt_that_python_drops_is_raised(interruptible):
    def drop(x):
        weakref.finalize(Scaler(), signal.raise_signal, signal.SIGINT)
        return x

    op = tm.custom_op(drop, None)
    f = tm.jit(lambda x: op(x), "numpy")
    with pytest.raises(KeyboardInterrupt):
        f(X)
    assert f.traces == 0


def test_a_first_call_at_a_debuggers_prompt():
    scaler = Scaler()
    f = tm.jit(scaler, "numpy")
    debugger = pdb.Pdb(stdin=io.StringIO("p f(X)\nc\n"), stdout=io.StringIO(), nosigint=True, readrc=False)
    debugger.use_rawinput = False
    tracer = sys.gettrace()
    debugger.run("pass", {"f": f, "X": X})
    sys.settrace(tracer)
    scaler.scale = 2.0
    assert (f.traces, f(X)[1]) == (1, 2)


def test_a_profiler_goes_on_and_is_not_taken_for_the_function():
    seen, clock = [], time

    def hook(frame, event, arg):
        seen.append((frame.f_code.co_name, clock.time()))

    def f(x, timed=False):
        return x * (time.time() if timed else 2)

    sys.setprofile(hook)
    try:
        result = tm.jit(f, "numpy")(X)
    finally:
        kept = sys.getprofile()
        sys.setprofile(None)
    assert (result[1], kept) == (2, hook) and "f" in dict(seen)


def test_output_and_logs_happen_once_at_every_call(capsys, caplog):
    log = logging.getLogger("steps")
    printing, logging_ = tm.jit(lambda x: print("step")), tm.jit(lambda x: log.info("step"))
    logging_(X)
    caplog.set_level(logging.INFO, "steps")
    for f in printing, logging_:
        with pytest.warns(tm.EagerWarning, match=r"(?s)(print|handle).*test_process.py:\d+"):
            f(X), f(X)
    assert (capsys.readouterr().out, caplog.messages) == ("step\nstep\n", ["step", "step"])


def test_a_file_named_like_a_standard_module(tmp_path, monkeypatch):
    (tmp_path / "statistics.py").write_text("class Config:\n scale = 1.0\ndef f(x): return x * Config.scale")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "statistics", None)
    del sys.modules["statistics"]
    module = __import__("statistics")
    f = tm.jit(module.f, "numpy")
    f(X)
    module.Config.scale = 2.0
    assert f(X)[1] == 2


def test_what_is_set_up_at_the_first_call_is_set_up_once(jit):
    state, w = Scaler(), tm.Tensor(0.0)
    state.total = None

    @jit
    def add(x):
        if state.total is None:
            state.total = tm.Tensor(x)
            w[...] += 1
        state.total[...] += x

    for _ in range(3):
        add(X)
    assert (state.total.data.tolist(), w.item(), add.traces) == ([0, 4, 8], 1, 1)


def test_rebinding_a_tensor_says_how_to_write_into_it():
    state = Scaler()
    state.mean = mean = tm.Tensor(np.zeros(3))

    def update(x):
        state.mean = 0.9 * state.mean + 0.1 * x

    with pytest.raises(tm.TraceError, match=r"state\.mean\[\.\.\.\] = "):
        tm.jit(update)(X)
    assert state.mean is mean


def test_a_compiled_gradient_pickles():
    slope = tm.jit(tm.grad(np.sum))
    slope(X)
    assert pickle.loads(pickle.dumps(slope))(X).tolist() == [1, 1, 1]
