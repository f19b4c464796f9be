"""Only an update, with a step that the caller does not give."""

import numpy as np


def logistic(x, deriv=False):
    if deriv:
        # backward
        return x * (1 - x)
        # end
    return 1 / (1 + np.exp(-x))


class Net:
    def __init__(self, rng):
        self.w_hidden, self.b_hidden = rng.normal(size=(2, 4)), np.zeros((1, 4))
        self.w_out, self.b_out = rng.normal(size=(4, 2)), np.zeros((1, 2))
        self.rate = 0.3

    def feed(self, inputs):
        self.hidden = logistic(np.dot(inputs, self.w_hidden) + self.b_hidden)
        return logistic(np.dot(self.hidden, self.w_out) + self.b_out)

    def mse(self, inputs, targets):
        return np.mean(np.square(targets - self.feed(inputs)))

    def train(self, inputs, targets):
        output = self.feed(inputs)
        # backward
        error = targets - output
        d_output = error * logistic(output, deriv=True)
        error_hidden = d_output.dot(self.w_out.T)
        d_hidden = error_hidden * logistic(self.hidden, deriv=True)
        self.w_out += self.hidden.T.dot(d_output) * self.rate
        self.b_out += np.sum(d_output, axis=0, keepdims=True) * self.rate
        self.w_hidden += inputs.T.dot(d_hidden) * self.rate
        self.b_hidden += np.sum(d_hidden, axis=0, keepdims=True) * self.rate
        # end


def check(tm, rng):
    net = Net(rng)
    return tm.compare(net.mse, net.train, rng.normal(size=(5, 2)), rng.random((5, 2)))
