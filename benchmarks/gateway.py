"""The gateway beside LiteLLM's proxy, with 200 calls at once from one client."""

import asyncio
import json
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from statistics import median
from typing import NamedTuple

import psutil
from aiohttp import ClientSession, TCPConnector

from benchmarks.meter import environment
from benchmarks.peers.running import LITELLM, OFFLINE
from benchmarks.rig import MAX_TOKENS, PANOPTES, PREAMBLE, Rig
from benchmarks.rows import Row

_AT_ONCE, _CALLS, _LATENCY_S = 200, 2000, 4.0
_CAP_USD = 2.0
_KEY = "sk-benchmark"


class Proxy(NamedTuple):
    url: str
    key: str
    process: psutil.Process | None = None


Starter = Callable[[Rig, str, float], AbstractContextManager[Proxy]]


def gateway(rig: Rig) -> Iterator[Row]:
    """The CPU and the delay that a proxy adds to a call, and how far it passes a cap."""
    model = rig.model(latency=_LATENCY_S, jitter=0)
    direct = median(asyncio.run(_load(Proxy(f"{rig.simulator.url}/v1", _KEY), model, _CALLS)))
    (their_cpu, their_delay, their_bill), (cpu, delay, bill) = (
        _measure(rig, start, direct) for start in (_litellm, _ours)
    )
    yield Row("LiteLLM proxy: CPU a call", f"{their_cpu:.1f} ms")
    yield Row("LiteLLM proxy: median added delay", f"{their_delay:.0f} ms")
    yield Row("LiteLLM proxy: spent, of its cap", f"{their_bill / _CAP_USD:.0%}")
    yield Row("Gateway: CPU a call", f"{cpu:.1f} ms", "less than LiteLLM's", cpu < their_cpu)
    yield Row("Gateway: median added delay", f"{delay:.0f} ms", "100 ms", delay < 100)
    yield Row("Gateway: spent, of its cap", f"{bill / _CAP_USD:.0%}", "100%", bill <= _CAP_USD)


def _measure(rig: Rig, start: Starter, direct_s: float) -> tuple[float, float, float]:
    model = rig.model(latency=_LATENCY_S, jitter=0)
    with start(rig, model, 1000) as proxy:
        assert proxy.process
        asyncio.run(_load(proxy, model, _AT_ONCE))
        before = sum(proxy.process.cpu_times()[:2])
        delays = asyncio.run(_load(proxy, model, _CALLS))
        cpu_s = sum(proxy.process.cpu_times()[:2]) - before
    assert len(delays) == _CALLS
    capped = rig.model(latency=_LATENCY_S, jitter=0)
    with start(rig, capped, _CAP_USD) as proxy:
        asyncio.run(_load(proxy, capped, _CALLS // 2))
    return 1000 * cpu_s / _CALLS, 1000 * (median(delays) - direct_s), rig.stats(capped)["bill_usd"]


async def _load(proxy: Proxy, model: str, calls: int) -> list[float]:
    """How long each answered call took. The callers start spread over one call's length."""
    numbers, took = iter(range(calls)), []

    async def caller(session: ClientSession, place: int) -> None:
        await asyncio.sleep(_LATENCY_S * place / _AT_ONCE)
        for number in numbers:
            messages = [{"role": "user", "content": f"{PREAMBLE}{number}"}]
            body = {"model": model, "messages": messages, "max_tokens": MAX_TOKENS}
            began = time.monotonic()
            async with session.post(f"{proxy.url}/chat/completions", json=body) as reply:
                await reply.read()
            took.extend([time.monotonic() - began] * reply.ok)

    headers = {"authorization": f"Bearer {proxy.key}"}
    async with ClientSession(headers=headers, connector=TCPConnector(limit=0)) as session:
        await asyncio.gather(*(caller(session, place) for place in range(_AT_ONCE)))
    return took


@contextmanager
def _started(command: list[object], env: dict[str, str]) -> Iterator[psutil.Popen]:
    words, quiet = list(map(str, command)), subprocess.DEVNULL
    with psutil.Popen(
        words, env=environment(env), stdout=subprocess.PIPE, stderr=quiet, text=True
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def _ours(rig: Rig, model: str, cap_usd: float) -> Iterator[Proxy]:
    (folder := rig.scratch / model).mkdir()
    terms = f'[models.m]\nmodel = "openai/{model}"\nprice = {{ input = 2, output = 10 }}\n'
    (folder / "study.toml").write_text(terms, encoding="utf-8")
    with _started([*PANOPTES, "gateway", folder, "--budget", cap_usd], rig.env) as process:
        url, token = (process.stdout.readline().strip().partition("=")[2] for _ in range(2))
        yield Proxy(f"{url}/openai/v1", token, process)


@contextmanager
def _litellm(rig: Rig, model: str, cap_usd: float) -> Iterator[Proxy]:
    """With no database, its cap is the one that it keeps for a provider."""
    prices = {"input_cost_per_token": 2e-6, "output_cost_per_token": 1e-5}
    upstream = {"model": f"openai/{model}", "api_base": rig.env["OPENAI_BASE_URL"], **prices}
    budgets = {"openai": {"budget_limit": cap_usd, "time_period": "1d"}}
    config = {
        "model_list": [{"model_name": model, "litellm_params": upstream}],
        "router_settings": {"provider_budget_config": budgets, "num_retries": 0},
        "general_settings": {"master_key": _KEY},
    }
    (path := rig.scratch / f"{model}.yaml").write_text(
        json.dumps(config).replace("2e-06", "0.000002").replace("1e-05", "0.00001"),
        encoding="utf-8",
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    program = LITELLM.install().with_name("litellm")
    command = ["sh", "-c", 'exec "$@" >/dev/null', "sh", program, "--config", path]
    with _started([*command, "--host=127.0.0.1", f"--port={port}"], rig.env | OFFLINE) as process:
        while process.poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.5)
        yield Proxy(f"http://127.0.0.1:{port}/v1", _KEY, process)
