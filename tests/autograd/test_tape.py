"""Recording, the backward walk, and the life of a tape."""

import asyncio
import copy
import gc
import pickle
import threading
import tracemalloc
import weakref
from unittest import mock

import numpy as np
import pytest

import tinygrad_mlp as tm
from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.array.backward import PLAIN, gradients, replacing
from tinygrad_mlp.autograd.records import ancestors


@pytest.fixture
def x():
    return tm.Tensor([1.0, 2.0, 3.0], requires_grad=True)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("step", [lambda y: y + 1.0, lambda y: y[::-1]], ids=["ops", "views"])
def test_a_long_chain_needs_no_recursion_and_no_collector(x, step, no_collector):
    y = x * 2
    first = weakref.ref(y._value)
    for _ in range(50_000):
        y = step(y)
    y.sum().backward(retain_graph=True)
    assert x.grad.tolist() == [2, 2, 2]
    del y
    assert first() is None


def test_a_running_total_does_not_keep_saved_arrays(x, no_collector):
    total, saved = 0, []
    for _ in range(3):
        hidden = tm.sigmoid(x)
        saved.append(weakref.ref(hidden._value))
        loss = np.log(hidden).sum()
        loss.backward()
        total += loss
    del hidden
    assert [array() for array in saved] == [None] * 3


def test_a_large_constant_used_many_times_is_copied_once():
    constant, w = np.ones((200, 200)), tm.Tensor(np.ones((200, 200)), True)
    held, v = w.data, tm.Tensor(np.ones(200), True)
    tracemalloc.start()
    results = [(constant @ v, w @ v, np.einsum("ij,j", constant, v)) for _ in range(20)]
    used = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert used < 4 * held.nbytes, len(results)


def test_a_second_backward_needs_retain_graph(x):
    trunk = x * x
    trunk.sum().backward(retain_graph=True)
    (2 * trunk).sum().backward()
    assert x.grad.tolist() == [6, 12, 18]
    with pytest.raises(tm.TapeError, match="retain_graph"):
        trunk.sum().backward()
    assert x.grad.tolist() == [6, 12, 18]


def test_gradients_accumulate_until_they_are_cleared(x):
    x.sum().backward()
    x.grad *= 5
    x.sum().backward()
    assert x.grad.tolist() == [6, 6, 6]
    x.grad = None
    x.backward([1, 2, 3])
    assert x.grad.tolist() == [1, 2, 3]


def test_gradients_share_no_memory(x):
    other, seed = tm.Tensor(np.zeros(3), True), np.ones(3)
    (x + other).backward(seed)
    x.grad[:] = 7
    seed[:] = 9
    assert other.grad.tolist() == [1, 1, 1]
    other.grad = seed
    seed[:] = 0
    assert other.grad.tolist() == [9, 9, 9]


def test_only_leaves_and_retained_results_get_a_grad(x):
    kept, passed = x * 2, x * 3
    kept.retain_grad()
    (kept * passed).sum().backward()
    with pytest.warns(UserWarning, match="retain_grad"):
        assert (kept.grad.tolist(), passed.grad) == ([3, 6, 9], None)
    assert (x.is_leaf, kept.is_leaf, kept.detach().is_leaf) == (True, False, True)


def test_a_frozen_or_dropped_leaf_gets_nothing(x):
    loss = (x * tm.Tensor(2.0, True)).sum()
    x.requires_grad = False
    loss.backward()
    assert x.grad is None
    assert not (x * 2).requires_grad


def test_no_grad_nests_decorates_and_survives_errors(x):
    @tm.no_grad()
    def doubled(depth):
        return doubled(depth - 1) if depth else x * 2

    with pytest.raises(ZeroDivisionError), tm.no_grad():
        assert not doubled(2).requires_grad
        assert not (x * 2).requires_grad
        raise ZeroDivisionError
    assert not doubled(1).requires_grad
    assert (x * 2).requires_grad


def test_no_grad_in_another_thread_leaves_this_one_recording(x):
    inside, done = threading.Event(), threading.Event()

    @tm.no_grad()
    def wait():
        inside.set()
        done.wait()

    thread = threading.Thread(target=wait)
    thread.start()
    inside.wait()
    recorded = (x * 2).requires_grad
    done.set()
    thread.join()
    assert recorded


