"""The matrix product, and every other product spelled with it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tinygrad_mlp.autograd.convert import as_tensor
from tinygrad_mlp.autograd.core.errors import ShapeError
from tinygrad_mlp.autograd.core.tensor import Tensor, apply
from tinygrad_mlp.autograd.ops.arithmetic import multiply
from tinygrad_mlp.autograd.ops.primitives import matmul_op
from tinygrad_mlp.autograd.ops.rearranging import diagonal
from tinygrad_mlp.autograd.ops.shapes import reshape, transpose
from tinygrad_mlp.autograd.ops.sparse import sparse_times
from tinygrad_mlp.autograd.ops.table import implements

_MOST_LABELS = 12  # of an einsum whose layout is asked of NumPy, which takes 2**labels steps


@implements(np.linalg.matmul)
def matmul(a: Any, b: Any) -> Tensor:
    """`a @ b`: (m, k) by (k, n) gives (m, n). Vectors and batches of matrices follow NumPy.

    >>> matmul([[1.0, 2.0]], [3.0, 4.0])
    Tensor([11.])
    """
    left, right = _ndim(a), _ndim(b)
    if left > 2 and right in (1, 2):  # one large product, not a batch of small ones
        batch = np.shape(a)[:-1]
        if np.shape(a)[-1] == np.shape(b)[0]:
            rows = reshape(a, (math.prod(batch), np.shape(a)[-1]))
            return apply(matmul_op, rows, b).reshape(batch + np.shape(b)[1:])
    if left <= 0 or right <= 0:
        if left < 0 or right < 0:
            return sparse_times(a, b) if left < 0 else sparse_times(b.T, transpose(a)).T
        return apply(matmul_op, as_tensor(a), as_tensor(b))  # raises the error for a scalar
    if left == 1 and right > 2:
        return apply(matmul_op, reshape(a, (1, -1)), b)[..., 0, :]
    return apply(matmul_op, a, b)


def _ndim(x: Any) -> int:
    """The number of axes, or -1 for a sparse matrix."""
    return x.ndim if isinstance(x, (Tensor, np.ndarray)) else -1 if hasattr(x, "tocoo") else np.ndim(x)


@implements(np.dot)
def dot(a: Any, b: Any) -> Tensor:
    """The sum of products over the last axis of `a` and the second to last, or only, axis of `b`."""
    if not _ndim(a) or not _ndim(b):
        return multiply(a, b)
    return matmul(a, b) if _ndim(b) <= 2 else tensordot(a, b, ([-1], [-2]))


@implements(np.vdot)
def vdot(a: Any, b: Any) -> Tensor:
    return matmul(reshape(a, -1), reshape(b, -1))


def vecdot(a: Any, b: Any) -> Tensor:
    if np.shape(a)[-1:] != np.shape(b)[-1:]:
        raise ValueError(f"vecdot needs last axes of one length, not shapes {np.shape(a)} and {np.shape(b)}.")
    terms = multiply(a, b)
    return terms.sum(-1, terms.dtype)


def matvec(a: Any, v: Any) -> Tensor:
    return matmul(_matrices(a), as_tensor(v)[..., None])[..., 0]


def vecmat(v: Any, a: Any) -> Tensor:
    return matmul(as_tensor(v)[..., None, :], _matrices(a))[..., 0, :]


def _matrices(a: Any) -> Any:
    if _ndim(a) < 2:
        raise ShapeError(f"Expected a matrix, and got shape {np.shape(a)}. For two vectors, use np.vecdot.")
    return a


@implements(np.inner)
def inner(a: Any, b: Any) -> Tensor:
    return tensordot(a, b, ([-1], [-1])) if _ndim(a) and _ndim(b) > 1 else dot(a, b)


@implements(np.outer, np.linalg.outer)
def outer(a: Any, b: Any) -> Tensor:
    """`out[i, j] = a[i] b[j]`, on the flattened operands."""
    return multiply(reshape(a, (-1, 1)), reshape(b, -1))


@implements(np.trace)
def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """`Σ a[i, i + offset]`."""
    return diagonal(a, offset, axis1, axis2).sum(-1)


@implements(np.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Tensor:
    """The sum of products over paired axes: two lists of them, or the last `axes` of `a` and first of `b`."""
    x, y = as_tensor(a), as_tensor(b)
    left, right = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    left, right = normalize_axis_tuple(left, x.ndim), normalize_axis_tuple(right, y.ndim)
    if [x.shape[i] for i in left] != [y.shape[j] for j in right]:
        raise ShapeError(f"tensordot cannot pair axes {left} of {x.shape} with axes {right} of {y.shape}.")
    paired = dict(zip(right, left, strict=True))
    x_labels, y_labels = list(range(x.ndim)), [paired.get(j, x.ndim + j) for j in range(y.ndim)]
    return _contract(x, x_labels, y, y_labels, set(x_labels) ^ set(y_labels))[0]


def _contract(x: Tensor, xs: list[Any], y: Tensor, ys: list[Any], keep: set[Any]) -> tuple[Tensor, list[Any]]:
    """Multiply two labelled operands, summing the shared labels that are not in `keep`, as one matmul."""
    size = dict(zip(xs + ys, x.shape + y.shape, strict=True))
    batch = [label for label in xs if label in ys and label in keep]
    summed = [label for label in xs if label in ys and label not in keep]
    rows, columns = [label for label in xs if label not in ys], [label for label in ys if label not in xs]

    def grouped(operand: Tensor, labels: list[Any], *groups: list[Any]) -> Tensor:
        groups = (batch, *groups) if batch else groups
        moved = transpose(operand, [labels.index(label) for group in groups for label in group])
        return moved.reshape([math.prod(size[label] for label in group) for group in groups])

    left, right = grouped(x, xs, rows, summed), grouped(y, ys, summed, columns)
    if not summed:
        product = left * right
    elif batch and not rows and not columns:
        product = (left[:, 0, :] * right[:, :, 0]).sum(-1, np.promote_types(x.dtype, y.dtype))
    else:
        product = apply(matmul_op, left, right)
    labels = batch + rows + columns
    return product.reshape([size[label] for label in labels]), labels


@implements(np.einsum)
def einsum(*operands: Any, optimize: Any = False) -> Tensor:
    """`np.einsum`, always contracted in pairs, the smallest result first."""
    terms, output = _einsum_terms(operands)
    size: dict[Any, int] = {}
    for x, labels in terms:
        for label, n in zip(labels, x.shape, strict=True):
            if size.setdefault(label, n) not in (1, n) and n != 1:
                raise ShapeError(f"einsum found lengths {size[label]} and {n} for the same index, {label!r}.")
            size[label] = n if size[label] == 1 else size[label]

    def needed(*without: int) -> set[Any]:
        return {
            *output,
            *(label for i, (_, labels) in enumerate(terms) if i not in without for label in labels),
        }

    def result_size(pair: tuple[int, int]) -> int:
        return math.prod(size[label] for label in {*terms[pair[0]][1], *terms[pair[1]][1]} & needed(*pair))

    given = list(terms)
    for i, term in enumerate(terms):
        terms[i] = _simplified(*term, size, needed(i))
    while len(terms) > 1:
        i, j = min(((i, j) for j in range(len(terms)) for i in range(j)), key=result_size)
        terms[i] = _contract(*terms[i], *terms[j], needed(i, j))
        del terms[j]
    result, labels = terms[0]
    order = [labels.index(label) for label in output]
    result = transpose(result, order) if output else result[()]
    return result.copy() if order != sorted(order) and _is_in_rows(given, output, list(size)) else result


def _is_in_rows(terms: list[tuple[Tensor, list[Any]]], output: list[Any], labels: list[Any]) -> bool:
    """Whether NumPy lays a product out in rows, so that a write to its reshape reaches it."""
    if len(terms) == 1 or len(labels) > _MOST_LABELS:
        return False
    small = [(np.ones([min(n, 2) for n in x.shape]), some) for x, some in terms]
    operands: list[Any] = [part for x, some in small for part in (x, list(map(labels.index, some)))]
    return bool(np.einsum(*operands, list(map(labels.index, output))).flags.c_contiguous)


def _simplified(
    x: Tensor, labels: list[Any], size: dict[Any, int], needed: set[Any]
) -> tuple[Tensor, list[Any]]:
    """One operand at full size, without repeated labels, and summed over those that only it has."""
    full = tuple(size[label] for label in labels)
    x = x if full == x.shape else as_tensor(np.broadcast_to(x, full))
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            first, second = [i for i, other in enumerate(labels) if other == label][:2]
            x = diagonal(x, 0, first, second)
            labels = [other for i, other in enumerate(labels) if i not in (first, second)] + [label]
    alone = tuple(i for i, label in enumerate(labels) if label not in needed)
    return x.sum(alone, x.dtype) if alone else x, [label for label in labels if label in needed]


def _einsum_terms(arguments: Sequence[Any]) -> tuple[list[tuple[Tensor, list[Any]]], list[Any]]:
    """Each operand with a label per axis, and the output's labels. The axes of `...` get negative numbers."""
    if isinstance(arguments[0], str):
        inputs, arrow, wanted = arguments[0].replace(" ", "").replace("...", "…").partition("->")
        specs, operands = inputs.split(","), arguments[1:]
    else:
        lists = [*arguments[1::2], *arguments[len(arguments) // 2 * 2 :]]
        letters = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"  # `string` is slow to import
        specs = ["".join("…" if i is ... else letters[i] for i in labels) for labels in lists]
        operands, arrow = arguments[0 : len(arguments) // 2 * 2 : 2], "->" * (len(arguments) % 2)
        wanted = specs.pop() if arrow else ""
    tensors = [as_tensor(x) for x in operands]
    dtype = np.result_type(*(x.dtype for x in tensors))
    tensors = [x.astype(dtype, copy=False) for x in tensors]
    # NumPy judges the subscripts, on operands of one entry each.
    np.einsum(
        (",".join(specs) + arrow + wanted).replace("…", "..."), *(np.ones((1,) * x.ndim) for x in tensors)
    )

    def labelled(spec: str, hidden: int) -> list[Any]:
        before, dots, after = spec.partition("…")
        return [*before, *range(-hidden if dots else 0, 0), *after]

    hidden = [x.ndim - len(spec) + 1 if "…" in spec else 0 for x, spec in zip(tensors, specs, strict=True)]
    if not arrow:
        used = "".join(specs).replace("…", "")
        wanted = "…" + "".join(sorted(label for label in used if used.count(label) == 1))
    terms = [(x, labelled(spec, n)) for x, spec, n in zip(tensors, specs, hidden, strict=True)]
    return terms, labelled(wanted, max(hidden))
