"""The page on operators."""

import runpy

from support.needs import ROOT


def test_the_list_of_operators_is_current():
    tool = runpy.run_path(str(ROOT / "tools" / "list_operators.py"))
    assert tool["PAGE"].read_text() == tool["page"](), "run `python tools/list_operators.py`"
