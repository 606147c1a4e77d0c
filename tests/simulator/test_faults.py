import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx2
import openai
import pytest

from panoptes.core.errors import InputError
from tests.simulator.sdks import APIS, ask, body, post, sdk
from tests.support.needs import wait_for

every_api = pytest.mark.parametrize("api", APIS)

# The status and the telling words, at Anthropic and then at OpenAI.
ERRORS = {
    "server_error": (500, "api_error", 500, "server_error"),
    "overloaded": (529, "overloaded_error", 503, "overloaded"),
    "timeout": (504, "timeout_error", 408, "timed out"),
    "rate_limit": (429, "rate_limit_error", 429, "rate_limit_exceeded"),
    "ramp_limit": (429, "ramp_limit_exceeded", 429, "slow_down"),
    "too_large": (413, "request_too_large", 429, "Limit 30000, Requested 45000"),
    "too_large_for_now": (429, "rate_limit_error", 429, "Limit 30000, Requested 546"),
    "no_credit": (400, "credit balance is too low", 429, "insufficient_quota"),
    "spend_limit": (429, "enforced_spend_limit_reached", 429, "project_spend_limit_exceeded"),
    "payment_required": (402, "billing_error", 402, "credits"),
    "bad_key": (401, "authentication_error", 401, "invalid_api_key"),
    "forbidden": (403, "permission_error", 403, "may not"),
    "unknown_model": (404, "model: m", 404, "model_not_found"),
    "refused_option": (400, "temperature", 400, "unsupported_parameter"),
    "context_overflow": (400, "prompt is too long", 400, "context_length_exceeded"),
    "blocked": (400, "content filtering", 400, "invalid_prompt"),
}


@every_api
def test_each_error_is_worded_as_its_vendor_words_it_and_is_free(simulator, api):
    sim = simulator()
    for kind, expected in ERRORS.items():
        status, words = expected[:2] if api == "messages" else expected[2:]
        sim.configure(faults=[{"kind": kind}])
        with pytest.raises((anthropic.APIStatusError, openai.APIStatusError)) as caught:
            ask(sim, api)
        assert caught.value.status_code == status, kind
        assert words in json.dumps(caught.value.body), kind
    stats = sim.stats()
    assert (stats["paid"], stats["refused"] + stats["failed"]) == (0, len(ERRORS))


def test_a_fault_can_reword_its_error(simulator):
    fault = {"kind": "blocked", "status": 429, "code": "bio_policy", "message": "{No}", "wait": 1.5}
    reply = post(simulator(faults=[fault]), "chat")
    error = reply.json()["error"]
    assert (reply.status_code, error["code"], error["message"]) == (429, "bio_policy", "{No}")
    assert (reply.headers["retry-after"], reply.headers["retry-after-ms"]) == ("2", "1500")


@every_api
def test_a_200_can_hold_something_other_than_an_answer(simulator, api):
    sim = simulator(faults=[{"kind": k, "count": 1} for k in ("error_in_200", "html", "cut_json")])
    error, page, cut = replies = [post(sim, api) for _ in range(3)]
    assert {reply.status_code for reply in replies} == {200}
    assert "error" in error.json()
    assert page.text.startswith("<html>")
    with pytest.raises(json.JSONDecodeError):
        cut.json()
    assert sim.stats()["paid"] == 1


@every_api
@pytest.mark.parametrize("answer", ["", "A longer answer. " * 20], ids=["empty", "long"])
def test_a_short_stream_ends_cleanly_before_its_stop_reason(simulator, api, answer):
    sim = simulator(answer=answer, faults=[{"kind": "short_stream", "count": 1}])
    ending = {"messages": "end_turn", "chat": '"stop"', "responses": "response.completed"}[api]
    short, whole = (post(sim, api, stream=True).text for _ in range(2))
    assert short.endswith("\n\n")
    assert (ending in short, ending in whole) == (False, True)


def test_an_error_in_a_stream_has_status_200(simulator):
    sim = simulator(faults=[{"kind": "stream_error"}])
    with pytest.raises(anthropic.APIStatusError) as caught:
        ask(sim, "messages", stream=True)
    assert caught.value.status_code == 200
    with pytest.raises(openai.APIError, match="overloaded"):
        ask(sim, "chat", stream=True)
    assert "event: error" in post(sim, "responses", stream=True).text


@pytest.mark.parametrize(("kind", "paid"), [("reset", 0), ("drop", 1)])
def test_a_connection_is_lost_before_or_after_billing(simulator, kind, paid):
    sim = simulator(faults=[{"kind": kind}])
    with pytest.raises(httpx2.TransportError):
        post(sim, "chat")
    assert sim.stats()["paid"] == paid


