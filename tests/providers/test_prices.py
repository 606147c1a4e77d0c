from datetime import UTC, datetime, timedelta

import genai_prices
import pytest
from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import TimeOfDateConstraint
from hypothesis import given
from hypothesis import strategies as st

from panoptes.core.calls import ModelSpec, Price, Request, Usage, dialogue
from panoptes.core.records import Receipt
from panoptes.providers.pricing import PriceBook, estimate_tokens, max_input_tokens

DAY = datetime(2026, 12, 20, 12, tzinfo=UTC)
SONNET = "anthropic/claude-sonnet-5-5"
MODELS = [
    SONNET,
    "anthropic/claude-haiku-5-5",
    "anthropic/claude-opus-5-5",
    "openai/gpt-5.5",
    "openai/gpt-6.2-sol",
    "deepseek/deepseek-v4-pro",
    "perplexity/sonar-deep-research",
]


def cost(model, usage, prices=None, run_at=DAY, origin="live", **terms):
    receipt = Receipt(
        v=1,
        response_id="r",
        model=model,
        usage=usage,
        origin=origin,
        run_id="",
        run_at=run_at,
        **terms,
    )
    return PriceBook(prices or {}).cost(receipt)


@st.composite
def usages(draw):
    inputs, outputs = draw(st.integers(1, 400_000)), draw(st.integers(0, 5000))
    read = draw(st.integers(0, inputs))
    written = draw(st.integers(0, inputs - read))
    return Usage(inputs, outputs, read, written, draw(st.integers(0, outputs)))


@pytest.mark.parametrize(
    ("model", "usage", "terms", "usd"),
    [
        (SONNET, Usage(1000, 500), {}, 0.007),
        (SONNET, Usage(1000, 500), {"batch_id": "b", "service_tier": "batch"}, 0.0035),
        (SONNET, Usage(10_000, 500, 8000, 1000), {}, 0.0103),
        ("openai/gpt-5.5", Usage(272_000, 1000), {}, 1.39),
        ("openai/gpt-5.5", Usage(272_001, 1000), {}, 2.76501),
        ("openai/gpt-5.5", Usage(1000, 1000), {"service_tier": "flex"}, 0.0175),
        ("anthropic/claude-opus-5-5", Usage(1000, 1000), {"service_tier": "fast"}, 0.048),
    ],
)
def test_known_bills_come_out_right(model, usage, terms, usd):
    assert cost(model, usage, **terms) == pytest.approx(usd)


@pytest.mark.parametrize("model", MODELS)
@given(usages(), st.integers(-300_000, 200_000), st.sampled_from([None, "flex"]), st.booleans())
def test_a_cost_is_what_the_price_library_would_say(model, usage, minutes, tier, batch):
    when, (provider, name) = DAY + timedelta(minutes=minutes), model.split("/")
    counts = genai_prices.Usage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.cache_read_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        output_reasoning_tokens=usage.reasoning_tokens,
    )
    context = {"processing": "batch"} if batch else {"service_tier": tier or "default"}
    expected = genai_prices.calc_price(
        counts, name, provider_id=provider, genai_request_timestamp=when, price_context=context
    )
    found = cost(model, usage, run_at=when, service_tier=tier, batch_id="b" if batch else None)
    assert found == pytest.approx(float(expected.total_price))


def test_listed_prices_change_only_on_the_half_hour():
    hours = [
        price.constraint
        for provider in get_snapshot().providers
        for model in provider.models
        if isinstance(model.prices, list)
        for price in model.prices
        if isinstance(price.constraint, TimeOfDateConstraint)
    ]
    assert {time.minute % 30 for h in hours for time in (h.start_time, h.end_time)} == {0}


@pytest.mark.parametrize(
    "model", ["anthropic/claude-sonnet-5-6", "lab/gpt-oss-120b", "my-openai-box/gpt-5.5", "smol"]
)
def test_an_unlisted_or_self_hosted_model_has_no_price(model):
    book, spec = PriceBook(), ModelSpec(model)
    assert cost(model, Usage(1, 1)) is book.quote(spec, Usage()) is book.worst_case(spec, 1) is None


def test_missing_usage_or_an_unlisted_premium_tier_is_unknown():
    assert cost(SONNET, None) is None
    assert cost(SONNET, Usage(1, 1), service_tier="fast") is None


def test_the_simulator_and_imports_are_free_unless_priced():
    assert cost("sim/a", None) == cost(SONNET, None, origin="imported") == 0
    assert cost("sim/a", Usage(10**6, 10**6), {"sim/a": Price(1, 2)}) == pytest.approx(3)


def test_a_stated_price_overrides_the_table():
    prices, usage = {SONNET: Price(10, 20, cache_read=1)}, Usage(3 * 10**6, 10**6, 10**6, 10**6)
    assert cost(SONNET, usage, prices) == pytest.approx(41)
    assert cost(SONNET, usage, prices, batch_id="b") == pytest.approx(20.5)
    assert PriceBook().quote(ModelSpec("lab/m", price=prices[SONNET]), usage) == pytest.approx(41)


@pytest.mark.parametrize("model", MODELS)
@given(usages(), st.integers(0, 1440), st.sampled_from([None, "flex", "fast"]), st.booleans())
def test_no_call_within_the_cap_costs_more_than_the_worst_case(model, usage, minutes, tier, batch):
    spec = ModelSpec(model, max_tokens=2500, cache=True, options={"n": 2, "service_tier": tier})
    worst = BOOK.worst_case(spec, usage.input_tokens, batch=batch)
    when = datetime.now(UTC) + timedelta(minutes=minutes)
    for served in (tier, None):
        paid = cost(model, usage, run_at=when, service_tier=served, batch_id="b" if batch else None)
        assert (worst is None and tier == "fast") or paid <= worst * (1 + 1e-12)


BOOK = PriceBook()


def test_the_worst_case_is_no_looser_than_it_must_be():
    spec = ModelSpec("lab/m", api="messages", max_tokens=500, price=Price(2, 10, cache_write=9))
    assert BOOK.worst_case(spec, 1000) == pytest.approx(0.007)


def test_a_server_side_tool_has_no_worst_case():
    def worst(tool):
        return BOOK.worst_case(ModelSpec(SONNET, options={"tools": [tool]}), 1000)

    assert worst({"type": "web_search_20260209"}) is None
    assert worst({"name": "mine", "input_schema": {}}) > 0


@given(st.lists(st.text(), min_size=1), st.text())
def test_the_token_bound_allows_a_token_a_byte(messages, system):
    request = Request(ModelSpec("lab/m"), dialogue(*messages), system)
    assert max_input_tokens(request) > len("".join([system, *messages]).encode())
    assert 0 < estimate_tokens(request) < max_input_tokens(request)


def test_schemas_and_tools_count_as_input():
    long = {"description": "x" * 9000}
    assert max_input_tokens(Request(ModelSpec("lab/m"), dialogue(""), schema=long)) > 9000
    assert (
        max_input_tokens(Request(ModelSpec("lab/m", options={"tools": [long]}), dialogue("")))
        > 9000
    )
