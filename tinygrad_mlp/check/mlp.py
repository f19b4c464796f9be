"""`compare_mlp`: the tape of an `MLP` against the formulas of `tinygrad_mlp.hand`."""

from typing import Any

import numpy as np

from tinygrad_mlp import hand, nn
from tinygrad_mlp.autograd import ops
from tinygrad_mlp.check.claims import Array, Gradients
from tinygrad_mlp.check.comparison import compare
from tinygrad_mlp.check.report import Report
from tinygrad_mlp.nn.activations import label, name_of
from tinygrad_mlp.nn.inputs import numeric


def compare_mlp(model: nn.MLP, X: Any, y: Any) -> Report:
    """Hold every gradient of `model.loss(X, y)` against the hand formulas, in float64 and without dropout.

    The rows have the model's layout, with examples as rows. The model is left as it is.

    >>> report = compare_mlp(nn.MLP([3, 4, 2], seed=0), np.eye(3), [0, 1, 1])
    >>> report.verdict, [row.name for row in report.rows]
    ('pass', ['dZ2', 'dW2', 'db2', 'dA1', 'dZ1', 'dW1', 'db1'])
    """
    if not isinstance(model, nn.MLP):
        raise TypeError(
            f"compare_mlp takes an MLP, not a {type(model).__name__}. For other models, see compare."
        )
    activation = name_of(model.activation)
    if activation is None:
        raise ValueError(
            f"There is no hand formula for the activation {label(model.activation)}. Give yours to compare."
        )
    twin = nn.MLP(model.sizes, activation, model.head, model.squash, dtype="float64")
    for layer, own in zip(twin.layers, model.layers, strict=True):
        for name in layer._scale_names:
            scale = getattr(own, name)
            setattr(layer, name, None if scale is None else scale.astype(np.float64))
    X = model._features(X)
    y = model._targets(y, twin(X).shape)
    twin.loss(X, y)  # refuses bad data in the model's own words
    X = numeric(X, "X").astype(np.float64).reshape(-1, model.sizes[0])
    y = numeric(y, "y")  # the tape gets the labels as training does, and the formulas get one-hot rows
    Y = _targets(y, model, len(X))
    y = y.reshape(len(X), -1)
    depth = len(model.layers)

    def loss(params: dict[str, Any]) -> Any:
        for l, layer in enumerate(twin.layers, 1):
            layer.weight, layer.bias = (ops.copy(params[f"{kind}{l}"]) for kind in "Wb")
        named: dict[str, Any] = {}
        for l, (Z, A) in enumerate(twin.layer_outputs(X), 1):
            named |= {f"Z{l}": Z, f"A{l}": A}
        if not model.squash:
            return twin.head_loss(named.pop(f"A{depth}"), y), named
        P = ops.softmax(A)
        return nn.likelihood_loss(P, y), named | {"P": P}

    def by_hand(params: Gradients) -> Gradients:
        columns = {name: x.reshape(len(x), -1) for name, x in params.items()}
        # The formulas get standardised features, and a last layer that gives the targets' own units.
        first, last = twin.layers[0], twin.layers[-1]
        A0 = X if first._input_scale is None else (X - first._input_mean.data) / first._input_scale.data
        scale, mean = 1, 0
        if last._output_scale is not None:
            scale, mean = last._output_scale.data[:, None], last._output_mean.data[:, None]
        W, b = f"W{depth}", f"b{depth}"
        columns |= {W: scale * columns[W], b: scale * columns[b] + mean}
        grads = hand.backward(columns, hand.forward(columns, A0.T, model.head, model.squash, activation), Y.T)
        grads |= {f"d{name}": scale * grads[f"d{name}"] for name in (W, b)}
        fused = () if model.squash else ("dP", f"dA{depth}")  # the stable losses start from the scores
        as_rows: dict[str, Any] = {"W": np.asarray, "b": np.ravel}
        return {
            name: as_rows.get(name[1], np.transpose)(g)
            for name, g in grads.items()
            if name not in ("dA0", *fused)
        }

    layers = enumerate(model.layers, 1)
    weights = {f"{kind}{l}": x for l, layer in layers for kind, x in (("W", layer.weight), ("b", layer.bias))}
    return compare(
        loss, by_hand, {name: np.array(x.numpy(), np.float64) for name, x in weights.items() if x is not None}
    )


def _targets(y: Array, model: nn.MLP, rows: int) -> Array:
    outputs = model.sizes[-1]
    if model.head == "softmax" and y.size == rows:
        return np.asarray(np.eye(outputs)[y.reshape(rows).astype(int)])
    return y.astype(np.float64).reshape(rows, outputs)
