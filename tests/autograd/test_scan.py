"""`scan` against a Python loop: eagerly, and as a compiled loop on both back ends."""

import numpy as np
import pytest

import tinygrad_mlp as tm
from tests.autograd.calls import assert_close, joined
from tinygrad_mlp.graph.staging import Staging
from tinygrad_mlp.graph.trace import trace

rng = np.random.default_rng(0)
XS, W, H = rng.normal(size=(6, 3)), rng.normal(size=(3, 3)) / 2, rng.normal(size=3)


@pytest.fixture(params=["eager", "numpy", "native"])
def way(request):
    def compiled(f):
        def call(*args):
            assert any(var.kind == "scan" for var in trace(f, args).values), "the loop was not kept whole"
            return tm.jit(f, request.param)(*args)

        return call

    return (lambda f: f) if request.param == "eager" else compiled


def by_loop(f, carry, xs, reverse=False):
    ys = [None] * len(xs)
    for i in range(len(xs))[:: -1 if reverse else 1]:
        carry, ys[i] = f(carry, xs[i])
    return carry, np.stack(ys)


def recurrent(scan, W, h, xs):
    last, ys = scan(lambda h, x: (np.tanh(W @ h + x), h * x), h, xs)
    return np.sum(last**2) + np.sum(np.sin(ys))


def backwards(scan, W, h, xs):
    return np.sum(scan(lambda h, x: (np.sin(h @ W.T * x), h.sum()), h, xs, reverse=True)[1] ** 2)


def swapping(scan, W, h, xs):
    """Carries that change places, one that nothing reads, a counter, and a scalar."""

    def step(carry, x):
        a, b, _, i, total = carry
        return (b, np.cos(a) * x, a, i + 1, total + W[i % 3] @ b), a

    (a, _, _, _, total), _ = scan(step, (h, h * 2, h, np.int64(0), 0.0), xs)
    return total * a.sum()


def nested(scan, W, h, xs):
    def outer(h, x):
        h, ys = scan(lambda h, row: (h + np.sin(row * h + x) / 3, h @ row), h, W)
        return h, ys.sum()

    return np.sum(scan(outer, h, xs)[1] ** 2)


def with_a_gradient_inside(scan, W, h, xs):
    slope = tm.grad(lambda h, W: np.sum(np.cos(W @ h)), (0, 1))
    last, ys = scan(lambda h, x: (h - slope(h, W)[0] * x / 4, slope(x, W)[1]), h, xs)
    return last.sum() + np.sum(ys**2)


def with_stops(scan, W, h, xs):
    def stop(x):
        return x.detach() if isinstance(x, tm.Tensor) else x

    def step(h, x):
        with tm.no_grad():
            fixed = h * x
        return np.tanh(stop(W) @ h + W @ stop(h) + fixed), stop(h) * x

    last, ys = scan(step, h, xs)
    return last.sum() + ys.sum()


def with_writes_and_a_solve(scan, W, h, xs):
    def step(h, x):
        out = np.zeros_like(h * W[0] * x)
        out[1:] = h[:-1]
        out += np.linalg.solve(W @ W.T + np.eye(3), x)
        return out, np.sort(out)

    return np.sum(scan(step, h, xs)[1][2:] ** 2)


def with_vmap_inside(scan, W, h, xs):
    return scan(lambda h, x: (tm.vmap(lambda w: np.sin(w @ h + x.sum()))(W), x), h, xs)[0].sum()


LOSSES = [
    recurrent,
    backwards,
    swapping,
    nested,
    with_a_gradient_inside,
    with_stops,
    with_writes_and_a_solve,
    with_vmap_inside,
]


@pytest.mark.parametrize("loss", LOSSES)
def test_values_and_two_orders_of_derivatives(loss, way):
    def both_orders(scan):
        def f(point):
            return loss(scan, *point)

        return lambda *point: (tm.value_and_grad(f)(point), tm.hvp(f, point, [np.cos(x) for x in point]))

    assert_close(joined(way(both_orders(tm.scan))(W, H, XS)), joined(both_orders(by_loop)(W, H, XS)), 1e-10)


@pytest.mark.parametrize("loss", [recurrent, swapping, nested, with_stops])
@pytest.mark.parametrize("mapped", range(3))
def test_under_vmap_in_either_order_with_grad(loss, mapped, way):
    args = [np.stack([x, x / 2]) if i == mapped else x for i, x in enumerate((W, H, XS))]
    in_axes = [0 if i == mapped else None for i in range(3)]

    def both_orders(scan):
        def f(*args):
            return loss(scan, *args)

        total = tm.grad(lambda *args: tm.vmap(f, in_axes)(*args).sum(), (0, 1, 2))
        return lambda *args: (tm.vmap(tm.grad(f, (0, 1, 2)), in_axes)(*args), total(*args))

    assert_close(joined(way(both_orders(tm.scan))(*args)), joined(both_orders(by_loop)(*args)), 1e-10)


