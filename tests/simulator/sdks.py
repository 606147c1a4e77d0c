"""The real SDKs, pointed at a simulator, behind one way of asking."""

import ssl
from functools import cache
from types import SimpleNamespace

import anthropic
import httpx2
import openai

APIS = ["messages", "chat", "responses"]


@cache
def _tls():
    # Loading the system's certificates for each client would take most of these tests' time.
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def sdk(sim, api, *, key=None, timeout=30):
    """Strict validation makes the SDK check every reply against its own types."""
    options = {
        "api_key": key or sim.key,
        "max_retries": 0,
        "timeout": timeout,
        "http_client": httpx2.Client(verify=_tls(), trust_env=False),
        "_strict_response_validation": True,
    }
    if api == "messages":
        return anthropic.Anthropic(base_url=sim.url, **options)
    return openai.OpenAI(base_url=f"{sim.url}/v1", **options)


def body(api, prompt="Hello", *, model="m", cap=1000, system=None, **more):
    messages = [{"role": "user", "content": prompt}]
    if api == "messages":
        fields = {"messages": messages, "max_tokens": cap} | ({"system": system} if system else {})
    elif api == "chat":
        opening = [{"role": "system", "content": system}] if system else []
        fields = {"messages": opening + messages, "max_completion_tokens": cap}
    else:
        fields = {"input": messages, "max_output_tokens": cap, "instructions": system}
    return {"model": model} | fields | more


def ask(sim, api, prompt="Hello", *, stream=False, key=None, timeout=30, **fields):
    """The reply's text, stop reason and usage, as the SDK itself assembles them."""
    with sdk(sim, api, key=key, timeout=timeout) as client:
        ask_in = {"messages": _messages, "chat": _chat, "responses": _responses}[api]
        text, stop, reply = ask_in(client, body(api, prompt, **fields), stream)
    return SimpleNamespace(text=text, stop=stop, usage=reply.usage, reply=reply)


def _messages(client, fields, stream):
    if stream:
        with client.messages.stream(**fields) as events:
            reply = events.get_final_message()
    else:
        reply = client.messages.create(**fields)
    text = "".join(block.text for block in reply.content if block.type == "text")
    return text, reply.stop_reason, reply


def _chat(client, fields, stream):
    if stream:
        options = {"include_usage": True}
        with client.chat.completions.stream(**fields, stream_options=options) as events:
            reply = events.until_done().current_completion_snapshot
    else:
        reply = client.chat.completions.create(**fields)
    return reply.choices[0].message.content or "", reply.choices[0].finish_reason, reply


def _responses(client, fields, stream):
    if stream:
        with client.responses.stream(**fields) as events:
            seen = list(events)
        reply = seen[-1].response
        deltas = [event.delta for event in seen if event.type == "response.output_text.delta"]
        assert "".join(deltas) == reply.output_text
    else:
        reply = client.responses.create(**fields)
    details = reply.incomplete_details
    return reply.output_text, details.reason if details else reply.status, reply


PATHS = {"messages": "/v1/messages", "chat": "/v1/chat/completions", "responses": "/v1/responses"}


def post(sim, api, prompt="Hello", **fields):
    """The reply as it is on the wire."""
    with httpx2.Client(verify=_tls(), trust_env=False, timeout=30) as client:
        return client.post(sim.url + PATHS[api], json=body(api, prompt, **fields))
