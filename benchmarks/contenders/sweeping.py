"""Many small fits, written as users write them."""

import itertools
import multiprocessing
import warnings
from typing import Any

import joblib
import numpy as np

import tinygrad_mlp as tm
from benchmarks.sweep import EPOCHS, SETTINGS, folds
from benchmarks.worker import Trial
from benchmarks.workloads import Workload


def _held_out_loss(w: Workload, data: Any, weights: Any, lr: float, decay: float, fold: Any) -> float:
    (X, y), (rows, held) = data, fold
    model = tm.MLP(w.layers, w.activation, "softmax")
    for parameter, values in zip(model.parameters(), weights, strict=True):
        parameter.data = values.T
    optimizer = tm.optim.Adam(model.parameters(), lr, weight_decay=decay)
    tm.fit(model, X[rows], y[rows], EPOCHS, w.batch, optimizer, seed=0)
    return model.loss(X[held], y[held]).item()


def sweep(w: Workload, backend: str) -> Trial:
    given, jobs = (w, w.data(), w.weights()), list(itertools.product(SETTINGS, folds(w.rows)))

    multiprocessing.current_process().daemon = False  # or joblib would start no processes here

    def run() -> Any:
        parallel = joblib.Parallel(-1, backend)
        return parallel(joblib.delayed(_held_out_loss)(*given, *setting, fold) for setting, fold in jobs)

    return Trial(run)


def one_fit(w: Workload) -> Trial:
    (X, y), rates = w.data(), itertools.cycle(lr for lr, _ in SETTINGS)
    return Trial(lambda: tm.fit(tm.MLP(w.layers, w.activation), X, y, EPOCHS, w.batch, lr=next(rates)).loss)


def one_estimator(w: Workload) -> Trial:
    from sklearn.exceptions import ConvergenceWarning

    from tinygrad_mlp.sklearn import MLPClassifier

    warnings.simplefilter("ignore", ConvergenceWarning)  # the number of epochs is fixed on purpose
    (X, y), settings = w.data(), itertools.cycle(SETTINGS)
    fixed = {"batch_size": w.batch, "max_iter": EPOCHS, "n_iter_no_change": EPOCHS}

    def fit() -> Any:
        lr, alpha = next(settings)
        classifier = MLPClassifier(w.layers[1:-1], w.activation, learning_rate_init=lr, alpha=alpha, **fixed)
        return classifier.fit(X, y).loss_curve_

    return Trial(fit)


def one_training(w: Workload) -> Trial:
    """As many steps as a fit takes, in one compiled loop on one batch."""
    model, batch = tm.MLP(w.layers, w.activation, "softmax"), w.minibatches()[0]
    optimizer, start = tm.optim.Adam(model.parameters()), model.state_dict()

    @tm.jit
    def step(X: Any, y: Any) -> None:
        model.loss(X, y).backward()
        optimizer.step()
        optimizer.zero_grad()

    def train() -> Any:
        step.repeat(EPOCHS * w.steps_per_epoch, *batch)
        return np.zeros(())

    return Trial(train, reset=lambda: model.load_state_dict(start))
