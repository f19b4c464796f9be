"""Solve u'' = -π² sin(πx), u(0) = u(1) = 0, with a network: Adam to get near, then L-BFGS."""

import numpy as np

import tinygrad_mlp as tm

points = np.linspace(0, 1, 40)


def u(model, x):
    return x * (1 - x) * model(x[None])[0]  # the factor meets both boundary conditions


def residual(model):
    curvature = tm.vmap(tm.grad(tm.grad(lambda x: u(model, x))))(points)
    return np.mean((curvature + np.pi**2 * np.sin(np.pi * points)) ** 2)


model = tm.MLP([1, 16, 16, 1], "tanh", head="linear", dtype="float64", seed=0)
optimizer = tm.optim.Adam(model.parameters(), lr=0.01)


@tm.jit
def step():
    optimizer.zero_grad()
    loss = residual(model)
    loss.backward()
    optimizer.step()
    return loss


after_adam = step.repeat(500).item()
found = tm.minimize(residual, model, maxiter=500)
error = np.abs(points * (1 - points) * found.x.predict(points[:, None]) - np.sin(np.pi * points)).max()
print(f"residual {after_adam:.1e} after Adam, {found.fun:.1e} after L-BFGS; largest error {error:.1e}")
