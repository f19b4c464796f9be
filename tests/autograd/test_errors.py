"""What cannot be done right is refused, with its cause and its fix."""

import math
import warnings

import numpy as np
import pytest
import scipy.special

import tinygrad_mlp as tm
from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.errors import require
from tinygrad_mlp.autograd.ops import matmul_op


def stored_in_an_array(x):
    out = np.zeros(3)
    out[0] = x[0]
    return out


@pytest.mark.parametrize(
    "escape",
    [
        np.asarray,
        np.array,
        tm.Tensor,
        stored_in_an_array,
        scipy.special.logsumexp,
        lambda x: np.array([x[0], x[1]]),
        lambda x: np.sum([x, x]),
        lambda x: np.ones(3).dot(x),
        lambda x: np.full(3, x[0]),
        lambda x: x * [x[0], 1, 1],
    ],
)
def test_a_recorded_tensor_cannot_slip_into_an_array(escape):
    with pytest.raises((tm.TapeError, ValueError)) as caught:
        escape(tm.Tensor([1.0, 2.0, 3.0], True))
    assert "detach()" in str(caught.value.__cause__ or caught.value)


@pytest.mark.parametrize(
    "look", [float, math.exp, lambda x: x.item(), lambda x: x.data, lambda x: x.numpy(), lambda x: x.tolist()]
)
def test_inside_grad_a_value_must_be_detached_before_it_is_read(look):
    with pytest.raises(tm.TapeError, match=r"Inside grad.*detach\(\)"):
        tm.grad(lambda x: x * look(x))(2.0)
    assert tm.grad(lambda x: x * look(x.detach()))(2.0) == look(tm.Tensor(2.0, look is not math.exp))


