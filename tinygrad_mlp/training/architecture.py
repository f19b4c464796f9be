"""Built-in models as plain data, and back. Nothing in the data is run, and none of its sizes is allocated."""

from collections.abc import Mapping
from typing import Any

from tinygrad_mlp.autograd.tensor import Tensor
from tinygrad_mlp.nn import ACTIVATIONS, MLP, Dropout, LayerNorm, Linear, Module, Sequential
from tinygrad_mlp.nn.activations import label, name_of
from tinygrad_mlp.nn.inputs import Array

_BUILT_IN = (MLP, Sequential, Linear, LayerNorm, Dropout)


class CustomCode(Exception):
    """Names a part of the model that only the user's code can build."""


def describe(model: Module) -> Any:
    """The model as JSON data. A parameter is its path; a module that was met before is its number."""
    paths = {x: path for path, x in model.named_parameters()}
    unmet, numbers = set(paths), dict[int, int]()

    def visit(part: Any) -> Any:
        if (name := name_of(part)) is not None:
            return name
        if type(part) not in _BUILT_IN:
            raise CustomCode(type(part).__name__ if isinstance(part, Module) else label(part))
        if id(part) in numbers:
            return numbers[id(part)]
        numbers[id(part)] = len(numbers)
        entry = {"type": type(part).__name__, **({} if type(part) is Sequential else part.settings())}
        if type(part) is MLP:
            entry["activation"] = name_of(part.activation)
            if entry["activation"] is None:
                raise CustomCode(label(part.activation))
        if type(part) in (MLP, Sequential):
            entry["layers"] = [visit(layer) for layer in part.layers]
        elif type(part) is not Dropout:
            entry["parameters"] = [paths[x] for x in (part.weight, part.bias) if x is not None]
            unmet.difference_update((part.weight, part.bias))
        return entry

    description = visit(model)
    if unmet:
        raise CustomCode(", ".join(sorted(paths[x] for x in unmet)))
    return description


def build(description: Any, arrays: Mapping[str, Array]) -> Module:
    """The model that `describe` saw, holding `arrays` as its parameters."""
    tensors: dict[str, Tensor] = {}
    modules: list[Any] = []

    def visit(entry: Any) -> Any:
        if not isinstance(entry, dict):
            return ACTIVATIONS[entry] if isinstance(entry, str) else modules[entry]
        module = _smallest(entry)
        modules.append(module)
        if "layers" in entry:
            module.layers = [visit(layer) for layer in entry["layers"]]
        for attribute, path in zip(("weight", "bias"), entry.get("parameters", ()), strict=False):
            if path not in tensors:
                tensors[path] = Tensor(arrays[path], requires_grad=True)
            setattr(module, attribute, tensors[path])
        return module

    model: Module = visit(description)
    if describe(model) != description:
        raise ValueError("its architecture does not match its weights")
    return model


def _smallest(entry: Mapping[str, Any]) -> Any:
    """A module of the entry's kind and settings, with token sizes."""
    match entry["type"]:
        case "MLP":
            return MLP([1, 2], entry["activation"], entry["head"], entry["squash"], entry["dropout"])
        case "Sequential":
            return Sequential()
        case "Linear":
            return Linear(1, 1, entry["bias"])
        case "LayerNorm":
            return LayerNorm(1, entry["eps"])
        case "Dropout":
            return Dropout(entry["p"])
    raise ValueError(f"it holds the unknown layer {entry['type']!r}")
