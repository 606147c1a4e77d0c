"""Opening a study changes nothing in the process, so two can run in it at once."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import panoptes
from panoptes.providers.endpoints import plugin_for
from tests.support.needs import wait_for
from tests.support.rig import in_flight
from tests.support.studies import UNLIMITED, lines, make_study

PLUGIN = """
import os, threading
from panoptes import ModelResponse

called, may_answer = threading.Event(), threading.Event()

class Client:
    def __init__(self, model):
        pass

    def complete(self, request):
        called.set()
        may_answer.wait()
        assert all(type(message) is str for message in request.messages)
        return ModelResponse(f"{len(request.messages)} {os.environ['ECHO_TOKEN']}", "end", None)
"""


def test_two_studies_run_at_once_each_with_its_own_address_and_key(simulator, tmp_path):
    before, servers = dict(os.environ), {}
    for name in "ab":
        study = make_study(tmp_path / name, 30, {f"lab/{name}": UNLIMITED})
        servers[study] = server = simulator(key=f"key-{name}", hold=True, record=True)
        (study / ".env").write_text(f"LAB_BASE_URL={server.url}/v1\nLAB_API_KEY=key-{name}\n")
    with ThreadPoolExecutor() as pool:
        engine = panoptes.Engine(concurrency=2)
        runs = [pool.submit(panoptes.run, study, engine=engine) for study in servers]
        try:
            for study, server in servers.items():
                in_flight(server, 2)
                panoptes.status(study)
            assert dict(os.environ) == before
        finally:
            for server in servers.values():
                server.configure(hold=False)
    assert all(run.result().complete for run in runs)
    for study, server in servers.items():
        assert [call["body"]["model"] for call in server.recorded()] == [study.name] * 30


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    (tmp_path / "echo_plugin.py").write_text(PLUGIN)
    (info := tmp_path / "echo-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: echo\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[panoptes.providers]\necho = echo_plugin:Client\n")
    monkeypatch.syspath_prepend(tmp_path)
    plugin_for.cache_clear()
    yield __import__("echo_plugin")
    plugin_for.cache_clear()


def test_a_plugin_finds_its_studys_key_and_a_run_with_another_is_refused_meanwhile(
    plugin, tmp_path
):
    first, second = studies = [
        make_study(tmp_path / name, 1, {"echo/m": ""}, family='follow_ups = ["Why?"]')
        for name in ("first", "second")
    ]
    for study in studies:
        (study / ".env").write_text(f"ECHO_TOKEN={study.name}\n")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(panoptes.run, first)
        try:
            wait_for(plugin.called.is_set, "the first call")
            with pytest.raises(panoptes.InputError, match="a different ECHO_TOKEN"):
                panoptes.run(second)
        finally:
            plugin.may_answer.set()
    assert running.result().complete
    assert panoptes.run(second).complete
    for study in studies:
        assert [line["response"] for line in lines(study)] == [f"1 {study.name}", f"3 {study.name}"]
    assert "ECHO_TOKEN" not in os.environ
