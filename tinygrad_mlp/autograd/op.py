"""An op is one record. The backward walk, the compiler, the checker and the printer all read it."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

# An ndarray in the quick backward pass, a Tensor in one that records. Rules cannot tell which.
Value = Any
Rule = Callable[..., Value]
Shape = tuple[int, ...]

# Ranges from which the tests draw an op's inputs.
REALS = (-3.0, 3.0)
POSITIVE = (0.2, 3.0)
UNIT = (-0.9, 0.9)

REGISTRY: list["Op"] = []


class Rules(Protocol):
    def __getitem__(self, position: int, /) -> Rule: ...


class EachInput:
    """The rules of an op with any number of inputs: `rule(position, xp, g, out, *inputs)`."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule

    def __getitem__(self, position: int) -> Rule:
        return lambda *args, **params: self.rule(position, *args, **params)


class Fused(NamedTuple):
    """What one record does for a whole run of ops, which saves time in small networks: see `nn/fused.py`."""

    shares: Callable[..., Sequence[Value]]  # `(g, node, selected)` gives the gradients of all the inputs
    split: Callable[..., None]  # `(node)` turns it into ordinary records


@dataclass(eq=False, repr=False)
class Op:
    """A NumPy function and its derivatives.

    `rules[i](xp, g, out, *inputs, **params)` turns `g`, the gradient of the output, into that of input `i`,
    or returns None where that is zero. Rules use operators and `xp.<op>`, and never branch on values.
    An op without rules carries no gradient.

    `kind` says what the walk does for the rules. "elementwise": it sums broadcasting away. "reduce": `g` and
    `out` arrive with the reduced axes kept, and the result is broadcast to the input. "view": nothing, but
    the result may share memory as NumPy's does. "opaque" is a user's code, about which nothing is assumed.
    """

    name: str
    forward: Callable[..., Any]
    rules: Rules | None = None
    _: KW_ONLY
    kind: Literal["elementwise", "reduce", "view", "opaque", "other"] = "elementwise"
    domain: tuple[float, float] = REALS
    selects: bool = False  # leaves entries out, which must then contribute exactly 0
    keeps_zeros: bool = False  # its rules turn a zero gradient into zero whatever the inputs hold
    selected_rules: Rules | None = None  # for use behind a selection, where masking the result is not enough
    add_into: Callable[..., None] | None = None  # adds the first rule's result to an array, in place
    composite: bool = False  # `forward` also runs on Tensors, so the compiler can see into it
    expand: Callable[..., Any] | None = None  # the same in simpler ops, where `forward` is for arrays only
    fused: Fused | None = None  # in place of rules, where it stands for several ops
    explain: Callable[..., str] | None = None  # words for inputs whose shapes `forward` refused
    hint: str = ""  # the usual fix when it yields a NaN or an infinity
    doc: str = ""

    def __post_init__(self) -> None:
        self.__doc__ = self.doc or f"`np.{self.name}`, recorded on the tape."
        if self.kind != "opaque" and self.fused is None:
            REGISTRY.append(self)

    if TYPE_CHECKING:  # set below

        def __call__(self, *operands: Any, **params: Any) -> "tensor.Tensor": ...

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def __deepcopy__(self, memo: object) -> "Op":
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Built-in ops pickle by name, so that a model that holds one as its activation does too."""
        return super().__reduce_ex__(protocol) if self.kind == "opaque" else (named, (self.name,))


def named(name: str) -> Op:
    return next(op for op in REGISTRY if op.name == name)


from tinygrad_mlp.autograd import tensor  # noqa: E402  (a Tensor applies ops, and an op makes Tensors)

Op.__call__ = tensor.apply  # type: ignore[method-assign, assignment]
