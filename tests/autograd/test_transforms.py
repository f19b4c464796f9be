"""`grad` and its family."""

import functools
import math
import operator
import pickle
import tracemalloc
import weakref
from collections import namedtuple

import numpy as np
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st

import tinygrad_mlp as tm
from tests.autograd.calls import assert_close, finite_jacobian, slope
from tinygrad_mlp.autograd import convert, ops
from tinygrad_mlp.autograd.transforms import jacobians

STEPS = [
    operator.add,
    operator.sub,
    operator.mul,
    lambda a, b: a / (2 + b * b),
    lambda a, b: a @ b.T,
    lambda a, b: np.tanh(a) * b.sum(0),
    lambda a, b: a[[0, 0, 2]] - b[::-1],
    lambda a, b: a * b[1, 2],
    lambda a, b: np.where(np.eye(3) > 0, a, np.cos(b)),
    lambda a, b: tm.softmax(a, 0).log() + tm.sigmoid(b).mean(1, keepdims=True),
    lambda a, b: np.concatenate([a, b], 1)[:, 1:4].cumsum(0),
    lambda a, b: np.linalg.solve(np.sin(a) + 4 * np.eye(3), b),
]


@st.composite
def graphs(draw):
    """A function of nine numbers in which any value may be used many times, or never."""
    choice = st.integers(0, 3)
    program = draw(st.lists(st.tuples(st.sampled_from(STEPS), choice, choice), min_size=1, max_size=8))

    def f(x):
        found = [x.reshape(3, 3) if isinstance(x, tm.Tensor) else tm.Tensor(x.reshape(3, 3))]
        for step, i, j in program:
            found.append(step(found[-1 - i % len(found)], found[-1 - j % len(found)]) / 2)
        result = (found[-1] + found[len(found) // 2]).ravel()
        return result if isinstance(x, tm.Tensor) else result.numpy()

    return f


@given(graphs(), st.integers(0, 99))
def test_random_graphs_in_every_mode(f, seed):
    x, v, w = np.random.default_rng(seed).uniform(-1, 1, (3, 9))
    J = finite_jacobian(f, x)
    leaf = tm.Tensor(x, True)
    f(leaf).backward(w)
    assert_close(leaf.grad, w @ J, 1e-7)
    assert_close(tm.vjp(f, x)[1](w)[0], w @ J, 1e-7)
    assert_close(tm.jvp(f, (x,), (v,))[1], J @ v, 1e-7)
    assert_close(tm.jacobian(f)(x), J, 1e-7)
    # With many more outputs than inputs, the Jacobian is built column by column.
    assert_close(tm.jacobian(lambda x: np.tile(f(x), (9, 1)))(x), np.tile(J, (9, 1, 1)), 1e-7)

    hessian = tm.hessian(lambda x: f(x) @ w)
    assert_close(hessian(x), hessian(x).T)
    assert_close(hessian(x) @ v, w @ slope(tm.jacobian(f), x, v), 1e-6)
    assert_close(tm.grad(lambda x: v @ hessian(x) @ v)(x) @ v, v @ slope(hessian, x, v) @ v, 1e-6)


def test_a_large_jacobian_goes_in_several_passes(monkeypatch):
    monkeypatch.setattr(jacobians, "_ELEMENTS_PER_PASS", 100)
    x = np.arange(7.0)
    assert_close(tm.jacobian(lambda x: np.cumsum(x * x))(x), np.tri(7) * 2 * x)


@pytest.mark.parametrize("shape", [(), (2,), (2, 3), (30, 2)])
def test_jacobians_by_several_arguments_have_the_output_axes_first(shape):
    c = np.arange(math.prod(shape), dtype=np.float32).reshape(shape)
    point = np.float32([[2, 3]]), np.float32(5), np.ones(2)
    by_a, by_b, by_unused = tm.jacobian(lambda a, b, _: {"y": c * a[0, 0] * b + a[0, 1]}, (0, 1, 2))(*point)[
        "y"
    ]
    assert_close(by_a, np.stack([5 * c, np.ones(shape)], -1)[..., None, :])
    assert_close(by_b, 2 * c)
    assert_close(by_unused, np.zeros((*shape, 2)))
    assert (by_a.dtype, by_b.dtype, by_unused.dtype) == (np.float32, np.float32, np.float64)


def test_grad_nests_to_any_depth():
    f = np.sin
    for order in range(1, 7):
        f = tm.grad(f)
        assert f(0.3) == pytest.approx(math.sin(0.3 + order * math.pi / 2))


def by_jvp(f):
    return lambda x: tm.jvp(f, (x,), (1.0,))[1]


def by_vjp(f):
    return lambda x: tm.vjp(f, x)[1](1.0)[0]


@pytest.mark.parametrize("outer", [tm.grad, tm.jacobian, by_jvp, by_vjp])
@pytest.mark.parametrize("inner", [tm.grad, tm.jacobian, by_jvp, by_vjp])
def test_nested_levels_are_not_confused(outer, inner):
    assert outer(lambda x: x * inner(lambda y: x + y)(1.0))(1.0) == 1
    assert outer(lambda x: x * inner(lambda y: x * y)(x))(3.0) == 6
    assert outer(lambda x: inner(lambda y: x * y**2)(x**2))(2.0) == 24
    assert outer(lambda x: inner(lambda y: x)(x))(2.0) == 0


def test_derivatives_flow_through_values_vectors_and_aux():
    assert tm.grad(lambda x: tm.value_and_grad(lambda y: x * x)(1.0)[0])(3.0) == 6
    assert tm.grad(lambda v: tm.vjp(np.square, 3.0)[1](v * v)[0])(2.0) == 24
    assert tm.grad(lambda v: tm.jvp(np.square, (3.0,), (v * v,))[1])(2.0) == 24
    assert tm.grad(lambda v: tm.hvp(lambda x: x**3, 1.0, v * v))(2.0) == 24
    assert tm.grad(lambda x: tm.grad(lambda y: (y, x * y), has_aux=True)(x)[1])(3.0) == 6


def test_a_gradient_penalty_trains_the_parameters_that_it_closes_over():
    w = tm.Tensor([1.0, 2.0], True)
    slopes = tm.grad(lambda x: (w * x * x).sum())(np.array([1.0, 3.0]))
    assert w.grad is None
    (slopes**2).sum().backward()
    assert w.grad.tolist() == [8, 144]
    with tm.no_grad():
        assert type(tm.grad(lambda x: (w * x).sum())(np.ones(2))) is np.ndarray


def test_grad_leaves_an_outer_tape_whole():
    w = tm.Tensor(3.0, True)
    trunk = w * w
    with tm.no_grad():
        assert tm.grad(lambda x: x * trunk)(trunk) == 9
    trunk.backward()
    assert w.grad == 6


def test_containers_come_back_in_their_own_structure():
    Pair = namedtuple("Pair", "a b")
    point = {"w": [np.array([1, 2]), (3.0,)], "pair": Pair(4, np.float32(5)), "empty": ()}

    def f(p, scale):
        return scale * (p["w"][0].sum() * p["w"][1][0] + p["pair"].a ** 2)

    found = tm.grad(f)(point, scale=2)
    np.testing.assert_equal(found, {"w": [[6, 6], (6,)], "pair": (16, 0), "empty": ()})
    assert (type(found["pair"]), found["pair"].b.dtype, found["w"][0].dtype) == (Pair, np.float32, np.float64)
    tangent = {"empty": (), "pair": (1, 0), "w": [[0, 1], [0]]}
    assert tm.jvp(lambda p: f(p, 2), (point,), (tangent,))[1] == 22
    assert tm.hvp(lambda p: f(p, 2), point, tangent)["w"][1] == (2,)


def test_argnums_and_aux():
    def f(a, b):
        return a * b**2, {"sum": a + b, "note": "text"}

    aux = {"sum": 5, "note": "text"}
    assert tm.grad(f, -1, has_aux=True)(2.0, 3.0) == (12, aux)
    assert tm.value_and_grad(f, (1, 0), has_aux=True)(2.0, 3.0) == ((18, aux), (12, 9))
    assert tm.hessian(f, (0, 1), has_aux=True)(2.0, 3.0) == (((0, 6), (6, 4)), aux)
    assert tm.jvp(f, (2.0, 3.0), (1.0, 1.0), has_aux=True) == (18, 21, aux)
    assert type(tm.vjp(f, 2.0, 3.0, has_aux=True)[2]["sum"]) is np.ndarray


def test_results_are_the_callers_own_and_a_pullback_can_be_reused():
    x, v = np.ones(2), np.ones(2)
    (out, twin), pullback = tm.vjp(lambda a, b: (a + b,) * 2, x, x)
    first, second = pullback((v, v))
    for array in (out, first, x):
        array[:] = 9
    np.testing.assert_equal([twin, second, pullback((v, 2 * v))[0]], [[2, 2], [2, 2], [3, 3]])


def test_a_function_may_write_to_its_argument_and_branch_on_it():
    def f(x):
        x[0] = 0
        while x.sum() < 10:
            x *= 2
        return x.sum()

    x = np.ones(3)
    assert (tm.grad(f)(x).tolist(), x.tolist()) == ([0, 8, 8], [1, 1, 1])


@pytest.mark.parametrize("method", ["BFGS", "Newton-CG", "trust-exact", "trust-ncg"])
def test_scipy_minimises_with_our_derivatives(method):
    def rosenbrock(x):
        return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    start = np.array([1.3, 0.7, 0.8, 1.9, 1.2])
    assert_close(tm.hessian(rosenbrock)(start), scipy.optimize.rosen_hess(start))
    second = {"BFGS": {}, "trust-ncg": {"hessp": lambda x, v: tm.hvp(rosenbrock, x, v)}}
    extra = second.get(method, {"hess": tm.hessian(rosenbrock)})
    found = scipy.optimize.minimize(tm.value_and_grad(rosenbrock), start, jac=True, method=method, **extra)
    assert_close(found.x, np.ones(5), 1e-3)


def test_a_custom_op_has_every_derivative_if_its_vjp_runs_on_tensors():
    op = tm.custom_op(lambda a, b: a * np.sin(b), lambda g, out, a, b: (g * np.sin(b), g * a * np.cos(b)))
    x = np.linspace(0.1, 1, 5)
    assert_close(tm.jacobian(lambda x: op(x, x))(x), np.diag(np.sin(x) + x * np.cos(x)))
    assert_close(tm.hessian(lambda x: op(x, x).sum())(x), np.diag(2 * np.cos(x) - x * np.sin(x)))
    assert_close(tm.jvp(lambda b: op(x, b), (x,), (x,))[1], x * x * np.cos(x))
    exp = tm.custom_op(np.exp, lambda g, out, x: g * out)
    assert tm.grad(tm.grad(tm.grad(exp)))(1.0) == pytest.approx(math.e)


def test_a_custom_op_may_scribble_on_its_arguments_and_reuse_its_result():
    buffer = np.empty(2)

    def square(x, *, scale):
        x *= x
        return np.multiply(x, scale, out=buffer)

    def square_vjp(g, out, x, *, scale):
        g *= 2 * scale * np.asarray(x)
        return g

    op, x = tm.custom_op(square, square_vjp), tm.Tensor([1.0, 2.0], True)
    y = op(x, scale=1) + op(x, scale=10) + x
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist(), tm.tape(y)[0].op) == ([12, 46], [23, 45], "square")
    tall = tm.jacobian(lambda x: np.tile(op(x, scale=1), 50))(np.ones(2))
    assert_close(tall, np.tile(2 * np.eye(2), (50, 1)))
    with pytest.raises(tm.UnsupportedError, match="vjp that also runs on Tensors"):
        tm.hessian(lambda x: op(x, scale=1).sum())(np.ones(2))


def test_a_custom_gradient_of_none_is_zero():
    op = tm.custom_op(np.multiply, lambda g, out, a, b: (g * b, None))
    assert tm.grad(op, (0, 1))(2.0, 3.0) == (3, 0)


def test_a_tall_jacobian_takes_memory_in_proportion_to_its_size():
    t = np.arange(2000.0)
    tracemalloc.start()
    J = tm.jacobian(lambda x: x[0] * t + x[1])(np.ones(2))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_close(J, np.column_stack([t, np.ones(2000)]))
    assert peak < 40 * J.nbytes


def test_a_vjp_that_reads_a_cache_has_first_derivatives_only():
    cache = {}

    def forward(x):
        cache["slope"] = np.cos(x)
        return np.sin(x)

    sin = tm.custom_op(forward, lambda g, out, x: g * cache["slope"])
    assert_close(tm.grad(sin)(1.0), np.cos(1))
    assert_close(tm.jvp(sin, (1.0,), (2.0,))[1], 2 * np.cos(1))
    with pytest.raises(tm.UnsupportedError, match="cached"):
        tm.grad(tm.grad(sin))(1.0)


def test_a_cached_mask_is_constant_and_keeps_higher_derivatives():
    cache = {}

    def forward(x):
        cache["on"] = x > 0
        return cache["on"] * x**3

    cube = tm.custom_op(forward, lambda g, out, x: 3 * g * x**2 * cache["on"])
    assert_close(tm.hessian(lambda x: cube(x).sum())(np.array([-1.0, 0, 2])), np.diag([0, 0, 12.0]))


def test_compiled_derivatives_take_python_and_numpy_numbers():
    cube = tm.custom_op(lambda x: x**3, lambda g, out, x: 3 * g * x**2)
    second = tm.jit(tm.grad(tm.grad(cube, np.int64(0))), backend="numpy")
    assert [second(x) for x in (1.0, 2.0)] == [6, 12]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("left", [(3,), (5, 3), (2, 5, 3)])
@pytest.mark.parametrize("right", [(3, 6), (2, 3, 6)])
def test_jacobians_of_products_with_many_outputs(left, right, transposed):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=left), rng.normal(size=right)
    if a.ndim == 1 and b.ndim == 3:
        a = a[None]
    stored = b.mT.copy() if transposed else b
    product = functools.partial(ops.matmul_op, transposed=transposed)
    by_a, by_b = tm.jacobian(product, (0, 1))(a, stored)
    da, db = rng.normal(size=a.shape), rng.normal(size=b.shape)
    assert_close(np.tensordot(by_a, da, a.ndim), da @ b)
    assert_close(np.tensordot(by_b, db.mT if transposed else db, b.ndim), a @ db)
    # A Hessian replays the rules of the rules, which batch the other operand.
    hessian = tm.hessian(lambda s: np.sum(product(a, s) ** 2) / 2)(stored)
    expected = a.reshape(-1, 3).T @ (a @ db).reshape(-1, 6) if b.ndim == 2 else a.mT @ a @ db
    moved = np.tensordot(hessian, db.mT if transposed else db, b.ndim)
    assert_close(moved.mT if transposed else moved, expected)


