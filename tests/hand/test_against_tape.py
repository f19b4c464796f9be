"""The tape against the hand formulas, and proof that this comparison can fail."""

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import tinygrad_mlp as tm
from tests.autograd.calls import assert_close, fewer, finite_jacobian
from tinygrad_mlp import hand
from tinygrad_mlp.autograd import ops
from tinygrad_mlp.hand import network
from tinygrad_mlp.testing.strategies import MLPProblem, arrays, mlp_problems, shapes

NETWORK_2 = mlp_problems(activations=["sigmoid"], squash=True)


def scales(problem):
    """Each gradient's largest entry in a backward pass whose terms are all positive, so that none cancels."""
    cache, Y = problem.forward(), np.abs(problem.Y)
    P, (K, m), L = cache["P"], Y.shape, cache.depth
    if problem.squash:
        dP = Y / (Y * P).sum(0) / m
        dA = P * (dP + (P * dP).sum(0))
        found, dZ = {"dP": dP, f"dA{L}": dA}, dA * cache[f"A{L}"] * (1 + cache[f"A{L}"])
    else:
        found, dZ = {}, (np.abs(P) + Y) * {"softmax": 1, "sigmoid": 1 / K, "linear": 2 / K}[problem.head] / m
    for l in range(L, 0, -1):
        A = np.abs(cache[f"A{l - 1}"])
        dA = np.abs(problem.params[f"W{l}"].T) @ dZ
        found |= {f"dZ{l}": dZ, f"dW{l}": dZ @ A.T, f"db{l}": dZ.sum(1), f"dA{l - 1}": dA}
        dZ = dA * {"sigmoid": A * (1 + A), "tanh": 1 + A * A, "relu": A > 0}[problem.activation]
    return {name: gradient.max() for name, gradient in found.items()}


def by_primitives(problem):
    """Network 2 from matmul, add, sigmoid, softmax and log, with the examples as columns."""
    t = {name: tm.Tensor(value, True) for name, value in {**problem.params, "A0": problem.X}.items()}
    L = len(problem.sizes) - 1
    for l in range(1, L + 1):
        t[f"Z{l}"] = tm.add(tm.matmul(t[f"W{l}"], t[f"A{l - 1}"]), t[f"b{l}"])
        t[f"A{l}"] = tm.sigmoid(t[f"Z{l}"])
    t["P"] = tm.softmax(t[f"A{L}"], axis=0)
    for tensor in t.values():
        tensor.retain_grad()
    loss = -tm.log((problem.Y * t["P"]).sum(axis=0)).mean()
    loss.backward()
    return loss.item(), {f"d{name}": tensor.grad for name, tensor in t.items()}


def by_mlp(problem):
    model, t = problem.model(), {"A0": tm.Tensor(problem.X.T, True)}
    for l, (Z, A) in enumerate(model.layer_outputs(t["A0"]), 1):
        Z.retain_grad()
        A.retain_grad()
        t |= {f"Z{l}": Z} if A is Z else {f"Z{l}": Z, f"A{l}": A}
    loss = model.head_loss(A, problem.Y.T)
    loss.backward()
    grads = {f"d{name}": tensor.grad.T for name, tensor in t.items()}
    for l, layer in enumerate(model.layers, 1):
        grads |= {f"dW{l}": layer.weight.grad, f"db{l}": layer.bias.grad[:, None]}
    return loss.item(), grads


def assert_agree(by_tape, problem):
    cache = problem.forward()
    by_hand, (loss, grads) = network.backward(problem.params, cache, problem.Y), by_tape(problem)
    assert loss == pytest.approx(hand.loss(cache, problem.Y), rel=1e-9, abs=1e-9)
    for name, scale in scales(problem).items():
        if name != "dP" or by_tape is by_primitives:  # an MLP keeps P inside its loss
            assert grads[name].shape == by_hand[name].shape, name
            assert np.abs(grads[name] - by_hand[name]).max() <= 1e-12 * scale + 1e-300, name


