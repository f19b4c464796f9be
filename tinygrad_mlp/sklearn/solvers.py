"""scikit-learn's stochastic solvers: its stopping rules around `fit`."""

import math
import warnings
from collections import Counter
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split

from tinygrad_mlp import optim
from tinygrad_mlp.compiler import blas
from tinygrad_mlp.nn.activations import identity
from tinygrad_mlp.nn.inference import infer
from tinygrad_mlp.nn.inputs import Array
from tinygrad_mlp.nn.table import Table
from tinygrad_mlp.training import DivergenceError, History, fit
from tinygrad_mlp.training.data import Split
from tinygrad_mlp.training.weights import EarlyStopping, flatten, unflatten

_STEPS_WORTH_COMPILING = 200


class Stochastic:
    """One run of SGD or Adam, which warm starts and `partial_fit` carry on."""

    def __init__(self, estimator: Any, random_state: np.random.RandomState) -> None:
        self._split_state = random_state.get_state()
        self._seed = int(random_state.randint(2**31 - 1))
        self._settings: tuple[Any, ...] = ()
        self._optimizer: Any = None
        self._objective: Any = (), None
        self._steps: Counter[int] = Counter()  # taken by partial_fit, for each number of rows
        self._last: Array | None = None  # the weights that early stopping replaced by the best ones
        estimator.loss_curve_ = []
        self._watch(estimator)

    def _watch(self, e: Any) -> None:
        """Start the attributes that record progress, by the validation score or else by the loss."""
        self._early, self._stopping = e.early_stopping, EarlyStopping()
        e.best_loss_ = None if self._early else np.inf
        e.best_validation_score_ = -np.inf if self._early else None
        e.validation_scores_ = [] if self._early else None
        e.validation_loss_curve_ = []

    def run(self, e: Any, X: Any, y: Array, weights: Array | None, validation: Any, partial: bool) -> None:
        """Train the estimator `e` for `max_iter` epochs, or for one if `partial`."""
        if partial and e.early_stopping:
            raise ValueError("partial_fit does not support early_stopping=True. Use warm_start and fit.")
        if self._early != e.early_stopping:
            self._watch(e)
        rows, held_out = len(y), None
        if e.early_stopping and validation is None:
            training, held = validation = self._split(e, y)
            rows, held_out = len(training), (X, held, y[held], None if weights is None else weights[held])
        elif e.early_stopping:
            X_val, y_val, weights_val = validation
            held_out = X_val, np.arange(len(y_val)), y_val, weights_val
        batch_size = min(200, rows) if e.batch_size == "auto" else e.batch_size
        if batch_size > rows:
            warnings.warn(f"batch_size is larger than the {rows} training rows and is clipped.", stacklevel=4)
        if self._objective[0] != (
            settings := (e.loss, e.alpha)
        ):  # an equal one is kept: `fit` has compiled it
            self._objective = settings, e._objective(e.model_)
        parameters = e.model_.parameters()
        if self._last is not None and (flatten(parameters) == self._stopping.best).all():
            unflatten(parameters, self._last)
        e.n_iter_, self._converged = 0, False
        try:
            fit(
                e.model_,
                X,
                y,
                epochs=1 if partial else e.max_iter,
                batch_size=batch_size,
                optimizer=self._current_optimizer(e),
                loss=self._objective[1],
                shuffle=e.shuffle,
                validation=validation,
                seed=self._seed,
                progress=False,
                standardize=False,
                sample_weight=weights,
                callback=lambda _, history: self._end_epoch(e, history, rows, held_out),
                backend=e.backend or self._backend(rows, batch_size, partial),
            )
            if not (partial or self._converged):
                message = f"Maximum iterations ({e.max_iter}) reached before convergence. Raise max_iter."
                warnings.warn(message, ConvergenceWarning, stacklevel=4)
        except DivergenceError:
            if not e.early_stopping:
                raise
            e.validation_scores_.append(math.nan)
            message = (
                "Training diverged, so it ends on its best epoch. Lower learning_rate_init or scale the data."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=4)
        except KeyboardInterrupt:
            warnings.warn("Training interrupted by user.", stacklevel=4)
        if self._stopping.best is not None:
            self._last = flatten(parameters)
            unflatten(parameters, self._stopping.best)

    def _backend(self, rows: int, batch_size: int, partial: bool) -> str | None:
        """Streams come in chunks of any size, and a size is worth compiling for only once it keeps coming."""
        if not partial:
            return None
        self._steps[rows] += math.ceil(rows / batch_size)
        return "eager" if self._steps[rows] < _STEPS_WORTH_COMPILING else None

    def _split(self, e: Any, y: Array) -> Split:
        is_binary = e.model_.head == "sigmoid" and e.n_outputs_ == 1
        random_state = np.random.RandomState()
        random_state.set_state(self._split_state)
        training, held = train_test_split(
            np.arange(len(y)),
            test_size=e.validation_fraction,
            random_state=random_state,
            stratify=e.classes_[y.ravel().astype(int)] if is_binary else None,
        )
        if len(held) < 2:
            raise ValueError("The validation set is too small. Raise validation_fraction or give more rows.")
        return Split(np.sort(training) if e.shuffle else training, held)

    def _current_optimizer(self, e: Any) -> optim.Optimizer:
        """The run's optimiser, or a new one if its parameters were changed since the last call."""
        names = ("momentum", "nesterovs_momentum", "learning_rate", "beta_1", "beta_2", "epsilon")
        settings = e.solver, e.learning_rate_init, *(getattr(e, name) for name in names)
        if settings != self._settings:
            parameters, lr = e.model_.parameters(), e.learning_rate_init
            fresh: optim.Optimizer
            if e.solver == "sgd":
                fresh = optim.SGD(
                    parameters, lr, e.momentum, nesterov=e.nesterovs_momentum and e.momentum > 0
                )
            else:
                fresh = optim.Adam(parameters, lr, (e.beta_1, e.beta_2), e.epsilon, correct_eps=True)
            if self._optimizer is not None:
                fresh.seed, fresh.epoch = self._optimizer.seed, self._optimizer.epoch
            self._optimizer, self._settings = fresh, settings
        return self._optimizer  # type: ignore[no-any-return]

    def _end_epoch(self, e: Any, history: History, rows: int, held_out: Any) -> bool:
        e.n_iter_ += 1
        e.t_ += rows
        e.loss_ = history.loss[-1]
        e.loss_curve_.append(e.loss_)
        e.validation_loss_curve_.extend(history.val_loss[-1:])
        _say(e, f"Iteration {e.n_iter_}, loss = {e.loss_:.8f}")
        self._observe(e, held_out)
        policy = e.learning_rate if e.solver == "sgd" else "constant"
        if policy == "invscaling":
            self._set_rate(e.learning_rate_init / (e.t_ + 1) ** e.power_t)
        if self._stopping.stalled > e.n_iter_no_change:
            self._converged = policy != "adaptive" or self._optimizer.lr <= 1e-6
            if not self._converged:
                self._set_rate(self._optimizer.lr / 5)
                self._stopping.stalled = 0
            action = "Stopping." if self._converged else f"The learning rate is now {self._optimizer.lr:g}."
            _say(e, f"No gain of tol={e.tol:g} in {e.n_iter_no_change} epochs. {action}")
        return self._converged

    def _observe(self, e: Any, held_out: Any) -> None:
        if not e.early_stopping:
            self._stopping.observe(e.loss_, tol=e.tol)
            e.best_loss_ = self._stopping.lowest
            return
        X, rows, y, weights = held_out
        with blas.asleep(2 * len(rows) * sum(x.size for x in self._optimizer.params), e.backend):
            score = e._validation_score(_scores(e.model_, X, rows), y, weights)
        e.validation_scores_.append(score)
        _say(e, f"Validation score: {score:f}")
        self._stopping.observe(-score, flatten(self._optimizer.params), e.tol)
        e.best_validation_score_ = -self._stopping.lowest

    def _set_rate(self, lr: float) -> None:
        # scikit-learn's velocity holds each gradient at the rate of its day; ours is multiplied by today's.
        if lr > 0:
            ratio, state = self._optimizer.lr / lr, self._optimizer.state_dict()
            self._optimizer.load_state_dict(
                {k: v * ratio if "velocity" in k else v for k, v in state.items()}
            )
        self._optimizer.lr = lr


def _scores(model: Any, X: Any, rows: Array) -> Array:
    """The outputs for these rows, which are read a block at a time, as `X` may be a memory map."""
    table = Table(X, model.dtype, takes_sparse=True)
    blocks = np.array_split(rows, math.ceil(len(rows) / table.block_rows))
    return np.concatenate([infer(model, table.take(block), identity) for block in blocks])


def _say(e: Any, line: str) -> None:
    if e.verbose:
        print(line)
