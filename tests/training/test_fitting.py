import contextlib
import copy
import gc
import inspect
import pickle
import signal
import sys
import threading
import warnings
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_mlp as tm
from tests.training.problem import NAMES, Centred, X, fit, mlp, trained, weights, y
from tinygrad_mlp.training import DivergenceError, loop, progress

BACKENDS = ["eager", "numpy", None]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("size", [16, 40])  # the last batch is filled up, or has a program of its own
def test_fit_is_the_plain_loop(backend, size):
    by_hand, model = mlp(dropout=0.2, dtype="float64"), mlp(dropout=0.2, dtype="float64")
    optimizer, losses = tm.optim.Adam(by_hand.parameters()), np.zeros(3)
    for epoch in range(3):
        for start in range(0, 90, size):
            loss = by_hand.loss(X[start : start + size], y[start : start + size])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses[epoch] += loss.item() * len(y[start : start + size]) / 90
    model.layers[0].bias.grad = np.ones(8)  # left over from earlier work
    history = fit(model, X, y, batch_size=size, shuffle=False, seed=None, backend=backend)
    assert_allclose(weights(model), weights(by_hand), atol=1e-12)
    assert_allclose(history.loss, losses)
    assert not model.training


@pytest.mark.parametrize(
    ("settings", "target"),
    [
        ({}, NAMES[y]),
        ({"squash": True}, y),
        ({"outputs": 1}, NAMES[(X[:, 0] > 0) * 1]),
        ({"outputs": 4, "head": "sigmoid"}, X > 0),
        ({"outputs": 1, "head": "linear"}, X[:, 0] / 10),
    ],
)
def test_every_head_learns(settings, target):
    model = mlp(**settings)
    fit(model, X, target, epochs=60, optimizer=tm.optim.Adam(model.parameters(), 0.03))
    predicted = model.predict(X)
    assert np.mean(abs(predicted - target) < 0.05 if model.head == "linear" else predicted == target) > 0.9
    assert model.loss(X, target).item() < mlp(**settings).loss(X, np.zeros(target.shape, int)).item()


@pytest.mark.parametrize(
    ("settings", "target", "loss", "head"),
    [
        ({"outputs": 1}, X[:, 0], "huber", "linear"),
        ({"outputs": 2}, X[:, :2] > 0, "binary_cross_entropy", "sigmoid"),
        ({}, np.eye(3)[y], "mse", "linear"),
        ({"outputs": 1}, X[:, 0] > 0, "mse", "linear"),
        ({"outputs": 1}, abs(X[:, 0]), "poisson", "poisson"),
        ({"outputs": 1, "head": "sigmoid"}, X[:, 0], "mse", "sigmoid"),
    ],
)
def test_a_head_that_was_left_out_follows_a_built_in_loss(settings, target, loss, head):
    model = mlp(**settings)
    fit(model, X, target, loss=loss)
    assert model.head == head


@pytest.mark.parametrize("target", [X[:, 0] > 0, abs(X[:, 0]) / 4, abs(X[:, 0]), X[:, 0] * 100])
def test_a_head_that_cannot_be_told_is_asked_for(target):
    model = mlp(1)
    fit(model, X, y == 0)  # what this settles, the next loss may undo
    fit(model, X, target, loss=lambda p, y: (p - y) ** 2)
    for call in (model.predict, model.predict_proba):
        with pytest.raises(ValueError, match="head='linear'"):
            call(X)
    model.head = "linear"
    fit(model, X, target, loss=lambda p, y: (p - y) ** 2)
    assert_array_equal(model.predict(X), model(X).numpy()[:, 0])


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: tm.jit(f, "numpy")])
def test_in_ones_own_loop_only_the_models_loss_settles_the_head(wrap):
    def stepped(loss):
        model = mlp(1)
        optimizer = tm.optim.SGD(model.parameters(), 0.1)

        def step(X, y):
            loss(model, X, y).backward()
            optimizer.step()

        wrap(step)(X, (y == 0) * 1.0)
        return model

    model = stepped(tm.MLP.loss)
    assert_array_equal(model.predict(X), model(X).numpy()[:, 0] > 0)
    with pytest.raises(ValueError, match="head="):
        stepped(lambda model, X, y: tm.nn.mse(model(X), y)).predict(X)


