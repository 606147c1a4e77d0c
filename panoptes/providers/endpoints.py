"""Where a provider is, and the key to it. A cloud's address follows from its region."""

import os
import re
from collections.abc import Iterable, Mapping
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote, urlsplit

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from panoptes.core.calls import Api, ModelSpec
from panoptes.core.errors import InputError
from panoptes.providers.vendors import VENDORS, Cloud, Vendor, vendor_of

PLUGIN_GROUP = "panoptes.providers"

_PASTED_ROUTE = re.compile(r"/(chat/completions|responses|messages)$")
_VERSIONED = re.compile(r"/v\d")
_HEADER_SAFE = re.compile(r"[!-~]*")
_WORD_LIKE = 12  # a shorter key, such as "test", may also be part of an innocent word
_HOST_PART = re.compile(r"[A-Za-z0-9][A-Za-z0-9-]*")  # it becomes part of a host's name
_MANTLE_URL = "ANTHROPIC_BEDROCK_MANTLE_BASE_URL"
# On bedrock-runtime an id has a region's prefix or a version, or is an ARN.
_MANTLE_ID = re.compile(r"anthropic\.claude-(?!.*-v\d)[\w.-]+")
_LOGIN_MODULES: dict[Cloud, str] = {
    "bedrock": "boto3",
    "vertex": "google.auth",
    "azure": "azure.identity",
}


class Endpoint(Struct, frozen=True):
    """One provider's server. Its `repr` holds no secret."""

    provider: str
    origin: str = ""
    path: str = ""
    query: tuple[tuple[str, str], ...] = ()
    host: str = ""
    key: str = ""
    key_name: str = ""  # the variables that gave, or could give, the key and the address
    url_name: str = ""
    region: str = ""
    is_mantle: bool = False  # the newer of Bedrock's two endpoints

    def __repr__(self) -> str:
        return f"Endpoint({self.provider!r}, {self.origin + self.path!r})"

    @property
    def vendor(self) -> Vendor:
        """The vendor whose rules apply at this address."""
        return vendor_of(self.provider, self.host)

    @property
    def logs_in(self) -> bool:
        """Whether its credentials come from a cloud's login, and so can be renewed."""
        return bool(self.vendor.cloud) and not self.key

    @property
    def has_own_routes(self) -> bool:
        """Whether the SDK must move the model's name from a request's body into its address."""
        is_runtime = self.provider == "anthropic/bedrock" and not self.is_mantle
        return is_runtime or self.provider == "anthropic/vertex"

    @property
    def has_regional_premium(self) -> bool:
        """Whether calls cost more here, as in any region of Vertex but the global one."""
        return self.provider == "anthropic/vertex" and self.region != "global"

    def base_url(self, api: Api) -> str:
        """Return the base URL as the API's SDK wants it, whether or not it was given with `/v1`."""
        path = self.path
        if self.has_own_routes:
            return self.origin + path
        if "azure" in (self.vendor.name, self.vendor.cloud) and not path:
            path = "/anthropic" if api == "messages" else "/openai"
        if api == "messages":
            path = path.removesuffix("/v1")
        elif not _VERSIONED.search(path) and path in ("", "/api", "/openai"):
            path += "/v1"
        return self.origin + path

    def id_of(self, model: ModelSpec) -> str:
        """Return the model's id as this server wants it."""
        prefix = self.vendor.id_prefix
        return prefix + model.model_id.removeprefix(prefix)

    def scrub(self, text: str) -> str:
        """Return `text` without the key, or a secret in the address."""
        in_query = (value for name, value in self.query if name != "api-version")
        return scrubbed(text, [self.key, *in_query])


def scrubbed(text: str, secrets: Iterable[str]) -> str:
    """Return `text` without any of `secrets`, as sent or as a server may echo it."""
    for secret in filter(None, secrets):
        forms = {secret, quote(secret, safe=""), secret.replace("/", r"\/")}
        pattern = "|".join(map(re.escape, sorted(forms, key=len, reverse=True)))
        if len(secret) < _WORD_LIKE:
            pattern = rf"(?<![A-Za-z0-9])(?:{pattern})(?![A-Za-z0-9])"
        text = re.sub(pattern, "[key]", text)
    return text


def check_environment(provider: str, env: Mapping[str, str]) -> None:
    """Raise `InputError` if the provider's key, address or optional library is missing."""
    starts_itself = provider == "sim" and not setting(env, "SIM_BASE_URL")
    if not starts_itself and plugin_for(provider) is None:
        endpoint_for(provider, env)


