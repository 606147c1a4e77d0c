"""The append-only logs, their one writer and their readers."""

import os
from datetime import UTC, datetime, timedelta

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from panoptes.core.records import ResponseRecord
from panoptes.study.files import NotWritableError
from panoptes.study.log_reader import Tail
from panoptes.study.log_writer import open_writer
from panoptes.study.logs import LockedError, Logs, owner
from tests.support.logs import failures_in, records_in

NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)


def record(number, response="yes", run_at=NOON):
    return ResponseRecord(
        response_id=f"r{number}",
        vignette_id="v",
        model="lab/m",
        prompt="?",
        prompt_sha256="0",
        response=response,
        stop_reason="end",
        origin="live",
        run_id="run",
        run_at=run_at,
    )


def test_an_answer_that_is_sent_again_is_logged_once_and_another_is_kept_as_a_duplicate(tmp_path):
    logs, later = Logs(tmp_path), record(1, "no", NOON + timedelta(seconds=1))
    for _ in range(2):
        with open_writer(logs) as writer:
            assert writer.append("responses", [record(1), record(1), record(2)]) == set()
            assert writer.append("responses", [later]) == {"r1"}
    assert list(records_in(logs)) == [record(1), record(2)]
    assert [failure.duplicate for failure in failures_in(logs)] == [later]


@given(st.lists(st.text(), min_size=1, max_size=3), st.data())
def test_a_crash_at_any_byte_loses_no_whole_line_and_repeats_none(tmp_path_factory, texts, data):
    logs = Logs(tmp_path_factory.mktemp("study"))
    records = [record(number, text) for number, text in enumerate(texts)]
    content = msgspec.json.Encoder().encode_lines(records)
    written = content[: data.draw(st.integers(0, len(content)))]
    logs.folder.mkdir()
    logs.path("responses").write_bytes(written)
    reader = Tail(logs.path("responses"), ResponseRecord)
    seen = list(reader.read())
    assert seen == records[: written.count(b"\n")]

    with open_writer(logs) as writer:
        writer.append("responses", records)
    assert logs.path("responses").read_bytes() == content
    assert seen + list(reader.read()) == records


def test_a_second_writer_is_refused_until_the_first_has_gone(tmp_path):
    logs = Logs(tmp_path)
    with open_writer(logs), pytest.raises(LockedError, match=f"pid {os.getpid()} on"):
        open_writer(logs).__enter__()
    assert owner(logs, "writer") is None


def test_a_log_that_cannot_be_written_is_named(tmp_path):
    logs = Logs(tmp_path)
    logs.path("responses").mkdir(parents=True)
    with open_writer(logs) as writer, pytest.raises(NotWritableError, match=r"responses\.jsonl"):
        writer.append("responses", [record(1)])
