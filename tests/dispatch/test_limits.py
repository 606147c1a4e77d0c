"""The pool's rules, in Python and in Lua. Both run on a clock that the test moves."""

import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from panoptes.api.runs import run
from panoptes.core.calls import (
    Allowance,
    Call,
    Labels,
    Limits,
    ModelResponse,
    ModelSpec,
    Usage,
    dialogue,
)
from panoptes.dispatch import limiter
from panoptes.dispatch.celery import broker
from panoptes.dispatch.celery.stores import RedisStore, pool_script
from panoptes.dispatch.limiter import AttemptReport, Limiter, ObservedUsage, Wait, WithdrawnError
from panoptes.dispatch.tasks import Task
from tests.support.needs import wait_for
from tests.support.rig import Rig
from tests.support.studies import make_study

ONE = (1, 0, 0, 0)


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("redis"))
    rig.start_redis()
    yield rig.redis
    rig.close()


class Bench:
    now = 1000.0
    issued = 0

    def task(self, model="lab/m", pool=None, **limits):
        self.issued += 1
        spec = ModelSpec(model, limits=Limits(**limits), pool=pool)
        task = Task(
            f"s.c{self.issued}.0",
            "run",
            "source",
            Call(spec, dialogue("?"), id="r", labels=Labels("v")),
        )
        self.allow(task)
        return task

    def granted(self, seconds, charge=ONE, server=None, **task):
        """Ask as fast as the store allows, and return when each attempt was made."""
        times, until, waiting = [], self.now + seconds, self.task(**task)
        while self.now < until:
            if wait := self.store.admit(waiting, charge):
                self.now += wait.seconds + 1e-5
                continue
            times.append(self.now)
            self.store.report(waiting, server(self.now) if server else AttemptReport())
        return times


class InProcess(Bench):
    def __init__(self, monkeypatch):
        monkeypatch.setattr(limiter, "time", self)
        self.store = limiter.LocalStore()

    def monotonic(self):
        return self.now

    def allow(self, task):
        self.store.valid.add(task.id)

    def withdraw(self, task):
        self.store.valid.discard(task.id)


class InRedis(Bench):
    def __init__(self, redis):
        self.redis = redis
        redis.flushall()
        self.store = self.worker("first")

    def worker(self, name):
        store = RedisStore(self.redis, name)
        lua = pool_script()
        lua, swaps = re.subn(r'redis\.call\("TIME"\)', "{ ARGV[#ARGV], 0 }", lua)
        assert swaps == 1
        script = self.redis.register_script(lua)
        store._pool = lambda keys, args: script(keys, [*args, self.now])
        return store

    def allow(self, task):
        queued = f"queued {self.redis.info()['run_id']}"
        fields = {task.id: queued, "admitted:run": " first second "}
        self.redis.hset(broker.tasks_key("s"), mapping=fields)

    def withdraw(self, task):
        self.redis.hdel(broker.tasks_key("s"), task.id)


@pytest.fixture(params=["embedded", "fleet"])
def bench(request, monkeypatch):
    if request.param == "embedded":
        return InProcess(monkeypatch)
    return InRedis(request.getfixturevalue("redis"))


def test_a_clock_that_is_set_back_holds_up_no_call_and_keeps_no_dead_slot(redis):
    bench = InRedis(redis)
    bench.granted(1)
    assert bench.store.admit(bench.task("lab/one", concurrency=1), ONE) is None  # and never ends
    bench.now -= 900
    assert bench.granted(1)
    waiting = bench.task("lab/one", concurrency=1)
    assert bench.store.admit(waiting, ONE)
    bench.now += broker.LEASE_S + 1
    assert bench.store.admit(waiting, ONE) is None


class Server:
    """A provider that allows `rate` requests a second, with a second's burst."""

    def __init__(self, rate, headers=False, exact_hints=False):
        self.rate, self.headers, self.exact_hints = rate, headers, exact_hints
        self.level, self.at = rate, None
        self.accepted = self.refused = 0

    def __call__(self, now):
        self.level = min(self.rate, self.level + self.rate * (now - (self.at or now)))
        self.at = now
        learnt = (60 * self.rate * self.headers, 0, 0, 0)
        if self.level < 1:
            self.refused += 1
            wait_s = (1 - self.level) / self.rate if self.exact_hints else 0.5
            return AttemptReport(learnt=learnt, pause_s=wait_s)
        self.level -= 1
        self.accepted += 1
        return AttemptReport(learnt=learnt)


def test_a_stated_request_limit_is_used_evenly_and_never_passed(bench):
    times = bench.granted(30, requests_per_minute=600)
    assert 0.98 * 300 <= len(times) <= 300
    assert min(later - earlier for earlier, later in zip(times, times[10:], strict=False)) >= 0.9


