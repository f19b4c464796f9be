"""Held-out scores over several seeds: `python -m benchmarks.accuracy`.

The data are Fashion-MNIST (Zalando Research) and three sets that scikit-learn ships.
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from sklearn import datasets, neural_network
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import accuracy_score, r2_score
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import tinygrad_mlp as tm
from benchmarks.fashion import FOLDER, read_fashion
from tinygrad_mlp import sklearn as ours

HIDDEN, EPOCHS = (256, 128, 100), 15
RAW = {
    "wine accuracy": datasets.load_wine,
    "breast cancer accuracy": datasets.load_breast_cancer,
    "diabetes R²": datasets.load_diabetes,
}


def fashion_by_fit(folder: Path, seed: int) -> float:
    model = tm.MLP([784, *HIDDEN, 10], "relu", seed=seed)
    tm.fit(model, *read_fashion(folder, "train"), EPOCHS, batch_size=200, seed=seed, progress=False)
    X, y = read_fashion(folder, "t10k")
    return float(np.mean(model.predict(X) == y))


def fashion_by_estimator(module: object, folder: Path, seed: int) -> float:
    classifier = module.MLPClassifier(HIDDEN, max_iter=EPOCHS, random_state=seed)
    return classifier.fit(*read_fashion(folder, "train")).score(*read_fashion(folder, "t10k"))


def tabular(estimator: Callable[..., object], load: Callable[..., tuple], seed: int) -> float:
    """Default settings but for `max_iter`, on standardised features, with a quarter of the rows held out."""
    X, X_test, y, y_test = train_test_split(*load(return_X_y=True), random_state=seed)
    pipeline = make_pipeline(StandardScaler(), estimator(max_iter=2000, random_state=seed))
    return pipeline.fit(X, y).score(X_test, y_test)


def raw(load: Callable[..., tuple], scaling: str, seed: int) -> float:
    """Default `fit` of an MLP with 100 hidden units, with a quarter of the rows held out."""
    X, X_test, y, y_test = train_test_split(*load(return_X_y=True), random_state=seed)
    is_regression, shift, scale = y.dtype.kind == "f", 0, 1
    if scaling == "standardised by hand":
        X, X_test = map(StandardScaler().fit(X).transform, (X, X_test))
        if is_regression:
            shift, scale = y.mean(), y.std()
    outputs, head = (1, "linear") if is_regression else (y.max() + 1, "softmax")
    model = tm.MLP([X.shape[1], 100, outputs], head=head, seed=seed)
    tm.fit(model, X, (y - shift) / scale, standardize=None if scaling == "default" else False, seed=seed)
    score = r2_score if is_regression else accuracy_score
    return score(y_test, model.predict(X_test) * scale + shift)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the rows whose name holds this text")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--fashion-mnist", type=Path, default=FOLDER, help="the folder of its .gz files")
    options = parser.parse_args()
    rows = {"Fashion-MNIST accuracy, fit": partial(fashion_by_fit, options.fashion_mnist)}
    for name, module in {"estimator": ours, "scikit-learn": neural_network}.items():
        rows[f"Fashion-MNIST accuracy, {name}"] = partial(fashion_by_estimator, module, options.fashion_mnist)
        rows[f"diabetes R², {name}"] = partial(tabular, module.MLPRegressor, datasets.load_diabetes)
        rows[f"breast cancer accuracy, {name}"] = partial(
            tabular, module.MLPClassifier, datasets.load_breast_cancer
        )
    for name, load in RAW.items():
        for scaling in "default", "standardised by hand", "standardize=False":
            rows[f"raw {name}, {scaling}"] = partial(raw, load, scaling)
    warnings.simplefilter("ignore", ConvergenceWarning)  # the number of epochs is fixed on purpose
    for name in sorted(name for name in rows if options.only in name):
        scores = [rows[name](seed) for seed in options.seeds]
        each = " ".join(f"{score:.4f}" for score in scores)
        print(f"{name:50} mean {np.mean(scores):.4f}  sd {np.std(scores):.4f}  ({each})", flush=True)


if __name__ == "__main__":
    main()
