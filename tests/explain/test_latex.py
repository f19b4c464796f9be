import shutil
import subprocess

import numpy as np
import pytest

import tinygrad_mlp as tm

from .running import hostile, network_2, network_2_arguments
from .test_printer import CALLS, PRINTABLE, plain_call


def test_network_2():
    derivation = tm.derive(network_2, *network_2_arguments(0))
    latex = derivation.latex()
    assert r"A_{1} &= \sigma\left(Z_{1}\right)" in latex
    assert r"dZ_{2} &= dA_{2} \odot A_{2} \odot \left(1 - A_{2}\right) && (3 \times 8)" in latex
    assert r"dW_{2} &= dZ_{2} \, A_{1}^{\top}" in latex
    assert derivation._repr_latex_() == f"$$\n{latex}\n$$"


@pytest.mark.parametrize(
    ("f", "text"),
    [
        (lambda a, b: (a * b) @ a, r"\left(a \odot b\right) \, a"),
        (lambda a, b: a * (b @ a), r"a \odot \left(b \, a\right)"),
        (lambda a, b: (a @ b) * a, r"\left(a \, b\right) \odot a"),
        (lambda a, b: a - (b - a), r"a - \left(b - a\right)"),
        (lambda a, b: (-a) ** 2, r"\left(-a\right)^{2}"),
        (lambda a, b: a.T**2, r"\left(a^{\top}\right)^{2}"),
        (lambda a, b: a.sum(axis=0) * b, r"\left(\sum\nolimits_{\text{axis 0}} a\right) \odot b"),
        (lambda a, b: a + 2.5e-8, r"a + 2.5 \cdot 10^{-8}"),
    ],
)
def test_brackets(f, text):
    def loss(a, b, weights):
        return (f(a.detach(), b.detach()) * weights).sum()

    assert f"&= {text} &&" in tm.derive(loss, *np.ones((3, 2, 2))).latex()


def test_names_bring_no_commands():
    latex = tm.derive(hostile, np.ones(2)).latex()
    assert latex.isascii() and r"\input" not in latex and not set("%$#~") & set(latex)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_every_op_and_hostile_names_compile(tmp_path):
    derivations = [tm.derive(hostile, np.ones(2)), tm.derive(network_2, *network_2_arguments(0))]
    for op in PRINTABLE:
        call = CALLS.get(op.name) or plain_call(op)
        point = np.random.default_rng(0).uniform(*op.domain, size=(2, 3, 3))
        derivations.append(tm.derive(lambda a, b, call=call: (call(a, b) * b).sum(), *point))
    body = "\n".join(f"\\[{d.latex()}\\]" for d in derivations)
    page = f"\\documentclass{{article}}\\usepackage{{amsmath}}\\begin{{document}}\n{body}\n\\end{{document}}"
    (tmp_path / "page.tex").write_text(page)
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "page.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-1500:]