def test_a_run_that_carries_on_keeps_its_head():
    model = mlp(1)
    optimizer = fit(model, X, X[:, 0], loss="mse").optimizer
    fit(model, X, X[:, 0], loss=lambda p, y: abs(p - y), optimizer=optimizer)
    assert_array_equal(model.predict(X), model(X).numpy()[:, 0])


def test_fractions_are_not_guessed_to_be_probabilities():
    with pytest.raises(ValueError, match="head='linear'"):
        trained(X, abs(X[:, 0]) / 4, mlp(1))


def test_a_poisson_head_predicts_the_mean_count():
    model, group = tm.MLP([1, 1], head="poisson", seed=0), [[0], [0], [1], [1]]
    settings = {"optimizer": tm.optim.Adam(model.parameters(), 0.1), "metrics": "mae"}
    history = fit(model, group, [0, 4, 5, 9], epochs=300, **settings)
    assert_allclose(model.predict(group), [2, 2, 7, 7], rtol=1e-3)
    assert history.metrics["mae"][-1] == pytest.approx(2, rel=1e-3)


def test_the_seed_fixes_order_and_masks():
    def model():
        return tm.nn.Sequential(tm.nn.Linear(4, 8, seed=0), tm.nn.Dropout(0.5), tm.nn.Linear(8, 3, seed=1))

    first, again, other = (trained(model=model(), loss="cross_entropy", seed=seed) for seed in (1, 1, 2))
    assert_array_equal(first, again)
    assert (first != other).any()


def test_each_epoch_sees_every_row_once_in_a_new_order():
    seen = []

    def loss(outputs, rows):
        seen.extend(rows.tolist())
        return outputs.mean()

    fit(mlp(), X, np.arange(90), epochs=2, loss=loss, backend="eager")
    del seen[:-180]  # the rows on which the loss was tried out
    assert sorted(seen[:90]) == sorted(seen[90:]) == list(range(90))
    assert seen[:90] != seen[90:]


@pytest.mark.parametrize("backend", BACKENDS)
def test_short_fits_add_up_to_a_long_one(backend):
    settings = {"schedule": tm.optim.cosine(4), "validation": 0.2, "backend": backend}
    model = mlp(dropout=0.3)
    optimizer = fit(model, X, y, epochs=1, **settings).optimizer
    fit(model, X, y, epochs=3, optimizer=optimizer, **settings)
    assert_array_equal(weights(model), trained(model=mlp(dropout=0.3), epochs=4, **settings))
    assert optimizer.lr == 1e-3


def _own_activation(z):
    return np.tanh(z)


def test_a_second_call_reuses_the_trace_which_holds_nothing_back(monkeypatch):
    with contextlib.suppress(ValueError):  # as a notebook's help does; a recent NumPy then keeps it
        inspect.signature(np.tanh)
    compiled = []
    monkeypatch.setattr(loop, "jit", lambda *a, **k: compiled.append(tm.jit(*a, **k)) or compiled[-1])
    model = tm.MLP([4, 8, 3], _own_activation, seed=0)
    optimizer = fit(model, X, y).optimizer
    traces = compiled[0].traces
    model.predict(X)
    fit(model, X + 1, y, optimizer=optimizer)
    assert [step.traces for step in compiled] == [traces] != [0]
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    assert_array_equal(trained(model=twins[0]), trained(model=twins[1]))
    alive = weakref.ref(model)
    del model, optimizer, compiled[:]
    gc.collect()
    assert alive() is None


def test_frozen_and_left_out_parameters_stay():
    model = tm.MLP([4, 8, 8, 3], seed=0)
    before = [weights(layer) for layer in model.layers]
    model.layers[0].freeze()
    fit(model, X, y, optimizer=tm.optim.AdamW(model.parameters()[:4]))
    assert [(weights(layer) == old).all() for layer, old in zip(model.layers, before, strict=True)] == [
        1,
        0,
        1,
    ]
    assert all(x.grad is None for x in model.parameters())


