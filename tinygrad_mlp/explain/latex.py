"""Formulas as LaTeX that needs only amsmath, and that MathJax and KaTeX render too."""

import re
import unicodedata
from collections.abc import Mapping, Sequence

import numpy as np

from tinygrad_mlp.explain.lines import Line
from tinygrad_mlp.explain.printer import index_text, settings, transposition
from tinygrad_mlp.graph.program import Var

RELATION, SUM, SIGMA, PRODUCT, UNARY, POWER, ATOM = range(7)
_INFIX = {
    "equal": ("=", RELATION), "not_equal": (r"\neq", RELATION), "less": ("<", RELATION),
    "less_equal": (r"\leq", RELATION), "greater": (">", RELATION), "greater_equal": (r"\geq", RELATION),
    "bitwise_and": (r"\land", RELATION), "bitwise_or": (r"\lor", RELATION),
    "add": ("+", SUM), "subtract": ("-", SUM), "matmul": (r"\,", PRODUCT),
}  # fmt: skip
_AROUND = {"sqrt": r"\sqrt{%s}", "absolute": r"\left|%s\right|", "invert": r"\lnot\left(%s\right)"}
_FUNCTIONS = {"sigmoid": r"\sigma", "normal_cdf": r"\Phi"}
_GREEK = """alpha beta gamma delta epsilon zeta eta theta kappa lambda mu nu xi pi rho sigma tau phi chi
    psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega""".split()  # noqa: SIM905

Text = tuple[str, int]  # and how tightly it binds


def _letter(char: str) -> str:
    if char.isascii():
        return char.replace("_", r"\_")
    word = unicodedata.name(char, "").split(" ")[-1].replace("LAMDA", "LAMBDA")
    word = word.capitalize() if char.isupper() else word.lower()
    greek = word in _GREEK and unicodedata.name(char).startswith("GREEK")
    return (
        f"\\{word} " if greek else rf"\langle \mathtt{{{ord(char):04X}}} \rangle "
    )  # pdfLaTeX stops at letters that it lacks


def symbol(name: str) -> str:
    r"""An identifier as mathematics.

    >>> print(symbol("dW1"), symbol("dtheta"), symbol("y_hat"), symbol("lambda_"), symbol("b_2"))
    dW_{1} d\theta \mathit{y\_hat} \lambda b_{2}
    """
    stem = name.rstrip("0123456789")
    subscript = f"_{{{name[len(stem) :]}}}" if stem != name else ""
    stem = re.sub(r"(?<=[^_])_$", "", stem)  # W_1, lambda_
    d, core = ("d", stem[1:]) if stem.startswith("d") and stem not in _GREEK else ("", stem)
    if core in _GREEK:
        return f"{d}\\{core}{subscript}"
    letters = "".join(map(_letter, stem))
    return (letters if len(core) <= 1 else rf"\mathit{{{letters}}}") + subscript


def _number(value: float) -> str:
    if not np.isfinite(value):
        return r"\mathrm{NaN}" if np.isnan(value) else "-" * int(value < 0) + r"\infty"
    return re.sub(r"e\+?(-?)0*(\d+)", r" \\cdot 10^{\1\2}", f"{value:.6g}")


def _sides(e: Var) -> str:
    return r" \times ".join(map(str, e.shape)) + "," * (len(e.shape) == 1)


def _entries(e: Var) -> str:
    if len(e.shape) > 1 or e.shape[0] > 8:
        return r"\text{constant}"
    return f"({', '.join(_number(float(x)) for x in e.constant)})"


def _word(text: str) -> str:
    return text.replace("_", r"\_")


