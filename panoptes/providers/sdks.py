"""The official SDKs, set up for one server: no retries, and no one else's credentials."""

from typing import TYPE_CHECKING, Any

from panoptes.providers.endpoints import Endpoint
from panoptes.providers.transport import Http

if TYPE_CHECKING:
    from anthropic import Anthropic
    from openai import OpenAI

_NO_KEY = "none"  # left to themselves, the SDKs would find their own vendor's key and send it


def anthropic_for(endpoint: Endpoint) -> "Anthropic":
    from anthropic import Anthropic

    sdk = Anthropic(base_url=endpoint.base_url("messages"), **_settings(endpoint))
    if endpoint.provider != "anthropic":
        _forget_vendor(sdk, _key_as("x-api-key", endpoint))
    return sdk


def openai_for(endpoint: Endpoint) -> "OpenAI":
    from openai import OpenAI

    headers = _key_as("api-key", endpoint) if endpoint.is_azure else {}
    sdk = OpenAI(base_url=endpoint.base_url("chat"), default_headers=headers, **_settings(endpoint))
    if endpoint.provider != "openai":
        sdk.organization = sdk.project = sdk.admin_api_key = None
        _forget_vendor(sdk, headers)
    return sdk


def _settings(endpoint: Endpoint) -> dict[str, Any]:
    return {
        "api_key": endpoint.key or _NO_KEY,
        "max_retries": 0,
        "default_query": dict(endpoint.query),
        "http_client": Http(endpoint.origin),
    }


def _forget_vendor(sdk: "Anthropic | OpenAI", headers: dict[str, str]) -> None:
    """Drop what the SDK took from `<VENDOR>_CUSTOM_HEADERS`. It has no public way to refuse it."""
    sdk._custom_headers = headers


def _key_as(header: str, endpoint: Endpoint) -> dict[str, str]:
    return {header: endpoint.key} if endpoint.key else {}
