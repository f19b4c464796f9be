"""`fit`: the epochs, and what happens between them."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.array.random import RandomStream
from tinygrad_mlp.autograd.array.recording import no_grad
from tinygrad_mlp.autograd.core.runner import switched
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.compiler import blas
from tinygrad_mlp.nn import MLP, Module
from tinygrad_mlp.nn.module import whole_number
from tinygrad_mlp.optim import Adam, Optimizer
from tinygrad_mlp.training.data import take_in
from tinygrad_mlp.training.examples import Examples
from tinygrad_mlp.training.history import History
from tinygrad_mlp.training.loop import Feed, Loop
from tinygrad_mlp.training.metrics import mean_loss, record, resolve_metrics
from tinygrad_mlp.training.objective import (
    Loss,
    Objective,
    forward_of,
    head_of,
    ignores_weightless_rows,
    is_built_in,
    objective_of,
    output_scale,
    resolve_loss,
)
from tinygrad_mlp.training.pairing import TRIAL_ROWS, pairing_shape, tape_of
from tinygrad_mlp.training.progress import Progress
from tinygrad_mlp.training.standardizing import standardize_model
from tinygrad_mlp.training.weights import Keeper

_USUAL_METRIC = {
    "softmax": ["accuracy"],
    "sigmoid": ["accuracy"],
    "linear": ["r2"],
    "poisson": ["r2"],
    None: [],
}
# What a model takes from its data before the first step, scales aside.
_LEARNED = ("columns", "target_columns", "classes", "_numbered", "_head", "_head_settled", "_start")


class DivergenceError(FloatingPointError, ValueError):
    """The loss or the weights stopped being finite. `history` holds the epochs before."""

    history: History


def fit(
    model: Module,
    X: Any,
    y: Any,
    epochs: int = 100,
    batch_size: int | None = 32,
    optimizer: Optimizer | None = None,
    loss: Loss | str | None = None,
    shuffle: bool = True,
    validation: Any = None,
    seed: int | None = None,
    progress: bool | None = None,
    *,
    lr: float | None = None,
    standardize: bool | None = None,
    sample_weight: Any = None,
    class_weight: Any = None,
    metrics: Any = None,
    schedule: Callable[[int], float] | None = None,
    early_stopping: int | None = None,
    callback: Callable[[int, History], object] | None = None,
    backend: str | None = None,
) -> History:
    """Train `model` on the rows of `X` and `y` in mini-batches, and leave it in `eval()` mode.

    X: a table, or a tuple of inputs for a model that takes several. Named columns are matched by name.
    batch_size: None for all rows at once.
    lr: the rate of the default optimiser, 1e-3 unless given.
    standardize: whether an MLP standardises `X` and regression targets; by default, a new one does if needed.
    optimizer: Adam unless given. It carries the run: given again, `fit` goes on where it stopped.
    loss: a function of `(outputs, y)` or the name of a built-in one; `model.loss(X, y)` unless given.
    validation: `(X, y)`, `(X, y, weights)`, a fraction of the rows to hold out, or an array of their numbers.
    seed: fixes the order of the rows and the dropout masks.
    progress: whether to show a bar; by default, on long runs in a terminal or notebook.
    class_weight: "balanced", a dict or Series by label, or one number for each class.
    metrics: "accuracy", "mae", "r2" or functions of `(outputs, y)`, in a list or dict.
    schedule: a function from the run's epoch to a factor on the learning rate.
    early_stopping: stop after this many epochs with no better validation loss, and keep the best weights.
    callback: called as `callback(epoch, history)` after each epoch; returning True stops the run.
    backend: "native", "numpy" or "eager"; the fastest installed unless given.

    >>> import tinygrad_mlp as tm
    >>> X, y = [[0, 0], [0, 1], [1, 0], [1, 1]], ["same", "differ", "differ", "same"]
    >>> model = tm.MLP([2, 8, 2], "tanh", seed=0)
    >>> history = fit(model, X, y, 200, optimizer=tm.optim.Adam(model.parameters(), lr=0.05), seed=0)
    >>> model.predict(X).tolist() == y
    True
    """
    epochs = whole_number(epochs, "epochs", least=0)
    batch_size = None if batch_size is None else whole_number(batch_size, "batch_size")
    seed = None if seed is None else whole_number(seed, "seed", least=0)
    optimizer, parameters = _optimizer_for(model, optimizer, lr)
    loss = resolve_loss(model, loss)
    if early_stopping and validation is None:
        raise ValueError("early_stopping watches the validation loss. Also pass validation=, such as 0.1.")
    dtype = parameters[0].dtype
    row_flops = 2 * sum(x.size for x in parameters)  # of the forward pass
    parts = model.find(object).values()
    modules = [model, *(x for x in parts if isinstance(x, Module))]
    streams = [x for x in parts if isinstance(x, RandomStream)]
    set_training = _mode_switch(modules)
    rewind, undo = _undoing(modules, streams, set_training)
    set_training(False)  # trying the model out must not move its statistics
    try:
        with blas.asleep(row_flops * max(TRIAL_ROWS), backend):
            task, training, held_out = take_in(
                model, loss, dtype, X, y, sample_weight, class_weight, validation, dense=bool(standardize)
            )
            batch_size = batch_size or len(training.rows)
            if isinstance(model, MLP) and (task.head or not optimizer.epoch):  # a run keeps its head
                model._settle_head(task.head)  # if that is None, trying the loss out may yet settle it
            history = History(optimizer, standardized=standardize_model(model, training, standardize))
            row_shape = pairing_shape(model, loss, training)
            objective = objective_of(model, loss, training.labels, row_shape)
            idle = _idle_parameters(model, optimizer, objective, training, batch_size)
        head = _settled_head(model, loss, training)
        meaning = task.head or head, isinstance(model, MLP) and head is None
        training_metrics = resolve_metrics(() if metrics is None else metrics, *meaning)
        held_out_metrics = resolve_metrics(_USUAL_METRIC[task.head] if metrics is None else metrics, *meaning)
        keeper = Keeper(model, parameters, early_stopping)
        table = training.tables[0]
        backend = "eager" if table.sparse else backend  # sparse products are SciPy's, and do not compile
        made_of = optimizer, loss, training.labels, output_scale(model), *idle
        name = f"fit {backend} {row_shape} {task.head}"
        loop = _kept(
            model, name, made_of, lambda: Loop(objective, optimizer, idle, backend, is_built_in(model, loss))
        )
    except BaseException:
        undo()
        raise
    rewind()
    _seed_run(streams, optimizer, seed)
    if epochs and isinstance(model, MLP):
        model._start = None  # which saves a later call from finding out that the weights have moved
    may_pad = backend != "eager" and table.dtype == dtype and ignores_weightless_rows(model, loss)
    feed, forward = Feed(training, batch_size, may_pad), forward_of(model)
    bar = Progress(progress, epochs, len(training.rows), history)
    scored = len(training.rows) * bool(training_metrics) + (0 if held_out is None else 2 * len(held_out.rows))
    refused = False
    try:
        for epoch in range(epochs):
            set_training(True)
            factor = None if schedule is None else _factor(schedule, optimizer.epoch, first=not epoch)
            value = _train_epoch(loop, feed, optimizer, shuffle, factor, bar)
            if not (math.isfinite(value) and keeper.keep_if_finite()):
                keeper.restore_last()
                optimizer.reset()
                raise _diverged(history)
            optimizer.epoch += 1
            history.loss.append(value)
            set_training(False)
            if scored:
                with no_grad(), blas.asleep(row_flops * scored, backend):
                    record(history.metrics, training_metrics, forward, training)
                    if held_out is not None:
                        history.val_loss.append(mean_loss(loop.objective, held_out))
                        record(history.val_metrics, held_out_metrics, forward, held_out)
            stop = keeper.has_stalled(history)
            if callback is not None:
                answer = callback(epoch, history)
                stop |= isinstance(answer, bool | np.bool) and bool(answer)
            if stop:
                break
    except Exception:
        refused = not history.loss
        raise
    finally:
        bar.close()
        set_training(False)
        optimizer.zero_grad()
        keeper.restore_best()
        if refused:
            keeper.restore_last()
            undo()
    return history


def _optimizer_for(
    model: Module, optimizer: Optimizer | None, lr: float | None
) -> tuple[Optimizer, list[Tensor]]:
    """The optimiser, and the model's parameters with its own. The first of them sets the data's dtype."""
    if not isinstance(model, Module):
        raise TypeError(f"fit trains a tm.nn.Module, not {type(model).__name__}.")
    if not isinstance(optimizer, Optimizer | None):
        raise TypeError(
            f"optimizer must be one such as tm.optim.Adam(model.parameters()), not {optimizer!r}."
        )
    if optimizer is not None and lr is not None:
        raise ValueError("lr= is for the default optimiser. With your own, set optimizer.lr.")
    own = model.parameters()
    trained_first = sorted(own, key=lambda x: not x.requires_grad)
    parameters = list(dict.fromkeys([*trained_first, *(() if optimizer is None else optimizer.params)]))
    if not any(x.requires_grad for x in parameters):
        raise ValueError("The model has nothing to train: no Tensor in it has requires_grad=True.")
    optimizer = Adam(own, 1e-3 if lr is None else lr) if optimizer is None else optimizer
    optimizer.zero_grad()
    return optimizer, parameters


def _settled_head(model: Module, loss: Loss | None, examples: Examples) -> str | None:
    if not (isinstance(model, MLP) and model._head_settled):
        return None
    by_default = not model._head_given and (loss is None or head_of(model, loss) is None)
    if by_default and model.head == "sigmoid" and ((examples.y > 0) & (examples.y < 1)).any():
        raise ValueError(
            "y holds values between 0 and 1. Make the MLP with head='linear' to predict such values, "
            "or with head='sigmoid' if they are the probabilities of a class."
        )
    return model.head


def _idle_parameters(
    model: Module, optimizer: Optimizer, objective: Objective, examples: Examples, batch_size: int
) -> list[Tensor]:
    """The parameters that get a gradient which nobody uses, provided that this is what the user meant."""
    paths, held = {x: path for path, x in model.named_parameters()}, set(optimizer.params)
    stray = held - paths.keys()
    if stray:  # a Tensor outside the model belongs to the run if the loss uses it
        X, y, _ = examples.take(examples.rows[:batch_size])
        stray -= {node.owner() for node in tape_of(objective, X, y) if node.owner is not None}
    if not any(x.requires_grad for x in held - stray):
        raise ValueError(
            "The optimiser holds none of this model's parameters. Make it from model.parameters()."
        )
    idle = [x for x in paths if x.requires_grad and x not in held]
    # An optimiser may be made for a part of the model, but the model must not have changed under it.
    last, last_idle = model._cache().get("idle", (None, ()))
    if idle and (stray or (last is optimizer and not set(idle) <= set(last_idle))):
        raise ValueError(
            f"The optimiser does not hold {[paths[x] for x in idle]}, as after a change of layers. "
            "Make a new one from model.parameters(), or freeze() what is not to be trained."
        )
    model._cache()["idle"] = optimizer, idle
    return idle


def _kept(model: Module, name: str, made_of: tuple[Any, ...], make: Callable[[], Loop]) -> Loop:
    """The model's last loop if it is made of the same objects, so that a second call compiles nothing."""
    kept, loop = model._cache().get(name, ((), None))
    if list(map(id, made_of)) != list(map(id, kept)):
        loop = make()
        model._cache()[name] = made_of, loop
    return loop  # type: ignore[no-any-return]