def test_the_users_loss_may_average_or_not_and_never_broadcasts():
    target, w = X[:, 0], np.arange(90.0)
    expected = trained(X, target, mlp(1, head="linear"), sample_weight=w)
    per_row = trained(X, target, mlp(1), loss=lambda p, y: (p - y) ** 2, sample_weight=w)
    assert_allclose(per_row, expected, atol=1e-6)
    averaged = trained(X, target, mlp(1), loss=lambda p, y: np.mean((p - y) ** 2))
    assert_allclose(averaged, trained(X, target, mlp(1), loss="mse"), atol=1e-6)
    with pytest.raises(ValueError, match="one loss for each row"):
        trained(X, target, mlp(1), loss=lambda p, y: np.mean((p - y) ** 2), sample_weight=w)


@pytest.mark.parametrize("shape", [(90,), (90, 1)])
@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize(
    "loss",
    [
        lambda p, y: (p[:, 0] - y) ** 2,
        lambda p, y: np.mean((p[:, :1] - y) ** 2),
        lambda p, y: np.mean((y - p[:, 0]) ** 2),
        lambda p, y: (p[:, :1] - y[:, None]) ** 2,
    ],
)
def test_one_target_a_row_takes_the_shape_that_pairs_up(loss, outputs, shape):
    model, target = mlp(outputs), X[:, 0].reshape(shape)
    history = fit(model, X, target, loss=loss, validation=(X, target))
    expected = trained(X, target, mlp(outputs), loss=lambda p, y: tm.nn.mse(p[:, 0], y))
    assert_allclose(weights(model), expected, atol=1e-6)
    assert history.val_loss[-1] == pytest.approx(np.mean((model(X).numpy()[:, 0] - X[:, 0]) ** 2))


def test_a_column_of_labels_indexes_one_score_a_row():
    def loss(scores, y):
        return -tm.log_softmax(scores)[np.arange(len(y)), y.astype(int)]

    assert_allclose(trained(X, y[:, None] * 1.0, loss=loss), trained(), atol=1e-6)


def test_a_loss_crosses_rows_only_where_it_says_so():
    with pytest.raises(tm.ShapeError, match=r"subtract broadcasts \(11,\) against \(11, 1\)"):
        trained(X, X[:, 0], mlp(1), loss=lambda p, y: np.mean((p - y.ravel()) ** 2))
    model = mlp(1)
    history = fit(model, X, X[:, 0], loss=lambda p, y: (p - y.T) ** 2, validation=(X, X[:, 0]))
    assert history.val_loss[-1] == pytest.approx(np.mean((model(X).numpy() - X[:, 0]) ** 2))
    trained(X, X[:, 0], mlp(1), loss=lambda p, y: abs(p - y) * np.ones(7), batch_size=7)


@pytest.mark.parametrize("loss", ["mse", lambda slope, y: np.mean((slope - y) ** 2)])
def test_a_model_may_hold_a_gradient(loss):
    class Slope(tm.nn.Module):
        def __init__(self):
            self.potential = mlp(1)

        def forward(self, x):
            return tm.grad(lambda x: self.potential(x).sum())(x)

    model = Slope()
    history = fit(model, X, X / 9, loss=loss, validation=(X, X / 9), metrics=["mae"])
    assert history.val_loss[-1] == pytest.approx(np.mean((model(X).numpy() - X / 9) ** 2))
    assert history.val_loss[-1] < history.val_loss[0]


def test_a_model_with_its_own_loss_needs_no_forward_of_the_features():
    class Bare(tm.nn.Module):
        def __init__(self):
            self.inner = mlp()

        def loss(self, X, y):
            return self.inner.loss(X, y)

    class Conditioned(Bare):
        def forward(self, x, time):
            return self.inner(x * time)

    for model in (Bare(), Conditioned()):
        assert_allclose(trained(model=model), trained(), atol=1e-6)


def test_weights_count_as_repeated_rows_at_any_batch_size():
    def moved(X, y, **settings):
        model = mlp(dtype="float64")
        optimizer = tm.optim.SGD(model.parameters(), 1e-6 / len(y))
        return trained(X, y, model, epochs=1, batch_size=1, optimizer=optimizer, **settings) - weights(
            mlp(dtype="float64")
        )

    repeats = np.array([0, 1, 3])[y]
    expected = moved(X.repeat(repeats, axis=0), y.repeat(repeats))
    assert_allclose(moved(X, y, sample_weight=repeats), expected, atol=1e-11)
    assert_allclose(moved(X, NAMES[y], class_weight={"ant": 0, "cat": 3}), expected, atol=1e-11)
    assert_allclose(
        moved(X, y, class_weight="balanced"), moved(X, y, sample_weight=1 / np.bincount(y)[y]), atol=1e-11
    )


