"""`vmap` against a loop: for every op, and together with the other transforms."""

import gc
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import tinygrad_mlp as tm
from tests.autograd.calls import assert_close, calls, fewer, joined
from tests.autograd.cases import CASES
from tinygrad_mlp.autograd.core.runner import Stacked

rng = np.random.default_rng(0)
X, W, V = rng.normal(size=(5, 3)), rng.normal(size=(3, 4)), rng.normal(size=(5, 4))
LEAF = tm.Tensor(W, True)
WAYS = {
    "eager": lambda f: f,
    "numpy": lambda f: tm.jit(f, "numpy"),
    "native": lambda f: tm.jit(f, "native"),
}


def by_loop(f, in_axes):
    def looped(*args):
        (size,) = {len(x) for x, axis in zip(args, in_axes, strict=True) if axis == 0}
        members = (
            [x if axis is None else x[i] for x, axis in zip(args, in_axes, strict=True)] for i in range(size)
        )
        return np.stack([f(*member) for member in members])

    return looped


def assert_like_a_loop(f, args, in_axes, tolerance=1e-11):
    """In value, and in the gradient by every float argument."""
    floats = [i for i, x in enumerate(args) if x.dtype.kind == "f"]
    found = []
    for mapped in tm.vmap(f, in_axes), by_loop(f, in_axes):

        def loss(*args, mapped=mapped):
            out = mapped(*(tm.Tensor(x) if isinstance(x, np.ndarray) else x for x in args))
            return (out * np.cos(np.arange(out.size)).reshape(out.shape)).sum(), out

        (_, out), grads = tm.value_and_grad(loss, floats, has_aux=True)(*args)
        found.append((out, joined(grads)))
    for ours, theirs in zip(*found, strict=True):
        assert ours.dtype == theirs.dtype
        assert_close(ours, theirs, tolerance)


@pytest.mark.parametrize("name", CASES)
@fewer(5)
@given(data=st.data())
def test_every_op(name, data):
    call = data.draw(calls(CASES[name]))
    in_axes = [data.draw(st.sampled_from([0, 0, None])) for _ in call.inputs]
    in_axes = in_axes if 0 in in_axes else [0, *in_axes[1:]]
    size = data.draw(st.sampled_from([3, 2, 1]))
    members = [np.stack([x * (1 - i / 50) for i in range(size)]) for x in call.inputs]
    args = [x if axis is None else many for x, many, axis in zip(call.inputs, members, in_axes, strict=True)]
    assert_like_a_loop(lambda *inputs: joined(call.on([x.copy() for x in inputs])) * 1.0, args, in_axes, 1e-9)


@st.composite
def indices(draw, shape, size):
    """A function that makes an index from arrays; those arrays, each shared or one for each member."""
    parts, arrays = [], []
    for n in shape:
        parts += [None] * draw(st.integers(0, 3).map(lambda i: i == 0))
        kind = draw(st.sampled_from(["array", "slice", "int", "array", "mask"]))
        if kind == "array":
            axis, own = draw(st.sampled_from([0, None])), draw(st.sampled_from([(), (2,), (3, 1)]))
            drawn = hnp.arrays(int, own if axis is None else (size, *own), elements=st.integers(-n, n - 1))
            arrays.append((draw(drawn), axis))
        fixed = {"slice": slice(None, None, -1), "int": n - 1, "mask": np.arange(n) < 2}
        parts.append(fixed.get(kind, "array"))
    start = draw(st.integers(0, len(parts)))
    if start < len(parts) and isinstance(parts[start], slice) and draw(st.booleans()):
        parts[start] = ...

    def index(*given):
        remaining = iter(given)
        return tuple(next(remaining) if isinstance(part, str) else part for part in parts)

    return index, arrays


