"""Charges that plain counts of tokens understate are priced, and reserved or refused.

The rates are in USD per million tokens, from genai-prices 0.4. Sonnet 5.5 is 2 in and 10 out, with
writes at 2.5, or 4 for an hour. Opus 5.5 is 4 and 20. gpt-audio is 2.5 and 10, or 32 and 64 for
sound. GPT-6.2 Sol is 2 and 10, with writes for twelve hours at twice its input rate.
"""

import msgspec
import pytest

from panoptes.core.calls import Call, Labels, ModelSpec, Usage, dialogue
from panoptes.core.records import Receipt
from panoptes.dispatch.executor import record_of
from panoptes.providers.pricing import PriceBook
from panoptes.providers.vendors import uncapped_option
from tests.providers.canned import client_for, good

SONNET = "anthropic/claude-sonnet-5-5"
FULL = {"input_tokens": 10_000, "output_tokens": 1000}  # the whole of both bounds
WRITTEN = {"input_tokens": 0, "cache_creation_input_tokens": 10_000, "output_tokens": 1000}
SOUND = {
    "prompt_tokens": 10_000,
    "completion_tokens": 1000,
    "prompt_tokens_details": {"audio_tokens": 10_000},
    "completion_tokens_details": {"audio_tokens": 1000},
}
SUMMARISED = {"input_tokens": 1000, "output_tokens": 1000}


@pytest.fixture
def logged(server, monkeypatch):
    for name in ("ANTHROPIC", "OPENAI"):
        monkeypatch.setenv(f"{name}_BASE_URL", server.url)

    def answer(model, usage):
        server.reply(good(model.resolved_api, usage=usage))
        call = Call(model, dialogue("Hi"), id="r", labels=Labels("v"))
        line = msgspec.json.encode(record_of(call, client_for(model)(call), "run"))
        return msgspec.json.decode(line, type=Receipt)

    return answer


@pytest.mark.parametrize(
    ("model", "api", "options", "usage", "usd"),
    [
        (SONNET, None, {}, FULL, 0.03),
        (SONNET, None, {}, WRITTEN, 0.035),
        (SONNET, None, {}, FULL | {"inference_geo": "us"}, 0.033),
        (
            SONNET,
            None,
            {"tools": [{"name": "f", "cache_control": {"ttl": "1h"}}]},
            WRITTEN | {"cache_creation": {"ephemeral_1h_input_tokens": 10_000}},
            0.05,
        ),
        (
            SONNET,
            None,
            {"context_management": {"edits": [{"type": "compact_20260112"}]}},
            SUMMARISED | {"iterations": [FULL | {"type": "compaction"}, SUMMARISED]},
            0.042,
        ),
        (
            "openai/gpt-6.2-sol",
            None,
            {"prompt_cache_options": {"ttl": "12h"}},
            FULL | {"input_tokens_details": {"cache_write_tokens": 10_000}},
            0.05,
        ),
        ("openai/gpt-audio", "chat", {"modalities": ["text", "audio"]}, SOUND, 0.384),
    ],
)
def test_the_cost_is_the_whole_bill_and_within_the_worst_case(
    logged, model, api, options, usage, usd
):
    model = ModelSpec(model, api, max_tokens=1000, options=options)
    assert PriceBook().cost(logged(model, usage)) == pytest.approx(usd)
    assert usd <= PriceBook().worst_case(model, 10_000) * 1.0001 < 2 * usd


def test_a_fallback_is_marked_priced_as_its_own_model_and_has_no_worst_case(logged):
    model = ModelSpec(SONNET, options={"fallbacks": "default"})
    declined = {"input_tokens": 10_000, "output_tokens": 0, "model": "claude-sonnet-5-5"}
    served = FULL | {"type": "fallback_message", "model": "claude-opus-5-5"}
    receipt = logged(model, FULL | {"iterations": [declined, served]})
    assert (receipt.stand_in, PriceBook().cost(receipt)) == ("fallback", pytest.approx(0.08))
    assert (uncapped_option(model), PriceBook().worst_case(model, 10)) == ("fallbacks", None)
    unlisted = logged(model, FULL | {"iterations": [served | {"model": "claude-new"}]})
    assert PriceBook().cost(unlisted) is None


@pytest.mark.parametrize(
    ("tool", "is_uncapped"),
    [
        ({"name": "f"}, False),
        ({"type": "memory_20250818"}, False),
        ({"type": "apply_patch"}, False),
        ({"type": "shell", "environment": {"type": "local"}}, False),
        ({"type": "shell", "environment": {"type": "container_auto"}}, True),
        ({"type": "web_search_20260318"}, True),
        ({"type": "advisor_20260301"}, True),
        ({"type": "something_new"}, True),
    ],
)
def test_only_tools_that_the_caller_runs_have_a_worst_case(tool, is_uncapped):
    assert bool(uncapped_option(ModelSpec(SONNET, options={"tools": [tool]}))) == is_uncapped


@pytest.mark.parametrize(
    ("model", "usd"),
    [
        ("anthropic/claude-opus-5-6", 24),
        ("anthropic/claude-mythos-5-1", 60),
        ("anthropic/bedrock/global.anthropic.claude-opus-5-6", 24),
        ("anthropic/bedrock/anthropic.claude-sonnet-5-5", 13.2),
        ("anthropic/vertex/claude-haiku-4-5@20251001", 6),
        ("google/gemini-2.5-flash", 2.8),
    ],
)
def test_new_models_and_the_clouds_names_have_prices(model, usd):
    assert PriceBook().quote(ModelSpec(model), Usage(1000, 1000)) == pytest.approx(usd / 1000)
