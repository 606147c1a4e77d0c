"""Release 0.1 left `unfinished-0.1` with work of three kinds still open. None is bought again.

Each model has two conversations of two turns. `halted` lacks its second turns, those of `batched`
are in an open batch, and the first turns of `spooled` are in a worker's spool. `provider/` holds
what the simulator then replied about the batch.
"""

import json
import os
import re
import shutil
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest

import panoptes
from tests.support.studies import lines, stored_study

STORED = Path(__file__).with_name("unfinished-0.1")


@pytest.fixture
def unfinished(tmp_path):
    return stored_study("unfinished-0.1/study", tmp_path)


class Provider(BaseHTTPRequestHandler):
    def do_GET(self):
        name = "results.jsonl" if self.path.endswith("/results") else "batch.json"
        self.send_response(200)
        self.end_headers()
        self.wfile.write((STORED / "provider" / name).read_bytes())


def answers(study, model, turn):
    chosen = [line for line in lines(study) if (line["model"], line["turn"]) == (model, turn)]
    return sorted(line["response"] for line in chosen)


def sent_back(sim):
    return sorted(call["body"]["messages"][1]["content"] for call in sim.recorded())


def test_a_half_done_conversation_goes_on_from_its_logged_answer(unfinished, sim):
    sim.configure(record=True)
    assert panoptes.run(unfinished, models=["halted"]).complete
    assert sent_back(sim) == answers(unfinished, "sim/halted", 0)


def test_an_open_batch_is_held_and_then_collected(unfinished):
    assert panoptes.status(unfinished).models["batched"].in_batches == 2
    with ThreadingHTTPServer(("127.0.0.1", 0), Provider) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        os.environ["SIM_BASE_URL"] = url = f"http://127.0.0.1:{server.server_port}"
        spend = unfinished / "logs/spend.jsonl"
        spend.write_text(re.sub(r"http://127.0.0.1:\d+", url, spend.read_text()))
        panoptes.collect_batches(unfinished)
        server.shutdown()
    results = map(json.loads, (STORED / "provider/results.jsonl").read_text().splitlines())
    texts = [each["result"]["message"]["content"][0]["text"] for each in results]
    assert answers(unfinished, "sim/batched", 1) == sorted(texts)
    assert panoptes.status(unfinished).models["batched"].done == 2
    assert panoptes.verify(unfinished).problems == ()


def test_a_spool_file_is_delivered_before_anything_is_bought(unfinished, sim):
    (stored,) = (STORED / "spool").iterdir()
    spooled = Path(shutil.copy(stored, os.environ["PANOPTES_SPOOL"]))
    sim.configure(record=True)
    assert panoptes.run(unfinished, models=["spooled"]).complete
    entries = json.loads(stored.read_text())["entries"]
    assert sent_back(sim) == sorted(entry["record"]["response"] for entry in entries)
    assert not spooled.exists()
