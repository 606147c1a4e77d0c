"""Where a provider is, and the key to it."""

import re
from collections.abc import Mapping
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from urllib.parse import parse_qsl, quote, urlsplit

from msgspec import Struct

from panoptes.core.errors import InputError
from panoptes.core.models import Api
from panoptes.providers.vendors import Vendor, vendor_of

PLUGIN_GROUP = "panoptes.providers"

_PASTED_ROUTE = re.compile(r"/(chat/completions|responses|messages)$")
_VERSIONED = re.compile(r"/v\d")
_HEADER_SAFE = re.compile(r"[!-~]*")
_WORD_LIKE = 12  # a shorter key, such as "test", may also be part of an innocent word


class Endpoint(Struct, frozen=True):
    """One provider's server. Its `repr` holds no secret."""

    provider: str
    origin: str
    path: str
    query: tuple[tuple[str, str], ...]
    host: str
    key: str

    def __repr__(self) -> str:
        return f"Endpoint({self.provider!r}, {self.origin + self.path!r})"

    @property
    def vendor(self) -> Vendor:
        return vendor_of(self.provider, self.host)

    def variable(self, suffix: str) -> str:
        return variable(self.provider, suffix)

    def base_url(self, api: Api) -> str:
        """What the API's SDK wants, whether or not the address was given with `/v1`."""
        path = self.path
        if self.vendor.name == "azure" and not path:
            path = "/anthropic" if api == "messages" else "/openai"
        if api == "messages":
            path = path.removesuffix("/v1")
        elif not _VERSIONED.search(path) and path in ("", "/api", "/openai"):
            path += "/v1"
        return self.origin + path

    def scrub(self, text: str) -> str:
        """`text` without the key, as sent or as a server may echo it."""
        secrets = [self.key, *(value for name, value in self.query if name != "api-version")]
        for secret in filter(None, secrets):
            forms = {secret, quote(secret, safe=""), secret.replace("/", r"\/")}
            pattern = "|".join(map(re.escape, sorted(forms, key=len, reverse=True)))
            if len(secret) < _WORD_LIKE:
                pattern = rf"(?<![A-Za-z0-9])(?:{pattern})(?![A-Za-z0-9])"
            text = re.sub(pattern, "[key]", text)
        return text


def check_environment(provider: str, env: Mapping[str, str]) -> None:
    """Raise `InputError` if `env` lacks the provider's key or address."""
    starts_itself = provider == "sim" and not _setting(env, "sim", "BASE_URL")
    if not starts_itself and plugin_for(provider) is None:
        endpoint_for(provider, env)


def endpoint_for(provider: str, env: Mapping[str, str]) -> Endpoint:
    key = _setting(env, provider, "API_KEY")
    if not key and provider == "anthropic":
        key = _setting(env, provider, "AUTH_TOKEN")
    return _endpoint(provider, _setting(env, provider, "BASE_URL"), key)


@cache
def plugin_for(provider: str) -> EntryPoint | None:
    """The entry point by which an installed package serves `provider`, if one does."""
    if vendor_of(provider).address or provider == "sim":
        return None
    return next(iter(entry_points(group=PLUGIN_GROUP, name=provider)), None)


def _endpoint(provider: str, address: str, key: str) -> Endpoint:
    key_name, url_name = variable(provider, "API_KEY"), variable(provider, "BASE_URL")
    if not address and not vendor_of(provider).address:
        raise InputError(
            f"{url_name} is not set, and {provider}/ models need their server's address",
            fix=f"Add {url_name}=http://HOST:PORT/v1 (and {key_name}, if the server wants one) to "
            "the study's .env or the environment. Only anthropic/, openai/ and sim/ need none.",
        )
    if not key and not address:
        raise InputError(
            f"{key_name} is not set, and {provider}/ models need it",
            fix=f"Add {key_name}=... to the study's .env, or export it.",
        )
    if not _HEADER_SAFE.fullmatch(key):
        raise InputError(
            f"{key_name} holds a space, a line break or a character outside ASCII",
            fix="Paste the key again, by itself.",
        )
    try:
        return _parse(provider, address or vendor_of(provider).address, key)
    except ValueError:
        # The value is not shown: it may be a key in the wrong variable.
        raise InputError(
            f"{url_name} is not a server's address",
            fix=f"Write it as http://HOST:PORT/v1 or https://HOST/v1, with no login in it; "
            f"a key goes in {key_name}.",
        ) from None


def _parse(provider: str, address: str, key: str) -> Endpoint:
    url = urlsplit(address)
    is_http = url.scheme in ("http", "https") and _HEADER_SAFE.fullmatch(address)
    if not is_http or not url.hostname or url.port == 0 or "@" in url.netloc:
        raise ValueError
    return Endpoint(
        provider=provider,
        origin=f"{url.scheme}://{url.netloc}",
        path=_PASTED_ROUTE.sub("", url.path.rstrip("/")),
        query=tuple(parse_qsl(url.query)),
        host=url.hostname,
        key=key,
    )


def _setting(env: Mapping[str, str], provider: str, suffix: str) -> str:
    return env.get(variable(provider, suffix), "").strip()


def variable(provider: str, suffix: str) -> str:
    return f"{re.sub('[^A-Z0-9]', '_', provider.upper())}_{suffix}"
