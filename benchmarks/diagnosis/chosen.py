"""Mistakes that people make, planted in the programs: the right text, the wrong text, and the kinds of cause
that would be a right account of it. The kinds are model-labelled."""

from benchmarks.diagnosis.mutation import Mutant

CHOSEN = {
    "two_layer_class": [
        ("self.sigmoid_prime(self.z2)", "self.sigmoid_prime(self.a2)", "activation"),
        (" + self.decay * self.W2", "", "missing-path"),
        ("-(y - guess)", "(y - guess)", "sign"),
        ("delta2) / X.shape[0]", "delta2) / X.shape[1]", "scale"),
        ("self.sigmoid_prime(self.z3)", "self.sigmoid(self.z3)", "activation"),
    ],
    "stored_gradients": [
        ("dout.sum(axis=0)", "dout.mean(axis=0)", "scale"),
        ("grad /= batch_size", "grad /= grad.size", "scale"),
        ("dout[self.off] = 0", "dout[~self.off] = 0", "activation"),
        ("dout.sum(axis=0)", "dout.sum()", "axis shape"),
    ],
    "lists_of_weights": [
        ("tanh_prime(a[l])", "1", "activation"),
        ("return 1.0 - a**2", "return 1.0 - np.tanh(a) ** 2", "activation"),
        ("return 1.0 - a**2", "return a * (1.0 - a)", "activation"),
        ("b - eta / n * g", "b - eta * g", "scale"),
    ],
    "update_in_place": [
        ("error = targets - output", "error = output - targets", "sign"),
        ("d_output.dot(self.w_out.T)", "error.dot(self.w_out.T)", "wrong-operand activation"),
        ("logistic(self.hidden, deriv=True)", "logistic(self.hidden)", "activation"),
        ("self.b_hidden +=", "self.b_hidden -=", "sign"),
    ],
    "loss_and_gradient": [
        ("2 * reg * W", "reg * W", "scale missing-path"),
        ("dW[:, j] += p[j]", "dW[:, j] = p[j]", "missing-path"),
        ("dW /= count", "dW /= classes", "scale"),
    ],
    "cost_and_cache": [
        ("np.multiply(dA1, np.int64(Z1 > 0))", "dA1", "activation"),
        ("dZ2 = A2 - Y", "dZ2 = (A2 - Y) * A2 * (1 - A2)", "activation loss"),
        ("np.dot(dZ2, A1.T)", "np.dot(dZ2, Z1.T)", "wrong-operand"),
        ("np.sum(dZ1, axis=1, keepdims=True)", "np.sum(dZ1, axis=1)", "shape"),
    ],
    "batch_norm": [
        ("np.sum(dout * xhat", "np.sum(dout * centred", "wrong-operand"),
        ("/ std**3", "/ std**2", "derivative"),
        (" - dcentred.mean(axis=0)", "", "missing-path"),
    ],
    "convolution": [
        ("signal.convolve2d", "signal.correlate2d", "transpose"),
        ("image_gradient += ", "image_gradient = ", "missing-path"),
        (" * (1 - self.output**2)", "", "activation"),
    ],
    "recurrent": [
        ("R.T @ draw", "R @ draw", "transpose"),
        ("hs[t - 1].T", "hs[t].T", "wrong-operand"),
        (" + carried", "", "missing-path"),
        ("R.T @ draw", "R.T @ dh", "wrong-operand activation"),
        ("dc += draw", "dc = draw", "missing-path"),
    ],
    "returned_update": [
        ("np.mean(residual)", "np.sum(residual)", "scale"),
        ("w = w - alpha", "w = w + alpha", "sign"),
    ],
    "without_numpy": [
        ("(1 - self.h[j] ** 2)", "self.h[j] * (1 - self.h[j])", "activation"),
        ("below * x[i]", "top * x[i]", "wrong-operand"),
    ],
    "script_with_globals": [
        ("dhidden[hidden <= 0] = 0", "dhidden[hidden < 0] = 0", "activation"),
        ("(dhidden) + reg * W1", "(dhidden)", "missing-path"),
        ("np.sum(dhidden, axis=0", "np.mean(dhidden, axis=0", "scale"),
    ],
    "script_with_a_class": [
        ("np.where(self.z > 0, 1, 0.1)\n", "(self.z > 0)\n", "activation"),
        ("self.u -= lr * 2 * miss * self.h", "self.u -= lr * 2 * miss * self.z", "wrong-operand"),
    ],
}


def planted(name, source):
    for right, wrong, kinds in CHOSEN.get(name, ()):
        start = source.index(right, source.index("# backward"))
        changed = source[:start] + wrong + source[start + len(right) :]
        yield Mutant(changed, source.count("\n", 0, start) + 1, "chosen", tuple(kinds.split()))
