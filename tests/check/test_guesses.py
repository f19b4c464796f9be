"""Where names do not say what a function wants or leaves, shapes and numbers do; or no verdict is given."""

import numpy as np
import pytest

import tinygrad_mlp as tm

rng = np.random.default_rng(0)
X, Y = rng.normal(size=(6, 3)), np.eye(2)[rng.integers(0, 2, 6)]


class Net:
    def __init__(self):
        rng = np.random.default_rng(1)
        self.weights_matrix = [rng.normal(size=(3, 4)), rng.normal(size=(4, 2))]

    def scores(self, X):
        self.X, self.hidden = X, np.tanh(X @ self.weights_matrix[0])
        self.result = self.hidden @ self.weights_matrix[1]
        return self.result

    def probabilities(self, X):
        e = np.exp(self.scores(X))
        return e / e.sum(axis=1, keepdims=True)

    def cost(self, X, y):
        return np.sum((self.scores(X) - y) ** 2) / 2

    def both(self, top):
        back = top @ self.weights_matrix[1].T * (1 - self.hidden**2)
        return [self.X.T @ back, self.hidden.T @ top]

    def by_a_word(self, X, y):
        self.cost_grad_weights = self.both(self.result - y)

    def by_shapes_from_the_last_layer(self, X, y):
        self.slopes = self.both(self.result - y)[::-1]

    def with_a_wrong_sign(self, X, y):
        self.slopes = self.both(y - self.result)

    def with_no_gradients(self, X, y):
        self.noise = [np.random.default_rng(5).normal(size=shape) for shape in ((3, 4), (4, 2))]

    def with_two_that_fit(self, X, y):
        self.one, self.other = self.both(self.result - y), self.both(self.result)

    def from_the_targets(self, out_matrix):
        return self.both(self.result - out_matrix)

    def from_the_top(self, d_y):
        return self.both(d_y)


@pytest.mark.parametrize("name", ["by_a_word", "by_shapes_from_the_last_layer"])
def test_stored_gradients_need_no_usual_name(name):
    net = Net()
    report = tm.compare(net.cost, getattr(net, name), X, Y)
    assert report and len(report.rows) == 2, report


def test_a_failure_says_what_was_taken_for_the_gradients():
    net = Net()
    report = tm.compare(net.cost, net.with_a_wrong_sign, X, Y)
    assert report.fix and report.cause.kind == "sign" and "slopes[0] was taken for" in str(report), report


def test_arrays_that_only_fit_by_shape_are_not_called_wrong(monkeypatch):
    monkeypatch.setattr("tinygrad_mlp.check.comparison.SEARCH_SECONDS", 0.5)
    net = Net()
    report = tm.compare(net.cost, net.with_no_gradients, X, Y)
    assert report.verdict == "inconclusive" and "noise[0] was taken for" in str(report), report
    with pytest.raises(TypeError, match="stored no gradient"):
        tm.compare(net.cost, net.with_two_that_fit, X, Y)


def test_the_numbers_say_whether_a_parameter_wants_the_output_or_the_targets():
    net = Net()
    assert tm.compare((net.scores, "mse"), net.from_the_targets, X, Y)


@pytest.mark.parametrize(
    ("forward", "loss"),
    [("scores", "mse"), ("scores", "cross_entropy"), ("probabilities", "cross_entropy")],
)
def test_a_loss_by_name_gives_a_backprop_its_first_gradient(forward, loss):
    net = Net()
    report = tm.compare((getattr(net, forward), loss), net.from_the_top, X, Y)
    assert report and len(report.rows) == 2, report


def test_a_layer_may_store_its_input_gradient_under_any_name():
    class Square:
        def forward(self, x):
            self.twice, self.output = 2 * x, x**2

        def backward(self, passback):
            self.passback = passback * self.twice

    layer = Square()
    assert [
        row.name for row in tm.compare_layer(layer.forward, layer.backward, X).rows if row.verdict == "pass"
    ] == ["dx"]


def test_a_criterion_may_return_its_gradient_without_a_name():
    def criterion(out, y):
        return np.sum((out - y) ** 2) / 2, out - y

    net = Net()
    assert tm.compare((net.scores, criterion), net.from_the_top, X, Y)


def test_one_step_may_move_a_weight_before_a_loop_and_again_in_it():
    class Pulled:
        w = np.array([0.5, -1.0, 2.0])

        def cost(self, X):
            return np.sum(np.sin(X @ self.w))

        def step(self, X, lr):
            slopes = np.cos(X @ self.w)
            self.w -= lr * slopes[0] * X[0]
            for slope, x in zip(slopes[1:], X[1:], strict=True):
                self.w -= lr * slope * x

    model = Pulled()
    assert tm.compare(model.cost, model.step, X, lr=0.1)


def test_a_count_beside_a_list_of_gradients_is_passed_over():
    net = Net()
    assert tm.compare(net.cost, lambda X, y: (net.both(net.result - y), len(X)), X, Y)


