import gzip
import json
import time
import traceback
from urllib.parse import quote

import pytest

from panoptes.providers import wire
from tests.providers.canned import APIS, KEY, ask, failure, good

NO_CREDIT = ("stop_provider", "no_credit")
SLOW_DOWN = ("slow_down", "rate_limit")
TOO_LONG = ("fail_cell", "too_long")
REFUSED_OPTION = ("stop_model", "refused_option")


def error(message="No.", **fields):
    return {"error": {"message": message, **fields}}


@pytest.mark.parametrize(
    ("status", "body", "sorted_as"),
    [
        (429, error(details={"error_code": "enforced_spend_limit_reached"}), NO_CREDIT),
        (429, error(details={"error_code": "ramp_limit_exceeded"}), SLOW_DOWN),
        (400, error("Your credit balance is too low to access the API."), NO_CREDIT),
        (400, error("You have reached your specified API usage limits."), NO_CREDIT),
        (429, error(type="insufficient_quota"), NO_CREDIT),
        (429, error(code="project_spend_limit_exceeded"), NO_CREDIT),
        (402, b"", NO_CREDIT),
        (402, error(metadata={"reason": "in_flight_budget_exhausted"}), SLOW_DOWN),
        (429, error("Request too large: Limit 250000, Requested 546."), SLOW_DOWN),
        (429, error("Request too large: Limit 30000, Requested 30001."), TOO_LONG),
        (429, [error("You exceeded your current quota.", code=429)], SLOW_DOWN),
        (429, [error(details=[{"quotaId": "RequestsPerDay"}])], ("stop_model", "daily_quota")),
        (529, error(type="overloaded_error"), ("slow_down", "overloaded")),
        (500, error("Overloaded", type="api_error"), ("slow_down", "overloaded")),
        (502, b"<html><h1>Bad Gateway</h1></html>", ("retry", "server_error")),
        (408, b"", ("retry", "server_error")),
        (413, b"", TOO_LONG),
        (400, error("prompt is too long: 300000 tokens > 200000 maximum"), TOO_LONG),
        (400, error(code="context_length_exceeded", param="messages"), TOO_LONG),
        (400, error(type="exceed_context_size_error", code=400), TOO_LONG),
        (401, error(), ("stop_provider", "bad_key")),
        (403, {"error": "Forbidden"}, ("fail_cell", "forbidden")),
        (403, {"error": "This key is disabled"}, ("stop_provider", "bad_key")),
        (400, [error("API key not valid. Please pass a valid one.")], ("stop_provider", "bad_key")),
        (403, error(code="model_not_found"), ("stop_model", "unknown_model")),
        (404, {"detail": "Not Found"}, ("stop_model", "unknown_model")),
        (400, error("x/y is not a valid model ID"), ("stop_model", "unknown_model")),
        (400, error("Unsupported value.", param="top_p"), REFUSED_OPTION),
        (400, error("`temperature` is deprecated for this model."), REFUSED_OPTION),
        (400, error("max_tokens: 99999 > 64000"), REFUSED_OPTION),
        (400, error("messages.1: content must be non-empty"), ("fail_cell", "bad_request")),
    ],
)
def test_an_error_is_sorted_by_what_it_says_and_tried_once(server, status, body, sorted_as):
    server.reply(body, status)
    for api in ("messages", "chat"):
        found = failure(api, options={"temperature": 0})
        assert (found.action, found.cause) == sorted_as
        assert (found.status, found.maybe_billed) == (status, False)
        assert found.fix or not found.action.startswith("stop")
    assert len(server.seen) == 2


@pytest.mark.parametrize("api", APIS)
def test_the_simulators_faults_are_sorted_and_maybe_billed_covers_its_bill(simulator, api):
    sim = simulator()
    sim.env("lab")
    actions = {
        "retry": "server_error timeout html reset cut_json short_stream drop",
        "slow_down": "overloaded rate_limit ramp_limit too_large_for_now",
        "fail_cell": "too_large context_overflow",
        "stop_model": "unknown_model refused_option",
        "stop_provider": "no_credit spend_limit payment_required bad_key forbidden",
    }
    for action, kinds in actions.items():
        for kind in kinds.split():
            sim.configure(faults=[{"kind": kind}])
            before = sim.stats()["paid"]
            found = failure(api, max_tokens=30_000 if "stream" in kind else 99)
            assert found.action == action, kind
            is_unknowable = kind in ("html", "reset") or found.status == 504
            assert found.maybe_billed == (sim.stats()["paid"] > before or is_unknowable), kind
    sim.configure(faults=[{"kind": "stream_error"}])
    found = failure(api, max_tokens=30_000)
    assert found.maybe_billed
    assert found.action in ("retry", "slow_down")


