"""Model files: one safetensors file, with everything but the arrays as JSON in its metadata."""

import base64
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np

from tinygrad_mlp import optim
from tinygrad_mlp.autograd.array.random import RandomStream
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.errors import require
from tinygrad_mlp.nn import Linear, Module
from tinygrad_mlp.nn.columns import Names
from tinygrad_mlp.nn.inputs import Array
from tinygrad_mlp.nn.module import columns_of, input_count, target_columns_of
from tinygrad_mlp.nn.state import as_state, buffers_in, scale_places, write_state
from tinygrad_mlp.training.architecture import (
    CustomCode,
    build,
    describe,
    require_traits,
    restore_heads,
    traits,
)
from tinygrad_mlp.training.writing import File, replace_file

FORMAT, VERSION = "tinygrad_mlp", 2
_OPTIMIZERS = {kind.__name__: kind for kind in (optim.SGD, optim.Adam, optim.AdamW)}
# Arrays that are not in the `state_dict` have these prefixes, which no attribute's path can start with.
_OPTIMIZER, _RANDOM, _ESTIMATOR, _EXACT = "/optimizer/", "/random/", "/estimator/", "/exact"
_MOST_EXACT_BYTES_IN_HEADER = 1 << 25  # safetensors allows a header 100 MB
_FAULTS = (LookupError, TypeError, ValueError, AttributeError, RecursionError)


class ModelFileError(ValueError):
    """A file that `load` cannot turn into a model."""


def save(model: Any, path: File, optimizer: optim.Optimizer | None = None) -> None:
    """Write a model or a fitted estimator, with its column names, labels and scales.

    With `optimizer`, its state and the random state go in too, so that a resumed run equals an unbroken one.
    An estimator brings its own. If saving fails, any older file stays as it was.
    """
    from safetensors.numpy import save as serialize

    if isinstance(model, Module):
        content, arrays = _contents(model, optimizer)
    elif hasattr(model, "_saved") and optimizer is None:
        model, optimizer, entry, own_arrays = model._saved()
        content, arrays = _contents(model, optimizer)
        content["estimator"] = entry
        arrays |= {_ESTIMATOR + key: value for key, value in own_arrays.items()}
    else:
        raise TypeError(
            "save takes a Module, or an estimator of tinygrad_mlp.sklearn without an optimiser, and then the "
            f"path. Got {type(model).__name__} first."
        )
    arrays = {key: np.asarray(x, x.dtype.newbyteorder("="), order="C") for key, x in arrays.items()}
    if exact := _fold_scales(model, arrays):
        packed = serialize(exact)
        if len(packed) <= _MOST_EXACT_BYTES_IN_HEADER:
            content["exact"] = base64.b64encode(packed).decode()
        else:
            arrays[_EXACT] = np.frombuffer(packed, np.uint8)
    text = json.dumps(content, default=np.generic.item)
    metadata = {"format": FORMAT, "version": str(VERSION), "content": text, "sha256": _checksum(text, arrays)}
    replace_file(path, serialize(arrays, metadata))


def _contents(model: Module, optimizer: optim.Optimizer | None) -> tuple[dict[str, Any], dict[str, Array]]:
    arrays = model.state_dict()
    content: dict[str, Any] = {
        "classes": None if (labels := model._labels()) is None else labels.tolist(),
        "classes_dtype": None if labels is None or labels.dtype.kind not in "fiub" else labels.dtype.name,
        "numbered": model._numbered,
        "columns": columns_of(model, input_count(model)),
        "target_columns": target_columns_of(model),
        "parameters": {
            p: {"name": x.name, "frozen": not x.requires_grad} for p, x in model.named_parameters()
        },
        "buffers": buffers_in(arrays),
        "modules": traits(model),
    }
    try:
        content["architecture"] = describe(model)
    except CustomCode as custom:
        content["custom"] = str(custom)
    if optimizer is not None:
        content["optimizer"] = _describe_optimizer(optimizer, model)
        arrays |= {_OPTIMIZER + key: value for key, value in optimizer.state_dict().items()}
        arrays |= {_RANDOM + key: stream.state.numpy() for key, stream in model.find(RandomStream).items()}
    return content, arrays