class LatexPrinter:
    """`_x` writes op `x` where that is no plain function of its operands."""

    def __init__(self, names: Mapping[Var, str]) -> None:
        self.names = names

    def aligned(self, *blocks: Sequence[Line]) -> str:
        """One equation a line with its shape, and a gap between blocks."""
        rows = [" \\\\\n".join(self._row(line) for line in block if line.name) for block in blocks]
        return "\\begin{aligned}\n" + " \\\\[1.5ex]\n".join(filter(None, rows)) + "\n\\end{aligned}"

    def _row(self, line: Line) -> str:
        text = self.use(line.expr) if line.repeats else self._spell(line.expr)[0]
        shape = _sides(line.expr)
        return f"{symbol(line.name or '')} &= {text}" + (f" && ({shape})" if shape else "")

    def use(self, e: Var, level: int = RELATION) -> str:
        if e in self.names:
            return symbol(self.names[e])
        text, binds = self._spell(e)
        return text if binds >= level else rf"\left({text}\right)"

    def _spell(self, e: Var) -> Text:
        if e.op is None:
            text = _entries(e) if e.shape else _number(float(e.constant))
            return text, PRODUCT if "cdot" in text else UNARY if text.startswith("-") else ATOM
        if e.kind in _INFIX:
            sign, level = _INFIX[e.kind]
            left = UNARY if e.kind == "matmul" != e.args[0].kind else max(level, SUM)
            return f"{self.use(e.args[0], left)} {sign} {self._right(e.args[1], level + 1)}", level
        if e.kind in _AROUND:
            return _AROUND[e.kind] % self.use(e.args[0]), POWER
        if special := getattr(self, f"_{e.kind}", None):
            return special(e, *e.args)  # type: ignore[no-any-return]
        return self._call(e, *map(self.use, e.args))

    def _right(self, e: Var, level: int) -> str:
        text = self.use(e, level)
        return rf"\left({text}\right)" if text.startswith("-") and level > SUM else text

    def _call(self, e: Var, *arguments: str) -> Text:
        name = _FUNCTIONS.get(e.kind, rf"\operatorname{{{_word(e.kind)}}}")
        return rf"{name}{self._settings(e)}\left({', '.join(arguments)}\right)", POWER

    def _settings(self, e: Var) -> str:
        shown = [f"{key} {value}" for key, value in settings(e).items() if key not in ("keepdims", "key")]
        return rf"_{{\text{{{', '.join(shown)}}}}}" if shown else ""

    def _negative(self, e: Var, x: Var) -> Text:
        return "-" + self._right(x, SIGMA), SIGMA if x.kind == "sum" else PRODUCT

    def _multiply(self, e: Var, a: Var, b: Var) -> Text:
        left = self.use(a, UNARY if a.kind == "matmul" else PRODUCT)
        sign = r"\odot" if a.shape and b.shape else r"\cdot"
        return f"{left} {sign} {self._right(b, PRODUCT if b.kind == 'multiply' else UNARY)}", PRODUCT

    def _divide(self, e: Var, a: Var, b: Var) -> Text:
        below = self.use(b)
        if a.kind == "divide" and a not in self.names:
            a, below = a.args[0], rf"{self.use(a.args[1], UNARY)} \cdot {self._right(b, UNARY)}"
        if a.kind == "negative" and a not in self.names:
            return rf"-\frac{{{self.use(a.args[0])}}}{{{below}}}", PRODUCT
        return rf"\frac{{{self.use(a)}}}{{{below}}}", POWER

    def _power(self, e: Var, a: Var, b: Var) -> Text:
        return f"{self.use(a, ATOM)}^{{{self.use(b)}}}", POWER

    def _square(self, e: Var, x: Var) -> Text:
        return f"{self.use(x, ATOM)}^{{2}}", POWER

    def _transpose(self, e: Var, x: Var) -> Text:
        if len(e.shape) == 2 or transposition(e.params["axes"]) == ".mT":
            return rf"{self.use(x, ATOM)}^{{\top}}", POWER
        return self._call(e, self.use(x))

    def _broadcast_to(self, e: Var, x: Var) -> Text:
        if x not in self.names and (x.equals(0) or x.equals(1)):
            return rf"\mathbf{{{int(x.constant)}}}", ATOM
        return rf"{self.use(x, PRODUCT)} \odot \mathbf{{1}}_{{{_sides(e).rstrip(',')}}}", PRODUCT

    def _sum(self, e: Var, x: Var) -> Text:
        return rf"\sum\nolimits{self._settings(e)} {self._right(x, POWER)}", SIGMA

    def _nll(self, e: Var, log_p: Var, target: Var) -> Text:
        terms = rf"{self.use(target, UNARY)} \odot {self._right(log_p, UNARY)}"
        return rf"-\frac{{1}}{{{_number(e.params['count'])}}} \sum \left({terms}\right)", SIGMA

    def _where(self, e: Var, mask: Var, a: Var, b: Var) -> Text:
        if b.equals(0) and b not in self.names:
            return rf"\mathbf{{1}}\left[{self.use(mask)}\right] \odot {self._right(a, UNARY)}", PRODUCT
        cases = rf"{self.use(a)} & \text{{if }} {self.use(mask)} \\ {self.use(b)} & \text{{otherwise}}"
        return rf"\begin{{cases}} {cases} \end{{cases}}", SUM

    def _index(self, e: Var) -> str:
        text = index_text(e, self.use).replace("...", r"\ldots").replace(":", "{:}")
        return rf"\left[{text}\right]"

    def _getitem(self, e: Var, x: Var, *_: Var) -> Text:
        return self.use(x, ATOM) + self._index(e), POWER

    def _scatter(self, e: Var, values: Var, *_: Var) -> Text:
        return self._call(e, self.use(values), self._index(e))

    def _setitem(self, e: Var, x: Var, values: Var, *_: Var) -> Text:
        return self._call(e, self.use(x), self._index(e), self.use(values))
