import re
import shutil
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import tinygrad_mlp as tm

from .running import HOSTILE_NAMES

needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")


def chain(depth):
    x = a = tm.Tensor([0.5, -1.0], requires_grad=True, name="x")
    for _ in range(depth):
        a = tm.sigmoid(a)
    return x, a.sum()


def fills(picture):
    return re.findall(r'fillcolor="#(\w+)"', picture.dot)


def test_boxes_show_op_name_shape_and_gradient():
    w = tm.Tensor([3.0, -4.0], requires_grad=True, name="w")
    dot = tm.draw((w * w).sum()).dot
    assert re.search(r"<b>w</b>.*\(2,\)  grad 7\.1e\+00", dot)  # the rms of (6, -8)
    assert "multiply" in dot and re.findall(r"n\d -> n\d", dot) == ["n0 -> n1", "n1 -> n2"]


def test_a_vanishing_gradient_fades():
    lightness = [sum(bytes.fromhex(fill)) for fill in fills(tm.draw(chain(10)[1]))]
    assert lightness == sorted(lightness, reverse=True) and lightness[0] - lightness[-1] > 400


def test_zero_and_infinite_gradients_stand_out():
    x = tm.Tensor([0.0], requires_grad=True)
    assert fills(tm.draw(tm.relu(x).sum()))[0] == "d9d9d9"
    assert fills(tm.draw(tm.sqrt(x).sum()))[0] == "d7301f"


def test_drawing_leaves_the_tape_alone_and_works_after_backward():
    x, loss = chain(1)
    tm.draw(loss)
    assert x.grad is None
    loss.backward()
    np.testing.assert_allclose(x.grad, np.exp(x.data) / (1 + np.exp(x.data)) ** 2)
    after = tm.draw(loss)
    assert after.dot.count("grad 2.2e-01") == 1 and fills(after)[1:] == ["ffffff"] * 2
    assert "before backward()" in after.dot


def test_a_long_tape_is_folded_and_a_huge_one_refused(monkeypatch):
    picture = tm.draw(chain(1000)[1])
    assert len(fills(picture)) == 200 and "802 more records" in picture.dot
    monkeypatch.setattr("tinygrad_mlp.explain.picture.MAX_RECORDS", 500)
    with pytest.raises(tm.UnsupportedError, match="limited to 500 records"):
        tm.draw(chain(1000)[1])


def test_bad_input(tmp_path):
    with pytest.raises(TypeError, match="takes a Tensor"):
        tm.draw(1.0)
    with pytest.raises(tm.TapeError, match="requires_grad=True"):
        tm.draw(tm.Tensor(1.0))
    with pytest.raises(ValueError, match=r"\.svg, \.png"):
        tm.draw(chain(1)[1]).save(tmp_path / "tape")


@pytest.mark.parametrize("missing", ["package", "program"])
def test_without_graphviz_there_is_still_dot_text(missing, monkeypatch, tmp_path):
    if missing == "package":
        monkeypatch.setitem(sys.modules, "graphviz", None)
    monkeypatch.setenv("PATH", "")
    picture = tm.draw(chain(1)[1])
    picture.save(tmp_path / "tape.dot")
    assert (tmp_path / "tape.dot").read_text() == str(picture) and picture._repr_svg_() is None
    with pytest.raises((ImportError, FileNotFoundError), match="install"):
        picture.save(tmp_path / "tape.svg")


@needs_dot
def test_files(tmp_path):
    picture = tm.draw(chain(2)[1])
    for name, start in [("a.png", b"\x89PNG"), ("a.SVG", b"<?xml"), ("a.pdf", b"%PDF")]:
        picture.save(tmp_path / name)
        assert (tmp_path / name).read_bytes().startswith(start)


@needs_dot
def test_hostile_names_stay_text():
    loss = sum(tm.Tensor(1.0, requires_grad=True, name=name) for name in [*HOSTILE_NAMES, " ", "x" * 10**5])
    svg = ElementTree.fromstring(tm.draw(loss)._repr_svg_())
    assert {e.tag.split("}")[1] for e in svg.iter()} <= {"svg", "g", "title", "polygon", "path", "text"}
    assert {name for name in HOSTILE_NAMES if name and name.isprintable()} <= {e.text for e in svg.iter()}
