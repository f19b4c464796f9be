"""What people's names say: whose gradient `dJdW1` or `nabla_w[0]` is, and which variable is a loss."""

import re
from typing import NamedTuple

from tinygrad_mlp.explain.recorded import Path

LOSS = re.compile(
    r"(?!d_?(loss|cost|L|J)|.*(grad|deriv|prime))(.*(loss|cost|mse|nll|entropy).*|J|L|objective)", re.I
)
DATA = re.compile(r"[xyt]s?|[xy]_\w+|inputs?|features|data|labels?|targets?", re.I)
TARGET = re.compile(
    r"[yt]s?|y_?(true|train|batch|one_?hot)|.*(label|target|actual|expected|true|truth).*", re.I
)
OUTPUT = re.compile(r"y_?hat|.*(out|pred|prob|logit|score|guess).*|a(\d+|l)?|[op]", re.I)
ACTIVATIONS = re.compile(
    r"([azhc]s?_?(\d*|prev|last|next)|(hidden_?)?states?|hidden)(\[.*\])?"
    r"|y_?hat|(out|pred|prob|score|logit|acc|activ|cache).*",
    re.I,
)
RATE = re.compile(r"lr|eta|alpha|step(_?size)?|l(earn(ing)?)?_?rate|rate", re.I)
EPOCHS = re.compile(
    r"(n|num|nb|no|max|n_of)?_?(epoch|iter|iteration|step)s|(n|num|max)_?(epoch|iter)|epoch", re.I
)
CACHE = re.compile(r".*(cache|memory|saved|ctx|activations|intermediate).*", re.I)
UPSTREAM = re.compile(r"d[^a].*|da(_.*|\d*|L)|.*(grad|delta|error|upstream|deriv|diff).*|g|gy", re.I)
OPTIMISER_STATE = re.compile(r"[vms]_?([dwb].*)?|.*(veloc|moment|prev|old|mem|cache|acc).*", re.I)

_WORD = re.compile(r"[A-Za-z]+|\d+")
_MARKS = re.compile(r"grad(ient)?s?|nabla|deltas?|der(iv\w*)?|partial|wrt|[dglj]|d([ljec]|loss|cost|error)")
_AFFIXES = re.compile(r"^(d([ljec]|loss|cost)d|grad(ient)?|delta|nabla|[dg])|grad(ient)?s?$")
_EMPTY = {"self", "param", "params", "parameters", "data", "value", "new", "updated", "next"}
_SAME = {"weight": "w", "weights": "w", "ws": "w", "bias": "b", "biases": "b", "bs": "b", "inputs": "input"}


class Spelling(NamedTuple):
    words: frozenset[str]
    numbers: tuple[int, ...]

    @property
    def stems(self) -> frozenset[str]:
        """The words without what marks a gradient."""
        bare = (_AFFIXES.sub("", word) for word in self.words if not _MARKS.fullmatch(word))
        return frozenset(_SAME.get(word, word) for word in bare) - _EMPTY

    def is_about(self, other: "Spelling") -> bool:
        return self.numbers == other.numbers and self.stems <= other.words | other.stems

    def is_gradient_of(self, other: "Spelling") -> bool:
        named = bool(self.stems) or any(word.startswith("grad") for word in self.words)
        return named and self.is_about(other) and not self.words <= other.words


def spelling(path: Path) -> Spelling:
    tokens = _WORD.findall(" ".join(str(key) for key in path if not isinstance(key, type)).lower())
    words = frozenset(_SAME.get(token, token) for token in tokens if not token.isdigit())
    return Spelling(words - _EMPTY, tuple(int(token) for token in tokens if token.isdigit()))


def beside(a: Path, b: Path) -> tuple[Spelling, Spelling]:
    """The spellings of two paths from where they part, as `dW` and `W` of one layer."""
    shared = next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), 0)
    return spelling(a[shared:]), spelling(b[shared:])
