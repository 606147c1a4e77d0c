import pytest

from panoptes.core.calls import ModelSpec, Request, dialogue
from panoptes.core.errors import InputError
from panoptes.providers.client import Providers, check_model
from tests.providers.canned import APIS, KEY, ask, failure, good

SCORE = {
    "type": "object",
    "properties": {"score": {"type": "integer", "minimum": 0}},
    "required": ["score"],
}
TURNS = [
    {"role": "user", "content": "one"},
    {"role": "assistant", "content": "two"},
    {"role": "user", "content": "three"},
]


@pytest.fixture
def sent(server):
    def call(api, *messages, **options):
        server.reply(good(api))
        ask(api, *messages, **options)
        return server.last

    return call


def test_each_api_gets_the_conversation_and_nothing_that_was_not_asked_for(sent):
    bodies = {api: sent(api, "one", "two", "three", system="S", max_tokens=7).body for api in APIS}
    assert bodies == {
        "messages": {"model": "m", "max_tokens": 7, "system": "S", "messages": TURNS},
        "chat": {
            "model": "m",
            "max_tokens": 7,
            "messages": [{"role": "system", "content": "S"}, *TURNS],
        },
        "responses": {
            "model": "m",
            "max_output_tokens": 7,
            "instructions": "S",
            "store": False,
            "input": [turn | {"type": "message"} for turn in TURNS],
        },
    }


@pytest.mark.parametrize("api", APIS)
def test_options_go_out_as_given(sent, api):
    options = {"temperature": 0, "made_up": {"deep": [1]}, "store": True}
    assert sent(api, options=options).body.items() >= options.items()


@pytest.mark.parametrize("name", ["model", "messages", "max_completion_tokens", "stream"])
def test_an_option_cannot_override_the_model_the_prompt_or_the_cap(server, name):
    with pytest.raises(InputError, match=f"lab/m: `{name}` cannot be an option"):
        ask(options={name: 1})
    assert not server.seen


def test_an_older_api_version_can_be_asked_for_but_no_other_header(sent):
    request = sent("messages", options={"extra_headers": {"anthropic-version": "2023-06-01"}})
    assert request.headers["anthropic-version"] == "2023-06-01"
    assert "extra_headers" not in request.body
    for headers in ({"Host": "elsewhere"}, {"anthropic-beta": "a\r\nb"}, "text"):
        with pytest.raises(InputError, match="extra_headers"):
            check_model(ModelSpec("lab/m", options={"extra_headers": headers}))


@pytest.mark.parametrize(
    ("model", "cap"),
    [
        ("lab/llama3", "max_tokens"),
        ("lab/gpt-oss-20b", "max_tokens"),
        ("lab/gpt-5.5", "max_completion_tokens"),
        ("lab/o3", "max_completion_tokens"),
    ],
)
def test_chat_names_the_cap_as_the_server_will_heed_it(sent, model, cap):
    assert [name for name in sent("chat", model=model).body if "max" in name] == [cap]


@pytest.mark.parametrize("api", APIS)
def test_only_a_long_answer_is_streamed(sent, api):
    assert "stream" not in sent(api, max_tokens=21_333).body
    body = sent(api, max_tokens=21_334).body
    assert body["stream"] is True
    assert api != "chat" or body["stream_options"] == {"include_usage": True}


def test_a_schema_takes_each_apis_form_beside_other_options(sent):
    strict = {"name": "answer", "strict": True, "schema": SCORE | {"additionalProperties": False}}
    chat = sent("chat", schema=SCORE).body
    assert chat["response_format"] == {"type": "json_schema", "json_schema": strict}
    responses = sent("responses", schema=SCORE, options={"text": {"verbosity": "low"}}).body
    assert responses["text"] == {"verbosity": "low", "format": {"type": "json_schema", **strict}}
    options = {"output_config": {"effort": "low"}}
    config = sent("messages", schema=SCORE, options=options).body["output_config"]
    assert config["effort"] == "low"
    score = config["format"]["schema"]["properties"]["score"]
    assert score == {"type": "integer", "description": "{minimum: 0}"}
    assert options == {"output_config": {"effort": "low"}}


