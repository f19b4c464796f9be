"""A small autograd engine on NumPy, a gradient checker that names the wrong line, and a fast MLP."""

import importlib
from typing import TYPE_CHECKING, Any

from tinygrad_mlp import autograd as autograd

# The public names, by module. Those above the engine load on first use, which keeps the import quick.
_PUBLIC = {
    "autograd.core.tensor": "Tensor",
    "autograd.core.errors": "ShapeError TapeError",
    "autograd.errors": "AnomalyError TraceError UnsupportedError",
    "autograd.ops": """
        abs add arccos arccosh arcsin arcsinh arctan arctan2 arctanh argmax argmin broadcast_to cholesky
        clip concatenate cos cosh cumsum det diag diagonal diff divide dot einsum elu exp expand_dims expm1
        flip gelu hypot inv leaky_relu log log1p log2 log10 log_sigmoid log_softmax logaddexp logsumexp
        matmul max maximum mean min minimum moveaxis multiply negative norm normal_cdf ones_like outer pad
        power prod ravel reciprocal relu repeat reshape roll sigmoid silu sin sinh slogdet softmax softplus
        solve sort split sqrt square squeeze stack std subtract sum swapaxes take take_along_axis tan tanh
        tensordot tile trace transpose var where xlogy zeros_like
        cho_solve expm polygamma solve_triangular
    """,
    "autograd.array.anomaly": "detect_anomaly",
    "autograd.array.listing": "tape",
    "autograd.array.random": "RandomStream",
    "autograd.array.recording": "no_grad",
    "autograd.transforms.batching": "vmap",
    "autograd.transforms.scan": "scan",
    "autograd.transforms.custom": "custom_op",
    "autograd.transforms.derivatives": "grad hessian hvp jacobian jvp value_and_grad vjp",
    "compiler": "jit EagerWarning RetraceWarning",
    "nn": "MLP",
    "training": "export fit load save",
    "training.minimizing": "minimize",
    "explain": "derive draw",
    "check": "compare compare_layer compare_mlp compare_training",
}
_PARTS = ("hand", "nn", "optim", "testing", "training")
_HOMES = {name: module for module, names in _PUBLIC.items() for name in names.split()}

if TYPE_CHECKING:
    from tinygrad_mlp import hand as hand
    from tinygrad_mlp import nn as nn
    from tinygrad_mlp import optim as optim
    from tinygrad_mlp import testing as testing
    from tinygrad_mlp import training as training
    from tinygrad_mlp.autograd.array.anomaly import *
    from tinygrad_mlp.autograd.array.listing import *
    from tinygrad_mlp.autograd.array.random import *
    from tinygrad_mlp.autograd.array.recording import *
    from tinygrad_mlp.autograd.core.errors import *
    from tinygrad_mlp.autograd.core.tensor import *
    from tinygrad_mlp.autograd.errors import *
    from tinygrad_mlp.autograd.ops import *
    from tinygrad_mlp.autograd.transforms.batching import vmap as vmap
    from tinygrad_mlp.autograd.transforms.custom import *
    from tinygrad_mlp.autograd.transforms.derivatives import *
    from tinygrad_mlp.autograd.transforms.scan import scan as scan
    from tinygrad_mlp.check import *
    from tinygrad_mlp.compiler import *
    from tinygrad_mlp.explain import *
    from tinygrad_mlp.nn import MLP as MLP
    from tinygrad_mlp.training import *
    from tinygrad_mlp.training.minimizing import minimize as minimize
else:
    __all__ = sorted([*_HOMES, "hand", "nn", "optim"])

    def __getattr__(name: str) -> Any:
        if name not in _PARTS and name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"{__name__}.{_HOMES.get(name, name)}")
        found = globals()[name] = module if name in _PARTS else getattr(module, name)
        return found

    def __dir__() -> list[str]:
        return sorted({*_HOMES, *_PARTS})