def wrong_vjp(vjp, forward=np.add):
    return lambda x: tm.custom_op(forward, vjp)(x, x[0]).sum().backward()


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x: x @ x, tm.ShapeError, r"\(2, 3\) by \(2, 3\): 3 columns against 2 rows.\n.*x @ w.T"),
        (lambda x: x @ np.ones((2, 5)), tm.ShapeError, r"x.T @ w"),
        (lambda x: x @ np.ones(5), tm.ShapeError, "3 columns against 5 rows.\nThe last axis"),
        (lambda x: x[0] @ np.ones((2, 5)), tm.ShapeError, "3 columns against 2 rows.\nThe last axis"),
        (lambda x: x @ 2, tm.ShapeError, r"Use \*"),
        (lambda x: np.stack([x, x]) @ np.ones((4, 3, 2)), tm.ShapeError, r"batch axes \(2,\) and \(4,\)"),
        (lambda x: x + x.T, tm.ShapeError, r"add cannot broadcast \(2, 3\) with \(3, 2\)"),
        (lambda x: x.reshape(4), tm.ShapeError, "which has 6 entries"),
        (lambda x: np.broadcast_to(x, (3, 3)), tm.ShapeError, "equal or 1"),
        (lambda x: np.concatenate([x, x.T]), tm.ShapeError, "every other axis"),
        (lambda x: np.concatenate([x, x[0]]), ValueError, "same number of axes"),
        (lambda x: np.stack([x, x.T]), ValueError, "one shape"),
        (lambda x: np.tensordot(x, x, 1), tm.ShapeError, "cannot pair"),
        (lambda x: np.einsum("ij,ij", x, x.T), tm.ShapeError, "same index"),
        (lambda x: np.einsum("ij->k", x), ValueError, "never appeared"),
        (lambda x: np.vecdot(x, x[:, :1]), ValueError, "one length"),
        (lambda x: np.cross(x.T, x[0]), ValueError, "length 3"),
        (lambda x: np.convolve(x, x), ValueError, "vectors"),
        (lambda x: np.average(x, 0, [1, 2, 3]), ValueError, "Weights of shape"),
        (lambda x: np.take_along_axis(x, np.array([0]), 0), ValueError, "2 axes"),
        (lambda x: np.diag(x[None]), ValueError, "vector or a matrix"),
        (lambda x: np.diff(x, -1), ValueError, "0 or more"),
        (lambda x: x.sum(2), np.exceptions.AxisError, "axis 2"),
        (lambda x: x[[0.5]], IndexError, "integers or booleans"),
        (lambda x: range(x[0, 0]), TypeError, "one integer"),
        (lambda x: np.linalg.inv(x.T @ x), np.linalg.LinAlgError, "Singular"),
        (lambda x: x.backward(), tm.ShapeError, r"needs a scalar.*\(2, 3\).*\.sum\(\)"),
        (lambda x: x.backward(np.ones(3)), tm.ShapeError, r"gradient of shape \(3,\)"),
        (lambda x: x.detach().sum().backward(), tm.TapeError, "requires_grad=True"),
        (lambda x: setattr(x * 2, "requires_grad", False), tm.TapeError, "detach"),
        (lambda x: tm.Tensor([1], True, int), TypeError, "float32 or float64"),
        (lambda x: tm.Tensor(["a"]), tm.UnsupportedError, "real numbers"),
        (lambda x: tm.Tensor(None), tm.UnsupportedError, "NoneType"),
        (lambda x: np.ones(3).view(np.matrix) * x, tm.UnsupportedError, "matrix product"),
        (lambda x: x * 1j, tm.UnsupportedError, "complex"),
        (lambda x: x * np.ma.ones(3), tm.UnsupportedError, "mask"),
        (lambda x: np.asarray(x.detach(), copy=False), ValueError, "x.data"),
        (lambda x: tm.tape(1.0), TypeError, "takes a Tensor"),
        (lambda x: np.fft.fft(x), tm.UnsupportedError, "fft cannot be recorded.*custom_op"),
        (lambda x: scipy.special.dawsn(x), tm.UnsupportedError, "dawsn.*custom_op"),
        (lambda x: np.maximum.accumulate(x), tm.UnsupportedError, r"maximum\.accumulate"),
        (lambda x: np.prod(x, initial=2), tm.UnsupportedError, "prod with initial="),
        (lambda x: np.prod(x, 0, None, None, False, 2), tm.UnsupportedError, "prod with initial="),
        (lambda x: np.where(x > 0, x), ValueError, "both x and y"),
        (lambda x: matmul_op(x, np.ones((5, 4)), transposed=True), tm.ShapeError, r"\(2, 3\) by \(4, 5\)"),
        (lambda x: np.max(x, where=x > 0), ValueError, "needs initial="),
        (lambda x: np.take(x, 0, mode="fold"), ValueError, "'wrap'"),
        (lambda x: np.pad(x, 1, "mean"), tm.UnsupportedError, "mode='mean'"),
        (lambda x: np.linalg.norm(x, 3), ValueError, "ord=3"),
        (lambda x: x.ravel("K"), tm.UnsupportedError, "memory layout"),
        (lambda x: np.clip(x, 0, 1, min=0), tm.UnsupportedError, "both of its names"),
        (lambda x: tm.grad(np.sin)(x), tm.ShapeError, r"shape \(2, 3\).*jacobian"),
        (lambda x: tm.grad(lambda y: (y, y))(1.0), tm.ShapeError, "a tuple.*has_aux"),
        (lambda x: tm.grad(np.sin, has_aux=True)(1.0), TypeError, "a pair"),
        (lambda x: tm.grad(lambda y: None)(1.0), TypeError, "return missing"),
        (lambda x: tm.grad(np.sin, 1)(1.0), TypeError, "argnums=1"),
        (lambda x: tm.grad(np.add, (0, -2))(1.0, 1.0), ValueError, "twice"),
        (lambda x: tm.jvp(np.sin, (x,), x), TypeError, "a tuple of tangents"),
        (lambda x: np.ones((2, 2, 2)) @ x.T, tm.ShapeError, r"\(2, 2, 2\) by \(3, 2\)"),
        (lambda x: ops.checked(x, x > 1, error=KeyError), KeyError, None),
        (lambda x: tm.jvp(np.sin, x, x), TypeError, r"jvp\(f, \(x,\), \(v,\)\)"),
        (lambda x: tm.jvp(np.sin, (x,), (x, x)), ValueError, "a sequence of 1"),
        (lambda x: tm.hvp(lambda p: p["a"], {"a": 1.0}, {"b": 1.0}), ValueError, r"keys \['a'\]"),
        (lambda x: tm.vjp(np.sin, x)[1](np.ones(3)), tm.ShapeError, r"vector of shape \(3,\)"),
        (wrong_vjp(lambda g, out, a, b: (g, g)), tm.ShapeError, r"add gave shape \(2, 3\) for input 1"),
        (wrong_vjp(lambda g, out, a, b: g), tm.ShapeError, "1 gradients for 2 inputs"),
        (wrong_vjp(None, lambda a, b: (a, b)), tm.UnsupportedError, "one array"),
        (lambda x: require("tinygrad_mlp_absent", "plot"), ImportError, r'pip install "\.\[plot\]"'),
    ],
)
def test_mistakes_are_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(tm.Tensor(np.ones((2, 3)), True))


