"""Writes and views behave as NumPy's, and never change a gradient behind the tape's back."""

import operator

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

import tinygrad_mlp as tm
from tests.autograd.calls import Draw, assert_close
from tinygrad_mlp.autograd import convert
from tinygrad_mlp.autograd.ops import indexing

DERIVED = [
    lambda x: x.T,
    lambda x: x.reshape(-1),
    lambda x: x.T.reshape(-1),
    lambda x: x.reshape(x.shape[::-1]),
    lambda x: x.ravel(),
    lambda x: x.flatten(),
    lambda x: x.copy(),
    lambda x: x.T.copy(),
    lambda x: np.copy(x.T),
    lambda x: x.squeeze(),
    lambda x: np.flip(x),
    lambda x: np.atleast_2d(x).diagonal(),
    lambda x: np.broadcast_to(x, (2, *x.shape[-2:])) if x.ndim < 3 else x,
    lambda x: x * x / 4,
    lambda x: x.sum(),
]
STEP = 1e-30


class Mirror(RuleBasedStateMachine):
    """The same program on Tensors and on complex arrays, whose imaginary parts carry the exact derivative."""

    def __init__(self):
        super().__init__()
        rng = np.random.default_rng(0)
        start, self.direction = rng.normal(size=(2, 2, 3, 2))
        self.leaf = tm.Tensor(start, True)
        self.pairs = [(self.leaf * 1, start + STEP * 1j * self.direction)]
        self.pairs.append((np.zeros_like(self.leaf), np.zeros(start.shape, complex)))

    def chosen(self, data):
        return self.pairs[-1 - data.draw(st.integers(0, len(self.pairs) - 1))]

    @rule(data=st.data(), f=st.sampled_from(DERIVED))
    def derive(self, data, f):
        self.pairs.append(tuple(map(f, self.chosen(data))))

    @rule(data=st.data())
    def cut(self, data):
        tensor, array = self.chosen(data)
        if isinstance(array, np.ndarray):
            index = data.draw(hnp.basic_indices(array.shape, allow_newaxis=True, max_dims=4))
            self.pairs.append((tensor[index], array[index]))

    @rule(data=st.data(), update=st.sampled_from([operator.iadd, operator.imul, None]), indexed=st.booleans())
    def write(self, data, update, indexed):
        pair, sources = self.chosen(data), self.chosen(data)
        if not isinstance(pair[1], np.ndarray):
            return
        index = Draw(data.draw).index(pair[1].shape) if indexed or update is None else None

        def apply(x, source):
            fits = source.shape == (x.shape if index is None else pair[1][index].shape)
            new = np.tanh(source if fits else source.sum())
            if index is None and update:
                update(x, new)
            else:
                x[index] = update(x[index], new) if update else new

        if pair[1].flags.writeable:
            for x, source in zip(pair, sources, strict=True):
                apply(x, source)
        else:
            with pytest.raises(ValueError, match="read-only"):
                pair[0][...] = 0

    @invariant()
    def values_agree(self):
        for tensor, array in self.pairs:
            assert_close(tensor, array.real, 1e-9)

    def teardown(self):
        ours, theirs = (sum(np.sin(x).sum() for x in side) for side in zip(*self.pairs, strict=True))
        (ours + 0 * self.leaf.sum()).backward()
        assert_close((self.leaf.grad * self.direction).sum(), theirs.imag / STEP, 1e-8)


TestMirror = Mirror.TestCase
TestMirror.settings = settings(max_examples=2 * settings().max_examples, stateful_step_count=15)


@pytest.fixture
def w():
    return tm.Tensor([1.0, 2.0, 3.0], requires_grad=True)


@pytest.mark.parametrize("size", [3, 5000])
@pytest.mark.parametrize("holder", ["array", "Tensor", "an older .data", "an older view of .data"])
def test_overwriting_an_operand_before_backward_changes_nothing(size, holder):
    x, c = (
        tm.Tensor(np.ones(size), True),
        np.full(size, 2.0) if holder == "array" else tm.Tensor(np.full(size, 2.0)),
    )
    target = c if holder in ("array", "Tensor") else c.data if holder == "an older .data" else c.data[::-1]
    first = x * c
    target[:] = 100
    second = x * c
    target[:] = 0
    x.data[:] = 7
    (first + second).sum().backward()
    assert (x.grad == 102).all()


