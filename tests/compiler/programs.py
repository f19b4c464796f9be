"""Random programs: each step applies a random op to earlier values, so values are shared and shapes mix."""

import operator

import numpy as np

import tinygrad_mlp as tm

SIDES = [1, 2, 3, 5, 7, 8, 15, 16, 17, 31, 33, 64, 70]
UNARY = [
    np.tanh,
    np.sin,
    np.abs,
    np.negative,
    tm.sigmoid,
    tm.relu,
    tm.softplus,
    tm.gelu,
    tm.elu,
    lambda x: np.exp(np.tanh(x)),
    lambda x: np.log(1 + x * x),
    lambda x: np.sqrt(1 + x**2),
    lambda x: np.where(x > 0.1, np.sqrt(x - 0.1 + (x > 0.1)), x),
    lambda x: 0.5 * x + 1,
    lambda x: x.T,
    lambda x: x.reshape(-1),
    lambda x: x.reshape(x.shape[::-1]),
    lambda x: x.astype(np.float64).astype(x.dtype),
]
BINARY = [np.add, np.subtract, np.multiply, lambda a, b: a / (2 + b * b), lambda a, b: np.maximum(a, b + 0.3)]
REDUCTIONS = [np.sum, np.mean, np.var, tm.logsumexp]


def pick(rng, options):
    return options[rng.integers(len(options))]


def _fits(a, b):
    try:
        return np.prod(np.broadcast_shapes(a.shape, b.shape)) <= max(20_000, a.size)
    except ValueError:
        return False


def _binary(rng, x, values):
    return pick(rng, BINARY)(x, pick(rng, [y for y in values if _fits(x, y)] or [x]))


def _product(rng, x, values):
    matrices = [m for y in values if y.ndim in (1, 2) for m in (y, y.T) if len(m) == x.shape[-1]]
    y = pick(rng, matrices) if matrices else np.ones(x.shape[-1], x.dtype)
    return x @ y / x.shape[-1] if x.size * y.size < 20_000 * len(y) ** 2 else x


