"""A function of rows as an ONNX model.

A program has fixed shapes, so the function is traced at two numbers of rows. What differs between the two is
computed from the input's shape, and the result is tried against the function at other numbers of rows.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.reference import ReferenceEvaluator

from tinygrad_mlp.autograd import tree
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.errors import UnsupportedError
from tinygrad_mlp.nn.inputs import Array
from tinygrad_mlp.training.onnx.builder import ROWS, Builder, Twin, not_free, tensor_type
from tinygrad_mlp.training.onnx.forms import write_op
from tinygrad_mlp.training.onnx.lowering import lowered

_OPSET = 18
_TRIED_ROWS = (1, 2, 300)
_MOST_BYTES = 2**31 - 2**20  # of one protocol buffer


def to_onnx(function: Callable[..., Any], examples: Sequence[Array], output: str) -> onnx.ModelProto:
    """`function(*inputs)` for any number of rows. `examples` has some rows of each input."""
    traces = [lowered(function, _rows(examples, count)) for count in ROWS]
    if len({tuple(map(len, parts)) for parts in traces}) > 1:
        raise not_free("it runs other ops for another number of rows")
    inputs, values, results = (
        [Twin(*pair) for pair in zip(*both, strict=True)] for both in zip(*traces, strict=True)
    )
    builder = Builder(dict(zip(inputs, _numbered("X", len(inputs)), strict=True)))
    for value in values:
        write_op(builder, value)
    outputs = dict(zip(_numbered(output, len(results)), results, strict=True))
    for name, result in outputs.items():
        builder.nodes.append(helper.make_node("Identity", [builder.name(result)], [name]))
    if sum(len(x.raw_data) for x in builder.constants) > _MOST_BYTES:
        raise UnsupportedError("This model has more than the 2 GB of weights that one ONNX file can hold.")
    described = (
        [_described(builder.name(x), x) for x in inputs],
        [_described(*item) for item in outputs.items()],
    )
    model = helper.make_model_gen_version(
        helper.make_graph(builder.nodes, "model", *described, builder.constants),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        producer_name="tinygrad_mlp",
    )
    _try_out(model, function, examples)
    return model


def _rows(examples: Sequence[Array], count: int) -> list[Tensor]:
    return [Tensor(X[np.arange(count) % len(X)]) for X in examples]


def _numbered(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}{i}" for i in range(count)]


def _described(name: str, x: Twin) -> onnx.ValueInfoProto:
    pairs = zip(x.first.shape, x.second.shape, strict=True)
    shape = [a if a == b else "rows" if (a, b) == ROWS else None for a, b in pairs]
    return helper.make_tensor_value_info(name, tensor_type(x.first.dtype), shape)


def _try_out(model: onnx.ModelProto, function: Callable[..., Any], examples: Sequence[Array]) -> None:
    evaluator = ReferenceEvaluator(model)
    for count in _TRIED_ROWS:
        inputs = _rows(examples, count)
        with np.errstate(all="ignore"):
            try:
                expected = tree.flatten(function(*inputs))[0]
            except (ValueError, IndexError):  # too few rows for the model itself
                continue
            try:
                found: Any = evaluator.run(
                    None, {i.name: x.numpy() for i, x in zip(model.graph.input, inputs, strict=True)}
                )
            except Exception as error:
                raise not_free(f"its ONNX form fails on {count} rows") from error
            if not all(map(_agree, found, expected)):
                raise not_free(f"its ONNX form gives other results on {count} rows")


def _agree(found: Any, expected: Any) -> bool:
    """To well beyond rounding, which a deep model magnifies, and well within what a wrong count would do."""
    found, expected = (np.asarray(x, float).ravel() for x in (found, expected))
    size = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return found.shape == expected.shape and np.allclose(
        found, expected, 0, 1e-3 * size + 1e-6, equal_nan=True
    )
