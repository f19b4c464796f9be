"""The engine. `core/` is all of the mechanism; `ops/`, `array/` and `transforms/` widen it in turn."""

from tinygrad_mlp.autograd import array as array  # gives Tensor its operators and methods