@pytest.mark.parametrize("label", [3, -1, 1.5])
def test_a_bad_label_is_named_with_its_row(label):
    with pytest.raises(ValueError, match=f"Label {label} in row 1"):
        tm.nn.cross_entropy(np.zeros((3, 3)), [2, label, 0])


def test_a_column_of_predictions_is_paired_with_a_vector_of_targets():
    assert tm.nn.mse([[1.0], [2.0]], [1.0, 2.0]).item() == 0


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (
            lambda x: np.log(x - 1),
            r"log gave nan at \[1\], from input 0 = -1.0.\n.*np.log\(x - 1\).*\n.*positive",
        ),
        (lambda x: 2 / x, r"divide gave inf at \[1\], from input 0 = 2 and input 1 = 0.0.\n.*\n.*epsilon"),
        (lambda x: x * 1e308, r"multiply gave inf at \[0\].*\n.*\n.*learning rate"),
        (lambda x: x @ [1, np.nan], r"shape \(2,\) in \[0.0, 4.0\].*\n.*\nInput 1 already held nan at \[1\]"),
        (
            lambda x: np.sqrt(x),
            r"gradient of sqrt for input 0 is inf at \[1\], .* = 0.0.\n.*np.sqrt\(x\).*\n.*slope",
        ),
    ],
)
def test_an_anomaly_names_its_op_line_input_and_fix(f, message):
    with tm.detect_anomaly(), pytest.raises(tm.AnomalyError, match=message):
        f(tm.Tensor([4.0, 0.0], True)).sum().backward()


def test_masks_and_unselected_slopes_are_no_anomaly():
    x = tm.Tensor([4.0, 0.0], True)
    with tm.detect_anomaly():
        (
            tm.log_softmax(x + np.array([0, -np.inf]))[0] + np.sqrt(x)[0] + tm.sigmoid(x - 1000).log()[1]
        ).backward()
    assert x.grad.tolist() == [0.25, 1]


def test_an_anomaly_in_a_tape_recorded_outside_says_how_to_see_the_line():
    loss = np.sqrt(tm.Tensor(0.0, True))
    with tm.detect_anomaly(), pytest.raises(tm.AnomalyError, match="forward pass under detect_anomaly"):
        loss.backward()


@pytest.mark.parametrize("label", [3, -1, 1.5])
def test_a_bad_label_is_refused_in_native_code_too(label):
    pytest.importorskip("llvmlite")
    encode = tm.jit(lambda y: ops.one_hot(y, classes=3, dtype=np.dtype(float)), backend="native")
    assert encode(np.array([0.0, 2.0])).tolist() == [[1, 0, 0], [0, 0, 1]]
    with pytest.raises(ValueError, match="row 1"):
        encode(np.array([0.0, label]))


@pytest.mark.parametrize(
    "spelling",
    [
        "math.log(s)",
        "log(s * float(s))",
        "math.pow(s, float(2))",
        "float(math.sqrt(s))",
        "math.exp(s.astype(float))",
        "list(map(math.log, [s]))",
        "math.fsum([s, s])",
        "np.float64(s)",
    ],
)
def test_a_function_of_plain_numbers_cannot_drop_a_share(spelling):
    names = {"math": math, "log": math.log, "np": np, "s": tm.Tensor(2.0, True)}
    with pytest.raises(tm.TapeError, match="detach"):
        eval(spelling, names)
    with tm.no_grad():
        assert np.isfinite(eval(spelling, names))


def test_a_number_that_is_asked_for_is_given():
    loss = tm.Tensor(1.0, True) * 2
    for _ in range(100):  # the interpreter rewrites calls that are hot
        assert float(loss) == math.sqrt(float(loss * 2 if loss else loss)) == sum(map(float, [loss])) == 2
    assert "%.1f" % loss == "2.0" and math.isfinite(loss) and math.floor(loss) == 2  # noqa: UP031
    assert max([loss], key=float) is loss
    loss.backward()
    assert math.exp(loss) == math.exp(2)


def test_the_grad_of_a_result_says_why_it_is_none():
    w = tm.Tensor([1.0, 2.0], True)
    column, kept = w.reshape(-1, 1), w * 2
    kept.retain_grad()
    with warnings.catch_warnings(action="error"):
        assert kept.grad is w.grad is w.detach().grad is None
    (column * kept).sum().backward()
    with pytest.warns(UserWarning, match=r"leaves.*retain_grad") as caught:
        assert column.grad is None
    assert caught[0].filename == __file__
