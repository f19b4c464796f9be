"""Fit the four rates of a predator-prey model, through 1,000 Runge-Kutta steps in one `scan`."""

import numpy as np

import tinygrad_mlp as tm

TRUE = {"birth": 1.1, "hunting": 0.4, "growth": 0.1, "death": 0.4}
STEPS, DT = 1000, 0.015


def slope(rates, u):
    prey, predators = u
    return (
        np.stack([rates["birth"] - rates["hunting"] * predators, rates["growth"] * prey - rates["death"]]) * u
    )


def populations(rates):
    def step(u, _):
        k1 = slope(rates, u)
        k2 = slope(rates, u + DT / 2 * k1)
        k3 = slope(rates, u + DT / 2 * k2)
        k4 = slope(rates, u + DT * k3)
        u = u + DT / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return u, u

    return tm.scan(step, np.array([6.0, 2.0]), length=STEPS)[1]


counted = populations(TRUE)[::20] + np.random.default_rng(0).normal(0, 0.1, (STEPS // 20, 2))  # simulated
guess = {"birth": 1.0, "hunting": 0.5, "growth": 0.15, "death": 0.5}
fit = tm.minimize(lambda rates: np.mean((populations(rates)[::20] - counted) ** 2), guess, "trust-ncg")

for name, true in TRUE.items():
    print(f"{name:8} {fit.x[name]:.3f}  (true {true})")
