"""A fleet across a network: TLS, passwords, and a second host that is cut off and comes back."""

import os
import subprocess
from secrets import token_hex

import pytest
import trustme

from tests.support.needs import free_port, missing, program, wait_for
from tests.support.rig import PASSWORD, in_flight
from tests.support.studies import assert_each_once, lines, logged, make_study


def test_a_broker_behind_tls_is_used_only_if_its_certificate_holds(rig, sim, tmp_path, cli):
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(trusted := tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        identity := tmp_path / "server.pem"
    )
    tls = ["--tls-port", port, "--tls-cert-file", identity, "--tls-key-file", identity]
    rig.start_redis(*tls, "--tls-auth-clients", "no")
    study = make_study(tmp_path / "study", 10)
    rig.url = f"rediss://:{PASSWORD}@127.0.0.1:{port}/0"
    assert "?ssl_ca_certs=" in cli("run", study, "--broker", rig.url, code=2).stderr

    rig.url += f"?ssl_ca_certs={trusted}"
    (worker,) = rig.workers()
    rig.run(study).exits(0)
    assert_each_once(study, 10)
    assert "insecure" not in worker.output


def test_a_wrong_password_is_named(fleet, cli):
    url = fleet.url.replace(PASSWORD, "not-the-password")
    error = cli("worker", "--broker", url, "--provider", "sim", code=2).stderr
    assert "wants another password" in error
    assert "not-the-password" not in error


class Host:
    """A network namespace with two cables: one to the broker, and one to the provider."""

    def __init__(self):
        self.ip = program("ip", get="install iproute2")
        self.name = f"pan{token_hex(3)}"
        if subprocess.run([self.ip, "netns", "add", self.name], capture_output=True).returncode:
            missing("a second host is a network namespace, which only root can make")
        self.enter = [self.ip, "netns", "exec", self.name]
        self.subnet = f"198.18.{os.getpid() % 256}"  # a range that is reserved for testing

    def cable(self, number):
        """Returns this machine's address on it."""
        near, far = f"{self.name}a{number}", f"{self.name}b{number}"
        here, there = (f"{self.subnet}.{4 * number + end}" for end in (1, 2))
        self._ip(f"link add {near} type veth peer name {far} netns {self.name}")
        self._ip(f"addr add {here}/30 dev {near}")
        self._ip(f"-n {self.name} addr add {there}/30 dev {far}")
        self._ip(f"-n {self.name} link set {far} up")
        self.plug(number, "up")
        return here

    def plug(self, number, state):
        self._ip(f"link set {self.name}a{number} {state}")

    def _ip(self, words):
        subprocess.run([self.ip, *words.split()], check=True)


@pytest.fixture
def host():
    made = Host()
    yield made
    made._ip(f"netns delete {made.name}")


def test_a_worker_on_a_second_host_survives_a_partition(host, rig, simulator, tmp_path):
    to_broker, to_provider = host.cable(0), host.cable(1)
    rig.start_redis("--bind", "127.0.0.1", to_broker)
    sim = simulator(host=to_provider, hold=True, answer_chars=50)
    sim.env()
    study = make_study(tmp_path / "study", 40)
    # An empty file system over the study shows that the worker needs none of its files.
    hide = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs none {study} && exec "$@"', "sh"]
    remote = rig.panoptes(
        *("worker", "--provider=sim", "--concurrency=5"),
        f"--broker={rig.url.replace('127.0.0.1', to_broker)}",
        before=[*host.enter, *hide],
        env=os.environ | {"PANOPTES_SPOOL": str(tmp_path / "remote-spool")},
    )
    rig.writer(study)
    run = rig.run(study)
    in_flight(sim, 5)

    host.plug(0, "down")
    sim.configure(hold=False)
    (local,) = rig.workers()
    run.exits(0)
    assert_each_once(study, 40)
    assert sim.stats()["paid"] == 45  # it was cut off for longer than its lease
    local.terminate()
    local.exits(0)

    host.plug(0, "up")
    wait_for(lambda: len(lines(study, "failures")) == 5, "its answers, as duplicates")
    make_study(study, 60)
    rig.run(study).exits(0)
    assert (logged(study), sim.stats()["paid"], remote.poll()) == (60, 65, None)