def test_overwriting_an_index_or_a_mask_before_backward_changes_nothing(w):
    index, mask, listed = np.array([0, 0]), w > 2, [1]
    loss = w[index].sum() + np.where(mask, w, 0).sum() + w[mask].sum() + w[listed].sum()
    index[:], mask[:], listed[0] = 1, True, 0
    loss.backward()
    assert w.grad.tolist() == [2, 1, 2]


@pytest.mark.parametrize("size", [2, 5000])
def test_the_comparison_of_copies_is_by_bits(size):
    zeros, nans = np.zeros(size), np.full(size, np.nan)
    assert convert.same_bytes(nans, nans.copy())
    assert not convert.same_bytes(zeros, np.append(zeros[1:], -0.0))
    assert not convert.same_bytes(zeros, zeros.view(np.int64))
    assert not convert.same_bytes(zeros, zeros[None])


def by_data(w):
    w.data -= w.grad


def by_assigning_data(w):
    w.data = w.data - w.grad


@tm.no_grad()
def in_place(w):
    w -= w.grad


@tm.no_grad()
def by_entry(w):
    for i in range(len(w)):
        w[i] -= w.grad[i]


@tm.no_grad()
def through_a_view(w):
    w[::-1].data[...] -= w.grad[::-1]


@pytest.mark.parametrize("update", [by_data, by_assigning_data, in_place, by_entry, through_a_view])
@pytest.mark.parametrize("hold", [False, True])
def test_every_way_to_update_a_parameter(w, update, hold):
    held, view = w.data if hold else None, w[:2]
    earlier = (w * w).sum()
    (w * w / 4).sum().backward()
    update(w)
    assert (w.tolist(), view.tolist(), w.is_leaf) == ([0.5, 1, 1.5], [0.5, 1], True)
    assert held is None or held.tolist() == w.tolist()
    w.grad = None
    (earlier + (view * view).sum()).backward()
    assert w.grad.tolist() == [2 + 1, 4 + 2, 6]


def test_constructing_detaching_and_reading_all_copy():
    source = np.ones(2)
    x = tm.Tensor(source)
    for other in (source, x.numpy(), np.array(x), x.detach().data, tm.Tensor(x).data, x.copy().data):
        other[:] = 5
    assert x.tolist() == [1, 1]
    made = [tm.transpose(source), tm.reshape(source, -1), tm.clip(source), np.round(tm.Tensor(source))]
    source[:] = 0
    assert [y.tolist() for y in made] == [[5, 5]] * 4


def test_an_augmented_assignment_moves_the_tensor_to_a_new_record(w):
    z = alias = w * 1
    z.name = "z"
    z.retain_grad()
    before = z * z
    z *= w
    z[z < 2] = 0
    assert z is alias
    assert [(r.op, r.name) for r in tm.tape(z)][-1] == ("where", "z")
    (before + 3 * z).sum().backward()
    assert (w.grad.tolist(), z.grad.tolist()) == ([2, 4 + 12, 6 + 18], [3, 3, 3])


@pytest.mark.parametrize("reduce", [np.sum, lambda x: x[0], lambda x: x @ x, lambda x: np.einsum("i->", x)])
def test_a_scalar_result_is_immutable_as_in_numpy(w, reduce):
    total = loss = reduce(w)
    total += 1
    assert loss.item() == reduce(w.numpy())


def test_a_write_to_the_reshape_of_an_einsum_reaches_it(w):
    def outer_without_its_second_entry(x):
        product = np.einsum("j,i", x, x + 1)
        product.reshape(-1)[1] = 0
        return product

    expected = outer_without_its_second_entry(w.numpy())
    assert expected[0, 1] == 0 and outer_without_its_second_entry(w).tolist() == expected.tolist()


@pytest.mark.parametrize("point", [2.0, 2, np.float32(2)])
def test_a_number_given_to_grad_is_immutable_too(point):
    def cube(x):
        y = x
        y *= x
        y *= x
        return y

    assert tm.value_and_grad(cube)(point) == (8, 12)


def test_a_write_keeps_the_dtype():
    x = tm.Tensor(np.ones(2, np.float32))
    x += np.ones(2)
    x[0] = np.float64(3)
    x[1:] = [[[4]]]
    assert (x.dtype, x.tolist()) == (np.float32, [3, 4])


def test_out_and_where_arguments_write_to_tensors(w):
    out = np.zeros_like(w)
    with np.errstate(all="raise"):
        assert np.divide(1, w - 1, out=out, where=w > 1) is out
    np.exp(out - out, out=out[::-1], where=[False, False, True])
    total = np.sum(out, out=np.zeros_like(w, shape=()))
    total.backward()
    assert (out.tolist(), w.grad.tolist()) == ([1, 1, 0.5], [0, -1, -0.25])
    with pytest.raises(tm.UnsupportedError, match="initial="):
        np.multiply.reduce(np.stack([w, w]), out=out, initial=2)