def _reduce(rng, x, values):
    axis = pick(rng, [None, 0, -1, int(rng.integers(x.ndim))])
    result = pick(rng, REDUCTIONS)(x, axis=axis, keepdims=bool(rng.integers(2)))
    return result / (x.size // result.size)


def _normalise(rng, x, values):
    return pick(rng, [tm.softmax, tm.log_softmax, lambda x, axis: tm.softmax(x, axis).log()])(
        x, rng.integers(x.ndim).item()
    )


def _index(rng, x, values):
    rows = rng.integers(-len(x), len(x), pick(rng, SIDES[:6]))
    last = rng.integers(x.shape[-1], size=len(rows))
    keys = [slice(None, None, -1), slice(None, None, 2), slice(len(x) // 2, None), -1, rows, (..., last)]
    return x[pick(rng, keys + [(rows, last), (slice(None), last)] * (x.ndim == 2))]


def _write(rng, x, values):
    y = tm.multiply(x, 1.0)
    y[:: rng.integers(1, 3)] *= 0.5
    y[-1] = np.tanh(x[0])
    return y


def _join(rng, x, values):
    pieces = [x, np.tanh(x), x * 2, -x][: rng.integers(2, 5)]
    return pick(rng, [np.concatenate, np.stack])(pieces, int(rng.integers(x.ndim))) if x.size < 3000 else x


MOVES = [_binary, _binary, _product, _product, _reduce, _normalise, _index, _write, _join]


def random_inputs(rng, dtype, sides=SIDES):
    a, b, c = (pick(rng, sides) for _ in range(3))
    return [rng.normal(size=shape).astype(dtype) for shape in [(a, b), (c, b), (c,), (a, 1), (), (2, a, c)]]


def random_program(seed, length):
    """A function from `random_inputs` to a scalar and some of the values on the way."""

    def program(inputs):
        rng = np.random.default_rng(seed)
        values = list(inputs)
        for _ in range(length):
            x = pick(rng, values[-3:] if rng.integers(3) else values)
            values.append(
                pick(rng, MOVES)(rng, x, values) if x.ndim and rng.integers(3) else pick(rng, UNARY)(x)
            )
        return sum(np.mean(np.tanh(x)) for x in values[-4:]), [values[-1], pick(rng, values)]

    return program


# Programs in NumPy alone, which write through views. Their values are small whole numbers, and so exact.

LAYOUTS = [
    np.ascontiguousarray,
    np.asfortranarray,
    lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    lambda a: np.repeat(a, 2, axis=0)[::2],
    lambda a: np.array(a[::-1])[::-1],
    lambda a: np.moveaxis(np.moveaxis(a, 0, -1).copy(), -1, 0),
]
VIEWS_OR_COPIES = [
    lambda x: x.T,
    lambda x: x.ravel(),
    lambda x: x.ravel("F"),
    lambda x: x.reshape(-1),
    lambda x: x.reshape(len(x), -1),
    lambda x: x.reshape(x.shape[::-1], order="F"),
    lambda x: x.flatten(),
    lambda x: x.copy(),
    lambda x: np.copy(x),
    lambda x: x.astype(x.dtype),
    lambda x: x.astype(x.dtype, copy=False),
    lambda x: np.zeros_like(x),
    lambda x: x * x,
    lambda x: np.where(x > 1, x, x * x),
    lambda x: np.clip(x, x.min(), x.max()),
    lambda x: np.sort(x),
    lambda x: np.roll(x, 1, 0),
    lambda x: np.cumsum(x, 0),
    lambda x: x.max(axis=0),
    lambda x: np.concatenate([x, x], -1),
    lambda x: x[::-1],
    lambda x: x[..., ::2],
    lambda x: x[None] if x.ndim < 3 else x,
    lambda x: x[-1],
    lambda x: x[[0, -1]],
    lambda x: np.flip(x),
    lambda x: np.squeeze(x),
    lambda x: np.swapaxes(x, 0, -1),
    lambda x: np.array_split(x, min(2, len(x)))[0],
    lambda x: x[np.argmax(x) % len(x)],
    lambda x: x[..., np.argmin(x) % x.shape[-1]],
    lambda x: x[np.argmax(x) % len(x), ...],
    lambda x: x[np.argmax(x, keepdims=True).reshape(1) % len(x)],
]


def _change(rng, x, values):
    other = pick(rng, [y for y in values if y.shape == x.shape and y.dtype == x.dtype])
    kind = rng.integers(7)
    if kind == 0:
        x += other
    elif kind == 1:
        x[...] = np.flip(other)
    elif kind == 2:
        x[np.argmax(other) % len(x)] = 1
    elif kind == 3:
        x[other > 1] = 0
    elif kind == 4:
        x.ravel()[::2] = 3
    elif kind == 5:
        x.reshape(-1)[1:] = 2
    else:
        np.maximum(x, other[::-1], out=x)


def aliasing_program(seed, length):
    """A function from some arrays to every value that it has made of them."""

    def program(*arrays):
        rng, values = np.random.default_rng(seed), list(arrays)
        for _ in range(length):
            x = pick(rng, [y for y in (values[-2:] if rng.integers(3) else values) if y.ndim] or arrays)
            if rng.integers(3):
                values.append(pick(rng, VIEWS_OR_COPIES)(x))
            else:
                _change(rng, x, values)
        return [x.copy() for x in values]

    return program


MIXING = [
    *(getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod")),
    *(getattr(operator, name) for name in ("lt", "ge", "eq", "and_", "or_", "xor", "iadd", "imul")),
    *(np.add, np.maximum, np.multiply),
    lambda a, b: (a * 1) ** b,
    lambda a, b: -a,
    lambda a, b: ~a,
    lambda a, b: abs(a),
    lambda a, b: np.sum(a),
    lambda a, b: np.any(a),
    lambda a, b: np.where(a, a, b),
]


def mixing_program(seed, length):
    """A function that mixes its arguments with Python's numbers, whose rules are not NumPy's."""

    def program(*given):
        rng, values = np.random.default_rng(seed), [*given, *(x > 0.5 for x in given), 2, 0.5, True]
        for _ in range(length):
            a, b = pick(rng, values), pick(rng, values[-2:] if rng.integers(2) else values)
            a, b = (a, b) if rng.integers(2) else (b, a)
            values.append(pick(rng, MIXING)(a, b))
        return values

    return program