def test_a_tall_jacobian_of_a_custom_op_needs_no_vjp_on_tensors():
    spread = tm.custom_op(lambda x: np.full(50, x), lambda g, out, x: np.asarray(g).sum())
    assert_close(tm.jacobian(spread)(2.0), np.ones(50))


def test_a_large_constant_is_read_afresh_at_each_call_and_its_copy_goes_with_it():
    data, x = [np.ones((400, 400))], np.ones(400)
    slope = tm.grad(lambda x: np.sum(data[0] @ x))
    tracemalloc.start()
    for index in (0, 0), (399, 7), (5, 5):
        data[0][index] += 1
        assert (slope(x) == data[0].sum(axis=0)).all()
        assert (slope(x) == data[0].sum(axis=0)).all()
    size = data.pop().nbytes
    left = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert left < size / 4


def test_a_use_of_the_very_tensor_that_was_passed_in_is_refused():
    x = tm.Tensor([1.0, 2.0], requires_grad=True)
    u = np.sin(x)
    for f in (lambda _: u.sum(), lambda v: (v * u).sum(), lambda v: v @ x):
        for transform in (tm.grad, tm.jacobian, tm.hessian, lambda f: lambda x: tm.vjp(f, x)):
            with pytest.raises(tm.TapeError, match="by another way"):
                transform(f)(x)
    assert tm.grad(lambda v: v @ x.detach())(x).tolist() == [1, 2]
    assert tm.grad(lambda v: v @ x)(x * 1).tolist() == [1, 2]
    assert tm.grad(lambda x: x * tm.grad(lambda v: x * v)(x))(3.0) == 6  # nested, the two are told apart


