import copy
import pickle

import numpy as np
import pytest

import tinygrad_mlp as tm
from tinygrad_mlp import optim

START, GRADS = np.array([1.0, -2.0, 3.0]), np.random.default_rng(0).normal(size=(6, 3))


def by_hand_sgd(lr, momentum=0, nesterov=False, weight_decay=0, clip_norm=np.inf):
    w, v = START, 0
    for g in GRADS:
        g = g * min(1, clip_norm / (np.linalg.norm(g) + 1e-6)) + weight_decay * w
        v = momentum * v + g
        w = w - lr * (g + momentum * v if nesterov else v)
    return w


def by_hand_adam(lr, eps, weight_decay=0, decoupled=False):
    w, m, v = START, 0, 0
    for t, g in enumerate(GRADS, start=1):
        w, g = (w * (1 - lr * weight_decay), g) if decoupled else (w, g + weight_decay * w)
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        w = w - lr * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + eps)
    return w


CASES = [
    (optim.SGD, {}, by_hand_sgd),
    (optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}, by_hand_sgd),
    (optim.SGD, {"momentum": 0.9, "nesterov": True, "clip_norm": 0.5}, by_hand_sgd),
    (optim.Adam, {"eps": 0.01, "weight_decay": 0.1}, by_hand_adam),
    (optim.AdamW, {"eps": 0.01, "weight_decay": 0.1}, lambda *a, **k: by_hand_adam(*a, **k, decoupled=True)),
]


def stepper(optimizer):
    def step(g):
        (optimizer.params[0] * g).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


@pytest.mark.parametrize("backend", ["eager", "numpy", None])
@pytest.mark.parametrize(("kind", "settings", "by_hand"), CASES)
def test_updates_follow_the_formulas(kind, settings, by_hand, backend):
    w, frozen = tm.Tensor(START, requires_grad=True), tm.Tensor(START)
    step = stepper(kind([w, w, frozen], lr=0.1, **settings))
    step = step if backend == "eager" else tm.jit(step, backend)
    for g in GRADS:
        step(g)
    np.testing.assert_allclose(w.data, by_hand(0.1, **settings), rtol=1e-12)
    np.testing.assert_array_equal(frozen.data, START)


@pytest.mark.parametrize(("kind", "settings", "by_hand"), CASES)
def test_a_run_goes_on_through_a_pickle_and_a_state_dict(kind, settings, by_hand):
    optimizer = kind([tm.Tensor(START, requires_grad=True)], lr=0.1, **settings)
    for g in GRADS:
        stepper(optimizer)(g)
        old = pickle.loads(pickle.dumps(optimizer))
        optimizer = kind(old.params, **old.settings())
        optimizer.load_state_dict(old.state_dict())
    np.testing.assert_allclose(optimizer.params[0].data, by_hand(0.1, **settings), rtol=1e-12)
    optimizer.reset()
    assert not any(value.any() for value in optimizer.state_dict().values())


def test_a_parameter_that_joins_late_counts_its_own_steps():
    early, late = tm.Tensor(START, requires_grad=True), tm.Tensor(START, requires_grad=True)
    optimizer = optim.Adam([early, late], lr=0.1, eps=0.01)
    stepper(optimizer)(GRADS[0])
    for g in GRADS:
        early.grad, late.grad = g, g
        optimizer.step()
    np.testing.assert_allclose(late.data, by_hand_adam(0.1, 0.01), rtol=1e-12)


@pytest.mark.parametrize(
    "settings", [{"lr": -1}, {"lr": np.nan}, {"nesterov": True}, {"weight_decay": -1}, {"clip_norm": -1}]
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        optim.SGD([tm.Tensor(START, requires_grad=True)], **settings)


def test_schedules():
    assert [optim.step_decay(2, 0.5)(epoch) for epoch in range(5)] == [1, 1, 0.5, 0.5, 0.25]
    assert [optim.warmup(2, optim.cosine(2, 0.2))(e) for e in range(6)] == pytest.approx(
        [0.5, 1, 1, 0.6, 0.2, 0.2]
    )


@pytest.mark.parametrize("shape", [(), (3, 4), (80, 80)])
@pytest.mark.parametrize("method", [tm.optim.SGD, tm.optim.Adam, tm.optim.AdamW])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_step_changes_nothing_that_was_taken_from_a_parameter_before(shape, method, compiled):
    w, x = tm.Tensor(np.ones(shape), True), tm.Tensor(2.0, True)
    optimizer = method([w], lr=0.1)

    def step():
        optimizer.zero_grad()
        (w * w).sum().backward()
        optimizer.step()

    step = tm.jit(step) if compiled else step
    for _ in range(3):
        step()
        before, state = w.numpy(), optimizer.state_dict()
        saved = copy.deepcopy(state)
        detached, recorded = w.detach(), (w * x).sum()
        step()
        x.grad = None
        recorded.backward()
        np.testing.assert_array_equal(detached.numpy(), before)
        np.testing.assert_allclose(x.grad, before.sum())
        np.testing.assert_equal(state, saved)


@pytest.mark.parametrize("method", [tm.optim.SGD, tm.optim.Adam, tm.optim.AdamW])
def test_groups_move_as_optimisers_of_their_own_would(method):
    def moved(make):
        a, b = (tm.Tensor([1.0, -2.0], requires_grad=True) for _ in "ab")
        optimizers = make(a, b)
        for _ in range(3):
            (a * a * b).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
                optimizer.lr /= 2
        return [a.data, b.data]

    np.testing.assert_allclose(
        moved(
            lambda a, b: [method([{"params": [a], "lr": 0.01, "weight_decay": 0}, b], 0.1, weight_decay=0.5)]
        ),
        moved(lambda a, b: [method([a], 0.01, weight_decay=0), method([b], 0.1, weight_decay=0.5)]),
    )


def test_bad_groups_are_refused():
    w = tm.Tensor([1.0], requires_grad=True)
    with pytest.raises(ValueError, match="two groups"):
        tm.optim.SGD([w, {"params": w, "lr": 0.5}])
    with pytest.raises(ValueError, match="momentum"):
        tm.optim.SGD([{"params": [w], "momentum": 0.5}])
