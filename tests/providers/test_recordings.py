"""Real exchanges with hosted services, replayed through our clients over loopback.

What each should give is read off the recording by the few lines below, which share no code with
the clients, or is listed by its row.
"""

import json
import re
from functools import cache

import pytest
from msgspec.structs import astuple, replace

from panoptes.core.calls import Call, Labels, Limits, ModelSpec, dialogue
from panoptes.dispatch.executor import record_of
from panoptes.providers.pricing import PriceBook
from tests.providers.canned import APIS, ask, batch_client_for, failure, good
from tests.support.needs import reference_data

FAILURES = {
    ("stop_provider", "bad_key"): [24, 36, 89, 153, 162, 190, 219, 220, 221, 222, 239, 246, 273],
    ("stop_model", "unknown_model"): [25, 26, 131, 132, 191, 192, 193, 213, 217],
    ("stop_model", "refused_option"): [22, 186, 187, 189, 212, 216],
    ("fail_cell", "too_long"): [23, 88, 161, 218, 238, 245],
    ("fail_cell", "bad_request"): [95, 188, 214, 215],
    ("fail_cell", "bad_generation"): [129, 130],
    ("slow_down", "rate_limit"): [37, 240],
}
# Any other answer stops with "tool_use" if it calls a tool, and else with "end".
STOPS = {
    "max_tokens": [9, 15, 119, 140, 174, 175, 176, 180, 203, 225, 226, 232],
    "refusal": [177, 181, 204, 207],
    "blocked": [29, 30],
    "tool_use": [172],
    "unknown": [247, 248, 249],
}
BILLS = {225: 0.00341475, 230: 0.00524, 241: 0.0000113, 242: 0.00502, 267: 0.0011706, 33: None}


@cache
def rows():
    lines = reference_data("recorded/exchanges.jsonl").read_text(encoding="utf-8").split("\n")
    return dict(enumerate(map(json.loads, filter(None, lines)), 1))


def serve(server, number, edit=str):
    row = rows()[number]
    framing = ("content-length", "transfer-encoding", "content-encoding")
    headers = {name: value for name, value in row["headers"].items() if name not in framing}
    server.reply(edit(row["body"]).encode(), row["status"], headers)
    return row


def documents(body):
    data = [line[5:] for line in body.split("\n") if line.startswith("data:")]
    return [json.loads(each) for each in data if "[DONE]" not in each[:8]] or [json.loads(body)]


def said(api, document, streamed):
    """The text in one document or event, and whether it calls a tool."""
    if api == "messages":
        blocks = document.get("content") or [
            document.get("delta", document.get("content_block", {}))
        ]
        return [b.get("text", "") for b in blocks], any(b.get("type") == "tool_use" for b in blocks)
    if api == "responses":
        items = document.get("response", document).get("output", [])
        parts = [part for item in items if item["type"] == "message" for part in item["content"]]
        calls = any(item["type"] == "function_call" for item in items)
        return [part.get("text") or part.get("refusal", "") for part in parts], calls
    choice = next((c for c in document.get("choices") or () if not c.get("index")), {})
    message = choice.get("delta" if streamed else "message") or {}
    content = message.get("content") or message.get("refusal") or ""
    if isinstance(content, dict):
        content = json.dumps(content, separators=(",", ":"))
    texts = [content] if isinstance(content, str) else [part.get("text", "") for part in content]
    return texts, bool(message.get("tool_calls"))


def tokens(api, events):
    """All the input and all the output, as the provider counted them."""
    counts = {}
    for event in events:
        inner = event.get("response") or event.get("message") or event
        counts |= {name: n for name, n in (inner.get("usage") or {}).items() if n}
    if api == "messages":
        inputs = sum(n for name, n in counts.items() if name.endswith("input_tokens"))
        return inputs, counts["output_tokens"]
    if not (inputs := counts.get("prompt_tokens") or counts.get("input_tokens")):
        return None
    cached = counts.get("prompt_tokens_details", {}).get("cached_tokens") or 0
    return max(inputs, cached), counts["total_tokens"] - inputs  # Azure's Grok caches more than all


def test_every_recorded_answer_is_read_whole(server):
    stops = {number: stop for stop, numbers in STOPS.items() for number in numbers}
    answered = [n for n, row in rows().items() if row["api"] in APIS and row["status"] == 200]
    assert len(answered) == 170
    for number in answered:
        row = serve(server, number)
        answer, events = ask(row["api"], max_tokens=20_000), documents(row["body"])
        parts = [said(row["api"], event, len(events) > 1) for event in events]
        assert answer.text == "".join(text for texts, _ in parts for text in texts), number
        calls = any(calls for _, calls in parts)
        assert bool(answer.tool_calls) == calls, number
        assert answer.stop_reason == stops.get(number, "tool_use" if calls else "end"), number
        usage = answer.usage and (answer.usage.input_tokens, answer.usage.output_tokens)
        odd = {30: (0, 0), 232: (43, 11)}  # blocked; more reasoning than output
        assert usage == odd.get(number, tokens(row["api"], events)), number


