"""Starting and stopping the simulator."""

import asyncio
import os
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import msgspec
from aiohttp import web

from panoptes.core.errors import InputError
from panoptes.simulator.app import application
from panoptes.simulator.provider import Provider

_BACKLOG = 4096
_KEEP_ALIVE_S = 3600


@contextmanager
def running(*, host: str = "127.0.0.1", port: int = 0, **settings: Any) -> Iterator[str]:
    """Serve in a background thread, by default on a free loopback port, and yield the root URL."""
    provider = Provider(msgspec.to_builtins(settings))
    loop_of: Future[asyncio.AbstractEventLoop] = Future()
    stop = asyncio.Event()
    with _listen(host, port) as listener:
        name = f"[{host}]" if ":" in host else host
        url = f"http://{name}:{listener.getsockname()[1]}"
        serving = _serve(provider, listener, loop_of, stop)
        thread = threading.Thread(target=asyncio.run, args=[serving], name="simulator", daemon=True)
        thread.start()
        loop = loop_of.result()
        try:
            yield url
        finally:
            loop.call_soon_threadsafe(stop.set)
            thread.join()


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise InputError(
            f"the simulator cannot listen here ({cause})",
            where=f"{host}:{port}",
            fix="Choose another host or port; port 0 takes any free one.",
        ) from None


async def _serve(
    provider: Provider,
    listener: socket.socket,
    loop_of: Future[asyncio.AbstractEventLoop],
    stop: asyncio.Event,
) -> None:
    try:
        runner = web.AppRunner(
            application(provider),
            access_log=None,
            handler_cancellation=True,  # a call whose client has left is no longer in flight
            keepalive_timeout=_KEEP_ALIVE_S,
            shutdown_timeout=0.01,
        )
        await runner.setup()
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()
    except Exception as error:
        loop_of.set_exception(error)
        return
    loop_of.set_result(asyncio.get_running_loop())
    await stop.wait()
    await runner.cleanup()
