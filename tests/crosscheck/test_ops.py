"""Values, gradients and Hessians against PyTorch, on inputs rich in ties and zeros."""

import numpy as np
import pytest
from hypothesis import given

import tinygrad_mlp as tm
from tests.autograd.calls import assert_close
from tinygrad_mlp.testing.strategies import arrays

torch = pytest.importorskip("torch")
F = torch.nn.functional

SAME_NAME = "exp expm1 sin cos arctan sinh cosh tanh arcsinh square sigmoid relu sum mean prod trace diag"
PAIRS = (
    {name: (getattr(tm, name), getattr(torch, name)) for name in SAME_NAME.split()}
    | {
        "abs": (lambda x: abs(x + 1e-4),) * 2,  # at its corner, we refuse a second derivative
        "softplus": (tm.softplus, F.softplus),
        "leaky_relu": (tm.leaky_relu, F.leaky_relu),
        "gelu": (tm.gelu, F.gelu),
        "silu": (tm.silu, F.silu),
        "softmax": (tm.softmax, lambda x: x.softmax(-1)),
        "log_softmax": (lambda x: tm.log_softmax(x, 0), lambda x: x.log_softmax(0)),
        "logsumexp": (lambda x: tm.logsumexp(x, 1), lambda x: x.logsumexp(1)),
        "max": (lambda x: x.max(1), lambda x: x.amax(1)),
        "min": (np.min, torch.min),
        "maximum": (lambda x: np.maximum(x, x.T), lambda x: torch.maximum(x, x.T)),
        "minimum": (lambda x: np.minimum(x, x[0]), lambda x: torch.minimum(x, x[0])),
        "var": (lambda x: x.var(0, ddof=1), lambda x: x.var(0)),
        "cumsum": (lambda x: x.cumsum(1), lambda x: x.cumsum(1)),
        "sort": (lambda x: np.sort(x, 0), lambda x: x.sort(dim=0, stable=True).values),
        "index": (lambda x: x[[0, 0, 2], 1:],) * 2,
        "matmul": (lambda x: x @ x.T @ x[0],) * 2,
        "power": (lambda x: (x * x + 1) ** x / (1 + x**2),) * 2,
        "einsum": (
            lambda x: np.einsum("ii,ij,kj->k", x, x, x),
            lambda x: torch.einsum("ii,ij,kj->k", x, x, x),
        ),
        "solve": (
            lambda x: np.linalg.solve(x + 10 * np.eye(3), x[0]),
            lambda x: torch.linalg.solve(x + 10 * torch.eye(3), x[0]),
        ),
        "slogdet": (
            lambda x: np.linalg.slogdet(x - 10 * np.eye(3))[1],
            lambda x: torch.linalg.slogdet(x - 10 * torch.eye(3))[1],
        ),
        "cholesky": (
            lambda x: np.linalg.cholesky(x @ x.T + np.eye(3)),
            lambda x: torch.linalg.cholesky(x @ x.T + torch.eye(3)),
        ),
    }
)


@pytest.mark.parametrize("name", PAIRS)
@given(x=arrays((3, 3)).map(lambda x: x.round(3)))
def test_against_pytorch(name, x):
    ours, theirs = PAIRS[name]
    point = torch.tensor(x)
    assert_close(ours(tm.Tensor(x)), theirs(point).numpy())
    assert_close(tm.jacobian(ours)(x), torch.autograd.functional.jacobian(theirs, point).numpy(), 1e-10)
    hessian = torch.autograd.functional.hessian(lambda x: ((theirs(x) + 1) ** 2).sum(), point)
    assert_close(tm.hessian(lambda x: ((ours(x) + 1) ** 2).sum())(x), hessian.numpy(), 1e-9)
