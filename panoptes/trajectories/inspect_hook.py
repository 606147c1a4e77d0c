"""The hook that Inspect loads. Under a gateway it names each call's sample and notes its cost."""

import os
from contextvars import ContextVar
from urllib.parse import quote

from inspect_ai.hooks import (
    BeforeModelGenerate,
    Hooks,
    ModelUsageData,
    SampleInit,
    TaskStart,
    hooks,
)
from inspect_ai.log import transcript

_scope: ContextVar[str] = ContextVar("scope", default="")


@hooks(name="gateway", description="Lets a Panoptes gateway replay each sample's own calls.")
class GatewayHook(Hooks):
    """Tells a gateway which sample makes each call, so that a rerun replays its own calls."""

    def __init__(self) -> None:
        self._tasks: dict[str, str] = {}

    def enabled(self) -> bool:
        """Return whether Inspect is running behind a gateway."""
        return "PANOPTES_GATEWAY_URL" in os.environ

    async def on_task_start(self, data: TaskStart) -> None:
        """Remember the name of a task that begins."""
        self._tasks[data.eval_id] = data.spec.task

    async def on_sample_init(self, data: SampleInit) -> None:
        """Name the task, sample and epoch that later calls in this context belong to."""
        parts = self._tasks.get(data.eval_id, ""), data.summary.id, data.summary.epoch
        _scope.set("/".join(quote(str(part), safe="") for part in parts))

    async def on_before_model_generate(self, data: BeforeModelGenerate) -> None:
        """Send the current sample's name with a call, as a header."""
        if scope := _scope.get():
            data.config.extra_headers = {
                **(data.config.extra_headers or {}),
                "x-panoptes-scope": scope,
            }

    async def on_model_usage(self, data: ModelUsageData) -> None:
        """Ask the gateway what a call cost, and note that in the sample's transcript."""
        if not (scope := _scope.get()):
            return
        from aiohttp import ClientSession

        from panoptes.trajectories.charges import GATEWAY_CALL

        url, token = os.environ["PANOPTES_GATEWAY_URL"], os.environ["PANOPTES_GATEWAY_TOKEN"]
        async with (
            ClientSession(headers={"x-api-key": token}) as session,
            session.post(f"{url}/delivered", json=[scope, data.usage.total_tokens]) as reply,
        ):
            if call := await reply.json():
                transcript().info({"event": data.event_id, **call}, source=GATEWAY_CALL)