def endpoint_for(provider: str, env: Mapping[str, str], model_id: str = "") -> Endpoint:
    """Return where `env` says that a provider is. On Bedrock, that depends on the model."""
    check_provider(provider)
    vendor = vendor_of(provider)
    key_name, url_name = _first_set(env, key_names(provider)), _first_set(env, url_names(provider))
    endpoint = Endpoint(provider, key=setting(env, key_name), key_name=key_name, url_name=url_name)
    if not _HEADER_SAFE.fullmatch(endpoint.key):
        raise InputError(
            f"{key_name} holds a space, a line break or a character outside ASCII",
            fix="Paste the key again, by itself.",
        )
    if vendor.cloud:
        if endpoint.logs_in:
            require_extra(vendor.cloud, provider)
        return _ON_CLOUD[vendor.cloud](endpoint, env, model_id)
    address = setting(env, url_name)
    if not address and not vendor.address:
        raise InputError(
            f"{url_name} is not set, and {provider}/ models need their server's address",
            fix=f"Add {url_name}=http://HOST:PORT/v1 (and {key_name}, if the server wants one) to "
            "the study's .env or the environment. Only well-known services and sim/ need none.",
        )
    if not address and not endpoint.key:
        raise InputError(
            f"{key_name} is not set, and {provider}/ models need it",
            fix=f"Add {key_name}=... to the study's .env, or export it.",
        )
    return _with_address(endpoint, address or vendor.address)


def check_provider(provider: str) -> None:
    """Raise `InputError` for a provider named `maker/cloud` that Panoptes does not support."""
    if "/" in provider and not vendor_of(provider).cloud:
        served = ", ".join(f"{vendor.name}/" for vendor in VENDORS if vendor.cloud)
        raise InputError(
            f"{provider}/ models cannot be called",
            fix=f"The clouds serve {served}. For any other, use NAME/ID with NAME_BASE_URL. "
            "A worker's --provider is that NAME alone.",
        )


def require_extra(cloud: Cloud, provider: str) -> None:
    """Raise `InputError`, with the command to install it, if a cloud's own library is missing."""
    try:
        is_installed = find_spec(_LOGIN_MODULES[cloud]) is not None
    except ImportError:
        is_installed = False
    if not is_installed:
        raise InputError(
            f"{provider}/ models need the `{cloud}` extra",
            fix=f"Install it with: pip install 'panoptes-sweep[{cloud}]'",
        )


@cache
def plugin_for(provider: str) -> EntryPoint | None:
    """Return the entry point by which an installed package serves `provider`, if one does."""
    if provider in ("anthropic", "openai", "sim"):
        return None
    return next(iter(entry_points(group=PLUGIN_GROUP, name=provider)), None)


def key_names(provider: str) -> tuple[str, ...]:
    """Return the environment variables that may hold the provider's key, in order of precedence."""
    return vendor_of(provider).key_names or (_variable_name(provider, "API_KEY"),)


def url_names(provider: str) -> tuple[str, ...]:
    """Return the environment variables that may hold its address, in order of precedence."""
    return vendor_of(provider).url_names or (_variable_name(provider, "BASE_URL"),)


def setting(env: Mapping[str, str], *names: str) -> str:
    """Return the value of the first of these variables that has one, or ""."""
    return env.get(_first_set(env, names), "").strip()


def _first_set(env: Mapping[str, str], names: tuple[str, ...]) -> str:
    """Return the name of the first of these variables that has a value, or else the first name."""
    return next((name for name in names if env.get(name, "").strip()), names[0])


def _variable_name(provider: str, suffix: str) -> str:
    """Return a provider's environment variable, such as `MY_LAB_API_KEY` for `my-lab`."""
    return f"{re.sub('[^A-Z0-9]', '_', provider.upper())}_{suffix}"


def _with_address(endpoint: Endpoint, address: str) -> Endpoint:
    """Return the endpoint at `address`, or raise `InputError` if that is no HTTP address."""
    try:
        url = urlsplit(address)
        is_http = url.scheme in ("http", "https") and _HEADER_SAFE.fullmatch(address)
        if not is_http or not url.hostname or url.port == 0 or "@" in url.netloc:
            raise ValueError
    except ValueError:
        # The value is not shown: it may be a key in the wrong variable.
        raise InputError(
            f"{endpoint.url_name} is not a server's address",
            fix=f"Write it as http://HOST:PORT/v1 or https://HOST/v1, with no login in it; "
            f"a key goes in {endpoint.key_name}.",
        ) from None
    return replace(
        endpoint,
        origin=f"{url.scheme}://{url.netloc}",
        path=_PASTED_ROUTE.sub("", url.path.rstrip("/")),
        query=tuple(parse_qsl(url.query)),
        host=url.hostname,
    )


def _checked_host_part(value: str, name: str, provider: str, example: str) -> str:
    """Return a region or resource name, or raise `InputError` if it cannot be part of a host."""
    if not _HOST_PART.fullmatch(value):
        fault = "holds more than letters, digits and dashes" if value else "is not set"
        raise InputError(
            f"{name} {fault}, and {provider}/ models need it",
            fix=f"Add a line such as {name}={example} to the study's .env, or export it.",
        )
    return value


