"""The official SDKs' clients for each API and cloud, and the cloud logins that they sign with.

They build addresses, sign and send. Each is told everything, since left to itself it would read
`os.environ`, find its own vendor's key there, and send that.
"""

import time
from collections import deque
from collections.abc import Callable, Mapping
from datetime import UTC
from threading import Lock
from typing import Any
from urllib.parse import quote

from msgspec import Struct

from panoptes.core.calls import Api
from panoptes.providers.endpoints import Endpoint, google_account, scrubbed, setting
from panoptes.providers.errors import CallError, safe_message
from panoptes.providers.transport import HttpClient

_NO_KEY = "none"  # the SDKs refuse to start without one
_RENEW_AHEAD_S = 300.0  # or a fifth of a shorter life
_RETRY_S = 2.0  # a thousand calls that wait for a token must not each ask for one
_AWS_LOOK_UP_S = 360.0  # botocore renews by itself, and hands out keys with ten minutes left
_GOOGLE_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_AZURE_SCOPES = {
    "openai/azure": "https://cognitiveservices.azure.com/.default",
    "anthropic/azure": "https://ai.azure.com/.default",
}
_FIXES = {
    "bedrock": "Set {key}, AWS_PROFILE, or AWS_ACCESS_KEY_ID with AWS_SECRET_ACCESS_KEY; "
    "or log in with `aws sso login`.",
    "vertex": "Set GOOGLE_APPLICATION_CREDENTIALS to a service account's file, or log in with "
    "`gcloud auth application-default login`.",
    "azure": "Set {key}, or AZURE_TENANT_ID with AZURE_CLIENT_ID and AZURE_CLIENT_SECRET; "
    "or log in with `az login`.",
}


class Credential(Struct, frozen=True):
    """A key or a token, or AWS's three keys, with the Google project that it belongs to."""

    token: str = ""
    access_key: str = ""
    secret_key: str = ""
    project: str = ""

    def __repr__(self) -> str:
        return "Credential()"


_Fetch = Callable[[], tuple[Credential, float]]  # also for how many seconds it is good


class Login:
    """One endpoint's credential, shared by all its calls and renewed before it expires."""

    def __init__(self, endpoint: Endpoint, env: Mapping[str, str]) -> None:
        self._endpoint, self._env = endpoint, env
        self._lock = Lock()
        self._fetch: _Fetch | None = None
        self._credential = None if endpoint.logs_in else Credential(endpoint.key)
        self._failure: CallError | None = None
        self._renew_at = self._expires_at = 0.0  # by the wall clock, which a sleep does not stop
        self._secrets = deque([setting(env, "AZURE_CLIENT_SECRET")], maxlen=30)

    def current(self, refused: Credential | None = None) -> Credential:
        """Return the credential to use now, or raise `CallError` if none can be had.

        `refused` is one that the server has just turned down, though it was not known to have
        expired. The login is then read afresh, since a person or a tool may have renewed it.
        """
        if self._endpoint.logs_in:
            with self._lock:
                if refused is self._credential and self._expires_at:
                    self._fetch, self._renew_at, self._expires_at = None, 0.0, 0.0
                if time.time() >= self._renew_at:
                    self._renew()
                if (failure := self._failure) and time.time() >= self._expires_at:
                    raise CallError(failure.action, failure.cause, str(failure), fix=failure.fix)
        assert self._credential
        return self._credential

    def scrub(self, text: str) -> str:
        """Return `text` without any credential that was lately used."""
        return scrubbed(self._endpoint.scrub(text), tuple(self._secrets))

    def _renew(self) -> None:
        """Fetch a fresh credential and schedule the next renewal, or record why that failed."""
        endpoint, asked_at = self._endpoint, time.time()
        assert endpoint.vendor.cloud
        try:
            self._fetch = self._fetch or _OPEN[endpoint.vendor.cloud](endpoint, self._env)
            fresh, life_s = self._fetch()
        except Exception as error:  # three libraries, each with a dozen kinds
            said = safe_message(self.scrub(f"{type(error).__name__}: {error}"), endpoint)
            # A login that has worked may work again, so the run waits as it does for an outage.
            self._failure = CallError(
                "retry" if self._credential else "stop_provider",
                "no_login",
                f"no credentials for {endpoint.provider} could be had ({said})",
                fix=login_fix(endpoint),
            )
            self._fetch, self._renew_at = None, time.time() + _RETRY_S
            return
        if fresh != self._credential:
            self._credential = fresh
            self._secrets += filter(None, (fresh.token, fresh.access_key, fresh.secret_key))
        self._failure, self._expires_at = None, asked_at + life_s
        self._renew_at = self._expires_at - min(_RENEW_AHEAD_S, life_s / 5)


def login_fix(endpoint: Endpoint) -> str:
    """Return advice, for an error message, on how to supply the cloud's credentials."""
    return _FIXES[endpoint.vendor.cloud or ""].format(key=endpoint.key_name)


