"""The docs' examples run."""

import re
import signal
import sys

import pytest

from tests.equivalents import ON_THE_HOST, check_equivalents
from tests.support import ROOT, START_METHODS, default_start_method, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_blocks(text):
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


BLOCKS = {
    f"{page.name}-{number}": block for page in PAGES for number, block in enumerate(code_blocks(page.read_text()), 1)
}
# It starts no process and is slow to import torch, so only its own test runs it.
CHECKPOINT_RECIPE = BLOCKS.pop("checkpoints.md-1")


@pytest.mark.parametrize("method", START_METHODS)
@pytest.mark.parametrize("block", BLOCKS)
def test_every_code_block_runs(tmp_path, block, method):
    # From a file, since a worker that is not forked imports it again.
    # asyncio's debug mode would report any step that a busy machine makes slow.
    quiet = "import logging; logging.getLogger('asyncio').setLevel('ERROR')\n" * ("asyncio" in BLOCKS[block])
    (script := tmp_path / "example.py").write_text(quiet + BLOCKS[block])
    with default_start_method(method, tmp_path):
        run(sys.executable, "-X", "dev", script, cwd=tmp_path)


def test_the_checkpoint_recipe_resumes_exactly(tmp_path):
    torch = pytest.importorskip("torch")
    recipe = CHECKPOINT_RECIPE
    (whole := tmp_path / "whole").mkdir()
    run(sys.executable, "-c", recipe, cwd=whole)
    # These lines continue the recipe's loop.
    killed = run(sys.executable, "-c", f"{recipe}    if step == 50: os.kill(os.getpid(), 9)", cwd=tmp_path, check=False)
    assert killed.returncode == -signal.SIGKILL
    resumed = run(sys.executable, "-c", f"{recipe}    print(step)", cwd=tmp_path)
    assert resumed.stdout.split() == [str(step) for step in range(41, 101)]
    expected, actual = (torch.load(folder / "checkpoint.pt") for folder in (whole, tmp_path))
    assert actual["scheduler"] == expected["scheduler"]
    torch.testing.assert_close(actual["model"], expected["model"], rtol=0, atol=0)


def test_every_equivalent_is_true():
    check_equivalents(ON_THE_HOST)


def test_every_public_name_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    in_code = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", re.sub(r"(?s)```.*?```", "", text)))))
    paths = re.findall(r"^[\w.]+", (ROOT / "tests" / "surface.txt").read_text(), re.MULTILINE)
    assert paths and [path for path in paths if path.rpartition(".")[2] not in in_code] == []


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