@pytest.mark.parametrize(
    ("limit", "charge"),
    [
        ("input_tokens_per_minute", (1, 100, 0, 0)),
        ("output_tokens_per_minute", (1, 0, 100, 0)),
        ("tokens_per_minute", (1, 0, 0, 100)),
    ],
)
def test_the_tightest_bucket_binds(bench, limit, charge):
    limits = {"requests_per_minute": 6000, limit: 30_000}
    assert 98 <= len(bench.granted(20, charge, **limits)) <= 100
    task = bench.task(**limits)
    assert (bench.store.admit(task, charge) or bench.store.admit(task, charge)).binds == "tokens"


def test_a_call_larger_than_the_burst_runs_and_is_paid_off_afterwards(bench):
    huge = (1, 0, 0, 1000)
    assert bench.store.admit(bench.task(tokens_per_minute=600), huge) is None
    wait = bench.store.admit(bench.task(tokens_per_minute=600), huge)
    assert wait.seconds == pytest.approx(101, abs=0.1)


def test_a_refund_lets_the_next_call_go_at_once(bench):
    first, second = (bench.task(output_tokens_per_minute=600) for _ in range(2))
    assert bench.store.admit(first, (1, 0, 1000, 0)) is None
    assert bench.store.admit(second, (1, 0, 1000, 0))
    bench.store.report(first, AttemptReport(correction=(0, 0, -1000, 0)))
    assert bench.store.admit(second, (1, 0, 1000, 0)) is None


def test_models_in_one_pool_share_its_slots_and_others_do_not(bench):
    limits = {"concurrency": 2, "requests_per_minute": 6e6}
    a, b, c = (bench.task(f"lab/{name}", pool="p", **limits) for name in "abc")
    for task in (a, b, bench.task("lab/d", **limits)):
        bench.now += 0.01
        assert bench.store.admit(task, ONE) is None
    bench.now += 0.01
    assert bench.store.admit(c, ONE).binds == "concurrency"
    bench.store.report(a, AttemptReport())
    assert bench.store.admit(c, ONE) is None


def test_a_429_pauses_the_whole_pool(bench):
    refused, other = (bench.task(requests_per_minute=6000) for _ in range(2))
    bench.store.admit(refused, ONE)
    bench.store.report(refused, AttemptReport(pause_s=7))
    assert bench.store.admit(other, ONE).seconds == pytest.approx(7)


def test_a_limit_in_the_headers_is_learnt_and_followed_as_it_changes(bench):
    server = Server(20, headers=True)
    for rate in (20, 5, 50):
        server.rate, server.accepted, server.refused = rate, 0, 0
        bench.granted(20, server=server)
        assert server.accepted >= 0.97 * rate * 20
        assert server.refused <= 1


@pytest.mark.parametrize("stated", [None, 6000], ids=["unknown", "shared with another program"])
def test_429s_alone_teach_the_pace(bench, stated):
    server = Server(20)
    for rate in (20, 8, 30):
        server.rate, server.accepted, server.refused = rate, 0, 0
        bench.granted(60, server=server, requests_per_minute=stated)
        assert server.accepted >= 0.9 * rate * 60
        assert server.refused <= 0.03 * server.accepted


def test_a_limit_that_triples_is_found_within_seconds_from_429s_alone(bench):
    server = Server(5, exact_hints=True)
    bench.granted(30, server=server)
    server.rate, server.accepted = 15, 0
    bench.granted(15, server=server)
    assert server.accepted >= 0.8 * 15 * 15


@pytest.mark.parametrize("rate", [10, 60])
def test_429s_that_ask_for_very_short_waits_do_not_collapse_the_pace(bench, rate):
    server = Server(rate, exact_hints=True)
    bench.granted(40, server=server)
    assert server.accepted >= 0.95 * rate * 40
    assert server.refused <= 0.06 * server.accepted


def test_with_no_limit_known_the_pace_ramps_up(bench):
    first, second, third = (len(bench.granted(1)) for _ in range(3))
    assert first < 40 < second < 400 < third


def test_a_withdrawn_task_is_not_admitted(bench):
    task = bench.task()
    bench.store.check(task)
    bench.withdraw(task)
    with pytest.raises(WithdrawnError):
        bench.store.admit(task, ONE)
    with pytest.raises(WithdrawnError):
        bench.store.check(task)


def test_only_the_worker_that_claimed_a_task_can_use_it(redis):
    bench = InRedis(redis)
    task = bench.task()
    assert bench.store.admit(task, ONE) is None
    bench.now += 1
    with pytest.raises(WithdrawnError):
        bench.worker("second").admit(task, ONE)
    assert bench.store.admit(task, ONE) is None


