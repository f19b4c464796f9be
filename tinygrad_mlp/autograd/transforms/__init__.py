"""Functions that turn a function into another: `grad` and its family, `vmap`, `scan` and `custom_op`."""
