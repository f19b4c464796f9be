"""`jit` follows what a function reads, and refuses what it cannot follow."""

import collections
import copy
import dataclasses
import functools
import gc
import random
import sys
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import tinygrad_mlp as tm
from tinygrad_mlp.compiler import RetraceWarning
from tinygrad_mlp.compiler.guards import kinds

SCALE = 2.0
X = np.arange(3.0)


def scaled(x):
    return x * SCALE


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 2.0


class Plain:
    scale = 2.0

    @property
    def doubled(self):
        return 2 * self.scale


def test_a_global_read_by_a_helper(jit, monkeypatch):
    f = jit(lambda x: scaled(x) + 1)
    assert f(X)[1] == 3
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 5.0)
    assert f(X)[1] == 6


def test_a_closure_cell_and_a_rebound_function(jit):
    scale, act = 2, np.negative
    f = jit(lambda x: act(x) * scale)
    assert f(X)[1] == -2
    scale = 3
    assert f(X)[1] == -3
    act = np.abs
    assert f(X)[1] == 3


@pytest.mark.parametrize(
    "make", [Plain, Slotted, lambda: types.SimpleNamespace(scale=2.0), lambda: types.ModuleType("config")]
)
@pytest.mark.parametrize("read", [lambda c: c.scale, lambda c: getattr(c, "sca" + "le".lower())])
@pytest.mark.parametrize("passed", [False, True])
def test_an_attribute(jit, make, read, passed):
    config = make()
    if not hasattr(config, "scale"):
        config.scale = 2.0
    f = (
        functools.partial(jit(lambda c, x: x * read(c)), config)
        if passed
        else jit(lambda x: x * read(config))
    )
    assert f(X)[1] == 2
    config.scale = 7.0
    assert f(X)[1] == 7


def test_a_class_attribute_behind_a_property(jit, monkeypatch):
    config = Plain()
    f = jit(lambda x: x * config.doubled)
    assert f(X)[1] == 4
    monkeypatch.setattr(Plain, "scale", 4.0)
    assert f(X)[1] == 8


@pytest.mark.parametrize("length", [2, 100])
def test_nested_containers(jit, length):
    settings = {"scales": [1.0] * length}
    f = jit(lambda x: x * sum(settings["scales"]))
    assert f(X)[1] == length
    settings["scales"][-1] = 3.0
    assert f(X)[1] == length + 2
    settings["scales"].append(1.0)
    assert f(X)[1] == length + 3


@pytest.mark.parametrize("make", [np.array, np.asfortranarray, lambda a: np.tile(a, 2)[:, :3], pd.DataFrame])
def test_a_captured_array_overwritten_or_rebound(jit, make):
    c = make(np.ones((3, 3)))
    f = jit(lambda x: x @ (np.asarray(c) * 2))
    assert f(X)[0] == 6
    getattr(c, "iloc", c)[2, 0] = 2
    assert f(X)[0] == 10
    c = make(np.zeros((3, 3)))
    assert f(X)[0] == 0


def test_a_huge_captured_array_runs_eagerly_unless_only_measured(jit, monkeypatch):
    monkeypatch.setattr(kinds, "MAX_CAPTURED_BYTES", 100)
    data = np.ones(50)
    assert jit(lambda x: x / len(data) * data.shape[0])(X)[2] == 2
    with pytest.warns(tm.EagerWarning, match="data, an array of"):
        assert jit(lambda x: x * data.sum())(X)[1] == 50


def test_floats_and_the_learning_rate_do_not_retrace(jit):
    w = tm.Tensor(np.float32([1]), requires_grad=True)
    optimizer = tm.optim.SGD([w], lr=1.0)

    @jit
    def step(target, rate):
        optimizer.zero_grad()
        loss = (w * (target / 2)).sum()
        loss.backward()
        optimizer.step()
        optimizer.lr = optimizer.lr * rate
        return loss, target + 1

    loss, following = step(2.0, 0.5)
    assert (loss.dtype, type(following), w.item(), optimizer.lr) == (np.float32, float, 0, 0.5)
    optimizer.lr = 0.25
    step(8.0, 1.0)
    assert (w.item(), step.traces) == (-1, 1)


def test_a_float_argument_in_a_condition(jit):
    f = jit(lambda x, p: x * p if p > 0 else x)
    assert [f(X, p)[1] for p in (2.0, -1.0, 3.0)] == [2, 1, 3]


def make_step(jit, model, optimizer):
    @jit
    def step(X, y):
        optimizer.zero_grad()
        loss = model.loss(X, y)
        loss.backward()
        optimizer.step()
        return loss

    return step


