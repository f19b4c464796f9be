"""A layer object that calls SciPy, which the tape cannot follow, and updates its own weights."""

import numpy as np
from scipy import signal


class Convolution:
    def __init__(self, rng):
        self.kernels = rng.normal(size=(2, 2, 2))
        self.biases = rng.normal(size=2)

    def forward(self, image):
        self.image = image
        maps = np.array([signal.correlate2d(image, kernel, "valid") for kernel in self.kernels])
        self.output = np.tanh(maps + self.biases[:, None, None])
        return self.output

    def backward(self, output_gradient, learning_rate):
        kernel_gradient, image_gradient = np.zeros(self.kernels.shape), np.zeros(self.image.shape)
        # backward
        delta = output_gradient * (1 - self.output**2)
        for i in range(len(self.kernels)):
            kernel_gradient[i] = signal.correlate2d(self.image, delta[i], "valid")
            image_gradient += signal.convolve2d(delta[i], self.kernels[i], "full")
        self.kernels -= learning_rate * kernel_gradient
        self.biases -= learning_rate * delta.sum(axis=(1, 2))
        # end
        return image_gradient


def check(tm, rng):
    layer = Convolution(rng)
    return tm.compare_layer(layer.forward, layer.backward, 0.5 * rng.normal(size=(4, 4)), lr=0.1)