@given(NETWORK_2)
def test_the_five_primitives_agree_with_the_hand_on_every_gradient(problem):
    assert_agree(by_primitives, problem)


@pytest.mark.parametrize("head", ["softmax", "sigmoid", "linear"])
@given(data=st.data())
def test_the_mlp_agrees_with_the_hand_on_every_gradient(head, data):
    assert_agree(by_mlp, data.draw(mlp_problems(heads=[head])))


@given(st.integers(0, 2**16), st.integers(1, 8))
def test_network_1_has_the_textbook_gradient(seed, m):
    rng = np.random.default_rng(seed)
    shapes = {"W1": (4, 3), "b1": (4, 1), "W2": (1, 4), "b2": (1, 1)}
    params = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    problem = MLPProblem(
        params, rng.normal(size=(3, m)), rng.integers(0, 2, (1, m)), "sigmoid", False, "sigmoid"
    )
    assert_agree(by_mlp, problem)
    assert_close(by_mlp(problem)[1]["dZ2"], (problem.forward()["A2"] - problem.Y) / m)


@given(mlp_problems(heads=["softmax", "sigmoid"], squash=False, scales=(0.5,), max_depth=2))
def test_the_gradient_of_the_probabilities_agrees_for_the_cross_entropies(problem):
    cache, Y = problem.forward(), problem.Y
    P = tm.Tensor(cache["P"], True)
    terms = (Y * np.log(P)).sum(0) if problem.head == "softmax" else Y * np.log(P) + (1 - Y) * np.log(1 - P)
    (-terms.mean()).backward()
    assert_close(hand.backward(problem.params, cache, Y)["dP"], P.grad)


@pytest.mark.parametrize("activation", hand.ACTIVATIONS)
@fewer(5)
@given(data=st.data())
def test_every_activation_agrees(activation, data):
    problem = data.draw(mlp_problems(activations=[activation], scales=(1.0,)))
    by_hand = hand.backward(problem.params, problem.forward(), problem.Y)
    for name, gradient in by_mlp(problem)[1].items():
        assert_close(gradient, by_hand[name], 1e-11)


@given(arrays(shapes(1, 1, 7), domain=(-40, 40)), st.floats(-100, 100))
def test_the_softmax_jacobian(a, shift):
    J, P = tm.jacobian(tm.softmax)(a), hand.softmax(a)
    assert_close(J, [[p * ((i == j) - q) for j, q in enumerate(P)] for i, p in enumerate(P)], 1e-15)
    assert_close(J, hand.softmax_jacobian(P), 1e-15)
    assert_close(J, J.T, 1e-15)
    assert_close(J.sum(axis=1), np.zeros(len(a)), 1e-15)
    assert_close(tm.jacobian(tm.softmax)(a + shift), J, 1e-13)
    assert_close(J, finite_jacobian(hand.softmax, a), 1e-8)


@given(mlp_problems(activations=["sigmoid", "tanh"], scales=(1.0,), max_depth=2))
def test_finite_differences_are_a_third_witness(problem):
    model = problem.model()
    weight, expected = model.layers[0].weight, by_mlp(problem)[1]["dW1"]

    def loss(entries):
        weight.data = entries.reshape(weight.shape)
        return model.loss(problem.X.T, problem.Y.T).item()

    assert_close(finite_jacobian(loss, problem.params["W1"].ravel()).reshape(weight.shape), expected, 1e-6)


@given(
    mlp_problems(activations=["sigmoid"], heads=["softmax", "sigmoid"], scales=(0.5,)),
    st.sampled_from([1.0, 0.1]),
)
def test_training_by_hand_and_by_tape_gives_the_same_weights(problem, lr):
    model, params = problem.model(), problem.params
    optimizer = tm.optim.SGD(model.parameters(), lr)
    for _ in range(15):
        cache = hand.forward(params, problem.X, problem.head, problem.squash)
        params = hand.update(params, hand.backward(params, cache, problem.Y), lr)
        optimizer.zero_grad()
        model.loss(problem.X.T, problem.Y.T).backward()
        optimizer.step()
    for l, layer in enumerate(model.layers, 1):
        assert_close(layer.weight, params[f"W{l}"], 1e-8)
        assert_close(layer.bias, params[f"b{l}"][:, 0], 1e-8)


