"""Model files: one safetensors file, with everything but the arrays as JSON in its metadata."""

import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np

from tinygrad_mlp import optim
from tinygrad_mlp.autograd.array.random import RandomStream
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.nn import Module
from tinygrad_mlp.nn.inputs import Array
from tinygrad_mlp.nn.module import labels_of
from tinygrad_mlp.nn.state import as_state, buffers_in, write_state
from tinygrad_mlp.training.architecture import (
    CustomCode,
    build,
    describe,
    require_traits,
    restore_heads,
    traits,
)

FORMAT, VERSION = "tinygrad_mlp", 1
_OPTIMIZERS = {kind.__name__: kind for kind in (optim.SGD, optim.Adam, optim.AdamW)}
# Arrays that are not in the `state_dict` have these prefixes, which no attribute's path can start with.
_OPTIMIZER, _RANDOM = "/optimizer/", "/random/"
_FAULTS = (LookupError, TypeError, ValueError, AttributeError, RecursionError)

File = str | os.PathLike[str]


class ModelFileError(ValueError):
    """A file that `load` cannot turn into a model."""


def save(model: Module, path: File, optimizer: optim.Optimizer | None = None) -> None:
    """Write the architecture, state and class labels. If this fails, any older file stays as it was.

    With `optimizer`, its state and the random state go in too, so that a resumed run equals an unbroken one.
    """
    from safetensors.numpy import save as serialize

    if not isinstance(model, Module):
        raise TypeError(f"save takes the model first and the path second. Got {type(model).__name__} first.")
    arrays = model.state_dict()
    content: dict[str, Any] = {
        "classes": None if (labels := labels_of(model)) is None else labels.tolist(),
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
    arrays = {key: np.asarray(value, order="C") for key, value in arrays.items()}
    text = json.dumps(content, default=np.generic.item)
    metadata = {"format": FORMAT, "version": str(VERSION), "content": text, "sha256": _checksum(text, arrays)}
    _replace(Path(path).resolve(), serialize(arrays, metadata))


@overload
def load(path: File, *, into: Module | None = None, optimizer: Literal[False] = False) -> Any: ...
@overload
def load(
    path: File, *, into: Module | None = None, optimizer: Literal[True]
) -> tuple[Any, optim.Optimizer]: ...
def load(path: File, *, into: Module | None = None, optimizer: bool = False) -> Any:
    """The model that `save` wrote, in `eval()` mode; with `optimizer=True`, `(model, optimizer)`.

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
    own = {key: value for key, value in arrays.items() if not key.startswith((_OPTIMIZER, _RANDOM))}
    return as_state(own, content["buffers"])


def _restore(model: Module, content: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
    model.eval()
    restore_heads(model, content["modules"])
    if content["classes"] is not None or labels_of(model) is not None:
        model.classes = None if content["classes"] is None else np.array(content["classes"])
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
        "seed": optimizer.seed,
        "epoch": optimizer.epoch,
    }


def _build_optimizer(entry: Mapping[str, Any], model: Module, arrays: Mapping[str, Array]) -> optim.Optimizer:
    tensors = model.find(Tensor)
    built: optim.Optimizer = _OPTIMIZERS[entry["type"]](
        [tensors[p] for p in entry["parameters"]], **entry["settings"]
    )
    built.load_state_dict(
        {k.removeprefix(_OPTIMIZER): v for k, v in arrays.items() if k.startswith(_OPTIMIZER)}
    )
    built.seed, built.epoch = entry["seed"], entry["epoch"]
    return built


def _checksum(text: str, arrays: Mapping[str, Array]) -> str:
    digest = hashlib.sha256(text.encode())
    for key, array in sorted(arrays.items()):
        digest.update(json.dumps([key, array.dtype.name, array.shape]).encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def _read(path: File) -> tuple[dict[str, Any], dict[str, Array]]:
    from safetensors import SafetensorError, safe_open

    Path(path).open("rb").close()  # for the usual errors about a missing file or a directory
    try:
        # Opening compares every size in the header with the file's, before any array is made.
        with safe_open(os.fspath(path), "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ModelFileError(f"{path} is a safetensors file, but not one that tm.save wrote.")
            if metadata.get("version") != str(VERSION):
                raise ModelFileError(
                    f"{path} has format version {metadata.get('version')}, and this release reads "
                    f"version {VERSION}. Upgrade tinygrad_mlp to load a newer file."
                )
            arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except ModelFileError:
        raise
    except (SafetensorError, *_FAULTS) as error:  # the others are NumPy's, for a dtype or shape that it lacks
        raise ModelFileError(f"{path} is truncated, corrupted or not a model file ({error}).") from error
    text = metadata.get("content", "")
    if metadata.get("sha256") != _checksum(text, arrays):
        raise ModelFileError(f"{path} is corrupted: its contents do not match its checksum.")
    with _describing(path):
        return dict(json.loads(text)), arrays


def _replace(path: Path, data: bytes) -> None:
    """Write beside `path`, then swap the finished file in."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {path.name}: the folder {path.parent} does not exist.")
    draft = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