def test_a_call_is_billed_though_its_client_gives_up(simulator):
    sim = simulator(faults=[{"kind": "hang"}])
    with pytest.raises(openai.APITimeoutError):
        sdk(sim, "chat", timeout=0.3).chat.completions.create(**body("chat"))
    wait_for(lambda: sim.stats()["paid"] == 1 and not sim.stats()["in_flight"], "the call to end")
    assert sim.stats()["bill_usd"] > 0


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("api", "stops"),
    [
        ("messages", ["refusal", "refusal", "end_turn", "max_tokens"]),
        ("chat", ["stop", "content_filter", "stop", "length"]),
        ("responses", ["completed", "content_filter", "completed", "max_output_tokens"]),
    ],
)
def test_an_answer_can_be_refused_filtered_empty_or_truncated(simulator, api, stops, stream):
    kinds = ["refusal", "filtered", "empty", "truncated"]
    sim = simulator(answer="abcd", faults=[{"kind": kind, "count": 1} for kind in kinds])
    answers = [ask(sim, api, stream=stream) for _ in kinds]
    assert [answer.text for answer in answers] == ["", "ab", "", "ab"]
    assert [answer.stop for answer in answers] == stops
    assert '"refusal"' in answers[0].reply.model_dump_json(exclude_none=True, warnings=False)
    assert sim.stats()["paid"] == 4


def statuses(sim, times, *args, **fields):
    return [post(sim, "chat", *args, **fields).status_code for _ in range(times)]


def test_a_fault_strikes_by_count_model_or_marker(simulator):
    sim = simulator(faults=[{"kind": "server_error", "after": 1, "count": 2}])
    assert statuses(sim, 2) == [200, 500]
    sim.configure(seed=3)
    assert statuses(sim, 2) == [500, 200]
    sim.configure(
        faults=[{"kind": "bad_key", "model": "a"}, {"kind": "blocked", "marker": "POISON"}],
        models={"b": {"faults": [{"kind": "unknown_model"}]}},
    )
    assert [statuses(sim, 1, model=model) for model in "abc"] == [[401], [404], [200]]
    assert statuses(sim, 1, "Some POISON.", model="c") == [400]


def test_a_rate_of_faults_follows_the_seed(simulator):
    faults = [{"kind": "server_error", "rate": 0.3}]
    first, again, other = (statuses(simulator(seed=s, faults=faults), 40) for s in (1, 1, 2))
    assert first == again != other
    assert 5 <= first.count(500) <= 20


def test_the_gate_holds_one_model_until_it_is_opened(simulator):
    sim = simulator(models={"held": {"hold": True}})
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(post, sim, "chat", model="held") for _ in range(3)]
        wait_for(lambda: sim.stats()["in_flight"] == 3, "three calls")
        sim.configure(seed=1)
        assert statuses(sim, 1, model="free") == [200]
        assert not any(call.done() for call in calls)
        sim.configure(models={"held": {"hold": False}})
    assert [call.result().status_code for call in calls] == [200] * 3
    stats = sim.stats()
    assert (stats["in_flight"], stats["peak_in_flight"]) == (0, 4)
    assert stats["models"]["held"]["peak_in_flight"] == 3


def test_the_books_show_what_was_paid_twice(simulator):
    sim = simulator(answer="12345", models={"dear": {"price": {"input": 100, "output": 1000}}})
    for api in APIS:
        post(sim, api, "Same", system="Sys.")
    post(sim, "chat", "Same", model="dear")
    stats = sim.stats()
    assert (stats["paid"], stats["distinct"], stats["repeats"]) == (4, 2, 2)
    assert (sim.times_paid("m", "Same", system="Sys."), sim.times_paid("m", "Same")) == (3, 0)
    assert stats["models"]["dear"]["bill_usd"] == pytest.approx((100 + 2000) / 1e6)
    assert sum(second["output_tokens"] for second in stats["series"]) == stats["output_tokens"] == 8
    assert stats["series"][0]["second"] == int(stats["first_paid_at"])


def test_calls_are_recorded_on_request_without_their_keys(simulator):
    sim = simulator()
    ask(sim, "chat", "Unseen")
    sim.configure(record=True)
    ask(sim, "chat", "Seen")
    [call] = sim.recorded()
    assert call["body"] == body("chat", "Seen")
    assert sim.key not in json.dumps(call)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"latncy": 1}, 'Did you mean "latency"'),
        ({"latency": -1}, "latency"),
        ({"faults": [{"kind": "gremlin"}]}, "The kinds are server_error, "),
        ({"models": {"a": {"burst": 0}}}, "settings of a"),
        ({"models": ["a"]}, "must map"),
    ],
)
def test_a_wrong_setting_is_named_and_changes_nothing(simulator, settings, words):
    with pytest.raises(InputError, match=words):
        simulator(**settings)
    sim = simulator(answer="old")
    with pytest.raises(InputError, match=words):
        sim.configure(answer="new", **settings)
    assert ask(sim, "chat").text == "old"
