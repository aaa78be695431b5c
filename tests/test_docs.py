"""The docs' examples run."""

import contextlib
import re
import sys

import pytest

from tests.support import ROOT, START_METHODS, default_start_method, run

EQUIVALENTS = (ROOT / "docs" / "equivalents.md").read_text()


def code_blocks(text):
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


BLOCKS = {
    f"{page.name}-{number}": block
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for number, block in enumerate(code_blocks(page.read_text()), 1)
}


@pytest.mark.parametrize("method", START_METHODS)
@pytest.mark.parametrize("block", BLOCKS)
def test_every_code_block_runs(tmp_path, block, method):
    # From a file, since a worker that is not forked imports it again.
    # asyncio's debug mode would report any step that a busy machine makes slow.
    quiet = "import logging; logging.getLogger('asyncio').setLevel('ERROR')\n" * ("asyncio" in BLOCKS[block])
    (script := tmp_path / "example.py").write_text(quiet + BLOCKS[block])
    with default_start_method(method, tmp_path):
        run(sys.executable, "-X", "dev", script, cwd=tmp_path)


def test_every_row_of_the_equivalents_is_true():
    check_equivalents("Member", at_least=60)


def check_equivalents(heading, at_least, busy_stream=None):
    tables = [table for table in EQUIVALENTS.split("\n\n") if table.startswith(f"| {heading} |")]
    rows = [line.split(" | ") for table in tables for line in table.splitlines()[2:]]
    assert len(rows) >= at_least
    for member, example, *_ in rows:
        namespace = {}
        exec(code_blocks(EQUIVALENTS)[0], namespace)
        with busy_stream() if "busy" in example else contextlib.nullcontext() as namespace["busy"]:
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
