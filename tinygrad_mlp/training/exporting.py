"""`export`: a model's prediction as an ONNX file."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.core.runner import switched
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.errors import require
from tinygrad_mlp.nn import MLP, BatchNorm, Dropout, LayerNorm, Linear, Module, Sequential
from tinygrad_mlp.nn.columns import by_name, names_of
from tinygrad_mlp.nn.inputs import Array, floats, numeric
from tinygrad_mlp.nn.mlp import REGRESSION
from tinygrad_mlp.nn.module import columns_of, input_count, target_columns_of
from tinygrad_mlp.training.objective import forward_of
from tinygrad_mlp.training.writing import File, replace_file


def export(model: Any, path: File, example: Any = None) -> None:
    """Write a Module or a fitted estimator as an ONNX file that takes any number of rows, in raw units.

    An MLP's output is its `predict_proba`, or `predict` for regression; another Module's is `model(X)` in
    `eval()` mode. The metadata `columns` and `classes` hold the names and labels as JSON.
    `example` is a row or more of `X`, for a model whose first layer does not tell its shape.
    """
    require("onnx", "onnx")
    from tinygrad_mlp.training.onnx import to_onnx

    model, output, function = _prediction(model)
    inputs = _inputs(model, example)
    modes = [(module, module.training) for module in (model, *model.find(Module).values())]
    model.eval()
    try:
        with switched(recording=False):
            proto = to_onnx(lambda *X: function(X[0] if len(X) == 1 else X), inputs, output)
    finally:
        for module, training in modes:
            module.training = training
    for key, value in _metadata(model, example).items():
        proto.metadata_props.add(key=key, value=json.dumps(value))
    replace_file(path, proto.SerializeToString())


def _prediction(model: Any) -> tuple[Module, str, Callable[[Any], Any]]:
    """The Module, the name of its output, and the function that gives it."""
    if isinstance(model, MLP):
        if model._known_head() in REGRESSION:
            return model, "predictions", model.predict
        return model, "probabilities", model.predict_proba
    if isinstance(model, Module):
        return model, "outputs", forward_of(model)
    if not hasattr(model, "_fitted_model"):
        raise TypeError(
            "export takes a Module or an estimator of tinygrad_mlp.sklearn, and then the path. "
            f"Got {type(model).__name__} first."
        )
    mlp, output = model._fitted_model(), "probabilities" if hasattr(model, "predict_proba") else "predictions"
    return mlp, output, lambda X: model._from_scores()(mlp(X))


def _inputs(model: Module, example: Any) -> list[Array]:
    """Rows of each input: floats in the model's dtype, and integers, which may be codes, as int64."""
    dtype = next((x.dtype for x in model.parameters()), None)
    if example is None:
        return [_drawn_rows(model)]
    parts, inputs = example if isinstance(example, tuple) else (example,), []
    for X, columns in zip(parts, columns_of(model, len(parts)), strict=True):
        X = X.numpy() if isinstance(X, Tensor) else numeric(by_name(X, columns, "example"), "example")
        if X.ndim < (2 if len(parts) == 1 else 1) or not len(X):
            raise ValueError(f"example needs a row or more, such as X[:1], and has shape {X.shape}.")
        are_codes = X.dtype.kind in "iu" and (len(parts) > 1 or _first_layer(model) is None)
        inputs.append(X.astype(np.int64) if are_codes else floats(X, dtype or X.dtype, "example"))
    return inputs


def _first_layer(model: Any) -> Linear | LayerNorm | BatchNorm | None:
    """The built-in layer that is sure to get the features, in the shape that they have."""
    if isinstance(model, Linear | LayerNorm | BatchNorm):
        return model
    if getattr(type(model), "forward", None) not in (MLP.forward, Sequential.forward):
        return None
    return _first_layer(next((layer for layer in model.layers if type(layer) is not Dropout), None))


def _drawn_rows(model: Module) -> Array:
    layer = _first_layer(model)
    if layer is None:
        raise ValueError(
            f"export cannot tell what inputs this {type(model).__name__} takes. Pass example=X[:1]."
        )
    X = np.random.default_rng(0).standard_normal((8, layer.weight.shape[-1]))
    if isinstance(layer, Linear) and layer._input_scale is not None:
        X = X * layer._input_scale.numpy() + layer._input_mean.numpy()
    return X.astype(layer.weight.dtype)


def _metadata(model: Module, example: Any) -> dict[str, Any]:
    columns, labels = columns_of(model, input_count(model)), model._labels()
    if not any(columns):
        columns = [names_of(X) for X in (example if isinstance(example, tuple) else [example])]
    if isinstance(model, MLP) and model.head in REGRESSION:
        labels = None
    entries = {
        "columns": any(columns) and (columns[0] if len(columns) == 1 else columns),
        "classes": labels is not None and labels.tolist(),
        "target_columns": target_columns_of(model),
    }
    return {key: value for key, value in entries.items() if value}
