"""`vmap`: the function runs once, as if on one member, and a runner applies each op to the whole batch."""

import functools
import gc
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import ops, tree
from tinygrad_mlp.autograd.array.backward import TENSORS
from tinygrad_mlp.autograd.convert import as_tensor
from tinygrad_mlp.autograd.core.errors import ShapeError
from tinygrad_mlp.autograd.core.op import Op
from tinygrad_mlp.autograd.core.runner import mode, switched
from tinygrad_mlp.autograd.core.tape import Parents
from tinygrad_mlp.autograd.core.tensor import Tensor, wrap
from tinygrad_mlp.autograd.errors import TraceError
from tinygrad_mlp.autograd.ops.batching import BY_KIND, Batch, looped
from tinygrad_mlp.autograd.ops.odds import Crossing
from tinygrad_mlp.autograd.transforms.loops import Loop, Scan
from tinygrad_mlp.autograd.transforms.owning import Owning
from tinygrad_mlp.autograd.transforms.recording import fresh_record, is_recorded, results_of
from tinygrad_mlp.autograd.transforms.wrapping import transform


@functools.cache
def _weakly(scalar: type) -> type:
    """NumPy's scalars cannot be referred to weakly, but those of a subclass can."""
    return type(scalar.__name__, (scalar,), {})


class Batching(Owning):
    """An owned value is the first member of a batch, and means the whole of it."""

    transform, varies = "vmap", "from member to member"

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self._wholes: dict[int, tuple[Any, Tensor]] = {}

    def find(self, value: Any) -> Tensor | None:
        known = self._wholes.get(id(value))
        return None if known is None else known[1]

    def first(self, whole: Tensor, array: bool = False) -> Any:
        """The value that stands for `whole`. The batch is let go when that value is."""
        values = whole._value if self.size else np.zeros((1, *whole.shape[1:]), whole.dtype)
        value = values[0, ...]
        if not (array or value.ndim or value.dtype == bool):  # there is only one np.True_
            value = _weakly(value.dtype.type)(value)
        key, wholes = id(value), self._wholes
        wholes[key] = weakref.ref(value, lambda _: wholes.pop(key)), whole
        return value

    def own_array(self, value: Any) -> Any:
        return self.first(self._wholes[id(value)][1], array=True)

    def _operands(self, values: Sequence[Any], parents: Parents) -> tuple[Batch, list[Any]]:
        """For the inner runner. A whole batch is on the tape only where its member is."""
        operands, mapped = [], []
        for value, parent in zip(values, parents, strict=True):
            mapped.append((whole := self.find(value)) is not None)
            if whole is None:
                operands.append(TENSORS.operand(value, parent))
            else:
                operands.append(whole if parent or whole._node is None else whole.detach())
        return Batch(self.size, mapped), operands

    def run(self, op: Op, values: Sequence[Any], params: Mapping[str, Any], parents: Parents) -> Any:
        if self._wholes.keys().isdisjoint(map(id, values)):
            return self.inner.run(op, values, params, parents)
        try:
            with switched(runner=self.inner):
                batch, operands = self._operands(values, parents)
                return self.first((op.batch or BY_KIND.get(op.kind, looped))(op, batch, *operands, **params))
        except (ValueError, IndexError):
            self.inner.run(op, values, params, parents)  # if shapes are at fault, this names a member's
            raise

    def run_loop(self, loop: Loop, values: Sequence[Any], parents: Parents) -> list[Any]:
        """A loop over the batched step. A carry is batched from the start if it ever will be."""
        if self._wholes.keys().isdisjoint(map(id, values)):
            return self.inner.run_loop(loop, values, parents)  # type: ignore[no-any-return]
        with switched(runner=self.inner):
            batch, operands = self._operands(values, parents)
            (carries, xs, shared), (given, in_xs, in_shared) = loop.parts(operands), loop.parts(batch.mapped)
            count, batched = len(carries), loop.affected(batch.mapped)
            batched[:count] = batched[len(batched) - count :]  # as the last results, the carries, are

            def widened(values: list[Any], mapped: Sequence[bool]) -> list[Any]:
                return [
                    batch.spread(x, has) if due else x
                    for x, has, due in zip(values, mapped, batched, strict=False)
                ]

            def step(carries: list[Any], slices: list[Any]) -> list[Any]:
                mapped = [*batched[:count], *in_xs, *in_shared]
                found, results = over_members(loop.step, [*carries, *slices, *shared], mapped, self.size)
                return widened(results, found.mapped)

            xs = [x.swapaxes(0, 1) if mapped else x for x, mapped in zip(xs, in_xs, strict=True)]
            job = Scan(step, widened(carries, given), xs, loop.length, loop.reverse, pure=True)
            results = []
            for i, x in enumerate(mode.runner.scan(job)):
                whole = batch.spread(x, False) if not batched[i] else x if i < count else x.swapaxes(0, 1)
                # Its record will be one member's, so no value that passes for shared may have it.
                recorded = x.dtype.kind == "f" and any(parents)
                results.append(self.first(whole) if batched[i] or recorded else x._read())
            return results

    def member(self) -> Any:
        with switched(runner=self.inner):
            numbers = self.first(as_tensor(np.arange(self.size, dtype=np.uint64)))
        return self.inner.member() * self.size + wrap(numbers)

    def suspects(self, values: Sequence[Any]) -> Iterator[Sequence[Any]]:
        self.show_mode()
        wholes = list(map(self.find, values))
        given = [x if whole is None else whole._value for x, whole in zip(values, wholes, strict=True)]
        for found in self.inner.suspects(given):
            bad = ~np.isfinite(found[0])
            members = bad.any(tuple(range(1, bad.ndim))) if wholes[0] is not None else [bad.any()] * self.size
            for i in np.flatnonzero(members):
                yield [x if whole is None else x[i] for x, whole in zip(found, wholes, strict=True)]

    def leaks(self) -> bool:
        """Whether an owned value has outlived the function. A write of one is taken back."""
        if self._wholes:
            gc.collect()  # a local of the function may be in a cycle
        return bool(self.outlived(lambda x: self.find(x._value) is not None) or self._wholes)


