"""A pair must be its two ops, in every way that can be seen."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tinygrad_mlp as tm
from tinygrad_mlp.autograd import ops

SIZES = st.sampled_from([1, 2, 5, 70, 150])


def layer(x, w, b, paired):
    return ops.affine(x, w, b) if paired else ops.matmul_op(x, w, transposed=True) + b


def loss_of(z, y, paired):
    if paired:
        return ops.mean_cross_entropy(z, y)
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
    z = ops.affine(x, w, b)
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
    for paired in (True, False):
        z = tm.Tensor(scores, True, dtype)
        loss = loss_of(z, y, paired)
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
    paired = model.loss(X, y)
    assert paired._node.op.pair and not literal._node.op.pair
    for loss in (literal, paired) if released else ():
        loss.backward()
    assert tm.tape(paired) == tm.tape(literal)
    assert " ".join(r.op for r in tm.tape(paired)) == "matmul add sigmoid matmul add log_softmax nll"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("paired", [True, False])
def test_what_is_not_selected_contributes_nothing(paired):
    x, w, b = leaves(np.random.default_rng(0), 3, 2, 2)
    x.data[0] = np.inf
    z = layer(x, w, b, paired)
    total = tm.where(np.array(False), loss_of(z, np.zeros(3, int), paired), z[1:].sum())
    total.backward()
    np.testing.assert_allclose(w.grad, [x.numpy()[1:].sum(0)] * 2)


def test_later_writes_leave_a_pair_alone():
    x, w, b = leaves(np.random.default_rng(0), 3, 2, 2)
    X, W, held, y = x.numpy(), w.numpy(), w.data, np.array([0, 1, 1])
    before = X.copy()
    loss = ops.affine(X, w, b).sum() + ops.affine(x, w, b).sum()
    z = tm.Tensor(np.zeros((3, 2)), True)
    loss = loss + ops.mean_cross_entropy(z, y)
    X[:] = held[:] = y[:] = 0
    loss.backward()
    np.testing.assert_allclose(w.grad, [2 * before.sum(0)] * 2)
    np.testing.assert_allclose(x.grad, [W.sum(0)] * 3)
    np.testing.assert_allclose(z.grad, (0.5 - np.eye(2)[[0, 1, 1]]) / 3)


def test_an_anomaly_in_the_backward_pass_names_the_op_inside():
    x, w, b = (tm.Tensor(v, True) for v in ([[1e300, 1e300]] * 2, [[1e-300, 1e-300]], [0.0]))
    loss = (ops.affine(x, w, b) * 1e100).sum()
    with tm.detect_anomaly(), pytest.raises(tm.AnomalyError, match="gradient of matmul for input 1"):
        loss.backward()


def test_a_pair_made_in_another_thread_has_second_derivatives():
    from concurrent.futures import ThreadPoolExecutor

    _, w, b = (t.detach() for t in leaves(np.random.default_rng(0), 3, 2, 3))
    y = np.array([0, 2])

    def f(x, paired=True):
        return loss_of(layer(x, w, b, paired), y, paired)

    with ThreadPoolExecutor(1) as pool:
        found = tm.hessian(lambda x: pool.submit(f, x).result())(np.ones((2, 2)))
    np.testing.assert_allclose(found, tm.hessian(lambda x: f(x, False))(np.ones((2, 2))), atol=1e-14)
