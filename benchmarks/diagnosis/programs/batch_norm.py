"""A layer as two functions with a cache."""

import numpy as np


def normalise(x, gamma, beta):
    centred = x - x.mean(axis=0)
    variance = np.mean(centred**2, axis=0)
    std = np.sqrt(variance + 1e-5)
    xhat = centred / std
    return gamma * xhat + beta, (centred, std, xhat, gamma)


def normalise_backward(dout, cache):
    centred, std, xhat, gamma = cache
    N = dout.shape[0]
    # backward
    dbeta = dout.sum(axis=0)
    dgamma = np.sum(dout * xhat, axis=0)
    dxhat = dout * gamma
    dvariance = -0.5 * np.sum(dxhat * centred, axis=0) / std**3
    dcentred = dxhat / std + 2 * centred * dvariance / N
    dx = dcentred - dcentred.mean(axis=0)
    # end
    return dx, dgamma, dbeta


def check(tm, rng):
    inputs = rng.normal(size=(6, 4)), rng.normal(size=4), rng.normal(size=4)
    return tm.compare_layer(normalise, normalise_backward, *inputs)
