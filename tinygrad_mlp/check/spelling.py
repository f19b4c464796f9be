"""What people's names say: whose gradient `dJdW1` or `nabla_w[0]` is, and which variable is a loss."""

import re
from typing import NamedTuple

from tinygrad_mlp.explain.recorded import Path

LOSS = re.compile(
    r"(?!d(er)?_?(loss|cost|L|J)|.*(grad|deriv|prime))(.*(loss|cost|mse|nll|entropy).*|J|L|objective)", re.I
)
DATA = re.compile(r"[xyt]s?|[xy]_\w+|\w+_[xy]|inputs?(_\w+)?|features|data|labels?|targets?", re.I)
_TARGET = re.compile(r"label|target|expect|desir|true|truth|correct|answer|gold|real|hot$|one_?hot", re.I)
_MAYBE_TARGET = re.compile(r"[yt]s?|(y|t)_\w+|\w+_[yt]|y(train|batch)|.*actual.*", re.I)
PREDICTION = re.compile(r"pred|hat|guess|prob|logit|score|estim", re.I)
OUTPUT = re.compile(rf".*(out|{PREDICTION.pattern}).*|a_?(\d+|l|last)?|[op]", re.I)
PLAINLY_AN_OUTPUT = re.compile(rf"out(put)?|.*({PREDICTION.pattern}).*|a_?(\d+|l|last)?|[op]", re.I)
RATE = re.compile(r"lr|eta|alpha|step(_?size)?|l(r|earn(ing)?)?_?rate|rate", re.I)
EPOCHS = re.compile(
    r".*(epoch|iter|iteration|passe)s|(n|num|nb|no|max)?_?steps|(n|num|max)_?(epoch|iter)|epoch", re.I
)
SETTING = re.compile(
    rf"{RATE.pattern}|.*(reg|lam|lmb|l2|decay|scale|beta|keep|drop|batch|num|size).*|[mn]", re.I
)
CACHE = re.compile(r".*(cache|memory|saved|ctx|activations|intermediate).*", re.I)
INCOMING = re.compile(
    r"d_\w+|d[A-Z]\w*|d(out|[yzhcxal]|loss|next|score|logit|value|input)\w{0,6}(?<!ta)|g|gy"
    r"|d(hidden|state|pred|prob|act)\w*|(?i:.*(grad|delta|error|upstream|deriv|diff|sensitiv|adjoint).*)"
)
OPTIMISER_STATE = re.compile(r"[vms]_?([dwb].*)?|.*(veloc|moment|prev|old|mem|cache|acc).*", re.I)

_WORD = re.compile(r"[A-Za-z]+|\d+")
_MARKS = re.compile(
    r"grad(i[ae]nt)?e?s?|nabla|deltas?|der(iv\w*)?|diff|partial|sensitiv\w*|adjoints?|wrt"
    r"|[dglj]|d([ljec]|loss|cost|error)"
)
_AFFIXES = re.compile(r"^(d([ljec]|loss|cost)d|grad(ient)?|delta|nabla|[dg])|grad(ient)?s?$")
_EMPTY = {"self", "param", "params", "parameters", "data", "value", "new", "updated", "next"}
_SAME = dict.fromkeys(["weight", "weights", "ws"], "w") | {"inputs": "input"}
_SAME |= dict.fromkeys(["bias", "biases", "bs", "threshold", "thresholds"], "b")


def as_a_target(name: str) -> int:
    """How much a name sounds like the targets: above 0 for `y`, more for `y_true`, and below for `y_hat`."""
    surely, maybe = bool(_TARGET.search(name)), bool(_MAYBE_TARGET.fullmatch(name))
    sound = 4 if surely else 3 if name == "t" else 2 * maybe
    return (
        sound
        - 5 * bool(PREDICTION.search(name))
        - 2 * (bool(OUTPUT.fullmatch(name)) and "actual" not in name)
    )


def is_an_output(name: str) -> bool:
    return bool(OUTPUT.fullmatch(name)) and as_a_target(name) <= 0


class Spelling(NamedTuple):
    words: frozenset[str]
    numbers: tuple[int, ...]

    @property
    def stems(self) -> frozenset[str]:
        """The words without what marks a gradient."""
        bare = (_AFFIXES.sub("", word) for word in self.words if not _MARKS.fullmatch(word))
        return frozenset(_SAME.get(word, word) for word in bare) - _EMPTY

    @property
    def is_a_weight(self) -> bool:
        return bool(self.stems & {"w", "b", "theta"})

    @property
    def is_just_a_weight(self) -> bool:
        """As `b1` is, and `weight_decay` is not."""
        return self.is_a_weight and len(self.stems) == 1

    def is_about(self, other: "Spelling") -> bool:
        return self.numbers == other.numbers and self.stems <= other.words | other.stems

    def is_gradient_of(self, other: "Spelling") -> bool:
        named = bool(self.stems) or any(word.startswith(("grad", "der", "diff")) for word in self.words)
        named |= self.words == {"g"} or (other.words == {"g"} and "g" in self.words)  # `d_g`, of a gain
        return named and self.is_about(other) and not self.words <= other.words


def spelling(path: Path) -> Spelling:
    tokens = _WORD.findall(" ".join(str(key) for key in path if not isinstance(key, type)).lower())
    words = frozenset(_SAME.get(token, token) for token in tokens if not token.isdigit())
    return Spelling(words - _EMPTY, tuple(int(token) for token in tokens if token.isdigit()))


def beside(a: Path, b: Path) -> tuple[Spelling, Spelling]:
    """The spellings of two paths from where they part, as `dW` and `W` of one layer."""
    shared = next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), 0)
    return spelling(a[shared:]), spelling(b[shared:])
