"""Mark a folder of submissions against the teacher's loss: `pytest examples/marking`.

The task was `backprop(W, b, X, y)`, which returns the loss and a dict of the gradients of W and b. Each
submission runs in a process of its own, which can be stopped. That is no sandbox: it has your rights.
"""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tinygrad_mlp as tm

SUBMISSIONS = sorted(Path(__file__).with_name("submissions").glob("*.py"))
SECONDS = 12  # the search for a fix takes at most 10


def teachers_loss(W, b, X, y):
    return np.mean((np.tanh(X @ W + b) - y) ** 2)


def mark(path):
    """The outcome, and what to tell the student."""
    rng = np.random.default_rng(0)
    args = [rng.normal(size=shape) for shape in [(3, 2), (2,), (5, 3), (5, 2)]]
    try:
        report = tm.compare(teachers_loss, runpy.run_path(path)["backprop"], *args)
    except (Exception, SystemExit) as error:
        return "crash", repr(error)
    if report.first_wrong == "loss":
        return "wrong loss", report.cause.text
    if missing := sorted({"W", "b"} & set(report.unchecked)):
        return "missing gradient", f"There is none for {' or '.join(missing)}."
    return "right" if report else "wrong gradient", str(report)


def outcome_of(path, seconds=SECONDS):
    try:
        done = subprocess.run(
            [sys.executable, __file__, path], capture_output=True, text=True, timeout=seconds
        )
    except subprocess.TimeoutExpired:
        return "too slow", f"It had not finished after {seconds} s."
    return ("crash", done.stderr) if done.returncode else tuple(json.loads(done.stdout.splitlines()[-1]))


@pytest.mark.parametrize("path", SUBMISSIONS, ids=lambda path: path.stem)
def test_submission(path, record_property):
    outcome, feedback = outcome_of(path)
    record_property("outcome", outcome)  # for `--junitxml=marks.xml`
    if outcome != "right":
        pytest.fail(f"{outcome}\n{feedback}", pytrace=False)


if __name__ == "__main__":
    print(json.dumps(mark(sys.argv[1])))
