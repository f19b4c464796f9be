"""A second batch, of other architectures and other mistakes."""

import itertools

import numpy as np

from benchmarks.diagnosis.cases import Network, by_kind


def logistic(z):
    return np.exp(-np.logaddexp(0, -z))


# An LSTM with one fused weight matrix.


def lstm_draw(normal, weights, rng):
    return {"W": weights(5, 12), "b": weights(12), "V": weights(3, 1)}, normal(4, 3, 2), normal(3, 1)


def lstm_unroll(p, xs):
    h = c = np.zeros((3, 3))
    steps = []
    for x in xs:
        joined = np.concatenate([x, h], axis=1)
        z = joined @ p["W"] + p["b"]
        i, f, o, new = logistic(z[:, :3]), logistic(z[:, 3:6]), logistic(z[:, 6:9]), np.tanh(z[:, 9:])
        before, c = c, f * c + i * new
        h = o * np.tanh(c)
        steps.append((joined, i, f, o, new, before, c))
    return h, steps


def lstm_loss(p, xs, y):
    return 0.5 * np.mean((lstm_unroll(p, xs)[0] @ p["V"] - y) ** 2), {}


def lstm_backward(step, p, xs, y):
    h, steps = lstm_unroll(p, xs)
    dy = (h @ p["V"] - y) / len(y)
    g = {"dV": h.T @ dy, "dW": 0, "db": 0}

    def back(dh, dc, joined, i, f, o, new, before, c):
        dc = dc + dh * step(o, no_output_gate=lambda: 1) * step(
            1 - np.tanh(c) ** 2, cell_unsquashed=lambda: 1 - c**2
        )
        df = dc * step(before, new_cell=lambda: c) * step(f * (1 - f), forget_no_slope=lambda: 1)
        dnew = dc * i * step(1 - new**2, candidate_as_gate=lambda: new * (1 - new))
        dz = np.hstack([dc * new * i * (1 - i), df, dh * np.tanh(c) * o * (1 - o), dnew])
        g["dW"] += joined.T @ dz
        g["db"] = step(g["db"], bias_overwritten=lambda: 0) + dz.sum(0)
        djoined = dz @ p["W"].T
        dh = step(djoined[:, 2:], wrong_slice=lambda: djoined[:, :3])
        return dh, step(dc * f, cell_path_lost=lambda: 0, no_forget_gate=lambda: dc)

    dh, dc = dy @ p["V"].T, 0
    for saved in reversed(steps):
        dh, dc = back(dh, dc, *saved)
    return g


LSTM = Network(
    "LSTM",
    lstm_draw,
    lstm_loss,
    lstm_backward,
    by_kind(
        activation="cell_unsquashed forget_no_slope candidate_as_gate",
        missing_path="no_output_gate bias_overwritten cell_path_lost no_forget_gate",
        wrong_operand="new_cell wrong_slice",
    ),
)


# Embeddings and causal self-attention, on batches, with einsum.


def attention_draw(normal, weights, rng):
    tokens = rng.integers(5, size=(2, 4))
    return weights(5, 3), weights(3, 3), weights(3, 3), weights(3, 3), tokens, normal(2, 4, 3)


def attention_loss(E, Wq, Wk, Wv, tokens, target):
    x = E[tokens]
    Q, K, V = x @ Wq, x @ Wk, x @ Wv
    S = np.einsum("bid,bjd->bij", Q, K) / np.sqrt(3)
    masked = np.where(np.tri(4, dtype=bool), S, -np.inf)
    e = np.exp(masked - masked.max(-1)[..., None])
    A = e * (1 / e.sum(-1))[..., None]
    out = A @ V
    return np.sum(np.abs(out - target)) / 8, {"x": x, "Q": Q, "K": K, "V": V, "S": S, "A": A, "out": out}


def attention_backward(step, E, Wq, Wk, Wv, tokens, target):
    x, Q, K, V, _, A, out = attention_loss(E, Wq, Wk, Wv, tokens, target)[1].values()
    dout = step(np.sign(out - target), squared_for_absolute=lambda: 2 * (out - target)) / 8
    dA = dout @ V.mT
    along = step(-1, softmax_wrong_axis=lambda: -2)
    dS = step(A * (dA - (dA * A).sum(along, keepdims=True)), elementwise_softmax=lambda: dA * A * (1 - A))
    scaled = step(dS / np.sqrt(3), no_root=lambda: dS)
    dV = step(A.mT, weights_not_transposed=lambda: A) @ dout
    dK = step(scaled.mT, scores_not_transposed=lambda: scaled) @ Q
    dQ = scaled @ step(K, query_for_key=lambda: Q)
    dWv, dWk, dWq = (np.einsum("bti,btj->ij", x, d) for d in (dV, dK, dQ))
    dx = dQ @ Wq.T + step(dK @ Wk.T, no_key_path=lambda: 0) + dV @ Wv.T
    dE, repeated = np.zeros_like(E), np.zeros_like(E)
    np.add.at(dE, tokens, dx)
    repeated[tokens] += dx
    dE = step(dE, repeats_lost=lambda: repeated)
    named = {
        "dout": dout,
        "dA": dA,
        "dS": dS,
        "dV": dV,
        "dWv": dWv,
        "dK": dK,
        "dWk": dWk,
        "dQ": dQ,
        "dWq": dWq,
    }
    return named | {"dx": dx, "dE": dE}