def _fold_scales(model: Module, arrays: dict[str, Array]) -> dict[str, Array]:
    """Leave in `arrays` plain layers in raw units, as other libraries read them. Gives what was there."""
    exact = {path: arrays.pop(path) for path in scale_places(model) if path in arrays}
    paths = {x: path for path, x in model.named_parameters()} if exact else {}
    for layer in (model, *model.find(Linear).values()):
        if isinstance(layer, Linear) and (layer._input_scale is not None or layer._output_scale is not None):
            for x, folded in zip((layer.weight, layer.bias), layer.in_raw_units(), strict=True):
                if x in paths:
                    exact.setdefault(paths[x], arrays[paths[x]])
                    arrays[paths[x]] = folded
    return exact


@overload
def load(path: File, *, into: Module | None = None, optimizer: Literal[False] = False) -> Any: ...
@overload
def load(
    path: File, *, into: Module | None = None, optimizer: Literal[True]
) -> tuple[Any, optim.Optimizer]: ...
def load(path: File, *, into: Module | None = None, optimizer: bool = False) -> Any:
    """What `save` wrote, in `eval()` mode; with `optimizer=True`, `(model, optimizer)`.

    No code from the file runs, so a model with code of its own is built by you and passed as `into`.
    """
    if not isinstance(optimizer, bool):
        raise TypeError("load makes the optimiser itself: model, optimizer = tm.load(path, optimizer=True).")
    if into is not None and not isinstance(into, Module):
        raise TypeError(f"into takes a model that you have built, not {into!r:.80}.")
    content, arrays = _read(path)
    if into is None and "custom" in content:
        raise ModelFileError(
            f"The model in {path} has custom code ({content['custom']}), and files hold no code. "
            "Build it, then call model.load_state_dict(tm.training.load_state_dict(path)), "
            "or tm.load(path, into=model), which also restores its class labels."
        )
    if optimizer and "optimizer" not in content:
        raise ModelFileError(f"{path} holds no optimiser. Write one with tm.save(model, path, optimizer).")
    with _describing(path):
        model = build(content["architecture"], arrays) if into is None else into
    # What does not fit the user's own model is no fault of the file's.
    with _describing(path, (LookupError, TypeError, AttributeError) if into is not None else _FAULTS):
        require_traits(model, content["modules"])
        write_state(model, _state(content, arrays))
    with _describing(path):
        _restore(model, content, arrays)
        if "estimator" in content and into is None and not optimizer:
            run = _build_optimizer(content["optimizer"], model, arrays) if "optimizer" in content else None
            saving = require("tinygrad_mlp.sklearn.saving", "sklearn")
            return saving.restored(model, run, content["estimator"], _under(_ESTIMATOR, arrays))
        return (model, _build_optimizer(content["optimizer"], model, arrays)) if optimizer else model


def load_state_dict(path: File) -> dict[str, Array]:
    """The parameters and buffers in a model file, as `Module.load_state_dict` takes them."""
    return _state(*_read(path))


@contextmanager
def _describing(path: File, faults: tuple[type[Exception], ...] = _FAULTS) -> Iterator[None]:
    try:
        yield
    except faults as error:
        raise ModelFileError(f"{path} does not describe a valid model: {error}") from error


def _state(content: Mapping[str, Any], arrays: Mapping[str, Array]) -> dict[str, Array]:
    own = {
        key: value for key, value in arrays.items() if not key.startswith((_OPTIMIZER, _RANDOM, _ESTIMATOR))
    }
    return as_state(own, content["buffers"])


