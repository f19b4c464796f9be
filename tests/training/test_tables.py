"""What a model remembers of its data: column names, labels and scales."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import datasets

import tinygrad_mlp as tm
from tests.training.problem import NAMES, Mixed, X, fit, mlp, trained, weights, y
from tinygrad_mlp import nn

FRAME = pd.DataFrame(X, columns=list("abcd"))
SHUFFLED = FRAME[list("dbac")].assign(note="extra")
RAW, PRICES = X * [1, 1e3, 1e-3, 5] + [0, 5e4, 0, -100], X[:, 0] * 3e4 + 2e5


def copies(model, folder):
    tm.save(model, folder / "model")
    return model, tm.load(folder / "model"), pickle.loads(pickle.dumps(model)), copy.deepcopy(model)


def test_columns_are_matched_by_name_everywhere(tmp_path):
    model, plain = mlp(), mlp()
    history = fit(model, FRAME, y, validation=(SHUFFLED, y))
    assert history.val_loss == fit(plain, X, y, validation=(X, y)).val_loss
    for twin in copies(model, tmp_path):
        assert twin.columns == list("abcd")
        assert_array_equal(twin.predict_proba(SHUFFLED), plain.predict_proba(X))
        assert_array_equal(twin.predict_proba(pd.DataFrame(X)), plain.predict_proba(X))
        assert_array_equal(twin.predict_proba(SHUFFLED.iloc[5]), plain.predict_proba(X[5]))
        assert twin.loss(SHUFFLED, y).item() == plain.loss(X, y).item()
        assert_array_equal(next(twin.layer_outputs(SHUFFLED))[0].data, next(plain.layer_outputs(X))[0].data)
        with pytest.raises(ValueError, match=r"lacks the columns \['b'\].*'B'"):
            twin.predict(FRAME.rename(columns={"b": "B"}))
    assert_array_equal(trained(SHUFFLED, y, model), trained(X, y, plain))
    with pytest.raises(ValueError, match="several columns are called 'a'"):
        model.predict(FRAME[list("abcda")])


@pytest.mark.parametrize(
    "names", [range(4), [2019, 2020, 2021, 2022], pd.MultiIndex.from_product([["a", "b"], ["x", "y"]])]
)
def test_names_of_any_kind_serve_any_module(names, tmp_path):
    model, frame = nn.Sequential(nn.Linear(4, 3)), pd.DataFrame(X, columns=names)
    fit(model, frame, y, loss="cross_entropy")
    for twin in copies(model, tmp_path):
        assert_array_equal(twin(frame.iloc[:, ::-1]).data, model(X).data)


def test_target_columns_are_matched_too():
    model, targets = mlp(2, head="linear"), FRAME[["a", "b"]]
    history = fit(model, X, targets, validation=(X, targets[["b", "a"]]))
    assert history.val_loss[-1] == pytest.approx(model.loss(X, X[:, :2]).item())
    assert model.loss(X, SHUFFLED).item() == model.loss(X, X[:, :2]).item()


def test_a_module_keeps_its_own_use_of_the_names():
    model = nn.Sequential(nn.Linear(4, 1))
    model.columns, model.classes = [0, 2], 2
    fit(model, FRAME, y == 0, loss="binary_cross_entropy")
    assert (model.columns, model.classes) == ([0, 2], 2)
    assert_allclose(model(FRAME).data, model(X).data, atol=1e-6)


@pytest.mark.parametrize("cell", [np.nan, "n/a", pd.NA, pd.Timestamp(0)])
@pytest.mark.parametrize("use", [lambda X: fit(mlp(), X, y), mlp().predict, mlp()])
def test_an_error_names_the_column(cell, use):
    frame = FRAME.astype({"c": object})
    frame.loc[70, "c"] = cell
    with pytest.raises(ValueError, match="row 70, column 'c'"):
        use(frame)


def test_dummies_are_converted_without_python_objects(monkeypatch):
    frame = pd.get_dummies(FRAME[["a"]].assign(kind=NAMES[y]))
    expected = trained(frame.to_numpy(float))
    monkeypatch.setattr(pd.DataFrame, "__array__", None)
    assert_array_equal(trained(frame), expected)
    assert_array_equal(trained(frame.convert_dtypes().astype({"kind_ant": "category"})), expected)


@pytest.mark.parametrize(
    ("labels", "outputs"),
    [([1, 2, 3], 3), ([-5, 0, 70], 3), ([1.0, 2.0, 3.0], 3)]
    + [(labels, outputs) for labels in ([-1, 1], [1, 2], [False, True]) for outputs in (1, 2)],
)
def test_labels_train_as_their_positions_and_come_back(labels, outputs, tmp_path):
    labels, positions = np.array(labels), y % len(labels)
    model, plain = mlp(outputs), mlp(outputs)
    fit(model, X, labels[positions], validation=(X[:1], labels[positions[:1]]))
    assert_array_equal(weights(model), trained(X, positions, plain))
    for twin in copies(model, tmp_path):
        assert_array_equal(twin.predict(X), labels[plain.predict(X)], strict=True)
        assert twin.loss(X, labels[positions]).item() == plain.loss(X, positions).item()
    tm.compare_mlp(model, X[:5], labels[positions[:5]]).assert_ok()
    compiled = tm.jit(tm.no_grad()(lambda X, y: (model.loss(X, y), model.predict(X))), "numpy")
    loss, predicted = compiled(X, labels[positions])
    assert loss.item() == pytest.approx(plain.loss(X, positions).item())
    assert_array_equal(predicted, model.predict(X))
    last = positions == len(labels) - 1  # a later fit may see only some
    assert_array_equal(
        trained(X[last], labels[positions[last]], model), trained(X[last], positions[last], plain)
    )


def test_an_mlps_own_loss_gets_the_labels():
    class Doubled(tm.MLP):
        def loss(self, X, y):
            return 2 * super().loss(X, y)

    first, second = (Doubled([4, 3], head="softmax", seed=0) for _ in "ab")
    assert_array_equal(trained(X, y + 1, first), trained(X, y, second))


def test_the_users_loss_gets_numeric_labels_as_they_are():
    model, signs = mlp(1, head="sigmoid"), np.where(y == 0, 1, -1)
    history = fit(model, X, signs, loss=lambda z, y: tm.softplus(-y * z), metrics=["accuracy"])
    assert_allclose(weights(model), trained(X, y == 0, mlp(1)), atol=1e-6)
    assert history.metrics["accuracy"][-1] == np.mean(model.predict(X) == signs)
    model = mlp(head="softmax")
    assert_allclose(trained(X, y + 1, model, loss=model.head_loss), trained(), atol=1e-6)


def test_labels_that_could_mean_two_things_are_refused():
    model = mlp()
    with pytest.raises(ValueError, match=r"labels \[1, 3\].*has 3 classes.*model\.classes"):
        fit(model, X, y % 2 * 2 + 1)
    fit(model, X, y % 2 + 1)  # class numbers, of which 0 does not occur
    assert model.classes is None
    with pytest.raises(ValueError, match="trained on class numbers"):
        fit(model, X, y + 1)
    model.classes = [3, 1, 2]
    assert model.loss(X, y + 1).item() == nn.cross_entropy(model(X), (y + 1) % 3).item()


@pytest.mark.parametrize("labels", [y, y + 1, NAMES[y]])
def test_class_weights_in_a_series_go_by_label(labels):
    by_label = 30 / pd.Series(labels).value_counts().iloc[[2, 0, 1]]
    assert_allclose(trained(X, labels, class_weight=by_label), trained(class_weight="balanced"), atol=1e-6)
    loss = nn.cross_entropy(X[:, :3], y, class_weight=pd.Series([3.0, 1.0], [2, 0]))
    assert loss.item() == nn.cross_entropy(X[:, :3], y, class_weight=[1, 1, 3]).item()


def standard(values, rows=slice(None)):
    return (values - values[rows].mean(axis=0)) / values[rows].std(axis=0)


@pytest.mark.parametrize("backend", ["eager", None])
@pytest.mark.parametrize("method", [tm.optim.Adam, tm.optim.SGD])
def test_raw_data_train_like_data_standardised_by_hand(backend, method):
    targets, training = np.column_stack([PRICES, X[:, 1] / 1e3]).astype(float), slice(60)
    raw, by_hand = (mlp(2, head="linear", dtype="float64") for _ in "ab")
    settings = {"validation": np.arange(60, 90), "backend": backend}
    history = fit(raw, RAW, targets, optimizer=method(raw.parameters(), 0.02), **settings)
    data = standard(RAW, training), standard(targets, training)
    assert fit(by_hand, *data, optimizer=method(by_hand.parameters(), 0.02), **settings).standardized == ()
    expected = by_hand.predict(data[0]) * targets[training].std(axis=0) + targets[training].mean(axis=0)
    assert_allclose(raw.predict(RAW), expected, rtol=1e-6)
    assert history.val_loss[-1] == pytest.approx(np.mean((expected - targets)[60:] ** 2))
    assert history.standardized == ("X", "y") and "standardized X and y" in repr(history)
    tm.compare_mlp(raw, RAW[:9], targets[:9]).assert_ok()


@pytest.mark.parametrize(
    ("head", "loss"),
    [("linear", None), (None, "huber"), ("linear", lambda p, y: abs(p - y)), ("poisson", None)],
)
def test_the_default_learns_diabetes(head, loss):
    features, target = datasets.load_diabetes(return_X_y=True)
    model = tm.MLP([10, 100, 1], head=head, seed=0)
    tm.fit(model, features, target, loss=loss, seed=0, backend="numpy")
    assert 1 - np.mean((model.predict(features) - target) ** 2) / target.var() > 0.48


def test_rows_without_weight_and_constant_columns_do_not_spoil_the_scales():
    features = np.vstack([RAW, [1e9] * 4])
    features[:90, 0] = 7
    model = mlp()
    fit(model, features, np.append(y, 0), epochs=0, sample_weight=np.arange(91) < 90)
    by_hand = np.column_stack([np.zeros(90), standard(RAW[:, 1:])])
    assert_allclose(model(features[:90]).data, mlp()(by_hand).data, atol=1e-4)
    assert_array_equal(model.predict(sparse.csr_array(RAW)), model.predict(RAW))


@pytest.mark.parametrize(
    "features",
    [
        X,
        standard(np.exp(3 * X)),
        np.abs(X) / 3 * [1, 1, 0.01, 0],
        np.column_stack([X[:, :3], np.arange(90) == 0]),
    ],
)
def test_data_of_about_unit_size_are_left_alone_unless_asked(features):
    assert_array_equal(trained(features), trained(features, standardize=False))
    assert fit(mlp(), features, y, standardize=True).standardized == ("X",)


def test_only_a_new_model_is_standardised(tmp_path):
    continued, by_hand, filled = mlp(), mlp(), mlp()
    fit(continued, X, y)
    by_hand.layers[0].weight.data *= 0.5
    filled.load_state_dict(mlp(seed=1).state_dict())
    tm.save(mlp(), tmp_path / "model")
    for model in (
        continued,
        by_hand,
        filled,
        tm.load(tmp_path / "model"),
        tm.load(tmp_path / "model", into=mlp()),
    ):
        assert fit(model, RAW, y).standardized == ()
    assert fit(mlp(), RAW, y, standardize=False).standardized == ()
    with pytest.raises(ValueError, match="is for an MLP"):
        fit(nn.Linear(4, 3), RAW, y, loss="cross_entropy", standardize=True)


def test_a_refused_fit_leaves_a_new_model():
    model = mlp()
    with pytest.raises(ValueError, match="Unknown metric"):
        fit(model, pd.DataFrame(RAW), y + 1, metrics=["f1"])
    assert (model.columns, model.classes) == (None, None)
    assert_array_equal(trained(model=model), trained())


def test_scales_travel_with_the_weights_and_stay(tmp_path):
    model, fresh = mlp(1, head="linear"), mlp(1, head="linear", seed=1)
    optimizer = fit(model, RAW, PRICES).optimizer
    fresh.load_state_dict(dict(model.state_dict()))
    for twin in (*copies(model, tmp_path), fresh):
        assert_array_equal(twin.predict(RAW), model.predict(RAW))
    fresh.load_state_dict(mlp(1).state_dict())
    assert_array_equal(fresh(X).data, mlp(1)(X).data)
    tm.save(model, tmp_path / "run", optimizer)
    model, optimizer = tm.load(tmp_path / "run", optimizer=True)
    unbroken = trained(RAW, PRICES, mlp(1, head="linear"), epochs=6)
    assert_array_equal(trained(RAW, PRICES, model, optimizer=optimizer), unbroken)
    with pytest.raises(ValueError, match="trained on standardised X and y"):
        fit(model, RAW, PRICES, standardize=False)
    model.layers[-1], model.head = nn.Linear(8, 3), "softmax"
    assert fit(model, RAW, y).standardized == ("X",)


class Packed(Mixed):
    def forward(self, inputs):
        return super().forward(*inputs)


class WithLoss(Mixed):
    def loss(self, numbers, codes, y):
        return nn.cross_entropy(self(numbers, codes), y)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("kind", "backend"), [(Mixed, None), (Mixed, "eager"), (Packed, "numpy"), (WithLoss, "numpy")]
)
def test_a_tuple_of_inputs_trains_as_the_plain_loop(kind, backend, tmp_path):
    codes, by_hand, model = np.arange(90) % 3, Mixed(), kind()
    optimizer = tm.optim.Adam(by_hand.parameters(), 0.01)
    for rows in np.split(np.arange(90), [40, 80]) * 3:
        nn.cross_entropy(by_hand(X[rows], codes[rows]), y[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
    settings = {"lr": 0.01, "batch_size": 40, "shuffle": False, "backend": backend, "metrics": ["accuracy"]}
    loss = None if kind is WithLoss else "cross_entropy"
    history = fit(
        model, (FRAME, pd.Series(codes)), y, loss=loss, validation=((SHUFFLED, codes), y), **settings
    )
    assert_allclose(weights(model), weights(by_hand), atol=1e-5)
    expected = by_hand.eval()(X, codes)
    assert history.val_loss[-1] == pytest.approx(nn.cross_entropy(expected, y).item(), rel=1e-5)
    tm.save(model, tmp_path / "model")
    loaded = tm.load(tmp_path / "model", into=kind())
    outputs = loaded((SHUFFLED, codes)) if kind is Packed else loaded(SHUFFLED, codes)
    assert_allclose(outputs.data, expected.data, atol=1e-5)


def test_tuples_that_are_not_several_inputs():
    assert_array_equal(trained(tuple(map(tuple, X))), trained())
    with pytest.raises(ValueError, match="an MLP takes one table"):
        trained((X, X))
    with pytest.raises(tm.ShapeError, match=r"X\[1\] has 89 rows"):
        fit(Mixed(), (X, y[1:]), y, loss="cross_entropy")


def test_one_example_at_a_time_with_the_model_as_the_variable():
    model = mlp()
    fit(model, RAW, y + 1)
    each = tm.vmap(lambda x, label: model.loss(x, label))(RAW, y + 1)
    assert np.mean(each).item() == pytest.approx(model.loss(RAW, y + 1).item(), rel=1e-5)
    assert model.loss(RAW[0], np.eye(3)[y[0]]).item() == pytest.approx(each[0].item(), rel=1e-5)
    model = mlp()
    model.layers[0].bias.data -= tm.grad(lambda m: m.loss(X, y))(model)["0.bias"]
    assert_array_equal(model.predict(X), model(X).numpy().argmax(axis=1))  # that loss settled the head
