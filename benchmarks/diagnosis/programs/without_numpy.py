"""Lists of floats, `math` and loops."""

import math


class Tiny:
    def __init__(self, rng):
        self.inner = rng.normal(size=(3, 2)).tolist()
        self.outer = rng.normal(size=3).tolist()

    def cost(self, x, target):
        self.h = [math.tanh(sum(w * v for w, v in zip(row, x, strict=True))) for row in self.inner]
        self.y = 1 / (1 + math.exp(-sum(w * v for w, v in zip(self.outer, self.h, strict=True))))
        return 0.5 * (self.y - target) ** 2

    def adjust(self, x, target, rate):
        # backward
        top = (self.y - target) * self.y * (1 - self.y)
        for j in range(3):
            below = top * self.outer[j] * (1 - self.h[j] ** 2)
            for i in range(2):
                self.inner[j][i] -= rate * below * x[i]
            self.outer[j] -= rate * top * self.h[j]
        # end


def check(tm, rng):
    net = Tiny(rng)
    return tm.compare(net.cost, net.adjust, [0.7, -1.2], 0.9, lr=0.5)
