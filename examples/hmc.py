"""Hamiltonian Monte Carlo: leapfrog steps inside a chain, and several chains at once, all compiled."""

import numpy as np

import tinygrad_mlp as tm

MEAN, COVARIANCE = np.array([1.0, -2.0]), np.array([[1.0, 0.8], [0.8, 2.0]])
PRECISION = np.linalg.inv(COVARIANCE)
CHAINS, DRAWS, LEAPS, STEP = 8, 1000, 8, 0.25
stream = tm.RandomStream(seed=0)


def energy(q):
    return (q - MEAN) @ PRECISION @ (q - MEAN) / 2


def leap(state, _):
    q, p = state
    p = p - STEP / 2 * tm.grad(energy)(q)
    q = q + STEP * p
    return (q, p - STEP / 2 * tm.grad(energy)(q)), None


def draw(q, _):
    p = stream.normal(q.shape).astype(q.dtype)
    (q_new, p_new), _ = tm.scan(leap, (q, p), length=LEAPS)
    gain = energy(q) + p @ p / 2 - energy(q_new) - p_new @ p_new / 2
    q = np.where(stream.uniform(()) < np.exp(gain), q_new, q)
    return q, q


chains = tm.jit(tm.vmap(lambda start: tm.scan(draw, start, length=DRAWS)[1]))(np.zeros((CHAINS, 2)))
samples = chains[:, 100:].reshape(-1, 2)
print("mean", samples.mean(axis=0).round(2), "for", MEAN)
print("covariance", np.cov(samples.T).round(2).tolist(), "for", COVARIANCE.tolist())
