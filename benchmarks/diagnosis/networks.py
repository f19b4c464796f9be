"""Six networks, each written in another person's style."""

import numpy as np

from benchmarks.diagnosis.cases import Network, by_kind


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


# Columns, a sigmoid on every layer, then a softmax with its Jacobian written out.


def squashed_draw(normal, weights, rng):
    shapes = {"W1": (4, 5), "b1": (4, 1), "W2": (4, 4), "b2": (4, 1), "W3": (3, 4), "b3": (3, 1)}
    return (
        {name: weights(*shape) for name, shape in shapes.items()},
        normal(5, 8),
        np.eye(3)[:, rng.integers(3, size=8)],
    )


def squashed_loss(params, X, Y):
    cache, A = {}, X
    for l in (1, 2, 3):
        Z = cache[f"Z{l}"] = params[f"W{l}"] @ A + params[f"b{l}"]
        A = cache[f"A{l}"] = sigmoid(Z)
    P = cache["P"] = np.exp(A) / np.sum(np.exp(A), axis=0)
    return np.mean(-np.log(np.sum(Y * P, axis=0))), cache


def squashed_backward(step, params, X, Y):
    c, m = squashed_loss(params, X, Y)[1] | {"A0": X}, X.shape[1]
    P = c["P"]

    def jacobian(p):
        J = np.diag(p) - np.outer(p, p)
        return step(
            J,
            diagonal_only=lambda: np.diag(p * (1 - p)),
            diagonal_negated=lambda: J - 2 * np.diag(p * (1 - p)),
            doubled_minus=lambda: J + 2 * np.diag(p * p),
            one_entry=lambda: J * [[1, 1, 1], [-1, 1, 1], [1, 1, 1]],
        )

    def layer(l, dA):
        Z, A, before, W = c[f"Z{l}"], c[f"A{l}"], c[f"A{l - 1}"], params[f"W{l}"]
        slope = step(
            A * (1 - A),
            no_slope=lambda: 1,
            slope_at_output=lambda: sigmoid(A) * (1 - sigmoid(A)),
            formula_on_input=lambda: Z * (1 - Z),
            slope_of_tanh=lambda: 1 - A**2,
            cosine=lambda: np.cos(A),
        )
        dZ = g[f"dZ{l}"] = dA * slope
        g[f"dW{l}"] = dW = step(
            dZ @ before.T,
            own_activation=lambda: dZ @ (A if l == 2 else before).T,
            dW_transposed=lambda: before @ dZ.T,
            dW_vector=lambda: np.tile(before[:, :1], (1, len(dZ))) @ dZ[:, :1],
        )
        g[f"db{l}"] = step(
            dZ.sum(axis=1, keepdims=True),
            db_flat=lambda: dZ.sum(axis=1),
            db_unsummed=lambda: dZ,
            db_mean=lambda: dZ.mean(axis=1, keepdims=True),
            db_wrong_axis=lambda: dZ.sum(axis=0, keepdims=True),
            db_everything=lambda: dZ.sum(),
        )
        return step(
            W.T @ dZ,
            not_transposed=lambda: (W if l == 2 else W.T) @ dZ,
            updated_first=lambda: (W - dW).T @ dZ,
        )

    dP = -Y / np.sum(Y * P, axis=0)
    g = {"dP": step(dP / m, no_mean=lambda: dP, mean_twice=lambda: dP / m**2, no_minus=lambda: -dP / m)}
    dA = np.stack([jacobian(P[:, i]) @ g["dP"][:, i] for i in range(m)], axis=1)
    for l in (3, 2, 1):
        g[f"dA{l}"] = dA
        dA = layer(l, dA)
    return g


