"""Images, tools and reasoning, checked against the SDKs' own types for a request."""

from types import SimpleNamespace

import pytest
from anthropic.types import MessageParam, ToolParam
from msgspec.structs import replace
from openai.types.chat import ChatCompletionMessageParam, ChatCompletionToolParam
from openai.types.responses import FunctionToolParam, ResponseInputItemParam
from pydantic import TypeAdapter

from panoptes.core.calls import (
    Call,
    Image,
    Labels,
    Message,
    ModelResponse,
    ModelSpec,
    Reasoning,
    Request,
    Tool,
    ToolCall,
    ToolResult,
    dialogue,
)
from panoptes.core.errors import InputError
from panoptes.core.sources import Job, Remaining, Source
from panoptes.dispatch.engine import Engine
from panoptes.providers.pricing import estimate_tokens, max_input_tokens
from tests.providers.canned import APIS, ask, batch_client_for, client_for, good

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = Tool("weather", "Today's weather.", CITY)
PHOTO = Image("image/png", b"\x89PNG")
URL = "data:image/png;base64,iVBORw=="
THINKING = {
    "messages": {"thinking": {"type": "adaptive"}},
    "chat": {"reasoning_effort": "low"},
    "responses": {"reasoning": {"effort": "low"}},
}
THOUGHTS = (
    Reasoning("messages", {"type": "thinking", "thinking": "Hm.", "signature": "s"}),
    Reasoning("chat", {"reasoning_content": "Hm."}),
    Reasoning("responses", {"type": "reasoning", "id": "r", "summary": []}),
)
HISTORY = (
    Message("user", (PHOTO, "Where?")),
    Message("assistant", (*THOUGHTS, ToolCall("c1", "weather", {"city": "Oslo"}))),
    Message("user", ("And now?", ToolResult("c1", "Rain."))),
)
SENT = {
    "messages": [
        {
            "role": "user",
            "content": [
                {
                    "type": "image",
                    "source": {"type": "base64", "media_type": "image/png", "data": "iVBORw=="},
                },
                {"type": "text", "text": "Where?"},
            ],
        },
        {
            "role": "assistant",
            "content": [
                THOUGHTS[0].block,
                {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Oslo"}},
            ],
        },
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "c1", "content": "Rain."},
                {"type": "text", "text": "And now?"},
            ],
        },
    ],
    "chat": [
        {
            "role": "user",
            "content": [
                {"type": "image_url", "image_url": {"url": URL}},
                {"type": "text", "text": "Where?"},
            ],
        },
        {
            "role": "assistant",
            "content": None,
            "reasoning_content": "Hm.",
            "tool_calls": [
                {
                    "id": "c1",
                    "type": "function",
                    "function": {"name": "weather", "arguments": '{"city":"Oslo"}'},
                }
            ],
        },
        {"role": "tool", "tool_call_id": "c1", "content": "Rain."},
        {"role": "user", "content": "And now?"},
    ],
    "responses": [
        {
            "type": "message",
            "role": "user",
            "content": [
                {"type": "input_image", "image_url": URL, "detail": "auto"},
                {"type": "input_text", "text": "Where?"},
            ],
        },
        THOUGHTS[2].block,
        {
            "type": "function_call",
            "call_id": "c1",
            "name": "weather",
            "arguments": '{"city":"Oslo"}',
        },
        {"type": "function_call_output", "call_id": "c1", "output": "Rain."},
        {"type": "message", "role": "user", "content": "And now?"},
    ],
}
SDK_TYPES = {
    "messages": (MessageParam, ToolParam),
    "chat": (ChatCompletionMessageParam, ChatCompletionToolParam),
    "responses": (ResponseInputItemParam, FunctionToolParam),
}


@pytest.mark.parametrize("api", APIS)
def test_each_api_gets_every_kind_of_part_in_its_own_form(server, api):
    model = ModelSpec("lab/m", api=api)
    server.reply(good(api))
    client_for(model)(Request(model, HISTORY, tools=(WEATHER, Tool("now"))))
    body = server.last.body
    assert body.get("messages", body.get("input")) == SENT[api]
    message_type, tool_type = SDK_TYPES[api]
    TypeAdapter(list[message_type]).validate_python(SENT[api])
    assert len(TypeAdapter(list[tool_type]).validate_python(body["tools"])) == 2
    assert body.get("include") == (["reasoning.encrypted_content"] if api == "responses" else None)