def _open_aws(endpoint: Endpoint, env: Mapping[str, str]) -> _Fetch:
    """Find the AWS login, and return a function that gives its keys and when to ask again."""
    from botocore.credentials import Credentials
    from botocore.exceptions import NoCredentialsError
    from botocore.session import Session

    names = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
    access_key, secret_key, token = (setting(env, name) for name in names)
    if access_key and secret_key:
        found = Credentials(access_key, secret_key, token)
    else:
        session = Session(profile=setting(env, "AWS_PROFILE") or None)
        session.set_config_variable("region", endpoint.region)
        session.get_component("credential_provider").remove("env")  # `env` has the last word
        found = session.get_credentials()
    if found is None:
        raise NoCredentialsError

    def fetch() -> tuple[Credential, float]:
        keys = found.get_frozen_credentials()
        return Credential(keys.token or "", keys.access_key, keys.secret_key), _AWS_LOOK_UP_S

    return fetch


def _open_google(endpoint: Endpoint, env: Mapping[str, str]) -> _Fetch:
    """Find the Google login, and return a function that gives a token and its life in seconds."""
    import google.auth
    from google.auth.transport.requests import Request
    from google.oauth2 import credentials, service_account

    if (account := google_account(env)) is None:
        found, project = google.auth.default(_GOOGLE_SCOPES)
    elif account["type"] == "service_account":
        found = service_account.Credentials.from_service_account_info(
            account, scopes=_GOOGLE_SCOPES
        )
        project = found.project_id
    else:
        found, project = credentials.Credentials.from_authorized_user_info(account), None

    def fetch() -> tuple[Credential, float]:
        found.refresh(Request())
        ends = found.expiry.replace(tzinfo=UTC).timestamp() if found.expiry else time.time() + 3600
        return Credential(found.token, project=project or ""), ends - time.time()

    return fetch


def _open_azure(endpoint: Endpoint, env: Mapping[str, str]) -> _Fetch:
    """Find the Azure login, and return a function that gives a token and its life in seconds."""
    from azure.identity import ClientSecretCredential, DefaultAzureCredential

    names = ("AZURE_TENANT_ID", "AZURE_CLIENT_ID", "AZURE_CLIENT_SECRET", "AZURE_AUTHORITY_HOST")
    tenant, client, secret, authority = (setting(env, name) for name in names)
    scope = setting(env, "AZUREAI_AUDIENCE") or _AZURE_SCOPES[endpoint.provider]
    found: ClientSecretCredential | DefaultAzureCredential
    if secret:
        # Discovery would ask Microsoft's public cloud about an authority that was named.
        found = ClientSecretCredential(
            tenant,
            client,
            secret,
            authority=authority or None,
            disable_instance_discovery=bool(authority),
        )
    else:
        found = DefaultAzureCredential(managed_identity_client_id=client or None)

    def fetch() -> tuple[Credential, float]:
        token = found.get_token(scope)
        return Credential(token.token), token.expires_on - time.time()

    return fetch


_OPEN = {"bedrock": _open_aws, "vertex": _open_google, "azure": _open_azure}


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
        sdk = _anthropic_client(endpoint, credential, env, settings)
    else:
        sdk = _openai_client(endpoint, credential, env, settings)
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


def _anthropic_client(
    endpoint: Endpoint, credential: Credential, env: Mapping[str, str], settings: dict[str, Any]
) -> Any:
    """Return Anthropic's SDK client for the endpoint, whether direct or on a cloud."""
    import anthropic

    token = credential.token
    match endpoint.vendor.cloud:
        case "bedrock":
            return _anthropic_on_bedrock(endpoint, credential, settings)
        case "vertex":
            project = _google_project(endpoint, credential, env)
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
    """Return Anthropic's SDK client for whichever of Bedrock's two endpoints is used."""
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


def _openai_client(
    endpoint: Endpoint, credential: Credential, env: Mapping[str, str], settings: dict[str, Any]
) -> Any:
    """Return OpenAI's SDK client for the endpoint, whether direct or on a cloud."""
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
        project = quote(_google_project(endpoint, credential, env), safe=":")
        settings["base_url"] += f"/projects/{project}/locations/{endpoint.region}/endpoints/openapi"
    return openai.OpenAI(api_key=credential.token or _NO_KEY, **settings)


def _google_project(endpoint: Endpoint, credential: Credential, env: Mapping[str, str]) -> str:
    """Return the Google Cloud project that `env` or the credential names, or raise."""
    names = ("ANTHROPIC_VERTEX_PROJECT_ID", "GOOGLE_CLOUD_PROJECT")
    if endpoint.provider == "google/vertex":
        names = names[::-1]
    if project := setting(env, *names) or credential.project:
        return project
    message = f"{names[0]} is not set, and the credentials for {endpoint.provider} name no project"
    fix = f"Add {names[0]}=... to the study's .env, or export it."
    raise CallError("stop_provider", "not_set_up", message, fix=fix)
