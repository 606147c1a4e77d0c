"""The official SDKs, set up for one server: no retries, and no one else's credentials."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from panoptes.providers.environment import Endpoint
from panoptes.providers.transport import Http

if TYPE_CHECKING:
    from anthropic import Anthropic
    from openai import OpenAI

_NO_KEY = "none"  # left to themselves, the SDKs would find their own vendor's key and send it
_NEUTRAL_HEADERS = ("accept", "content-type", "user-agent")


def anthropic_for(endpoint: Endpoint) -> "Anthropic":
    from anthropic import Anthropic

    class Client(Anthropic):
        @cached_property
        def default_headers(self) -> dict[str, Any]:  # type: ignore[override]
            headers = super().default_headers
            if endpoint.provider == "anthropic":
                return headers
            return _borrowed(headers, endpoint, "x-api-key", "anthropic-version")

    return Client(base_url=endpoint.base_url("messages"), **_settings(endpoint))


def openai_for(endpoint: Endpoint) -> "OpenAI":
    from openai import OpenAI

    class Client(OpenAI):
        @cached_property
        def default_headers(self) -> dict[str, Any]:  # type: ignore[override]
            headers = super().default_headers
            key_header = "api-key" if endpoint.is_azure else None
            if endpoint.provider == "openai":
                return headers | _key_as(key_header, endpoint)
            return _borrowed(headers, endpoint, key_header)

    return Client(base_url=endpoint.base_url("chat"), **_settings(endpoint))


def _settings(endpoint: Endpoint) -> dict[str, Any]:
    return {
        "api_key": endpoint.key or _NO_KEY,
        "max_retries": 0,
        "default_query": dict(endpoint.query),
        "http_client": Http(endpoint.origin),
    }


def _borrowed(
    headers: dict[str, Any], endpoint: Endpoint, key_header: str | None, *needed: str
) -> dict[str, Any]:
    """Headers for another provider: the SDK's own hold its vendor's organisation and secrets."""
    allowed = (*_NEUTRAL_HEADERS, *needed)
    kept = {name: value for name, value in headers.items() if name.lower() in allowed}
    return kept | _key_as(key_header, endpoint)


def _key_as(header: str | None, endpoint: Endpoint) -> dict[str, str]:
    return {header: endpoint.key} if header and endpoint.key else {}
