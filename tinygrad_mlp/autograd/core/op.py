"""An op is one record: a NumPy function, and a rule for the gradient of each of its inputs."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol

if TYPE_CHECKING:
    from tinygrad_mlp.autograd.core.tensor import Tensor

Value = Any  # an ndarray in a plain backward pass, a Tensor in one that records. Rules cannot tell which
Rule = Callable[..., Value]
Shape = tuple[int, ...]

# Ranges from which the tests draw an op's inputs.
REALS = (-3.0, 3.0)
POSITIVE = (0.2, 3.0)
UNIT = (-0.9, 0.9)

REGISTRY: list["Op"] = []


class Rules(Protocol):
    def __getitem__(self, position: int, /) -> Rule: ...


@dataclass
class EachInput:
    """The rules of an op with any number of inputs: `rule(position, xp, g, out, *inputs)`."""

    rule: Rule

    def __getitem__(self, position: int) -> Rule:
        return lambda *args, **params: self.rule(position, *args, **params)


@dataclass(eq=False, repr=False)
class Op:
    """A NumPy function and its derivatives. Calling it runs it, and records it on the tape.

    `rules[i](xp, g, out, *inputs, **params)` turns `g`, the gradient of the output, into that of input `i`,
    or returns None where that is zero. Rules use operators and `xp.<op>`, and never branch on values.
    An op without rules carries no gradient.

    `kind` is "elementwise"; "reduce", whose rule gets `g` and `out` with the reduced axes kept; "view",
    whose result may share memory; "matrices", for the last two axes of each input, as in `np.linalg`;
    "opaque", a user's code, about which nothing is assumed; or "other".
    """

    name: str
    forward: Callable[..., Any]
    rules: Rules | None = None
    _: KW_ONLY
    kind: Literal["elementwise", "reduce", "view", "matrices", "opaque", "other"] = "elementwise"
    # The rest describes the op to other parts. The core reads none of it.
    domain: tuple[float, float] = REALS
    selects: bool = False  # leaves entries out, which must then contribute exactly 0
    keeps_zeros: bool = False  # its rules turn a zero gradient into zero whatever the inputs hold
    composite: bool = False  # `forward` also runs on Tensors, so it can be taken apart
    expand: Callable[..., Any] | None = None  # the same in simpler ops, where `forward` is for arrays only
    batch: Callable[..., Any] | None = None  # how it runs on a batch, where its kind does not say
    explain: Callable[..., str] | None = None  # words for inputs whose shapes `forward` refused
    hint: str = ""  # the usual fix when it yields a NaN or an infinity
    doc: str = ""

    def __post_init__(self) -> None:
        self.__doc__ = self.doc or f"`np.{self.name}`, recorded on the tape."
        if self.kind != "opaque":
            REGISTRY.append(self)

    if TYPE_CHECKING:  # it is `tensor.apply`

        def __call__(self, *operands: Any, **params: Any) -> "Tensor": ...

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def __deepcopy__(self, memo: object) -> "Op":
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Built-in ops pickle by name, so that a model that holds one as its activation does too."""
        return super().__reduce_ex__(protocol) if self.kind == "opaque" else (named, (self.name,))


def named(name: str) -> Op:
    return next(op for op in REGISTRY if op.name == name)
