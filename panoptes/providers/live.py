"""One live call: the SDK signs and sends it, and msgspec reads the reply."""

import math
import time
from contextlib import closing

import httpx2

from panoptes.core.exchange import ModelResponse
from panoptes.core.messages import Request
from panoptes.core.models import Api, ModelSpec
from panoptes.providers import wire
from panoptes.providers.dialects import DIALECTS, answer_in, encoded, stamped
from panoptes.providers.endpoints import Endpoint
from panoptes.providers.errors import CallError
from panoptes.providers.mishaps import outcome_of
from panoptes.providers.options import header_options
from panoptes.providers.sdks import anthropic_for, openai_for

# What Anthropic expects a model to write in ten minutes, the longest that a plain call may last.
MAX_PLAIN_TOKENS = 21_333


class LiveClient:
    """A `ModelClient` for one API of one server, shared by all its models."""

    def __init__(self, endpoint: Endpoint, api: Api) -> None:
        self._endpoint = endpoint
        self._dialect = DIALECTS[api]
        self._url = endpoint.base_url(api) + self._dialect.ROUTE
        self._sdk = anthropic_for(endpoint) if api == "messages" else openai_for(endpoint)

    def complete(self, request: Request) -> ModelResponse:
        model = request.model
        content = encoded(request, self._endpoint, stream=model.max_tokens > MAX_PLAIN_TOKENS)
        headers: dict[str, str] = {}
        started = time.monotonic()
        try:
            with closing(self._post(content, model)) as response:
                headers = dict(response.headers.multi_items())
                document = self._document(response, headers, model, started)
            return stamped(answer_in(document, model), self._endpoint, headers)
        except Exception as error:  # a server can send anything, and only CallError may leave
            outcome = outcome_of(error, model, self._endpoint, headers)
        if isinstance(outcome, CallError):
            raise outcome  # outside the handler, so that it drags along no text with a key in it
        return outcome

    def _post(self, content: bytes, model: ModelSpec) -> httpx2.Response:
        return self._sdk.post(
            self._url,
            cast_to=httpx2.Response,
            content=content,
            options={"timeout": model.timeout, "headers": header_options(model)},
            stream=True,  # leaves the body unread, for us to read within bounds
        )

    def _document(
        self, response: httpx2.Response, headers: dict[str, str], model: ModelSpec, started: float
    ) -> wire.Document:
        deadline = started + model.timeout * math.ceil(model.max_tokens / MAX_PLAIN_TOKENS)
        if "event-stream" not in headers.get("content-type", ""):
            chunks = wire.bounded(response.iter_raw(), wire.MAX_REPLY_BYTES, deadline)
            return wire.parse(b"".join(chunks))
        chunks = wire.bounded(response.iter_raw(), wire.MAX_STREAM_BYTES, deadline)
        return self._dialect.assemble(wire.events(chunks))
