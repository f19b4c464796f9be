"""Functions that turn a function into another: `grad` and its family, and `custom_op`."""