def test_the_slot_of_a_dead_worker_comes_free_after_a_lease(redis):
    bench = InRedis(redis)
    bench.worker("second").admit(bench.task(concurrency=1), ONE)
    waiting = bench.task(concurrency=1)
    bench.now += broker.LEASE_S - 1
    assert bench.store.admit(waiting, ONE).binds == "concurrency"
    bench.now += 2
    assert bench.store.admit(waiting, ONE) is None


def test_each_provider_is_charged_by_its_own_rules():
    usage = Usage(input_tokens=1000, output_tokens=200, cache_read_tokens=900)

    def settled(name):
        model = replace(ModelSpec(name), max_tokens=4000)
        return limiter.charge_of(model, usage)

    assert settled("anthropic/m") == (1, 100, 200, 300)  # no cache reads, no max_tokens
    assert settled("openai/m")[3] == 4000  # max_tokens, and no refund
    assert settled("azure/m")[3] == 5000
    assert settled("groq/m")[3] == 1200


def test_versions_of_a_model_that_share_a_limit_share_a_pool():
    names = ("opus-4-5-20251101", "opus-4-8", "opus-4-1", "sonnet-4-5", "sonnet-4-6")
    first, second, *others = (limiter.pool_of(ModelSpec(f"anthropic/claude-{n}")) for n in names)
    assert first == second
    assert len({first, *others}) == 3


@pytest.mark.parametrize(
    ("used", "debit"),
    [(None, "cap"), (4000, "cap"), (9000, "cap"), (1100, "use"), (0, "use"), (108, "input")],
)
def test_the_debit_is_learnt_from_what_the_headers_say_is_used(used, debit):
    observed, model = limiter.ObservedUsage(), ModelSpec("openai/m", max_tokens=4000)
    reply = ModelResponse("", "end", Usage(100, 1000), allowance=Allowance(used))
    observed.answered(model, 100, reply, 0)
    assert observed.debit == debit
    observed.refused(None)  # as by a provider that debits the output once it is written
    observed.answered(model, 100, reply, 1)
    assert observed.debit == ("use" if debit == "input" else debit)


def test_refusals_under_a_lowered_limit_do_not_undo_the_learnt_debit():
    observed, limits = limiter.ObservedUsage(), Limits(tokens_per_minute=9000)
    reply = ModelResponse("", "end", Usage(100, 1000), limits=limits, allowance=Allowance(108))
    observed.answered(ModelSpec("openai/m", max_tokens=4000), 100, reply, 0)
    for _ in range(2):
        observed.refused(Limits(tokens_per_minute=4500))
    assert observed.debit == "input"


def test_a_daily_limit_is_used_up_with_hardly_a_refusal(simulator, tmp_path):
    sim = simulator(answer_chars=40, latency=0.3, requests_per_day=300)
    sim.env()
    summary = run(make_study(tmp_path, 600, {"sim/a": ""}))
    assert (summary.done, summary.problems[0].cause) == (300, "daily_quota")
    assert sim.stats()["refused"] <= 9


def test_a_line_that_the_limit_no_longer_holds_asks_the_store_many_at_a_time():
    class FarGate:
        is_open = False

        def __init__(self):
            self.asking, self.most = [], 0

        def admit(self, task, charge):
            if not self.is_open:
                return Wait(0.01, "requests")
            self.asking.append(task)
            self.most = max(self.most, len(self.asking))
            time.sleep(0.05)
            self.asking.pop()
            return None

        def check(self, task):
            pass

    store = FarGate()
    limiter = Limiter(store)
    task = Task(
        "s.c.0",
        "run",
        "source",
        Call(ModelSpec("lab/m"), dialogue("?"), id="r", labels=Labels("v")),
    )
    with ThreadPoolExecutor(32) as pool:
        turns = [pool.submit(limiter.wait_turn, task, 1, lambda _: None) for _ in range(32)]
        wait_for(lambda: len(limiter._lines["lab/m"]) == 32, "the line to form")
        store.is_open = True
    assert all(turn.result() for turn in turns)
    assert store.most >= 4


def test_of_calls_that_overlap_the_one_with_the_least_left_is_believed():
    observed, model, start = ObservedUsage(), ModelSpec("sim/a"), time.monotonic()

    def hear(left, sent_at):
        reply = ModelResponse("", "end", None, allowance=Allowance(requests_left=left))
        observed.answered(model, 1, reply, sent_at)
        return observed.requests_left

    assert [hear(50, start - 2), hear(40, start - 3), hear(45, start - 1)] == [50, 40, 40]
    assert hear(300, time.monotonic() + 1) == 300  # a new day
