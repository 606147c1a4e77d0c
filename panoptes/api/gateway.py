"""Serves a gateway, which gives another program's calls the engine's cap, limits and resume."""

import logging
import os
import shutil
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from secrets import token_urlsafe
from tempfile import TemporaryDirectory
from threading import Thread

from msgspec import Struct
from msgspec.structs import replace

from panoptes.core.calls import ModelSpec
from panoptes.core.errors import InputError
from panoptes.core.sources import Job, Terms
from panoptes.dispatch.engine import EMBEDDED, Engine
from panoptes.dispatch.progress import Summary
from panoptes.gateway.calls import RequestReader
from panoptes.gateway.draws import Draws
from panoptes.gateway.launch import (
    Command,
    Shell,
    client_variables,
    command_environment,
    google_login,
    keys_to_withhold,
    open_gateway,
    provider_of,
    sort_addresses,
    with_budget,
)
from panoptes.gateway.server import Gateway, listen, serving
from panoptes.providers.client import Providers
from panoptes.providers.endpoints import url_names
from panoptes.providers.pricing import context_window
from panoptes.study.env import Environment, environment
from panoptes.study.folder import Study, open_study

log = logging.getLogger("panoptes")


class Served(Struct, frozen=True):
    """The result of `serve_gateway`: the program's exit code, and what became of its calls."""

    exit_code: int
    replayed: int  # calls that were answered from the log
    over_budget: int  # calls that were refused at the cap
    summary: Summary  # of the calls that were not replayed


def serve_gateway(
    folder: str | Path,
    command: Sequence[str | Path] = (),
    *,
    budget_usd: float | None = None,
    port: int = 0,
    name: str = "",
    keep: Collection[str] = (),
    engine: Engine = EMBEDDED,
    on_ready: Callable[[Mapping[str, str]], None] = lambda variables: None,
) -> Served:
    """Relay the calls of a program until it ends, or with none, until `stop` or Ctrl-C.

    Args:
        folder: Keeps the calls, and replays those that it has. It is made if it is absent.
        command: The program and its arguments.
        budget_usd: A cap on all that the folder has bought. Later runs keep it.
        port: The loopback port. By default, any free one.
        name: Starts fresh draws, and replays only those of this name.
        keep: Variables that the program is to have as they are, though it could spend with them.
        engine: How the calls are made. By default, on threads of this process.
        on_ready: Is given the environment variables that point a client at the gateway.

    Returns:
        The program's exit code, and how many calls were bought, replayed and refused.

    Examples:
        >>> import os, sys, panoptes
        >>> ask = "import openai; openai.responses.create(model='any', input='Hello?')"
        >>> with panoptes.simulate() as simulator:
        ...     os.environ.update(OPENAI_BASE_URL=f"{simulator.url}/v1", OPENAI_API_KEY="unused")
        ...     served = panoptes.serve_gateway("calls", [sys.executable, "-c", ask])
        >>> served.exit_code, served.summary.bought
        (0, 1)
    """
    if engine.batch or engine.limit:
        raise InputError(
            "a gateway makes every call, and at once", fix="Leave out batch and limit."
        )
    if budget_usd is not None and not budget_usd >= 0:
        raise InputError(f"the budget is {budget_usd}", fix="Give it in US dollars, 0 or more.")
    words = list(map(str, command))
    if words and not shutil.which(words[0]):
        raise InputError(f'there is no program "{words[0]}"', fix="Check its name, and PATH.")
    with listen(port) as listener, TemporaryDirectory() as scratch:
        study = open_gateway(Path(folder))
        shell = Shell.find(os.environ, Path.cwd()) if command else Shell(dict(os.environ))
        env = environment(study.root, _with_commands_dotenv(shell, study))
        named = {model.provider for model in study.spec.models.values()}
        found = sort_addresses(env, named.union(filter(None, map(provider_of, env.own))), words)
        unpointed = frozenset() if command else found.unlikely  # for a person to point at
        served = _usable_providers(found.certain | found.possible | unpointed, env, engine)
        study = with_budget(study, budget_usd)
        budget = study.spec.budget_usd

        url, token = f"http://127.0.0.1:{listener.getsockname()[1]}", token_urlsafe(32)
        relayed = found.certain | (found.possible - set(map(provider_of, keep)))
        pointed = client_variables(relayed, url, token)
        if relayed & {"anthropic/vertex", "google/vertex"}:
            pointed |= google_login(url, token, Path(scratch))
        pointed = {key: value for key, value in pointed.items() if key not in keep}
        keys = keys_to_withhold(shell.variables, relayed, capped=budget is not None) - set(keep)
        own = command_environment(shell, pointed, {key: shell.variables[key] for key in keys})
        if command:
            _log_environment_changes(
                keys - pointed.keys(), found.unlikely if budget is not None else ()
            )

        program = Command(words, own, lambda: on_ready(pointed))
        draws = Draws(program.is_running)
        reader = RequestReader(
            study, name, has_budget=budget is not None, on_a_fleet=engine.is_fleet
        )
        terms = _terms_reader(study, reader)
        warming = Thread(target=_warm_up, args=(env, () if engine.broker else served), daemon=True)
        warming.start()
        if not command:  # a command takes as long to start, and so need not wait
            warming.join()
        job = Job(study.root, (draws.source,), env, budget, study.prices, (study.path,), terms)
        job = replace(job, providers=served, news=draws.news, on_stream=draws.hear)
        try:
            with serving(Gateway(reader, draws, env, token, served, found.possible), listener):
                summary = engine.run(job)
        finally:
            exit_code = program.end()
    return Served(exit_code, draws.replayed, draws.over_budget, summary)


