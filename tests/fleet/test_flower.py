import json
import os
from base64 import b64encode
from collections import Counter
from contextlib import suppress
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest

from panoptes import list_workers
from panoptes.dispatch.celery.broker import call_queue
from tests.support.needs import free_port, wait_for
from tests.support.rig import PASSWORD
from tests.support.studies import PRICED, UNLIMITED, lines, logged, make_study

KEY = "sk-the-provider-key"


def fetch(port, path, login=None):
    headers = {"Authorization": f"Basic {b64encode(login.encode()).decode()}"} if login else {}
    with urlopen(Request(f"http://127.0.0.1:{port}{path}", headers=headers)) as reply:
        return reply.read().decode()


def is_up(port):
    with suppress(OSError):
        return fetch(port, "/healthcheck")


def test_flower_counts_a_task_for_each_answer_and_shows_no_text(rig, sim, tmp_path, page):
    os.environ |= {"FLOWER_UNAUTHENTICATED_API": "true", "SIM_API_KEY": KEY}
    sim.configure(answer="A private answer.", models={"last": {"hold": True}})
    models = dict.fromkeys(["sim/a", "sim/b", "sim/last"], UNLIMITED)
    study, port = make_study(tmp_path / "study", 15, models), free_port()
    run = rig.panoptes("run", study, "--workers=2", "--flower", f"--flower-port={port}")
    wait_for(lambda: logged(study) == 30, "the answers")

    def succeeded():
        tasks = json.loads(fetch(port, "/api/tasks")).values()
        return Counter(task["name"] for task in tasks if task["state"] == "SUCCESS")

    wait_for(lambda: succeeded() == {"sim/a": 15, "sim/b": 15}, "Flower to count them")

    def inspected():  # a refresh joins one that is under way, which may predate the workers
        workers = json.loads(fetch(port, "/api/workers?refresh=1"))
        callers = [each for name, each in workers.items() if name.startswith("sim-")]
        return [{"active_queues", "conf", "stats"} <= each.keys() for each in callers] == [True] * 2

    wait_for(inspected, "Flower to inspect the workers")
    shown = fetch(port, "/api/tasks") + fetch(port, "/api/workers")
    assert call_queue("sim") in shown
    (redis,) = run.descendants("workers writer")
    password = redis.environ()["PANOPTES_BROKER"].split(":")[2].partition("@")[0]
    assert not [
        secret for secret in ("Question", "private answer", KEY, password) if secret in shown
    ]
    (flower,) = [p for p in run.descendants("workers flower") if p.name() != "sh"]
    listening = [link for link in flower.net_connections() if link.status == "LISTEN"]
    assert [link.laddr.ip for link in listening] == ["127.0.0.1"]

    page.goto(f"http://127.0.0.1:{port}/tasks")
    page.get_by_text("sim/a").first.wait_for()
    sim.configure(models={"last": {"hold": False}})
    run.exits(0)


def test_beyond_loopback_flower_demands_a_login_for_every_page(fleet, cli):
    port = free_port()
    flags = ("flower", "--broker", fleet.url, f"--port={port}")
    assert "PANOPTES_FLOWER_LOGIN" in cli(*flags, "--host=0.0.0.0", code=2).stderr

    flower = fleet.panoptes(*flags, env=os.environ | {"PANOPTES_FLOWER_LOGIN": "ada:lovelace"})
    wait_for(lambda: is_up(port), "Flower")
    for path in ("/", "/sweeps", "/tasks", "/api/tasks", "/metrics"):
        with pytest.raises(HTTPError):
            fetch(port, path)
    assert PASSWORD not in fetch(port, "/broker", "ada:lovelace") + flower.output


def test_inspecting_a_full_worker_shows_no_prompt_and_logs_no_traceback(fleet, sim, tmp_path):
    sim.configure(hold=True)
    port = watched(fleet)
    (worker,) = fleet.workers(1, "--concurrency=2")
    fleet.run(make_study(tmp_path / "study", 10))
    name = wait_for(lambda: list_workers(fleet.url), "its heartbeat")[0].name

    def waiting_task():
        with suppress(HTTPError):
            inspected = json.loads(fetch(port, f"/api/workers?refresh=1&workername={name}"))
            return inspected[name].get("reserved")

    assert wait_for(waiting_task, "the task that waits for a slot")[0]["args"] == "(...)"
    with pytest.raises(HTTPError) as refusal:
        urlopen(f"http://127.0.0.1:{port}/api/worker/pool/restart/{name}", b"")
    assert refusal.value.code == 403
    assert "Traceback" not in worker.output