class Affine:
    def __init__(self):
        self.params = {"W1": np.full((3, 2), 0.3), "b1": np.zeros(2)}

    def forward(self, x_):
        self.inputs = x = x_
        self.out = x = x @ self.params["W1"] + self.params["b1"]
        return x

    def again(self, x, y):
        miss = self.forward(x) - y
        return {"W1": x.T @ miss, "b1": miss.sum(axis=0, keepdims=True)}

    def if_given(self, y=()):
        return {"W1": self.inputs.T @ (self.out - y)}

    def under_another_key(self, y):
        self.params["W"] = self.params["W1"] - 0.1 * self.inputs.T @ (self.out - y)
        self.params["b1"] -= 0.1 * (self.out - y).sum(axis=0)


def test_an_output_called_x_is_not_the_backprops_input_and_a_row_stands_for_a_vector():
    layer = Affine()
    report = tm.compare((layer.forward, "mse"), layer.again, X, Y)
    assert report and "db1 has shape (1, 2) for (2,)" in str(report), report


def test_targets_with_a_default_are_given():
    layer = Affine()
    assert tm.compare((layer.forward, "mse"), layer.if_given, X, Y)


def test_a_weight_that_stays_while_its_bias_moves_fails():
    layer = Affine()
    report = tm.compare((layer.forward, "mse"), layer.under_another_key, X, Y)
    assert report.verdict == "fail" and report.first_wrong.endswith("W1"), report


def test_a_list_of_weights_with_one_left_out_does_not_pass():
    net = Net()
    report = tm.compare(net.cost, lambda X, y: net.both(net.result - y)[1:], X, Y)
    assert report.verdict == "inconclusive" and "weights_matrix[0] got none" in str(report), report


def test_a_key_of_another_name_goes_by_the_variable_under_it():
    def forward(x, gain):
        return x * gain, (x, gain)

    def backward(dout, cache):
        dgain = np.sum(dout, axis=0)
        return {"dx": dout * cache[1], "dW": dgain}

    def unnamed(dout, cache):
        return {"dx": dout * cache[1], "dW": np.sum(dout, axis=0)}

    assert tm.compare_layer(forward, backward, X, X[0]).first_wrong == "dgain"
    with pytest.raises(ValueError, match="'dW' matches no argument"):
        tm.compare_layer(forward, unnamed, X, X[0])


def test_a_decorator_without_wraps_hides_no_parameters():
    def as_a_number(f):
        def wrapper(*args, **kwargs):
            return f(*args, **kwargs).item()

        return wrapper

    @as_a_number
    def cost(out, y, W):
        return np.sum((out - y) ** 2) / 2 + np.sum(W**2)

    def hand(X, W, y):
        return {"dW": X.T @ (X @ W - y) + 2 * W}

    assert tm.compare((lambda X, W: X @ W, cost), hand, X=X, W=X[:3, :2], y=Y)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_fix_for_matrices_multiplies_entry_by_entry():
    def loss(W):
        return np.sum(1 / (1 + np.exp(-np.asmatrix(X) * W)))

    def hand(W):
        a = 1 / (1 + np.exp(-np.asmatrix(X) * W))
        delta = 1 - a
        return X.T * delta

    assert "np.multiply(" in tm.compare(loss, hand, X[:3, :2]).fix


class Plain:
    def __init__(self):
        self.W, self.b = np.random.default_rng(1).normal(size=(3, 2)), np.ones(2)

    def forward(self, X):
        self.X = X
        self.out = X @ self.W + self.b
        return self.out

    def gradients(self, X, y):
        return X.T @ (self.out - y), np.sum(self.out - y, axis=0)

    def step(self, grads, lr):
        dW, db = grads
        self.W, self.b = self.W - lr * dW, self.b - lr * db

    def with_a_wrong_product(self, out):
        return {"dW": self.X.T @ (out * np.arange(6))}  # which runs on class numbers

    def popping(self, X, y):
        old, self.both = self.both, []
        for gradient in self.gradients(X, y):
            self.both.append(old.pop(0) - 0.1 * gradient)


def test_a_step_that_cannot_run_on_what_its_names_ask_for_gets_what_it_can():
    net = Plain()
    assert tm.compare((net.forward, "mse"), (net.gradients, net.step), X, Y, lr=0.1)


def test_the_error_of_a_backprop_is_raised_though_it_runs_on_other_values(monkeypatch):
    monkeypatch.setattr("tinygrad_mlp.check.comparison.SEARCH_SECONDS", 0.3)
    net = Plain()
    with pytest.raises(ValueError, match="broadcast"):
        tm.compare((net.forward, "mse"), net.with_a_wrong_product, X, Y.argmax(axis=1))


def test_weights_may_leave_their_list_while_they_are_updated():
    net = Plain()
    net.both = [net.W, net.b]
    assert tm.compare((net.forward, "mse"), net.popping, X, Y, lr=0.1)


def test_a_parameter_that_is_none_by_default_gets_the_result_of_its_name():
    def forward(X, W):
        z = X @ W
        out = np.tanh(z)
        return out, z

    def backward(X, y, out, z=None):
        return {"dW": X.T @ ((out - y) / np.cosh(z) ** 2)}

    assert tm.compare((forward, "mse"), backward, X=X, W=np.ones((3, 2)), y=Y)
