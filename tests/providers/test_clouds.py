"""Claude, GPT and Gemini on the clouds, through the SDKs' own clients and the clouds' logins."""

import os
import ssl
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme

from panoptes.core.calls import Call, Labels, ModelSpec, Request, Usage, dialogue
from panoptes.core.errors import InputError
from panoptes.dispatch.executor import record_of
from panoptes.dispatch.limiter import charge_of
from panoptes.providers import sdks
from panoptes.providers.client import Providers, check_model
from panoptes.providers.endpoints import endpoint_for
from panoptes.providers.pricing import PriceBook
from tests.providers.canned import KEY, ask, failure, serving
from tests.providers.clouds import MODELS, three_clouds

MANTLE = "anthropic/bedrock/anthropic.claude-opus-5"
VERTEX_ROOT = "/v1/projects/lab/locations/global"


@pytest.fixture
def clouds(tmp_path):
    with three_clouds(tmp_path) as clouds:
        mantle = clouds["bedrock"].url
        os.environ["ANTHROPIC_BEDROCK_MANTLE_BASE_URL"] = f"{mantle}/anthropic"
        os.environ["BEDROCK_OPENAI_BASE_URL"] = f"{mantle}/openai/v1"
        yield clouds


ROUTES = {
    MODELS["bedrock"]: ("/model/us.anthropic.claude-sonnet-4-6/invoke", None),
    MANTLE: ("/anthropic/v1/messages", "anthropic.claude-opus-5"),
    "openai/bedrock/gpt-5.5": ("/openai/v1/responses", "openai.gpt-5.5"),
    MODELS["vertex"]: (
        f"{VERTEX_ROOT}/publishers/anthropic/models/claude-sonnet-4-6:rawPredict",
        None,
    ),
    "google/vertex/gemini-2.5-pro": (
        f"{VERTEX_ROOT}/endpoints/openapi/chat/completions",
        "google/gemini-2.5-pro",
    ),
    MODELS["azure"]: ("/openai/v1/responses", "gpt-5.5"),
    "anthropic/azure/claude-opus-5": ("/anthropic/v1/messages", "claude-opus-5"),
}


@pytest.mark.parametrize("model", ROUTES)
def test_each_model_reaches_its_cloud_by_login_and_by_key_and_has_a_price(clouds, model):
    cloud = clouds[model.split("/")[1]]
    assert ask(None, model=model).text == "Yes."
    assert (cloud.server.last.path, cloud.server.last.body.get("model")) == ROUTES[model]
    key_name = endpoint_for(ModelSpec(model).provider, os.environ).key_name
    os.environ.update({key_name: KEY, "GOOGLE_CLOUD_PROJECT": "lab"})
    assert ask(None, model=model).text == "Yes."
    assert cloud.answered == [*cloud.tokens, KEY]
    assert not any("makers-key" in str(seen.headers) for seen in cloud.server.seen)
    assert PriceBook().quote(ModelSpec(model), Usage(1000, 1000)) > 0


@pytest.mark.parametrize("model", [MODELS["bedrock"], MANTLE, MODELS["vertex"]])
def test_a_long_answer_is_streamed(clouds, model):
    answer = ask(None, model=model, max_tokens=32_000)
    assert (answer.text, answer.usage) == ("Yes.", Usage(10, 2))


def test_bedrock_takes_aws_keys_that_only_the_study_has(clouds):
    os.environ["AWS_BEARER_TOKEN_BEDROCK"] = "the-shells-key-0123456789"
    env = {name: value for name, value in os.environ.items() if "BEARER" not in name}
    bedrock = clouds["bedrock"]
    providers = Providers(env | bedrock.keys())
    for model in map(ModelSpec, (MODELS["bedrock"], MANTLE, "openai/bedrock/gpt-5.5")):
        providers.client(model)(Request(model, dialogue("Hi")))
    assert bedrock.answered == [*bedrock.tokens] * 3


def test_vertex_takes_a_studys_key_file_but_not_one_that_reads_other_files(clouds, tmp_path):
    env, model = dict(os.environ), ModelSpec(MODELS["vertex"])
    del os.environ["GOOGLE_APPLICATION_CREDENTIALS"]
    assert Providers(env).client(model)(Request(model, dialogue("Hi"))).text == "Yes."
    (tmp_path / "account.json").write_text('{"type": "external_account"}')
    with pytest.raises(InputError, match="only a service account's"):
        Providers(env).check(model.provider)
    (tmp_path / "account.json").unlink()
    with pytest.raises(InputError, match="No such file"):
        Providers(env).check(model.provider)


