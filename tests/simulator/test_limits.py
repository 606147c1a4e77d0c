from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from tests.simulator.sdks import APIS, post
from tests.support.needs import wait_for


@pytest.fixture
def clock(monkeypatch):
    """The limits' clock, which stands still until a test moves it."""
    now = [0.0]
    monkeypatch.setattr("panoptes.simulator.server.monotonic", lambda: now[0])
    return now


def admitted(sim, api, tries, *args, **fields):
    return sum(post(sim, api, *args, **fields).status_code == 200 for _ in range(tries))


@pytest.mark.parametrize("api", APIS)
def test_a_minutes_limit_is_enforced_by_the_second(simulator, clock, api):
    sim = simulator(requests_per_minute=240)
    assert admitted(sim, api, 6) == 4
    clock[0] += 0.5
    assert admitted(sim, api, 4) == 2
    clock[0] += 600
    assert admitted(sim, api, 6) == 4
    assert sim.stats()["refused"] == 6


def test_openai_debits_the_prompt_or_if_so_set_the_cap_with_no_refund(simulator, clock):
    sim = simulator(tokens_per_minute=60_000, answer="ok")
    assert admitted(sim, "chat", 5, cap=300, model="c") == 5
    sim.configure(debit="cap")
    assert admitted(sim, "chat", 5, cap=300, model="a") == 3
    assert admitted(sim, "responses", 5, "x" * 2000, cap=10, model="b") == 2
    assert sim.stats()["charged_tokens"] == 5 * 2 + 3 * 300 + 2 * 500


def test_anthropic_charges_real_output_once_it_exists(simulator, clock):
    sim = simulator(output_tokens_per_minute=6000, answer_chars=160)
    assert admitted(sim, "messages", 5, cap=5000) == 3


def test_anthropic_does_not_charge_cache_reads(simulator, clock):
    sim = simulator(input_tokens_per_minute=2100, burst=60)
    system = [{"type": "text", "text": "s" * 8000, "cache_control": {"type": "ephemeral"}}]
    assert admitted(sim, "messages", 7, "p" * 80, system=system) == 5


def test_a_call_larger_than_the_burst_runs_and_leaves_a_debt(simulator, clock):
    sim = simulator(tokens_per_minute=6000, debit="cap")
    assert admitted(sim, "chat", 1, cap=1000) == 1
    assert post(sim, "chat", cap=1000).headers["retry-after-ms"] == "10000"
    clock[0] += 10
    assert admitted(sim, "chat", 2, cap=1000) == 1


def test_a_call_larger_than_the_whole_limit_never_runs(simulator):
    reply = post(simulator(tokens_per_minute=500, debit="cap"), "chat", cap=1000)
    assert "Request too large" in reply.text
    assert "Limit 500, Requested 1000" in reply.text
    assert "retry-after" not in reply.headers


@pytest.mark.parametrize(("api", "left"), [("chat", 1), ("messages", 3)])
def test_failed_requests_count_only_at_openai(simulator, clock, api, left):
    sim = simulator(requests_per_minute=180, faults=[{"kind": "server_error", "count": 2}])
    assert admitted(sim, api, 6) == left


def test_models_have_their_own_limits_unless_they_share_a_pool(simulator, clock):
    sim = simulator(requests_per_minute=120, models={"a": {"pool": "p"}, "b": {"pool": "p"}})
    assert [admitted(sim, "chat", 3, model=model) for model in "abcd"] == [2, 0, 2, 2]


def test_a_changed_limit_remembers_what_was_used(simulator, clock):
    sim = simulator(requests_per_minute=120)
    assert admitted(sim, "chat", 3) == 2
    sim.configure(requests_per_minute=300)
    assert admitted(sim, "chat", 5) == 3
    sim.configure(requests_per_minute=None)
    assert admitted(sim, "chat", 5) == 5


def test_concurrency_is_limited(simulator):
    sim = simulator(concurrency=2, hold=True)
    with ThreadPoolExecutor() as pool:
        for _ in range(2):
            pool.submit(post, sim, "chat")
        wait_for(lambda: sim.stats()["in_flight"] == 2, "two calls")
        third = post(sim, "chat")
        sim.configure(hold=False)
    assert (third.status_code, post(sim, "chat").status_code) == (429, 200)


def test_headers_state_the_limits_in_each_vendors_way(simulator, clock):
    sim = simulator(
        requests_per_minute=600, tokens_per_minute=60_000, answer_chars=6000, debit="cap"
    )
    headers = post(sim, "chat", cap=1500).headers
    assert {name[12:]: value for name, value in headers.items() if "ratelimit" in name} == {
        "limit-requests": "600",
        "remaining-requests": "599",
        "reset-requests": "100ms",
        "limit-tokens": "60000",
        "remaining-tokens": "58500",
        "reset-tokens": "1.5s",
    }
    sim.configure(tokens_per_minute=None, input_tokens_per_minute=9e4, output_tokens_per_minute=8e3)
    headers = post(sim, "messages", cap=1200, model="other").headers
    assert headers["anthropic-ratelimit-input-tokens-limit"] == "90000"
    assert headers["anthropic-ratelimit-output-tokens-remaining"] == "7000"
    assert headers["anthropic-ratelimit-tokens-limit"] == "8000"
    full = datetime.fromisoformat(headers["anthropic-ratelimit-output-tokens-reset"])
    assert 0 < (full - datetime.now(UTC)).total_seconds() <= 9


@pytest.mark.parametrize("api", APIS)
def test_headers_and_hints_can_be_withheld(simulator, clock, api):
    sim = simulator(requests_per_minute=6, limit_headers=False, retry_after=False)
    replies = [post(sim, api), post(sim, api)]
    assert [reply.status_code for reply in replies] == [200, 429]
    assert not [n for r in replies for n in r.headers if "ratelimit" in n or "retry" in n]