def in_a_batch(request):
    client = batch_client_for(request.model)
    state = client.poll(client.submit("t", [client.line("t", 0, request)]))
    return dict(client.results(client.poll(state.id), "t"))[0]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("way", ["plain", "streamed", "batch"])
def test_a_tool_is_called_and_its_result_goes_back_with_the_reasoning(simulator, api, way):
    simulator(answer="Wet.", tool_rounds=2).env("lab")
    cap = 30_000 if way == "streamed" else 1000
    model = ModelSpec("lab/m", api=api, max_tokens=cap, options=THINKING[api])
    call = in_a_batch if way == "batch" else client_for(model)
    messages = (Message("user", (PHOTO, "Weather?")),)
    for _ in range(2):
        reply = call(Request(model, messages, tools=(WEATHER,)))
        (use,) = reply.tool_calls
        assert (reply.stop_reason, use.name) == ("tool_use", "weather")
        assert list(use.arguments) == ["city"]
        assert len(reply.reasoning_blocks) == (api != "chat")
        said = Message("assistant", (*reply.reasoning_blocks, reply.text, use))
        messages += (said, Message("user", (ToolResult(use.id, "Rain."),)))
    last = Request(model, messages, tools=(WEATHER,))
    reply = call(last)
    assert (reply.text, reply.tool_calls, reply.reasoning_blocks) == ("Wet.", (), ())
    assert 1000 < reply.usage.input_tokens < estimate_tokens(last) < max_input_tokens(last)


def test_arguments_that_are_not_json_are_kept_and_a_signature_goes_back(server):
    call = {"id": "c", "function": {"name": "f", "arguments": '{"a": '}}
    signed = call | {"type": "function", "extra_content": {"google": {"thought_signature": "s"}}}
    server.reply(
        good("chat", choices=[{"finish_reason": "stop", "message": {"tool_calls": [signed]}}])
    )
    reply = ask()
    assert (reply.stop_reason, reply.tool_calls) == ("tool_use", (ToolCall("c", "f", '{"a": '),))
    said = Message("assistant", (*reply.reasoning_blocks, *reply.tool_calls))
    model = ModelSpec("lab/m")
    client_for(model)(Request(model, (*dialogue("Hi"), said)))
    assert server.last.body["messages"][1]["tool_calls"] == [signed]


def test_a_models_own_count_for_an_image_replaces_ours():
    model = ModelSpec("lab/m", image_tokens=85)
    with_image = max_input_tokens(Request(model, (Message("user", (PHOTO, "Hi")),)))
    assert with_image - max_input_tokens(Request(model, dialogue("Hi"))) == 85


@pytest.fixture
def plugin(monkeypatch):
    """The requests that a plugin was given."""
    seen = []
    client = SimpleNamespace(
        complete=lambda r: seen.append(r) or ModelResponse("Yes.", "end", None)
    )
    entry_point = SimpleNamespace(load=lambda: lambda model: client)
    for module in ("providers.client", "providers.endpoints", "dispatch.engine"):
        monkeypatch.setattr(f"panoptes.{module}.plugin_for", lambda provider: entry_point)
    return seen


def test_a_plugin_gets_strings(plugin):
    ask("chat", "one", "two", "three", model="plugged/m", system="Be brief.")
    assert (plugin[0].messages, plugin[0].system) == (("one", "two", "three"), "Be brief.")


@pytest.mark.parametrize(
    "beyond",
    [
        {"messages": HISTORY[:1]},
        {"messages": dialogue("Hi"), "tools": (WEATHER,)},
        {"messages": (*dialogue("Hi"), *dialogue("Hi again"))},
    ],
)
def test_what_a_plugin_cannot_take_is_refused_before_any_call(plugin, tmp_path, beyond):
    model = ModelSpec("plugged/m")
    plain = Call(model, dialogue("Hi"), id="a" * 32, labels=Labels("v"))
    calls = (plain, replace(plain, id="b" * 32, **beyond))
    cells = [SimpleNamespace(remaining=lambda log, c=c: Remaining((), c)) for c in calls]
    job = Job(tmp_path, (Source("m", model, 2, lambda: iter(cells)),), {})
    with pytest.raises(InputError, match="plugged/m: its provider is a plugin"):
        Engine().run(job)
    assert (plugin, list(tmp_path.iterdir())) == ([], [])