@pytest.mark.parametrize("shape", [(), (3,)])
def test_indexing_mixed_with_other_uses_adds_up(shape):
    x = tm.Tensor(np.ones(shape), True)
    shared = x + 0 if shape else x
    shared.retain_grad()
    result = shared[None][0] + shared[...] + shared * 2 + shared[...] + shared
    result.retain_grad()
    result.sum().backward()
    assert np.array_equal(shared.grad, np.full(shape, 6))
    assert np.array_equal(result.grad, np.ones(shape))


def test_stacking_very_many_pieces():
    x = np.arange(300.0)
    assert np.array_equal(
        tm.grad(lambda x: np.stack([entry * entry for entry in x]) @ x.detach())(x), 2 * x * x
    )


def test_the_walk_can_keep_gradients_and_take_other_rules(x):
    hidden = x * x
    loss = hidden.sum()
    nodes = ancestors([loss._node])
    doubled = {loss._node: [lambda xp, g, *_, **params: 2 * g]}
    grads = gradients({loss._node: np.float64(1)}, set(nodes), replacing(PLAIN, doubled))
    assert [grads[node].tolist() for node in nodes] == [[4, 8, 12], [2, 2, 2], 1]
    assert not hidden._node.released


def test_the_tape_prints_as_a_table(x):
    z = np.ones((2, 3)) @ x + tm.Tensor(0.5, True, name="b")
    z.name = "z"
    loss = (tm.softmax(z).log() * 2).sum()
    assert [record.op for record in tm.tape(loss)] == ["matmul", "add", "softmax", "log", "multiply", "sum"]
    assert str(tm.tape(loss)).splitlines()[:3] == [
        "result  op        inputs              shape  dtype",
        "%1      matmul    const(2, 3), leaf1  (2,)   float64",
        "z       add       %1, b               (2,)   float64",
    ]
    loss.backward()
    assert tm.tape(loss)[4].inputs == ("%4", "const")
    assert tm.tape(x) == tm.tape(x.detach()) == ()


def test_a_long_tape_prints_its_two_ends(x):
    for _ in range(250):
        x = -x
    lines = str(tm.tape(x)).splitlines()
    assert [line.split()[0] for line in lines[100:103]] == ["%100", "...", "%151"]
    assert (len(lines), lines[101]) == (202, "... 50 more records ...")


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_leaves_and_ops_can_be_copied(x, clone):
    x.name = "x"
    twin, op = clone((x, ops.tanh))
    twin.sum().backward()
    assert (twin.tolist(), twin.name, x.grad, op) == ([1, 2, 3], "x", None, ops.tanh)
    with pytest.raises(tm.TapeError, match="detach"):
        clone(x * 2)


def test_indexing_in_a_loop_makes_one_array_of_zeros(x, monkeypatch):
    scatter = mock.Mock(wraps=ops.scatter.forward)
    monkeypatch.setattr(ops.scatter, "forward", scatter)
    sum(x).backward()
    assert (x.grad.tolist(), scatter.call_count) == ([1, 1, 1], 1)


def test_grad_releases_its_records():
    inside = []
    tm.grad(lambda x: inside.append(x * x) or inside[0])(1.0)
    assert inside[0]._node.released


def records():
    return (tm.Tensor(1.0, True) * 2).requires_grad


def test_no_grad_holds_in_a_generator_and_only_there():
    @tm.no_grad()
    def steps():
        try:
            yield (yield records()), records()
        except KeyError:
            yield records()
        return "done"

    running = steps()
    assert (next(running), records(), running.send(7)) == (False, True, (7, False))
    assert (running.throw(KeyError()), records()) == (False, True)
    with pytest.raises(StopIteration, match="done"):
        next(running)


def test_no_grad_holds_in_asynchronous_functions_and_only_there():
    @tm.no_grad()
    async def once():
        await asyncio.sleep(0)
        return records()

    @tm.no_grad()
    async def twice():
        yield records()
        await asyncio.sleep(0)
        yield records()

    async def other():
        return [(inside, records()) async for inside in twice()]

    async def both():
        return await asyncio.gather(once(), other())

    assert asyncio.run(both()) == [False, [(False, True)] * 2]
