"""The index under derived/ saves time, and never changes what a study is found to hold."""

import os
import random
import shutil

import pytest

import panoptes
from panoptes.dataset.snapshot import load_snapshot
from panoptes.generation import plan
from panoptes.study import log_index, log_reader
from tests.generation.studies import MODEL, answer_all, grid, write

PRICED = MODEL + "price = { input = 1, output = 2 }\n"


@pytest.fixture(autouse=True)
def _index_everything(monkeypatch):
    monkeypatch.setattr(log_index, "MIN_CACHED_BYTES", 1)
    monkeypatch.setattr(log_index, "_MAX_RECENT", 7)
    monkeypatch.setattr(log_reader, "_BUFFER", 4000)
    monkeypatch.setattr(plan, "MIN_CACHED_CELLS", 1)


@pytest.fixture
def priced_study(tmp_path):
    write(tmp_path / "s", grid(4, 5), top="epochs = 2", models=PRICED)
    panoptes.run(tmp_path / "s")
    assert panoptes.status(tmp_path / "s").done == 40
    return tmp_path / "s"


def account(study):
    found, snapshot = panoptes.status(study), load_snapshot(study)
    to_buy = panoptes.estimate(study).models["a"].to_do
    return found.done, found.superseded, found.duplicates, found.cost_usd, to_buy, snapshot.answers


def assert_as_without_an_index(study):
    fresh = shutil.copytree(study, study.with_name("fresh"), ignore=lambda *_: ["derived"])
    assert account(study) == account(fresh)
    shutil.rmtree(fresh)


def test_an_indexed_log_and_plan_are_not_read_or_rendered_again(priced_study, monkeypatch):
    def status():
        found = panoptes.status(priced_study)
        return found.done, found.cost_usd, found.models

    before = status()
    monkeypatch.setattr(log_index.AnswerIndex, "_add", None)
    monkeypatch.setattr(plan.Plan, "_new_ids", None)
    assert status() == before
    os.utime(priced_study / "logs/responses.jsonl")  # as after a copy
    assert status() == before
    assert (priced_study / "derived/index/.gitignore").read_text() == "*\n"


def test_an_edit_that_keeps_the_size_the_time_and_the_last_line_is_noticed(priced_study):
    log = priced_study / "logs/responses.jsonl"
    content, stat = log.read_bytes(), log.stat()
    with log.open("r+b") as file:
        file.write(content.replace(b'"response_id":"r', b'"response_id":"x', 1))
    os.utime(log, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert panoptes.status(priced_study).done == 39


@pytest.mark.parametrize("seed", range(4))
def test_no_change_to_the_log_the_specs_or_the_index_misleads_it(priced_study, seed):
    rng, log = random.Random(seed), priced_study / "logs/responses.jsonl"

    def change_lines():
        lines = log.read_bytes().splitlines(keepends=True)
        kept = rng.sample(lines, len(lines) - rng.randrange(3)) if rng.random() < 0.5 else lines
        log.write_bytes(b"".join(kept + rng.sample(lines, rng.randrange(3))))

    def change_specs():
        models = PRICED.replace("2 }", f"{rng.randint(2, 3)} }}")
        family = grid(4, rng.randint(4, 6)).replace(" {{", rng.choice([" {{", ", {{"]))
        write(
            priced_study,
            family,
            top=f"epochs = {rng.randint(1, 3)}\nseed = {rng.randint(0, 1)}",
            models=models,
        )

    def damage_index():
        files = sorted((priced_study / "derived/index").glob("*.npz"))
        path, other = rng.choice(files), rng.choice(files).read_bytes()
        content = bytearray(path.read_bytes() or b"?")
        content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
        path.write_bytes(rng.choice([content, content, content[: len(content) // 2], b"", other]))

    for _ in range(12):
        rng.choice([change_lines, change_specs, damage_index, damage_index])()
        assert_as_without_an_index(priced_study)
    to_buy = panoptes.estimate(priced_study).models["a"].to_do
    assert panoptes.run(priced_study).bought == to_buy
    assert_as_without_an_index(priced_study)


def test_a_folder_that_cannot_hold_an_index_does_without(tmp_path):
    answer_all(write(tmp_path, grid(3)))
    (tmp_path / "derived").write_text("a file")
    assert panoptes.status(tmp_path).done == 3


def test_a_pilot_of_a_huge_design_renders_only_the_start_of_its_plan(tmp_path, monkeypatch):
    write(tmp_path, grid(100, 100, 100), top="epochs = 50")
    assert panoptes.run(tmp_path, engine=panoptes.Engine(limit=3)).bought == 3
    rendered, render = [], plan.Plan._scripted
    monkeypatch.setattr(plan.Plan, "_scripted", lambda *args: rendered.append(1) or render(*args))
    shutil.rmtree(tmp_path / "derived", ignore_errors=True)
    assert len(list(panoptes.show(tmp_path))) == 3
    assert 0 < len(rendered) < 1000
