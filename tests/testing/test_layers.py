import numpy as np
import pytest

import tinygrad_mlp as tm
from tinygrad_mlp import testing


class Dense:
    def __init__(self, n_in, n_out):
        self.W, self.b = np.random.randn(n_in, n_out), np.zeros(n_out)

    def forward(self, x):
        self.x = x
        return x @ self.W + self.b

    def backward(self, dout):
        self.dW = self.x.T @ dout
        self.db = self.total(dout)
        return dout @ self.W.T

    def total(self, dout):
        return dout.sum(axis=0)


class Averaging(Dense):
    def total(self, dout):
        return dout.mean(axis=0)  # right for a batch of one


def failure(check, *args, **options):
    with pytest.raises(AssertionError) as caught:
        check(*args, examples=25, **options)
    return str(caught.value)


def test_a_class_is_searched_by_its_sizes_and_shrunk():
    testing.check_layer(Dense, signature="(m,n_in)", examples=10)
    message = failure(testing.check_layer, Averaging, signature="(m,n_in)")
    assert "+    return dout.sum(axis=0)" in message and "model = Averaging(1, 1)" in message
    found = {"Averaging": Averaging}
    exec(message.partition("Regression test:")[2], found)
    with pytest.raises(AssertionError, match="db"):
        found["test_backward_regression"]()
    with pytest.raises(TypeError, match="signature"):
        testing.check_layer(Dense)


def test_held_parameters_are_drawn_and_put_back():
    class Model:
        def __init__(self):
            self.w = np.array([1.0, 2.0])

        def cost(self):
            return np.sum(np.abs(self.w))

        def step(self):
            self.w -= 0.1 * np.ones(2)  # right while the weights are positive

    model = Model()
    assert tm.compare(model.cost, model.step, lr=0.1)
    message = failure(testing.check_gradients, model.cost, model.step, lr=0.1)
    assert "model.w[:] = " in message and "lr=0.1" in message
    assert model.w.tolist() == [1, 2]


def test_two_functions_with_a_cache():
    testing.check_layer(
        lambda x: (np.sin(x), x), lambda dout, cache: dout * np.cos(cache), np.ones(3), examples=10
    )