SQUASHED = Network(
    "sigmoids then softmax",
    squashed_draw,
    squashed_loss,
    squashed_backward,
    by_kind(
        softmax="diagonal_only diagonal_negated doubled_minus one_entry",
        activation="no_slope slope_at_output formula_on_input slope_of_tanh",
        wrong_operand="own_activation updated_first",
        transpose="dW_transposed not_transposed",
        shape="dW_vector db_flat db_unsummed",
        axis="db_wrong_axis db_everything",
        scale="db_mean no_mean mean_twice",
        sign="no_minus",
        unknown="cosine",
    ),
)


# Columns, tanh and one sigmoid output, with the 1/m carried by dW and db.


def binary_draw(normal, weights, rng):
    return (
        weights(4, 3),
        weights(4, 1),
        weights(1, 4),
        weights(1, 1),
        normal(3, 10),
        rng.integers(2, size=(1, 10)),
    )


def binary_loss(W1, b1, W2, b2, X, Y):
    Z1 = np.dot(W1, X) + b1
    A1 = np.tanh(Z1)
    Z2 = np.dot(W2, A1) + b2
    A2 = sigmoid(Z2)
    logprobs = np.multiply(np.log(A2), Y) + np.multiply(1 - Y, np.log(1 - A2))
    return float(np.squeeze(-np.sum(logprobs) / Y.shape[1])), {"Z1": Z1, "A1": A1, "Z2": Z2, "A2": A2}


def binary_backward(step, W1, b1, W2, b2, X, Y):
    Z1, A1, _, A2 = binary_loss(W1, b1, W2, b2, X, Y)[1].values()
    m = X.shape[1]
    dZ2 = step(A2 - Y, y_minus_p=lambda: Y - A2, slope_again=lambda: (A2 - Y) * A2 * (1 - A2))
    dW2 = step(dZ2 @ A1.T / m, dW2_no_mean=lambda: dZ2 @ A1.T, input_for_output=lambda: dZ2 @ Z1.T / m)
    db2 = np.sum(dZ2, axis=1, keepdims=True) / m
    dA1 = W2.T @ dZ2
    slope = step(
        1 - A1**2, slope_of_sigmoid=lambda: A1 * (1 - A1), no_square=lambda: 1 - A1, no_slope=lambda: 1
    )
    dZ1 = dA1 * slope
    dW1 = step(dZ1 @ X.T / m, dA_for_dZ=lambda: dA1 @ X.T / m, rolled=lambda: dZ1 @ np.roll(X, 1, 1).T / m)
    db1 = step(
        np.sum(dZ1, axis=1, keepdims=True) / m, db_mean=lambda: np.mean(dZ1, axis=1, keepdims=True) / m
    )
    return {"dZ2": dZ2, "dW2": dW2, "db2": db2, "dA1": dA1, "dZ1": dZ1, "dW1": dW1, "db1": db1}


BINARY = Network(
    "binary, 1/m in dW",
    binary_draw,
    binary_loss,
    binary_backward,
    by_kind(
        sign="y_minus_p",
        activation="slope_again slope_of_sigmoid no_square no_slope",
        scale="dW2_no_mean db_mean",
        wrong_operand="input_for_output dA_for_dZ",
        unknown="rolled",
    ),
)


# Rows, relu, dropout, integer labels and weight decay.


def rows_draw(normal, weights, rng):
    params = {"W1": weights(5, 6), "b1": weights(6), "W2": weights(6, 3), "b2": weights(3)}
    return params, normal(6, 5), rng.integers(3, size=6), rng.random((6, 6)) < 0.7, 0.05


def rows_loss(params, X, y, mask, reg):
    W1, b1, W2, b2 = params.values()
    pre = X.dot(W1) + b1
    hidden = np.maximum(0, pre)
    dropped = hidden * mask / 0.7
    scores = dropped.dot(W2) + b2
    shifted = scores - np.max(scores, axis=1, keepdims=True)
    log_probs = shifted - np.log(np.sum(np.exp(shifted), axis=1, keepdims=True))
    loss = -np.sum(log_probs[np.arange(len(y)), y]) / len(y)
    loss += 0.5 * reg * (np.sum(W1 * W1) + np.sum(W2 * W2))
    return loss, {"pre": pre, "hidden": hidden, "dropped": dropped, "scores": scores}


