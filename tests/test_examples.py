"""Runs each example as a user would, and checks what it claims."""

import json
import linecache
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")

    def run_example(name):
        return runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__"), capsys.readouterr().out

    return run_example


def test_every_example_has_a_test():
    assert {f"test_{path.stem}" for path in EXAMPLES.glob("*.*")} <= set(globals())


def test_demo(run):
    pytest.importorskip("llvmlite")
    names, printed = run("demo")
    assert all(op in printed for op in ("matmul", "add", "sigmoid", "softmax", "log", "dW1"))
    assert names["report"].verdict == "pass"
    np.testing.assert_allclose(names["by_hand"], names["by_tape"], atol=1e-15)
    assert float(re.search(r"test accuracy: ([\d.]+)%", printed)[1]) >= 96


def test_two_networks(run):
    rows = re.findall(r"loss (\S+) -> (\S+); .* by (\S+)", run("two_networks")[1])
    assert len(rows) == 2
    assert all(float(after) < 0.7 * float(before) and float(gap) < 1e-10 for before, after, gap in rows)


def test_find_the_mistake(run):
    printed = run("find_the_mistake")[1]
    assert "+    dZ1 = dZ2 @ self.W2.T * sigmoid_prime(self.Z1)" in printed and "dZ2 = (P - Y) / 8" in printed


def test_train_xor():
    """The README shows this script, and what the checker says of it."""
    command = [sys.executable, "-m", "tinygrad_mlp", "train_xor.py"]
    done = subprocess.run(command, cwd=EXAMPLES, capture_output=True, encoding="utf-8")
    readme = (EXAMPLES.parent / "README.md").read_text(encoding="utf-8")
    assert (EXAMPLES / "train_xor.py").read_text() in readme
    shown = readme.partition("$ python -m tinygrad_mlp train_xor.py\n")[2].partition("```")[0]
    assert done.returncode == 1 and "(1 - hidden ** 2)" in shown and done.stdout.startswith(shown)


def test_custom_op(run):
    names, printed = run("custom_op")
    assert "first wrong step is in custom_op.py, line 14" in printed
    assert names["slope"] == pytest.approx(np.tanh(0.5) + np.tanh(1))


def test_fit_oscillator(run):
    names, _ = run("fit_oscillator")
    from scipy.optimize import curve_fit

    t, true = names["t"], list(names["TRUE"].values())
    best, covariance = curve_fit(
        lambda t, *theta: names["position"](theta, t),
        t,
        names["measured"],
        true,
        sigma=np.full(t.size, names["NOISE"]),
        absolute_sigma=True,
    )
    np.testing.assert_allclose(names["fit"].x, best, rtol=1e-6)
    np.testing.assert_allclose(names["errors"], np.sqrt(np.diag(covariance)), rtol=0.02)


def test_fit_ode(run):
    names, _ = run("fit_ode")
    from scipy.integrate import solve_ivp

    exact = solve_ivp(lambda t, u: names["slope"](names["TRUE"], u), (0, 15), [6, 2], rtol=1e-10, atol=1e-10)
    np.testing.assert_allclose(names["populations"](names["TRUE"])[-1], exact.y[:, -1], rtol=1e-6)
    assert names["fit"].x == pytest.approx(names["TRUE"], rel=0.03)


def test_hmc(run):
    names, _ = run("hmc")
    np.testing.assert_allclose(names["samples"].mean(axis=0), names["MEAN"], atol=0.06)
    np.testing.assert_allclose(np.cov(names["samples"].T), names["COVARIANCE"], atol=0.12)
    assert len(np.unique(names["chains"][:, -1, 0])) == names["CHAINS"]


def test_physics_informed(run):
    names, _ = run("physics_informed")
    assert names["found"].fun < names["after_adam"] / 10 and names["error"] < 1e-3


def test_clipped_gradients(run):
    names, _ = run("clipped_gradients")
    model, X, y = names["model"], 5 * names["X"][:4], 1 - names["y"][:4]
    expected = 0
    for x, label in zip(X, y, strict=True):
        model.zero_grad()
        model.loss([x], [label]).backward()
        gradient = np.concatenate([p.grad for p in model.parameters()], axis=None)
        expected += gradient / max(1, np.linalg.norm(gradient)) / 4
    np.testing.assert_allclose(
        np.concatenate([*names["clipped"](X, y).values()], axis=None), expected, atol=1e-6
    )
    assert names["accuracy"] > 0.95


def test_dataframe_classifier(run):
    pytest.importorskip("onnxruntime")
    printed = run("dataframe_classifier")[1]
    assert float(re.search(r"([\d.]+)% on", printed)[1]) > 90
    assert Path("build/wine_curve.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.usefixtures("run")
def test_tour(monkeypatch):
    names = {"__name__": "__main__"}
    for cell in json.loads((EXAMPLES / "tour.ipynb").read_text(encoding="utf-8"))["cells"]:
        if cell["cell_type"] == "code":
            source, name = "".join(cell["source"]), f"<{cell['id']}>"
            monkeypatch.setitem(
                linecache.cache, name, (len(source), None, cell["source"], name)
            )  # as IPython does
            exec(compile(source, name, "exec"), names)
    population, rates = names["population"], np.array([0.2, 0.4, 0.6, 0.8])
    differences = [(population(rate + 1e-6) - population(rate - 1e-6)) / 2e-6 for rate in rates]
    np.testing.assert_allclose(names["slopes"], differences, rtol=1e-6)
    assert names["report"].fix == "dZ1 = dA1 * A1 * (1 - A1)" and names["report"].cause.kind == "activation"
    assert names["history"].val_metrics["accuracy"][-1] > 0.9
