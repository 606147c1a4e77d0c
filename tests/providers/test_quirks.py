"""What particular vendors and proxies want sent, and what their odd replies mean."""

import base64
import json
from io import BytesIO

import pytest
from msgspec.structs import replace
from PIL import Image as Pillow

from panoptes.core.calls import (
    Call,
    Context,
    Image,
    Labels,
    Limits,
    Message,
    ModelSpec,
    Request,
    Tool,
    ToolResult,
    Usage,
    dialogue,
)
from panoptes.core.errors import InputError
from panoptes.dispatch.executor import record_of
from panoptes.providers.client import check_model, check_request
from tests.providers.canned import ask, batch_client_for, client_for, failure, good

TOOLS = (Tool("weather"),)


@pytest.fixture
def anywhere(server, monkeypatch):
    for name in ("ANTHROPIC", "OPENAI", "GEMINI", "DEEPSEEK", "BEDROCK"):
        monkeypatch.setenv(f"{name}_BASE_URL", server.url)
        monkeypatch.setenv(f"{name}_API_KEY", "made-up-0123456789")
    return server


def second_request(server, model, reply, tools=TOOLS):
    """Return the first answer, and the body that sends it back by way of its line in the log."""
    server.reply(reply)
    labels = Labels("v", context=Context(tools=tools))
    call = Call(model, dialogue("Hi"), tools=tools, id="r", labels=labels)
    record = record_of(call, client_for(model)(call), "run")
    results = [ToolResult(each.id, "Rain.") for each in record.tool_calls]
    after = record.as_message(), Message("user", tuple(results) or ("Sure?",))
    client_for(model)(replace(call, messages=(*call.messages, *after)))
    return record, server.last.body


def test_thinking_between_tool_calls_goes_back_in_its_place(anywhere):
    turn = [
        {"type": "thinking", "thinking": "", "signature": "a"},
        {"type": "text", "text": "Oslo first."},
        {"type": "tool_use", "id": "t1", "name": "weather", "input": {"city": "Oslo"}},
        {"type": "redacted_thinking", "data": "b"},
        {"type": "tool_use", "id": "t2", "name": "weather", "input": {}},
    ]
    reply = good("messages", content=turn, stop_reason="tool_use")
    _, body = second_request(anywhere, ModelSpec("anthropic/m"), reply)
    assert body["messages"][1]["content"] == turn


def said(text, phase):
    return {"type": "message", "phase": phase, "content": [{"type": "output_text", "text": text}]}


@pytest.mark.parametrize("phases", [["final_answer"], ["commentary", "final_answer"]])
def test_commentary_is_no_part_of_the_answer_and_each_phase_goes_back(anywhere, phases):
    reply = good("responses", output=[said(phase.upper(), phase) for phase in phases])
    record, body = second_request(anywhere, ModelSpec("openai/m"), reply, tools=())
    assert record.response == "FINAL_ANSWER"
    sent = [(item["content"], item["phase"]) for item in body["input"][1:-1]]
    assert sent == [(phase.upper(), phase) for phase in phases]


@pytest.mark.parametrize(
    ("model", "tools", "back"),
    [("deepseek/m", TOOLS, "Hmm."), ("deepseek/m", (), None), ("lab/m", TOOLS, None)],
)
def test_deepseek_alone_gets_a_plain_turns_reasoning_back(anywhere, model, tools, back):
    reply = good("chat")
    reply["choices"][0]["message"]["reasoning_content"] = "Hmm."
    _, body = second_request(anywhere, ModelSpec(model), reply, tools)
    assert body["messages"][1].get("reasoning_content") == back


def test_gemini_gets_a_plain_turns_signature_back_and_its_own_settings(anywhere):
    signed, own = {"google": {"thought_signature": "a"}}, {"google": {"thinking_config": {}}}
    reply = good("chat")
    reply["choices"][0]["message"]["extra_content"] = signed
    model = ModelSpec("gemini/m", options={"extra_body": own})
    _, body = second_request(anywhere, model, reply, tools=())
    assert body["messages"][1] == {"role": "assistant", "content": "Yes.", "extra_content": signed}
    assert body["extra_body"] == own