@pytest.mark.parametrize("use", ["read", "write", "add"])
@given(data=st.data())
def test_indices_that_differ_between_members(use, data):
    shape, size = data.draw(hnp.array_shapes(min_side=2, max_side=3, max_dims=4)), 2
    index, arrays = data.draw(indices(shape, size))

    def f(x, v, *given):
        picked, x = x[index(*given)], x * 1
        if use == "write":
            x[index(*given)] = v * np.ones(picked.shape[-1:])
        elif use == "add":
            np.add.at(x, index(*given), picked * v)
        return picked * v if use == "read" else x

    x_axis = data.draw(st.sampled_from([0, None]))
    x = rng.normal(size=shape if x_axis is None else (size, *shape))
    assert_like_a_loop(
        f, [x, rng.normal(size=size), *(a for a, _ in arrays)], [x_axis, 0, *(a for _, a in arrays)]
    )


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_it_composes_with_grad_in_either_order(way):
    def loss(W, x, v):
        return np.tanh(x @ W) @ v

    each = X[:, :, None] * ((1 - np.tanh(X @ W) ** 2) * V)[:, None, :]
    assert_close(way(tm.vmap(tm.grad(loss), (None, 0, 0)))(W, X, V), each)
    assert_close(way(tm.grad(lambda *a: tm.vmap(loss, (None, 0, 0))(*a).sum()))(W, X, V), each.sum(0))
    assert_close(tm.vmap(way(tm.grad(loss)), (None, 0, 0))(W, X, V), each)
    penalty = way(tm.grad(lambda X: (tm.vmap(tm.grad(lambda x: np.sin(x).sum()))(X) ** 2).sum()))
    assert_close(penalty(X), -np.sin(2 * X))
    assert_close(way(tm.vmap(tm.hessian(lambda x: np.sum(x**3))))(X), 6 * X[:, None] * np.eye(3))
    assert_close(way(tm.jacobian(tm.vmap(np.linalg.norm)))(X).sum(0), X / np.linalg.norm(X, axis=1)[:, None])


def test_what_is_off_the_tape_in_a_member_is_off_it_in_the_batch():
    def f(x):
        with tm.no_grad():
            fixed = x * 2
        return x * x.detach() + fixed * x + tm.grad(lambda u: np.sum(u * u * x))(x.detach())

    assert_close(tm.grad(lambda X: tm.vmap(f)(X).sum())(X), 5 * X)


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_axes_containers_and_nesting(way):
    distances = tm.vmap(tm.vmap(lambda a, b: np.linalg.norm(a - b), (None, 1)), (0, None), out_axes=1)
    assert_close(way(distances)(X, W), np.linalg.norm(X[None] - W.T[:, None], axis=2))

    def f(given, scale):
        return {"sum": given["x"] + given["c"], "shared": given["c"] * 2, "none": None, "one": 1.0}, scale

    axes = {"sum": -1, "shared": None, "none": 0, "one": 0}
    mapped = tm.vmap(f, [{"x": 0, "c": None}], (axes, 0))
    out, scale = way(mapped)({"x": X, "c": W[:, 0]}, scale=np.arange(5))
    assert_close(out["sum"], (X + W[:, 0]).T)
    assert_close(out["shared"], W[:, 0] * 2)
    assert (out["none"], out["one"].tolist(), scale.tolist()) == (None, [1] * 5, [0, 1, 2, 3, 4])
    assert way(tm.vmap(lambda x: np.tanh(x @ W).reshape(2, -1)))(X[:0]).shape == (0, 2, 2)


def test_the_number_of_ops_does_not_grow_with_the_batch():
    class Counting(Stacked):
        ops = 0

        def run(self, *call):
            self.ops += 1
            return self.inner.run(*call)

    def ops_for(rows):
        def loss(W, x, label):
            return tm.nn.cross_entropy(tm.relu(x @ W)[None], label[None]) + W[label, 0]

        with Counting() as counting:
            tm.vmap(tm.grad(loss), (None, 0, 0))(W, np.ones((rows, 3)), np.zeros(rows, int))
        return counting.ops

    assert ops_for(2) == ops_for(50)


def test_a_custom_op_is_looped_over():
    total = tm.custom_op(lambda x: np.sum(x**2), lambda g, out, x: 2 * g * x)
    assert_close(tm.vmap(total)(X), (X**2).sum(1))
    assert_close(tm.vmap(tm.grad(total))(X), 2 * X)


