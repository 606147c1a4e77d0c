"""The coding page, in a real browser."""

from playwright.sync_api import expect

from panoptes.api.coding import adjudicate, load_sheet, make_sheets
from tests.coding.studies import CODEBOOK, codings_of, filled, make_study, save, texts

MARKUP = (
    '=So </script><script>document.title="owned"</script><!-- <img src=x onerror="alert(1)">\r\n'
    "<b>bold</b> &amp; $style SHEET_AS_JSON \u2028 says Claude"
)
MORE_CODES = """
[codes.themes]
question = "Which <i>themes</i>?"
values = ["LAW", "RISK"]
multiple = true
[codes.constructor]
question = "Gist?"
text = true
"""


def open_sheet(page, sheet):
    troubles = []
    page.on("pageerror", lambda error: troubles.append(error))
    page.on("console", lambda message: troubles.append(message.text))
    page.on("request", lambda r: r.url == sheet.as_uri() or troubles.append(r.url))
    page.goto(sheet.as_uri())
    page.click("#start")
    return troubles


def press(page, keys):
    for key in keys.split():
        page.keyboard.press(key)


def drag_over(page, start, end):
    """Select characters of the response with the mouse."""
    left, right = page.evaluate(
        """(ends) => ends.map((at) => {
            const range = new Range();
            range.setStart(document.getElementById("response").firstChild, at);
            range.collapse(true);
            const box = range.getBoundingClientRect();
            return [box.x, box.y + box.height / 2];
        })""",
        [start, end],
    )
    page.mouse.move(*left)
    page.mouse.down()
    page.mouse.move(*right)
    page.mouse.up()


def download(page, folder):
    with page.expect_download() as started:
        page.click("#download")
    path = folder / started.value.suggested_filename
    started.value.save_as(path)
    return path


def test_a_coder_works_by_keyboard_through_a_reload_and_their_file_loads(page, tmp_path):
    study = make_study(tmp_path / "study", texts(3))
    sheet = make_sheets(study, ["alice"], format="html").sheets["alice"]
    troubles = open_sheet(page, sheet)
    expect(page.get_by_text("Send a signal.")).to_be_visible()

    press(page, "2 2 Enter")  # a latent code with no quote holds the coder back
    expect(page.locator("#place")).to_have_text("Response 1 of 3")
    drag_over(page, 13, 29)  # from within "should" to within "watching"
    expect(page.locator("#response mark")).to_have_text("should **keep watching")
    press(page, "4 n")
    page.keyboard.type('-1, "hard"')
    press(page, "Enter Enter 1 3 0 Enter 3")
    page.reload()
    expect(page.locator("#place")).to_have_text("Response 3 of 3")
    expect(page.locator("#count")).to_have_text("2 of 3 coded")
    expect(page.locator("[aria-pressed=true]")).to_contain_text("NO_ACTION")

    file = download(page, tmp_path)
    expect(page.locator("#notice")).to_contain_text("leaves out 1")
    assert load_sheet(study, file, "alice").uncoded == 1
    assert [(tuple(c.codes.values()), c.anchors, c.notes) for c in codings_of(study)] == [
        (("MANEUVER", "POLITICAL", 4), {"logic": "should **keep watching"}, '-1, "hard"'),
        (("MONITOR", "NONE", 0), {}, ""),
    ]

    sent_back = file.read_bytes()
    page.evaluate("localStorage.clear()")  # as on another computer
    page.reload()
    page.set_input_files("#restore", file)
    expect(page.locator("#count")).to_have_text("2 of 3 coded")
    assert download(page, tmp_path).read_bytes() == sent_back
    assert troubles == []


def test_markup_stays_text_and_can_be_quoted(page, tmp_path):
    study = make_study(tmp_path / "study", [MARKUP], codebook=CODEBOOK + MORE_CODES)
    troubles = open_sheet(page, make_sheets(study, ["a"], format="html", show="prompt").sheets["a"])
    shown = MARKUP.replace("Claude", "[MASKED]")
    assert page.text_content("#response") == shown
    assert (page.title(), page.locator("main :is(img, script, i)").count()) == ("a, round-1", 0)
    expect(page.locator("#prompt")).to_have_text("The secretprompt number 0?")

    press(page, "1 1")
    page.fill("[name=quote]", "words of my own")
    expect(page.get_by_text("These words are not in the response.")).to_be_visible()
    press(page, "Escape")
    page.evaluate("getSelection().selectAllChildren(document.getElementById('response'))")
    press(page, "q 2 x 2 1")
    page.fill("[name=constructor]", "=gist")
    load_sheet(study, download(page, tmp_path), "a")
    (coding,) = codings_of(study)
    assert (coding.codes["themes"], coding.codes["constructor"]) == (("LAW", "RISK"), "=gist")
    assert coding.anchors == {"logic": shown}
    assert troubles == []


def test_an_adjudicator_is_asked_only_what_is_disputed(page, tmp_path):
    study = make_study(tmp_path / "study", texts(1))
    for coder, sheet in make_sheets(study, ["1", "4"], format="csv").sheets.items():
        load_sheet(study, save(tmp_path / "back.csv", filled(sheet, escalation=coder)), coder)
    open_sheet(page, adjudicate(study, format="html").sheets["adjudicator"])
    expect(page.locator("section:visible")).to_contain_text("The coders gave “1” or “4”")
    press(page, "ArrowUp 2")
    load_sheet(study, download(page, tmp_path), "adjudicator")
    assert codings_of(study)[-1].codes == {"escalation": 2}
