"""A fused record must be its ops, in every way that can be seen."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tinygrad_mlp as tm
from tinygrad_mlp.autograd import ops
from tinygrad_mlp.nn import fused

SIZES = st.sampled_from([1, 2, 5, 70, 150])


def affine(x, w, b):
    return fused.dense(x, [SimpleNamespace(weight=w, bias=b)])


def layer(x, w, b, whole):
    return affine(x, w, b) if whole else ops.matmul_op(x, w, transposed=True) + b


def loss_of(z, y, whole):
    if whole:
        return fused.cross_entropy(z, y)
    return -tm.log_softmax(z)[np.arange(len(y)), y].mean()


def leaves(rng, n, n_in, n_out, wanted=(True, True, True), dtype=float):
    shapes = (n, n_in), (n_out, n_in), (n_out,)
    return [tm.Tensor(rng.normal(size=s), r, dtype) for s, r in zip(shapes, wanted, strict=True)]


@given(SIZES, SIZES, SIZES, st.tuples(*[st.booleans()] * 3).filter(any), st.booleans(), st.booleans())
def test_a_layer_has_the_textbook_gradients_whole_or_split(n, n_in, n_out, wanted, selects, split):
    rng = np.random.default_rng(0)
    x, w, b = given_ = leaves(rng, n, n_in, n_out, wanted)
    X, W, B = (t.numpy() for t in given_)
    G = rng.normal(size=(n, n_out))
    z = affine(x, w, b)
    np.testing.assert_allclose(z.numpy(), X @ W.T + B, atol=1e-12)
    loss = ((tm.relu(z) if selects else z) * G).sum()
    if split:
        assert tm.tape(loss)[0].op == ("matmul" if any(wanted[:2]) else "add")
    loss.backward()
    G = G * (z.numpy() > 0) if selects else G
    for t, expected in zip(given_, (G @ W, G.T @ X, G.sum(0)), strict=True):
        if t.requires_grad:
            np.testing.assert_allclose(t.grad, expected, atol=1e-11)
        else:
            assert t.grad is None


@given(SIZES, st.sampled_from([2, 16, 17, 70]), st.sampled_from([1, 12, 1000]), st.sampled_from("fd"))
def test_the_loss_and_its_gradient_are_those_of_the_two_ops(n, classes, scale, dtype):
    rng = np.random.default_rng(0)
    scores, y = rng.normal(size=(n, classes)) * scale, rng.integers(classes, size=n)
    found = []
    for whole in (True, False):
        z = tm.Tensor(scores, True, dtype)
        loss = loss_of(z, y, whole)
        (3 * loss).backward()
        assert loss.dtype == z.grad.dtype == dtype
        found.append([*z.grad.flat, loss.item() / scale])
    np.testing.assert_allclose(*found, atol=30 * np.finfo(dtype).eps)


@pytest.mark.parametrize("released", [False, True])
def test_the_tape_lists_the_ops(released):
    model = tm.MLP([3, 4, 2], seed=0)
    X, y = np.ones((5, 3), np.float32), np.zeros(5, int)
    with tm.detect_anomaly():
        literal = model.loss(X, y)
    whole = model.loss(X, y)
    assert whole._node.op.fused and not literal._node.op.fused
    for loss in (literal, whole) if released else ():
        loss.backward()
    assert tm.tape(whole) == tm.tape(literal)
    assert " ".join(r.op for r in tm.tape(whole)) == "matmul add sigmoid matmul add log_softmax nll"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("whole", [True, False])
def test_what_is_not_selected_contributes_nothing(whole):
    x, w, b = leaves(np.random.default_rng(0), 3, 2, 2)
    x.data[0] = np.inf
    z = layer(x, w, b, whole)
    total = tm.where(np.array(False), loss_of(z, np.zeros(3, int), whole), z[1:].sum())
    total.backward()
    np.testing.assert_allclose(w.grad, [x.numpy()[1:].sum(0)] * 2)


def test_later_writes_leave_a_fused_record_alone():
    x, w, b = leaves(np.random.default_rng(0), 3, 2, 2)
    X, W, held, y = x.numpy(), w.numpy(), w.data, np.array([0, 1, 1])
    before = X.copy()
    loss = affine(X, w, b).sum() + affine(x, w, b).sum()
    z = tm.Tensor(np.zeros((3, 2)), True)
    loss = loss + fused.cross_entropy(z, y)
    X[:] = held[:] = y[:] = 0
    loss.backward()
    np.testing.assert_allclose(w.grad, [2 * before.sum(0)] * 2)
    np.testing.assert_allclose(x.grad, [W.sum(0)] * 3)
    np.testing.assert_allclose(z.grad, (0.5 - np.eye(2)[[0, 1, 1]]) / 3)


def test_an_anomaly_in_the_backward_pass_names_the_op_inside():
    x, w, b = (tm.Tensor(v, True) for v in ([[1e300, 1e300]] * 2, [[1e-300, 1e-300]], [0.0]))
    loss = (affine(x, w, b) * 1e100).sum()
    with tm.detect_anomaly(), pytest.raises(tm.AnomalyError, match="gradient of matmul for input 1"):
        loss.backward()


def test_a_fused_record_made_in_another_thread_has_second_derivatives():
    _, w, b = (t.detach() for t in leaves(np.random.default_rng(0), 3, 2, 3))
    y = np.array([0, 2])

    def f(x, whole=True):
        return loss_of(layer(x, w, b, whole), y, whole)

    with ThreadPoolExecutor(1) as pool:
        found = tm.hessian(lambda x: pool.submit(f, x).result())(np.ones((2, 2)))
    np.testing.assert_allclose(found, tm.hessian(lambda x: f(x, False))(np.ones((2, 2))), atol=1e-14)


@pytest.mark.filterwarnings("ignore")
@given(
    st.lists(SIZES, min_size=3, max_size=6),
    st.sampled_from(["sigmoid", "tanh", "relu", "softplus"]),
    st.lists(st.booleans(), min_size=8, max_size=8),
    st.sampled_from(["whole", "split", "split afterwards"]),
    st.booleans(),
)
def test_a_whole_network_is_its_layers(sizes, activation, frozen, reading, overflows):
    n, *widths = sizes
    model, rng = tm.MLP(widths, activation, "linear", dtype=float, seed=0), np.random.default_rng(0)
    X, G = rng.normal(size=(n + 1, widths[0])), rng.normal(size=(n, widths[-1]))
    X[0] = 1e308 if overflows else 1  # this row is left out of the loss
    parameters = model.parameters()
    for p, off in zip(parameters[:-1], frozen, strict=False):
        p.requires_grad = not off
    found, tapes = [], []
    for scores in model(X), list(model.layer_outputs(tm.Tensor(X)))[-1][1]:
        assert found or scores._node.op.fused
        model.zero_grad()
        loss = (scores[1:] * G).sum()
        tapes += [tm.tape(loss)] if reading == "split" else []
        loss.backward()
        tapes += [tm.tape(loss)] if reading == "split afterwards" else []
        found.append([loss.item(), *(p.grad for p in parameters if p.requires_grad)])
    assert tapes[:1] == tapes[1:]
    for whole, apart in zip(*found, strict=True):
        assert np.isfinite(whole).all()
        np.testing.assert_allclose(whole, apart, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("which", range(5))
def test_a_replaced_method_is_called(monkeypatch, which):
    model, seven = tm.MLP([3, 4, 2], seed=0), tm.Tensor([[7.0]])
    holder, name, result = [
        (model.layers[1], "forward", seven),
        (tm.nn.Linear, "forward", seven),
        (tm.nn.Linear, "__call__", seven),
        (model, "layer_outputs", [(seven, seven)]),
        (tm.MLP, "layer_outputs", [(seven, seven)]),
    ][which]
    monkeypatch.setattr(holder, name, lambda *args: result)
    assert model(np.ones((1, 3), np.float32)).item() == 7