def test_writes_inside_follow_numpy_and_leave_the_arguments_alone():
    def f(x):
        out = np.zeros_like(x)
        out[1:] += x[:-1]
        total = first = x[0]
        total += x[1]
        x *= 2
        return out + x + first + total

    given = X.copy()
    assert_close(tm.vmap(f)(given), np.stack([f(x) for x in X.copy()]))
    assert np.array_equal(given, X)


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_random_draws_differ_between_members(way):
    def draws(stream, way):
        return way(tm.vmap(tm.vmap(lambda x: x + stream.uniform(50))))

    f, zeros = draws(tm.RandomStream(0), way), np.zeros((6, 7, 1))
    first, second = f(zeros), f(zeros)
    assert np.array_equal(first, draws(tm.RandomStream(0), WAYS["eager"])(zeros))
    rows = np.concatenate([first, second]).reshape(-1, 50)
    assert np.abs(np.corrcoef(rows) - np.eye(len(rows))).max() < 0.65
    assert abs(rows.mean() - 0.5) < 0.02


@pytest.mark.parametrize(
    ("f", "error", "words"),
    [
        (lambda x: x if x[0] > 0 else -x, tm.TraceError, r"(?s)member to member.*x\[0\] > 0.*np.where"),
        (lambda x: np.eye(3)[x.argmax()], tm.TraceError, "look rows up in a Tensor"),
        (lambda x: x[x > 0], tm.TraceError, "boolean-mask"),
        (lambda x: x @ W.T, tm.ShapeError, r"\(3,\) by \(4, 3\)"),
        (lambda x, w=LEAF: (x @ w).sum().backward(), tm.TraceError, "Use tm.grad"),
    ],
)
def test_refusals_inside(f, error, words):
    with pytest.raises(error, match=words):
        tm.vmap(f)(X)


def test_refusals_of_axes():
    with pytest.raises(tm.ShapeError, match=r"lengths \[3, 5\]"):
        tm.vmap(np.dot)(X, W)
    with pytest.raises(tm.ShapeError, match="give None"):
        tm.vmap(np.dot)(X, 2.0)
    with pytest.raises(ValueError, match="in_axes does not fit"):
        tm.vmap(np.dot, (0,))(X, X)
    with pytest.raises(tm.ShapeError, match="out_axes=None"):
        tm.vmap(np.sum, out_axes=None)(X)


def test_one_members_value_cannot_be_kept():
    total, kept = tm.Tensor(np.zeros(3)), []
    for keep in (kept.append, total.__iadd__, lambda x: kept.append(x.sum())):
        with pytest.raises(tm.TraceError, match="keeps a value of one member"):
            tm.vmap(lambda x, keep=keep: (keep(x), x)[1])(X)
    assert total.tolist() == [0, 0, 0]


def test_it_needs_no_collector(monkeypatch):
    monkeypatch.setattr(gc, "collect", None)
    assert_close(tm.vmap(tm.jacobian(tm.softmax))(X).sum(2), np.zeros((5, 3)))


def test_transformed_functions_pickle():
    f = pickle.loads(pickle.dumps(tm.jit(tm.vmap(tm.hessian(np.prod), in_axes=1))))
    assert f(np.array([[2.0], [3.0]])).tolist() == [[[0, 1], [1, 0]]]


@pytest.mark.parametrize("way", WAYS)
def test_probabilities_keep_their_logarithms_into_and_out_of_a_batch(way):
    def f(z):
        return tm.vmap(np.log)(tm.sigmoid(z)).sum() + np.log(1 - tm.vmap(tm.sigmoid)(2 * z)).sum()

    assert joined(WAYS[way](tm.value_and_grad(f))(np.array([-1000.0, 1000]))).tolist() == [-3000, 1, -2]


@pytest.mark.filterwarnings("ignore::tinygrad_mlp.EagerWarning")
@pytest.mark.parametrize("way", ["eager", "numpy"])
@pytest.mark.parametrize(("f", "bad"), [(np.log, -1), (tm.grad(np.sqrt), 0)])
def test_detect_anomaly_inside_sees_every_member(way, f, bad):
    watched = WAYS[way](tm.vmap(tm.vmap(tm.detect_anomaly()(f))))
    assert np.isfinite(watched(np.ones((2, 2)))).all()
    with pytest.raises(tm.AnomalyError, match=f"= {bad}.0"):
        watched(np.array([[1.0, 1], [1, bad]]))