def test_every_recorded_error_is_of_its_class(server):
    classes = {number: kind for kind, numbers in FAILURES.items() for number in numbers}
    assert classes.keys() == {
        n for n, row in rows().items() if row["api"] in APIS and row["status"] != 200
    }
    for number, kind in classes.items():
        error = failure(serve(server, number)["api"])
        assert (error.action, error.cause) == kind, number


def test_an_error_has_the_upstreams_own_reason(server):
    serve(server, 240)
    assert "temporarily rate-limited upstream" in str(failure())


def test_thinking_that_comes_as_parts_is_reasoning(server):
    serve(server, 149)
    assert ask().reasoning.startswith("The")


@pytest.mark.parametrize(("number", "usd"), BILLS.items())
def test_the_providers_own_bill_is_the_cost(server, number, usd):
    answer = ask(serve(server, number)["api"])
    record = record_of(
        Call(ModelSpec("lab/m"), dialogue("?"), id="r", labels=Labels("v")), answer, ""
    )
    assert PriceBook().cost(record) == record.billed_usd == pytest.approx(usd)


@pytest.mark.parametrize(
    ("number", "limits", "used", "left"),
    [
        (169, Limits(10_000, tokens_per_minute=2_000_000), 8, None),
        (170, Limits(tokens_per_minute=200_000), 57, 9999),  # its requests are a day's
        (122, Limits(tokens_per_minute=30_000), 13, 14_399),
        (38, Limits(50, tokens_per_minute=50_000), 6, None),
        (142, Limits(100, tokens_per_minute=100_000), None, None),
        (6, Limits(4000, 2_000_000, 400_000), None, None),
    ],
)
def test_limits_are_read_with_the_length_of_their_window(server, number, limits, used, left):
    answer = ask(serve(server, number)["api"])
    assert answer.limits == limits
    found = answer.allowance and (answer.allowance.tokens_used, answer.allowance.requests_left)
    assert (found or (None, None)) == (used, left)


@pytest.mark.parametrize(
    ("api", "states", "results", "answers"),
    [
        ("messages", {3: False, 1: False, 2: True}, 4, {0: ("6", 20, 5)}),
        (
            "responses",
            {166: False, 165: False, 163: True},
            164,
            {0: ("4", 18, 109), 1: ("Jupiter", 18, 115)},
        ),
    ],
)
def test_recorded_batches_are_followed_and_collected(server, api, states, results, answers):
    client = batch_client_for(ModelSpec("lab/m", api=api))
    for number, ended in states.items():
        serve(server, number)
        state = client.poll("id")
        assert (state.ended, state.answered, state.failed) == (ended, 2 * ended, 0)
    serve(server, results, lambda body: re.sub(r'("custom_id": ?")', r"\1ours-", body))
    found = client.results(replace(state, answered=len(answers)), "ours")
    assert {at: (a.text, a.usage.input_tokens, a.usage.output_tokens) for at, a in found} == answers


@pytest.mark.parametrize(
    ("status", "error", "kind"),
    [
        (403, {"error": "Content violates usage guidelines."}, "blocked"),
        (400, {"error": {"message": "Content Exists Risk"}}, "blocked"),
        (
            400,
            {"error": {"message": "?", "metadata": {"raw": '{"code":"content_filter"}'}}},
            "blocked",
        ),
        (403, {"error": "We would rather not."}, "forbidden"),
        (400, {"error": {"code": "json_validate_failed", "message": "schema"}}, "bad_generation"),
        (
            400,
            {"error": {"message": "Could not finish the message because max_tokens"}},
            "bad_generation",
        ),
    ],
)
def test_one_prompts_trouble_stays_with_that_prompt(server, status, error, kind):
    server.reply(error, status)
    if kind == "blocked":
        assert ask().stop_reason == "blocked"
    else:
        assert (failure().action, failure().cause) == ("fail_cell", kind)


def test_a_refused_schema_names_the_setting_that_mends_it(server):
    server.reply({"error": {"message": "This response_format type is unavailable now"}}, 400)
    assert "structured = false" in failure().fix


def test_a_schema_with_too_many_unions_is_not_sent_to_anthropic(server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    fields = {f"q{n}": {"type": ["string", "null"]} for n in range(17)}
    error = failure(
        "messages", model="anthropic/m", schema={"type": "object", "properties": fields}
    )
    assert ("17 fields" in str(error), server.seen) == (True, [])


def test_cached_tokens_are_counted_once_under_any_name(server):
    def counted(**usage):
        server.reply(good("chat", usage={"prompt_tokens": 100, "completion_tokens": 1, **usage}))
        return astuple(ask().usage)[:4]

    assert counted(prompt_cache_hit_tokens=90) == (100, 1, 90, 0)
    both = {"cached_tokens": 90, "cache_write_tokens": 90}
    assert counted(prompt_tokens_details=both) == (100, 1, 90, 10)
