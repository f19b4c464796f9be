"""The whole sweep as one program: a `vmap` over settings and folds of a `scan` over steps."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.contenders.with_jax import _configure, _jit, _network
from benchmarks.sweep import EPOCHS, SETTINGS, folds, order
from benchmarks.worker import Trial
from benchmarks.workloads import Workload


def _filled(rows: np.ndarray, length: int) -> np.ndarray:
    """With -1 for the rows that a short batch or fold lacks."""
    return np.pad(rows, (0, length - len(rows)), constant_values=-1)


def sweep(w: Workload, asynchronous: bool) -> Trial:
    _configure(w.dtype, asynchronous)
    data, start, splits = jax.device_put(w.data()), jax.device_put(w.weights()), folds(w.rows)

    def loss(params: Any, X: Any, y: Any, rows: Any) -> Any:
        z = _network(w, params, X[rows], None)
        each = -jnp.sum(jax.nn.log_softmax(z) * jax.nn.one_hot(y[rows], z.shape[1]), axis=1)
        return jnp.sum(each * (rows >= 0)) / jnp.sum(rows >= 0)

    def one_fit(setting: Any, batches: Any, held: Any, params: Any, data: Any) -> Any:
        lr, decay = setting

        def update(t: Any, g: Any, p: Any, m: Any, v: Any) -> Any:
            g = g + decay * p
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
            return p - lr / (1 - 0.9**t) * m / (jnp.sqrt(v / (1 - 0.999**t)) + 1e-8), m, v

        def step(state: Any, rows: Any) -> Any:
            t, slots = state[0] + 1, state[1]
            grads = jax.grad(loss)([slot[0] for slot in slots], *data, rows)
            return (t, [update(t, g, *slot) for g, slot in zip(grads, slots, strict=True)]), None

        slots = [(p, jnp.zeros_like(p), jnp.zeros_like(p)) for p in params]
        (_, slots), _ = jax.lax.scan(step, (jnp.zeros(()), slots), batches)
        return loss([slot[0] for slot in slots], *data, held)

    def run() -> Any:
        length = -(-max(len(rows) for rows, _ in splits) // w.batch) * w.batch
        orders = [[_filled(order(rows, epoch), length) for epoch in range(EPOCHS)] for rows, _ in splits]
        held = np.array([_filled(held, len(splits[0][1])) for _, held in splits])
        by_setting = jax.vmap(one_fit, (0, None, None, None, None))  # innermost, as these share their batches
        everything = _jit(jax.vmap(by_setting, (None, 0, 0, None, None)))
        batches = np.reshape(orders, (len(splits), -1, w.batch))
        return np.asarray(everything(np.array(SETTINGS, w.dtype), batches, held, start, data)).T.ravel()

    return Trial(run)
