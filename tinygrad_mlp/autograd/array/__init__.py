"""What makes a Tensor feel like an ndarray: methods, NumPy's functions, writes and errors."""

from tinygrad_mlp.autograd import quick
from tinygrad_mlp.autograd.array.eager import EAGER
from tinygrad_mlp.autograd.array.exits import Exits
from tinygrad_mlp.autograd.array.methods import ArrayMethods
from tinygrad_mlp.autograd.core.runner import Mode
from tinygrad_mlp.autograd.core.tensor import Tensor

for _name, _member in (vars(ArrayMethods) | vars(Exits)).items():
    if callable(_member) or isinstance(_member, property | int):
        setattr(Tensor, _name, _member)
Mode.runner = EAGER
quick.keep_freed_pages()
