"""Trains network 2 with the core and the five primitives, and no other part. `test_core` runs it afresh."""

import importlib.util
import json
import sys
import types
from pathlib import Path

import numpy as np


def import_nothing_for(*packages):
    """Stand empty packages in for these, whose own `__init__` would load the rest of the engine."""
    folder = Path(importlib.util.find_spec("tinygrad_mlp").origin).parent.parent
    for name in packages:
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(folder.joinpath(*name.split(".")))]


def main():
    import_nothing_for("tinygrad_mlp", "tinygrad_mlp.autograd", "tinygrad_mlp.autograd.ops")
    from tinygrad_mlp.autograd.core.tensor import Tensor

    for_the_core = [name for name in sys.modules if name.startswith("tinygrad_mlp.autograd.")]
    from tinygrad_mlp.autograd.ops.primitives import add, log_op, matmul_op, sigmoid_op, softmax_op

    params, X, Y, steps = json.load(sys.stdin)
    X, Y = np.array(X), np.array(Y)
    for _ in range(steps):
        leaves = {name: Tensor(value, requires_grad=True) for name, value in params.items()}
        for x, y in zip(X.T, Y.T, strict=True):
            A = x[:, None]
            for l in range(1, len(params) // 2 + 1):
                A = sigmoid_op(add(matmul_op(leaves[f"W{l}"], A), leaves[f"b{l}"]))
            likelihood = matmul_op(y[None], softmax_op(A, axis=(0,)))
            log_op(likelihood).backward([[-1 / len(X.T)]])
        params = {name: (params[name] - leaf.grad).tolist() for name, leaf in leaves.items()}
    loaded = [name for name in sys.modules if name.startswith("tinygrad_mlp.")]
    json.dump([params, for_the_core, loaded], sys.stdout)


if __name__ == "__main__":
    main()