def watched(fleet):
    port = free_port()
    env = os.environ | {"FLOWER_UNAUTHENTICATED_API": "true"}
    fleet.panoptes("flower", "--broker", fleet.url, f"--port={port}", env=env)
    wait_for(lambda: is_up(port), "Flower")
    return port


def test_a_failed_cell_is_a_failed_task_with_its_cause_and_the_counts_equal_the_logs(
    fleet, sim, tmp_path, cli
):
    faults = [
        {"kind": "context_overflow", "marker": "Question 1"},  # 1, and 10 to 19
        {"kind": "drop", "count": 2},
    ]
    sim.configure(faults=faults)
    study, port = make_study(tmp_path / "study", 60), watched(fleet)
    fleet.workers(2)
    fleet.run(study).exits(3)
    assert logged(study) == 49

    def ended():
        tasks = json.loads(fetch(port, "/api/tasks")).values()
        return Counter((task["state"], task["exception"]) for task in tasks)

    retried = sum(line["outcome"] == "again" for line in lines(study, "failures"))
    expected = {("SUCCESS", None): 49, ("FAILURE", "too_long (HTTP 400)"): 11}
    wait_for(lambda: Counter(expected) <= ended(), "Flower to count them")
    assert retried == 2
    wait_for(
        lambda: sum(count for (state, _), count in ended().items() if state == "RETRY") == retried,
        "Flower to count the retries",
    )

    said = cli("failures", study).stdout
    assert "a, too_long: 11 cells failed" in said
    assert "Shorten the prompt" in said
    sim.configure(faults=[])
    fleet.run(study).exits(0)
    assert json.loads(cli("failures", study, "--json").stdout) == []


def test_the_sweeps_page_follows_a_run_to_its_end_and_shows_no_text(
    fleet, sim, tmp_path, page, cli
):
    refused = {"kind": "context_overflow", "marker": "Question 7.", "message": "Question 7 is long"}
    sim.configure(answer="A private answer.", faults=[refused], models={"slow": {"hold": True}})
    models = {"sim/a": f"limits = {{ requests_per_minute = 1200 }}\n{PRICED}", "sim/slow": PRICED}
    study = make_study(tmp_path / "<b>tone", 20, models, top="budget_usd = 5")
    port = watched(fleet)
    fleet.workers()
    page.goto(f"http://127.0.0.1:{port}/")
    page.get_by_role("link", name="Sweeps").click()
    page.get_by_text("No sweep has run").wait_for()

    run = fleet.run(study)
    sweep = page.get_by_label("<b>tone", exact=True)
    sweep.get_by_label("a", exact=True).get_by_text("19 of 20").wait_for()
    assert sweep.locator(".state").inner_text() == "Running"
    sweep.get_by_label("a", exact=True).get_by_text("limit 1,200").wait_for()
    wait_for(lambda: list_workers(fleet.url)[0].calling, "a heartbeat that lists the calls")
    (worker,) = json.loads(cli("workers", "--broker", fleet.url, "--json").stdout)
    assert (worker["providers"], worker["state"]) == (["sim"], "busy")
    cli("pause", study)
    sweep.get_by_text("Paused").wait_for()
    cli("resume", study)

    sim.configure(models={"slow": {"hold": False}})
    run.exits(3)
    sweep.get_by_text("Ended with failures").wait_for()
    assert sweep.locator(".totals .done").inner_text() == f"{logged(study)} of 40" == "38 of 40"
    assert sweep.locator(".totals .cost").inner_text().endswith("of $5.00")
    assert sweep.locator(".causes").all_inner_texts() == ["1 too_long"] * 2
    assert not [text for text in ("Question", "private") if text in page.content()]

    sim.configure(faults=[])
    fleet.run(study).exits(0)
    sweep.get_by_text("Finished").wait_for()
    assert sweep.locator(".totals .failed").inner_text() == "0"
