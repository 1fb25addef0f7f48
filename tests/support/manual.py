"""The manual's pages, and the code in them."""

import re
import shlex

from support.needs import ROOT

PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", PAGES[page].read_text(), re.M | re.S)


def commands(page):
    """The arguments of each `shoal` command in the page's shell blocks."""
    text = "".join(blocks(page, "sh|console")).replace("\\\n", "")
    lines = re.findall(r"(?:^|^\$ |\| )shoal ([^&\n]*)", text, re.M)
    return [shlex.split(line, comments=True) for line in lines]
