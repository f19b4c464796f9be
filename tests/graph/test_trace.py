"""`trace` is a pure function from a call to its program."""

import numpy as np
import pytest

import tinygrad_mlp as tm
from tinygrad_mlp.graph.canonical import Canonical
from tinygrad_mlp.graph.trace import RunEagerly, trace


def evaluate(program, *args):
    """Every value of a program, by the ops' own forwards."""
    known = {state.before: x for state, x in zip(program.arguments, args, strict=True) if state}
    known |= {state.before: state.source.numpy() for state in program.captured}
    for var in program.values:
        known[var] = var.op.forward(*(known.get(x, x.constant) for x in var.args), **var.params)
    return known


@pytest.mark.parametrize("simplify", [lambda program: program, lambda program: Canonical().program(program)])
def test_a_training_step_is_traced_without_being_taken(simplify):
    w = tm.Tensor([1.0, -2.0], requires_grad=True)
    optimizer = tm.optim.SGD([w], lr=0.25)

    def step(X, power):
        loss = np.sum((X @ w) ** power)
        loss.backward()
        optimizer.step()
        return loss

    program = simplify(trace(step, (np.ones((3, 2)), 2)))
    assert (w.tolist(), w.grad) == ([1, -2], None)

    X = np.arange(6.0).reshape(3, 2)
    values, (state,) = evaluate(program, X, 2), [s for s in program.captured if s.source is w]
    gradient = 2 * X.T @ X @ [1, -2]
    assert values[program.results[0].var] == np.sum((X @ [1, -2]) ** 2)
    assert values[state.grad_after].tolist() == gradient.tolist()
    assert values[state.after].tolist() == ([1, -2] - gradient / 4).tolist()


def test_a_trace_is_literal_and_the_simplifier_tidies_it():
    program = trace(
        lambda x: tm.softmax(x.T.T * 1) + tm.softmax(x) * (np.ones(2) + 1).sum(), [np.ones((3, 2))]
    )
    literal = ["transpose", "transpose", "multiply", "softmax", "softmax", "multiply", "add"]
    assert [var.kind for var in program.values] == literal
    assert [var.kind for var in Canonical().program(program).values][1:] == ["softmax", "multiply", "add"]


def test_what_no_program_can_stand_for_is_refused_and_taken_back():
    w = tm.Tensor([1.0], requires_grad=True)

    def looks(x):
        w.data = x
        return x if x > 0 else -x

    with pytest.raises(tm.TraceError, match="x if x > 0"):
        trace(looks, [np.full(1, 5.0)])
    with pytest.raises(RunEagerly, match="still on a tape"):
        trace(lambda x: w * x, [2.0])
    assert w.tolist() == [1]
