"""A change in the person's own names, and the faulty step as it should be."""

from collections import deque
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.errors import UnsupportedError
from tinygrad_mlp.autograd.tape import Node
from tinygrad_mlp.check.backward import Backward, is_view, op_name
from tinygrad_mlp.check.claims import is_numeric
from tinygrad_mlp.check.diagnosis.search import Change
from tinygrad_mlp.check.diagnosis.sites import Scene, Site
from tinygrad_mlp.explain.printer import gradient_text
from tinygrad_mlp.explain.recorded import Run
from tinygrad_mlp.explain.steps import operands

_STEPS = {
    "nll": "cross-entropy",
    "add": "sum",
    "multiply": "product",
    "subtract": "difference",
    "divide": "quotient",
    "getitem": "indexing",
}
_LONGEST_LINE, _LONGEST_TAPE = 120, 400


def _arrays(run: Run) -> dict[str, Any]:
    return {e.name: np.asarray(e.value) for e in run.entries if is_numeric(e.value) and np.ndim(e.value)}


def _name(x: Any, run: Run) -> str | None:
    """What the person calls a record or an array, or its transpose."""
    if isinstance(x, Node):
        return x.name or (_name(operands(x)[0], run) if is_view(x) else None)
    known = {name: node.out for name, node in run.named.items()} | _arrays(run)
    return next(
        (name for name, value in known.items() if np.array_equal(value, x) or np.array_equal(value.T, x)),
        None,
    )


def _located(x: Any, run: Run) -> str:
    """Its name, or else where to find it."""
    if name := _name(x, run):
        return name
    if not isinstance(x, Node):
        made = [node for node in run.nodes if node.out is x]
        return _located(made[0], run) if made else f"of shape {np.shape(x)}"
    queue, seen = deque([x]), {x}
    while not queue[0].name and len(seen) < 1000:
        behind = [parent for parent in queue.popleft().parents if parent is not None and parent not in seen]
        seen.update(behind)
        queue += behind
        if not queue:
            return f"the {_step(x)}"
    return f"the {_step(x)} after {queue[0].name}"


def _step(node: Node) -> str:
    return _STEPS.get(op_name(node), op_name(node))


def _local_names(site: Site) -> tuple[str, str]:
    """For the site's result and input: the person's names, or letters that none of theirs is."""
    run = site.scene.backward.run
    taken = {*run.named, *(entry.name for entry in run.entries)}
    letters = ("a", "z") if site.is_activation or "softmax" in site.step else ("v", "u")
    out, x = (
        next(letter + "_" * n for n in range(len(taken) + 1) if letter + "_" * n not in taken)
        for letter in letters
    )
    return site.node.name or out, _name(site.parent, run) or x


def sentence(change: Change, label: str) -> str:
    """The change's text, filled in. `label` names the first gradient that it mends."""
    if not change.sites:
        return change.text.format(d=label)
    site = change.sites[0]
    run = site.scene.backward.run
    out, x = _local_names(site)
    other = operands(site.node)[1 - site.position] if len(site.inputs) == 2 else None
    values = {"other": other} | change.values
    words = {key: _located(value, run) for key, value in values.items() if f"{{{key}}}" in change.text}
    step = "activation" if site.step in ("function", "multiply") and site.is_activation else _step(site.node)
    text = change.text.format(
        step=step, out=out, x=x, prime="σ'" if step == "sigmoid" else f"{step}'", **words
    )
    if not _name(site.parent, run):
        text += f" ({x} is {_located(site.parent, run)})"
    return text + (f", in {len(change.sites)} places" if len(change.sites) > 1 else "")


def right_line(backward: Backward, name: str, change: Change | None) -> str | None:
    """The first wrong gradient from the nearest named ones if that is short, and otherwise the faulty step alone."""
    run, target = backward.run, backward.node_of[name]
    site = change.sites[0] if change and change.sites else None
    try:
        if run.root is not None and not backward.outputs and len(backward.nodes) <= _LONGEST_TAPE:
            names = {node: name for name, node in reversed(run.named.items())} | {target: name}
            line = gradient_text(target, run.root, names, _arrays(run))
            if len(line) <= _LONGEST_LINE and (", where" not in line or site is None):
                return line
        if site is None and len(backward.consumers[target]) == 1:
            site = Site(Scene(backward, {}), backward.consumers[target][0])
        return None if site is None else _one_step(site)
    except UnsupportedError:  # a custom op's rule is code that the tape cannot read
        return None


def _one_step(site: Site) -> str:
    run, region = site.scene.backward.run, site.node.params.get("region")
    parent, node = (region.source, region.inner[-1]) if region else (site.parent, site.node)
    out, x = _local_names(site)
    others = {} if region else {p: p.name or f"x{i}" for i, p in enumerate(node.parents) if p is not None}
    while is_view(parent) and not parent.name and _name(parent, run) and parent.parents[0] is not None:
        del others[parent]
        parent = parent.parents[0]
    return gradient_text(parent, node, others | {node: out, parent: x}, _arrays(run))
