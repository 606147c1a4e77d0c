"""A remote tool's token is sent, is never stored, and changes no id by being hidden or renewed."""

import json

import pytest

import panoptes
from panoptes import CallError, ModelResponse
from panoptes.core.calls import Call, Labels, ModelSpec, Relay, dialogue
from panoptes.core.records import fingerprint, model_hash, new_checksum, text_sha256
from panoptes.core.secrets import hide_body, hide_model, hide_options, hide_text, tokens_in
from panoptes.dispatch.executor import failure_of, record_of
from panoptes.gateway.calls import RequestReader, Route
from panoptes.study.folder import open_study
from tests.support.studies import UNLIMITED, make_study

TOKEN = "made/up+0123456789"
LONG = "0123456789abcdef" * 3


@pytest.mark.parametrize(
    ("options", "token"),
    [
        ({"mcp_servers": [{"name": "gh", "authorization_token": TOKEN}]}, TOKEN),
        ({"tools": [{"type": "mcp", "authorization": TOKEN}]}, TOKEN),
        ({"tools": [{"headers": {"Authorization": f"Bearer {TOKEN}", "Accept": "a/b"}}]}, TOKEN),
        ({"tools": [{"headers": {"X-Lab-Key": "short"}}]}, "short"),
        ({"tools": [{"server_url": "https://mcp.test/sse?v=2&apiKey=abc123&x=1"}]}, "abc123"),
        ({"tools": [{"server_url": "https://kim:abc123@mcp.test/sse"}]}, "kim:abc123"),
        ({"tools": [{"server_url": f"https://mcp.test/s/{LONG}/mcp"}]}, LONG),
        ({"data_sources": [{"parameters": {"authentication": {"key": TOKEN}}}]}, TOKEN),
        ({"metadata": {"note": f"use ghp_{LONG} there"}}, f"ghp_{LONG}"),
    ],
)
def test_a_token_is_found_where_the_apis_take_one(options, token):
    assert tokens_in(options) == {token}
    assert json.dumps(hide_options(options)) == json.dumps(options).replace(token, "hidden")
    model = ModelSpec("lab/m", options=options)
    hidden = hide_model(model)
    assert token not in json.dumps(hidden.options)
    assert model_hash(hidden) == fingerprint("lab/m", "chat", 1024, options)
    assert hide_model(hidden) == hidden
    assert model_hash(ModelSpec("lab/m", max_tokens=9, options=hidden.options)) != model_hash(model)


def test_other_options_are_stored_as_they_are():
    schema = {"properties": {"password": {"type": "string"}, "api_key": {"default": "none"}}}
    options = {
        "eos_token": "</s>",
        "prompt_cache_key": "a-study-of-mine",
        "logit_bias": {"token": 5},
        "tools": [{"input_schema": schema, "server_url": "https://mcp.test/sse?v=2"}],
        "extra_headers": {"anthropic-beta": "token-efficient-tools-2025-02-19"},
    }
    assert tokens_in(options) == set()


def test_a_relayed_body_loses_its_token_and_nothing_else():
    body = {"model": "m", "messages": [{"role": "user", "content": {"password": "a riddle"}}]}
    plain = json.dumps(body, indent=1)
    assert hide_body(plain) == (plain, set())
    hidden, tokens = hide_body(json.dumps(body | {"tools": [{"authorization": TOKEN}]}))
    assert json.loads(hidden) == body | {"tools": [{"authorization": "hidden"}]}
    echo = json.dumps({"reply": json.dumps([TOKEN]).replace("/", r"\/")})
    assert json.loads(json.loads(hide_text(echo, tokens))["reply"]) == ["hidden"]


def test_a_relayed_token_that_the_server_repeats_is_in_no_line():
    body = json.dumps({"model": "m", "tools": [{"authorization": TOKEN}]})
    call = Call(ModelSpec("lab/m"), dialogue(body), relay=Relay(9), id="g1", labels=Labels(""))
    record = record_of(call, ModelResponse("Hi", "end", None, extra={"reply": body}), "run")
    failure = failure_of(
        call, CallError("fail_cell", "bad_request", f"No {TOKEN}"), "failed", "run"
    )
    assert TOKEN not in repr((record, failure))
    assert (record.response_id, record.prompt_sha256) == ("g1", text_sha256(record.prompt))
    assert record.sha256 == new_checksum(record)


def stored(study):
    files = (path for path in study.rglob("*") if path.is_file() and path.name != "study.toml")
    return b"".join(path.read_bytes() for path in files).decode(errors="replace")


@pytest.mark.parametrize("batch", [False, True])
def test_a_token_is_sent_and_not_stored_and_renewing_it_buys_nothing(tmp_path, simulator, batch):
    (server := simulator(record=True)).env()
    options = f'options = {{ mcp_servers = [{{ authorization_token = "{TOKEN}" }}] }}'
    study = make_study(tmp_path, 3, {"sim/m": f"{UNLIMITED}\n{options}"})
    assert panoptes.run(study, engine=panoptes.Engine(limit=2, batch=batch)).bought == 2
    assert batch or TOKEN in json.dumps(server.recorded())
    assert TOKEN not in stored(study)

    spec = study / "study.toml"
    spec.write_text(spec.read_text().replace(TOKEN, "renewed-0123456789"))
    assert panoptes.run(study).bought == 1
    assert "renewed-0123456789" in json.dumps(server.recorded())
    panoptes.freeze(study)
    assert "renewed-0123456789" not in stored(study)
    found = panoptes.verify(study)
    assert (found.problems, found.answers, found.outdated) == ((), 3, 0)


def test_a_token_never_reaches_a_broker(tmp_path):
    options = f'options.mcp_servers = [{{ name = "gh", authorization_token = "{TOKEN}" }}]'
    study = make_study(tmp_path, 2, {"sim/a": options})
    with pytest.raises(panoptes.InputError, match="would pass through the fleet's broker"):
        panoptes.run(study, engine=panoptes.Engine(workers=1))
    body = {"model": "a", "max_tokens": 9, "messages": [], "tools": [{"authorization": TOKEN}]}
    reader = RequestReader(open_study(study), "", has_budget=False, on_a_fleet=True)
    with pytest.raises(panoptes.InputError, match="would pass through the fleet's broker"):
        reader.read("lab", Route("chat", "chat/completions"), json.dumps(body).encode(), {})