def test_a_profile_gives_its_role_and_its_region(clouds):
    del os.environ["AWS_REGION"], os.environ["AWS_CONTAINER_CREDENTIALS_FULL_URI"]
    os.environ.update(clouds["bedrock"].profile())
    assert ask(None, model=MODELS["bedrock"]).text == "Yes."
    assert "/eu-west-1/bedrock/" in clouds["bedrock"].server.last.headers["authorization"]


def test_azure_takes_a_pasted_token_and_an_applications_secret(clouds, tmp_path):
    azure, authority = clouds["azure"], trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    with serving(tls=tls) as entra:
        urls = dict.fromkeys(("token_endpoint", "authorization_endpoint"), f"{entra.url}/lab/token")
        token = {"access_token": azure.issue(), "expires_in": 3600, "token_type": "Bearer"}
        entra.reply(urls | token | {"issuer": f"{entra.url}/lab/v2.0"})
        os.environ.update(
            REQUESTS_CA_BUNDLE=str(tmp_path / "ca.pem"),
            AZURE_AUTHORITY_HOST=entra.url,
            AZURE_TENANT_ID="lab",
            AZURE_CLIENT_ID="made-up",
            AZURE_CLIENT_SECRET="made-up-secret",
        )
        assert ask(None, model=MODELS["azure"]).text == "Yes."
        assert b"cognitiveservices.azure.com" in entra.last.body
    os.environ["AZURE_OPENAI_AD_TOKEN"] = pasted = azure.issue()
    assert ask(None, model=MODELS["azure"]).text == "Yes."
    assert azure.server.last.headers["authorization"] == f"Bearer {pasted}"
    assert "api-key" not in azure.server.last.headers


@pytest.mark.parametrize("name", MODELS)
def test_a_token_that_is_refused_is_renewed_once_for_all_calls(clouds, name):
    cloud = clouds[name]
    ask(None, model=MODELS[name])
    cloud.expire()
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda _: ask(None, model=MODELS[name]).text, range(8)))
    assert (answers, len(cloud.tokens)) == (["Yes."] * 8, 2)


def test_a_token_is_renewed_before_it_expires_and_serves_on_if_that_fails(clouds, monkeypatch):
    vertex, now = clouds["vertex"], time.time()

    def at(seconds):
        monkeypatch.setattr(sdks, "time", type("Clock", (), {"time": lambda: now + seconds}))

    ask(None, model=MODELS["vertex"])
    vertex.is_login_down = True
    at(3400)
    assert ask(None, model=MODELS["vertex"]).text == "Yes."
    at(3700)
    error = failure(None, model=MODELS["vertex"])
    assert (error.action, error.cause, error.maybe_billed) == ("retry", "no_login", False)
    vertex.is_login_down, vertex.life_s = False, 9000
    at(3710)
    ask(None, model=MODELS["vertex"])
    assert (len(vertex.tokens), vertex.refused) == (2, 0)


@pytest.mark.parametrize("name", MODELS)
def test_a_login_that_is_never_taken_stops_the_provider_and_is_not_shown(clouds, name):
    clouds[name].token_in = lambda handler: f"{list(clouds[name].tokens)[-1]} and more"
    error = failure(None, model=MODELS[name])
    assert (error.action, error.cause) == ("stop_provider", "bad_key")
    assert "[key]" in str(error)
    assert "made-up" not in str(error)


@pytest.mark.parametrize(
    ("name", "way"), [("bedrock", "aws sso login"), ("vertex", "gcloud"), ("azure", "az login")]
)
def test_with_no_login_the_ways_to_give_one_are_named(clouds, name, way):
    for variable in ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "GOOGLE_APPLICATION_CREDENTIALS"):
        del os.environ[variable]
    os.environ["AZURE_TOKEN_CREDENTIALS"] = "EnvironmentCredential"
    error = failure(None, model=MODELS[name])
    assert (error.action, error.cause, way in error.fix) == ("stop_provider", "no_login", True)
    assert clouds[name].server.seen == []


@pytest.mark.parametrize(
    ("name", "module"),
    [("bedrock", "boto3"), ("vertex", "google.auth"), ("azure", "azure.identity")],
)
def test_a_missing_extra_gives_its_install_command(clouds, monkeypatch, name, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"pip install 'panoptes-sweep\[{name}\]'"):
        Providers(dict(os.environ)).check(ModelSpec(MODELS[name]).provider)


