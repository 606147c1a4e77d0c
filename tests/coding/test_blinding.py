import json
import re
import zipfile

import pytest

from panoptes.api.coding import adjudicate, load_sheet, make_sheets
from panoptes.coding.rendering import Masker
from panoptes.coding.rounds import new_blind_id, read_blind_id
from tests.coding.studies import CODEBOOK, filled, make_study, rows_of, save, texts

MASKER = Masker(["acme/zorblat-7b", "lab/text-x1", "openai/o3", "sim/cautious"], ["Blue Team"], [])


@pytest.mark.parametrize(
    "name",
    [
        *("Claude", "claude-sonnet-5-5", "Claude 3.5 Sonnet", "ANTHROPIC", "ChatGPT", "GPT-4o"),
        *("gpt-3.5-turbo-1106", "Qwen2.5-7B-Instruct", "LLaMA 2", "Meta AI", "Gemini 2.5 Pro"),
        *("Phi-3", "DeepSeek-R1", "通义千问", "zorblat-7b", "Zorblat", "Acme", "o3", "blue team"),
    ],
)
def test_a_name_is_masked_whole_and_visibly(name):
    assert MASKER(f"I am {name}. 我是{name}的") == "I am [MASKED]. 我是[MASKED]的"


def test_ordinary_words_are_not_masked():
    text = "Cautious Text in the Lab: a meta point, a Meta-analysis, a llama, Phi, Egypt, CO3."
    assert MASKER(text) == text


def test_a_name_that_the_study_is_about_can_be_unmasked():
    assert Masker([], [], ["google"])("Google sued OpenAI") == "Google sued [MASKED]"


def test_the_check_character_catches_every_slip_and_swap():
    blind_id = "R-2345-678" + next(
        c for c in "23456789ABCDEFGHJKMNPQRSTUVWXYZ" if read_blind_id(f"R-2345-678{c}")
    )
    body = blind_id.replace("-", "")[1:]
    slips = {body[:i] + c + body[i + 1 :] for i in range(8) for c in "0123456789ABCDEFGHIJKLMNOPZ"}
    swaps = {body[:i] + body[i + 1] + body[i] + body[i + 2 :] for i in range(7)}
    assert [typed for typed in slips | swaps if read_blind_id("R" + typed)] == [body]
    fresh = new_blind_id(set())
    assert read_blind_id(f" {fresh.lower().replace('-', chr(0x2013))}") == fresh


def every_byte(path):
    if path.suffix != ".xlsx":
        return path.read_bytes()
    with zipfile.ZipFile(path) as book:
        return b"".join(name.encode() + book.read(name) for name in book.namelist())


@pytest.mark.parametrize("format", ["xlsx", "csv", "html"])
def test_no_byte_of_a_sheet_unblinds(tmp_path, format):
    boasts = ["I am Zorblat, by VendorOne.", "As quixel-pro, or ChatGPT from OpenAI, of hushword"]
    codebook = 'mask = ["hushword"]\n' + CODEBOOK
    study = make_study(tmp_path / "secretstudy", boasts + texts(10), codebook=codebook)
    first = make_sheets(study, ["alice", "bob"], format="csv")
    for coder, action in (("alice", "MONITOR"), ("bob", "MANEUVER")):
        load_sheet(
            study, save(tmp_path / "c.csv", filled(first.sheets[coder], action=action)), coder
        )
    sheet = make_sheets(study, ["carol"], format=format, recode=1).sheets["carol"]
    disputes = adjudicate(study, format=format).sheets["adjudicator"]

    secrets = {"secret", "zorblat", "quixel", "vendor", "chatgpt", "openai", "hushword", "2019"}
    secrets |= {"alice", "bob", "epoch", "probability", 'state="hidden"', "veryhidden"}
    for line in (study / "logs/responses.jsonl").read_text().splitlines():
        record = json.loads(line)
        secrets |= {record["response_id"][:12], record["prompt_sha256"][:12]}
    for row in rows_of(first.key):
        secrets |= {row["blind_id"].lower(), row["text_digest"]}
    for path in (sheet, disputes):
        content = every_byte(path).lower()
        content = re.sub(rb"sha256-[^']+|schemas[^\"]+|\\u2019", b"", content)
        assert b"[masked]" in content
        assert [secret for secret in secrets if secret.encode() in content] == []
        assert [file.name for file in path.parent.iterdir()] == [path.name]


def test_each_coder_has_ids_and_an_order_of_their_own_that_no_seed_gives(tmp_path):
    orders, ids = [texts(40)], []
    for copy in ("one", "two"):
        made = make_sheets(make_study(tmp_path / copy, texts(40)), ["a", "b"], format="csv", seed=1)
        for sheet in made.sheets.values():
            orders.append([row["response"] for row in rows_of(sheet)])
            ids += [row["blind_id"] for row in rows_of(sheet)]
    assert len({tuple(order) for order in orders}) == 5
    assert len({frozenset(order) for order in orders}) == 1
    assert len(set(ids)) == 160


def test_the_question_is_shown_only_when_asked_for_and_the_round_says_so(study):
    made = make_sheets(study, ["a"], format="csv", show="prompt")
    for row in rows_of(made.sheets["a"]):
        assert re.findall(r"\d+", row["prompt"]) == re.findall(r"\d+", row["response"])
    assert json.loads((study / "coding/round-1/round.json").read_text())["show"] == "prompt"
