"""A function's ops as data, for `jit`, `derive` and export. Start at `trace.trace`."""