KEYS = {
    "AWS_BEARER_TOKEN_BEDROCK": KEY,
    "ANTHROPIC_VERTEX_ACCESS_TOKEN": KEY,
    "ANTHROPIC_FOUNDRY_API_KEY": KEY,
    "AZURE_OPENAI_API_KEY": KEY,
    "ANTHROPIC_API_KEY": KEY,
    "OPENAI_API_KEY": KEY,
    "MISTRAL_API_KEY": KEY,
    "GOOGLE_API_KEY": KEY,
}


@pytest.mark.parametrize(
    ("model", "setting", "address"),
    [
        (MODELS["bedrock"], "AWS_REGION=eu-west-1", "bedrock-runtime.eu-west-1.amazonaws.com"),
        (MANTLE, "AWS_DEFAULT_REGION=us-east-1", "bedrock-mantle.us-east-1.api.aws/anthropic"),
        (MANTLE, "ANTHROPIC_BEDROCK_BASE_URL=https://own.example", "own.example"),
        (MODELS["vertex"], "CLOUD_ML_REGION=global", "aiplatform.googleapis.com/v1"),
        (MODELS["vertex"], "ANTHROPIC_VERTEX_REGION=eu", "aiplatform.eu.rep.googleapis.com/v1"),
        (MODELS["vertex"], "CLOUD_ML_REGION=us-east5", "us-east5-aiplatform.googleapis.com/v1"),
        ("anthropic/azure/m", "ANTHROPIC_FOUNDRY_RESOURCE=a", "a.services.ai.azure.com/anthropic"),
        ("gemini/m", "A=b", "generativelanguage.googleapis.com/v1beta/openai"),
        ("openrouter/a/b", f"OPENROUTER_API_KEY={KEY}", "openrouter.ai/api/v1"),
    ],
)
def test_an_address_follows_from_a_region_or_a_name(model, setting, address):
    spec = ModelSpec(model)
    endpoint = endpoint_for(spec.provider, KEYS | dict([setting.split("=")]), spec.model_id)
    assert endpoint.base_url(spec.resolved_api) == f"https://{address}"


@pytest.mark.parametrize(
    ("provider", "more", "said"),
    [
        ("anthropic/bedrock", {}, "AWS_REGION is not set"),
        ("anthropic/bedrock", {"AWS_REGION": "elsewhere.example/"}, "more than letters"),
        ("anthropic/vertex", {}, "ANTHROPIC_VERTEX_REGION is not set"),
        ("anthropic/azure", {}, "AZUREAI_ANTHROPIC_BASE_URL is not set"),
        ("openai/azure", {}, "AZUREAI_OPENAI_BASE_URL is not set"),
        ("openai/vertex", {}, "cannot be called"),
        ("mistral/azure", {}, "cannot be called"),
    ],
)
def test_a_cloud_that_is_not_set_up_never_falls_back_on_the_maker(provider, more, said):
    with pytest.raises(InputError, match=said):
        Providers(KEYS | more).check(ModelSpec(f"{provider}/m").provider)


@pytest.mark.parametrize("model", [MANTLE, MODELS["vertex"], "anthropic/azure/m", "gemini/m"])
def test_batches_are_refused_where_there_are_none(model):
    with pytest.raises(InputError, match="without --batch"):
        check_model(ModelSpec(model), batch=True)


@pytest.mark.parametrize(("name", "version"), [("bedrock", "2023-05-31"), ("vertex", "2023-10-16")])
def test_a_temperature_goes_with_the_clouds_earlier_version(clouds, name, version):
    ask(None, model=MODELS[name], options={"temperature": 0})
    assert clouds[name].server.last.body["anthropic_version"] == f"{name}-{version}"


def test_a_region_of_vertex_costs_a_tenth_more(clouds):
    def cost():
        call = Call(ModelSpec(MODELS["vertex"]), dialogue("Hi"), id="r", labels=Labels("v"))
        return PriceBook().cost(record_of(call, ask(None, model=MODELS["vertex"]), "run"))

    everywhere = cost()
    os.environ["CLOUD_ML_REGION"] = "europe-west1"
    assert (everywhere, cost()) == pytest.approx((60e-6, 66e-6))


def test_bedrock_holds_max_tokens_until_the_end_and_counts_output_five_times():
    model, usage = ModelSpec(MODELS["bedrock"], max_tokens=4000), Usage(300, 10, 200)
    assert charge_of(model, usage, under_way=True) == (1, 4100, 10, 4100)
    assert charge_of(model, usage) == (1, 100, 10, 150)
    assert charge_of(ModelSpec(MODELS["azure"], max_tokens=4000), usage)[3] == 4300