def rows_backward(step, params, X, y, mask, reg):
    pre, hidden, dropped, scores = rows_loss(params, X, y, mask, reg)[1].values()
    probs = np.exp(scores - scores.max(axis=1, keepdims=True))
    probs /= probs.sum(axis=1, keepdims=True)
    error = (probs - np.eye(3, dtype=probs.dtype)[y]) / len(y)
    dscores = step(
        error,
        jacobian_again=lambda: probs * (error - np.sum(error * probs, axis=1, keepdims=True)),
        diagonal_only=lambda: -np.eye(3)[y] * (1 - probs) / len(y),
        divided_by_classes=lambda: error * len(y) / 3,
    )
    decay = step(reg, no_decay=lambda: 0, decay_doubled=lambda: 2 * reg)
    g = {"dscores": dscores, "dW2": dropped.T.dot(dscores) + decay * params["W2"], "db2": dscores.sum(axis=0)}
    g["ddropped"] = back = dscores.dot(params["W2"].T)
    g["dhidden"] = step(
        back * mask / 0.7, no_dropout=lambda: back, no_mask=lambda: back / 0.7, no_rescale=lambda: back * mask
    )
    g["dpre"] = g["dhidden"] * step(
        pre > 0, output_at_least_zero=lambda: hidden >= 0, mask_of_gradient=lambda: g["dhidden"] > 0
    )
    g["dW1"] = X.T.dot(g["dpre"]) + decay * params["W1"]
    g["db1"] = step(g["dpre"].sum(axis=0), square_wrong_axis=lambda: g["dpre"].sum(axis=1))
    return g


ROWS = Network(
    "relu, dropout, decay",
    rows_draw,
    rows_loss,
    rows_backward,
    by_kind(
        softmax="jacobian_again diagonal_only",
        scale="divided_by_classes no_rescale",
        missing_path="no_decay decay_doubled no_dropout no_mask",
        activation="output_at_least_zero mask_of_gradient",
        axis="square_wrong_axis",
    ),
)


# An autoencoder with tied weights and a squared error.


def tied_draw(normal, weights, rng):
    return weights(5, 3), weights(3), weights(5), normal(7, 5)


def tied_loss(W, b, c, X):
    pre = X @ W + b
    code = 0.5 * (1 + np.tanh(pre / 2))
    out = code @ W.T + c
    return np.mean((out - X) ** 2), {"pre": pre, "code": code, "out": out}


def tied_backward(step, W, b, c, X):
    _, code, out = tied_loss(W, b, c, X)[1].values()
    right = 2 * (out - X) / X.size
    dout = step(
        right, no_two=lambda: right / 2, slope_on_linear=lambda: right * sigmoid(out) * (1 - sigmoid(out))
    )
    dcode = dout @ W
    dpre = dcode * step(code * (1 - code), plus=lambda: code * (1 + code))
    dW = step(dout.T @ code + X.T @ dpre, overwritten=lambda: X.T @ dpre, decoder_only=lambda: dout.T @ code)
    return {"dout": dout, "dc": dout.sum(0), "dcode": dcode, "dpre": dpre, "dW": dW, "db": dpre.sum(0)}


TIED = Network(
    "tied autoencoder",
    tied_draw,
    tied_loss,
    tied_backward,
    by_kind(scale="no_two", activation="slope_on_linear plus", missing_path="overwritten decoder_only"),
)


# A recurrent network, one column at a time.


def recurrent_draw(normal, weights, rng):
    return weights(4, 3), weights(4, 4), weights(4, 1), weights(2, 4), normal(5, 3, 1), normal(5, 2, 1)


def recurrent_states(Wxh, Whh, bh, xs):
    hs = [np.zeros((4, 1), xs.dtype)]
    for x in xs:
        hs.append(np.tanh(Wxh @ x + Whh @ hs[-1] + bh))
    return hs


