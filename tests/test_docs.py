"""The manual's code runs, and its links lead somewhere."""

import importlib
import inspect
import linecache
import re
import sys
import textwrap
import types
from pathlib import Path
from urllib.parse import unquote

import pytest

from tinygrad_mlp.autograd.core.tape import walk

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ +(.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    module = types.ModuleType("manual_page")  # a real module, so that what a page defines can be pickled
    monkeypatch.setitem(sys.modules, module.__name__, module)
    text = page.read_text(encoding="utf-8")
    for block in FENCE.finditer(text):
        if block[2] == "python":
            # Blank lines in front make a traceback name the page's own line.
            source = "\n" * text.count("\n", 0, block.start(3)) + textwrap.dedent(block[3])
            cell = f"{page}:{block.start()}"  # whose source the checker can read, as in a notebook
            linecache.cache[cell] = (len(source), None, source.splitlines(keepends=True), cell)
            try:
                exec(compile(source, cell, "exec"), vars(module))
            except ModuleNotFoundError as error:
                if error.name not in ("torch", "jax", "onnxruntime"):
                    raise
                pytest.skip(f"needs {error.name}")


def test_the_readme_shows_the_walk_as_it_is():
    assert inspect.getsource(walk) in (ROOT / "README.md").read_text(encoding="utf-8")


@each_page
def test_links_resolve(page):
    for link in re.findall(r"\]\(([^)\s]+)", re.sub(r"`[^`\n]*`", "", prose(page))):
        if not re.match(r"[a-z]+:", link):
            path, _, anchor = unquote(link).partition("#")
            target = page.parent / path if path else page
            assert target.exists(), link
            assert not anchor or target.suffix != ".md" or anchor in anchors(target), link


@pytest.mark.parametrize("part", ["", ".hand", ".nn", ".optim", ".training", ".testing", ".sklearn"])
def test_the_reference_lists_every_public_name(part):
    quoted = " ".join(re.findall(r"`([^`]*)`", prose(ROOT / "docs/api.md")))
    assert set(importlib.import_module(f"tinygrad_mlp{part}").__all__) <= set(re.findall(r"\w+", quoted))