def test_parameters_reassigned_frozen_and_loaded(jit):
    data = np.random.default_rng(0).normal(size=(6, 3)), np.arange(6) % 2

    def story(jit):
        model = tm.MLP([3, 4, 2], dropout=0.5, dtype="float64", seed=0)
        start = copy.deepcopy(model.state_dict())
        step = make_step(jit, model, tm.optim.Adam(model.parameters(), lr=0.1))
        layer = model.layers[0]
        for change in [
            lambda: None,
            lambda: layer.weight.data.fill(0.5),
            lambda: setattr(layer.bias, "data", np.ones(4)),
            lambda: setattr(layer.weight, "requires_grad", False),
            model.eval,
            lambda: setattr(layer.weight, "requires_grad", True),
            lambda: model.load_state_dict(start),
            model.train,
            lambda: setattr(layer, "bias", tm.Tensor(np.arange(4.0))),
        ]:
            change()
            yield from (step(*data).item() for _ in range(2))

    np.testing.assert_allclose(list(story(jit)), list(story(lambda f: f)), rtol=1e-10)


def test_a_mode_set_inside_is_set_by_every_call(jit):
    model = tm.MLP([3, 4, 2], dropout=0.5, seed=0)

    @jit
    def evaluate(X):
        model.eval()
        return model(X).detach()

    for _ in range(2):
        model.train()
        scores = evaluate(X[None])
        assert not model.training
        np.testing.assert_allclose(scores.data, model(X[None]).data, rtol=1e-5)


def side_effects():
    rng, log, counts = np.random.default_rng(0), [], collections.Counter()
    box, total, calls = Plain(), np.zeros(3), 0

    def count(x):
        nonlocal calls
        calls += 1
        return x

    def remember(x):
        box.last = x

    def add(x):
        total[0] += 1

    return [
        (lambda x: x + np.random.rand(), "np.random"),
        (lambda x: x + random.random(), "random"),
        (lambda x: x + rng.normal(), "rng"),
        (lambda x: log.append(x), "log"),
        (lambda x: counts.update("a"), "counts"),
        (count, "calls"),
        (remember, "box"),
        (add, "total"),
        (lambda x: x if x.sum() > 1 else -x, "condition"),
        (lambda x: x.sum().item(), "item"),
        (lambda x: x[x > 0], "mask"),
        (lambda x: np.asarray(x), "NumPy array"),
    ]


@pytest.mark.parametrize(("f", "named"), side_effects())
def test_what_cannot_be_compiled_is_refused_with_its_line(f, named):
    with pytest.raises(tm.TraceError, match=rf"(?s){named}.*test_state\.py:\d+"):
        tm.jit(f, "numpy")(X)


def test_a_refused_trace_changes_nothing(jit):
    w, log, rng = tm.Tensor([1.0], requires_grad=True), [], np.random.default_rng(0)

    def step():
        w.data -= 1
        (w * rng.normal()).sum().backward()
        log.append(w)

    with pytest.raises(tm.TraceError):
        jit(step)()
    assert (w.item(), w.grad, log, rng.normal()) == (1, None, [], np.random.default_rng(0).normal())


def test_one_random_stream_for_eager_and_compiled_code(jit):
    eager, stream = tm.RandomStream(5), tm.RandomStream(5)
    draw = jit(lambda: stream.uniform((7, 11)))
    drawn = [draw().data, stream.uniform((7, 11)).data, draw().data]
    assert not np.array_equal(drawn[0], drawn[2])
    for numbers in drawn:
        np.testing.assert_array_equal(numbers, eager.uniform((7, 11)).data)


def test_results_and_gradients_survive_later_calls(jit):
    w = tm.Tensor(np.ones(3), requires_grad=True)

    @jit
    def accumulate(x):
        (w * x).sum().backward()
        return x + 1, w.grad

    first = accumulate(X)
    grad = w.grad
    accumulate(X * 10)
    accumulate(X * 100)
    assert [a.tolist() for a in (*first, grad, w.grad)] == [[1, 2, 3], [0, 1, 2], [0, 1, 2], [0, 111, 222]]
    w.grad[1] = 0
    accumulate.repeat(3, X)
    assert w.grad.tolist() == [0, 3, 228]
    w.grad = None
    accumulate.repeat(3, X)
    assert w.grad.tolist() == [0, 3, 6]


def test_writes_under_native_pointers(jit):
    w = tm.Tensor(np.ones(3), requires_grad=True)

    @jit
    def double():
        w.data *= 2

    double()
    loss, kept = (w * w).sum(), w.detach()
    double()
    loss.backward()
    assert (w.grad.tolist(), kept.data.tolist()) == ([4] * 3, [2] * 3)
    held = w.data[1:]
    (w * w).sum()
    double()
    assert held.tolist() == [8, 8]
    held[:] = 1
    double()
    assert w.data.tolist() == [16, 2, 2]