def recurrent_loss(Wxh, Whh, bh, Why, xs, targets):
    hs = recurrent_states(Wxh, Whh, bh, xs)
    return sum(0.5 * np.sum((Why @ h - target) ** 2) for h, target in zip(hs[1:], targets, strict=True)), {}


def recurrent_backward(step, Wxh, Whh, bh, Why, xs, targets):
    hs = recurrent_states(Wxh, Whh, bh, xs)
    g = {"dWhy": 0, "dWxh": 0, "dWhh": 0, "dbh": 0}

    def one_step(t, dnext):
        h, before = hs[t + 1], hs[t]
        dy = Why @ h - targets[t]
        draw = (Why.T @ dy + dnext) * step(1 - h * h, slope_at_output=lambda: 1 - np.tanh(h) ** 2)
        g["dWhy"] += dy @ h.T
        g["dWxh"] = step(g["dWxh"], overwritten=lambda: 0) + draw @ xs[t].T
        g["dWhh"] += draw @ step(before, same_step=lambda: h).T
        g["dbh"] += draw
        return step(Whh.T @ draw, truncated=lambda: 0, not_transposed=lambda: Whh @ draw)

    dnext = 0
    for t in reversed(range(len(xs))):
        dnext = one_step(t, dnext)
    return g


RECURRENT = Network(
    "recurrent",
    recurrent_draw,
    recurrent_loss,
    recurrent_backward,
    by_kind(
        activation="slope_at_output",
        missing_path="overwritten truncated",
        wrong_operand="same_step",
        transpose="not_transposed",
    ),
)


# A residual block with a layer norm and a leaky ReLU.


def residual_draw(normal, weights, rng):
    return {"U": weights(4, 5), "gain": 1 + weights(5), "V": weights(5, 5)}, normal(6, 4), normal(6, 5)


def residual_loss(p, X, T):
    h = X @ p["U"]
    centred = h - h.mean(axis=1, keepdims=True)
    normed = centred / np.sqrt((centred**2).mean(axis=1, keepdims=True) + 1e-5)
    z = normed * p["gain"]
    a = np.where(z > 0, z, 0.1 * z)
    out = h + a @ p["V"]
    return np.sum(np.square(out - T)) / (2 * len(X)), {"h": h, "normed": normed, "z": z, "a": a, "out": out}


def residual_backward(step, p, X, T):
    h, normed, z, a, out = residual_loss(p, X, T)[1].values()
    dout = (out - T) / len(X)
    da = dout @ p["V"].T
    dz = da * np.where(z > 0, 1, step(0.1, plain_relu=lambda: 0, other_leak=lambda: 0.01)).astype(z.dtype)
    dnormed = dz * step(p["gain"], no_gain=lambda: 1)
    by_mean, by_variance = dnormed.mean(1, keepdims=True), normed * (dnormed * normed).mean(1, keepdims=True)
    inner = dnormed - step(by_mean, mean_constant=lambda: 0) - step(by_variance, variance_constant=lambda: 0)
    dh = inner / np.sqrt(h.var(axis=1, keepdims=True) + 1e-5) + step(dout, no_skip=lambda: 0)
    dV, dgain = a.T @ dout, (dz * normed).sum(0)
    return {
        "dout": dout,
        "dV": dV,
        "da": da,
        "dz": dz,
        "dgain": dgain,
        "dnormed": dnormed,
        "dh": dh,
        "dU": X.T @ dh,
    }


RESIDUAL = Network(
    "residual, layer norm",
    residual_draw,
    residual_loss,
    residual_backward,
    by_kind(
        activation="plain_relu other_leak", missing_path="no_gain mean_constant variance_constant no_skip"
    ),
)

NETWORKS = [SQUASHED, BINARY, ROWS, TIED, RECURRENT, RESIDUAL]
