"""An estimator's parameters, fitted attributes and run as JSON data and arrays, for `tm.save`."""

import dataclasses
import importlib
from collections import Counter
from typing import Any

import numpy as np

from tinygrad_mlp import nn, optim
from tinygrad_mlp.nn.activations import name_of
from tinygrad_mlp.nn.inputs import Array
from tinygrad_mlp.sklearn.solvers import Stochastic
from tinygrad_mlp.training.weights import EarlyStopping

_KINDS = ("MLPClassifier", "MLPRegressor")
_IN_THE_MODEL = ("model_", "coefs_", "intercepts_")
_RUN = ("_split_state", "_seed", "_settings", "_steps", "_last", "_early", "_stopping")


def described(estimator: Any) -> tuple[nn.MLP, optim.Optimizer | None, Any, dict[str, Array]]:
    """The model, the optimiser, and the rest as data and as the arrays that the data name."""
    kind, model, arrays = type(estimator), estimator._fitted_model(), dict[str, Array]()
    if kind.__name__ not in _KINDS or not kind.__module__.startswith("tinygrad_mlp."):
        raise TypeError(
            f"Files hold no code, so they cannot hold a {kind.__name__}. Save its model_ instead."
        )
    estimator._configure()
    fitted = {k: v for k, v in vars(estimator).items() if _is_fitted_attribute(k) and k not in _IN_THE_MODEL}
    parameters, run = estimator.get_params(deep=False), estimator._run
    parameters["activation"] = name_of(estimator.activation) or estimator.activation
    parts = {"parameters": parameters, "fitted": fitted, "run": {k: getattr(run, k) for k in _RUN if run}}
    entry = {part: {k: _as_data(v, k, arrays) for k, v in items.items()} for part, items in parts.items()}
    return model, run and run._optimizer, {"type": kind.__name__, **entry}, arrays


def restored(model: nn.MLP, optimizer: optim.Optimizer | None, entry: Any, arrays: dict[str, Array]) -> Any:
    parameters, fitted, run = (
        {k: _from_data(v, arrays) for k, v in entry[part].items()} for part in ("parameters", "fitted", "run")
    )
    if entry["type"] not in _KINDS or not all(map(_is_fitted_attribute, fitted)):
        raise ValueError(f"it holds the unknown estimator {entry['type']!r}")
    estimator = getattr(importlib.import_module("tinygrad_mlp.sklearn"), entry["type"])(**parameters)
    if run:
        estimator._run = Stochastic(estimator, np.random.RandomState(0))
        vars(estimator._run).update({name: run[name] for name in _RUN}, _optimizer=optimizer)
        estimator._run._steps = Counter(run["_steps"])
    vars(estimator).update(fitted, model_=model)
    estimator._show_weights()
    return estimator


def _is_fitted_attribute(name: str) -> bool:
    return (name.endswith("_") and not name.startswith("_")) or name in ("_sparse_y", "_random_state")


def _as_data(value: Any, name: str, arrays: dict[str, Array]) -> Any:
    """Numbers, strings and None as they are, and anything else as `[its kind, its parts]`."""

    def each(parts: Any) -> list[Any]:
        return [_as_data(part, name, arrays) for part in parts]

    match value:
        case None | str() | int() | float() | np.number() | np.bool():
            return value
        case np.ndarray() if value.dtype.kind in "fiub":
            arrays[key := str(len(arrays))] = value
            return ["array", [key]]
        case np.ndarray():
            return ["objects" if value.dtype == object else "strings", each(value.tolist())]
        case list() | tuple() | range():
            return ["list" if isinstance(value, list) else "tuple", each(value)]
        case np.random.RandomState():
            return ["random", each(value.get_state())]
        case EarlyStopping():
            return ["stopping", each(dataclasses.astuple(value))]
        case _ if hasattr(value, "items"):
            return ["dict", each(value.items())]
    raise ValueError(
        f"Files hold no code, and the estimator's {name} is {value!r:.80}. Save its model_ instead."
    )


def _from_data(data: Any, arrays: dict[str, Array]) -> Any:
    if not isinstance(data, list):
        return data
    kind, parts = data[0], [_from_data(part, arrays) for part in data[1]]
    match kind:
        case "array":
            return arrays[parts[0]]
        case "objects" | "strings":
            return np.array(parts, object if kind == "objects" else str)
        case "random":
            generator = np.random.RandomState(0)
            generator.set_state(tuple(parts))
            return generator
        case "stopping":
            return EarlyStopping(*parts)
    return {"list": list, "tuple": tuple, "dict": dict}[kind](parts)
