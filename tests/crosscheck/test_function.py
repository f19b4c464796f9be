import numpy as np
import torch

import tinygrad_mlp as tm


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * torch.sigmoid(x)

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        s = torch.sigmoid(x)
        return grad * (s + x * s * (1 + s))


def test_the_backward_of_a_torch_function_is_mended():
    def loss(x):
        return Swish.apply(torch.tensor(x)).square().sum().item()

    def hand(x):
        x = torch.tensor(x, requires_grad=True)
        Swish.apply(x).square().sum().backward()
        return x.grad.numpy()

    report = tm.compare(loss, hand, np.array([0.5, -1.0, 2.0]))
    assert (report.method, report.fix) == ("finite differences", "return grad * (s + x * s * (1 - s))")
