"""Layer objects store their gradients, and the network knows each weight under a second name."""

import numpy as np


class Affine:
    def __init__(self, W, b):
        self.W, self.b = W, b
        self.dW = self.db = None

    def forward(self, x):
        self.x = x
        return x @ self.W + self.b

    def backward(self, dout):
        # backward
        self.dW = self.x.T @ dout
        self.db = dout.sum(axis=0)
        return dout @ self.W.T
        # end


class Relu:
    def forward(self, x):
        self.off = x <= 0
        out = x.copy()
        out[self.off] = 0
        return out

    def backward(self, dout):
        # backward
        dout[self.off] = 0
        # end
        return dout


class Network:
    def __init__(self, rng):
        shapes = {"W1": (4, 6), "b1": 6, "W2": (6, 6), "b2": 6, "W3": (6, 3), "b3": 3}
        p = self.params = {name: 0.5 * rng.normal(size=shape) for name, shape in shapes.items()}
        self.layers = [Affine(p["W1"], p["b1"]), Relu(), Affine(p["W2"], p["b2"]), Relu()]
        self.layers.append(Affine(p["W3"], p["b3"]))

    def loss(self, x, labels):
        for layer in self.layers:
            x = layer.forward(x)
        e = np.exp(x - x.max(axis=1, keepdims=True))
        self.probs = e / e.sum(axis=1, keepdims=True)
        return -np.log(self.probs[np.arange(len(x)), labels] + 1e-7).mean()

    def backward(self, labels):
        batch_size = len(labels)
        # backward
        grad = self.probs.copy()
        grad[np.arange(batch_size), labels] -= 1
        grad /= batch_size
        # end
        for layer in reversed(self.layers):
            grad = layer.backward(grad)


def check(tm, rng):
    net = Network(rng)
    return tm.compare(net.loss, net.backward, rng.normal(size=(5, 4)), rng.integers(3, size=5))
