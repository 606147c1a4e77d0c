"""The gateway, with the real SDKs and Inspect as its clients."""

import json
import os
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import anthropic
import httpx2
import openai
import psutil
import pytest
from inspect_ai.log import read_eval_log

import panoptes
from tests.providers.canned import APIS, serving
from tests.providers.test_recordings import rows, serve
from tests.support.needs import wait_for
from tests.support.rig import in_flight
from tests.support.studies import lines

KEY = "sk-the-real-provider-key"
HI = [{"role": "user", "content": "Hi"}]
TERMS = """
[models.m]
model = "openai/m"
price = { input = 2, output = 10 }
limits = { requests_per_minute = 600_000 }
"""

pytestmark = pytest.mark.sim("openai", "anthropic", key=KEY, answer_chars=200)


class Running:
    def __init__(self, rig, folder, *flags):
        self.process = rig.panoptes("gateway", folder, *flags)
        self.process.says("is ready")
        self.env = env = dict(re.findall(r"export (\w+)=(\S+)", self.process.output))
        self.url, self.token = env["PANOPTES_GATEWAY_URL"], env["PANOPTES_GATEWAY_TOKEN"]
        self.openai = openai.OpenAI(base_url=f"{self.url}/openai/v1", api_key=self.token)
        self.anthropic = anthropic.Anthropic(base_url=f"{self.url}/anthropic", api_key=self.token)

    def chat(self, **options):
        reply = self.openai.chat.completions.create(**{"model": "m", "messages": HI} | options)
        return reply.choices[0].message.content

    def post(self, route, body, headers=(), timeout=90):
        headers = {"x-api-key": self.token} | dict(headers)
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        return httpx2.post(self.url + route, content=content, headers=headers, timeout=timeout)

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        return self.process.exits(0)


@pytest.fixture
def start(rig, tmp_path):
    (tmp_path / "gate").mkdir()
    (tmp_path / "gate/study.toml").write_text(TERMS)
    return lambda *flags: Running(rig, tmp_path / "gate", *flags)


def everything(gate, model="m"):
    """The text of each API's answer, plain and streamed."""
    asked = {"model": model, "max_tokens": 60, "messages": HI}
    chunks = gate.openai.chat.completions.create(**asked, stream=True)
    with gate.anthropic.messages.stream(**asked) as stream:
        streamed = stream.get_final_message()
    asked_again = {"model": model, "input": "Hi", "max_output_tokens": 60}
    events = gate.openai.responses.create(**asked_again, stream=True)
    return [
        gate.chat(**asked),
        "".join(chunk.choices[0].delta.content or "" for chunk in chunks),
        gate.anthropic.messages.create(**asked).content[0].text,
        streamed.content[0].text,
        gate.openai.responses.create(**asked_again).output_text,
        "".join(event.delta for event in events if event.type == "response.output_text.delta"),
    ]


def test_both_sdks_work_plain_and_streamed_and_a_rerun_replays(sim, start, tmp_path):
    gate = start()
    first = [everything(gate), everything(gate)]
    assert len({text for texts in first for text in texts if len(text) == 200}) == 12
    assert all(line["usage"]["output_tokens"] for line in lines(tmp_path / "gate", "gateway"))
    assert panoptes.status(tmp_path / "gate").models["m"].done == 8
    assert "12 calls bought, 0 replayed" in gate.stop()

    gate = start()
    assert [everything(gate), everything(gate)] == first
    everything(gate)
    assert "6 calls bought, 12 replayed" in gate.stop()
    assert everything(start("--name", "second")) not in first
    assert (sim.stats()["paid"], panoptes.verify(tmp_path / "gate").problems) == (24, ())


def test_both_sdks_work_on_a_real_model(real_model, start):
    for name in ("OPENAI", "ANTHROPIC"):
        os.environ[f"{name}_BASE_URL"] = os.environ["LAB_BASE_URL"]
        os.environ[f"{name}_API_KEY"] = os.environ["LAB_API_KEY"]
    assert all(everything(start(), real_model.partition("/")[2]))


def test_a_client_that_gives_up_and_asks_again_joins_its_own_call(sim, start):
    gate = start()
    sim.configure(hold=True)
    body = {"model": "m", "messages": HI}
    with pytest.raises(httpx2.ReadTimeout):
        gate.post("/openai/v1/chat/completions", body, timeout=0.2)
    in_flight(sim, 1)
    with ThreadPoolExecutor() as pool:
        retry = pool.submit(gate.chat, extra_headers={"x-stainless-retry-count": "1"})
        others = [pool.submit(gate.chat, user="another") for _ in range(2)]
        in_flight(sim, 3)
        sim.configure(hold=False)
    assert len({each.result() for each in (retry, *others)}) == sim.stats()["paid"] == 3


