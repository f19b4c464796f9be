"""MyGrad, with its memory guards off."""

from typing import Any

import mygrad
from mygrad.nnet import activations, losses

from benchmarks.contenders.with_numpy import training
from benchmarks.worker import Trial
from benchmarks.workloads import Workload


def eager(w: Workload, epochs: int) -> Trial:
    mygrad.turn_memory_guarding_off()
    activation = getattr(activations, w.activation)

    def gradients(arrays: Any, h: Any, y: Any) -> Any:
        params = [mygrad.tensor(array, copy=False) for array in arrays]
        for i in range(0, len(params) - 2, 2):
            h = activation(h @ params[i] + params[i + 1])
        loss = losses.softmax_crossentropy(h @ params[-2] + params[-1], y)
        loss.backward()
        return loss, [p.grad for p in params]

    return training(w, epochs, gradients)
