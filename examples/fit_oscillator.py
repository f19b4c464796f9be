"""Fit a damped oscillator with SciPy's Newton method, and read the error bars off the Hessian."""

import numpy as np
from scipy.optimize import minimize

import tinygrad_mlp as tm

TRUE = {"amplitude": 2.0, "damping": 0.3, "frequency": 3.0, "phase": 0.5}
NOISE = 0.05


def position(theta, t):
    amplitude, damping, frequency, phase = theta
    return amplitude * np.exp(-damping * t) * np.cos(frequency * t + phase)


t = np.linspace(0, 8, 200)
measured = position(list(TRUE.values()), t) + np.random.default_rng(0).normal(0, NOISE, t.size)  # simulated


def negative_log_likelihood(theta):
    return 0.5 * np.sum(((position(theta, t) - measured) / NOISE) ** 2)


hessian = tm.hessian(negative_log_likelihood)
guess = np.array([1.0, 0.1, 2.8, 0.0])
fit = minimize(
    tm.value_and_grad(negative_log_likelihood), guess, jac=True, hess=hessian, method="trust-exact"
)
errors = np.sqrt(np.diag(np.linalg.inv(hessian(fit.x))))

for (name, true), value, error in zip(TRUE.items(), fit.x, errors, strict=True):
    print(f"{name:9}  {value:.4f} +/- {error:.4f}  (true {true})")
