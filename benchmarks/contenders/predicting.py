"""One network's probabilities, for batches of these sizes in turn."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import tinygrad_mlp as tm
from benchmarks.worker import Trial
from benchmarks.workloads import Workload

_WARM_UP_CALLS, _WARM_UP_ROWS, _WARM_UP_FLOPS = 20_000, 5_000_000, 1.5e11


def _trial(w: Workload, sizes: list[int], predict: Callable[[Any], Any]) -> Trial:
    rng = np.random.default_rng(0)
    batches = [rng.standard_normal((rows, w.layers[0]), w.dtype) for rows in sizes]
    warm_rows = min(_WARM_UP_ROWS, round(_WARM_UP_FLOPS * w.batch / w.flops))
    for _ in range(min(_WARM_UP_CALLS // len(sizes), warm_rows // sum(sizes))):
        for X in batches:
            predict(X)
    if len(batches) == 1:
        return Trial(lambda: predict(X))
    return Trial(
        lambda: list(map(predict, batches)), lambda: np.vstack([*map(predict, batches)]), steps=len(sizes)
    )


def _network(w: Workload) -> Any:
    network = tm.MLP(w.layers, w.activation, "softmax", dtype=w.dtype)
    for parameter, values in zip(network.parameters(), w.weights(), strict=True):
        parameter.data = values.T
    return network


def model(w: Workload, sizes: list[int]) -> Trial:
    return _trial(w, sizes, _network(w).predict_proba)


def estimator(w: Workload, sizes: list[int]) -> Trial:
    from tinygrad_mlp.sklearn import MLPClassifier

    classes = np.arange(w.layers[-1])
    classifier = MLPClassifier(w.layers[1:-1], w.activation)
    classifier.partial_fit(np.zeros((len(classes), w.layers[0]), w.dtype), classes, classes=classes)
    weights = w.weights()
    for own, values in zip(
        classifier.coefs_ + classifier.intercepts_, weights[::2] + weights[1::2], strict=True
    ):
        own[...] = values
    return _trial(w, sizes, classifier.predict_proba)


def onnx_runtime(w: Workload, sizes: list[int], threads: int) -> Trial:
    import onnxruntime

    settings = onnxruntime.SessionOptions()  # which has every graph optimisation on
    settings.intra_op_num_threads = threads
    with tempfile.TemporaryDirectory() as folder:
        tm.export(_network(w), path := Path(folder, "network.onnx"))
        session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
    run, name, outputs = session.run, session.get_inputs()[0].name, [session.get_outputs()[0].name]
    return _trial(w, sizes, lambda X: run(outputs, {name: X})[0])
