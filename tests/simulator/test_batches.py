import json

import anthropic
import openai
import pytest

from tests.simulator.sdks import APIS, PATHS, body, sdk
from tests.support.needs import wait_for

PROMPTS = {f"cell-{n}": f"Prompt {n}" for n in range(10)}


class AtAnthropic:
    def __init__(self, sim, api, **options):
        self.batches = sdk(sim, api, **options).messages.batches

    def create(self, prompts=PROMPTS):
        items = [{"custom_id": id_, "params": body("messages", p)} for id_, p in prompts.items()]
        return self.batches.create(requests=items)

    def ended(self, batch):
        return self.batches.retrieve(batch.id).processing_status == "ended"

    def outcomes(self, batch):
        return {line.custom_id: line.result.type for line in self.batches.results(batch.id)}


class AtOpenAI:
    def __init__(self, sim, api, **options):
        self.api = api
        self.client = sdk(sim, api, **options)
        self.batches = self.client.batches

    def line(self, custom_id, prompt, **fields):
        request = body(self.api, prompt, **fields)
        return {"custom_id": custom_id, "method": "POST", "url": PATHS[self.api], "body": request}

    def create(self, prompts=PROMPTS):
        return self.submit([self.line(*item) for item in prompts.items()])

    def submit(self, lines):
        content = "".join(json.dumps(line) + "\n" for line in lines).encode()
        file = self.client.files.create(file=("in.jsonl", content), purpose="batch")
        return self.batches.create(
            input_file_id=file.id,
            endpoint=PATHS[self.api],
            completion_window="24h",
            metadata={"intent": "ours"},
        )

    def ended(self, batch):
        return self.batches.retrieve(batch.id).status in ("completed", "cancelled", "expired")

    def lines(self, file_id):
        content = self.client.files.content(file_id).content if file_id else b""
        return [json.loads(line) for line in content.splitlines()]

    def outcomes(self, batch):
        batch = self.batches.retrieve(batch.id)
        names = {"batch_cancelled": "canceled", "batch_expired": "expired"}
        found = {line["custom_id"]: "succeeded" for line in self.lines(batch.output_file_id)}
        for line in self.lines(batch.error_file_id):
            found[line["custom_id"]] = names[line["error"]["code"]] if line["error"] else "errored"
        return found


@pytest.fixture(params=APIS)
def connect(request):
    vendor = AtAnthropic if request.param == "messages" else AtOpenAI
    return lambda sim, **options: vendor(sim, request.param, **options)


def test_a_batch_answers_every_item_out_of_order_at_half_price(simulator, connect):
    sim = simulator(answer_chars=400, batch_delay=0.01)
    vendor = connect(sim)
    batch = vendor.create()
    wait_for(lambda: vendor.ended(batch), "the batch")
    outcomes = vendor.outcomes(batch)
    assert outcomes == dict.fromkeys(PROMPTS, "succeeded")
    assert list(outcomes) != list(PROMPTS)
    stats = sim.stats()
    assert (stats["paid"], stats["paid_in_batches"], stats["batches"]) == (10, 10, 1)
    assert stats["bill_usd"] == pytest.approx(10 * (2 * 2 + 100 * 10) / 1e6 / 2)


def test_items_that_fail_or_expire_are_free(simulator, connect):
    faults = [{"kind": "overloaded", "marker": "3"}, {"kind": "expired", "marker": "4"}]
    sim = simulator(batch_delay=None, faults=faults)
    vendor = connect(sim)
    batch = vendor.create()
    assert not vendor.ended(batch)
    sim.end_batches()
    exceptions = {"cell-3": "errored", "cell-4": "expired"}
    assert vendor.outcomes(batch) == dict.fromkeys(PROMPTS, "succeeded") | exceptions
    assert sim.stats()["paid"] == 8


@pytest.mark.parametrize("ending", ["canceled", "expired"])
def test_a_batch_that_is_cut_short_bills_only_what_it_had_done(simulator, connect, ending):
    sim = simulator(batch_delay=None, batch_progress=0.3)
    vendor = connect(sim)
    batch = vendor.create()
    vendor.batches.cancel(batch.id) if ending == "canceled" else sim.end_batches(expire=True)
    wait_for(lambda: vendor.ended(batch), "the batch")
    sim.end_batches()
    assert sorted(vendor.outcomes(batch).values()) == [ending] * 7 + ["succeeded"] * 3
    assert sim.stats()["paid"] == 3


@pytest.mark.parametrize("kind", ["drop", "hang"])
def test_a_batch_whose_reply_was_lost_is_found_by_listing(simulator, connect, kind):
    sim = simulator(faults=[{"kind": kind, "at": "batch"}])
    with pytest.raises((anthropic.APIConnectionError, openai.APIConnectionError)):
        connect(sim, timeout=0.5).create()
    wait_for(lambda: sim.stats()["paid"] == 10, "the batch")
    vendor = connect(sim)
    [batch] = vendor.batches.list()
    assert len(vendor.outcomes(batch)) == 10


def test_a_refused_batch_does_not_exist(simulator, connect):
    vendor = connect(simulator(faults=[{"kind": "no_credit", "at": "batch"}]))
    with pytest.raises((anthropic.BadRequestError, openai.RateLimitError)):
        vendor.create()
    assert list(vendor.batches.list()) == []
    with pytest.raises((anthropic.NotFoundError, openai.NotFoundError)):
        vendor.batches.retrieve("nothing")


def test_batches_are_listed_newest_first_across_pages(simulator, connect):
    vendor = connect(simulator())
    ids = [vendor.create({"a": "Hello"}).id for _ in range(3)]
    assert [batch.id for batch in vendor.batches.list(limit=2)] == ids[::-1]


def test_a_batch_has_a_largest_size(simulator, connect):
    with pytest.raises((anthropic.APIStatusError, openai.APIStatusError)) as caught:
        connect(simulator(batch_max_bytes=100)).create()
    assert caught.value.status_code == 413


def test_anthropic_refuses_a_bad_batch_at_once(simulator):
    vendor = AtAnthropic(simulator(batch_max_requests=9), "messages")
    for prompts in (PROMPTS, {"no spaces": "Hello"}, {}):
        with pytest.raises(anthropic.BadRequestError):
            vendor.create(prompts)


def test_openai_takes_a_bad_file_and_then_fails_its_batch(simulator):
    sim = simulator(batch_max_requests=2)
    vendor = AtOpenAI(sim, "chat")
    a, b, c = (vendor.line(name, "Hello") for name in "abc")
    for code, lines in {
        "duplicate_custom_id": [a, a],
        "mismatched_model": [a, vendor.line("b", "Hello", model="other")],
        "request_limit_exceeded": [a, b, c],
        "empty_file": [],
    }.items():
        taken = vendor.submit(lines)
        batch = vendor.batches.retrieve(taken.id)
        assert (taken.status, batch.status) == ("validating", "failed")
        assert (batch.errors.data[0].code, batch.metadata) == (code, {"intent": "ours"})
    assert sim.stats()["paid"] == 0
