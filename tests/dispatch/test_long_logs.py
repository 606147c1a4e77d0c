"""The fast ways through a long log and a long plan give what the plain ones do."""

import os

import msgspec
import pytest
from msgspec.structs import replace

from panoptes.api.runs import run
from panoptes.core.calls import ModelResponse, Price, Usage
from panoptes.core.records import Receipt
from panoptes.core.sources import Job
from panoptes.dispatch import backlog
from panoptes.dispatch.engine import Engine
from panoptes.dispatch.executor import record_of
from panoptes.generation.plan import plan
from panoptes.study import log_reader as log
from panoptes.study.files import set_aside_path
from panoptes.study.folder import open_study
from panoptes.study.log_index import LogIndex
from panoptes.study.log_reader import DamagedLineError, Tail
from panoptes.study.log_writer import LogWriter
from panoptes.study.logs import Logs
from tests.support.studies import assert_each_once, lines, make_study

ANSWER = ModelResponse(text="Yes.", stop_reason="end", usage=Usage(1_000_000, 0))


@pytest.fixture
def source(tmp_path):
    (source,) = plan(open_study(make_study(tmp_path, 10, top="epochs = 4")))
    (tmp_path / "logs").mkdir()
    return source


def answer(call):
    return record_of(call.remaining({}).call, ANSWER, "run")


def index_of(folder, source):
    return LogIndex(
        Job(folder, (source,), {}, prices={"sim/a": Price(input=1, output=1)})
    ).catch_up()


def test_blocks_hold_the_same_lines_as_reading_one_by_one(tmp_path, source, monkeypatch):
    monkeypatch.setattr(log, "_BUFFER", 2000)
    path = Logs(tmp_path).path("responses")
    written = [msgspec.json.encode(answer(call)) + b"\n" for call in source.cells()]
    written[7], written[20] = b"\r\n", b"damaged\n"
    path.write_bytes(b"".join(written)[:-1])
    with pytest.raises(DamagedLineError, match="line 21"):
        list(Tail(path, Receipt).blocks())

    set_aside_path(path, "").parent.mkdir()
    for number in (21, 31):  # the second is sound, and set aside all the same
        set_aside_path(path, f"line-{number}").write_bytes(written[number - 1])
    plain, fast = Tail(path, Receipt), Tail(path, Receipt)
    expected = [(receipt, plain.start) for receipt in plain.read()]
    assert len(expected) == 36
    assert [pair for block in fast.blocks() for pair in zip(*block, strict=True)] == expected
    assert fast.number == plain.number == 39


@pytest.mark.parametrize("shortcuts", [True, False])
@pytest.mark.parametrize("logged", [0, 12, 39])
def test_the_backlog_is_the_plan_minus_the_log(tmp_path, source, shortcuts, logged):
    source = source if shortcuts else replace(source, shortcuts=None)
    calls = list(source.cells())
    scattered = calls[1::3] + calls[2::3] + calls[0::3]
    done, held = scattered[:logged], scattered[logged:][: 2 * bool(logged)]
    LogWriter(Logs(tmp_path)).append("responses", list(map(answer, done)))
    counted = backlog.backlog_of(source, index_of(tmp_path, source), {call.id for call in held})
    left = [call for call in calls if call not in done + held]
    assert list(counted.cells()) == left
    assert (counted.done, len(counted.in_batches)) == (logged, len(held))
    assert counted.cost == pytest.approx(logged)


@pytest.mark.parametrize("cells", [5, 6, 9, 10, 11])
def test_a_sweep_goes_on_past_its_sample(simulator, tmp_path, monkeypatch, cells):
    monkeypatch.setattr(backlog, "SAMPLE", 5)
    simulator().env()
    study = make_study(tmp_path, cells)
    summary = run(study, engine=Engine(concurrency=1))
    assert (summary.ended, summary.bought) == ("complete", cells)
    assert_each_once(study, cells)


def test_a_plan_that_runs_out_early_is_no_pilot(simulator, tmp_path, source):
    simulator().env()
    calls = list(source.cells())[:7]
    short = replace(source, cells=lambda: iter(calls), shortcuts=None)
    for engine in (Engine(), Engine(batch=True)):
        summary = engine.run(Job(tmp_path, (short,), os.environ))
        assert (summary.ended, summary.done) == ("failed", 7)


def test_a_writer_that_follows_on_from_the_index_still_logs_each_answer_once(tmp_path, source):
    read, unread, fresh, *_ = source.cells()
    first = answer(read)
    LogWriter(Logs(tmp_path)).append("responses", [first])
    index = index_of(tmp_path, source)
    LogWriter(Logs(tmp_path)).append("responses", [answer(unread)])
    writer = LogWriter(Logs(tmp_path))
    writer.follow_on({"responses": index.answers["responses"].tail}, index.answered_at)
    assert writer.append("responses", [first]) == set()
    again = list(map(answer, (read, unread, fresh)))
    assert writer.append("responses", again) == {read.id, unread.id}
    assert [line["response_id"] for line in lines(tmp_path)] == [read.id, unread.id, fresh.id]
    assert [receipt.response_id for receipt, _ in index.new_answers()] == [unread.id, fresh.id]