@pytest.mark.parametrize("api", APIS)
def test_a_200_that_is_not_an_answer_is_retried(server, api):
    whole = json.dumps(good(api)).encode()
    unfinished = good(api, stop_reason=None, status="in_progress", choices=[{"message": {}}])
    broken = good(api, content=[7], output=[7], choices=[{"finish_reason": "error"}])
    hollow = (b"", b"<html>Sign in</html>", b"null", b"[]", b"{}", b"[" * 99_999, whole[:-9])
    for body in (*hollow, unfinished, broken, error(code=502), good(api) | error(code=400)):
        server.reply(body)
        found = failure(api)
        assert (found.action, found.maybe_billed) == ("retry", True), body


def test_a_rate_limit_inside_a_200_slows_down_and_is_free(server):
    server.reply(error(code=429) | {"choices": None})
    found = failure()
    assert (found.action, found.maybe_billed) == ("slow_down", False)


@pytest.mark.parametrize("code", ["invalid_prompt", "content_filter", "cyber_policy"])
def test_a_filtered_prompt_is_a_blocked_answer(server, code):
    for status, body in ((400, error(code=code)), (200, {"status": "failed"} | error(code=code))):
        server.reply(body, status)
        answer = ask("responses")
        assert (answer.text, answer.stop_reason, answer.raw_stop_reason) == ("", "blocked", code)


@pytest.mark.parametrize(
    ("headers", "message", "wait_s"),
    [
        ({"retry-after-ms": "1500", "retry-after": "9"}, "", 1.5),
        ({"retry-after": "9"}, "Try again in 1s", 9),
        (
            {
                "retry-after": "Fri, 25 Dec 2026 10:00:30 GMT",
                "date": "Fri, 25 Dec 2026 10:00:00 GMT",
            },
            "",
            30,
        ),
        ({}, "Please try again in 1m30.5s.", 90.5),
        ({}, "Please retry in 20ms.", 0.02),
        ({"retry-after": "inf", "retry-after-ms": "-4"}, "", None),
    ],
)
def test_wait_hints_are_read(server, headers, message, wait_s):
    server.reply(error(message), 429, headers)
    assert failure().wait_s == wait_s


def test_the_servers_word_on_retrying_overrides_the_status(server):
    server.reply(error(), 500, {"x-should-retry": "false"})
    assert failure().action == "fail_cell"
    server.reply(error(), 400, {"x-should-retry": "true"})
    assert failure().action == "retry"


@pytest.mark.parametrize("api", APIS)
def test_a_key_that_the_server_echoes_reaches_no_message(server, api):
    echo = f"Bad key {KEY} or {quote(KEY, safe='')}."
    at_the_cut = ("x" * 470 + KEY).encode(), (" " * 4080 + KEY).encode()
    for status in (200, 401, 500):
        for body in (error(echo), echo.encode(), {"echo": echo}, *at_the_cut):
            server.reply(body, status)
            found = failure(api)
            assert "sk-can" not in "".join(traceback.format_exception(found)) + str(found.fix)
            assert found.__context__ is None
    server.reply(error(echo, code="content_filter"), 400)
    assert "sk-can" not in str(ask(api))


def test_a_short_key_does_not_eat_other_words(server, monkeypatch):
    monkeypatch.setenv("LAB_API_KEY", "test")
    server.reply(error("key test is not the latest"), 401)
    assert str(failure()) == "lab answered 401: key [key] is not the latest"


def test_a_huge_error_gives_a_short_message(server):
    server.reply(b"no " * 2_000_000, 503)
    assert len(str(failure())) <= 501


def test_a_huge_reply_is_given_up_on_also_when_it_is_compressed(server, monkeypatch):
    monkeypatch.setattr(wire, "MAX_REPLY_BYTES", 1 << 20)
    server.reply(gzip.compress(b" " * (8 << 20)), headers={"content-encoding": "gzip"})
    assert failure().cause == "reply_too_large"


def test_a_reply_that_trickles_for_ever_times_out(server):
    def trickle(handler):
        handler.say(b"", headers={"content-length": 10**6})
        while True:
            handler.wfile.write(b" ")
            time.sleep(0.01)

    server.act = trickle
    found = failure(timeout=0.2)
    assert (found.cause, found.maybe_billed) == ("timeout", True)
