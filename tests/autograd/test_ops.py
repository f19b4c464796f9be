"""Every op and every NumPy function that Tensors take, in every mode."""

import contextlib
import inspect

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

import tinygrad_mlp as tm
from tests.autograd.calls import assert_close, calls, fewer, finite_jacobian, joined, slope, values
from tests.autograd.cases import CASES, FOR_FLOATS, STEPS
from tinygrad_mlp.autograd import tree
from tinygrad_mlp.autograd.array.dispatch import UFUNCS
from tinygrad_mlp.autograd.core.op import REGISTRY
from tinygrad_mlp.autograd.ops.table import FUNCTIONS

# `sort` works in place, and the others left out are attributes.
METHODS = set(dir(tm.Tensor)) & set(dir(np.ndarray)) - {"sort", "shape", "ndim", "size", "real"}
each_case = pytest.mark.parametrize("name", CASES)


def test_everything_has_a_case():
    names = {op.name for op in REGISTRY} | {f.__name__ for f in FUNCTIONS} | set(UFUNCS)
    assert names - set(CASES) == STEPS


@pytest.mark.parametrize("theirs", FUNCTIONS, ids=lambda f: f.__name__)
def test_defaults_are_numpys(theirs):
    try:
        expected = inspect.signature(theirs).parameters
    except ValueError:
        pytest.skip("this version of NumPy does not give the signature")
    for name, parameter in inspect.signature(FUNCTIONS[theirs]).parameters.items():
        if name == "shape" and "newshape" in expected:  # its None only leaves room for the old keyword
            continue
        if name in expected and expected[name].default not in (np._NoValue, parameter.empty):
            assert parameter.default == expected[name].default, name


def leaves(result):
    return tree.flatten(result)[0]


def as_leaf(x):
    """A leaf, or a view of one, that is laid out as `x` is."""
    return tm.Tensor(x, True) if x.flags.c_contiguous else tm.Tensor(x.T, True).T


def check_forward(call, inputs, tolerance):
    """Values, shapes and dtypes are NumPy's, and so is the effect of a later write to the inputs."""
    arrays, tensors = [x.copy("K") for x in inputs], [as_leaf(x) for x in inputs]
    expected, actual = leaves(call.expected(arrays)), leaves(call.on(tensors))
    for ours, theirs in zip(actual, expected, strict=True):
        assert values(ours).dtype == np.asarray(theirs).dtype
        assert_close(ours, theirs, tolerance)
        if isinstance(ours, tm.Tensor) and call.reference is None and theirs.flags.c_contiguous:
            # These decide whether `+=` and a reshape reach other arrays.
            assert ours._read().flags.c_contiguous or not all(x.flags.c_contiguous for x in inputs)
            assert np.isscalar(ours._read()) == np.isscalar(theirs) or call.kwargs.get("axis") == ()
    with tm.no_grad():
        for array, tensor in zip(arrays, tensors, strict=True):
            assert np.array_equal(values(tensor), array)
            array += 1
            tensor += 1
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs, tolerance)


def check_method(call, name):
    if name in METHODS and call.function is getattr(np, name):
        method = call.on(map(as_leaf, call.inputs), lambda x, *args, **kw: getattr(x, name)(*args, **kw))
        assert_close(method, call.expected(call.inputs))


def check_backward(call, dtype, recorded, weights, expected, tolerance):
    """`backward`, with the other inputs as plain arrays, which are overwritten before it runs."""
    given = [x.astype(dtype) for x in call.inputs]
    inputs = [tm.Tensor(x, True) if wanted else x for x, wanted in zip(given, recorded, strict=True)]
    loss = (joined(call.on(inputs)) * weights.astype(dtype)).sum()
    for x in given:
        x[...] = np.nan
    if getattr(loss, "requires_grad", False):
        loss.backward()
    grads = []
    for x, share in zip(inputs, np.split(expected, np.cumsum([x.size for x in given])), strict=False):
        if isinstance(x, tm.Tensor):
            grads.append(np.zeros(x.shape, dtype) if x.grad is None else x.grad)
            assert grads[-1].dtype == dtype
            assert_close(grads[-1], share.reshape(x.shape), tolerance * np.abs(expected).max(initial=1))
            assert not any(np.shares_memory(grads[-1], other) for other in [*grads[:-1], x.data])


