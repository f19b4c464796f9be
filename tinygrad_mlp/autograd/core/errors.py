"""The two ways to misuse a tape."""


class ShapeError(ValueError):
    """Shapes that do not fit."""


class TapeError(RuntimeError):
    """A use of the tape that would lose a gradient or give a wrong one."""
