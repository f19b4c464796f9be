import json
import os
import pickle
import stat
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import tinygrad_mlp as tm
from tests.training.problem import NAMES, Centred, X, fit, mlp, trained, weights, y
from tinygrad_mlp import nn
from tinygrad_mlp.training import ModelFileError, files


@pytest.fixture
def path(tmp_path):
    """A file that holds `mlp()`."""
    tm.save(mlp(), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def rewrite(path, edit=lambda text: text, **metadata):
    """Change a file as another program might, with a checksum that fits."""
    with safe_open(path, "numpy") as file:
        old, arrays = file.metadata(), load_file(path)
    text = edit(old["content"])
    save_file(arrays, path, old | {"content": text, "sha256": files._checksum(text, arrays)} | metadata)


def test_an_mlp_comes_back_whole(path):
    model = mlp(squash=True, dropout=0.1, dtype="float64")
    model.layers[0].freeze()
    fit(model, X, NAMES[y])
    tm.save(model, str(path))
    loaded = tm.load(path)
    assert loaded.summary() == model.summary()
    assert repr(tm.tape(loaded.loss(X, y))) == repr(tm.tape(model.loss(X, y)))
    assert_array_equal(loaded.predict(X), model.predict(X))
    assert_array_equal(weights(loaded), weights(model))


def test_sharing_survives(path):
    twice, tied = nn.Linear(4, 4), nn.Linear(4, 4, bias=False)
    tied.weight = twice.weight
    model = nn.Sequential(
        twice, "gelu", nn.Sequential(twice, nn.Dropout(0.2)), nn.LayerNorm(4, 0.1), tied, mlp()
    )
    tm.save(model, path)
    loaded = tm.load(path)
    assert loaded[0] is loaded[2][0] and loaded[4].weight is loaded[0].weight
    assert_array_equal(loaded(X).numpy(), model.eval()(X).numpy())


@pytest.mark.parametrize("backend", ["eager", None])
@pytest.mark.parametrize("seed", [0, None])
def test_a_resumed_run_equals_an_unbroken_one(path, backend, seed):
    settings = {"schedule": tm.optim.cosine(4), "backend": backend}
    model = mlp(dropout=0.3)
    tm.save(model, path, fit(model, X, y, epochs=2, **settings).optimizer)
    model, optimizer = tm.load(path, optimizer=True)
    fit(model, X, y, epochs=2, optimizer=optimizer, seed=seed, **settings)
    assert_array_equal(weights(model), trained(model=mlp(dropout=0.3), epochs=4, **settings))


def test_custom_code_loads_through_the_state(path):
    model, fresh, other = (tm.MLP([4, 8, 3], np.sin, seed=seed) for seed in range(3))
    fit(model, X, NAMES[y])
    tm.save(model, path)
    with pytest.raises(ModelFileError, match=r"custom code \(sin\).*load_state_dict"):
        tm.load(path)
    fresh.load_state_dict(tm.training.load_state_dict(path))
    assert_array_equal(weights(fresh), weights(model))
    assert_array_equal(tm.load(path, into=other).predict(X), model.predict(X))


def test_saving_a_new_model_does_not_settle_its_head(path):
    model = tm.load(path)
    assert_array_equal(model.predict(X), mlp().predict(X))
    model.layers[0].bias.data += 1
    with pytest.raises(ValueError, match="head="):
        model.predict(X)


def test_a_corrected_head_and_an_open_guess_come_back(path):
    model = tm.load(path)
    fit(model, X, X[:, :3], loss="mse")
    assert model.head == "linear"
    tm.save(model, path)
    assert_array_equal(tm.load(path, into=mlp(seed=1)).predict(X), model.predict(X))


@pytest.mark.parametrize(
    ("saved", "other", "message"),
    [
        (mlp(), tm.MLP([4, 8, 3], "relu"), "activation='relu' here and 'tanh'"),
        (mlp(head="softmax"), mlp(head="linear", seed=1), "head='linear' here and 'softmax'"),
        (mlp(squash=True), mlp(seed=1), "squash"),
        (nn.Sequential(mlp(), np.sin), nn.Sequential(mlp(seed=1), np.cos), "cos.*sin"),
        (nn.Sequential(nn.LayerNorm(4, 0.1)), nn.Sequential(nn.LayerNorm(4)), "0 has eps"),
        (mlp(), mlp(2), "has shape"),
    ],
)
def test_a_model_that_would_read_the_weights_differently_is_refused(path, saved, other, message):
    tm.save(saved, path)
    before = weights(other)
    with pytest.raises(ValueError, match=message):
        tm.load(path, into=other)
    assert_array_equal(weights(other), before)


class Stateful(nn.Module):
    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.order, self.mask = tm.Tensor(rng.permutation(4)), tm.Tensor(rng.random(4) > 0.5)
        self.held = SimpleNamespace(w=tm.Tensor(rng.random(4), requires_grad=True), shift=(rng.random(4),))
        self.scale, self.peak, self.cache, self.log = rng.random(1), 0.0, {}, []

    def forward(self, x):
        h = (x[:, self.order] * self.mask + self.held.shift[0]) * self.scale
        self.last, self.cache[0], self.peak = h.detach(), h.numpy(), h.numpy().max(keepdims=True)
        self.log.append(h.numpy().mean(axis=0))
        return h @ self.held.w


def test_buffers_come_back_wherever_and_whenever_they_were_made(path):
    model = Stateful(0)
    tm.save(model, path, fit(model, X, X[:, 0], loss="mse", backend="eager").optimizer)
    assert (model.held.w.data != Stateful(0).held.w.data).all()
    loaded, optimizer = tm.load(path, into=Stateful(1), optimizer=True)
    assert optimizer.params == (loaded.held.w,)
    assert_array_equal(loaded.last.data, model.last.data)
    assert_array_equal(loaded.cache[0], model.cache[0])
    assert_array_equal(loaded.log, model.log)
    assert loaded.peak == model.peak and type(loaded.peak) is type(model.peak)
    assert_array_equal(loaded(tm.Tensor(X)).numpy(), model(tm.Tensor(X)).numpy())


@pytest.mark.parametrize("kind", ["in place", "array"])
def test_running_statistics_are_saved(path, kind):
    model = Centred(kind)
    fit(model, X + 3, X[:, 0], loss="mse", backend="eager")
    tm.save(model, path)
    assert_array_equal(tm.load(path, into=Centred(kind))(X).numpy(), model(X).numpy())


def test_an_array_on_a_built_in_model_is_saved(path):
    model = mlp()
    model.feature_means = X.mean(axis=0)
    tm.save(model, path)
    assert_array_equal(tm.load(path).feature_means, X.mean(axis=0))
    model.scaler = SimpleNamespace(mean=X.mean(axis=0))
    tm.save(model, path)
    with pytest.warns(UserWarning, match=r"no place for.*scaler\.mean"):
        assert_array_equal(tm.load(path).predict(X), model.predict(X))


def test_settings_may_be_numpy_scalars(path):
    model = mlp()
    optimizer = tm.optim.SGD(model.parameters(), np.float32(0.5), 0.9, nesterov=np.True_)
    optimizer.epoch = np.int64(3)
    tm.save(model, path, optimizer)
    loaded = tm.load(path, optimizer=True)[1]
    assert (loaded.lr, loaded.nesterov, loaded.epoch) == (0.5, True, 3)


def test_format_1_still_loads():
    model, optimizer = tm.load(Path(__file__).with_name("format-1.safetensors"), optimizer=True)
    assert repr(model) == repr(tm.MLP([2, 2, 2], "relu", dropout=0.5))
    # It holds the weights [[1, 2], [3, 4]] and [[1, 0], [0, -1]], and the biases [0, 1] and [0, 0].
    assert_allclose(model([[1, 1]]).numpy(), [[3, -8]])
    assert model.predict([[1, 1]]).tolist() == ["no"]
    assert model.offset.tolist() == [1, 2]
    assert (type(optimizer), optimizer.lr, optimizer.epoch) == (tm.optim.Adam, 0.01, 7)


def test_format_1_resumes():
    model, optimizer = tm.load(Path(__file__).with_name("format-1.safetensors"), optimizer=True)
    history = fit(model, [[100, 1], [1, 100]], ["no", "yes"], optimizer=optimizer)
    assert (optimizer.epoch, history.standardized) == (10, ())


def test_format_2_still_loads():
    model, optimizer = tm.load(Path(__file__).with_name("format-2.safetensors"), optimizer=True)
    # It holds the weights [[1, 2], [3, -4]], no biases, the means [10, 200] and the deviations [2, 100].
    frame = pd.DataFrame({"weight": [300, 100], "age": [12, 12]})
    assert_array_equal(model(frame).numpy(), [[3, -1], [-1, 7]])
    assert model.predict(frame).tolist() == [-1, 1]
    fit(model, frame, [1, -1], epochs=1, optimizer=optimizer)
    # Adam's first step moves each entry by its rate, and the bias is in a group with a tenth of it.
    assert_allclose(abs(model.layers[0].weight.data[:, 1] - [2, -4]), 0.01, rtol=1e-3)
    assert optimizer._groups == ((1, None), (0.1, 0))


@pytest.mark.parametrize("room", [0, files._MOST_EXACT_BYTES_IN_HEADER])
def test_the_arrays_of_a_standardising_model_are_plain_layers(path, room, monkeypatch):
    monkeypatch.setattr(files, "_MOST_EXACT_BYTES_IN_HEADER", room)
    model, raw = mlp(2, head="linear"), X * 20 + 100
    fit(model, raw, raw[:, :2])
    tm.save(model, path)
    W1, b1, W2, b2 = (load_file(path)[f"{i}.{name}"] for i in (0, 2) for name in ("weight", "bias"))
    assert_allclose(np.tanh(raw @ W1.T + b1) @ W2.T + b2, model.predict(raw), rtol=1e-5)
    assert_array_equal(tm.load(path).predict(raw), model.predict(raw))


def test_every_built_in_layer_comes_back_also_inside_an_mlp(path):
    inner = tm.MLP([8, 5, 3], head="softmax", seed=0)
    inner.layers[0] = nn.Sequential(nn.Linear(8, 5), nn.BatchNorm(5, 0.1, 0.3))
    model, codes = nn.Sequential(nn.Embedding(7, 8), inner), X.astype(int) + 3
    fit(model, codes, codes % 3, loss="cross_entropy")
    model.swapped = np.arange(3, dtype=">f4")
    tm.save(model, path)
    loaded = tm.load(path)
    assert repr(loaded) == repr(model) and loaded.swapped.tolist() == [0, 1, 2]
    assert_array_equal(loaded(codes).numpy(), model(codes).numpy())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: setattr(m, "forward", lambda x: 2 * tm.MLP.forward(m, x)), "MLP's forward was replaced"),
        (lambda m: setattr(m.layers[0], "forward", tm.sin), "Linear's forward was replaced"),
        (lambda m: setattr(m.layers[1], "weight", m.layers[0].weight.T), "weight is made from another"),
        (lambda m: setattr(m.freeze().layers[1], "weight", m.layers[0].weight.T), "made from another"),
        (lambda m: setattr(m.layers[1], "bias", np.ones(4)), "bias is made from"),
    ],
)
def test_a_model_that_would_load_as_another_is_not_saved(path, change, message):
    change(model := mlp(4))
    with pytest.raises(ValueError, match=message):
        tm.save(model, path)


