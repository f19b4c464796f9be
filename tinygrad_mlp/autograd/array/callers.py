"""Who asks a Tensor for its values. Python does not say, but the caller's frame does."""

import dis
import functools
import itertools
from types import CodeType, FrameType

# Calls that ask for a number in so many words, or whose result has no slope to lose.
_HARMLESS = set("float % isnan isinf isfinite isclose floor ceil trunc sorted min max".split())  # noqa: SIM905


def is_assigning(frame: FrameType) -> bool:
    """Whether the frame is at a statement of the form `a[i] = b`."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] == "STORE_SUBSCR"


def is_sparse_product(frame: FrameType) -> bool:
    """Whether the frame is SciPy's `sparse @ x`, which makes an array of `x` and never asks it."""
    is_sparse = frame.f_globals.get("__name__", "").startswith("scipy.sparse.")
    return is_sparse and frame.f_code.co_name in ("_matmul_dispatch", "_mul_dispatch")


def wants_a_plain_number(frame: FrameType) -> bool:
    """Whether the frame is at `float(x)`, `"%f" % x` or the like, rather than at `math.log(x)`."""
    names = _called(frame.f_code, frame.f_lasti)
    if not names.isdisjoint(_HARMLESS):
        return True
    return any(frame.f_locals.get(name, frame.f_globals.get(name)) is float for name in names)


@functools.lru_cache(maxsize=256)
def _called(code: CodeType, offset: int) -> set[str]:
    """The names by which the instruction at `offset` found the function that it calls, or maps."""
    *earlier, running = (step for step in dis.get_instructions(code) if step.offset <= offset)
    if running.opname == "BINARY_OP":
        return {"%"}
    start, end = _span(running)
    inside = [step for step in earlier if start <= _span(step)[0] <= end and isinstance(step.argval, str)]
    mapped = {step.argval for before, step in itertools.pairwise(inside) if before.argval == "map"}
    return mapped | {step.argval for step in inside if _span(step)[0] == start}


def _span(step: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    """Where its source starts and ends, as lines and columns. A callee starts where its call does."""
    at = step.positions or dis.Positions()
    return (at.lineno or 0, at.col_offset or 0), (at.end_lineno or 0, at.end_col_offset or 0)