@pytest.mark.parametrize("way", [lambda f: f, tm.jit])
@pytest.mark.parametrize("derivative", [tm.hessian(lambda x: np.sum(x**3)), tm.jacobian(np.sin)])
def test_a_matrix_that_cannot_fit_is_refused_with_its_size(derivative, way):
    with pytest.raises(tm.UnsupportedError, match="100,000 by 100,000 entries, 80 GB"):
        way(derivative)(np.ones(100_000))


@tm.grad
def decorated(x):
    return x**3


def test_a_decorated_function_pickles_by_its_name_and_binds_as_a_method():
    class Holder:
        slope = tm.grad(lambda self, x: x**2, argnums=1)

    assert pickle.loads(pickle.dumps(decorated)) is decorated
    assert (decorated(2.0), Holder().slope(4.0)) == (12, 8)


def test_a_custom_ops_higher_derivatives_at_a_recorded_point():
    exp, x = tm.custom_op(np.exp, lambda g, out, x: g * out * (1 + 0 * x)), tm.Tensor(1.0, requires_grad=True)
    tm.grad(tm.grad(exp))(x).backward()
    assert x.grad == pytest.approx(np.e)


def test_the_copy_of_a_large_constant_is_kept_for_the_next_call_until_its_array_goes():
    A, x = np.ones((512, 512)), np.ones(512)
    gradient = tm.grad(lambda x, A: np.sum(A @ x))
    assert gradient(x, A)[0] == 512
    copy = weakref.ref(convert._kept[-1][1])
    assert gradient(x, A)[0] == 512 and convert._kept[-1][1] is copy()
    A[-1, 0] = 2
    assert gradient(x, A)[0] == 513
    del A
    assert copy() is None
