"""How much of a provider's limit a sweep uses, and how many of its requests are refused."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection
from threading import Thread
from typing import Any, Literal
from urllib.parse import urlsplit

from msgspec import Struct

from benchmarks.peers.running import CURATOR, INSPECT, Peer
from benchmarks.rig import ANSWER_CHARS, MAX_TOKENS, PREAMBLE, Rig
from benchmarks.rows import Row

_PER_SECOND = 10
_CELLS = 400  # 40 seconds
_AT_ONCE = 6  # sweeps; each waits on a limit of its own, and needs little CPU
_STEPS = ((0, 1.0), (10, 0.5), (30, 1.5))  # from this second on, this share of the first limit
_NEIGHBOUR = 0.4  # the share of the limit that another program asks for


class Rule(Struct, frozen=True):
    """A limit that lets ten calls a second through, and the simulator's count that it bounds."""

    name: str
    provider: str
    limits: dict[str, float]  # the first one binds
    counted: str
    debit: str = "prompt"

    @property
    def per_second(self) -> float:
        return next(iter(self.limits.values())) / 60


_CALLS = 60 * _PER_SECOND
REQUESTS = Rule("requests", "openai", {"requests_per_minute": _CALLS}, "paid")
OPENAI = Rule(
    "OpenAI tokens, cap debited",
    "openai",
    {"tokens_per_minute": _CALLS * MAX_TOKENS},
    "charged_tokens",
    "cap",
)
OPENAI_TODAY = Rule(
    "OpenAI tokens, prompt debited",
    "openai",
    {"tokens_per_minute": _CALLS * len(PREAMBLE) // 4},
    "charged_tokens",
)
ANTHROPIC = Rule(
    "Anthropic tokens",
    "anthropic",
    {
        "output_tokens_per_minute": _CALLS * ANSWER_CHARS // 4,
        "input_tokens_per_minute": _CALLS * MAX_TOKENS,
    },
    "output_tokens",
)
RULES = (REQUESTS, OPENAI, OPENAI_TODAY, ANTHROPIC)


class Trial(Struct, frozen=True):
    name: str
    rule: Rule
    told: Literal["spec", "headers", "429s"]
    upset: Literal["steps", "neighbour"] | None = None
    peer: Peer | None = None
    target: tuple[float, float] | None = None  # the least used, and the most refused


def limits(rig: Rig) -> Iterator[Row]:
    """The share of a limit that three workers use, when it is stated and when it is learnt."""
    trials = [Trial(f"Stated limit, {r.name}", r, "spec", target=(0.97, 0.01)) for r in RULES]
    trials += [Trial(f"From headers, {r.name}", r, "headers", target=(0.95, 0.03)) for r in RULES]
    trials += [
        Trial(f"{peer.name}, {rule.name}", rule, "spec", peer=peer)
        for peer in (INSPECT, CURATOR)
        for rule in (REQUESTS, OPENAI_TODAY)
    ]
    return _side_by_side(rig, trials)


def adapting(rig: Rig) -> Iterator[Row]:
    """The same with no headers, with a limit that changes, and beside another program."""
    cases: dict[str, Any] = {
        "429s alone": ("429s",),
        "Changing limit": ("headers", "steps"),
        "Changing limit, 429s alone": ("429s", "steps"),
        "Beside another program": ("headers", "neighbour"),
    }
    targets = {"Changing limit, 429s alone": (0.93, 1.0)}
    trials = [
        Trial(f"{name}, {rule.name}", rule, *how, target=targets.get(name))
        for name, how in cases.items()
        for rule in RULES
    ]
    return _side_by_side(rig, trials)


def _side_by_side(rig: Rig, trials: Sequence[Trial]) -> Iterator[Row]:
    """One sweep starts up at a time, since that does take CPU."""
    rows: list[Future[Row]] = []
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        for trial in trials:
            rule = trial.rule
            model = rig.model(limit_headers=trial.told != "429s", debit=rule.debit, **rule.limits)
            rows.append(pool.submit(_try, rig, trial, model))
            _await_first_call(rig, model, rows[-1].done)
        yield from (row.result() for row in rows)


def _await_first_call(rig: Rig, model: str, over: Callable[[], bool]) -> float:
    while not (first := rig.stats(model).get("first_paid_at")) and not over():
        time.sleep(0.1)
    return first or time.time()


def _try(rig: Rig, trial: Trial, model: str) -> Row:
    rule = trial.rule
    stated = rule.limits if trial.told == "spec" else {}
    with ThreadPoolExecutor(1) as pool:
        if trial.peer:
            sweep = pool.submit(trial.peer.sweep, rig, model, _CELLS, stated)
        else:
            study: dict[str, Any] = {"provider": rule.provider, "limits": stated}
            sweep = pool.submit(rig.sweep, model, _CELLS, "--workers=3", **study)
        first = _await_first_call(rig, model, sweep.done)
        if trial.upset == "steps":
            _step(rig, model, rule, first)
        neighbour = _compete(rig, model, rule, sweep.done) if trial.upset == "neighbour" else None
        sweep.result()
    stats = rig.stats(model)
    seconds = stats["last_paid_at"] - first
    if trial.upset == "steps":
        ends = [*(start for start, _ in _STEPS[1:]), seconds]
        seconds = sum(share * (end - at) for (at, share), end in zip(_STEPS, ends, strict=True))
    # The last call is made at the very end, and takes none of the time.
    amount = stats[rule.counted] * (1 - 1 / stats["paid"]) + (neighbour or {}).get(rule.counted, 0)
    used, refused = amount / (rule.per_second * seconds), stats["refused"] / stats["requests"]
    measured = f"{used:.1%} used, {refused:.1%} refused"
    if neighbour:
        measured += f"; the other: {neighbour['refused'] / neighbour['requests']:.1%} refused"
    if not trial.target:
        return Row(trial.name, measured)
    least, most = trial.target
    target = f"{least:.0%} used" + f", {most:.0%} refused" * (most < 1)
    return Row(trial.name, measured, target, used >= least and refused <= most)


def _step(rig: Rig, model: str, rule: Rule, first: float) -> None:
    for at, share in _STEPS[1:]:
        time.sleep(max(0, first + at - time.time()))
        changed = {name: limit * share for name, limit in rule.limits.items()}
        rig.simulator.configure(models={model: changed})


def _compete(rig: Rig, model: str, rule: Rule, over: Callable[[], bool]) -> dict[str, Any]:
    """Call steadily on the same limit, never backing off, and return the counts of that."""
    other = rig.model(pool=model, debit=rule.debit, **rule.limits)
    route = "/v1/messages" if rule.provider == "anthropic" else "/v1/chat/completions"
    messages = [{"role": "user", "content": PREAMBLE}]
    body = json.dumps({"model": other, "max_tokens": MAX_TOKENS, "messages": messages})
    headers = {"content-type": "application/json", "anthropic-version": "2023-06-01"}

    def call() -> None:
        with closing(HTTPConnection(urlsplit(rig.simulator.url).netloc)) as to, suppress(OSError):
            to.request("POST", route, body, headers)
            to.getresponse().read()

    while not over() and rig.stats(model)["paid"] < _CELLS:
        Thread(target=call).start()
        time.sleep(1 / (_NEIGHBOUR * _PER_SECOND))
    return rig.stats(other)