def _on_bedrock(endpoint: Endpoint, env: Mapping[str, str], model_id: str) -> Endpoint:
    """Return the endpoint with the Bedrock region and address that serve this model."""
    address = setting(env, endpoint.url_name)
    is_claude = endpoint.provider == "anthropic/bedrock"
    # An address that was set is never passed over for AWS's own.
    may_choose = not address or bool(setting(env, _MANTLE_URL))
    is_mantle = endpoint.url_name == _MANTLE_URL or not is_claude
    is_mantle |= may_choose and bool(_MANTLE_ID.fullmatch(model_id))
    if is_claude and is_mantle:
        address, endpoint = setting(env, _MANTLE_URL), replace(endpoint, url_name=_MANTLE_URL)
    region = setting(env, "AWS_REGION", "AWS_DEFAULT_REGION")
    if endpoint.logs_in and not region:
        region = _profile_region(env)
    if endpoint.logs_in or not address:
        region = _checked_host_part(region, "AWS_REGION", endpoint.provider, "us-east-1")
    usual = f"https://bedrock-runtime.{region}.amazonaws.com"
    if is_mantle:
        gpt_route = "v1" if "gpt-oss" in model_id else "openai/v1"
        route = "anthropic" if is_claude else gpt_route
        usual = f"https://bedrock-mantle.{region}.api.aws/{route}"
    return _with_address(replace(endpoint, region=region, is_mantle=is_mantle), address or usual)


def _profile_region(env: Mapping[str, str]) -> str:
    """Return the region in the AWS profile's configuration, or ""."""
    from botocore.exceptions import BotoCoreError
    from botocore.session import Session

    try:
        profile = Session(profile=setting(env, "AWS_PROFILE") or None).get_scoped_config()
    except BotoCoreError as error:
        raise InputError(str(error), fix="Check AWS_PROFILE and ~/.aws/config.") from None
    return str(profile.get("region", ""))


def _on_vertex(endpoint: Endpoint, env: Mapping[str, str], model_id: str) -> Endpoint:
    """Return the endpoint with its Vertex region and address."""
    names = ("ANTHROPIC_VERTEX_REGION", "CLOUD_ML_REGION", "GOOGLE_CLOUD_LOCATION")
    if endpoint.provider == "google/vertex":
        names = names[::-1]
    region = _checked_host_part(
        setting(env, *names), _first_set(env, names), endpoint.provider, "global"
    )
    if endpoint.logs_in:
        google_account(env)
    host = "aiplatform" if region == "global" else f"{region}-aiplatform"
    if region in ("us", "eu"):
        host = f"aiplatform.{region}.rep"
    address = setting(env, endpoint.url_name) or f"https://{host}.googleapis.com"
    endpoint = _with_address(replace(endpoint, region=region), address)
    return replace(endpoint, path=endpoint.path or "/v1")


def google_account(env: Mapping[str, str]) -> dict[str, Any] | None:
    """Return the file of Google credentials that a study names, or `None` if it names none.

    Google's library reads the shell's own. A study's must hold its key itself, since the other
    kinds say which of this machine's files to send where.
    """
    name = "GOOGLE_APPLICATION_CREDENTIALS"
    if not (path := setting(env, name)) or path == setting(os.environ, name):
        return None
    try:
        account = msgspec.json.decode(Path(path).expanduser().read_bytes(), type=dict[str, Any])
    except (OSError, ValueError) as error:
        cause = f"no credentials can be read there ({getattr(error, 'strerror', 'it is not JSON')})"
        raise InputError(cause, where=name, fix="Give the whole path of a key's file.") from None
    if account.get("type") not in ("service_account", "authorized_user"):
        cause = "a study can name only a service account's or a user's key"
        raise InputError(cause, where=name, fix="Export the variable in the shell instead.")
    return account


def _on_azure(endpoint: Endpoint, env: Mapping[str, str], model_id: str) -> Endpoint:
    """Return the endpoint with the address of its Azure resource."""
    name, provider = "ANTHROPIC_FOUNDRY_RESOURCE", endpoint.provider
    address = setting(env, endpoint.url_name)
    if not address and provider == "anthropic/azure" and (resource := setting(env, name)):
        resource = _checked_host_part(resource, name, provider, "my-lab")
        address = f"https://{resource}.services.ai.azure.com"
    if not address:
        raise InputError(
            f"{endpoint.url_name} is not set, and {provider}/ models need their resource's address",
            fix=f"Add {endpoint.url_name}=https://RESOURCE.services.ai.azure.com to the study's "
            ".env, or export it.",
        )
    return _with_address(endpoint, address)


_ON_CLOUD = {"bedrock": _on_bedrock, "vertex": _on_vertex, "azure": _on_azure}
