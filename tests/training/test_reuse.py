"""A fit that takes up the program of an earlier model gives what a fresh one does."""

import functools
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_mlp as tm
from tests.training.problem import X, fit, mlp, trained, weights, y
from tinygrad_mlp.compiler import reuse
from tinygrad_mlp.nn import BatchNorm, Linear, Sequential
from tinygrad_mlp.optim import SGD, Adam, AdamW
from tinygrad_mlp.sklearn import MLPClassifier


@pytest.fixture(autouse=True)
def compilations(monkeypatch):
    made, compile_routine = [], reuse.compile_routine
    monkeypatch.setattr(reuse, "_shelves", {})
    monkeypatch.setattr(reuse, "compile_routine", lambda *args: made.append(1) or compile_routine(*args))
    return made


def swept(n, backend="numpy"):
    model = mlp(seed=n, dropout=0.2)
    optimizer = AdamW(model.parameters(), lr=0.01 * (n + 1), weight_decay=0.1 * (n + 1))
    settings = {"sample_weight": 1 + np.arange(90 - n) % (n + 2), "seed": n, "backend": backend}
    return trained(X[n:] * (9 + n), y[n:], model, optimizer=optimizer, **settings)


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_a_sweep_compiles_once_and_gives_the_bits_of_fresh_fits(compilations, backend):
    results = [swept(n, backend) for n in range(3)]
    assert len(compilations) == 1
    reuse._shelves.clear()
    assert_array_equal(results[2], swept(2, backend))
    assert len(compilations) == 2
    assert_allclose(results[2], swept(2, "eager"), atol=1e-4)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_estimators_share_a_program_across_penalties_and_folds(compilations):
    for n in range(3):
        settings = {"alpha": 10.0**n, "max_iter": 3, "batch_size": 16, "random_state": 0}
        ours, eager = (MLPClassifier(5, backend=b, **settings).fit(X[n:], y[n:]) for b in ("numpy", "eager"))
        assert_allclose(ours.loss_curve_, eager.loss_curve_, rtol=1e-5)
    assert len(compilations) == 1


def _stack(third=2, **norm):
    """Its third layer is a new one, or the first or the second again."""
    equal = [Linear(4, 4, seed=0) for _ in range(3)]
    return Sequential(equal[0], BatchNorm(4, **norm), equal[1], "tanh", equal[third], Linear(4, 3, seed=1))


def _frozen():
    model = mlp()
    model.layers[0].freeze()
    return model


def _smoothed(share):
    return {"loss": functools.partial(tm.nn.cross_entropy, label_smoothing=share)}


# Models, optimisers and arguments of `fit` that differ from another row in one thing.
NEIGHBOURS = [
    (mlp, Adam, {}),
    (mlp, AdamW, {}),
    (mlp, functools.partial(Adam, weight_decay=0.5), {}),
    (mlp, functools.partial(Adam, betas=(0.5, 0.9)), {}),
    (mlp, functools.partial(SGD, momentum=0.9), {}),
    (mlp, functools.partial(SGD, momentum=0.9, clip_norm=0.1), {}),
    (mlp, lambda params, lr: Adam([{"params": params[:2], "lr": 0.1}, *params[2:]], lr), {}),
    (mlp, lambda params, lr: Adam(params[:2], lr), {}),
    (mlp, lambda params, lr: Adam(params[2:], lr), {}),
    (_frozen, Adam, {}),
    (lambda: tm.MLP([4, 8, 3], "relu", seed=0), Adam, {}),
    (lambda: mlp(squash=True), Adam, {}),
    (lambda: mlp(dropout=0.1), Adam, {}),
    (lambda: mlp(dropout=0.5), Adam, {}),
    (mlp, Adam, _smoothed(0.1)),
    (mlp, Adam, _smoothed(0.5)),
    (_stack, SGD, {"loss": "cross_entropy"}),
    (lambda: _stack(third=0), SGD, {"loss": "cross_entropy"}),
    (lambda: _stack(third=1), SGD, {"loss": "cross_entropy"}),
    (lambda: _stack(momentum=0.9), SGD, {"loss": "cross_entropy"}),
]


def test_no_model_gets_the_program_of_its_neighbour(compilations):
    for make, method, settings in NEIGHBOURS:
        results = []
        for backend in "numpy", "eager":
            model = make()
            optimizer = method(model.parameters(), 0.02)
            results.append(trained(X[:32], y[:32], model, optimizer=optimizer, backend=backend, **settings))
        assert_allclose(*results, atol=1e-5)
    assert len(compilations) == len(NEIGHBOURS)


@pytest.mark.parametrize(
    "change",
    [
        lambda model, _: model.layers[0].freeze(),
        lambda model, _: setattr(model, "activation", lambda z: z / 2),
        lambda model, _: model.loss(X, y).backward(),
        lambda _, optimizer: setattr(optimizer, "weight_decay", 0.5),
        lambda _, optimizer: setattr(optimizer, "eps", 0.5),
    ],
)
def test_what_a_callback_changes_counts_from_the_next_epoch(change):
    def run(backend):
        model = mlp()
        callback = lambda _, history: change(model, history.optimizer)  # noqa: E731
        return trained(X[:32], y[:32], model, lr=0.02, callback=callback, backend=backend)

    assert_allclose(run("numpy"), run("eager"), atol=1e-5)


def test_a_patched_method_is_not_skipped(monkeypatch):
    trained()
    monkeypatch.setattr(Adam, "_move", lambda self, g, *args, **averages: 0 * g)
    assert_array_equal(trained(), weights(mlp()))


def test_threads_train_as_one_thread_does():
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: swept(n % 3, "native"), range(24)))
    assert_array_equal(results, [swept(n, "native") for n in range(3)] * 8)


def test_programs_hold_no_model_and_no_data():
    model, rows = mlp(), np.tile(X, (3000, 1))  # too many to be copied
    fit(model, rows, np.tile(y, 3000), epochs=1, batch_size=100_000)
    alive = [weakref.ref(x) for x in (model, rows, model.layers[0].weight, model.layers[0].weight.data)]
    del model, rows
    gc.collect()
    assert reuse._shelves
    assert [ref() for ref in alive] == [None] * 4


def test_programs_are_kept_up_to_a_count_and_a_size(compilations, monkeypatch):
    monkeypatch.setattr(reuse, "MOST_PROGRAMS", 2)
    for size in 10, 15, 30, 10:
        trained(batch_size=size)
    assert (len(compilations), len(reuse._shelves)) == (4, 2)
    monkeypatch.setattr(reuse, "MOST_BYTES", sum(shelf.bytes for shelf in reuse._shelves.values()))
    trained(batch_size=45)
    assert sum(shelf.bytes for shelf in reuse._shelves.values()) <= reuse.MOST_BYTES


def test_a_fit_whose_copy_is_taken_at_the_last_moment_gives_the_same_bits(monkeypatch, compilations):
    alone, make_own = swept(1, "native"), reuse.make_own

    def after_another_thread(*args):
        if len(compilations) == 1:
            for shelf in reuse._shelves.values():
                shelf.idle.clear()
        return make_own(*args)

    monkeypatch.setattr(reuse, "make_own", after_another_thread)
    assert_array_equal(swept(1, "native"), alone)
