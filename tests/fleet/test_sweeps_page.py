"""The Sweeps page, `status` and Prometheus show one record, in each state that a run can be in."""

import os
import time
from contextlib import suppress
from urllib.request import urlopen

import pytest
from prometheus_client.parser import text_string_to_metric_families

import panoptes
from panoptes.core.text import duration, usd
from panoptes.dispatch.progress import STATES
from tests.analysis.test_papers import study_at
from tests.fleet.test_flower import is_up, watched
from tests.support.needs import free_port, wait_for
from tests.support.rig import in_flight
from tests.support.studies import PRICED, UNLIMITED, logged, make_study

MODEL = f"{UNLIMITED}\n{PRICED}"
_READ = """sweep => {
  const texts = (selector) => [...sweep.querySelectorAll(selector)].map((each) => each.innerText);
  const parts = [".state", ".totals .done", ".totals .failed", ".totals .cost b", ".totals .held",
                 ".model .done b", ".cause", ".scope"];
  return parts.map(texts);
}"""


def as_the_page_has_it(status):
    reserved = [f"and {usd(status.reserved_usd)} reserved"] if status.reserved_usd else []
    models = [model for name, model in status.models.items() if name in (status.only or [name])]
    return [
        [STATES[status.state].label],
        [f"{sum(m.done for m in models):,} of {sum(m.planned for m in models):,}"],
        [f"{sum(m.failed for m in models):,}"],
        [usd(status.cost_usd)],
        reserved,
        [f"{model.done:,}" for model in models],
        list(status.causes),
        [status.scope.capitalize()] if status.scope else [],
    ]


class Watcher:
    def __init__(self, page, port):
        self.page, self.seen = page, set()
        page.goto(f"http://127.0.0.1:{port}/sweeps")

    def sweep(self, study):
        return self.page.locator(".sweep").filter(has_text=f":{study}")

    def agrees(self, study, state, condition=lambda status: True):
        """Wait until `status` has this state and the page shows the same, and return the status."""
        shown = []

        def same():
            status = panoptes.status(study)
            shown[:] = self.sweep(study).evaluate_all(f"all => all.map({_READ})"), status
            is_there = status.state == state and condition(status)
            return is_there and shown[0] == [as_the_page_has_it(status)] and status

        try:
            status = wait_for(same, state)
        except AssertionError as error:
            pytest.fail(f"{error}: {shown}")
        self.seen.add(state)
        return status


def scraped(port):
    with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
        families = text_string_to_metric_families(reply.read().decode())
        return {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}
    return {}


@pytest.mark.timeout(600)
def test_the_page_agrees_with_status_in_each_state(fleet, sim, tmp_path, page, cli):
    os.environ["PANOPTES_LEASE_S"] = "5"
    watcher = Watcher(page, watched(fleet))
    sim.env("lab")
    sim.configure(models={"slow": {"hold": True}}, batch_delay=None)
    (worker,) = fleet.workers(1, "--concurrency=4")
    fleet.workers(provider="lab")
    # These have to stand for a while, and so begin first. Their folders have one name.
    stalled = make_study(tmp_path / "one/study", 2, {"lab/slow": MODEL})
    killed = make_study(tmp_path / "two/study", 2, {"lab/slow": MODEL})
    stalled_run, killed_run = fleet.run(stalled), fleet.run(killed)
    watcher.agrees(killed, "running", lambda status: status.reserved_usd)
    in_flight(sim, 4)
    killed_run.kill()

    study = make_study(tmp_path / "main", 30, {"sim/a": MODEL, "sim/b": MODEL})
    through_the_endings(watcher, fleet, sim, study, cli)
    through_troubles(watcher, fleet, sim, study, worker)

    watcher.agrees(killed, "silent")
    waiting = watcher.agrees(stalled, "waiting")
    assert "waiting for lab to answer the calls in flight to slow" in waiting.causes[0]
    stalled_run.says("no progress for 30 s: waiting for lab to answer")
    stalled_run.terminate()
    watcher.agrees(stalled, "stopping")
    watcher.sweep(stalled).locator("h2").select_text()
    sim.configure(models={"slow": {"hold": False}})
    watcher.agrees(stalled, "complete")
    assert page.evaluate("getSelection().toString()") == "one/study"

    precise = study_at(tmp_path / "precise", epochs=5000, items=12, top="budget_usd = 50")
    fleet.workers()
    fleet.run(precise, "--precision=0.01").exits(3)
    watcher.agrees(precise, "imprecise")
    assert watcher.seen == STATES.keys()


