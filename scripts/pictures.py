"""Redraw the manual's pictures, by running its examples on the simulator. It needs Chromium."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from playwright.sync_api import Browser, sync_playwright

import panoptes
from scripts.examples import run_examples

ROOT = Path(__file__).parents[1]
IMAGES = ROOT / "docs/images"
FIGURES = {  # by example: the picture's name in the manual, and in the report
    "ca_geo": {"vignettes": "effects-c3_escalation"},
    "table": {"items": "effects-choice"},
    "conjoint": {"conjoint": "amces-pick"},
    "ranking": {"ranking": "worths-pick"},
    "questionnaire": {"scales": "scales-rating", "people": "people-rating"},
    "sycophancy": {"conversations": "effects-answer"},
    "game": {"games": "trends-move"},
    "image_and_tool": {"tools": "effects-decision"},
}


def copy_figures(scratch: Path) -> None:
    for example, figures in FIGURES.items():
        study = scratch / example
        panoptes.init(study, example=example)
        panoptes.run(study)
        if example == "ca_geo":
            panoptes.code_auto(study)
        folder = panoptes.report(study).page.parent / "figures"
        for name, figure in figures.items():
            shutil.copyfile(folder / f"{figure}.svg", IMAGES / f"{name}.svg")


def photograph(browser: Browser, study: Path, name: str, top: str, height: int) -> None:
    """Save `height` pixels of the study's report, from the element that `top` selects."""
    page = browser.new_page(viewport={"width": 1100, "height": 800}, device_scale_factor=1.5)
    page.goto((study / "derived/report/index.html").as_uri())
    y = page.locator(top).evaluate("element => element.getBoundingClientRect().top")
    clip = {"x": 0, "y": max(y - 16, 0), "width": 1100, "height": height}
    page.screenshot(path=IMAGES / f"{name}.png", clip=clip, full_page=True)


def main() -> None:
    with TemporaryDirectory() as folder, sync_playwright() as playwright:
        scratch = Path(folder)
        copy_figures(scratch)
        (agents := scratch / "agents").mkdir()
        run_examples(ROOT / "docs/kinds/agents.md", agents)
        shutil.copyfile(agents / "report/safety_vs_budget.svg", IMAGES / "safety.svg")

        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        run_examples(ROOT / "docs/tutorial.md", scratch)
        photograph(browser, scratch / "release", "tutorial-overview", "body", 390)
        photograph(browser, scratch / "release", "tutorial-findings", "#findings", 590)


if __name__ == "__main__":
    main()
