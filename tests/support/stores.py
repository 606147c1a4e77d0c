"""A real MongoDB and a real S3 server on loopback, each started once and only if asked for."""

import os
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path
from secrets import token_hex

import pytest

from tests.support.needs import program, wait_for

_GET = "run `make test`, or install mongodb and seaweedfs from conda-forge"
_KEYS = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}


def _free_ports(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.socket()) for _ in range(count)]
        for probe in probes:
            probe.bind(("127.0.0.1", 0))
        return [probe.getsockname()[1] for probe in probes]


@contextmanager
def _serving(command, folder, port, env=None):
    log = folder / "server.log"
    with log.open("wb") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output, cwd=folder, env=env)

    def is_listening():
        assert server.poll() is None, log.read_text(encoding="utf-8")[-2000:]
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_for(is_listening, command[0])
        yield
    finally:
        server.kill()
        server.wait()


@contextmanager
def running_mongo(folder):
    """Yield the address of a MongoDB whose data is in `folder`."""
    (port,) = _free_ports(1)
    command = [program("mongod", get=_GET), "--dbpath", str(folder), "--port", str(port)]
    command += ["--bind_ip", "127.0.0.1", "--nounixsocket", "--wiredTigerCacheSizeGB", "0.5"]
    with _serving(command, folder, port):
        yield f"mongodb://127.0.0.1:{port}"


@contextmanager
def running_s3(folder):
    """Yield the variables that lead a client to a SeaweedFS whose data is in `folder`."""
    roles = ("s3", "master", "volume", "filer")
    flags = [f"-{role}.{kind}" for role in roles for kind in ("port", "port.grpc")]
    ports = _free_ports(len(flags))
    command = [program("weed", get=_GET), "server", "-s3", f"-dir={folder}"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1"]
    command += ["-master.telemetry=false", "-s3.port.iceberg=0", "-master.raftHashicorp"]
    command += ["-master.electionTimeout=100ms", "-master.heartbeatInterval=50ms"]
    command += ["-master.volumeSizeLimitMB=64", "-volume.max=500", "-volume.minFreeSpace=0"]
    command += [f"{flag}={port}" for flag, port in zip(flags, ports, strict=True)]
    with _serving(command, folder, ports[0], env={"PATH": os.environ["PATH"], **_KEYS}):
        yield {
            **_KEYS,
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports[0]}",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
    for port in ports:  # a killed server leaves its Unix sockets behind
        for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
            leftover.unlink(missing_ok=True)


@pytest.fixture(scope="session")
def mongo_server(tmp_path_factory):
    with running_mongo(tmp_path_factory.mktemp("mongo")) as address:
        yield address


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with running_s3(tmp_path_factory.mktemp("s3")) as variables:
        yield variables


@pytest.fixture
def mongo(mongo_server):
    """The URL of an empty database."""
    return f"{mongo_server}/test_{token_hex(4)}"


@pytest.fixture
def s3(s3_server, monkeypatch):
    """The `s3://` address of an empty bucket, with the `AWS_` variables set to reach it."""
    import boto3

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3_server.items():
        monkeypatch.setenv(name, value)
    bucket = f"test-{token_hex(4)}"
    boto3.Session().client("s3").create_bucket(Bucket=bucket)
    return f"s3://{bucket}"
