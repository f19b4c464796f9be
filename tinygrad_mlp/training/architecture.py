"""Built-in models as plain data, and back. Nothing in the data is run, and none of its sizes is allocated."""

from collections.abc import Container, Iterator, Mapping
from typing import Any

from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.ops.links import root_of
from tinygrad_mlp.nn import (
    ACTIVATIONS,
    MLP,
    BatchNorm,
    Dropout,
    Embedding,
    LayerNorm,
    Linear,
    Module,
    Sequential,
)
from tinygrad_mlp.nn.activations import label, name_of
from tinygrad_mlp.nn.inputs import Array
from tinygrad_mlp.nn.mlp import usual_head

_BUILT_IN = (MLP, Sequential, Linear, LayerNorm, BatchNorm, Embedding, Dropout)
_UNKNOWN = "unknown"  # in place of a head that nothing has settled


class CustomCode(Exception):
    """Names a part of the model that only the user's code can build."""


def describe(model: Module) -> Any:
    """The model as JSON data. A parameter is its path; a module that was met before is its number."""
    paths = {x: path for path, x in model.named_parameters()}
    unmet, numbers, faults = set(paths), dict[int, int](), list[str]()

    def visit(part: Any) -> Any:
        if (name := name_of(part)) is not None:
            return name
        if type(part) not in _BUILT_IN:
            raise CustomCode(type(part).__name__ if isinstance(part, Module) else label(part))
        if id(part) in numbers:
            return numbers[id(part)]
        numbers[id(part)] = len(numbers)
        faults.extend(_faults(part, paths))
        entry = {"type": type(part).__name__, **({} if type(part) is Sequential else part.settings())}
        if type(part) is MLP:
            entry["activation"] = name_of(part.activation)
            if entry["activation"] is None:
                raise CustomCode(label(part.activation))
            if type(part.dropout) not in (Dropout, type(None)):
                raise CustomCode(label(part.dropout))
        if type(part) in (MLP, Sequential):
            entry["layers"] = [visit(layer) for layer in part.layers]
        elif type(part) is not Dropout:
            own = [x for x in _weights(part).values() if isinstance(x, Tensor) and x in paths]
            entry["parameters"] = [paths[x] for x in own]
            unmet.difference_update(own)
        return entry

    description = visit(model)
    if unmet:
        raise CustomCode(", ".join(sorted(paths[x] for x in unmet)))
    if faults:
        raise ValueError(
            f"This model would load as another one: {faults[0]}, which a file cannot hold. Write that as the "
            "forward of a Module of your own, which tm.load(path, into=model) can fill."
        )
    return description


def _weights(layer: Module) -> dict[str, Any]:
    return {name: x for name in ("weight", "bias") if (x := getattr(layer, name, None)) is not None}


def _faults(part: Module, parameters: Container[Tensor]) -> Iterator[str]:
    """What was done to a built-in module that building it again would not do."""
    kind = type(part).__name__
    for name in vars(part):
        if callable(getattr(type(part), name, None)):
            yield f"its {kind}'s {name} was replaced"
    for name, x in _weights(part).items():
        if not (isinstance(x, Tensor) and x in parameters and root_of(x) is x):
            yield f"its {kind}'s {name} is made from another Tensor, or is an array"


def traits(model: Module) -> dict[str, dict[str, Any]]:
    """By path, what decides the outputs of each built-in module besides its weights."""
    found: dict[str, dict[str, Any]] = {}
    for path, module in {"": model, **model.find(Module)}.items():
        if isinstance(module, MLP):
            found[path] = {"activation": _name(module.activation), "squash": module.squash}
            found[path]["head"] = module.head if module._head_settled else _UNKNOWN
            found[path]["head_is_guess"] = not module._head_given
            found[path]["is_new"] = module._is_new()
        elif isinstance(module, Sequential):
            found[path] = {"layers": [_name(layer) for layer in module.layers]}
        elif isinstance(module, LayerNorm | BatchNorm):
            found[path] = {"eps": module.eps}
    return found


def _name(function: Any) -> str:
    return name_of(function) or getattr(function, "__name__", type(function).__name__)


def require_traits(model: Module, saved: Mapping[str, Mapping[str, Any]]) -> None:
    """Refuse a model in which the saved weights would mean something else."""
    for path, own in traits(model).items():
        for key, value in saved.get(path, {}).items():
            is_open = key == "head" and (own.get("head_is_guess") or value == _UNKNOWN)
            if key not in ("head_is_guess", "is_new") and not is_open and own.get(key) != value:
                raise ValueError(
                    f"{path or 'The model'} has {key}={own.get(key)!r} here and {value!r} in the file. "
                    "Build it as it was saved, or take the weights alone with "
                    "model.load_state_dict(tm.training.load_state_dict(path))."
                )


def restore_heads(model: Module, saved: Mapping[str, Mapping[str, Any]]) -> None:
    for path, module in {"": model, **model.find(Module)}.items():
        if isinstance(module, MLP) and path in saved:
            module._start = module._fingerprint() if saved[path].get("is_new") else None
            module._loaded, head = True, saved[path]["head"]
            if module.head == _UNKNOWN:  # as format 1 has it in the architecture
                module._head = usual_head(module.sizes[-1])
            module._settle_head(None if head == _UNKNOWN else head)
            if not saved[path]["head_is_guess"] and head != _UNKNOWN:
                module.head = head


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
        if isinstance(module, BatchNorm):
            module.running_mean, module.running_var = (
                module.weight.detach(),
                module.weight.detach(),
            )  # to be filled
        return module

    model: Module = visit(description)
    if describe(model) != description:
        raise ValueError("its architecture does not match its weights")
    return model


def _smallest(entry: Mapping[str, Any]) -> Any:
    """A module of the entry's kind and settings, with token sizes."""
    match entry["type"]:
        case "MLP":
            mlp = MLP([1, 2], entry["activation"], None, entry["squash"], entry["dropout"])
            mlp._head = entry["head"]  # `restore_heads` says whether it is settled
            return mlp
        case "Sequential":
            return Sequential()
        case "Linear":
            return Linear(1, 1, entry["bias"])
        case "LayerNorm":
            return LayerNorm(1, entry["eps"])
        case "BatchNorm":
            return BatchNorm(1, entry["eps"], entry["momentum"])
        case "Embedding":
            return Embedding(1, 1)
        case "Dropout":
            return Dropout(entry["p"])
    raise ValueError(f"it holds the unknown layer {entry['type']!r}")