def test_a_schema_that_strict_mode_would_refuse_goes_out_as_written(sent):
    loose = SCORE | {"required": []}
    form = sent("chat", schema=loose).body["response_format"]["json_schema"]
    assert (form["strict"], form["schema"]) == (False, loose)


def test_a_schema_does_not_silently_replace_a_format_option(server):
    error = failure(schema=SCORE, options={"response_format": {"type": "json_object"}})
    assert (error.action, error.cause) == ("stop_model", "refused_option")


def test_caching_marks_the_system_prompt(sent):
    assert sent("messages", system="S", cache=True).body["system"] == [
        {"type": "text", "text": "S", "cache_control": {"type": "ephemeral"}}
    ]


def test_half_a_character_in_a_prompt_fails_that_cell_unsent(server):
    error = failure("chat", "\ud83d")
    assert (error.action, error.maybe_billed, server.seen) == ("fail_cell", False, [])


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("key", [KEY, ""])
def test_a_vendors_credentials_never_reach_another_provider(sent, monkeypatch, api, key):
    monkeypatch.setenv("LAB_API_KEY", key)
    for name in ("API_KEY", "AUTH_TOKEN", "ADMIN_KEY", "ORG_ID", "PROJECT_ID", "CUSTOM_HEADERS"):
        for vendor in ("OPENAI", "ANTHROPIC"):
            value = "X-Gate: private\nAuthorization: private" if "HEAD" in name else "private"
            monkeypatch.setenv(f"{vendor}_{name}", value)
    headers = sent(api).headers
    assert "private" not in str(headers)
    assert headers["authorization"] == f"Bearer {key or 'none'}"


@pytest.mark.parametrize(("api", "vendor"), [("messages", "ANTHROPIC"), ("chat", "OPENAI")])
def test_the_sdks_still_keep_custom_headers_where_we_replace_them(server, monkeypatch, api, vendor):
    """Were `_custom_headers` renamed, the process's own headers would go to every server."""
    monkeypatch.setenv(f"{vendor}_CUSTOM_HEADERS", "X-Gate: the process's")
    study = {f"{vendor}_BASE_URL": server.url, f"{vendor}_CUSTOM_HEADERS": "X-Study: its own"}
    model = ModelSpec(f"{vendor.lower()}/m", api=api)
    session = Providers(study).session(model)
    untouched = type(session.sdk)(api_key="none", base_url=server.url)
    assert untouched._custom_headers == {"X-Gate": "the process's"}
    server.reply(good(api))
    session.complete(Request(model, dialogue("Hi")))
    assert server.last.headers["x-study"] == "its own"
    assert "x-gate" not in server.last.headers


def test_openai_itself_gets_its_organisation(server, sent, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_ORG_ID", "org-1")
    assert sent("responses", model="openai/m").headers["openai-organization"] == "org-1"


def test_azure_gets_its_key_header_and_api_version(server, sent, monkeypatch):
    address = f"{server.url}/openai/deployments/d/chat/completions?api-version=2026-01-01"
    monkeypatch.setenv("AZURE_BASE_URL", address)
    monkeypatch.setenv("AZURE_API_KEY", KEY)
    request = sent("chat", model="azure/d")
    assert server.url + request.path == address
    assert request.headers["api-key"] == KEY
    assert "max_completion_tokens" in request.body


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_a_base_url_works_with_or_without_v1(server, sent, monkeypatch, suffix):
    monkeypatch.setenv("LAB_BASE_URL", server.url + suffix)
    paths = [sent(api).path for api in APIS]
    assert paths == ["/v1/messages", "/v1/chat/completions", "/v1/responses"]
