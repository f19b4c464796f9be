"""Whatever happens, the person's things are as they were."""

import gc
import pickle
import random
import sys
import weakref

import numpy as np
import pytest

import tinygrad_mlp as tm

calls = 0
table = np.arange(3.0)


class Net:
    made = 0

    def __init__(self, trouble=None, after=0):
        self.W = np.array([0.5, -1.0, 2.0])
        self.params, self.history, self.seen = {"W": self.W}, [1.0], set()
        self.rng, self.rows = np.random.default_rng(0), [[1.0, 2.0]]
        self.trouble, self.after = trouble, after

    def cost(self):
        global calls
        calls += 1
        self.a = np.tanh(self.W)
        self.history.append(self.rng.random() + np.random.rand() + random.random())
        self.seen.add(len(self.history))
        if self.trouble and next(self.trouble[1]) >= self.after:
            raise self.trouble[0]
        return np.sum(self.a)

    def step(self):
        Net.made += 1
        table[0] += 1
        self.rows[0][1] = 5.0
        self.W -= 0.1 * (1 - self.a)
        self.W = self.W.copy()
        print("stepped")


def picture(net):
    held = {key: x for key, x in vars(net).items() if key != "trouble"}
    things = held, calls, table, Net.made, np.random.get_state(), random.getstate()
    return pickle.dumps(things), id(net.W), id(net.params["W"]), Net.step.__code__, sys.stdout, set(globals())


def test_after_a_search_for_a_fix(capsys):
    before = picture(net := Net())
    assert tm.compare(net.cost, net.step, lr=0.1).fix == "self.W -= 0.1 * (1 - self.a ** 2)"
    assert picture(net) == before and not capsys.readouterr().out


@pytest.mark.parametrize(
    ("error", "after"), [(ValueError, 0), *((KeyboardInterrupt, n) for n in (0, 3, 9, 20, 45))]
)
def test_after_an_error_or_an_interrupt(error, after):
    before = picture(net := Net((error, iter(range(10**6))), after))
    with pytest.raises(error):
        tm.compare(net.cost, net.step, lr=0.1)
    assert picture(net) == before


def test_a_search_for_a_fix_keeps_none_of_their_arrays():
    def checked():
        x = np.array([0.3, -1.0, 2.0])

        def hand(w):
            a = np.tanh(w * x)
            return x * (1 - a)

        assert tm.compare(lambda w: np.sum(np.tanh(w * x)), hand, np.array([0.5, 1.5, -0.2])).fix
        return weakref.ref(x)

    kept = checked()
    gc.collect()
    assert kept() is None
