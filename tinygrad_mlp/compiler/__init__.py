"""`jit`: trace a function into a flat program, simplify it, plan its memory, and run it on a back end."""

from tinygrad_mlp.compiler.jit import EagerWarning, Jitted, RetraceWarning, jit

__all__ = ["EagerWarning", "Jitted", "RetraceWarning", "jit"]