def test_swapping_and_shifting_in_place(jit):
    a, b, square = (
        tm.Tensor(np.arange(40.0)),
        tm.Tensor(np.zeros(40)),
        tm.Tensor(np.arange(400.0).reshape(20, 20)),
    )

    @jit
    def shuffle():
        old = a.copy()
        a[:] = b
        b[:] = old[::-1]
        square[:] = square.T + 1

    shuffle()
    assert (a.data.tolist(), b.data.tolist()) == ([0] * 40, list(range(39, -1, -1)))
    np.testing.assert_array_equal(square.data, np.arange(400.0).reshape(20, 20).T + 1)


def test_arguments_written_in_place(jit):
    @jit
    def descend(params, other):
        params["w"] -= 0.5 * other
        return other * 1

    w = np.ones(3)
    descend({"w": w}, X)
    assert w.tolist() == [1, 0.5, 0]
    assert descend({"w": w}, w).tolist() == [0.5, 0.25, 0]
    with pytest.raises(tm.TraceError, match="among its arguments"):
        jit(lambda params: params.update(w=params["w"] * 2))({"w": w})


def test_tensor_arguments(jit):
    shared = tm.Tensor(np.ones(3), requires_grad=True)
    f = jit(lambda x: (x * x * shared).sum().backward())
    a, b = (tm.Tensor(values, requires_grad=True) for values in (X, X + 1))
    f(a)
    f(b)
    assert (a.grad.tolist(), b.grad.tolist()) == ([0, 2, 4], [2, 4, 6])
    shared.grad = None
    f(shared)
    assert shared.grad.tolist() == [3, 3, 3]


def test_a_result_that_is_still_on_the_tape_can_be_differentiated(jit):
    w = tm.Tensor(np.ones(3), requires_grad=True)
    hidden = w * 2
    jit(lambda x: (w * x).sum())(X).backward()
    jit(lambda x: (hidden * x).sum().backward())(X)
    assert w.grad.tolist() == [0, 3, 6]


def test_inputs_as_users_hold_them(jit):
    f = jit(lambda x, *, scale: (x * scale).sum(axis=0))
    base = np.arange(24.0).reshape(6, 4)
    read_only = np.broadcast_to(base[0], (6, 4))
    for x in (
        base,
        np.asfortranarray(base),
        base[::-1, ::-1],
        base[::2],
        read_only,
        base.astype("f"),
        base.astype(int),
    ):
        np.testing.assert_array_equal(f(x, scale=2.0), (x * 2.0).sum(axis=0), strict=True)
    np.testing.assert_array_equal(f(pd.DataFrame(base), scale=2.0), 2 * base.sum(axis=0))


def test_bad_labels_and_indices_raise_as_they_do_eagerly(jit):
    model = tm.MLP([3, 3], seed=0)
    step = make_step(jit, model, tm.optim.Adam(model.parameters()))
    step(np.eye(3), np.array([0, 1, 2]))
    before = model.layers[0].weight.numpy()
    for label in 3, -1, 2**32:
        with pytest.raises(ValueError, match=f"{label} in row 1"):
            step(np.eye(3), np.array([0, label, 2]))
    np.testing.assert_array_equal(model.layers[0].weight.data, before)
    pick = jit(lambda x, rows: x[rows])
    assert pick(X, np.array([-1, 0])).tolist() == [2, 0]
    for row in 3, -4:
        with pytest.raises(IndexError):
            pick(X, np.array([row, 0]))


def test_inside_grad_and_inside_jit(jit):
    scale = 2.0
    inner = jit(lambda x: (x * x).sum() * scale)
    outer = jit(tm.grad(inner))
    assert tm.grad(inner)(X).tolist() == outer(X).tolist() == [0, 4, 8]
    scale = 3.0
    assert outer(X).tolist() == [0, 6, 12]


def test_a_custom_op_runs_at_every_call(jit):
    seen = []
    cube = tm.custom_op(lambda x: seen.append(x[1]) or x**3, lambda g, out, x: 3 * g * np.asarray(x) ** 2)
    f = jit(tm.grad(lambda x: cube(x).sum()))
    f(X)
    assert (f(X + 1).tolist(), seen[-1], f.traces) == ([3, 12, 27], 2, 1)


def test_threads_share_a_function(jit):
    A = np.random.default_rng(0).normal(size=(200, 200))
    f = jit(lambda x: np.tanh(x @ A))
    inputs = [np.full((64, 200), i / 100) for i in range(40)]
    with ThreadPoolExecutor(4) as pool:
        for x, result in zip(inputs, pool.map(f, inputs), strict=True):
            np.testing.assert_allclose(result, np.tanh(x @ A), atol=1e-12)