def _mode_switch(modules: list[Module]) -> Callable[[bool], None]:
    """`model.train`, without searching the model again at every epoch."""
    overriding = [module for module in modules if type(module).train is not Module.train]

    def set_training(training: bool) -> None:
        for module in modules:
            module.training = training
        for module in reversed(overriding):  # the outermost has the last word
            module.train(training)

    return set_training


def _undoing(
    modules: list[Module], streams: list[RandomStream], set_training: Callable[[bool], None]
) -> tuple[Callable[[], None], Callable[[], None]]:
    """One function that puts back the random streams as they are now, and one that undoes all preparing."""
    model = modules[0]
    places = [(module, name) for module in modules for name in module._scale_names]
    places += [(model, name) for name in _LEARNED if hasattr(model, name)]
    learned = [(owner, name, getattr(owner, name)) for owner, name in places]
    states = [(stream, stream.state.numpy()) for stream in streams]
    was_training = model.training

    def rewind() -> None:
        for stream, state in states:
            stream.state.data = state

    def undo() -> None:
        rewind()
        set_training(was_training)
        for owner, name, value in learned:
            if getattr(owner, name) is not value:
                setattr(owner, name, value)

    return rewind, undo


def _seed_run(streams: list[RandomStream], optimizer: Optimizer, seed: int | None) -> None:
    """Start the run's random numbers, unless this call carries on a run with the same seed."""
    if seed is not None and seed != optimizer.seed:
        optimizer.seed = seed
        for position, stream in enumerate(streams):
            stream.state.data = RandomStream([seed, position, 1]).state.data
    elif optimizer.seed is None:
        optimizer.seed = int(np.random.default_rng().integers(2**63))