ATTENTION = Network(
    "attention",
    attention_draw,
    attention_loss,
    attention_backward,
    by_kind(
        derivative="squared_for_absolute",
        softmax="softmax_wrong_axis elementwise_softmax",
        scale="no_root",
        transpose="weights_not_transposed scores_not_transposed",
        wrong_operand="query_for_key",
        missing_path="no_key_path repeats_lost",
    ),
)


# A convolution written with slices, max pooling and a hinge loss.


def convolution_draw(normal, weights, rng):
    return weights(3, 2), weights(2), weights(6, 3), normal(5, 8), rng.integers(3, size=5)


def convolution_loss(kernel, bias, W, signal, y):
    conv = sum(signal[:, k : k + 6, None] * kernel[k] for k in range(3)) + bias
    act = conv * (conv > 0)
    pooled = act.reshape(5, 3, 2, 2).max(axis=2)
    scores = pooled.reshape(5, -1) @ W
    margins = np.maximum(0, scores - scores[np.arange(5), y][:, None] + 1)
    margins[np.arange(5), y] = 0
    return margins.sum() / 5, {"conv": conv, "act": act, "pooled": pooled, "scores": scores}


def convolution_backward(step, kernel, bias, W, signal, y):
    conv, act, pooled, scores = convolution_loss(kernel, bias, W, signal, y)[1].values()
    right = np.eye(3)[y]
    active = (scores - (scores * right).sum(1, keepdims=True) + 1 > 0) * (1 - right)
    count = active.sum(1, keepdims=True)
    dscores = (active - right * step(count, no_true_class=lambda: 0, true_class_plus=lambda: -count)) / 5
    dW, dflat = pooled.reshape(5, -1).T @ dscores, dscores @ W.T
    dpooled = step(dflat.reshape(5, 3, 2), channels_first=lambda: dflat.reshape(5, 2, 3).transpose(0, 2, 1))
    first = np.arange(2)[:, None] == act.reshape(5, 3, 2, 2).argmax(2)[:, :, None]
    chosen = step(first, average_pool=lambda: np.full(first.shape, 0.5), losers=lambda: ~first)
    dact = (chosen * dpooled[:, :, None]).reshape(5, 6, 2)
    dconv = dact * step(conv > 0, mask_reversed=lambda: conv <= 0)
    dkernel = np.stack([np.einsum("bt,btc->c", signal[:, k : k + 6], dconv) for k in range(3)])
    dbias = step(
        dconv.sum((0, 1)), one_axis_only=lambda: dconv.sum(0), positions_averaged=lambda: dconv.mean(1).sum(0)
    )
    dkernel = step(dkernel, kernel_flipped=lambda: dkernel[::-1])
    return {
        "dscores": dscores,
        "dW": dW,
        "dpooled": dpooled,
        "dact": dact,
        "dconv": dconv,
        "dkernel": dkernel,
        "dbias": dbias,
    }


CONVOLUTION = Network(
    "convolution, pooling, hinge",
    convolution_draw,
    convolution_loss,
    convolution_backward,
    by_kind(
        missing_path="no_true_class",
        sign="true_class_plus",
        transpose="channels_first kernel_flipped",
        derivative="average_pool losers",
        activation="mask_reversed",
        axis="one_axis_only",
        scale="positions_averaged",
    ),
)


# One example at a time, with lists of weights and biases.


def looped_draw(normal, weights, rng):
    sizes = [3, 4, 4, 2]
    layers = [(weights(n, k), weights(n)) for k, n in itertools.pairwise(sizes)]
    return (
        *({f"{kind}{l}": layer[i] for l, layer in enumerate(layers)} for i, kind in enumerate("wb")),
        normal(5, 3),
        rng.random((5, 2)),
    )


def looped_forward(weights, biases, x):
    zs, activations = [], [x]
    for w, b in zip(weights.values(), biases.values(), strict=True):
        zs.append(np.dot(w, activations[-1]) + b)
        activations.append(np.exp(zs[-1]) / (np.exp(zs[-1]) + 1))
    return zs, activations


def looped_loss(weights, biases, xs, ys):
    total = 0.0
    for x, y in zip(xs, ys, strict=True):
        total += 0.5 * np.linalg.norm(looped_forward(weights, biases, x)[1][-1] - y) ** 2
    return total / len(xs) + 0.01 * sum(np.abs(w).sum() for w in weights.values()), {}


