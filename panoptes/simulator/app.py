"""The routes."""

from collections.abc import Awaitable, Callable
from functools import partial

import msgspec
from aiohttp import web

from panoptes.core.errors import InputError
from panoptes.simulator.apis.chat import CHAT
from panoptes.simulator.apis.messages import MESSAGES
from panoptes.simulator.apis.responses import RESPONSES
from panoptes.simulator.batches import anthropic
from panoptes.simulator.batches.openai import OpenAIBatches
from panoptes.simulator.batches.queue import Ending, Queue
from panoptes.simulator.exchange import Json, new_id
from panoptes.simulator.live import call
from panoptes.simulator.provider import Provider
from panoptes.simulator.replies import json_reply

_MAX_BYTES = 300 * 2**20  # above the largest batch that either vendor takes


def application(provider: Provider) -> web.Application:
    queues = Queue(provider, "anthropic"), Queue(provider, "openai")
    app = web.Application(client_max_size=_MAX_BYTES)
    app.on_response_prepare.append(_sign)
    app.add_routes(
        [
            web.post("/v1/messages", partial(call, provider, MESSAGES)),
            web.post("/v1/chat/completions", partial(call, provider, CHAT)),
            web.post("/v1/responses", partial(call, provider, RESPONSES)),
            *anthropic.routes(queues[0]),
            *OpenAIBatches(queues[1]).routes(),
            web.get("/", _showing(lambda: {"simulator": "panoptes"})),
            web.get("/control/stats", _showing(provider.ledger.stats)),
            web.get("/control/paid", _showing(lambda: provider.ledger.paid_per_request)),
            web.get("/control/recorded", _showing(lambda: list(provider.recorded))),
            web.patch("/control/settings", partial(_configure, provider)),
            web.put("/control/batches/completed", partial(_end_batches, queues, "completed")),
            web.put("/control/batches/expired", partial(_end_batches, queues, "expired")),
        ]
    )
    return app


async def _sign(request: web.Request, response: web.StreamResponse) -> None:
    response.headers["x-panoptes-simulator"] = "1"
    name = "request-id" if request.path.startswith("/v1/messages") else "x-request-id"
    response.headers[name] = new_id("req_")


def _showing(value: Callable[[], object]) -> Callable[[web.Request], Awaitable[web.Response]]:
    async def show(_: web.Request) -> web.Response:
        return json_reply(value())

    return show


async def _end_batches(queues: tuple[Queue, ...], ending: Ending, _: web.Request) -> web.Response:
    for queue in queues:
        queue.end_all(ending)
    return json_reply({})


async def _configure(provider: Provider, request: web.Request) -> web.Response:
    try:
        provider.configure(msgspec.json.decode(await request.read(), type=Json))
    except (InputError, ValueError, RecursionError) as error:
        return json_reply({"error": str(error)}, status=400)
    return json_reply({})