def over_members(
    f: Callable[..., list[Any]], operands: Sequence[Any], mapped: Sequence[bool], size: int
) -> tuple[Batch, list[Any]]:
    """`f(operands)` for all members, and which results have, like the `mapped` operands, an axis of them."""
    runner = Batching(size)

    def member(x: Tensor) -> Tensor:
        whole = wrap(x._read(), x._node)
        value = runner.first(whole)
        return wrap(value, fresh_record(value) if whole._node and mode.recording else None)

    def run(members: list[Any]) -> tuple[Batch, list[Any]]:
        with runner:
            results = list(map(as_tensor, f(members)))
            values, parents = [x._read() for x in results], [x._node for x in results]
        return runner._operands(values, parents)

    try:
        batch, wholes = run([member(x) if each else x for x, each in zip(operands, mapped, strict=True)])
    finally:
        leaks = runner.leaks()
    if leaks:
        raise TraceError(
            "The function given to vmap keeps a value of one member: in a Tensor, a list or an attribute "
            "from outside it. Return that value, and vmap will stack it for all the members."
        )
    return batch, wholes


@transform
def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """Turn a function of one example into a function of a batch, with no loop in Python.

    `in_axes` says along which axis of each argument the examples lie, or None for an argument that they
    share: one answer for all, or a tuple with one for each. `out_axes` says the same of the results. Either
    may follow a container into its parts. Keyword arguments are mapped along their first axis.

    >>> vmap(np.dot, in_axes=(0, None))(np.array([[1.0, 2.0], [3.0, 4.0]]), np.array([10.0, 1.0]))
    array([12., 34.])
    """

    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = tree.flatten_present((args, kwargs))
        axes = _axes(structure, (in_axes, 0), "in_axes")
        each = [axis is not None for axis in axes]
        operands = [_first(x, axis) if m else x for x, axis, m in zip(leaves, axes, each, strict=True)]
        sizes = {len(x) for x, m in zip(operands, each, strict=True) if m}
        if len(sizes) != 1:
            raise ShapeError(
                f"vmap needs mapped arguments, all of one length, and got lengths {sorted(sizes)}. "
                "In in_axes, give None for an argument that the members share."
            )
        shape, entering, leaving = None, Crossing(), Crossing()

        def flat(members: list[Any]) -> list[Any]:
            nonlocal shape
            args, kwargs = tree.unflatten(structure, entering.unpack(members))
            results, shape = tree.flatten_present(f(*args, **kwargs))
            return leaving.pack(results, list(map(is_recorded, results)))  # the others end as arrays

        operands = entering.pack(operands, each)
        batch, wholes = over_members(flat, operands, entering.extended(each), sizes.pop())
        places = leaving.extended(_axes(shape, out_axes, "out_axes"))
        results = results_of(list(map(functools.partial(_placed, batch), wholes, batch.mapped, places)))
        return tree.unflatten(shape, leaving.unpack(results))

    return mapped


def _first(x: Any, axis: Any) -> Tensor:
    whole = as_tensor(x)
    if not -whole.ndim <= axis < whole.ndim:
        raise ShapeError(
            f"vmap cannot map over axis {axis} of a value of shape {whole.shape}. If the members share it, "
            "give None for it in in_axes. A list counts as a container: make a list of numbers an array."
        )
    return ops.moveaxis(whole, axis, 0) if axis else whole


def _placed(batch: Batch, x: Tensor, mapped: bool, axis: int | None) -> Any:
    if axis is None and mapped:
        raise ShapeError("A result with out_axes=None differs from member to member.")
    return x if axis is None else ops.moveaxis(batch.spread(x, mapped), 0, axis)


def _axes(structure: tree.Structure, axes: Any, name: str) -> list[int | None]:
    """An axis for each leaf. One that stands for a container holds for all that is in it."""
    if axes is None or isinstance(axes, int | np.integer) or structure == tree.NOTHING:
        return [axes if axes is None else int(axes) for _ in tree.paths(structure)]
    try:
        if structure is None:
            raise ValueError(f"Expected a number or None, and got {axes!r}.")
        given = tree.flatten_like((*structure[:2], [None] * len(structure[2])), axes)
    except ValueError as error:
        raise ValueError(f"{name} does not fit. {error}") from None
    return [axis for part, own in zip(structure[2], given, strict=True) for axis in _axes(part, own, name)]
