"""Weights in globals, and backprop through time."""

import numpy as np

start = np.random.default_rng(1)
U, V, R = (0.5 * start.normal(size=shape) for shape in [(4, 3), (3, 4), (4, 4)])
c = np.zeros((4, 1))


def unrolled(letters, targets):
    xs, hs, ps, loss = {}, {-1: np.zeros((4, 1))}, {}, 0
    for t, letter in enumerate(letters):
        xs[t] = np.zeros((3, 1))
        xs[t][letter] = 1
        hs[t] = np.tanh(U @ xs[t] + R @ hs[t - 1] + c)
        ps[t] = np.exp(V @ hs[t]) / np.sum(np.exp(V @ hs[t]))
        loss += -np.log(ps[t][targets[t], 0])
    dU, dV, dR, dc = (np.zeros_like(x) for x in (U, V, R, c))
    carried = np.zeros((4, 1))
    # backward
    for t in reversed(range(len(letters))):
        dy = np.copy(ps[t])
        dy[targets[t]] -= 1
        dV += dy @ hs[t].T
        dh = V.T @ dy + carried
        draw = (1 - hs[t] * hs[t]) * dh
        dc += draw
        dU += draw @ xs[t].T
        dR += draw @ hs[t - 1].T
        carried = R.T @ draw
    # end
    return loss, dU, dV, dR, dc


def check(tm, rng):
    return tm.compare(unrolled, unrolled, [0, 2, 1, 1, 0], [2, 1, 1, 0, 2])