def test_third_derivatives_and_whole_jacobians(way):
    def power(x):
        return tm.scan(lambda p, _: (p * x, p), 1.0, length=50)

    assert_close(way(tm.grad(tm.grad(tm.grad(lambda x: power(x)[0]))))(1.0), 50 * 49 * 48)
    assert_close(way(tm.jacobian(lambda x: power(x)[1]))(1.0), np.arange(50.0))
    assert_close(way(tm.hessian(lambda v: power(v.sum())[0]))(np.full(8, 1 / 8)), np.full((8, 8), 50 * 49))


def test_containers_dtypes_and_numbers(way):
    def f(xs, rate):
        def step(carry, x):
            total = carry["total"] + x[0] * rate
            return {"total": total, "count": carry["count"] + (x[1] > 0), "none": None}, (
                total,
                None,
                x[1] > 0,
            )

        return tm.scan(step, {"total": 0, "count": 0, "none": None}, (xs[:, 0], xs[:, 1]))

    xs = XS.astype(np.float32)
    last, (totals, none, signs) = way(f)(xs, 0.5)
    assert (totals.dtype, last["total"].dtype, none, last["none"]) == (np.float32, np.float32, None, None)
    assert_close(totals, np.cumsum(xs[:, 0]) / 2, 1e-6)
    assert (signs.tolist(), last["count"]) == ((xs[:, 1] > 0).tolist(), np.sum(xs[:, 1] > 0))


@pytest.mark.parametrize("length", [0, 1])
@pytest.mark.parametrize("way", [lambda f: f, tm.jit])
def test_the_shortest_loops(length, way):
    last, ys = way(lambda h, xs: tm.scan(lambda h, x: (h + x, np.outer(h, x)), h, xs))(H, XS[:length])
    assert_close(last, H + XS[:length].sum(0))
    assert ys.shape == (length, 3, 3)


def test_a_step_may_write_to_what_it_is_given(way):
    def step(h, x):
        x *= 2
        h += x
        return h, h

    h, xs = H.copy(), XS.copy()
    assert_close(way(lambda h, xs: tm.scan(step, h, xs)[1])(h, xs), H + 2 * np.cumsum(XS, 0))
    assert np.array_equal(h, H) and np.array_equal(xs, XS)


def test_a_step_that_nothing_uses_contributes_exactly_zero(way):
    with np.errstate(all="ignore"):
        found = way(tm.grad(lambda x: tm.scan(lambda c, _: (np.sqrt(c) - 2, c), x, length=5)[1][1]))(1.0)
    assert found == 0.5


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_a_random_stream_is_carried(backend):
    def walks(stream):
        def walk(h):
            return tm.scan(lambda h, _: (h + stream.normal(3), h), h, length=4)[1]

        return lambda h: (walk(h), tm.vmap(walk)(np.stack([h, h])))

    eager, compiled = walks(tm.RandomStream(0)), tm.jit(walks(tm.RandomStream(0)), backend)
    for _ in range(2):
        one, two = compiled(H)
        assert_close(joined([one, two]), joined(eager(H)), 1e-6)
        assert len({*np.diff(one[:, 0]), *np.diff(two[:, :, 0]).flat}) == 9


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_a_training_step_through_a_loop(backend):
    def trained(compile_):
        weight = tm.Tensor(W, True)
        optimizer = tm.optim.Adam([weight], lr=0.1)

        @compile_
        def step(xs):
            optimizer.zero_grad()
            recurrent(tm.scan, weight, H, xs).backward()
            optimizer.step()

        for i in range(3):
            step(XS + i)
        return weight.numpy()

    assert_close(trained(lambda f: tm.jit(f, backend)), trained(lambda f: f), 1e-10)


def test_the_program_does_not_grow_with_the_length():
    def size(length):
        return len(
            trace(tm.grad(lambda W, xs: recurrent(tm.scan, W, H, xs)), (W, np.ones((length, 3)))).values
        )

    assert size(3) == size(100_000)


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_an_error_in_a_late_step_is_raised(backend):
    f = tm.jit(lambda h, rows: tm.scan(lambda total, i: (total + h[i], None), 0.0, rows)[0], backend)
    assert_close(f(H, np.array([0, 1, 2])), H.sum())
    with pytest.raises(IndexError):
        f(H, np.array([0, 1, 3]))


