"""The same NumPy functions under PyTorch's and JAX's checkers, at their default settings."""

import warnings

import jax
import jax.test_util
import numpy as np
import torch

from tinygrad_mlp.autograd import tree
from tinygrad_mlp.explain.recorded import entries_of_call

jax.config.update("jax_enable_x64", True)


def _by_position(loss, hand, args):
    """The arrays that `hand` has gradients for, and both functions as functions of those."""
    entries, structure = entries_of_call(loss, args), tree.flatten(args)[1]
    names = [name[1:] for name in hand(*args)]

    def call(f, arrays):
        given = dict(zip(names, map(np.array, arrays), strict=True))
        return f(*tree.unflatten(structure, [given.get(entry.name, entry.value) for entry in entries]))

    point = [next(entry.value for entry in entries if entry.name == name) for name in names]
    return point, lambda *xs: np.asarray(call(loss, xs), point[0].dtype), lambda *xs: call(hand, xs).values()


def torch_function(loss, hand, args):
    point, value, gradients = _by_position(loss, hand, args)

    class Loss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *xs):
            ctx.arrays = [x.detach().numpy() for x in xs]
            return torch.tensor(value(*ctx.arrays))

        @staticmethod
        def backward(ctx, g):
            return tuple(g * torch.tensor(np.array(x)) for x in gradients(*ctx.arrays))

    return Loss.apply, [torch.tensor(x, requires_grad=True) for x in point]


def torch_accepts(loss, hand, args):
    with warnings.catch_warnings(action="ignore"):
        try:
            return torch.autograd.gradcheck(*torch_function(loss, hand, args))
        except RuntimeError:
            return False


def jax_accepts(loss, hand, args):
    point, value, gradients = _by_position(loss, hand, args)
    f = jax.custom_vjp(value)
    f.defvjp(
        lambda *xs: (value(*xs), xs), lambda xs, g: tuple(np.asarray(g * x, g.dtype) for x in gradients(*xs))
    )
    try:
        jax.test_util.check_grads(f, point, order=1, modes=["rev"])
    except (AssertionError, ValueError, TypeError):
        return False
    return True


PEERS = {"torch gradcheck": torch_accepts, "JAX check_grads": jax_accepts}