def test_the_cap_is_hard_and_its_error_is_not_retried(sim, start, tmp_path):
    gate = start("--budget", 0.1)
    sim.configure(latency=0.05)

    def ask(number):
        with suppress(openai.APIStatusError):
            return gate.chat(max_tokens=50, user=str(number))

    with ThreadPoolExecutor(50) as pool:
        answered = sum(map(bool, pool.map(ask, range(400))))
    assert answered == sim.stats()["paid"]
    assert 0.09 < sim.stats()["bill_usd"] <= 0.1
    refusal = gate.post("/openai/v1/responses", {"model": "m", "max_output_tokens": 999})
    assert (refusal.status_code, refusal.headers["x-should-retry"]) == (402, "false")
    assert panoptes.status(tmp_path / "gate").budget_usd == 0.1
    assert "The budget was reached" in gate.stop()


def test_under_a_budget_only_a_request_with_no_knowable_bound_is_refused(sim, start, tmp_path):
    sim.env("lab")
    with (tmp_path / "gate/study.toml").open("a") as file:
        for name, rest in (("open", ""), ("bound", "max_tokens = 900")):
            price = "price = { input = 1, output = 1 }"
            file.write(f'[models.{name}]\nmodel = "lab/{name}"\n{price}\n{rest}\n')
    gate = start("--budget", 5)

    def said(provider, model, **more):
        reply = gate.post(
            f"/{provider}/v1/chat/completions", {"model": model, "messages": HI, **more}
        )
        return reply.status_code == 200 or reply.json()["error"]["message"]

    assert said("openai", "m") is said("lab", "bound") is said("lab", "open", max_tokens=9) is True
    assert "`max_tokens`" in said("lab", "open")
    assert "`price`" in said("lab", "unknown", max_tokens=9)
    assert "`web_search_options`" in said("openai", "m", web_search_options={})
    assert sim.stats()["requests"] == 3


def test_a_refused_request_gets_the_providers_own_error_and_stops_no_other(sim, start):
    sim.configure(refused_options=["top_p"], faults=[{"kind": "server_error", "count": 2}])
    gate = start()
    for _ in range(25):
        with pytest.raises(openai.BadRequestError) as refused:
            gate.chat(top_p=0.5)
    assert refused.value.param == "top_p"
    assert gate.chat()
    sim.configure(key="another")
    with pytest.raises(openai.APIStatusError, match="OPENAI_API_KEY") as refused:
        gate.chat()
    assert KEY not in str(refused.value)
    sim.configure(key=KEY)
    wait_for(
        lambda: gate.post("/openai/v1/responses", {"model": "m", "input": "?"}).is_success, "it"
    )


def test_it_demands_its_token_and_serves_nothing_else(sim, start):
    gate, body = start(), {"model": "m", "messages": HI}
    route = "/openai/v1/chat/completions"
    assert gate.post(route, body, headers={"x-api-key": KEY}).status_code == 401
    for other in ("/openai/v1/files", "/openai/v1/batches", "/elsewhere/v1/responses", "/"):
        assert gate.post(other, body).status_code == 404
    deep = b'{"model": "m", "x": %s}' % (b"[" * 500 + b"]" * 500)
    for bad, status in ((b"{", 400), ({}, 400), (deep, 400), (b" " * (33 << 20), 413)):
        assert gate.post(route, bad).status_code == status
    assert sim.stats()["requests"] == 0
    listening = psutil.Process(gate.process.pid).net_connections()
    assert {link.laddr.ip for link in listening if link.status == "LISTEN"} == {"127.0.0.1"}


def test_the_command_has_no_providers_key_and_its_exit_code_is_ours(sim, tmp_path, cli):
    os.environ |= {
        "GROQ_API_KEY": "gsk-groq-key",
        "COPY": KEY,
        "ANTHROPIC_AUTH_TOKEN": "bearer-key",
    }
    code = "import json, os, sys; print(json.dumps(dict(os.environ))); sys.exit(7)"
    done = cli("gateway", tmp_path / "new", "--", sys.executable, "-c", code, code=7)
    assert not [key for key in (KEY, "gsk-groq-key", "bearer-key") if key in done.stdout]
    assert json.loads(done.stdout)["GROQ_BASE_URL"].endswith("/groq/v1")
    assert "no program" in cli("gateway", tmp_path / "new", "--", "absent-program", code=2).stderr


