"""The broker's address, its password, and a slow link to it."""

import os
from contextlib import closing

import psutil
import pytest

from panoptes.core.errors import InputError
from panoptes.dispatch.celery.broker import parse_address
from tests.support.rig import PASSWORD, Link, in_flight
from tests.support.studies import assert_each_once, make_study


@pytest.mark.parametrize(
    "password",
    [
        "sesame@open",
        "open/sesame",
        "12/sesame",
        "a@sesame/1",
        "a@sesame?b",
        "sesame#1",
        "a@sesame:1/",
    ],
)
@pytest.mark.parametrize("user", ["", "ada"])
def test_a_password_with_an_unencoded_sign_is_refused_and_not_quoted(user, password):
    with pytest.raises(InputError, match="%40") as refusal:
        parse_address(f"redis://{user}:{password}@127.0.0.1:6379/0")
    assert "sesame" not in str(refusal.value)


@pytest.mark.parametrize(
    "url",
    [
        "redis://:a%40b%2F@host:1/2",
        "redis://:a%40b%2F@host:1?db=2",
        "redis://:a%40b%2F@host:1/0?db=2",
        "redis://host:1/2/?password=a%40b%2F",
    ],
)
def test_each_spelling_of_an_address_reads_alike(url):
    address = parse_address(url)
    assert address.for_redis == address.for_celery == "redis://:a%40b%2F@host:1/2"
    assert str(address) == "redis://:PASSWORD@host:1/2"


def test_a_database_in_the_query_serves_and_the_password_is_in_no_command_line(
    fleet, sim, tmp_path
):
    fleet.url += "?db=2"
    sim.configure(hold=True)
    (worker,) = fleet.workers(env=os.environ | {"HONCHO_PROCESS_NAME": "worker.1"})
    run = fleet.run(study := make_study(tmp_path / "study", 5))
    in_flight(sim, 5)
    for started in (worker, run):
        for process in (psutil.Process(started.pid), *started.descendants()):
            assert PASSWORD not in " ".join(process.cmdline())
    sim.configure(hold=False)
    run.exits(0)
    assert_each_once(study, 5)
    assert not fleet.redis.keys()  # of database 0


@pytest.fixture
def slow_url(fleet):
    """The fleet's URL, over a link that carries 2 Mbit/s towards Redis."""
    with closing(Link(fleet.port, 250_000)) as link:
        yield fleet.url_over(link)


def test_a_prompt_and_its_answer_cross_a_link_on_which_each_outlasts_the_lease(
    fleet, slow_url, sim, tmp_path
):
    os.environ["PANOPTES_LEASE_S"] = "4"
    fleet.url = slow_url
    study = make_study(tmp_path / "study", 1, template="{{ n }} " + "word " * 190_000)
    fleet.workers()
    fleet.run(study).exits(0)
    assert_each_once(study, 1)
    assert sim.stats()["paid"] == 1