def looped_backward(step, weights, biases, xs, ys):
    g = {f"d{kind}{l}": 0 for l in (2, 1, 0) for kind in "wb"}

    def layer(l, error, zs, a):
        slope = a[l + 1] * (1 - a[l + 1])
        delta = error * step(
            slope,
            cross_entropy_delta=lambda: 1 if l == 2 else slope,
            slope_of_next_layer=lambda: a[2] * (1 - a[2]) if l == 0 else slope,
            prime_of_activation=lambda: logistic(a[l + 1]) * logistic(-a[l + 1]),
        )
        outer = step(
            np.outer(delta, a[l]),
            outer_swapped=lambda: np.outer(a[l], delta) if l == 1 else np.outer(delta, a[l]),
        )
        for name, share in ((f"dw{l}", outer), (f"db{l}", delta)):
            g[name] = step(g[name], last_example_only=lambda: 0) + share / step(len(xs), summed=lambda: 1)
        return weights[f"w{l}"].T @ step(delta, error_before_slope=lambda: error)

    for x, y in zip(xs, ys, strict=True):
        zs, a = looped_forward(weights, biases, x)
        error = a[-1] - y
        for l in (2, 1, 0):
            error = layer(l, error, zs, a)
    penalty = step(np.sign, no_penalty=lambda: np.zeros_like, l2_for_l1=lambda: np.copy)
    return g | {f"d{name}": g[f"d{name}"] + 0.01 * penalty(w) for name, w in weights.items()}


LOOPED = Network(
    "one example at a time",
    looped_draw,
    looped_loss,
    looped_backward,
    by_kind(
        activation="cross_entropy_delta prime_of_activation",
        wrong_operand="slope_of_next_layer error_before_slope",
        transpose="outer_swapped",
        missing_path="last_example_only no_penalty",
        scale="summed",
        derivative="l2_for_l1",
    ),
)


# Batch norm, swish, and a cross-entropy on logits with an epsilon nowhere.


def normed_draw(normal, weights, rng):
    params = {
        "W": weights(4, 6),
        "b": weights(6),
        "gamma": 1 + weights(6),
        "beta": weights(6),
        "w": weights(6),
        "c": weights(1),
    }
    return normal(6, 4), rng.integers(2, size=6).astype(float), params


def normed_loss(X, y, params):
    u = X @ params["W"] + params["b"]
    xhat = (u - np.mean(u, axis=0)) * (np.var(u, axis=0) + 1e-5) ** -0.5
    v = params["gamma"] * xhat + params["beta"]
    h = v / (1 + np.exp(-v))
    logit = h @ params["w"] + params["c"]
    loss = np.mean(np.maximum(logit, 0) - logit * y + np.log1p(np.exp(-np.abs(logit))))
    return loss.item(), {"u": u, "xhat": xhat, "v": v, "h": h, "logit": logit}


def normed_backward(step, X, y, params):
    u, xhat, v, h, logit = normed_loss(X, y, params)[1].values()
    p, s = logistic(logit), logistic(v)
    dlogit = (
        step(p - y, logit_for_probability=lambda: logit - y, slope_again=lambda: (p - y) * p * (1 - p)) / 6
    )
    dh = np.outer(dlogit, params["w"])
    dv = dh * step(s + h * (1 - s), half_a_product_rule=lambda: s, sigmoid_slope=lambda: s * (1 - s))
    dgamma = (dv * step(xhat, input_for_normed=lambda: u)).sum(0)
    dxhat = dv * params["gamma"]
    axis = step(0, norm_wrong_axis=lambda: 1)
    inner = dxhat - dxhat.mean(axis, keepdims=True) - xhat * (dxhat * xhat).mean(axis, keepdims=True)
    du = step(inner, statistics_constant=lambda: dxhat) / np.sqrt(u.var(0) + step(1e-5, no_epsilon=lambda: 0))
    head = {"dlogit": dlogit, "dw": h.T @ dlogit, "dc": dlogit.sum(keepdims=True), "dh": dh, "dv": dv}
    return head | {
        "dgamma": dgamma,
        "dbeta": dv.sum(0),
        "dxhat": dxhat,
        "du": du,
        "dW": X.T @ du,
        "db": du.sum(0),
    }


NORMED = Network(
    "batch norm, swish",
    normed_draw,
    normed_loss,
    normed_backward,
    by_kind(
        activation="logit_for_probability slope_again half_a_product_rule sigmoid_slope",
        wrong_operand="input_for_normed",
        axis="norm_wrong_axis",
        missing_path="statistics_constant",
        epsilon="no_epsilon",
    ),
)

NETWORKS = [LSTM, ATTENTION, CONVOLUTION, LOOPED, NORMED]
