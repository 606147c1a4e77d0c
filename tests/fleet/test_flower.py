import json
import os
from base64 import b64encode
from collections import Counter
from contextlib import suppress
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest

from tests.support.needs import free_port, wait_for
from tests.support.rig import PASSWORD
from tests.support.studies import UNLIMITED, logged, make_study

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
    shown = fetch(port, "/api/tasks") + fetch(port, "/api/workers?refresh=1")
    assert "panoptes.1.calls.sim" in shown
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
    for path in ("/", "/tasks", "/api/tasks", "/metrics"):
        with pytest.raises(HTTPError):
            fetch(port, path)
    assert PASSWORD not in fetch(port, "/broker", "ada:lovelace") + flower.output
