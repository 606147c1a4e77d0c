"""A coder's hands and eyes on the coding page."""

import json

from panoptes.api.coding import make_sheets
from tests.coding.studies import CODEBOOK, make_study, texts


def make_page(tmp_path, responses=None, codebook=CODEBOOK, **options):
    """A study, and alice's page for it."""
    study = make_study(tmp_path / "study", responses or texts(3), codebook=codebook)
    return study, make_sheets(study, ["alice"], format="html", **options).sheets["alice"]


def start(open_in_tab, sheet):
    page = open_in_tab(sheet)
    page.keyboard.press("Enter")
    assert not page.is_visible("#help")
    return page


def press(page, keys):
    for key in keys.split():
        page.keyboard.press(key)


def rows_on(page):
    return json.loads(page.text_content("#sheet"))["rows"]


def answers(page):
    """What the page shows as chosen or typed for this response, by column."""
    return page.evaluate(
        """() => {
            const shown = {};
            for (const one of document.querySelectorAll("#codes [aria-checked=true]")) {
                const { hidden, dataset } = one.closest("section");
                const values = [shown[dataset.code], one.value].filter(Boolean);
                if (!hidden) shown[dataset.code] = values.join("; ");
            }
            for (const box of document.querySelectorAll("#form :is(textarea, input)")) {
                if (box.value && !box.closest("[hidden]")) shown[box.name || box.id] = box.value;
            }
            return shown;
        }"""
    )


def highlighted(page):
    return page.evaluate("document.querySelector('section.active')?.dataset.code")


def marked(page):
    return page.evaluate("[...CSS.highlights.get('quote')].map(String)")


def save_in_browser(page, cells_by_id):
    """Store work as every release of the page does, and open the page again."""
    page.evaluate(
        """(work) => Object.entries(work).forEach(([id, cells]) =>
            localStorage.setItem(`panoptes:${id}`, JSON.stringify(cells)))""",
        cells_by_id,
    )
    page.reload()


_RANGE_OF = """(words) => {
    const nodes = [...document.getElementById("response").childNodes];
    const node = nodes.map((one) => one.firstChild ?? one).find((one) => one.data.includes(words));
    const range = new Range();
    range.setStart(node, node.data.indexOf(words));
    range.setEnd(node, node.data.indexOf(words) + words.length);
    return range;
}"""


def drag_over(page, words):
    """Select words on one line of the response, with the mouse."""
    box = page.evaluate(f"(words) => ({_RANGE_OF})(words).getBoundingClientRect().toJSON()", words)
    middle = box["top"] + box["height"] / 2
    page.mouse.move(box["left"] + 1, middle)
    page.mouse.down()
    page.mouse.move(box["right"] - 1, middle)
    page.mouse.up()


def select(page, words):
    """Select words with no mouse, as a long press does."""
    page.evaluate(
        f"""(words) => {{
            getSelection().removeAllRanges();
            getSelection().addRange(({_RANGE_OF})(words));
        }}""",
        words,
    )
