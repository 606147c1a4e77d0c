import gzip
import json

import pytest

from panoptes.core.calls import Limits, ModelSpec, Request, Usage, dialogue
from panoptes.providers.pricing import max_input_tokens
from tests.providers.canned import APIS, ask, failure, good

AWKWARD = "  \ufeffé\u2028line\r\n\x00 🛰\x85 \n"
LONG = 30_000


def chat(message, finish_reason="stop", **changes):
    return good("chat", choices=[{"finish_reason": finish_reason, "message": message}], **changes)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("max_tokens", [100, LONG])
def test_the_simulators_text_is_kept_exactly_and_marked(simulator, api, max_tokens):
    sim = simulator(answer=AWKWARD, reasoning_tokens=5)
    sim.env("lab")
    answer, stats = ask(api, max_tokens=max_tokens), sim.stats()
    assert (answer.text, answer.stop_reason, answer.simulated) == (AWKWARD, "end", True)
    assert answer.usage == Usage(stats["input_tokens"], stats["output_tokens"], 0, 0, 5)
    assert answer.request_id


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("max_tokens", [100, LONG])
def test_an_unwelcome_answer_is_still_an_answer(simulator, api, max_tokens):
    sim = simulator()
    sim.env("lab")
    answers = {}
    for kind in ("refusal", "blocked", "empty", "truncated", "no_usage"):
        sim.configure(faults=[{"kind": kind}])
        answers[kind] = ask(api, max_tokens=max_tokens)
    reasons = [answer.stop_reason for answer in answers.values()]
    assert reasons == ["refusal", "blocked", "end", "max_tokens", "end"]
    assert (answers["empty"].text, answers["no_usage"].usage) == ("", None)
    assert (answers["blocked"].usage, answers["blocked"].simulated) == (Usage(), True)


def test_a_cached_system_prompt_is_written_once_and_then_read(simulator):
    simulator().env("anthropic")
    first, second = (
        ask("messages", model="anthropic/m", system="Rules. " * 3000, cache=True).usage
        for _ in range(2)
    )
    assert first.cache_write_tokens == second.cache_read_tokens > 1000
    assert first.input_tokens == second.input_tokens > first.cache_write_tokens


@pytest.mark.parametrize("api", APIS)
def test_a_schema_with_bounds_is_accepted_by_each_api(simulator, api):
    simulator().env("lab")
    score = {"type": "integer", "minimum": 0, "maximum": 9}
    schema = {"type": "object", "properties": {"score": score}, "required": ["score"]}
    assert set(json.loads(ask(api, schema=schema).text)) == {"score"}


@pytest.mark.parametrize("api", APIS)
def test_a_real_servers_answer_is_not_marked_as_simulated(server, api):
    packed = gzip.compress(json.dumps(good(api)).encode())
    server.reply(packed, headers={"content-encoding": "gzip", "x-request-id": "req_1"})
    answer = ask(api)
    assert (answer.text, answer.usage, answer.simulated) == ("Yes.", Usage(10, 2), False)
    assert (answer.model_version, answer.request_id) == ("m-1", "req_1")
    assert f"http://{answer.host}" == server.url


def test_cached_tokens_are_counted_once_in_every_api(server):
    details = {"cached_tokens": 80, "cache_write_tokens": 15}
    usages = {
        "messages": {
            "input_tokens": 5,
            "cache_read_input_tokens": 80,
            "cache_creation_input_tokens": 15,
            "output_tokens": 9,
        },
        "chat": {"prompt_tokens": 100, "prompt_tokens_details": details, "completion_tokens": 9},
        "responses": {"input_tokens": 100, "input_tokens_details": details, "output_tokens": 9},
    }
    for api, usage in usages.items():
        server.reply(good(api, usage=usage))
        assert ask(api).usage == Usage(100, 9, 80, 15)


@pytest.mark.parametrize(
    "usage",
    [None, {}, "many", {"prompt_tokens": 3}, {"prompt_tokens": 0, "completion_tokens": 0}]
    + [{"prompt_tokens": count, "completion_tokens": 1} for count in (-1, 10**30)],
)
def test_counts_that_make_no_sense_are_unknown_and_the_answer_stands(server, usage):
    server.reply(good("chat", usage=usage))
    answer = ask()
    assert (answer.text, answer.usage) == ("Yes.", None)


def test_reasoning_that_only_the_total_counts_is_output(server):
    server.reply(
        good("chat", usage={"prompt_tokens": 10, "completion_tokens": 2, "total_tokens": 50})
    )
    assert ask().usage == Usage(10, 40, reasoning_tokens=38)


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_reasoning_that_used_up_the_cap_is_a_truncated_answer(server, field):
    server.reply(chat({"content": None, field: "Hmm"}, "length"))
    answer = ask()
    assert (answer.text, answer.reasoning, answer.stop_reason) == ("", "Hmm", "max_tokens")