def _factor(schedule: Callable[[int], float], epoch: int, first: bool) -> float:
    factor = schedule(epoch)
    if factor or not epoch or schedule(epoch + 1):
        return factor
    reason = (
        "The schedule has run out: its factor on the rate is 0, and nothing more is learned. It counts all "
        "epochs that the optimiser has run, in earlier calls too."
    )
    if first:
        raise ValueError(
            f"{reason} This one has run {epoch}. Make the schedule as long as the whole run, "
            "or start it again with a new optimiser or optimizer.epoch = 0."
        )
    warnings.warn(reason, stacklevel=3)
    return factor


def _train_epoch(
    loop: Loop, feed: Feed, optimizer: Optimizer, shuffle: bool, factor: float | None, bar: Progress
) -> float:
    order = feed.examples.rows
    if shuffle:
        order = np.random.default_rng([optimizer.seed or 0, optimizer.epoch]).permutation(order)
    lr = optimizer.lr
    try:
        if factor is not None:
            optimizer.lr = lr * factor
        with switched(recording=True), np.errstate(all="ignore"):
            return loop.epoch(feed, order, bar.advance)
    finally:
        if factor is not None:
            optimizer.lr = lr


def _diverged(history: History) -> DivergenceError:
    error = DivergenceError(
        f"Training diverged in epoch {len(history.loss)} (counted from 0): the loss or the weights are "
        "non-finite. The model keeps its last finite weights. Lower the learning rate from "
        f"{history.optimizer.lr:g}, scale the features and targets to about 1, or clip the gradients."
    )
    error.history = history
    return error