def through_the_endings(watcher, fleet, sim, study, cli):
    fleet.run(study, "--limit=2").exits(0)
    watcher.agrees(study, "limit")

    sim.configure(faults=[{"kind": "context_overflow", "marker": "Question 1"}])
    assert "cells are done (only a)" in fleet.run(study, "--model=a").exits(3)
    failed = watcher.agrees(study, "failed").failed
    assert "The last run (only a): Ended with failures" in cli("status", study).stdout

    sim.configure(faults=[], hold=True)
    run = fleet.run(study, "--model=a", f"--metrics-port={(port := free_port())}")
    in_flight(sim, 4 + 4)
    paused_at = time.monotonic()
    panoptes.pause(study)
    watcher.agrees(study, "paused")
    sim.configure(hold=False)
    status = watcher.agrees(study, "paused", lambda status: not status.models["a"].in_flight)
    assert status.failed == failed - 4 > 0
    assert status.state_s <= time.monotonic() - paused_at
    assert watcher.sweep(study).locator(".when").inner_text() in {
        f"for {duration(seconds)}" for seconds in range(int(time.monotonic() - paused_at) + 2)
    }

    def metrics_agree():
        metrics, now = scraped(port), panoptes.status(study)
        return metrics.items() >= {
            (("panoptes_state", "paused"), 1),
            (("panoptes_failed_total", "a"), now.failed),
            (("panoptes_done", "a"), now.models["a"].done),
            (("panoptes_cost_usd",), now.cost_usd),
            (("panoptes_reserved_usd",), now.reserved_usd),
        }

    wait_for(metrics_agree, "the metrics")
    panoptes.stop(study)
    run.exits(3)
    watcher.agrees(study, "interrupted")

    spec = (study / "study.toml").read_text()
    (study / "study.toml").write_text(f"budget_usd = 0.001\n{spec}")
    fleet.run(study).exits(3)
    watcher.agrees(study, "budget")
    (study / "study.toml").write_text(spec)

    batched = make_study(study.with_name("batched"), 2, {"sim/a": MODEL})
    panoptes.run(batched, engine=panoptes.Engine(batch=True, wait=False, limit=1))
    fleet.run(batched).exits(3)
    watcher.agrees(batched, "batches")


def through_troubles(watcher, fleet, sim, study, worker):
    sim.configure(faults=[{"kind": "server_error", "after": 1}])
    run = fleet.run(study, "--model=b")
    status = watcher.agrees(study, "trouble")
    assert "server_error" in status.causes[0]
    assert status.models["b"].binds in ("errors", "outage")
    run.terminate()
    run.exits(3)

    sim.configure(faults=[], hold=True)
    run = fleet.run(study)
    in_flight(sim, 4 + 4)
    worker.kill()
    status = watcher.agrees(study, "trouble", lambda s: "no worker serves sim" in str(s.causes))
    assert {model.binds for model in status.models.values()} == {"fleet"}
    sim.configure(hold=False)
    with (study / "logs/failures.jsonl").open("a") as log:
        log.write("damaged\n")
    run.exits(2)
    failures = (study / "logs/failures.jsonl").read_text()
    (study / "logs/failures.jsonl").write_text(failures.removesuffix("damaged\n"))
    watcher.agrees(study, "aborted")


def test_a_private_fleet_shows_a_run_to_precision_as_one_run(rig, simulator, tmp_path, page):
    simulator().env()
    study, port = study_at(tmp_path / "study"), free_port()
    run = rig.panoptes(
        "run", study, "--precision=0.15", "--workers=1", "--flower", f"--flower-port={port}"
    )
    wait_for(lambda: is_up(port), "Flower")
    watcher = Watcher(page, port)
    page.locator(".state.success").wait_for(timeout=150_000)
    done = page.locator(".totals .done").inner_text()
    assert run.exits(0).count("Flower is at") == 1
    assert done == f"{logged(study)} of {logged(study)}"
    watcher.agrees(study, "complete")
