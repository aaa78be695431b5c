"""The docs' examples run."""

import re

import pytest

from tests.support import ROOT, python

EQUIVALENTS = (ROOT / "docs" / "equivalents.md").read_text()


def code_blocks(text):
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [page for page in sorted((ROOT / "docs").glob("*.md")) if code_blocks(page.read_text())],
    ids=lambda page: page.name,
)
def test_every_code_block_runs(page):
    for block in code_blocks(page.read_text()):
        python(block)


def test_every_row_of_the_equivalents_is_true():
    check_equivalents("Member", at_least=60)


def check_equivalents(heading, at_least):
    tables = [table for table in EQUIVALENTS.split("\n\n") if table.startswith(f"| {heading} |")]
    rows = [line.split(" | ") for table in tables for line in table.splitlines()[2:]]
    assert len(rows) >= at_least
    for member, example, *_ in rows:
        namespace = {}
        exec(code_blocks(EQUIVALENTS)[0], namespace)
        assert eval(example.strip("`"), namespace), member
        namespace.clear()


def test_every_link_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {"", *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)}

    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md")]
    links = [(page, *link) for page in pages for link in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text())]
    assert len(links) > 50
    for page, path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, path, anchor)