def _restore(model: Module, content: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
    model.eval()
    restore_heads(model, content["modules"])
    classes, columns = content["classes"], [names and Names(names) for names in content["columns"]]
    if classes is not None or model._labels() is not None:
        model.classes = None if classes is None else np.array(classes, content["classes_dtype"])
    if any(columns) or any(columns_of(model, input_count(model))):
        model.columns = columns[0] if len(columns) == 1 else tuple(columns)
    if (names := content["target_columns"]) or target_columns_of(model):
        model.target_columns = names and Names(names)
    model._numbered = content["numbered"]
    for path, x in model.named_parameters():
        entry = content["parameters"].get(path, {"name": x.name, "frozen": True})
        x.name, x.requires_grad = entry["name"], not entry["frozen"]
    for path, stream in model.find(RandomStream).items():
        if _RANDOM + path in arrays:
            stream.state.data = arrays[_RANDOM + path]


def _describe_optimizer(optimizer: optim.Optimizer, model: Module) -> dict[str, Any]:
    paths = {x: path for path, x in model.find(Tensor).items()}
    if type(optimizer) not in _OPTIMIZERS.values():
        raise TypeError(f"Files hold no code, so the optimiser must be one of {list(_OPTIMIZERS)}.")
    if not all(x in paths for x in optimizer.params):
        raise ValueError(
            "The optimiser trains Tensors that are not in this model, so the file could not resume it."
        )
    return {
        "type": type(optimizer).__name__,
        "parameters": [paths[x] for x in optimizer.params],
        "settings": optimizer.settings(),
        "groups": optimizer._groups,
        "seed": optimizer.seed,
        "epoch": optimizer.epoch,
    }


def _build_optimizer(entry: Mapping[str, Any], model: Module, arrays: Mapping[str, Array]) -> optim.Optimizer:
    tensors = model.find(Tensor)
    built: optim.Optimizer = _OPTIMIZERS[entry["type"]](
        [tensors[p] for p in entry["parameters"]], **entry["settings"]
    )
    built.load_state_dict(_under(_OPTIMIZER, arrays))
    if "groups" in entry:  # format 1 had none
        built._groups = tuple((ratio, decay) for ratio, decay in entry["groups"])
    built.seed, built.epoch = entry["seed"], entry["epoch"]
    return built


def _under(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {key.removeprefix(prefix): value for key, value in arrays.items() if key.startswith(prefix)}


def _checksum(text: str, arrays: Mapping[str, Array]) -> str:
    digest = hashlib.sha256(text.encode())
    for key, array in sorted(arrays.items()):
        digest.update(json.dumps([key, array.dtype.name, array.shape]).encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def _read(path: File) -> tuple[dict[str, Any], dict[str, Array]]:
    from safetensors import SafetensorError, safe_open
    from safetensors.numpy import load as deserialize

    Path(path).open("rb").close()  # for the usual errors about a missing file or a directory
    try:
        # Opening compares every size in the header with the file's, before any array is made.
        with safe_open(os.fspath(path), "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ModelFileError(f"{path} is a safetensors file, but not one that tm.save wrote.")
            if metadata.get("version") not in ("1", "2"):
                raise ModelFileError(
                    f"{path} has format version {metadata.get('version')}, and this release reads "
                    f"versions 1 to {VERSION}. Upgrade tinygrad_mlp to load a newer file."
                )
            arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except ModelFileError:
        raise
    except (SafetensorError, *_FAULTS) as error:  # the others are NumPy's, for a dtype or shape that it lacks
        raise ModelFileError(f"{path} is truncated, corrupted or not a model file ({error}).") from error
    text = metadata.get("content", "")
    if metadata.get("sha256") != _checksum(text, arrays):
        raise ModelFileError(f"{path} is corrupted: its contents do not match its checksum.")
    with _describing(path, (SafetensorError, *_FAULTS)):
        content = dict(json.loads(text))
        if metadata["version"] == "1":  # which knew no names, and no labels but strings
            content |= {"columns": [None], "target_columns": None, "classes_dtype": None}
            content["numbered"] = content["classes"] is None
        elif "exact" in content or _EXACT in arrays:
            packed = arrays.pop(_EXACT).tobytes() if _EXACT in arrays else base64.b64decode(content["exact"])
            arrays |= deserialize(packed)
        return content, arrays