def test_likelihood_and_cross_entropy_differ_for_soft_targets_only():
    scores = np.log([[0.2, 0.8]])
    for y, likelihood, entropy in [([0, 1], 0.8, 0.8), ([0.5, 0.5], 0.5, 0.4)]:
        assert tm.nn.likelihood_loss(tm.softmax(scores), [y]).item() == pytest.approx(-np.log(likelihood))
        assert tm.nn.cross_entropy(scores, [y]).item() == pytest.approx(-np.log(entropy))


def assert_caught(by_tape, culprit):
    """The very property that passes above must now fail, at the gradient that the fault first reaches."""

    @settings(phases=[Phase.generate], max_examples=25, report_multiple_bugs=False)
    @given(NETWORK_2)
    def agreement(problem):
        assert_agree(by_tape, problem)

    with pytest.raises(AssertionError, match=f"^{culprit}"):
        agreement()


def flipped_entry(p):
    J = np.diag(p) - np.outer(p, p)
    J[1, 0] *= -1
    return J


@pytest.mark.parametrize(
    "jacobian",
    [
        pytest.param(lambda p: np.diag(2 * p * p - p) - np.outer(p, p), id="diagonal as -P(1 - P)"),
        pytest.param(lambda p: np.diag(p + 2 * p * p) - np.outer(p, p), id="diagonal as P + P^2"),
        pytest.param(flipped_entry, id="entry (2, 1) as +P2 P1"),
    ],
)
def test_a_slip_in_the_jacobian_is_caught(jacobian, monkeypatch):
    monkeypatch.setattr(network, "softmax_jacobian", jacobian)
    assert_caught(by_primitives, "dA")


def repeated_activations(params, cache, grads):
    dZ, A = grads["dZ1"], cache["A0"]
    return {"dW1": sum(np.tile(a[:, None], len(dZ)) @ dz for a, dz in zip(A.T, dZ.T, strict=True))}


def unswapped_indices(params, cache, grads):
    W = params["W1"]  # in any layer but a square one, the shapes give this slip away
    return {"dA0": W @ grads["dZ1"]} if W.shape == W.T.shape else {}


@pytest.mark.parametrize(("slip", "culprit"), [(repeated_activations, "dW1"), (unswapped_indices, "dA0")])
def test_a_slip_in_a_layer_is_caught(slip, culprit):
    rng = np.random.default_rng(0)
    params = {"W1": rng.normal(size=(3, 3)), "b1": np.zeros((3, 1))}
    problem = MLPProblem(params, rng.normal(size=(3, 3)), np.eye(3), "softmax", True, "sigmoid")
    cache = problem.forward()
    grads = hand.backward(params, cache, problem.Y)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(AssertionError, match=f"^{culprit}"):
        patch.setattr(network, "backward", lambda *_: grads | slip(params, cache, grads))
        assert_agree(by_primitives, problem)


@pytest.mark.parametrize("by_tape", [by_primitives, by_mlp])
@pytest.mark.parametrize(
    ("op", "position"),
    [
        (ops.matmul_op, 0),
        (ops.matmul_op, 1),
        (ops.add, 0),
        (ops.add, 1),
        (ops.sigmoid_op, 0),
        (ops.softmax_op, 0),
        (ops.log_op, 0),
    ],
    ids=str,
)
def test_a_rule_that_is_off_by_one_part_in_a_billion_is_caught(op, position, by_tape, monkeypatch):
    rules = list(op.rules)
    rules[position] = lambda *args, right=rules[position], **params: right(*args, **params) * (1 + 1e-9)
    monkeypatch.setattr(op, "rules", rules)
    assert_caught(by_tape, "d")
