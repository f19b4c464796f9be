"""`MLPClassifier` from either `module`, scikit-learn's or ours, driven by the same code."""

import importlib
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning

from benchmarks.fashion import read_fashion
from benchmarks.worker import Trial
from benchmarks.workloads import Workload

warnings.simplefilter("ignore", ConvergenceWarning)  # the number of epochs is fixed on purpose


def _classifier(module: str, epochs: int, **settings: Any) -> Any:
    estimator = importlib.import_module(module).MLPClassifier
    return estimator(max_iter=epochs, n_iter_no_change=10**9, random_state=0, **settings)


def _fitting(classifier: Any, X: np.ndarray, y: np.ndarray) -> Trial:
    return Trial(lambda: classifier.fit(X, y).loss_curve_)


def fit_digits(module: str) -> Trial:
    X, y = load_digits(return_X_y=True)
    return _fitting(_classifier(module, epochs=200), X / 16, y)


def fit_fashion(module: str, folder: Path) -> Trial:
    classifier = _classifier(module, epochs=15, hidden_layer_sizes=(256, 128, 100))
    return _fitting(classifier, *read_fashion(folder, "train"))


def predict_proba(module: str, rows: int) -> Trial:
    X, y = load_digits(return_X_y=True)
    classifier = _classifier(module, epochs=1).fit(X, y)
    weights = Workload((64, 100, 10), 1, "relu", "adam", dtype="float64").weights()
    classifier.coefs_, classifier.intercepts_ = weights[::2], weights[1::2]
    X = np.resize(X / 16, (rows, 64))
    return Trial(lambda: classifier.predict_proba(X))


def steps(module: str, w: Workload, epochs: int) -> Trial:
    X, y = w.data()
    classifier = _classifier(
        module,
        epochs=1,
        hidden_layer_sizes=w.layers[1:-1],
        activation="logistic" if w.activation == "sigmoid" else w.activation,
        solver=w.optimizer,
        learning_rate_init=w.lr,
        momentum=0,
        alpha=0,
        batch_size=w.batch,
        shuffle=False,
    )
    return Trial(
        lambda: classifier.set_params(max_iter=epochs).fit(X, y).n_iter_, steps=epochs * w.steps_per_epoch
    )
