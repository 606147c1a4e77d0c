"""The official SDKs' clients: one for each API, and for each cloud.

They build addresses, sign and send. Each is told everything, since left to itself it would read
`os.environ`, find its own vendor's key there, and send that.
"""

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from panoptes.core.calls import Api
from panoptes.providers.endpoints import Endpoint, setting
from panoptes.providers.errors import CallError
from panoptes.providers.logins import Credential
from panoptes.providers.transport import HttpClient

_NO_KEY = "none"


def sdk_client(
    endpoint: Endpoint, api: Api, credential: Credential, http: HttpClient, env: Mapping[str, str]
) -> Any:
    """Return a client that uses `credential`, over `http`, with no retries of its own."""
    settings = {
        "base_url": endpoint.base_url(api),
        "max_retries": 0,
        "default_query": dict(endpoint.query),
        "http_client": http,
    }
    maker = "anthropic" if api == "messages" else "openai"
    own = env if endpoint.provider == maker else {}  # a vendor's settings go to no other server
    lines = own.get(f"{maker.upper()}_CUSTOM_HEADERS", "").split("\n")
    pairs = (line.split(":", 1) for line in lines if ":" in line)
    headers = {name.strip(): value.strip() for name, value in pairs}
    if api == "messages":
        sdk = _anthropic(endpoint, credential, env, settings)
    else:
        sdk = _openai(endpoint, credential, env, settings)
        sdk.organization, sdk.project = own.get("OPENAI_ORG_ID"), own.get("OPENAI_PROJECT_ID")
        sdk.admin_api_key = None
    if endpoint.key and (key_header := _second_key_header(endpoint, api)):
        headers[key_header] = endpoint.key
    # The SDKs fill this from `os.environ`, and have no public way to refuse that.
    sdk._custom_headers = headers
    return sdk


def _second_key_header(endpoint: Endpoint, api: Api) -> str | None:
    """Return the header in which the server may want the key, besides `Authorization`."""
    vendor = endpoint.vendor
    if api != "messages":
        return None if endpoint.key_name.endswith("_AD_TOKEN") else vendor.key_header
    is_known = endpoint.provider == "anthropic" or vendor.cloud or vendor.takes_one_key_header
    return None if is_known else "x-api-key"


def _anthropic(
    endpoint: Endpoint, credential: Credential, env: Mapping[str, str], settings: dict[str, Any]
) -> Any:
    import anthropic

    token = credential.token
    match endpoint.vendor.cloud:
        case "bedrock":
            return _anthropic_on_bedrock(endpoint, credential, settings)
        case "vertex":
            project = _project(endpoint, credential, env)
            return anthropic.AnthropicVertex(
                region=endpoint.region, project_id=project, access_token=token, **settings
            )
        case "azure" if endpoint.logs_in:
            return anthropic.AnthropicFoundry(azure_ad_token_provider=lambda: token, **settings)
        case "azure":
            return anthropic.AnthropicFoundry(api_key=token, **settings)
    return anthropic.Anthropic(api_key=token or _NO_KEY, **settings)


def _anthropic_on_bedrock(
    endpoint: Endpoint, credential: Credential, settings: dict[str, Any]
) -> Any:
    import anthropic

    settings = settings | {"aws_region": endpoint.region}
    keys: dict[str, Any] = {
        "aws_access_key": credential.access_key,
        "aws_secret_key": credential.secret_key,
        "aws_session_token": credential.token or None,
    }
    if endpoint.is_mantle:
        keys = keys if endpoint.logs_in else {"api_key": endpoint.key}
        return anthropic.AnthropicBedrockMantle(**keys, **settings)
    # With any middleware, this client turns AWS's binary frames into server-sent events.
    sdk = anthropic.AnthropicBedrock(
        api_key=endpoint.key, middleware=[lambda request, send: send(request)], **settings
    )
    if endpoint.logs_in:  # its constructor would prefer a key in `os.environ` to these
        vars(sdk).update(keys, api_key=None)
    return sdk


def _openai(
    endpoint: Endpoint, credential: Credential, env: Mapping[str, str], settings: dict[str, Any]
) -> Any:
    import openai

    if endpoint.vendor.cloud == "bedrock" and endpoint.logs_in:
        from openai.providers import bedrock

        signing = bedrock(
            endpoint="mantle",
            region=endpoint.region,
            base_url=settings.pop("base_url"),
            access_key_id=credential.access_key,
            secret_access_key=credential.secret_key,
            session_token=credential.token or None,
        )
        return openai.OpenAI(provider=signing, **settings)
    if endpoint.vendor.cloud == "vertex" and "/projects/" not in endpoint.path:
        project = quote(_project(endpoint, credential, env), safe=":")
        settings["base_url"] += f"/projects/{project}/locations/{endpoint.region}/endpoints/openapi"
    return openai.OpenAI(api_key=credential.token or _NO_KEY, **settings)


def _project(endpoint: Endpoint, credential: Credential, env: Mapping[str, str]) -> str:
    names = ("ANTHROPIC_VERTEX_PROJECT_ID", "GOOGLE_CLOUD_PROJECT")
    if endpoint.provider == "google/vertex":
        names = names[::-1]
    if project := setting(env, *names) or credential.project:
        return project
    message = f"{names[0]} is not set, and the credentials for {endpoint.provider} name no project"
    fix = f"Add {names[0]}=... to the study's .env, or export it."
    raise CallError("stop_provider", "not_set_up", message, fix=fix)
