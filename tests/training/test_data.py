import tracemalloc
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import tinygrad_mlp as tm
from tests.training.problem import NAMES, X, fit, mlp, trained, weights, y
from tinygrad_mlp.nn import table


def changed(array, index, value):
    array = array.astype(object if value is None or isinstance(value, str) else float)
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("features", "target"),
    [
        (X.tolist(), y.tolist()),
        (X.astype(np.int8), y.astype(np.uint8)[:, None]),
        (np.asfortranarray(X, float), y.astype(float)),
        (X.astype(">f4").repeat(2, axis=1)[:, ::2], NAMES[y].tolist()),
        (pd.DataFrame(X).astype({0: int, 1: "Int64"}), pd.Series(NAMES[y])),
        (sparse.coo_matrix(X), pd.DataFrame({"y": pd.Categorical(NAMES[y])})),
        (pd.DataFrame(X.astype(int)).map(Decimal), y),
        (tm.Tensor(X), tm.Tensor(y)),
    ],
)
def test_data_as_users_hold_it_trains_like_clean_arrays(features, target):
    assert_array_equal(trained(features, target), trained())


@pytest.mark.parametrize("head", ["sigmoid", "linear"])
def test_booleans_and_columns_train_like_floats(head):
    bits, target = X > 0, y == 0
    expected = trained(bits * 1.0, target * 1.0, mlp(1, head=head))
    assert_array_equal(trained(bits, target[:, None], mlp(1, head=head)), expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("backend", ["eager", None])
@pytest.mark.parametrize(
    ("ids", "index"), [(y.astype(np.uint8), lambda x: x), (y + 3 * 2**24, lambda x: x.astype(int) % 3)]
)
def test_integer_features_can_index_an_embedding(ids, index, backend):
    class Embedding(tm.nn.Module):
        def __init__(self):
            self.table = tm.Tensor(np.zeros((3, 3), np.float32), requires_grad=True)

        def forward(self, x):
            return self.table[index(x[:, 0])]

    linear, ids = tm.nn.Linear(3, 3, bias=False, gain=0), ids[:, None]
    model, settings = Embedding(), {"loss": "cross_entropy", "sample_weight": np.arange(90) / 7}
    history = fit(model, ids, y, validation=(ids, y), backend=backend, **settings)
    fit(linear, np.eye(3)[y], y, **settings)
    assert_allclose(model.table.data, linear.weight.data.T, atol=1e-6)
    assert history.val_metrics["accuracy"][-1] == 1


@pytest.mark.parametrize("backend", ["eager", None])
def test_blocks_train_like_the_whole(monkeypatch, backend):
    settings = {"sample_weight": np.arange(90), "validation": 0.1, "backend": backend}
    expected = trained(**settings)
    monkeypatch.setattr(table, "_CONVERTED_BYTES", 0)
    monkeypatch.setattr(table, "_BLOCK_BYTES", 600)
    assert_array_equal(trained(X.astype(float), **settings), expected)
    assert_array_equal(trained(sparse.csc_array(X), **settings), expected)


@pytest.mark.filterwarnings("error")
def test_wide_sparse_rows_stay_sparse_and_train_like_dense_ones(monkeypatch):
    wide = sparse.random(600, 1000, density=0.005, format="csr", random_state=0)
    dense, labels, models = wide.toarray(), np.arange(600) % 2, [tm.MLP([1000, 3, 2], seed=0) for _ in "ab"]
    settings = {"validation": 0.1, "sample_weight": np.arange(600), "batch_size": 64}
    expected = fit(models[0], dense, labels, **settings)
    monkeypatch.setattr(sparse.csr_array, "toarray", None)
    assert_allclose(fit(models[1], wide, labels, **settings).val_loss, expected.val_loss, rtol=1e-5)
    assert_allclose(models[1].predict_proba(wide), models[0].predict_proba(dense), atol=1e-5)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, ">f4"])
def test_a_memory_map_is_never_loaded(dtype, tmp_path):
    shape = (40_000, 500)
    np.lib.format.open_memmap(tmp_path / "X.npy", "w+", dtype, shape).flush()
    mapped, model = np.load(tmp_path / "X.npy", mmap_mode="r"), tm.MLP([500, 2])
    trained()  # so that imports are not counted
    tracemalloc.start()
    try:
        fit(model, mapped, np.ones(len(mapped), int), epochs=1, batch_size=500, validation=0.1)
        assert model.predict(mapped).all()
        fit(tm.MLP([500, 1, 500], head="sigmoid"), mapped, mapped, epochs=1, batch_size=100)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < mapped.size * 4 / 4


@pytest.mark.parametrize("dtype", [np.int8, np.float32, ">f8"])
@pytest.mark.parametrize("loss", ["mse", lambda p, y: (p - y * 50) ** 2])
def test_mapped_targets_train_like_those_in_memory(dtype, loss, tmp_path):
    np.save(tmp_path / "y.npy", X.astype(dtype))
    mapped, settings = np.load(tmp_path / "y.npy", mmap_mode="r"), {"loss": loss, "validation": 0.2}
    assert_allclose(trained(X, mapped, mlp(4), **settings), trained(X, X, mlp(4), **settings), atol=1e-6)
    with pytest.raises(ValueError, match=f"y holds {X[0, 0]:g} in row 0, column 0"):
        trained(X, mapped, mlp(4, head="sigmoid"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"X": changed(X, (70, 2), np.nan)}, "X holds NaN in row 70, column 2"),
        ({"X": sparse.csr_array(changed(X, (70, 2), np.inf))}, "inf in row 70, column 2"),
        ({"X": pd.DataFrame(changed(X, (70, 2), None)).astype("Float64")}, "row 70, column 2"),
        ({"X": changed(X, (70, 2), "n/a")}, "'n/a' in row 70, column 2"),
        ({"X": X[:, :3]}, "takes 4 features"),
        ({"X": X[:, 0]}, "reshape"),
        ({"X": X[:0], "y": y[:0]}, "no rows"),
        ({"X": [], "y": []}, "no rows"),
        ({"y": y[1:]}, "90 rows.*89"),
        ({"y": changed(y, 70, 3)}, "3.0 in row 70"),
        ({"y": changed(y, 70, np.nan)}, "NaN in row 70"),
        ({"y": changed(NAMES[y], 70, None)}, "None in row 70"),
        ({"y": changed(NAMES[y], 70, "dog")}, "4 string labels.*has 3 classes"),
        ({"y": np.ones((90, 3))}, "Row 0 of y sums to 3"),
        ({"y": NAMES[y], "validation": (X[:2], ["ant", "dog"])}, "unknown label 'dog' in row 1"),
        ({"validation": (X[:, :3], y)}, "validation X has shape"),
        ({"validation": (changed(X, (70, 2), np.nan), y)}, "validation X holds NaN in row 70"),
        ({"sample_weight": changed(y, 70, -1)}, "-1 in row 70"),
        ({"sample_weight": np.zeros(90)}, "weight of zero"),
        ({"class_weight": {5: 1.0}}, r"names \[5\]"),
    ],
)
def test_bad_data_is_refused_before_training(settings, message, monkeypatch):
    monkeypatch.setattr(table, "_BLOCK_BYTES", 600)
    model = mlp()
    with pytest.raises(ValueError, match=message):
        trained(model=model, **settings)
    assert_array_equal(weights(model), weights(mlp()))
    assert model.classes is None