def check_second_order(call, weights, direction):
    def loss(x):
        return (weights * (call.packed(x) + 1) ** 2).sum()

    x = call.point
    expected = slope(tm.grad(loss), x, direction)
    assert_close(tm.hvp(loss, x, direction), expected, 1e-5)
    assert_close(tm.hessian(loss)(x) @ direction, expected, 1e-5)


@each_case
@fewer(3)
@given(data=st.data())
def test_derivatives(name, data):
    call = data.draw(calls(CASES[name]))
    x, rng = call.point, np.random.default_rng(0)
    J = finite_jacobian(call.packed, x)
    weights, direction = rng.normal(size=len(J)), rng.normal(size=x.size)
    recorded = [data.draw(st.sampled_from([True, True, False])) for _ in call.inputs]
    recorded[0] |= not any(recorded)
    check_backward(call, np.float64, recorded, weights, weights @ J, 1e-6)
    check_backward(call, np.float32, recorded, weights, weights @ J, 1e-3)
    assert_close(tm.jacobian(call.packed)(x), J, 1e-6)
    assert_close(tm.jvp(call.packed, (x,), (direction,))[1], J @ direction, 1e-6)
    check_second_order(call, weights, direction)


@each_case
@given(data=st.data())
def test_values(name, data):
    call = data.draw(calls(CASES[name]))
    check_forward(call, call.inputs, 1e-12)
    check_forward(call, [x.astype(np.float32) for x in call.inputs], 1e-5)
    check_method(call, name)
    with np.errstate(all="ignore"):  # ties and zeros
        check_forward(call, [np.asarray(np.round(x / 2) * 2) for x in call.inputs], 1e-12)


def odd_inputs(inputs, rng):
    for dtype in (bool, np.uint8, np.int8, np.int64):
        yield [(x > 0.5) if dtype is bool else np.round(x * 20).astype(int).astype(dtype) for x in inputs]
    yield [x.astype(rng.choice([np.float32, np.int16, bool])) for x in inputs]
    yield [np.where(rng.random(x.shape) < 0.3, np.nan, x) for x in inputs]


def check_like_numpy(call, inputs):
    """Wherever NumPy has an answer, it is ours. A reference of our own works in floats."""
    inputs = list(map(np.asarray, inputs))
    try:
        expected = leaves(call.expected([x.astype(float) for x in inputs] if call.reference else inputs))
    except (TypeError, ValueError, IndexError, ArithmeticError):
        return
    for ours, theirs in zip(leaves(call.on(map(tm.Tensor, inputs))), expected, strict=True):
        ours, theirs = values(ours), np.asarray(theirs)
        assert ours.dtype == theirs.dtype or call.reference, [x.dtype for x in inputs]
        tolerance = np.finfo(ours.dtype).eps ** 0.6 if ours.dtype.kind == "f" else 0
        assert_close(ours * 1.0, theirs * 1.0, tolerance)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name in CASES if name not in FOR_FLOATS])
@fewer(6)
@given(data=st.data())
def test_bool_small_integer_nan_and_empty_inputs(name, data):
    call = data.draw(calls(CASES[name]))
    for inputs in odd_inputs(call.inputs, np.random.default_rng(0)):
        check_like_numpy(call, inputs)
    with contextlib.suppress(ValueError, IndexError, InvalidArgument):  # not every case can be drawn empty
        call = data.draw(calls(CASES[name], hollow=True))
    check_like_numpy(call, call.inputs)


def check_compiled(call, backend):
    def both_orders(x, v):
        return call.packed(x), tm.jvp(tm.grad(lambda x: (call.packed(x) ** 2).sum()), (x,), (v,))

    compiled = tm.jit(both_orders, backend=backend)
    for x in (call.point, call.point * 1.01):  # the second call runs what the first one built
        assert_close(joined(compiled(x, np.cos(x))), joined(both_orders(x, np.cos(x))), 1e-9)


@each_case
@fewer(8)
@given(data=st.data())
def test_the_numpy_back_end_agrees_with_eager(name, data):
    check_compiled(data.draw(calls(CASES[name])), "numpy")


@each_case
@fewer(12)
@given(data=st.data())
def test_the_native_back_end_agrees_with_eager(name, data):
    pytest.importorskip("llvmlite")
    check_compiled(data.draw(calls(CASES[name])), "native")
