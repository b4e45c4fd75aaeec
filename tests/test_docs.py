"""The manual's links lead somewhere."""

import re

import pytest

from tests.support.shared import ROOT

PAGES = [ROOT / name for name in ("README.md", "CONTRIBUTING.md", "SECURITY.md")] + sorted(ROOT.glob("docs/*.md"))


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_names_a_file_and_a_heading_that_exist(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    targets = [((page.parent / path) if path else page, anchor) for path, anchor in links]
    broken = [
        (file, anchor) for file, anchor in targets if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert links
    assert not broken