def test_a_blocked_answer_may_have_no_message(server):
    server.reply(chat(None, "content_filter: PROHIBITED_CONTENT"))
    assert ask().stop_reason == "blocked"


def test_a_completed_response_that_reached_the_cap_was_truncated(server):
    server.reply(good("responses"))
    assert [ask("responses", max_tokens=cap).stop_reason for cap in (2, 3)] == ["max_tokens", "end"]


def test_what_was_paid_for_and_has_no_field_is_kept(server):
    first = {"finish_reason": "stop", "message": {"content": "A"}, "logprobs": {"content": [1]}}
    second = {"finish_reason": "stop", "message": {"content": "B"}}
    server.reply(good("chat", choices=[first, second]))
    assert ask().extra == {"logprobs": {"content": [1]}, "choices": [second]}
    details = {"category": "cyber"}
    server.reply(good("messages", content=[], stop_reason="refusal", stop_details=details))
    assert ask("messages").extra == {"stop_details": details}


def test_thinking_is_kept_apart_and_fast_mode_is_a_tier(server):
    content = [
        {"type": "thinking", "thinking": "Hmm"},
        *({"type": "text", "text": t} for t in "ab"),
    ]
    usage = {"input_tokens": 1, "output_tokens": 1, "service_tier": "standard", "speed": "fast"}
    server.reply(good("messages", content=content, usage=usage))
    answer = ask("messages")
    assert (answer.text, answer.reasoning, answer.service_tier) == ("ab", "Hmm", "fast")


def test_half_a_character_does_not_cost_the_answer(server):
    server.reply(good("chat", "a\ud83d"))
    assert ask().text == "a\ufffd"
    server.reply(json.dumps(good("chat", "a@")).encode().replace(b"@", b"\xf0\x9f"))
    assert ask().text == "a\ufffd"


def test_a_stream_is_joined_across_characters_and_its_usage_is_not_summed(server):
    def chunk(text, count, reason=None):
        usage = {"prompt_tokens": 4, "completion_tokens": count}
        return {"choices": [{"delta": {"content": text}, "finish_reason": reason}], "usage": usage}

    events = (chunk("a\ud83d", 1), chunk("\udef0", 2), chunk("", 3, "stop"), "[DONE]")
    server.stream(*events)
    answer = ask(max_tokens=LONG)
    assert (answer.text, answer.usage) == ("a🛰", Usage(4, 3))
    server.stream(*events[:3])
    assert ask(max_tokens=LONG).stop_reason == "end"
    server.stream(*events[:2], "[DONE]")
    assert ask(max_tokens=LONG).stop_reason == "unknown"
    for kept in (events[:2], ({"choices": [{"delta": {"content": "a"}}]}, "[DONE]")):
        server.stream(*kept)
        assert failure(max_tokens=LONG).maybe_billed


@pytest.mark.parametrize(
    ("headers", "limits"),
    [
        ({}, None),
        ({"x-ratelimit-limit-requests": "-1", "x-ratelimit-limit-tokens": "nan"}, None),
        (
            {
                "X-RateLimit-Limit-Requests": "500",
                "x-ratelimit-limit-tokens": "9000",
                "x-ratelimit-limit-project-tokens": "700",
            },
            Limits(500, tokens_per_minute=700),
        ),
        (
            {
                "anthropic-ratelimit-requests-limit": "50",
                "anthropic-ratelimit-input-tokens-limit": "3000",
                "anthropic-ratelimit-output-tokens-limit": "800",
                "anthropic-ratelimit-tokens-limit": "800",
            },
            Limits(50, 3000, 800),
        ),
    ],
)
def test_limits_are_read_from_answers_and_refusals(server, headers, limits):
    server.reply(good("chat"), headers=headers)
    assert ask().limits == limits
    server.reply({}, 429, headers)
    assert failure().limits == limits


@pytest.mark.parametrize("api", APIS)
def test_a_real_model_answers_within_the_token_bounds(real_model, api):
    model, prompt = real_model, "Tell a long story about 🛰 ﷺ."
    answer = ask(api, prompt, model=model, max_tokens=4)
    assert answer.text
    assert (answer.stop_reason, answer.simulated) == ("max_tokens", False)
    assert (
        0
        < answer.usage.input_tokens
        <= max_input_tokens(Request(ModelSpec(model), dialogue(prompt)))
    )
