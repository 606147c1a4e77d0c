"""The manual's examples run, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import panoptes
from panoptes.core.errors import ALLOWABLE
from scripts.examples import BLOCK, RUNNERS, blocks, run_examples

ROOT = Path(__file__).parents[2]
PAGES = sorted((ROOT / "docs").rglob("*.md"))


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(kind in RUNNERS for kind, *_ in blocks(page))],
    ids=lambda page: page.stem,
)
def test_the_examples_of_a_page_run_in_order_in_an_empty_folder(page, tmp_path):
    run_examples(page, tmp_path)


@pytest.mark.parametrize("page", [*PAGES, *ROOT.glob("*.md")], ids=lambda page: page.stem)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target).lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], anchor


def test_every_refusal_that_can_be_allowed_is_in_the_reference():
    page = (ROOT / "docs/reference/refusals.md").read_text(encoding="utf-8")
    assert [code for code in ALLOWABLE if f"`{code}`" not in page] == []


def test_the_manuals_first_page_leads_to_every_other():
    index, kinds = (prose(ROOT / "docs" / name) for name in ("index.md", "kinds/index.md"))
    linked = re.findall(r"\]\(([^)#]+)", index + kinds.replace("](", "](kinds/"))
    names = [page.relative_to(ROOT / "docs").as_posix() for page in PAGES]
    assert [name for name in names if name not in ["index.md", *linked]] == []


def test_the_command_reference_is_what_help_prints():
    written = (ROOT / "docs/reference/commands.md").read_text(encoding="utf-8")
    # In a process of its own: click caches a command's help option as another test first saw it.
    printed = subprocess.check_output([sys.executable, ROOT / "scripts/reference.py"], text=True)
    assert written == printed, "run `make reference`"


@pytest.mark.slow
def test_the_sites_python_reference_has_every_public_name(tmp_path):
    build = [sys.executable, "-m", "mkdocs", "build", "--quiet", "--site-dir", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    page = tmp_path / "reference/python.html"
    listed = re.findall(r'id="panoptes\.(\w+)"', page.read_text(encoding="utf-8"))
    assert set(panoptes.__all__) - set(listed) == set()