AFTER_A_LOOP = {
    "inv": lambda ys: np.linalg.inv(np.cov(ys.T)),
    "cholesky": lambda ys: np.linalg.cholesky(np.cov(ys.T)),
    "lstsq": lambda ys: np.linalg.lstsq(ys, XS[:, 0])[0],
    "svd": lambda ys: np.linalg.svd(ys, compute_uv=False),
    "standardised": lambda ys: ys / (ys - ys[0]).std(0),
    "scan": lambda ys: tm.scan(lambda h, x: (np.linalg.solve(np.cov(ys.T), h * x), None), H, ys[:2])[0],
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("after", AFTER_A_LOOP.values(), ids=AFTER_A_LOOP)
def test_what_fails_only_on_the_traces_guess_compiles_without_a_word(after):
    def f(xs):
        return after(tm.scan(lambda h, x: (h + x, h + x), np.zeros(3), xs)[1]).sum()

    trace(tm.grad(f), [XS])  # it raises where the call would run eagerly
    expected = tm.grad(lambda xs: after(np.cumsum(xs, 0)).sum())(XS)
    assert_close(tm.jit(tm.grad(f), "numpy")(XS), expected, 1e-9)


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_a_step_that_catches_an_error_takes_the_way_that_each_call_needs(backend):
    def step(_, x):
        try:
            return None, np.linalg.cholesky(x)
        except np.linalg.LinAlgError:
            return None, x * 0

    f = tm.jit(lambda xs: tm.scan(step, None, xs)[1], backend)
    assert f(np.array([-1.0, 4]).reshape(2, 1, 1)).ravel().tolist() == [0, 2]
    assert f(np.array([9.0, 4]).reshape(2, 1, 1)).ravel().tolist() == [3, 2]


def test_a_step_is_on_a_tape_only_where_it_would_be_eagerly(way):
    def step(h, x):
        return h + tm.grad(lambda u: np.sum(u * x))(x), tm.Tensor(x).detach()

    assert_close(way(lambda xs: tm.scan(step, H, xs)[0])(XS), H + XS.sum(0))


@pytest.mark.parametrize("step", [lambda c, x: (c + np.where(x > 1, x, 0), None), lambda c, x: (x, None)])
def test_an_infinite_slope_before_a_loop_that_leaves_it_out(way, step):
    f = tm.grad(lambda w: tm.scan(step, 0.0, np.sqrt(w))[0])
    assert way(f)(np.array([0.0, 4])).tolist() == [0, 0.25]


def test_an_infinite_slope_before_a_loop_that_uses_it_is_not_taken_for_zero(way):
    f = tm.grad(lambda w: tm.scan(lambda c, x: (c + x * x, None), 0.0, np.sqrt(w))[0])
    np.testing.assert_array_equal(way(f)(np.array([0.0, 4])), [np.nan, 1])


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (lambda w: (tm.scan(lambda _, x: (None, np.sqrt(x)), None, w)[1] ** 2).sum(), [np.nan, 1]),
        (lambda w: (tm.scan(lambda _, x: (None, np.sqrt(x)), None, w)[1] ** 2)[1], [0, 1]),
        (lambda w: tm.scan(lambda c, x: (np.sqrt(x), c * c), 1.0, w)[1].sum(), [np.nan, 0]),
        (lambda w: tm.scan(lambda c, x: (np.sqrt(x), c * c), 1.0, w)[0], [0, 0.25]),
        (lambda w: tm.scan(lambda c, x: (np.sqrt(x), None), 1.0, w, reverse=True)[0] ** 2, [np.nan, 0]),
    ],
)
def test_an_infinite_slope_in_a_step_counts_just_where_it_is_used(way, f, expected):
    np.testing.assert_array_equal(way(tm.grad(f))(np.array([0.0, 4])), expected)


def test_a_float32_gradient_that_many_steps_share_keeps_its_digits():
    f = tm.grad(lambda b, xs: tm.scan(lambda _, x: (None, x + b), None, xs)[1].mean())
    slope = tm.jit(f, "native")(np.zeros((), np.float32), np.zeros(10**6, np.float32))
    assert slope.dtype == np.float32 and abs(slope - 1) < 1e-6


def test_probabilities_keep_their_logarithms_into_and_out_of_a_loop(way):
    def f(z):
        inside = tm.scan(lambda _, p: (None, np.log(p)), None, tm.sigmoid(z))[1]
        return inside.sum() + np.log(1 - tm.scan(lambda _, z: (None, tm.sigmoid(z)), None, 2 * z)[1]).sum()

    assert joined(way(tm.value_and_grad(f))(np.array([-1000.0, 1000]))).tolist() == [-3000, 1, -2]