def test_sort_and_fill_work_in_place(w):
    y = -w
    y.sort()
    y[2:].fill(0)
    (y @ [1, 10, 100]).backward()
    assert w.grad.tolist() == [0, -10, -1]


def test_filling_a_large_array_entry_by_entry_is_refused_before_memory_runs_out(w, monkeypatch):
    monkeypatch.setattr(indexing, "_MOST_COPIED", 100 * 8000)
    out = np.zeros_like(w, shape=1000)
    for i in range(100):
        out[i] = w[0]
    with pytest.raises(tm.TapeError, match=r"np\.stack"):
        out[100] = w[0]


def view_made_without_recording(w):
    y = w * 2
    with tm.no_grad():
        view = y[:1]
    view += 1


@pytest.mark.parametrize(
    ("write", "error", "message"),
    [
        (lambda w: operator.iadd(w, 1), tm.TapeError, "no_grad"),
        (lambda w: operator.setitem(w[1:], 0, 1), tm.TapeError, "leaf"),
        (lambda w: tm.no_grad()(operator.iadd)(w * 2, 1), tm.TapeError, "gradient wrong"),
        (lambda w: setattr(w * 2, "data", np.ones(3)), tm.TapeError, "gradient wrong"),
        (view_made_without_recording, tm.TapeError, "made under no_grad"),
        (lambda w: (w * 2).data.fill(0), ValueError, "read-only"),
        (lambda w: (w * 2)[:1].data.fill(0), ValueError, "read-only"),
        (lambda w: np.asarray(w.detach()).fill(0), ValueError, "read-only"),
        (lambda w: np.broadcast_to(w.sum(), 2).fill(0), ValueError, "read-only"),
        (lambda w: np.copyto(w.detach(), 0), ValueError, "read-only"),
        (lambda w: np.multiply.at(w.detach(), 0, 2), tm.UnsupportedError, "cannot write"),
        (lambda w: operator.iadd(np.zeros(3), w), tm.TapeError, r"array = array \+ x"),
        (lambda w: operator.iadd(w * 1, np.ones((2, 3))), tm.ShapeError, r"\(2, 3\)"),
        (lambda w: operator.iadd(tm.Tensor([1, 2, 3]), w), TypeError, "float one"),
        (lambda w: operator.setitem(tm.Tensor([1, 2, 3]), 0, w[0]), TypeError, "drop the gradient"),
        (lambda w: operator.setitem(w * 1, slice(2), w), tm.ShapeError, "do not fit"),
        (lambda w: operator.setitem(w * 1, slice(2), np.ones((1, 2, 2))), tm.ShapeError, "do not fit"),
        (lambda w: setattr(w, "data", np.ones(2)), tm.ShapeError, "new Tensor"),
        (lambda w: setattr(w, "grad", np.ones(2)), tm.ShapeError, "does not fit"),
    ],
)
def test_a_write_that_cannot_be_honoured_is_refused(w, write, error, message):
    with pytest.raises(error, match=message):
        write(w)
    assert w.tolist() == [1, 2, 3]


def test_a_view_that_is_made_a_leaf_leaves_its_source():
    source = tm.Tensor([1.0, 2.0])
    view = source[:1]
    view.requires_grad = True
    source += 1
    (view * view).sum().backward()
    assert view.grad.tolist() == [2]


@pytest.mark.parametrize("update", [by_data, by_assigning_data, in_place, by_entry, through_a_view])
def test_every_way_to_update_a_parameter_compiles(w, update):
    def step():
        w.grad = None
        (tm.Tensor(w.detach()) * w / 2).sum().backward()
        update(w)

    compiled = tm.jit(step, backend="numpy")
    compiled()
    compiled()
    assert w.tolist() == [0.25, 0.5, 0.75]


@pytest.mark.filterwarnings("ignore:you are shuffling")
@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState])
def test_shuffle_is_right_or_refused_with_nothing_lost(make):
    rows = np.arange(12.0).reshape(6, 2)
    x = tm.Tensor(rows)
    for part in (x, x[1:]):
        with pytest.raises(tm.UnsupportedError, match="permutation"):
            make(0).shuffle(part)
    assert_close(x, rows)
    make(0).shuffle(x[:, 0])
    make(0).shuffle(rows[:, 0])
    x[0], rows[0] = x[1], rows[1]
    assert_close(x, rows)
