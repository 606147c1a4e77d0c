"""The pool's rules, in Python and in Lua. Both run on a clock that the test moves."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

import pytest
from msgspec.structs import replace

from panoptes.core.calls import Call, Turn
from panoptes.core.exchange import Usage
from panoptes.core.models import Limits, ModelSpec
from panoptes.dispatch import embedded
from panoptes.dispatch.fleet import broker
from panoptes.dispatch.fleet.gate import RedisGate
from panoptes.dispatch.limits import charges
from panoptes.dispatch.limits.charges import Report, Wait, WithdrawnError
from panoptes.dispatch.limits.limiter import Limiter
from panoptes.dispatch.tickets import Ticket
from tests.support.needs import wait_for
from tests.support.rig import Rig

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

    def ticket(self, model="lab/m", pool=None, **limits):
        self.issued += 1
        spec = ModelSpec(model, limits=Limits(**limits), pool=pool)
        ticket = Ticket(f"s.c{self.issued}.0", "run", "lane", Call(spec, (Turn("r", "?"),), "v"))
        self.allow(ticket)
        return ticket

    def granted(self, seconds, charge=ONE, server=None, **ticket):
        """Ask as fast as the gate allows, and return when each attempt was made."""
        times, until, waiting = [], self.now + seconds, self.ticket(**ticket)
        while self.now < until:
            if wait := self.gate.admit(waiting, charge):
                self.now += wait.seconds + 1e-5
                continue
            times.append(self.now)
            self.gate.report(waiting, server(self.now) if server else Report())
        return times


class InProcess(Bench):
    def __init__(self, monkeypatch):
        monkeypatch.setattr(embedded, "time", self)
        self.gate = embedded.LocalGate()

    def monotonic(self):
        return self.now

    def allow(self, ticket):
        self.gate.valid.add(ticket.id)

    def withdraw(self, ticket):
        self.gate.valid.discard(ticket.id)


class InRedis(Bench):
    def __init__(self, redis):
        self.redis = redis
        redis.flushall()
        self.gate = self.worker("first")

    def worker(self, name):
        gate = RedisGate(self.redis, name)
        lua = files("panoptes.dispatch.limits").joinpath("pool.lua").read_text()
        lua, swaps = re.subn(r'redis\.call\("TIME"\)', "{ ARGV[#ARGV], 0 }", lua)
        assert swaps == 1
        script = self.redis.register_script(lua)
        gate._pool = lambda keys, args: script(keys, [*args, self.now])
        return gate

    def allow(self, ticket):
        self.redis.hset(broker.tickets_key("s"), ticket.id, "queued")

    def withdraw(self, ticket):
        self.redis.hdel(broker.tickets_key("s"), ticket.id)


@pytest.fixture(params=["embedded", "fleet"])
def bench(request, monkeypatch):
    if request.param == "embedded":
        return InProcess(monkeypatch)
    return InRedis(request.getfixturevalue("redis"))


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
            return Report(learnt=learnt, pause_s=wait_s)
        self.level -= 1
        self.accepted += 1
        return Report(learnt=learnt)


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
    ticket = bench.ticket(**limits)
    assert (bench.gate.admit(ticket, charge) or bench.gate.admit(ticket, charge)).binds == "tokens"


def test_a_call_larger_than_the_burst_runs_and_is_paid_off_afterwards(bench):
    huge = (1, 0, 0, 1000)
    assert bench.gate.admit(bench.ticket(tokens_per_minute=600), huge) is None
    wait = bench.gate.admit(bench.ticket(tokens_per_minute=600), huge)
    assert wait.seconds == pytest.approx(101, abs=0.1)


def test_a_refund_lets_the_next_call_go_at_once(bench):
    first, second = (bench.ticket(output_tokens_per_minute=600) for _ in range(2))
    assert bench.gate.admit(first, (1, 0, 1000, 0)) is None
    assert bench.gate.admit(second, (1, 0, 1000, 0))
    bench.gate.report(first, Report(correction=(0, 0, -1000, 0)))
    assert bench.gate.admit(second, (1, 0, 1000, 0)) is None


def test_models_in_one_pool_share_its_slots_and_others_do_not(bench):
    limits = {"concurrency": 2, "requests_per_minute": 6e6}
    a, b, c = (bench.ticket(f"lab/{name}", pool="p", **limits) for name in "abc")
    for ticket in (a, b, bench.ticket("lab/d", **limits)):
        bench.now += 0.01
        assert bench.gate.admit(ticket, ONE) is None
    bench.now += 0.01
    assert bench.gate.admit(c, ONE).binds == "concurrency"
    bench.gate.report(a, Report())
    assert bench.gate.admit(c, ONE) is None


def test_a_429_pauses_the_whole_pool(bench):
    refused, other = (bench.ticket(requests_per_minute=6000) for _ in range(2))
    bench.gate.admit(refused, ONE)
    bench.gate.report(refused, Report(pause_s=7))
    assert bench.gate.admit(other, ONE).seconds == pytest.approx(7)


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


@pytest.mark.parametrize("rate", [10, 60])
def test_429s_that_ask_for_very_short_waits_do_not_collapse_the_pace(bench, rate):
    server = Server(rate, exact_hints=True)
    bench.granted(40, server=server)
    assert server.accepted >= 0.95 * rate * 40
    assert server.refused <= 0.06 * server.accepted


def test_with_no_limit_known_the_pace_ramps_up(bench):
    first, second, third = (len(bench.granted(1)) for _ in range(3))
    assert first < 40 < second < 400 < third


def test_a_withdrawn_ticket_is_not_admitted(bench):
    ticket = bench.ticket()
    bench.gate.check(ticket)
    bench.withdraw(ticket)
    with pytest.raises(WithdrawnError):
        bench.gate.admit(ticket, ONE)
    with pytest.raises(WithdrawnError):
        bench.gate.check(ticket)


def test_only_the_worker_that_claimed_a_ticket_can_use_it(redis):
    bench = InRedis(redis)
    ticket = bench.ticket()
    assert bench.gate.admit(ticket, ONE) is None
    bench.now += 1
    with pytest.raises(WithdrawnError):
        bench.worker("second").admit(ticket, ONE)
    assert bench.gate.admit(ticket, ONE) is None


def test_the_slot_of_a_dead_worker_comes_free_after_a_lease(redis):
    bench = InRedis(redis)
    bench.worker("dead").admit(bench.ticket(concurrency=1), ONE)
    waiting = bench.ticket(concurrency=1)
    bench.now += broker.LEASE_S - 1
    assert bench.gate.admit(waiting, ONE).binds == "concurrency"
    bench.now += 2
    assert bench.gate.admit(waiting, ONE) is None


def test_each_provider_is_charged_by_its_own_rules():
    usage = Usage(input_tokens=1000, output_tokens=200, cache_read_tokens=900)

    def settled(name):
        model = replace(ModelSpec(name), max_tokens=4000)
        return charges.charged(model, usage, charges.reserved(model, 1000, None))

    assert settled("anthropic/m") == (1, 100, 200, 300)  # no cache reads, no max_tokens
    assert settled("openai/m")[3] == 4000  # max_tokens, and no refund
    assert settled("azure/m")[3] == 5000


def test_a_line_that_the_limit_no_longer_holds_asks_the_gate_many_at_a_time():
    class FarGate:
        is_open = False

        def __init__(self):
            self.asking, self.most = [], 0

        def admit(self, ticket, charge):
            if not self.is_open:
                return Wait(0.01, "requests")
            self.asking.append(ticket)
            self.most = max(self.most, len(self.asking))
            time.sleep(0.05)
            self.asking.pop()
            return None

        def check(self, ticket):
            pass

    gate = FarGate()
    limiter = Limiter(gate)
    ticket = Ticket("s.c.0", "run", "lane", Call(ModelSpec("lab/m"), (Turn("r", "?"),), "v"))
    with ThreadPoolExecutor(32) as pool:
        turns = [pool.submit(limiter.wait_turn, ticket, 1, lambda _: None) for _ in range(32)]
        wait_for(lambda: len(limiter._lines["lab/m"]) == 32, "the line to form")
        gate.is_open = True
    assert all(turn.result() for turn in turns)
    assert gate.most >= 4
