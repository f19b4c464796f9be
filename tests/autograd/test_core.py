"""The core stands alone, and runners stack around it."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

import tinygrad_mlp as tm
from tinygrad_mlp import hand
from tinygrad_mlp.autograd.core.runner import Stacked


def test_the_core_and_the_five_primitives_train_network_2():
    rng, steps = np.random.default_rng(0), 200
    shapes = {"W1": (5, 2), "b1": (5, 1), "W2": (3, 5), "b2": (3, 1)}
    params = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    labels = np.arange(9) % 3
    X, Y = np.array([[2, -2, 0], [-1, -1, 2]])[:, labels] + rng.normal(0, 0.2, (2, 9)), np.eye(3)[:, labels]
    job = json.dumps([params, X, Y, steps], default=np.ndarray.tolist)
    script = Path(__file__).with_name("core_alone.py")
    trained, for_the_core, loaded = json.loads(
        subprocess.check_output([sys.executable, script], input=job, text=True)
    )

    for _ in range(steps):
        params = hand.update(params, hand.backward(params, hand.forward(params, X, squash=True), Y), lr=1.0)
    for name, value in params.items():
        np.testing.assert_allclose(trained[name], value, rtol=1e-9)
    assert hand.forward(params, X, squash=True)["P"].argmax(axis=0).tolist() == labels.tolist()

    def outside_the_core(modules):
        return {name.removeprefix("tinygrad_mlp.autograd.") for name in modules if ".core" not in name}

    assert outside_the_core(for_the_core) == {"ops"}
    beside = {"quick", "errors", "convert", "ops.batching"}  # no op is in these
    assert outside_the_core(loaded) == {"tinygrad_mlp.autograd", "ops", "ops.primitives", *beside}


class Counting(Stacked):
    def __init__(self):
        self.ops = []

    def run(self, op, values, params, parents):
        self.ops.append(op.name)
        return self.inner.run(op, values, params, parents)


def test_stacked_runners_each_see_every_op_until_their_block_ends():
    x = tm.Tensor([1.0, 2.0], requires_grad=True)
    with Counting() as outer:
        y = x * x
        with tm.detect_anomaly(), Counting() as inner:
            tm.jit(np.exp)(y).sum().backward()
    tm.tanh(x)
    assert (outer.ops, inner.ops) == (["multiply", "exp", "sum"], ["exp", "sum"])
    np.testing.assert_allclose(x.grad, [2 * np.exp(1), 4 * np.exp(4)])
