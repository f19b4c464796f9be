"""JAX, with donated buffers and the data already on the device."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from benchmarks import functions, models
from benchmarks.worker import Trial
from benchmarks.workloads import MOMENTUM, WEIGHT_DECAY, Workload

THREEFRY = "threefry2x32"
ACTIVATIONS = {"identity": lambda z: z, "tanh": jnp.tanh, "gelu": partial(jax.nn.gelu, approximate=False)}

# XLA stops at 256-bit vectors unless told otherwise, and is a few percent quicker with all it can have.
_jit = partial(jax.jit, compiler_options={"xla_cpu_prefer_vector_width": 512})


def _configure(dtype: str, asynchronous: bool = False, generator: str = THREEFRY) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", dtype == "float64")
    jax.config.update("jax_cpu_enable_async_dispatch", asynchronous)
    jax.config.update("jax_default_prng_impl", generator)
    jax.config.update("jax_threefry_partitionable", False)  # quicker on one device


def _network(w: Workload, params: list[Any], h: Any, key: Any) -> Any:
    activation = ACTIVATIONS.get(w.activation) or getattr(jax.nn, w.activation)
    last = len(w.layers) - 2
    for i in range(last):
        W, b = params[2 * i : 2 * i + 2]
        if w.model == "residual" and i > 0:
            gain, shift = params[2 * (last + i) : 2 * (last + i) + 2]
            h = h + activation((jax.nn.standardize(h, epsilon=1e-5) * gain + shift) @ W + b)
        else:
            h = activation(h @ W + b)
        if w.dropout:
            keep = jax.random.bernoulli(jax.random.fold_in(key, i), np.float32(1 - w.dropout), h.shape)
            h = jnp.where(keep, h / (1 - w.dropout), 0)
    return h @ params[2 * last] + params[2 * last + 1]


def _loss(w: Workload, params: list[Any], X: Any, y: Any, key: Any) -> Any:
    if w.model == "physics":
        u, pull = jax.vjp(lambda x: _network(w, params, x, key), X)
        z = u + pull(jnp.ones_like(u))[0].sum(axis=1, keepdims=True)
    else:
        z = _network(w, params, X, key)
    if w.loss == "softmax":
        return -jnp.sum(jax.nn.log_softmax(z) * jax.nn.one_hot(y, z.shape[1], dtype=z.dtype)) / len(z)
    if w.loss == "sigmoid":
        return jnp.mean(jax.nn.softplus(z) - y * z)
    return jnp.mean((z - y) ** 2 if w.loss == "linear" else jnp.sqrt(1 + (z - y) ** 2) - 1)


def _update(w: Workload, t: Any, g: Any, p: Any, *moments: Any) -> tuple[Any, ...]:
    if w.optimizer == "sgd":
        return (p - w.lr * g,)
    if w.optimizer in ("momentum", "nesterov"):
        m = MOMENTUM * moments[0] + g
        return p - w.lr * (g + MOMENTUM * m if w.optimizer == "nesterov" else m), m
    m, v = 0.9 * moments[0] + 0.1 * g, 0.999 * moments[1] + 0.001 * g * g
    if w.optimizer == "adamw":
        p = p * (1 - w.lr * WEIGHT_DECAY)
    return p - w.lr / (1 - 0.9**t) * m / (jnp.sqrt(v / (1 - 0.999**t)) + 1e-8), m, v


def _step(w: Workload, state: Any, batch: Any) -> tuple[Any, Any]:
    """`state` is a step count, if anything needs one, and each parameter with its moments."""
    t, slots = state
    t = None if t is None else t + 1
    key = jax.random.fold_in(jax.random.key(0), t.astype("uint32")) if w.dropout else None
    loss, grads = jax.value_and_grad(partial(_loss, w))([slot[0] for slot in slots], *batch, key)
    return (t, [_update(w, t, g, *slot) for g, slot in zip(grads, slots, strict=True)]), loss


def _training(w: Workload, epochs: int, epoch: Callable[[Any], Any]) -> Trial:
    params = w.weights()
    if w.model == "residual":
        params += [np.full(n, fill, w.dtype) for n in w.layers[2:-1] for fill in (1, 0)]
    n_moments = {"sgd": 0, "momentum": 1, "nesterov": 1}.get(w.optimizer, 2)
    t = np.zeros((), w.dtype) if n_moments == 2 or w.dropout else None
    start = t, [(p, *[np.zeros_like(p)] * n_moments) for p in params]
    state: Any = None

    def reset() -> None:
        nonlocal state
        state = jax.block_until_ready(jax.tree.map(jnp.array, start))

    def train(epochs: int) -> None:
        nonlocal state
        for _ in range(epochs):
            state = epoch(state)
        jax.block_until_ready(state)

    return w.trial(epochs, train, reset, lambda: [slot[0] for slot in state[1][: 2 * len(w.layers) - 2]])


def scan(
    w: Workload, epochs: int, unroll: int = 1, asynchronous: bool = False, generator: str = THREEFRY
) -> Trial:
    _configure(w.dtype, asynchronous, generator)
    data = jax.device_put(w.data())
    full = w.rows - w.ragged

    @partial(_jit, donate_argnums=0)
    def epoch(state: Any, order: Any, data: Any) -> Any:
        if w.shuffle:
            data = [a[order] for a in data]
        batches = [a[:full].reshape(-1, w.batch, *a.shape[1:]) for a in data]
        state, losses = jax.lax.scan(partial(_step, w), state, batches, unroll=unroll)
        if w.ragged:
            state, loss = _step(w, state, [a[full:] for a in data])
            losses = jnp.append(losses, loss)
        return state, losses.mean()

    rng = np.random.default_rng(0)  # its permutation is much quicker than JAX's, which sorts

    def run(state: Any) -> Any:
        return epoch(state, rng.permutation(w.rows) if w.shuffle else None, data)[0]

    return _training(w, epochs, run)


def jit_step(w: Workload, epochs: int, asynchronous: bool = False, generator: str = THREEFRY) -> Trial:
    _configure(w.dtype, asynchronous, generator)
    batches = w.minibatches(jax.device_put)
    step = _jit(partial(_step, w), donate_argnums=0)

    def epoch(state: Any) -> Any:
        for batch in batches:
            state, _ = step(state, batch)
        return state

    return _training(w, epochs, epoch)


def derivative(transform: str, function: str, n: int) -> Trial:
    _configure("float64")
    f, args = functions.problem(jnp, transform, function, n)
    args = jax.device_put(args)

    def hvp(x: Any, v: Any) -> Any:
        return jax.jvp(jax.grad(f), (x,), (v,))[1]

    compiled = _jit(hvp if transform == "hvp" else getattr(jax, transform)(f))
    return Trial(lambda: compiled(*args).block_until_ready())


def program(name: str, seed: int, large: bool, setting: str = "") -> Trial:
    """A `setting` holds for the life of the process, and each contender has its own."""
    if setting == "one core" and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    if setting == "whole loops":  # XLA makes one kernel of a loop only if it is tiny, unless told otherwise
        os.environ["XLA_FLAGS"] = (
            "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=100000000"
        )
    _configure("float64")  # which leaves float32 arrays as they are
    scan = partial(jax.lax.scan, unroll=4 if setting == "unroll 4" else 1)
    lower = partial(solve_triangular, lower=True)
    library = models.Library(jnp, jax.grad, jax.vmap, scan, jax.nn.softmax, lower)
    (f, args), _ = models.problem(library, name, seed, large)
    compiled, args = _jit(f), jax.device_put(args)
    return Trial(lambda: jax.block_until_ready(compiled(*args)), lambda: models.joined(compiled(*args)))


def scipy_gradient(n: int) -> Trial:
    from benchmarks.minimizing import replay  # SciPy stays out of the memory figures

    _configure("float64")
    return replay(_jit(jax.value_and_grad(functions.rosenbrock(jnp, n))), n)