def test_endless_retracing_is_reported_and_then_rationed():
    config = Plain()
    f = tm.jit(lambda x: x * config.scale, "numpy")
    with pytest.warns(RetraceWarning, match=r"config\.scale changed"):
        for config.scale in range(100):
            assert f(X[: 2 + config.scale % 2])[1] == config.scale
    assert f.traces == 20
    for _ in range(300):
        f(X)
    assert f.traces == 21


def test_the_cache_keeps_only_the_most_recently_used(monkeypatch):
    monkeypatch.setattr(sys.modules[tm.jit.__module__], "CACHE_SIZE", 2)
    f = tm.jit(lambda x, n: x * n, "numpy")
    traces = [f(X, n) is None or f.traces for n in (1, 2, 1, 3, 1, 2)]
    assert traces == [1, 2, 2, 3, 3, 4]


def test_arguments_are_not_kept_alive(jit):
    f, x = jit(lambda x: x * 2), np.ones(100)
    f(x)
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None


def test_a_decorated_method(jit):
    class Scaler(Plain):
        @jit
        def __call__(self, x):
            return x * self.scale

    a, b = Scaler(), Scaler()
    b.scale = 3.0
    assert (a(X)[1], b(X)[1]) == (2, 3)


def test_a_returned_probability_keeps_its_logarithm(jit):
    assert jit(tm.softmax)(np.array([1000.0, -1000.0])).log().data.tolist() == [0, -2000]


def test_a_long_list_runs_eagerly(jit):
    f = jit(lambda values: np.sum(np.array(values) ** 2))
    assert [f([float(n)] * 5000) for n in (1, 2)] == [5000, 20_000]


def test_repeat_makes_every_call_when_it_runs_eagerly(jit):
    total = tm.Tensor(np.ones(2))

    @jit
    def add(x):
        total[:] += x

    add.repeat(4, total.data)
    assert total.data.tolist() == [16, 16]


@pytest.mark.parametrize("order", "CF")
def test_any_entry_of_a_large_captured_array(jit, order):
    c = np.zeros((523, 503), np.float32, order)
    f = jit(lambda x: x + c.sum())
    for changes, position in enumerate([(0, 0), (300, 7), (-1, -1)]):
        assert f(X)[0] == f(X)[0] == changes
        c[position] = 1
    assert (f(X)[0], f.traces) == (3, 4)


@pytest.mark.parametrize("every", [1, 2])
def test_hand_written_updates_of_many_parameters(jit, every):
    """Small gradients share an array and are scaled together; long chains of updates run in place."""
    shapes = [(3,), (2, 5), (), (300, 300), (7,), (4, 4)]

    def run(wrap):
        rng = np.random.default_rng(0)
        params = [tm.Tensor(rng.normal(size=s), True, "fd"[i == 4]) for i, s in enumerate(shapes)]
        means = [tm.Tensor(np.zeros_like(p.data)) for p in params]

        def step(x, rate, clears):
            for p in params if clears else ():
                p.grad = None
            sum(np.sin(p * x).sum() for p in params).backward()
            for p, mean in zip(params, means, strict=True):
                mean.data = (mean.data * 0.5 + p.grad * 0.25) * 0.9 - p.data * 0.01
                p.data -= rate * p.grad + mean.data * 0.1

        step = wrap(step)
        for i in range(5):
            step(0.5 + i / 8, 0.1 / (i + 1), i % every == 0)
        return [a for p, mean in zip(params, means, strict=True) for a in (p.data, p.grad, mean.data)]

    for found, expected in zip(run(jit), run(lambda f: f), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("size", [3, 5000])
def test_a_gradient_that_is_scaled_twice(jit, size):
    w = tm.Tensor(np.ones(size), True)

    @jit
    def step(lr):
        w.grad = None
        (w * w).sum().backward()
        length = np.sum((lr * w.grad) ** 2)
        w.data -= w.grad * lr
        return length

    np.testing.assert_allclose(step(0.1), 0.04 * size)
    np.testing.assert_allclose(w.data, 0.8)


def test_backward_on_a_result_from_outside_runs_eagerly(jit):
    layer = tm.nn.Linear(2, 1)
    loss = layer(np.array([[2.0, 3.0]])).sum()
    jit(lambda: loss.backward())()
    assert layer.weight.grad.tolist() == [[2, 3]]


def test_a_custom_op_is_not_taken_for_the_op_of_its_name(jit):
    def divide(a, b):
        return a / (b + 1)

    ratio, seven = tm.custom_op(divide, lambda *_: None), tm.custom_op(lambda: np.array(7.0), lambda *_: ())
    assert jit(lambda a, b: ratio(a, b) + seven())(np.array(3.0), np.array(5.0)).item() == 7.5