@pytest.mark.parametrize("watching", [tm.detect_anomaly, lambda: np.errstate(all="raise")])
def test_errors_that_a_step_asks_for_are_raised_at_any_step(watching):
    def step(_, x):
        with watching():
            return None, np.log(tm.Tensor(x))

    with pytest.warns(tm.EagerWarning), pytest.raises(FloatingPointError):
        tm.jit(lambda xs: tm.scan(step, None, xs))(np.array([1.0, -1]))


def test_a_recorded_tensor_that_a_step_writes_to_is_right():
    def f(xs):
        total = xs[0] * 0

        def step(_, x):
            total[...] = total * x + 1
            return None, None

        tm.scan(step, None, xs)
        return total.sum()

    assert_close(
        tm.jit(tm.grad(f))(XS), tm.grad(lambda xs: by_loop(lambda t, x: (t * x + 1, x), 0, xs)[0].sum())(XS)
    )


def test_a_long_python_loop_says_that_it_is_being_traced_and_mentions_scan(monkeypatch):
    def unrolled(x):
        for _ in range(100):
            x = np.cos(x)
        return x

    monkeypatch.setattr(Staging, "_next_notice", 40)
    with pytest.warns(UserWarning, match=r"(?s)still working.*x = np.cos\(x\).*tm.scan") as notices:
        assert_close(tm.jit(unrolled, "numpy")(H), unrolled(H))
    assert len(notices) == 2


def counting(xs):
    calls = []
    return tm.scan(lambda h, x: (calls.append(0) or h + x * len(calls), None), H, xs)[0]


def drawing(xs):
    rng = np.random.default_rng(0)
    return tm.scan(lambda h, x: (h + x * rng.normal(size=3), None), H, xs)[0]


def keeping(xs):
    kept = []
    tm.scan(lambda h, x: (kept.append(h + x) or h, None), H, xs)
    return np.stack(kept)


@pytest.mark.parametrize(
    ("f", "words"),
    [
        (counting, "something else each time"),
        (drawing, "something else each time"),
        (keeping, "used after it"),
        (
            lambda xs: tm.scan(lambda h, x: (h if x[0] > 0 else x, None), H, xs),
            r"(?s)step to step.*x\[0\] > 0",
        ),
    ],
)
def test_a_step_that_cannot_be_compiled_is_refused(f, words):
    with pytest.raises(tm.TraceError, match=words):
        tm.jit(f)(XS)


@pytest.mark.parametrize(
    ("args", "error", "words"),
    [
        ((lambda h, x: h + x, H, XS), TypeError, "must return a pair"),
        ((lambda h, x: (h + x, None), 0.0, XS), tm.ShapeError, r"came back with shape \(3,\)"),
        ((lambda h, x: (h + x, None), np.zeros(3, int), XS), tm.ShapeError, "dtype float64"),
        ((lambda h, x: ((h, h), None), H, XS), ValueError, "structure of init"),
        ((lambda h, x: (h, None), H, (XS, W)), tm.ShapeError, r"\[3, 6\]"),
        ((lambda h, x: (h, None), H), tm.ShapeError, "length="),
        ((lambda h, x: (h, None), H, [1.0, 2.0]), tm.ShapeError, "make it an array"),
    ],
)
def test_mistakes_are_named(args, error, words):
    with pytest.raises(error, match=words):
        tm.scan(*args)


def test_an_inner_loop_with_a_result_that_the_members_share(way):
    def inner(h, x, w):
        return tm.scan(lambda c, _: ((c[0] * x, c[1] * w), None), (h, w), length=2)[0]

    def f(w):
        each = tm.vmap(lambda xs: tm.scan(lambda h, x: inner(h, x, w), H, xs)[1])(XS.reshape(2, 3, 3))
        return each.sum(), each

    slope, each = way(tm.grad(f, has_aux=True))(H)
    assert_close(each, np.broadcast_to(H**3, (2, 3, 3)))
    assert_close(slope, 6 * 3 * H**2)


@pytest.mark.parametrize("sign", [1, -1])
def test_an_eager_step_may_give_a_probability_only_sometimes(sign):
    z = tm.Tensor(sign * np.array([1.0, -1]), True)
    ys = tm.scan(lambda _, x: (None, tm.sigmoid(x) if x > 0 else x * x / 2), None, z)[1]
    assert_close(np.log(ys).sum(), np.log(0.5 / (1 + np.exp(-1))))


def test_a_carry_that_began_as_a_python_number_stacks_in_the_dtype_it_takes(way):
    before = way(lambda xs: tm.scan(lambda c, x: (c + x, c), 0.0, xs)[1])(np.float32([1, 2, 4]))
    assert before.dtype == np.float32 and before.tolist() == [0, 1, 3]