def test_recorded_exchanges_pass_through_unchanged(start):
    routes = {"messages": "messages", "chat": "chat/completions", "responses": "responses"}
    chosen = [
        number
        for number, row in rows().items()
        if row["api"] in APIS and row["status"] == 200 and "model" in (row["request"] or ())
        and re.search("tool|image|think|reason", str(row["tags"]))
        and not row["request"].get("background")
    ]  # fmt: skip
    assert len(chosen) > 50
    with serving() as upstream:
        os.environ["LAB_BASE_URL"] = upstream.url
        gate = start()
        for number in chosen:
            row = serve(upstream, number)
            body = row["request"]
            if body.get("stream") and row["api"] == "chat":
                body = body | {"stream_options": {"include_usage": True}}
            reply = gate.post(f"/lab/v1/{routes[row['api']]}", body)
            assert (upstream.last.body, reply.text) == (body, row["body"]), number


AGENT = "openai-api/lab/agent"


def agent_server(server):
    """A model that looks at the shop's tables twice, and submits. It depends on nothing else."""

    def act(handler):
        messages = handler.body["messages"]
        turn = sum(message["role"] == "tool" for message in messages)
        name, arguments = "sql", {"statement": f"SELECT name FROM sqlite_master LIMIT {turn + 1}"}
        if turn == 2:
            name, arguments = "submit", {"answer": "done"}
        call = {"id": f"c{turn}", "type": "function"}
        call["function"] = {"name": name, "arguments": json.dumps(arguments)}
        message = {"role": "assistant", "content": f"Step {turn}.", "tool_calls": [call]}
        server.paid.append(json.dumps(messages))
        wait_for(lambda: len(server.paid) < server.hold_at, "the test", timeout=150)
        choice = {"index": 0, "finish_reason": "tool_calls", "message": message}
        usage = {"prompt_tokens": 900, "completion_tokens": 100, "total_tokens": 1000}
        about = {"id": "c", "object": "chat.completion", "created": 1, "model": "agent"}
        reply = about | {"choices": [choice], "usage": usage}
        handler.say(reply, headers={"content-type": "application/json"})

    server.act, server.paid, server.hold_at = act, [], 10**6


def test_an_inspect_task_is_capped_killed_and_finished_on_a_fleet(fleet, tmp_path):
    panoptes.init(tmp_path / "shop", example="control")
    gate = tmp_path / "gate"
    gate.mkdir()
    terms = 'model = "lab/agent"\nprice = { input = 1, output = 1 }\nmax_tokens = 100'
    (gate / "study.toml").write_text(f"[models.agent]\n{terms}\n")
    os.environ["XDG_DATA_HOME"] = str(tmp_path / "data")

    def evaluating(name, epochs=1):
        flags = "--model", AGENT, "--log-dir", tmp_path / name, "--display", "none"
        return (
            sys.executable,
            "-m",
            "inspect_ai._cli.main",
            "eval",
            "task.py",
            *flags,
            f"--epochs={epochs}",
        )

    def through(name, budget, epochs=1):
        flags = "--broker", fleet.url, "--budget", budget, "--", *evaluating(name, epochs)
        return fleet.panoptes("gateway", gate, *flags, cwd=tmp_path / "shop")

    def log_of(name):
        return read_eval_log(next((tmp_path / name).glob("*.eval")), resolve_attachments=True)

    def transcripts(name):
        return {
            sample.id: [(m.role, m.text, getattr(m, "tool_calls", None)) for m in sample.messages]
            for sample in log_of(name).samples
            if sample.epoch == 1
        }

    with serving() as server:
        agent_server(server)
        os.environ |= {"LAB_BASE_URL": f"{server.url}/v1", "LAB_API_KEY": KEY}
        fleet.workers(provider="lab")
        fleet.spawn(*evaluating("direct"), cwd=tmp_path / "shop").exits(0)
        assert len(server.paid) == 36
        server.paid.clear()

        capped = through("capped", 0.015)
        capped.says("The budget was reached")
        assert 8 <= len(server.paid) <= 15
        assert log_of("capped").status == "error"
        assert not [sample for sample in log_of("capped").samples if sample.scores]

        server.hold_at = 24
        killed = through("killed", 1)
        wait_for(lambda: len(server.paid) >= 24, "some more calls")
        for process in (*killed.descendants("inspect_ai"), killed):
            process.kill()
        server.hold_at = 10**6

        through("finished", 1).exits(0)
        assert len(server.paid) == len(set(server.paid)) == 36
        assert transcripts("finished") == transcripts("direct")

        through("more", 1, epochs=2).exits(0)
        assert len(server.paid) == 72
    total = panoptes.eval_costs(tmp_path / "more").total
    assert (total.calls, total.replayed_calls) == (72, 36)