@pytest.mark.parametrize("index", [{"index": 0}, {}])
def test_streamed_calls_are_told_apart_with_one_index_or_none(server, index):
    pieces = [
        {"id": "a", "function": {"name": "f", "arguments": '{"n":'}},
        {"function": {"arguments": "1}"}},
        {"id": "b", "function": {"name": "f", "arguments": '{"n":2}'}},
    ]
    chunks = [{"choices": [{"delta": {"tool_calls": [each | index]}}]} for each in pieces]
    server.stream(*chunks, {"choices": [{"finish_reason": "stop"}]}, "[DONE]")
    assert [(call.id, call.arguments["n"]) for call in ask().tool_calls] == [("a", 1), ("b", 2)]


MALFORMED = {"finish_reason": "function_call_filter: MALFORMED_FUNCTION_CALL", "message": {}}


@pytest.mark.parametrize(
    ("api", "changes"),
    [
        ("messages", {"stop_reason": "schema_enforcement_failed"}),
        ("chat", {"choices": [MALFORMED]}),
    ],
)
def test_a_reply_that_is_withheld_or_disowned_is_a_paid_failure(server, api, changes):
    server.reply(good(api, **changes))
    error = failure(api)
    assert (error.action, error.cause, error.maybe_billed) == ("fail_cell", "bad_generation", True)


@pytest.mark.parametrize(
    "code", ["misalignment_policy_violation", "image_content_policy_violation"]
)
def test_a_monitors_stop_is_an_answer_with_whatever_it_cost(server, code):
    error = {"code": code, "message": "Blocked."}
    server.reply({"error": error}, 403)
    assert (ask("responses").stop_reason, ask("responses").usage) == ("blocked", Usage())
    failed = good("responses", status="failed", error=error)
    server.stream({"type": "response.failed", "response": failed})
    assert (ask("responses").stop_reason, ask("responses").usage) == ("blocked", Usage(10, 2))


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        (429, {"error": {"type": "budget_exceeded"}}, ("stop_provider", "no_credit")),
        (400, {"error": {"type": "budget_exceeded"}}, ("stop_provider", "no_credit")),
        (
            400,
            {"message": "The provided model identifier is invalid."},
            ("stop_model", "unknown_model"),
        ),
        (400, {"message": "Input Tokens Exceeded: Number of tokens"}, ("fail_cell", "too_long")),
        (
            403,
            {"message": "Denied due to Virtual Network/Firewall rules."},
            ("stop_provider", "firewall"),
        ),
        (429, {"error": {"details": [{"quota_limit_value": "0"}]}}, ("stop_model", "no_quota")),
    ],
)
def test_proxies_and_clouds_errors_are_of_their_class(server, status, body, kind):
    server.reply(body, status)
    assert (failure().action, failure().cause) == kind


def test_azures_waits_and_periods_are_read(server):
    server.reply({}, 429, {"retry-after-ms": "0", "retry-after": "1"})
    assert failure().wait_s == 1
    limit = {"x-ratelimit-limit-requests": "50", "x-ratelimit-renewalperiod-requests": "10"}
    server.reply(good("chat"), headers=limit)
    assert ask().limits == Limits(300)


@pytest.mark.parametrize(
    ("headers", "stand_in"),
    [
        ({"x-litellm-attempted-fallbacks": "0", "cf-aig-cache-status": "MISS"}, None),
        ({"x-litellm-attempted-fallbacks": "1"}, "fallback"),
        ({"x-litellm-cache-key": "k"}, "cache"),
        ({"x-portkey-cache-status": "SEMANTIC HIT"}, "cache"),
    ],
)
def test_what_a_proxy_answered_with_is_marked_in_the_log(server, headers, stand_in):
    server.reply(good("chat", id="reply"), headers=headers | {"x-request-id": "request"})
    call = Call(ModelSpec("lab/m"), dialogue("Hi"), id="r", labels=Labels("v"))
    record = record_of(call, ask(), "run")
    assert (record.stand_in, record.reply_id, record.request_id) == (stand_in, "reply", "request")


