"""`python -m tinygrad_mlp train.py`"""

import json
import subprocess
import sys

import pytest

from tinygrad_mlp.__main__ import main

START = """\
import numpy as np
rng = np.random.default_rng(0)
X, y = rng.normal(size=(8, 3)), rng.normal(size=(8, 1))
W, b = rng.normal(size=(3, 1)), 0
"""
STEP = """\
out = np.tanh(X @ W + b)
loss = np.mean((out - y) ** 2)
delta = 2 * (out - y) * (1 - out**2) / len(X)
W -= 0.1 * X.T @ delta
b -= 0.1 * delta.sum()
"""


def indented(text):
    return "".join(f"    {line}\n" for line in text.splitlines())


LOOP = "while True:\n" + indented(STEP)
NO_LOSS = LOOP.replace("loss = np.mean((out - y) ** 2)", "pass")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(source, *options):
        (tmp_path / "train.py").write_text(source)
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("MPLBACKEND", "agg")
        monkeypatch.setattr(sys, "argv", ["", "train.py", *options])
        return main(), capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    "source",
    [
        START + LOOP,
        START + STEP,
        START + "for epoch in range(9):\n" + indented("for batch in range(3):\n" + indented(STEP)),
        "def main():\n" + indented(START + LOOP) + "if __name__ == '__main__':\n    main()\n",
        START + "def step():\n" + indented("global W, b\n" + STEP) + "for _ in range(5): step()\n",
        START + NO_LOSS + "    if b > 9:\n        print('Loss:', np.mean((out - y) ** 2))\n",
        START + NO_LOSS + "    cost = np.mean((np.tanh(X @ W + b) - y) ** 2)\n",
        "class Net:\n" + indented("def __init__(self):\n" + indented(START + STEP)) + "Net()\n",
        START.replace("\nW, b", "; W, b") + STEP,
    ],
    ids=[
        "loop",
        "no loop",
        "batches",
        "main",
        "one line",
        "printed later",
        "after the update",
        "method",
        ";",
    ],
)
def test_shapes_of_script(run, source):
    assert run(source, "--lr", "0.1")[0] == 0
    status, text = run(source.replace("1 - out**2", "1 - out"), "--json")
    assert (status, json.loads(text)["fix"].replace(" ", "")) == (1, "delta=2*(out-y)*(1-out**2)/len(X)")


def test_what_cannot_be_told(run, monkeypatch):
    monkeypatch.setattr("tinygrad_mlp.check.script._PATIENCE", 0.1)
    assert (
        run(START + NO_LOSS.replace("while True", "for _ in range(3)"), "--loss", "np.sum((out - y)**2)")[0]
        == 0
    )
    for source, options, words in [
        (START + NO_LOSS.replace("(out - y)", "(out + -y)"), (), "Say what that is"),
        (START + NO_LOSS, ("--loss", "np.sum(X)"), "never gives a number that depends"),
        (START, (), "nothing in it updated"),
        (START + "W @ W\n", (), "line 5"),
    ]:
        status, text = run(source, *options)
        assert status == 2 and words in text
    with pytest.raises(SystemExit, match="2"):
        run(START, "--loss", "1 +")


def test_a_loop_in_another_module_is_found_and_nothing_is_written(tmp_path):
    (tmp_path / "net.py").write_text("def fit():\n" + indented(START + LOOP.replace("W -=", "W +=")))
    (tmp_path / "train.py").write_text(
        "import sys, numpy, net\nassert sys.argv[1:] == ['-v']\nnumpy.save('w', 1)\nnet.fit()\n"
    )
    command = [sys.executable, "-B", "-m", "tinygrad_mlp", str(tmp_path / "train.py"), "-v"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=60)
    assert done.returncode == 1 and "net.py, line 10" in done.stdout, done
    assert sorted(path.name for path in tmp_path.iterdir()) == ["net.py", "train.py"]


def test_a_batch_taken_one_example_at_a_time_has_the_total_for_its_loss(run):
    source = START + (
        "while True:\n"
        "    total_loss, dW = 0, np.zeros_like(W)\n"
        "    for x, target in zip(X, y):\n"
        "        loss = np.sum((x @ W - target) ** 2)\n"
        "        total_loss += loss\n"
        "        dW += 2 * np.outer(x, x @ W - target)\n"
        "    W -= 0.01 * dW\n"
    )
    status, text = run(source, "--lr", "0.01")
    assert status == 0 and "`total_loss` as the loss" in text
    status, text = run(source.replace("dW +=", "dW ="), "--json")
    assert status == 1 and json.loads(text)["fix"].startswith("dW +=")


GRADIENTS = STEP.replace("W -= 0.1 *", "dW =").replace("b -= 0.1 *", "db =")


@pytest.mark.parametrize(
    "body", [GRADIENTS, "for _ in range(2):\n" + indented(GRADIENTS)], ids=["once", "loop"]
)
def test_a_script_that_only_computes_gradients(run, body):
    source = START.replace(", 0\n", ", 0.5\n") + body
    status, text = run(source, "--json")
    assert (status, {row["name"] for row in json.loads(text)["rows"]}) == (0, {"dW", "db"})
    status, text = run(source.replace("delta.sum()", "delta.mean()"), "--json")
    assert (status, json.loads(text)["fix"]) == (1, "db = delta.sum()")


def test_a_loss_called_value_is_not_taken_for_one_of_validation(run):
    source = START + LOOP.replace("loss = ", "loss_value = ")
    assert run(source, "--lr", "0.1")[0] == 0
    assert run(source, "--lr", "0.2")[0] == 1


def test_an_index_of_the_loss_that_a_later_loop_takes_over(run):
    turn = """\
out = np.tanh(X[i] @ W)[0]
delta = (out - y[i, 0]) * (1 - out**2)
step = delta * X[i]
for i in range(3):
    row = step[i]
W -= 0.1 * step[:, None]
"""
    source, loss = START + "for i in range(8):\n" + indented(turn), "(out - y[i, 0]) ** 2 / 2"
    assert run(source, "--loss", loss, "--lr", "0.1")[0] == 0
    assert run(source.replace("1 - out**2", "1 - out"), "--loss", loss, "--lr", "0.1")[0] == 1
