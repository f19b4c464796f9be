"""`minimize`, against answers in closed form and against SciPy with derivatives by hand."""

import numpy as np
import pytest
from scipy import optimize

import tinygrad_mlp as tm

rng = np.random.default_rng(0)
X = rng.normal(size=(30, 3))
y = X @ [1.0, -2.0, 0.5] + 3 + rng.normal(size=30) / 10
BEST = np.linalg.lstsq(np.c_[X, np.ones(30)], y)[0]
METHODS = "L-BFGS-B BFGS CG TNC SLSQP Newton-CG trust-ncg trust-krylov trust-constr dogleg trust-exact Powell"


def squares(p, X, y):
    return np.mean((X @ p["w"] + p["rest"][0] - y) ** 2)


@pytest.mark.parametrize("method", METHODS.split())
def test_each_method_finds_the_least_squares_fit_in_the_form_of_the_start(method):
    start = {"w": np.zeros(3, np.float32), "rest": (0,)}
    found = tm.minimize(squares, start, method, args=(X, y), tol=1e-9, backend="numpy").x
    np.testing.assert_allclose([*found["w"], *found["rest"]], BEST, atol=1e-4)
    assert (found["w"].dtype, type(found["rest"]), start["w"].tolist()) == (np.float32, tuple, [0, 0, 0])


@pytest.mark.parametrize("backend", ["native", "eager"])
def test_newtons_method_takes_the_steps_that_it_takes_with_derivatives_by_hand(backend):
    def rosenbrock(x):
        return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    start, by_hand = np.linspace(-1, 0.5, 5), {"jac": optimize.rosen_der, "hessp": optimize.rosen_hess_prod}
    ours = tm.minimize(rosenbrock, start, "trust-ncg", maxiter=8, backend=backend)
    theirs = optimize.minimize(optimize.rosen, start, method="trust-ncg", options={"maxiter": 8}, **by_hand)
    np.testing.assert_allclose(ours.x, theirs.x, rtol=1e-8)
    assert ours.nit == 8


def test_a_model_comes_back_as_a_trained_copy_with_its_frozen_parameters_unmoved():
    model = tm.nn.Linear(3, 1, seed=0)
    model.bias.data[...], model.bias.requires_grad = BEST[3], False
    before = model.state_dict()
    found = tm.minimize(lambda m: tm.nn.mse(m(X), y), model, tol=1e-12).x
    np.testing.assert_allclose(found.weight.data[0], BEST[:3], rtol=1e-6)
    assert (found.weight.dtype, found.weight.requires_grad, found.bias.requires_grad) == (
        np.float32,
        True,
        False,
    )
    assert found.bias.data == before["bias"] and np.array_equal(model.weight.data, before["weight"])
    assert model.weight.grad is None


def test_bounds_constraints_and_callbacks():
    seen, results = [], []
    on_the_circle = {"type": "eq", "fun": lambda p: p["x"] ** 2 + p["y"] ** 2 - 1}
    found = tm.minimize(
        lambda p: -p["x"] - p["y"],
        {"x": 0.1, "y": 0.5},
        "SLSQP",
        bounds=[(0, 0.6), (None, None)],
        constraints=on_the_circle,
        callback=lambda p: seen.append(p),
    )
    assert found.x == seen[-1] == pytest.approx({"x": 0.6, "y": 0.8})
    tm.minimize(
        lambda p: np.cosh(p[0] - 2),
        [0.0],
        callback=lambda intermediate_result: results.append(intermediate_result),
    )
    assert results[-1].x == pytest.approx([2], abs=1e-4) and results[-1].fun == pytest.approx(1)


def test_a_function_that_branches_is_minimised_eagerly():
    with pytest.warns(UserWarning, match="runs it eagerly"):
        found = tm.minimize(lambda x: (x - 1) ** 2 if x > 0 else 1 - 2 * x, -3.0)
    assert found.x == pytest.approx(1, abs=1e-5)


def test_nothing_to_move_is_refused():
    with pytest.raises(ValueError, match="frozen"):
        tm.minimize(lambda m: m(X).sum(), tm.nn.Linear(3, 1).freeze())