def test_bedrocks_messages_route_gets_one_key_header(anywhere):
    anywhere.reply(good("messages"))
    ask("messages", model="bedrock/m")
    assert len({"authorization", "x-api-key"} & anywhere.last.headers.keys()) == 1


def test_options_bring_what_they_need(anywhere):
    anywhere.reply(good("messages"))
    ask("messages", model="anthropic/claude-sonnet-4-6", options={"temperature": 0})
    assert anywhere.last.headers["anthropic-version"] == "2023-06-01"
    ask("messages", model="anthropic/claude-sonnet-4-6")
    assert anywhere.last.headers["anthropic-version"] > "2026"
    anywhere.reply(good("responses"))
    ask("responses", options={"top_logprobs": 5})
    assert anywhere.last.body["include"] == ["message.output_text.logprobs"]
    anywhere.reply(good("chat"))
    ask("chat", options={"top_logprobs": 5})
    assert anywhere.last.body["logprobs"] is True


@pytest.mark.parametrize(
    ("model", "options", "mended"),
    [
        ("anthropic/claude-opus-5-5", {"temperature": 0}, {"temperature": 1}),
        ("anthropic/bedrock/us.anthropic.claude-sonnet-5", {"top_k": 1}, {}),
        ("openai/gpt-6.2-sol", {"top_p": 0.5}, {"top_p": 0.5, "reasoning": {"effort": "none"}}),
        ("gemini/gemini-2.5-pro", {"safety_settings": []}, {}),
    ],
)
def test_an_option_that_the_model_always_refuses_is_refused_first(model, options, mended):
    with pytest.raises(InputError, match=f"refuses the option `{next(iter(options))}`"):
        check_model(ModelSpec(model, options=options))
    check_model(ModelSpec(model, options=mended))


def test_groqs_list_of_batches_is_paged_by_its_cursor(server):
    def pages(handler):
        ours = {"id": "b1", "status": "completed", "metadata": {"panoptes": "token"}}
        if "cursor=next" in handler.path:
            return handler.say({"data": [ours], "paging": {}})
        return handler.say(
            {"data": [{"id": "b2", "status": ""}], "paging": {"next_cursor": "next"}}
        )

    server.act = pages
    client = batch_client_for(ModelSpec("lab/m"))
    assert client.find("token", 1, None).batch_id == "b1"
    assert client.find("another", 1, None) is None


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(("orientation", "size"), [(1, (40, 20)), (6, (20, 40))])
def test_a_photo_is_sent_the_way_that_people_see_it(server, form, orientation, size):
    exif, file = Pillow.Exif(), BytesIO()
    exif[0x0112] = orientation
    Pillow.new("RGB", (40, 20)).save(file, form, exif=exif)
    model, image = ModelSpec("lab/m"), Image(f"image/{form.lower()}", file.getvalue())
    client_for(model)(Request(model, (Message("user", (image, "Which way?")),)))
    sent = base64.b64decode(json.dumps(server.last.body).split("base64,")[1].split('"')[0])
    assert (Pillow.open(BytesIO(sent)).size, Pillow.open(BytesIO(sent)).format) == (size, form)
    assert (sent == image.data) == (orientation == 1)


@pytest.mark.parametrize(
    ("model", "count", "side", "size", "said"),
    [
        ("anthropic/claude-opus-5", 20, 8000, 5 << 20, None),
        ("openai/gpt-5", 30, 9000, 5 << 20, None),
        ("anthropic/claude-opus-5", 1, 8001, 1, "8,001 pixels"),
        ("openrouter/anthropic/claude-opus-5", 21, 3001, 1, "3,000 in a request with over 20"),
        ("anthropic/bedrock/anthropic.claude-opus-5", 1, 100, 4 << 20, "takes 3.75 MB"),
    ],
)
def test_an_image_that_would_be_refused_is_named(model, count, side, size, said):
    images = (Image(size=size, longest_side=side, name="cat.png"),) * count
    request = Request(ModelSpec(model), (Message("user", images),))
    if not said:
        check_request(request)
        return
    with pytest.raises(InputError, match=f'"cat.png" has .*{said}'):
        check_request(request)
