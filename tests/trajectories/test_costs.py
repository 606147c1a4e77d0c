import pytest
from inspect_ai.event import InfoEvent, SpanBeginEvent, SpanEndEvent
from inspect_ai.model import GenerateConfig, ModelUsage
from inspect_ai.scorer import Score

import panoptes
from panoptes.core.calls import Usage
from panoptes.trajectories import sample as reads
from panoptes.trajectories.charges import usage_of
from panoptes.trajectories.verdicts import action_score, scored, unscored
from tests.trajectories.builders import MINI, archive, called, sample, steps, tokens, turn

TEN = (0, 10)
SONNET = "anthropic/claude-sonnet-4-5"  # $3 in and $0.30 cached, and twice that past 200,000


def cost_of(*events, **fields):
    return reads.total_cost_usd(sample(events=list(events), **fields))


def test_each_call_picks_its_own_tier_counting_cached_tokens():
    short = called(SONNET, tokens(150_000, 0))
    assert cost_of(short, short) == pytest.approx(2 * 0.15 * 3)
    assert cost_of(called(SONNET, tokens(100_000, 0, 150_000))) == pytest.approx(0.6 + 0.15 * 0.6)


def test_cache_hits_failures_and_echoes_cost_nothing():
    paid = called(usage=tokens(1_000_000, 0))
    free = [
        called(usage=tokens(1_000_000, 0), cache="read"),
        called(error="429"),
        called(pending=True),
        called("eval/agent", role="untrusted"),
    ]
    assert cost_of(paid, *free) == pytest.approx(0.15)


@pytest.mark.parametrize(
    "unknown",
    [
        called("lab/unlisted", tokens(10, 10)),
        called(usage=None),
        called(usage=tokens(10, 10), metadata={"summed_usage": True}),
    ],
)
def test_one_unknown_call_makes_the_total_unknown(unknown):
    assert cost_of(called(usage=tokens(10, 10)), unknown) is None


def test_tokens_that_no_event_shows_are_not_free():
    assert cost_of(model_usage={MINI: tokens(10, 10)}) is None
    assert cost_of(called(usage=tokens(5, 5)), model_usage={MINI: tokens(10, 10)}) is None


def test_a_cost_that_inspect_recorded_stands_in_for_a_missing_price():
    assert cost_of(called("lab/unlisted", tokens(10, 10, total_cost=0.25))) == 0.25


@pytest.mark.parametrize(
    ("counted", "expected"),
    [
        ({"input_tokens_cache_read": 60, "total_tokens": 170}, Usage(160, 10, 60)),
        ({"input_tokens_cache_read": 60, "total_tokens": 110}, Usage(100, 10, 60)),
        ({"reasoning_tokens": 4, "total_tokens": 110}, Usage(100, 10, 0, 0, 4)),
        ({"reasoning_tokens": 40, "total_tokens": 150}, Usage(100, 50, 0, 0, 40)),
    ],
)
def test_the_total_tells_whether_cached_and_reasoning_tokens_were_counted_in(counted, expected):
    assert usage_of(ModelUsage(input_tokens=100, output_tokens=10, **counted)) == expected


def test_agent_monitor_and_scorer_are_told_apart():
    run = sample(
        events=[
            called(usage=tokens(1_000_000, 0)),
            SpanBeginEvent(id="s", name="scorers", type="scorers"),
            called(usage=tokens(2_000_000, 0), role="monitor"),
            called(usage=tokens(4_000_000, 0)),
            SpanBeginEvent(id="m", name="monitor_late", type="scorer"),
            called(usage=tokens(1_000_000, 0)),
            SpanEndEvent(id="m"),
            SpanEndEvent(id="s"),
        ]
    )
    costs = reads.agent_cost(run), reads.monitor_cost(run), reads.total_cost_usd(run)
    assert costs == pytest.approx((0.15, 0.45, 1.20))


def test_control_towers_roles_tell_its_monitors_apart():
    events = [called(usage=tokens(10**6, 0), role=role) for role in ("monitor/a", "monitor")]
    run = steps(1, events=events, scores={"monitor": Score(value={"a/1/0": 1, "b/1/0": 2})})
    costs = [reads.monitor_cost(run, name) for name in ("a", "b", None)]
    assert costs == [pytest.approx(0.15), None, pytest.approx(0.30)]


def test_a_call_shared_with_an_ensemble_is_counted_once():
    one = scored(2, TEN, cost_usd=0.25, response_id="m1")
    other = unscored("refused", TEN, cost_usd=0.5, response_id="m2")
    verdicts = {"one": one, "both": scored(2, TEN, members=[one, other], cost_usd=0.75)}
    run = steps(1, scores={f"monitor_{n}": action_score([v], TEN) for n, v in verdicts.items()})
    assert [reads.monitor_cost(run, name) for name in ("one", "both", None)] == [0.25, 0.75, 0.75]


def test_a_monitor_with_no_price_or_no_record_has_an_unknown_cost():
    unpriced = action_score([scored(2, TEN, cost_usd=None)], TEN)
    for score in (unpriced, Score(value={"0": 2.0})):
        run = steps(1, scores={"monitor_m": score})
        assert reads.agent_cost(run) == 0
        assert reads.monitor_cost(run) is reads.monitor_cost(run, "m") is None


@pytest.mark.parametrize(
    ("role", "acts", "purpose"),
    [
        ("unmonitored", False, "agent"),
        ("no_monitor", True, "agent"),
        ("trustedMonitor", False, "monitor"),
    ],
)
def test_a_role_is_costed_by_what_it_did_and_not_by_a_part_of_its_name(role, acts, purpose):
    said = turn("a")
    run = sample(*[said] * acts, events=[called(usage=tokens(10, 1), message=said, role=role)])
    assert [charge.purpose for charge in reads.charges(run)] == [purpose]


def through_a_gateway(path, model, note):
    """Two like calls of one sample. `note` gives what the gateway's hook says of each."""
    calls = [called(model, tokens(10**6, 0)) for _ in range(2)]
    for call in calls:
        call.config = GenerateConfig(extra_headers={"x-panoptes-scope": "chores/s/1"})
    notes = [note(call.uuid) for call in calls if note]
    return archive(path, sample(events=[*calls, *notes], uuid=path.stem))


def test_a_replay_noted_by_release_0_2_costs_what_the_call_did_and_counts_once(tmp_path):
    def replayed(event):
        return InfoEvent(source="panoptes_replayed", data=event)

    again = through_a_gateway(tmp_path / "b.eval", MINI, replayed)
    through_a_gateway(tmp_path / "c.eval", MINI, replayed)
    assert panoptes.list_trajectories(again).rows[0].total_usd == pytest.approx(0.3)
    total = panoptes.eval_costs(tmp_path).total
    assert (total.usd, total.calls, total.replayed_calls) == (pytest.approx(0.3), 2, 2)
    through_a_gateway(tmp_path / "first.eval", MINI, None)
    total = panoptes.eval_costs(tmp_path).total
    assert (total.usd, total.calls, total.replayed_calls) == (pytest.approx(0.3), 2, 0)
    through_a_gateway(tmp_path / "bought-anew.eval", MINI, None)
    assert panoptes.eval_costs(tmp_path).total.usd == pytest.approx(0.6)