def _with_commands_dotenv(shell: Shell, study: Study) -> Environment | None:
    """Return the shell's variables plus the relayed program's `.env`, if that has an API key.

    The result is None if it has none, or if it is the study's own `.env`. The rule for a study's
    `.env` holds for it too, so it cannot steer the shell's keys.
    """
    if not shell.file or shell.file.parent.samefile(study.root):
        return None
    if any(map(provider_of, shell.dotenv)) or keys_to_withhold(shell.dotenv, capped=True):
        return Environment(shell.file, shell.exported)
    return None


def _usable_providers(
    providers: Collection[str], env: Mapping[str, str], engine: Engine
) -> tuple[str, ...]:
    """Return the providers that can be called. A fleet's keys are with its workers."""
    if engine.broker:
        return tuple(sorted(providers))
    ready = []
    for provider in sorted(providers):
        with suppress(InputError):
            Providers(env).check(provider)
            ready.append(provider)
    if not ready:
        fix = "Set OPENAI_API_KEY, ANTHROPIC_API_KEY or a NAME_BASE_URL, here or in DIR/.env."
        raise InputError("no provider is set up", fix=fix)
    return tuple(ready)


def _warm_up(env: Mapping[str, str], providers: Collection[str]) -> None:
    """Load the price table and the SDKs now, so that the first request is not delayed by them."""
    context_window(ModelSpec("openai/"))
    for provider in providers:
        Providers(env).warm_up(provider)


def _log_environment_changes(withheld: Collection[str], left_alone: Collection[str]) -> None:
    """Log which keys the program does not get, and which providers are not relayed."""
    if withheld:
        names = ", ".join(sorted(withheld))
        log.info("Gateway: the command does not get %s. `--keep NAME` lets one through.", names)
    if left_alone:
        log.info(
            "Gateway: calls to %s are not relayed or capped. "
            "If a model is served there, name it in the gateway's study.toml.",
            ", ".join(sorted(url_names(provider)[0] for provider in left_alone)),
        )


def _terms_reader(study: Study, reader: RequestReader) -> Callable[[], Terms]:
    """Return the function that reads the budget and the limits again, once they are edited."""

    def read() -> Terms:
        spec = open_study(study.root).spec
        reader.has_budget = spec.budget_usd is not None
        return Terms(spec.budget_usd, {name: model.limits for name, model in spec.models.items()})

    return read
