import runpy
from pathlib import Path

import pytest

marking = runpy.run_path(str(Path(__file__).parents[2] / "examples/marking/test_marking.py"))


@pytest.mark.parametrize("path", marking["SUBMISSIONS"], ids=lambda path: path.stem)
def test_each_submission_gets_the_outcome_that_it_is_named_for(path):
    if path.stem in ("right", "too_slow"):
        outcome = marking["outcome_of"](path, 30 if path.stem == "right" else 1)
    else:
        outcome = marking["mark"](str(path))
    assert outcome[0] == path.stem.replace("_", " ")