def test_a_pipe_is_not_replaced_and_the_folder_is_synced(path, monkeypatch):
    os.mkfifo(pipe := path.with_name("pipe"))
    with pytest.raises(OSError, match="pipe or device"):
        tm.save(mlp(), pipe)
    assert pipe.is_fifo()
    synced = []
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: synced.append(stat.S_ISDIR(os.fstat(descriptor).st_mode))
    )
    tm.save(mlp(), path)
    assert synced == [False, True]


def test_a_failed_save_leaves_the_old_file_and_no_other(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        tm.save(mlp(seed=1), path)
    assert list(path.parent.iterdir()) == [path]
    assert_array_equal(weights(tm.load(path)), weights(mlp()))


def test_a_killed_save_leaves_the_old_file(path):
    code = "import os, sys, tinygrad_mlp as tm; os.fsync = lambda _: os._exit(9); "
    code += "tm.save(tm.MLP([2, 2]), sys.argv[1])"
    assert subprocess.run([sys.executable, "-c", code, path]).returncode == 9
    assert_array_equal(weights(tm.load(path)), weights(mlp()))


def test_a_save_keeps_links_and_permissions(path):
    link = path.with_name("latest")
    link.symlink_to(path)
    path.chmod(0o600)
    tm.save(mlp(seed=1), link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert_array_equal(weights(tm.load(path)), weights(mlp(seed=1)))


def test_every_cut_and_every_flipped_bit_is_noticed(path):
    data = path.read_bytes()
    for position in range(0, len(data), 3):
        flipped = data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]
        for damaged in (data[:position], flipped):
            path.write_bytes(damaged)
            with pytest.raises(ModelFileError):
                tm.load(path)


def test_foreign_and_newer_files(path):
    with pytest.raises(ModelFileError, match="no optimiser"):
        tm.load(path, optimizer=True)
    rewrite(path, version="3")
    with pytest.raises(ModelFileError, match=r"version 3.*Upgrade"):
        tm.load(path)
    save_file({"w": X}, path)
    with pytest.raises(ModelFileError, match=r"not one that tm\.save wrote"):
        tm.load(path)
    path.write_bytes(pickle.dumps(mlp()))
    with pytest.raises(ModelFileError, match="not a model file"):
        tm.load(path)
    with pytest.raises(FileNotFoundError):
        tm.load(path.with_name("missing"))


@pytest.mark.parametrize(
    ("old", "new"),
    [("[4, 8, 3]", f"[4, {10**12}, 3]"), ('"n_out": 8', f'"n_out": {10**12}'), ("tanh", "print"), ("{", "[")],
)
def test_an_architecture_that_does_not_fit_its_weights_is_refused(path, old, new):
    rewrite(path, lambda text: text.replace(old, new))
    with pytest.raises(ModelFileError, match="valid model"):
        tm.load(path)


@pytest.mark.parametrize(("dtype", "shape"), [("F8_E4M3", [0]), ("BF16", [0]), ("F32", [0, 2**62, 2**62])])
def test_arrays_that_numpy_cannot_hold_are_refused(path, dtype, shape):
    entry = {"dtype": dtype, "shape": shape, "data_offsets": [0, 0]}
    header = json.dumps({"__metadata__": {"format": "tinygrad_mlp", "version": "1"}, "w": entry}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(ModelFileError, match="corrupted"):
        tm.load(path)


def test_huge_sizes_in_the_header_are_refused(path):
    header = json.dumps({"w": {"dtype": "F32", "shape": [10**12], "data_offsets": [0, 4 * 10**12]}}).encode()
    for length in (len(header), 2**60):
        path.write_bytes(length.to_bytes(8, "little") + header)
        with pytest.raises(ModelFileError, match="truncated"):
            tm.load(path)
