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
    rows = [line.split(" | ") for line in EQUIVALENTS.splitlines() if re.match(r"\| (?!Member)", line)]
    assert len(rows) > 60
    for member, example, *_ in rows:
        namespace = {}
        exec(code_blocks(EQUIVALENTS)[0], namespace)
        assert eval(example.strip("`"), namespace), member
        namespace.clear()
