"""Property-based testing for your own gradients: Hypothesis strategies, and searches built on them."""

from tinygrad_mlp.autograd.errors import require

require("hypothesis", "testing")

from tinygrad_mlp.testing.search import check_gradients, check_layer, check_vjp, compare_vjp  # noqa: E402
from tinygrad_mlp.testing.strategies import (  # noqa: E402
    MLPProblem,
    arrays,
    broadcastable_shapes,
    matmul_shapes,
    mlp_problems,
    probabilities,
    shapes,
    signature_shapes,
    tensors,
)

__all__ = [
    "MLPProblem",
    "arrays",
    "broadcastable_shapes",
    "check_gradients",
    "check_layer",
    "check_vjp",
    "compare_vjp",
    "matmul_shapes",
    "mlp_problems",
    "probabilities",
    "shapes",
    "signature_shapes",
    "tensors",
]