def test_validation_measures_the_held_out_rows_without_dropout():
    model, held = mlp(dropout=0.5), np.arange(60, 90)
    history = fit(model, X, y, validation=held, metrics=["accuracy", lambda scores, y: len(y)])
    assert_array_equal(weights(model), trained(X[:60], y[:60], mlp(dropout=0.5), validation=(X[60:], y[60:])))
    assert history.val_loss[-1] == pytest.approx(model.loss(X[60:], y[60:]).item())
    assert history.val_metrics["accuracy"][-1] == np.mean(model.predict(X[60:]) == y[60:])
    assert (history.metrics["<lambda>"], history.val_metrics["<lambda>"]) == ([60] * 3, [30] * 3)


def test_a_fraction_keeps_each_class_share():
    history = fit(mlp(), X, np.arange(90) // 80, validation=0.2, metrics={"rare": lambda scores, y: y.sum()})
    assert (history.metrics["rare"][0], history.val_metrics["rare"][0]) == (8, 2)


def test_early_stopping_restores_the_best_weights():
    model, noise = mlp(), np.random.default_rng(0).integers(3, size=90)
    optimizer = tm.optim.Adam(model.parameters(), 0.05)
    history = fit(model, X, noise, epochs=200, optimizer=optimizer, validation=(X, y), early_stopping=4)
    assert history.best_epoch == np.argmin(history.val_loss) == len(history.loss) - 5
    assert model.loss(X, y).item() == pytest.approx(min(history.val_loss))


@pytest.mark.filterwarnings("ignore:This model cannot be compiled")
@pytest.mark.parametrize("kind", ["in place", "tensor", "array"])
def test_running_statistics_go_back_with_the_weights(kind):
    model, data = Centred(kind), (X + 3, X[:, 0])
    optimizer = tm.optim.Adam(model.parameters(), 0.1)
    history = fit(model, *data, epochs=99, optimizer=optimizer, loss="mse", validation=data, early_stopping=3)
    assert history.best_epoch < len(history.loss) - 1
    assert tm.nn.mse(model(data[0]), data[1]).item() == pytest.approx(min(history.val_loss))
    before = weights(model)
    with pytest.raises(DivergenceError, match="epoch 0"):
        fit(model, *data, batch_size=4, optimizer=tm.optim.SGD(model.parameters(), 1e3), loss="mse")
    assert_array_equal(weights(model), before)


def test_early_stopping_restores_a_layer_that_a_callback_released():
    model = mlp()
    model.layers[0].freeze()
    settings = {"validation": (X[30:], y[30:]), "callback": lambda *_: model.freeze(False), "epochs": 99}
    optimizer = tm.optim.Adam(model.parameters(), 0.1)
    history = fit(model, X[:30], y[:30], optimizer=optimizer, early_stopping=5, **settings)
    assert model.loss(X[30:], y[30:]).item() == pytest.approx(min(history.val_loss))


@pytest.mark.parametrize("position", [slice(1, 2), slice(2, 2)])
def test_an_optimiser_from_before_a_change_of_layers_is_refused(position):
    model = mlp()
    optimizer = fit(model, X, y).optimizer
    model.layers[position] = [tm.nn.Linear(8 if position.start == 1 else 3, 3)]
    with pytest.raises(ValueError, match="change of layers"):
        fit(model, X, y, optimizer=optimizer)


def test_a_module_decides_what_training_mode_means():
    class Steady(tm.nn.Sequential):
        def train(self, training=True):
            return super().train(False)

    assert_allclose(trained(model=Steady(mlp(dropout=0.5)), loss="cross_entropy"), trained(), atol=1e-6)


def test_a_callback_stops_the_run():
    assert len(fit(mlp(), X, y, epochs=9, callback=lambda epoch, history: epoch == 1).loss) == 2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("backend", BACKENDS)
def test_divergence_names_the_epoch_and_keeps_finite_weights(backend):
    model, kept = tm.MLP([4, 1], head="linear", seed=0), []
    optimizer = tm.optim.SGD(model.parameters(), 1.0, momentum=0.5)
    settings = {
        "optimizer": optimizer,
        "backend": backend,
        "callback": lambda *_: kept.append(weights(model)),
    }
    with pytest.raises(DivergenceError, match="learning rate") as caught:
        fit(model, X, X[:, 0], epochs=99, **settings)
    assert f"epoch {len(kept)} " in str(caught.value)
    assert_array_equal(weights(model), kept[-1])
    optimizer.lr = 0.01
    assert np.isfinite(fit(model, X, X[:, 0], **settings).loss).all()


def test_a_model_that_cannot_compile_says_why_once():
    def looks(z):
        return tm.tanh(z) if z.max() < 1e9 else z

    model = tm.MLP([4, 8, 3], looks, seed=0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(model, X, y)
    assert len(caught) == 1
    assert "eagerly" in str(caught[0].message) and "z.max() < 1e9" in str(caught[0].message)
    assert caught[0].filename == __file__
    assert_allclose(weights(model), trained(), atol=1e-6)


def test_ctrl_c_leaves_a_usable_model():
    model, timer = mlp(), threading.Timer(0.05, signal.raise_signal, [signal.SIGINT])
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            fit(model, X, y, epochs=10**9, backend=None, callback=lambda epoch, _: epoch or timer.start())
    finally:
        signal.signal(signal.SIGINT, before)
    assert model.loss(X, y).item() < mlp().loss(X, y).item()
    assert np.isfinite(trained(model=model)).all()


def test_the_bar_shows_to_people_and_not_in_logs(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    trained()
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    trained(progress=False)
    assert capsys.readouterr() == ("", "")
    history = fit(mlp(), X, y)
    last = capsys.readouterr().err.split("\r")[-1]
    assert last.startswith("epoch 3/3 ") and f"loss={history.loss[-1]:.4g}" in last


def test_the_plot_shows_every_curve(tmp_path):
    pytest.importorskip("matplotlib").use("Agg")
    history = fit(mlp(), X, y, validation=0.2, metrics=["accuracy"])
    figure = history.plot(tmp_path / "curves.png")
    assert [list(line.get_ydata()) for panel in figure.axes for line in panel.lines] == list(
        history.curves().values()
    )
    assert (tmp_path / "curves.png").stat().st_size


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epochs": 2.5}, "epochs"),
        ({"batch_size": 0}, "batch_size"),
        ({"loss": "l2"}, "Unknown loss"),
        ({"loss": "likelihood_loss"}, "takes probabilities"),
        ({"metrics": ["f1"]}, "Unknown metric"),
        ({"metrics": ["mae"]}, "a target for each output"),
        ({"early_stopping": 3}, "validation="),
        ({"validation": 1.0}, "fraction"),
        ({"validation": np.array([1, 200])}, "row 200.*0 to 89"),
        ({"validation": np.ones(5, bool)}, "mask of 5"),
        ({"backend": "gpu"}, "backend"),
        ({"optimizer": tm.optim.SGD(mlp().parameters(), 0.1)}, "none of this model's"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        trained(**settings)


def test_weights_whose_squares_overflow_are_still_finite():
    model = tm.MLP([2, 2], seed=0)
    model.layers[0].weight.data[:, 1] = 1e30
    history = tm.fit(model, [[1, 0], [-1, 0]], [0, 1], epochs=2, backend="eager")
    assert np.isfinite(history.loss).all()
    assert (model.layers[0].weight.data[:, 1] == np.float32(1e30)).all()


def test_a_rate_and_the_full_batch():
    model = mlp()
    expected = trained(
        model=model, batch_size=72, validation=0.2, optimizer=tm.optim.Adam(model.parameters(), 0.1)
    )
    assert_array_equal(trained(lr=0.1, batch_size=None, validation=0.2), expected)
    with pytest.raises(ValueError, match=r"set optimizer\.lr"):
        fit(model, X, y, lr=0.1, optimizer=tm.optim.Adam(model.parameters()))


def test_a_schedule_that_has_run_out_says_so():
    model, schedule = mlp(), tm.optim.cosine(3)
    optimizer = fit(model, X, y, schedule=schedule).optimizer
    with pytest.raises(ValueError, match=r"schedule has run out.*has run 3"):
        fit(model, X, y, schedule=schedule, optimizer=optimizer)
    optimizer.epoch = 2
    with pytest.warns(UserWarning, match="schedule has run out"):
        fit(model, X, y, schedule=schedule, optimizer=optimizer)
